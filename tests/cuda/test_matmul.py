"""Matmul through cuBLASLt."""

import numpy
import pytest

import dnnbackend as dnn
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.check import check
from dnnbackend.ops.matmul import MatmulProblem
from tests.helpers import spec

pytestmark = pytest.mark.backend("cuda")

# The strides of a, b and y, which are (2, 3, 16, 24), (2, 3, 24, 40) and (2, 3, 16, 40).
STRIDES = {
    "packed": (None, None, None),
    "transposed factors": ((1152, 384, 1, 16), (2880, 960, 1, 24), None),
    "transposed result": (None, None, (1920, 640, 1, 16)),
    "odd leading dimensions": ((1200, 400, 25, 1), (2952, 984, 41, 1), (1968, 656, 41, 1)),
    "odd batch strides": ((1155, 385, 24, 1), (2883, 961, 40, 1), (1923, 641, 40, 1)),
    "heads within tokens": ((1152, 24, 72, 1), (2880, 24, 1, 72), (1920, 40, 120, 1)),
    "shared weights": (None, (0, 0, 40, 1), None),
    "a shared left factor": ((0, 0, 24, 1), None, None),
    "weights for each head": (None, (0, 960, 40, 1), None),
    "a reversed batch": ((-1152, -384, 24, 1), None, None),
}
SHAPES = (2, 3, 16, 24), (2, 3, 24, 40), (2, 3, 16, 40)


@pytest.fixture
def support(support):
    return support.with_config(denied_algorithms=("as_*", "kernel", "*_copies", "*_after"))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("strides", STRIDES)
def test_strided_batches_need_no_copy(support, strides, dtype):
    for is_plain in True, False:
        pairs = zip(SHAPES, STRIDES[strides], strict=True)
        a, b, y = (dnn.TensorSpec(shape, dtype, steps, is_plain) for shape, steps in pairs)
        problem = support.problem("matmul", a, b, out=y, accumulate=not is_plain)
        assert support.plan(problem).algorithm == "gemm0"
        assert "gemm0" in check(support, Case(problem))


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_wide_result_is_never_rounded(support, dtype, accumulate):
    rng, device = numpy.random.default_rng(0), support.device
    a, b, y = (rng.integers(0, 9, shape) for shape in [(24, 8192), (8192, 16), (24, 16)])
    factors = [device.to_device(each, dtype=dtype) for each in (a, b)]
    problem = MatmulProblem(
        a=factors[0].spec, b=factors[1].spec, y=spec(24, 16), accumulate=accumulate
    )
    for runner in support.runners(problem):
        out = device.to_device(y, dtype="float32")
        support.plan(problem, algorithm=runner.name)(*factors, out)
        assert (out.numpy() == a @ b + accumulate * y).all()
    assert support.plan(problem).algorithm == "gemm0"


@pytest.mark.parametrize("a", [(24, 1), (3, 24, 1)])
def test_one_term_is_a_plain_multiplication(support, a):
    problem = support.problem("matmul", spec(*a, dtype="float16"), spec(1, 40, dtype="float16"))
    assert support.plan(problem).algorithm == "outer_product"
    assert "outer_product" in check(support, Case(problem))


def test_tf32_must_be_allowed(support):
    problem = support.problem("matmul", spec(256, 16), spec(16, 256))
    assert not any("tf32" in name for name in check(support, Case(problem)))
    allowing = support.with_config(allow_tf32=True)
    assert allowing.plan(problem).algorithm == "gemm0_tf32"
    assert "gemm0_tf32" in check(allowing, Case(problem))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("strides", [None, (16, 4, 8, 1)], ids=["one_axis", "two_axes"])
def test_a_batch_may_be_longer_than_a_grid(support, strides, dtype):
    a = dnn.TensorSpec((40_000, 2, 2, 4), dtype, strides)
    problem = support.problem("matmul", a, spec(40_000, 2, 4, 2, dtype=dtype))
    unrestricted = support.with_config(denied_algorithms=())
    assert unrestricted.plan(problem).algorithm in check(
        unrestricted, Case(problem, data=Data.INTEGERS)
    )
