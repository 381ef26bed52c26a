"""Our kernels for linear layers and dense convolutions, at sizes that the suite does not reach."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dnnbackend as dnn
from dnnbackend import ConvolutionDescriptor as Conv
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.check import check
from dnnbackend.cuda.device import HOPPER
from dnnbackend.cuda.tensor_cores import layers, schedule
from tests.cuda.helpers import HALVES, KINDS_OF_DATA, NOT_OURS, layer_problem

pytestmark = pytest.mark.backend("cuda")


@pytest.fixture
def hopper(support):
    return on_hopper(support)


@pytest.fixture
def small_gpu(hopper, monkeypatch):
    """With so few multiprocessors, a block gets many tiles of a small layer."""
    monkeypatch.setattr(hopper.device, "multiprocessors", 4)
    monkeypatch.setattr(layers, "_DIRECT", [])
    return hopper


def only_ours(support):
    others = "gemm*", "implicit_gemm*", "stem", "*_copies", "depthwise*", "*_slices"
    return support.with_config(denied_algorithms=[*NOT_OURS, *others])


def on_hopper(support):
    if support.device.capability != HOPPER:
        pytest.skip("needs Hopper")
    return only_ours(support)


def is_checked(support, case, kernel):
    return any(name.startswith(kernel) for name in check(support, case))


@pytest.mark.parametrize("tile", layers._PIPELINED, ids=lambda tile: tile.name)
def test_every_tile_is_right(hopper, monkeypatch, tile):
    monkeypatch.setattr(layers, "_PIPELINED", [tile])
    monkeypatch.setattr(layers, "_DIRECT", [])
    if tile.splits == 1:  # the others' blocks have one tile each, and some need a multiprocessor
        monkeypatch.setattr(hopper.device, "multiprocessors", 4)
    for depth in (72, 520)[tile.splits > 1 :]:  # a block keeps the first w, but not the second
        if tile.in_patches:
            sizes = (2, min(depth, 200), 13, 19), (40, min(depth, 200), 3, 3), Conv(1)
        else:
            sizes = (650, depth), (136, depth)
        problem = layer_problem(hopper, *sizes, spare=8, activation="relu")
        assert tile.name in check(hopper, Case(problem, data=Data.INTEGERS))


@pytest.mark.parametrize("tile", layers._DIRECT, ids=lambda tile: tile.name)
def test_every_direct_tile_is_right(support, monkeypatch, tile):
    monkeypatch.setattr(layers, "_PIPELINED", [])
    monkeypatch.setattr(layers, "_DIRECT", [tile])
    support = only_ours(support)
    for depth in 1096, 77:
        problem = layer_problem(support, (19, depth), (21, depth))
        assert tile.name in check(support, Case(problem))


@pytest.mark.parametrize(
    "sizes",
    [((700, 72), (2, 72)), ((700, 72), (139, 72)), ((2, 64, 13, 19), (21, 64, 3, 3), Conv(1))],
    ids=str,
)
def test_any_number_of_filters_is_right(small_gpu, sizes):
    problem = layer_problem(small_gpu, *sizes, has_side=False)
    assert is_checked(small_gpu, Case(problem), "pipelined")


def test_bands_cover_every_tile(small_gpu, monkeypatch):
    """There are two whole bands and a short one."""
    monkeypatch.setattr(schedule, "_CACHED_BYTES", 0)
    monkeypatch.setattr(layers, "_PIPELINED", [schedule.Tile(64, 16, teams=4)])
    problem = layer_problem(small_gpu, (37 * 64 - 5, 72), (5 * 16, 72))
    assert is_checked(small_gpu, Case(problem), "pipelined")


def test_a_wide_tile_reuses_its_buffers_and_may_run_in_place(small_gpu, monkeypatch):
    [tile] = widest = [max(layers._PIPELINED, key=lambda tile: tile.columns)]
    monkeypatch.setattr(layers, "_PIPELINED", widest)
    sizes = (700, 72), (264, 72)
    problem = layer_problem(small_gpu, *sizes, has_side=False)
    assert tile.name in check(small_gpu, Case(problem))
    x, w, y = (dnn.TensorSpec(shape, "float16") for shape in (*sizes, (700, 264)))
    problem = small_gpu.problem("linear", x, w, side_input=y, in_place=True)
    assert tile.name in check(small_gpu, Case(problem, reuses="side_input"))


@settings(max_examples=settings().max_examples // 10)  # each compiles two kernels
@given(data=st.data(), dtype=HALVES, kind=KINDS_OF_DATA, spare=st.sampled_from([0, 8]))
def test_drawn_convolutions_are_right(support, data, dtype, kind, spare):
    def integers(count, low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * count))

    support, longest = on_hopper(support), data.draw(st.sampled_from([1, 3]))
    padding = integers(2, 0, 4), integers(2, 0, 4)
    conv = Conv(padding, integers(2, 1, longest), integers(2, 1, longest))
    batch, channels, filters = *integers(1, 1, 3), *integers(2, 1, 20)
    x = batch, 8 * channels, *integers(2, 10, 21)
    w = 8 * filters, 8 * channels, *integers(2, 1, 4)
    problem = layer_problem(support, x, w, conv, dtype, spare, data.draw(st.booleans()))
    assert is_checked(support, Case(problem, data=kind), ("pipelined", "direct"))


@settings(max_examples=settings().max_examples // 10)
@given(data=st.data(), dtype=HALVES, kind=KINDS_OF_DATA, unit=st.sampled_from([1, 8]))
def test_drawn_linear_layers_are_right(support, data, dtype, kind, unit):
    rows, depth, columns = (unit * data.draw(st.integers(1, 40)) for _ in range(3))
    problem = layer_problem(support, (rows + 1, depth), (columns, depth), None, dtype, unit)
    assert is_checked(only_ours(support), Case(problem, data=kind), ("pipelined", "direct"))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_an_activation_is_right_for_every_value(small_gpu, dtype, activation):
    """x holds each 16-bit pattern once, and w passes it on. No other runner sees so many."""
    x = np.zeros((1 << 16, 8), dnn.TensorSpec((), dtype).dtype)
    x[:, 0] = np.arange(1 << 16, dtype="uint16").view(x.dtype)
    w = np.eye(8, dtype=x.dtype)
    y = small_gpu.linear(*map(small_gpu.device.to_device, (x, w)), activation=activation)
    with np.errstate(all="ignore"):
        exact = dnn.get_backend("reference").activate(x[:, 0].astype("float64"), activation)
        got, exact = y.numpy()[:, 0].astype("float64"), exact.numpy()
    unit, tiny = (2**-11, 2**-24) if dtype == "float16" else (2**-8, 2**-120)
    np.testing.assert_allclose(got, exact, rtol=1.1 * unit, atol=tiny)


@pytest.mark.parametrize(
    ("parts", "samples", "channels", "dtype"),
    [
        ("norm relu", 1, 520, "float16"),
        ("norm relu", 40, 72, "bfloat16"),
        ("gate", 40, 24, "float16"),
        ("norm leaky_relu gate", 3, 328, "bfloat16"),
    ],
)
def test_a_prologue_gives_the_answer_of_its_parts(support, parts, samples, channels, dtype):
    """With these values, the parts round nothing."""
    on_hopper(support)
    rng, device = np.random.default_rng(0), support.device

    def integers(*shape):
        values = rng.integers(-2, 3, shape)
        if len(shape) == 1:
            return device.to_device(values, dtype="float32")
        return device.to_device(values, dtype=dtype, layout="channels_last")

    x, gate = integers(samples, channels, 7, 9), integers(samples, channels, 1, 1)
    w, variance = integers(72, channels, 1, 1), device.full((channels,), 0.75, "float32")
    norm = dnn.BatchNorm(*(integers(channels) for _ in range(3)), variance, 0.25)
    activations = {"relu": "relu", "leaky_relu": dnn.Activation("leaky_relu", alpha=0.5)}

    def function(x, gate):
        for part in parts.split():
            if part == "norm":
                x = support.batch_norm_inference(x, norm)
            elif part == "gate":
                x = support.elementwise("multiply", x, gate)
            else:
                x = support.activate(x, activations[part])
        return support.convolve(x, w, Conv())

    program = support.compile(function, x, gate)
    assert [step.problem.op.name for step in program.steps] == ["convolve_with_prologue"]
    np.testing.assert_array_equal(program(x, gate).numpy(), function(x, gate).numpy())
