"""What programs move into a convolution's loads, and the filters that they repack."""

import numpy as np
import pytest

import dnnbackend as dnn
from dnnbackend.ops.activation import WITH_ANY_ACTIVATION
from dnnbackend.ops.batch_norm import NORM_OPERANDS
from dnnbackend.ops.prologue import X_NORM_OPERANDS
from dnnbackend.reference import ReferenceSupport
from tests.backends import by_formula
from tests.compatibility.released import Released
from tests.programs.networks import (
    CONV,
    SHAPE,
    assert_same,
    checked,
    drawn,
    drawn_norm,
    operations_of,
)

FUSED = "convolve_with_prologue"


class WithPrologues(ReferenceSupport):
    """Runs a prologue's parts in the order that its problem states."""

    def prologue_runners(self, problem):
        def launch(call):
            x = call.x
            if call.x_scale is not None:
                parameters = (getattr(call, name) for name in X_NORM_OPERANDS)
                x = self.batch_norm_inference(x, dnn.BatchNorm(*parameters, problem.x_epsilon))
            x = self.activate(x, problem.x_activation)
            if call.gate is not None:
                x = self.elementwise("multiply", x, call.gate)
            parts = "bias", "side_input", "conv_scale", "side_scale"
            epilogue = {name: getattr(call, name) for name in parts}
            self.fused_convolve(
                x, call.w, CONV, activation=problem.activation, **epilogue, out=call.y
            )

        handles = WITH_ANY_ACTIVATION | {problem.FAMILY}
        yield dnn.Runner("parts", launch, handles=handles)


@pytest.fixture
def fusing():
    return WithPrologues()


def layer(support, parts):
    """A function of x and a gate: these parts in order, and then a convolution."""
    w, norm = drawn(support, 4, 4, 3, 3, seed=1), drawn_norm(support, 4)

    def function(x, gate):
        for part in parts.split():
            if part == "norm":
                x = support.batch_norm_inference(x, norm)
            elif part == "gate":
                x = support.elementwise("multiply", gate, x)
            else:
                x = support.activate(x, part)
        return support.convolve(x, w, CONV)

    return function, drawn(support, *SHAPE), drawn(support, 2, 4, 1, 1, seed=2)


@pytest.mark.parametrize(
    ("parts", "left"),
    [
        ("norm", []),
        ("leaky_relu", []),
        ("gate", []),
        ("norm silu gate", []),
        ("gate relu", ["elementwise"]),
        ("gate gate", ["elementwise"]),
        ("relu norm", ["activate"]),
        ("norm tanh relu", ["batch_norm_inference"]),
    ],
)
def test_a_prologue_takes_the_last_parts_that_are_in_its_order(fusing, parts, left):
    assert operations_of(checked(fusing, *layer(fusing, parts))) == [*left, FUSED]


def test_the_epilogue_stays_and_explain_names_every_part(fusing):
    first, *arguments = layer(fusing, "norm relu")

    def function(x, gate):
        return fusing.activate(fusing.elementwise("add", first(x, gate), x, b_scale=3), "gelu")

    program = checked(fusing, function, *arguments)
    assert operations_of(program) == [FUSED]
    assert "batch_norm_inference, activate, convolve, elementwise, activate" in program.explain()


@pytest.mark.parametrize(
    ("operation", "shape", "scale"),
    [("add", (2, 4, 1, 1), 1), ("multiply", (2, 4, 1, 6), 1), ("multiply", (2, 4, 1, 1), 2)],
)
def test_other_arithmetic_is_no_gate(fusing, operation, shape, scale):
    w = drawn(fusing, 4, 4, 3, 3)

    def function(x, other):
        return fusing.convolve(fusing.elementwise(operation, x, other, a_scale=scale), w, CONV)

    program = checked(fusing, function, drawn(fusing, *SHAPE), drawn(fusing, *shape))
    assert FUSED not in operations_of(program)


@pytest.mark.parametrize("use", ["result", "side_input", "view"])
def test_a_value_with_another_use_is_still_written(fusing, use):
    w = drawn(fusing, 4, 4, 3, 3)

    def function(x):
        x = fusing.activate(x, "relu")
        if use == "view":
            return fusing.convolve(x.permute((0, 1, 3, 2)), w, CONV)
        y = fusing.fused_convolve(x, w, CONV, side_input=x if use == "side_input" else None)
        return (y, x) if use == "result" else y

    assert FUSED not in operations_of(checked(fusing, function, drawn(fusing, *SHAPE)))


@pytest.mark.parametrize("writer", ["convolution", "step between"])
def test_an_input_is_read_before_it_is_overwritten(fusing, writer):
    w = drawn(fusing, 4, 4, 3, 3)

    def function(x):
        positive = fusing.activate(x, "relu")
        if writer == "convolution":
            return fusing.convolve(positive, w, CONV, out=x)
        fusing.activate(x, "tanh", out=x)
        return fusing.convolve(positive, w, CONV)

    program = fusing.compile(function, drawn(fusing, *SHAPE))
    assert FUSED not in operations_of(program)
    got, wanted = (each(drawn(fusing, *SHAPE)).numpy() for each in (program, function))
    np.testing.assert_allclose(got, wanted, rtol=2e-5, atol=2e-5)


def test_every_algorithm_for_it_is_right(fusing):
    """The general lowerings apply to it too."""
    function, x, gate = layer(fusing, "norm relu gate")
    [plan] = fusing.compile(function, x, gate).steps
    values = {"x": x, "gate": gate, "w": drawn(fusing, 4, 4, 3, 3, seed=1)}
    values |= {f"x_{name}": getattr(drawn_norm(fusing, 4), name) for name in NORM_OPERANDS}
    runners = fusing.runners(plan.problem)
    assert len(runners) > 1
    for runner in runners:
        each = fusing.plan(plan.problem, algorithm=runner.name)
        assert_same(each(*[values[name] for name in plan.problem.input_names]), function(x, gate))


@pytest.mark.parametrize("backend", [ReferenceSupport, Released])
def test_a_backend_without_the_hook_keeps_the_parts(backend):
    support = backend()
    assert FUSED not in operations_of(checked(support, *layer(support, "norm relu gate")))


@pytest.mark.parametrize("freeze", [True, False])
def test_transposed_filters_are_repacked_for_a_runner_that_needs_it(reference, freeze):
    class Particular(ReferenceSupport):
        def transposed_convolution_runners(self, problem):
            if problem.w.strides[0] == 1:
                yield dnn.Runner("packed", by_formula(problem), handles=WITH_ANY_ACTIVATION)

    for support, is_repacked in (Particular(), True), (reference, False):
        w, conv = drawn(support, 4, 3, 2, 2), dnn.ConvolutionDescriptor(stride=2)

        def function(x, support=support, w=w, conv=conv):
            return support.activate(support.convolve_transposed(x, w, conv), "relu")

        last = checked(support, function, drawn(support, *SHAPE), freeze=freeze).steps[-1]
        assert (last.problem.w.strides[0] == 1) == (last.algorithm == "packed") == is_repacked
