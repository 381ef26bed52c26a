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
from dnnbackend.ops.convolution import ConvolutionProblem
from dnnbackend.reference.formulas import evaluate
from tests.helpers import CASES, oracle

# Each gradient that a backward pass gives, and each that it takes, with the forward's operand.
GIVES = {"dx": "x", "dw": "w", "db": "bias", "dscale": "scale", "doffset": "offset"}
GIVES |= {"dside": "side_input", "dh0": "h0", "dc0": "c0", "dparams": "params"}
TAKES = {"dy": "y", "dh": "h", "dc": "c"}

BACKWARD = [name for name in CASES if "backward" in name]


def smooth(case):
    """In float64 and without ties, so that a small step crosses no kink."""
    problem = case.problem
    specs = {
        n: s if n == "indices" else s.like(dtype="float64") for n, s in problem.operands.items()
    }
    problem = problem.with_operands(specs, **({"accumulate": False} if problem.updated else {}))
    assume(not problem.is_empty)
    return attrs.evolve(case, problem=problem, data=Data.NORMAL)


def forward_and_inputs(problem, inputs, rng):
    """The forward problem, with values for the operands that the backward one lacks."""
    if isinstance(problem, ConvolutionProblem):
        forward = attrs.evolve(problem, kind="forward")
    elif problem.op.name == "convolve_backward_bias":
        forward = bias_add(problem.dy, problem.db)
    else:
        forward = forward_of(problem)
    inputs = {"factor": 0.0, **inputs}
    for name in {GIVES[gradient] for gradient in problem.output_names} - inputs.keys():
        shape = problem.operands["db" if name == "bias" else f"d{name}"].shape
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
        forward, inputs = forward_and_inputs(case.problem, inputs, rng)
        weights = {name: np.nan_to_num(inputs[d]) for d, name in TAKES.items() if d in inputs}

        def loss(name, step):
            results = evaluate(forward, {**inputs, name: inputs[name] + step})
            return sum((results[name] * weight).sum() for name, weight in weights.items())

        for name, gradient in gradients.items():
            direction, h = rng.normal(size=gradient.shape), 1e-7
            ahead, here, behind = (loss(GIVES[name], s * h * direction) for s in (1, 0, -1))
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
