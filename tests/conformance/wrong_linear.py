"""Wrong fully connected layers."""

import attrs
import numpy as np

import dnnbackend as dnn
from dnnbackend.reference.formulas.activation import apply
from tests.conformance.wrong_backends import tf32, wrong


@wrong("linear")
def linear_passes_a_tanh_gelu_off_as_exact(t):
    if t.problem.activation.mode != "gelu":
        return t.right()
    return t.right(attrs.evolve(t.problem, activation=dnn.Activation("gelu_tanh")))


@wrong("linear")
def linear_adds_the_side_input_after_the_activation(t):
    side = 0 if t.side_input is None else t.side_input
    return {"y": t.right(side_input=None)["y"] + side}


@wrong("linear")
def linear_uses_tf32_unasked(t):
    return t.right(x=tf32(t.x), w=tf32(t.w)) if t.problem.dtype == "float32" else t.right()


@wrong("linear")
def linear_relu_drops_nan(t):
    y = t.right()["y"]
    return {"y": np.fmax(y, 0) if t.problem.activation.mode == "relu" else y}


@wrong("linear_training")
def linear_keeps_its_result_as_the_reserve(t):
    return dict.fromkeys(t.problem.output_names, t.right()["y"])


@wrong("linear_backward")
def linear_bias_gradient_skips_the_activation(t):
    plain = t.right(attrs.evolve(t.problem, activation=dnn.Activation("identity")))
    return {name: plain[name] if name == "dbias" else each for name, each in t.right().items()}


@wrong("linear_backward")
def linear_takes_the_slope_at_its_result(t):
    return t.right() if t.total is None else t.right(total=apply(t.problem.activation, t.total))
