"""Each way in which resampling.cu shares its work, on problems small enough for the simulator."""

import itertools

import numpy as np
import pytest

from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.check import check
from dnnbackend.gpu.kernels import adaptive_pooling, gathering, resampling, resize
from dnnbackend.ops import adaptive_pooling as pools
from dnnbackend.ops import resize as resizes
from tests.helpers import spec

FIRST, LAST = "channels_first", "channels_last"
on_gpus = pytest.mark.backend("rocm", "cuda")


@pytest.fixture
def ours(support):
    return support.with_config(denied_algorithms=["as_*", "by_*", "*_layout", "packed_copies"])


@pytest.fixture
def largest_tasks(monkeypatch):
    monkeypatch.setattr(gathering, "_THREADS_WANTED", 1)


def both_passes(mode, shape, size, dtype, layout):
    """The forward and backward problems, each with its `Gathering`."""
    x, y = (spec(*each, dtype=dtype, layout=layout) for each in (shape, (*shape[:2], *size)))
    if mode in ("max", "average"):
        forward, kernels = pools.adaptive_pool_training(x, mode, size), adaptive_pooling
        backward = pools.adaptive_pool_backward(x, y, y, forward.indices, mode, size)
    else:
        settings = ("linear", True) if mode == "aligned" else (mode, False)
        forward, kernels = resizes.resize(x, size, *settings), resize
        backward = resizes.resize_backward(y, shape, *settings)
    return [(each, kernels.resampling(each).gathering()) for each in (forward, backward)]


def assert_right(support, problem):
    has_ties = problem.mode == "max"
    for data in Data.INTEGERS if has_ties else Data.NORMAL, Data.NON_FINITE:
        assert "kernel" in check(support, Case(problem, data=data))


@on_gpus
@pytest.mark.usefixtures("largest_tasks")
@pytest.mark.parametrize(
    ("arguments", "tasks"),  # the lanes, run and store width of each pass
    [
        (("nearest", (1, 7, 3, 8), (6, 16), "float16", FIRST), [(4, 8, 8), (7, 1, 1)]),
        (("nearest", (1, 16, 2, 3), (82, 123), "float16", LAST), [(8, 4, 8), (8, 1, 8)]),
        (("linear", (1, 3, 9, 16), (4, 5), "bfloat16", LAST), [(3, 1, 1), (3, 8, 8)]),
        (("aligned", (1, 5, 2, 3, 4), (3, 5, 13), "float32", LAST), [(1, 4, 1), (1, 1, 1)]),
        (("average", (3, 3, 10, 12), (7, 7), "float32", FIRST), [(5, 1, 1), (5, 4, 4)]),
        (("max", (1, 6, 9, 16), (4, 3), "float16", FIRST), [(3, 1, 1), (3, 8, 8)]),
        (("max", (2, 4, 3, 11), (5, 2), "float64", LAST), [(2, 1, 2), (2, 2, 2)]),
    ],
)
def test_runs_and_lanes_with_ragged_ends(ours, arguments, tasks):
    problems, choices = zip(*both_passes(*arguments), strict=True)
    assert [(each.lanes, each.run, each.store_width) for each in choices] == tasks
    for problem in problems:
        assert_right(ours, problem)


@on_gpus
@pytest.mark.parametrize(
    "arguments",
    [
        ("max", (1, 3, 70, 150), (2, 1), "float32", FIRST),
        ("max", (1, 24, 40, 41), (1, 2), "float16", LAST),
        ("max", (1, 2, 1, 2), (40, 41), "float32", FIRST),
        ("linear", (1, 12, 2, 3), (33, 47), "float32", LAST),
    ],
)
def test_teams_share_a_large_box(ours, arguments):
    problem, choice = max(both_passes(*arguments), key=lambda each: each[1].team)
    assert min(choice.team_rows, choice.team_columns) > 1
    assert_right(ours, problem)


@on_gpus
@pytest.mark.parametrize("layout", [FIRST, LAST])
def test_a_sparse_gradient_is_written_only_at_the_maxima(ours, monkeypatch, layout):
    monkeypatch.setattr(gathering, "_LARGE", 1)
    _, (problem, choice) = both_passes("max", (2, 5, 9, 15), (2, 4), "float16", layout)
    assert choice.sparse
    assert_right(ours, problem)
    x, dy = np.zeros((1, 1, 33), np.float32), np.float32([[[1, 2]]])
    x[0, 0, 16] = 1  # where the two windows overlap
    x_on, dy = ours.device.to_device(x), ours.device.to_device(dy)
    assert (ours.adaptive_pool_backward(x_on, dy, dy, "max", 2).numpy() == 3 * x).all()


@on_gpus
def test_positions_beyond_32_bits(ours):
    for problem, _ in both_passes("linear", (1, 1, 33_001), (33_002,), "float32", FIRST):
        assert_right(ours, problem)


@on_gpus
def test_several_launches(ours, monkeypatch):
    monkeypatch.setattr(resampling, "LARGEST_GRID", 2)
    assert_right(ours, resizes.resize(spec(1, 1, 20, 20), 35, "linear", False))


@on_gpus
@pytest.mark.usefixtures("largest_tasks")
def test_a_long_average_keeps_its_digits(ours):
    x = ours.device.to_device(np.full((1, 4, 2**17), 0.1, np.float32), layout=LAST)
    assert (ours.adaptive_pool(x, "average", 2).numpy() == np.float32(0.1)).all()


@on_gpus
def test_a_slice_of_a_concatenation_is_written_in_vectors(ours):
    x = np.arange(32, dtype=np.float32).reshape(1, 8, 2, 2)
    joined = ours.device.to_device(np.zeros((1, 12, 4, 4), np.float32), layout=LAST)
    problem = ours.problem("resize", spec(*x.shape), 4, out=joined[:, :8])
    assert resize.resampling(problem).gathering().store_width == 4
    ours.resize(ours.device.to_device(x), 4, out=joined[:, :8])
    assert (
        joined.numpy() == np.pad(x.repeat(2, 2).repeat(2, 3), [(0, 0), (0, 4), (0, 0), (0, 0)])
    ).all()


@on_gpus
def test_global_pooling_is_a_reduction(support):
    problem = support.problem("adaptive_pool", spec(1, 2, 64, 64), "average", 1)
    assert support.plan(problem).algorithm == "as_reduction"


@pytest.mark.parametrize("mode", ["nearest", "linear", "aligned", "average"])
def test_no_run_is_wider_than_its_band_says(mode):
    """The kernel drops its loops where one batch covers that width."""
    for old, new in itertools.product(range(1, 14), repeat=2):
        for _, choice in both_passes(mode, (1, 1, old), (new,), "float32", FIRST):
            band = choice.bands[2]
            t, s = np.ogrid[: band.count, : band.size]
            meets = abs(band.start + t * band.step - s * band.unit) < band.reach
            for run in 1, 2, 8:
                met = np.logical_or.reduceat(meets, range(0, band.count, run))
                ends = band.size - met[:, ::-1].argmax(1)
                assert ((ends - met.argmax(1)) * met.any(1)).max() <= band.width(run)
