"""The oracle's backward passes, against its forward passes alone."""

import itertools

import attrs
import numpy as np
import pytest
from hypothesis import assume, given
from numpy.testing import assert_allclose

import dnnbackend as dnn
from dnnbackend.conformance.case import Data, forward_of
from dnnbackend.ops.composite import bias_add
from dnnbackend.ops.padding import pad
from dnnbackend.ops.softmax import softmax
from dnnbackend.ops.tensor import elementwise
from dnnbackend.reference.formulas import evaluate
from dnnbackend.runtime.dtypes import FLOATS
from tests.helpers import CASES, oracle

# Each gradient that a backward pass takes, with the forward's result.
TAKES = {"dy": "y", "dh": "h", "dc": "c", "dloss": "loss"}

BACKWARD = [name for name in CASES if "backward" in name]


def operand_of(problem, gradient):
    """The forward's operand for a gradient that a backward pass gives."""
    if problem.op.name == "convolve_backward_bias":
        return "bias"
    return {"dside": "side_input", "gradient": "logits"}.get(gradient, gradient.removeprefix("d"))


def widened(problem):
    """In float64, so that nothing is rounded between the two passes."""
    specs = problem.operands.items()
    return problem.with_operands(
        {name: spec.like(dtype="float64") if spec.dtype in FLOATS else spec for name, spec in specs}
    )


def smooth(case):
    """In float64 and without ties, so that a small step crosses no kink."""
    problem = widened(case.problem)
    problem = attrs.evolve(problem, accumulate=False) if problem.updated else problem
    assume(not problem.is_empty)
    return attrs.evolve(case, problem=problem, data=Data.NORMAL)


def logits_of(problem, y):
    """An input that gives this softmax."""
    return y if problem.log else np.log(y)


def forward_and_inputs(problem, inputs, rng):
    """The forward problem, with values for the operands that the backward one lacks."""
    inputs = {"factor": 0.0, "value": 0.0, **inputs}
    if problem.op.name == "convolve_backward_bias":
        forward = bias_add(problem.dy, problem.db)
    elif problem.op.name == "softmax_backward":
        forward = softmax(problem.y, problem.axis, problem.log)
        inputs["x"] = logits_of(problem, inputs["y"])
    elif problem.op.name == "elementwise_backward":
        replaced = "a" if problem.a is None else "b" if problem.b is None else None
        forward = elementwise(problem.a, problem.b, problem.operation, problem.scaled, replaced)
    elif problem.op.name == "pad_backward":
        forward = pad(problem.x, problem.amounts, problem.mode)
    else:
        forward = forward_of(problem) or attrs.evolve(problem, kind="forward")
    for gradient in problem.output_names:
        name, shape = operand_of(problem, gradient), problem.operands[gradient].shape
        if name not in inputs:
            inputs[name] = np.zeros(shape) if name in ("h0", "c0") else rng.normal(size=shape)
    for name in forward.operands.keys() & {"x", "w"} - inputs.keys():
        inputs[name] = rng.normal(size=forward.operands[name].shape)
    return forward, inputs


@pytest.mark.parametrize("operation", BACKWARD)
def test_gradients_agree_with_finite_differences(operation):
    @given(CASES[operation])
    def agrees(case):
        case, rng = smooth(case), np.random.default_rng(0)
        inputs, gradients = oracle(case)
        assume(all(np.isfinite(gradient).all() for gradient in gradients.values()))
        # An infinite operand, or a mask of the lowest number, would swallow a small step.
        assume(np.isfinite(inputs.get("number") or 0))
        assume(not np.any(inputs.get("mask") == np.finfo(float).min))
        forward, inputs = forward_and_inputs(case.problem, inputs, rng)
        weights = {name: np.nan_to_num(inputs[d]) for d, name in TAKES.items() if d in inputs}

        def loss(name, step):
            results = evaluate(forward, {**inputs, name: inputs[name] + step})
            return sum((results[name] * weight).sum() for name, weight in weights.items())

        for name, gradient in gradients.items():
            direction, h = rng.normal(size=gradient.shape), 1e-7
            operand = operand_of(case.problem, name)
            ahead, here, behind = (loss(operand, s * h * direction) for s in (1, 0, -1))
            size = abs(gradient * direction).sum() + abs(here) + 1
            assume(abs(ahead - 2 * here + behind) < 1e-5 * h * size)  # not on a kink
            slope = (ahead - behind) / (2 * h)
            assert_allclose((gradient * direction).sum(), slope, atol=1e-5 * size, err_msg=name)

    agrees()


@given(CASES["convolve_backward_data"])
def test_the_three_convolutions_are_adjoint(case):
    case, rng = smooth(case), np.random.default_rng(0)
    inputs, results = oracle(case)
    inputs["x"] = rng.normal(size=case.problem.x.shape)
    y = evaluate(attrs.evolve(case.problem, kind="forward"), inputs)["y"]
    dw = evaluate(attrs.evolve(case.problem, kind="backward_filter"), inputs)["dw"]
    products = [(inputs["x"] * results["dx"]).sum(), (inputs["w"] * dw).sum()]
    assert_allclose(products, (y * inputs["dy"]).sum(), atol=1e-12 * abs(y).sum() + 1e-12)


def loss_by_enumeration(logits, label, blank):
    """Adds up every path that collapses to the label."""
    p = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    total = 0.0
    for path in itertools.product(range(logits.shape[1]), repeat=len(logits)):
        if [symbol for symbol, _ in itertools.groupby(path) if symbol != blank] == label:
            total += p[range(len(path)), path].prod()
    return -np.log(total) if total else np.inf


@given(
    CASES["ctc_loss"].filter(lambda c: c.problem.logits.shape[2] ** c.problem.logits.shape[0] < 800)
)
def test_ctc_agrees_with_enumeration_of_paths(case):
    case = smooth(case)
    (inputs, results), problem = oracle(case), case.problem
    ends = np.cumsum(case.values["label_lengths"])
    for n, label in enumerate(np.split(case.values["labels"], ends[:-1])):
        steps, gradient = case.values["input_lengths"][n], results["gradient"][:, n]
        logits = inputs["logits"][:steps, n]
        step = 1e-6 * np.random.default_rng(n).normal(size=logits.shape)
        behind, loss, ahead = (
            loss_by_enumeration(logits + s * step, label.tolist(), problem.blank)
            for s in (-1, 0, 1)
        )
        assert not gradient[steps:].any()
        if np.isinf(loss):
            assert results["loss"][n] == (0 if problem.zero_infeasible else np.inf)
            assert not gradient.any()
        else:
            assert_allclose(results["loss"][n], loss, atol=1e-12)
            assert_allclose((gradient[:steps] * step).sum(), (ahead - behind) / 2, atol=1e-12)


def test_the_oracles_long_sums_do_not_drift(reference):
    """Adding the same few squares one by one would round the same way each time."""
    x, one = np.resize([[1.0], [0.0], [0.0]], (3 * 30_000, 1)).repeat(2, 1), np.ones(2)
    result = reference.batch_norm_training(
        x, dnn.BatchNorm(one, one, epsilon=0), algorithm="direct"
    )
    assert_allclose(result.saved_inv_std.numpy(), (2 / 9) ** -0.5, rtol=1e-15)
