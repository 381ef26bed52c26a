"""Products through rocBLAS. On the simulator its arithmetic is our stand-in's."""

import numpy
import pytest

import dnnbackend as dnn
from dnnbackend.conformance.case import Data
from tests.hipsim import control
from tests.rocm.helpers import needs_simulator, ones, right_runners, spec

pytestmark = pytest.mark.backend("rocm")


def strided(shape, strides):
    return dnn.TensorSpec(shape, "float16", strides)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_every_type_runs_as_it_is(support, dtype):
    problem = support.problem("matmul", spec(2, 5, 300, dtype=dtype), spec(2, 300, 7, dtype=dtype))
    plan = support.plan(problem)
    assert (plan.algorithm, plan.scratch_bytes, plan.deterministic) == ("rocblas", 0, True)
    assert "rocblas" in right_runners(support, problem)


# The strides of a, b and y, which are (2, 3, 4, 5), (2, 3, 5, 6) and (2, 3, 4, 6); and the calls.
STRIDES = {
    "packed": (None, None, None, 1),
    "transposed factors": ((60, 20, 1, 4), (90, 30, 1, 5), None, 1),
    "transposed result": (None, None, (72, 24, 1, 4), 1),
    "padded rows": ((96, 32, 8, 1), (120, 40, 8, 1), (96, 32, 8, 1), 1),
    "heads within tokens": ((60, 5, 15, 1), (90, 5, 1, 15), (72, 6, 18, 1), 2),
    "shared weights": (None, (0, 0, 6, 1), None, 1),
    "a shared left factor": ((0, 0, 5, 1), None, None, 1),
    "weights for each head": (None, (0, 30, 6, 1), None, 2),
}


@needs_simulator
@pytest.mark.parametrize("case", STRIDES)
def test_strided_batches_need_no_copy(support, case):
    *strides, calls = STRIDES[case]
    a, b, y = map(strided, [(2, 3, 4, 5), (2, 3, 5, 6), (2, 3, 4, 6)], strides)
    problem = support.problem("matmul", a, b, out=y)
    assert "rocblas" in right_runners(support, problem, Data.INTEGERS)
    plan, operands = support.plan(problem), map(support.device.empty, (a, b, y))
    before = control.counters().launches
    plan(*operands)
    assert (plan.algorithm, control.counters().launches - before) == ("rocblas", calls)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("a_strides", [None, (40, 8, 1), (1, 10, 2), (1, 2, 6)])
def test_a_batch_that_shares_its_weights_may_join_the_rows(support, rows, a_strides):
    problem = support.problem("matmul", strided((2, rows, 5), a_strides), strided((5, 4), None))
    assert support.plan(problem).algorithm in right_runners(support, problem, Data.INTEGERS)


@pytest.mark.parametrize("strides", [(40, 10, 2), (20, -5, 1), (20, 0, 1), (-20, 5, 1)])
def test_other_strides_reach_it_through_a_copy(support, strides):
    problem = support.problem("matmul", strided((2, 4, 5), strides), strided((2, 5, 6), None))
    plan = support.plan(problem)
    assert [step.algorithm for step in plan.steps] == ["kernel", "rocblas"]
    assert plan.algorithm in right_runners(support, problem, Data.INTEGERS)


def test_a_batch_beyond_16_bits_takes_several_calls(support):
    values = numpy.arange(2**16 + 3, dtype="float32").reshape(-1, 1, 1)
    a, b = map(support.device.to_device, (values, values % 7))
    assert (support.matmul(a, b, algorithm="rocblas").numpy() == values * (values % 7)).all()


def test_attentions_product_gets_no_widened_copy(support):
    q, k = spec(8, 6, 1500, 64, dtype="float16"), spec(8, 6, 64, 1500, dtype="float16")
    first = support.runners(support.problem("matmul", q, k))[0]
    assert (first.name, first.scratch_bytes) == ("rocblas", 0)


def test_the_bits_repeat_although_rocblas_would_use_atomics(support, monkeypatch):
    monkeypatch.setenv("ROCBLAS_DEFAULT_ATOMICS_MODE", "1")
    a = support.device.to_device(numpy.random.default_rng(0).normal(size=(9, 999)), dtype="float32")
    with type(support)(dnn.Config()) as fresh:
        results = {fresh.matmul(a, a.permute((1, 0))).numpy().tobytes() for _ in range(20)}
    assert len(results) == 1


def test_a_product_runs_in_a_graph(support):
    problem = support.problem("matmul", spec(3, 4), spec(4, 5))
    a, b, _ = ones(support, problem)
    support.matmul(a, b)
    with support.device.capture() as graph:
        y = support.matmul(a, b)
    graph.replay()
    assert (y.numpy() == 4).all()
