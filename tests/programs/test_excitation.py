"""A squeeze-and-excitation gate as one step, on the backends that have a kernel for it."""

import numpy as np
import pytest

import dnnbackend as dnn
from dnnbackend.gpu.kernels import excitation
from tests.helpers import get, put, randn
from tests.programs.networks import checked, operations_of

on_gpus = pytest.mark.backend("rocm", "cuda")

CONV = dnn.ConvolutionDescriptor()


class Gate:
    def __init__(self, support, shape, hidden, dtype="float32", layout="channels_last"):
        self.support, channels = support, shape[1]
        self.x = put(support, randn(*shape) + 1, dtype=dtype, layout=layout)
        shapes = (hidden, channels), (hidden,), (channels, hidden), (channels,)
        self.w, self.bias, self.gate_w, self.gate_bias = (
            put(support, randn(*each, seed=seed) / each[-1] ** 0.5, dtype=dtype)
            for seed, each in enumerate(shapes, 1)
        )

    def by_convolutions(self, x):
        support, y = self.support, self.support.reduce("mean", x, (2, 3), keepdims=True)
        for w, bias, mode in (self.w, self.bias, "silu"), (self.gate_w, self.gate_bias, "sigmoid"):
            y = support.convolve(y, w.reshape((*w.shape, 1, 1)), CONV)
            y = support.activate(support.bias_add(y, bias), mode)
        return y

    def by_linears(self, x):
        means = self.support.adaptive_pool(x, "average", 1).reshape(x.shape[:2])
        hidden = self.support.linear(means, self.w, activation="relu")
        return self.support.linear(hidden, self.gate_w, activation="hard_sigmoid"), hidden

    def exact(self, x):
        total = get(x).mean((2, 3)) @ get(self.w).T + get(self.bias)
        total = total / (1 + np.exp(-total)) @ get(self.gate_w).T + get(self.gate_bias)
        return 1 / (1 + np.exp(-total))


@on_gpus
@pytest.mark.parametrize(
    ("shape", "hidden", "dtype", "roundoff"),
    [
        ((1, 32, 40, 41), 8, "float16", 2**-11),
        ((3, 328, 3, 5), 70, "bfloat16", 2**-8),
        ((20, 21, 2, 3), 5, "float32", 2**-21),
    ],
)
def test_a_gate_is_one_step_that_rounds_only_its_result(support, shape, hidden, dtype, roundoff):
    gate = Gate(support, shape, hidden, dtype)
    program = support.compile(gate.by_convolutions, gate.x)
    assert operations_of(program) == ["excitation"]
    np.testing.assert_allclose(get(program(gate.x))[..., 0, 0], gate.exact(gate.x), atol=roundoff)


@on_gpus
def test_linear_layers_without_biases_fuse_and_a_nan_spoils_only_its_sample(support):
    gate, values = Gate(support, (2, 8, 3, 3), 4), randn(2, 8, 3, 3)
    values[1, 5, 2, 2] = np.nan
    x = put(support, values, layout="channels_last")
    program = checked(support, lambda x: gate.by_linears(x)[0], x)
    assert operations_of(program) == ["excitation"]
    assert np.isnan(get(program(x))).tolist() == [[False] * 8, [True] * 8]


@on_gpus
@pytest.mark.parametrize("cause", ["channels_first", "large"])
def test_an_image_that_does_not_suit_keeps_its_own_mean(support, monkeypatch, cause):
    monkeypatch.setattr(excitation, "_DATA_BYTES", 1024)
    shape, layout = ((1, 8, 32, 32), "channels_last") if cause == "large" else ((2, 8, 3, 3), cause)
    gate = Gate(support, shape, 4, layout=layout)
    assert operations_of(checked(support, gate.by_convolutions, gate.x)) == ["reduce", "excitation"]


def test_a_hidden_layer_that_is_used_elsewhere_stays(support):
    gate = Gate(support, (2, 8, 3, 3), 4)
    assert "excitation" not in operations_of(checked(support, gate.by_linears, gate.x))


def test_the_mean_is_of_the_image_before_it_is_overwritten(support):
    gate = Gate(support, (2, 8, 3, 3), 4)
    expected = gate.exact(gate.x)

    def function(x):
        means = support.reduce("mean", x, (2, 3))
        support.activate(x, "relu", out=x)
        hidden = support.linear(means, gate.w, bias=gate.bias, activation="silu")
        return support.linear(hidden, gate.gate_w, bias=gate.gate_bias, activation="sigmoid")

    np.testing.assert_allclose(get(support.compile(function, gate.x)(gate.x)), expected, atol=1e-6)


@on_gpus
def test_only_one_of_two_gates_takes_their_sum(support):
    gate = Gate(support, (1, 8, 3, 3), 4)

    def linear_gate(x):
        means = support.reduce("mean", x, (2, 3)).reshape(x.shape[:2])
        return support.linear(support.linear(means, gate.w, activation="relu"), gate.gate_w)

    def function(x, other):
        return support.elementwise("add", linear_gate(x), linear_gate(other))

    other = put(support, randn(1, 8, 3, 3, seed=7), layout="channels_last")
    assert operations_of(checked(support, function, gate.x, other)).count("excitation") == 1
