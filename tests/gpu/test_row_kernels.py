"""Softmax, cross-entropy, the norms and reductions, on sizes that reach each kernel's paths."""

import attrs
import numpy
import pytest

from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.check import check
from dnnbackend.gpu.kernels.reduction import Reduction
from dnnbackend.runtime.spec import TensorSpec
from tests.helpers import spec

FIRST, LAST = "channels_first", "channels_last"
pytestmark = pytest.mark.backend("rocm", "cuda")


def path_of(reduction):
    tiling = reduction._tiling
    kernel = "held" if reduction.is_held else "split" if reduction.is_split else "streamed"
    traits = {
        "across": tiling.columns_adjoin,
        "ragged": tiling.is_ragged,
        "tallies": reduction.tallies,
    }
    return " ".join([kernel, *(name for name, is_so in traits.items() if is_so)])


@pytest.fixture
def paths(support, monkeypatch):
    """Checks our kernel on a problem, and returns the path that each of its reductions took."""
    taken, prepare = [], Reduction.prepare
    monkeypatch.setattr(
        Reduction, "prepare", lambda self, device: taken.append(self) or prepare(self, device)
    )

    def checked(problem, *kinds_of_data, reuses=None):
        others = {runner.name for runner in support.runners(problem)} - {"kernel"}
        ours = support.with_config(denied_algorithms=sorted(others))
        problem = attrs.evolve(problem, in_place=bool(reuses))
        for data in kinds_of_data or [Data.NORMAL]:
            assert "kernel" in check(ours, Case(problem, data=data, reuses=reuses))
        taken.clear()
        next(each for each in ours.runners(problem) if each.name == "kernel").prepared()
        return [path_of(each) for each in taken]

    return checked


ROWS = [
    ((9, 1000), "bfloat16", "held"),
    ((11, 577), "float16", "held ragged"),
    ((3, 17001), "float16", "streamed ragged"),
    ((2, 25001), "float32", "split ragged"),
    ((2, 21, 12, 14), "float16", "held across"),
    ((1, 1100, 12), "float32", "split across"),
]


@pytest.mark.parametrize(("shape", "dtype", "path"), ROWS)
def test_softmax(support, paths, shape, dtype, path):
    problem = support.problem("softmax", spec(*shape, dtype=dtype), 1, log=dtype == "float32")
    assert paths(problem, Data.WIDE, Data.LARGE_MEAN, Data.NON_FINITE, reuses="x") == [path]


@pytest.mark.parametrize(("shape", "dtype", "path"), ROWS[1:2])
def test_softmax_backward(support, paths, shape, dtype, path):
    y = spec(*shape, dtype=dtype)
    assert paths(support.problem("softmax_backward", y, y, 1), reuses="dy") == [path]


@pytest.mark.parametrize(("shape", "dtype", "path"), ROWS[1::2])
def test_cross_entropy(support, paths, shape, dtype, path):
    logits, labels = spec(*shape, dtype=dtype), spec(shape[0], *shape[2:], dtype="int64")
    problem = support.problem("cross_entropy", logits, labels, smoothing=0.1)
    assert paths(problem, Data.NORMAL, Data.LARGE_MEAN, Data.NON_FINITE) == [path]


def test_a_long_row_may_begin_with_only_minus_infinity(support):
    x = numpy.full((2, 25001), -numpy.inf, "float32")
    x[0, -2:] = -1e30
    y = support.softmax(support.device.to_device(x), log=True, algorithm="kernel").numpy()
    numpy.testing.assert_allclose(y[0], [*x[0, :-2], -numpy.log(2), -numpy.log(2)], rtol=1e-6)
    assert numpy.isnan(y[1]).all()


@pytest.mark.parametrize(
    ("shape", "dtype", "wide", "forward", "backward"),
    [
        ((530, 96), "float16", "float32", ["held"], ["held tallies", "held"]),
        ((300, 1032), "float32", "float32", ["held"], ["held tallies", "streamed across"]),
        ((2, 13000), "float64", "float64", ["split"] * 2, ["split", "held across"]),
    ],
)
def test_layer_norm(support, paths, shape, dtype, wide, forward, backward):
    x, parameter = spec(*shape, dtype=dtype), spec(shape[-1], dtype=wide)
    training = support.problem("layer_norm_training", x, parameter, parameter)
    assert paths(training, Data.LARGE_MEAN) == forward
    assert paths(training.as_backward(x, training.saved_mean, training.saved_inv_std)) == backward


@pytest.mark.parametrize(
    ("shape", "groups", "layout", "forward", "backward"),
    [
        ((2, 20, 16, 16), 2, FIRST, 1, 2),
        ((1, 40, 120, 112), 4, LAST, 3, 4),
    ],
)
def test_group_norm(support, paths, shape, groups, layout, forward, backward):
    x, parameter = spec(*shape, dtype="float16", layout=layout), spec(shape[1], dtype="float16")
    training = support.problem(
        "group_norm_training", x, groups, parameter, parameter, activation="silu"
    )
    assert len(paths(training, Data.LARGE_MEAN)) == forward
    gradient = training.as_backward(x, training.saved_mean, training.saved_inv_std)
    assert len(paths(gradient)) == backward


def test_a_norm_of_each_channel_moves_vectors_of_an_odd_row(support, paths):
    x, parameter = spec(2, 3, 1001, dtype="float16"), spec(3, dtype="float16")
    problem = support.problem("group_norm", x, 3, parameter, parameter, activation="gelu")
    assert paths(problem) == ["held ragged"]


@pytest.mark.parametrize(("shape", "layout"), [((3, 8, 900), FIRST), ((1, 8, 40000), LAST)])
def test_a_group_keeps_its_digits(support, shape, layout):
    x = numpy.random.default_rng(0).normal(1e6, 1, shape).astype("float32")
    x[0, 0, 0] = 0  # the first group's pivot may then be an outlier
    tensor = support.transform(support.device.to_device(x), layout=layout)
    got = support.group_norm_training(tensor, 2, epsilon=0, algorithm="kernel")
    exact = x.reshape(len(x), 2, -1).astype(numpy.longdouble)
    for result, want in zip(got[1:], (exact.mean(2), 1 / exact.std(2)), strict=True):
        numpy.testing.assert_allclose(result.numpy(), want, rtol=2e-6)


@pytest.mark.parametrize(
    ("operation", "shape", "axes", "path"),
    [
        ("mean", (5, 30, 200), (0, 2), "held"),
        ("max", (60001,), None, "split ragged"),
        ("min", (1100, 24), 0, "split across"),
    ],
)
def test_reduce(support, paths, operation, shape, axes, path):
    x = spec(*shape, dtype="float16")
    forward = support.problem("reduce", operation, x, axes)
    assert paths(forward, Data.INTEGERS, Data.NON_FINITE) == [path]
    backward = support.problem("reduce_backward", operation, x, forward.y, forward.y, axes)
    assert paths(backward, Data.INTEGERS) == [path] * forward.selects


def test_rows_that_are_misaligned_differently_are_not_ragged(support, paths):
    x = TensorSpec((11, 577), "float16", (-579, 1))
    assert paths(support.problem("softmax", x)) == ["held"]


def test_wide_indices_and_more_tiles_than_blocks(support, paths, monkeypatch):
    monkeypatch.setattr("dnnbackend.gpu.kernels.source.INDEX_LIMIT", 0)
    monkeypatch.setattr("dnnbackend.gpu.kernels.reduction.LARGEST_GRID", 3)
    assert paths(support.problem("softmax", spec(13, 1001))) == ["held ragged"]


def test_much_transposed_data_is_copied_first(support):
    for rows, algorithm in (8, "kernel"), (1024, "packed_copies"):
        x = TensorSpec((rows, 768), "float16", (1, rows))
        assert support.runners(support.problem("layer_norm", x))[0].name == algorithm
