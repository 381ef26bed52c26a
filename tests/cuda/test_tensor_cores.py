"""Our tensor-core convolutions, with sizes and tiles that small drawn cases do not reach."""

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dnnbackend as dnn
from dnnbackend import ConvolutionDescriptor as Conv
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.check import check
from dnnbackend.cuda.device import HOPPER
from dnnbackend.cuda.tensor_cores import grid, implicit_gemm
from tests.cuda.helpers import (
    HALVES,
    LAYER_KERNELS,
    NOT_OURS,
    last,
    layer_problem,
    sliced,
    tiled_transposed,
)

pytestmark = pytest.mark.backend("cuda")

SCALES = {"conv_scale": 0.002, "side_scale": -2}
BY_WARPS = [tile for tile in implicit_gemm._TILES if not tile.by_warpgroups]
BY_WARPGROUPS = [tile for tile in implicit_gemm._TILES if tile.by_warpgroups]


@pytest.fixture
def only_ours(support):
    return support.with_config(
        denied_algorithms=[*NOT_OURS, *LAYER_KERNELS, "gemm*", "im2col", "*_copies", "depthwise*"]
    )


def layer(x, w, conv, dtype, layout="channels_last"):
    return (dnn.TensorSpec.packed(s, dtype, layout) for s in (x, w, conv.output_shape(x, w)))


def fused(support, x, w, y, conv, activation="silu"):
    """A case with every part of the epilogue, in place."""
    bias = dnn.TensorSpec(w.shape[:1], "float32" if x.dtype == "int8" else x.dtype)
    parts = {"bias": bias, "side_input": y, "activation": activation, "in_place": True}
    problem = support.problem("fused_convolve", x, w, conv, **parts, **SCALES)
    return Case(problem, SCALES, reuses="side_input")


def is_checked(support, case, kernel):
    return any(name.startswith(kernel) for name in check(support, case))


@pytest.mark.parametrize("tile", BY_WARPS, ids=lambda tile: tile.name)
@pytest.mark.parametrize("layout", dnn.Layout)
def test_every_tile_is_right(only_ours, monkeypatch, tile, layout):
    monkeypatch.setattr(implicit_gemm, "_TILES", [tile])
    conv = Conv(1)
    x, w, y = layer((3, 80, 9, 11), (136, 80, 3, 3), conv, "float16", layout)
    assert tile.name in check(only_ours, fused(only_ours, x, w, y, conv))
    x, w, _ = layer((3, 400, 9, 11), (136, 400, 1, 1), Conv(), "int8", layout)
    assert tile.name in check(only_ours, Case(only_ours.problem("convolve", x, w, Conv())))


@pytest.mark.parametrize(
    ("channels", "filters", "dtype"),
    [(36, 58, "float16"), (26, 21, "bfloat16"), (21, 44, "float16"), (20, 6, "int8")],
)
def test_channels_that_fill_no_vectors_are_right(only_ours, channels, filters, dtype):
    conv = Conv(1)
    x, w, y = layer((3, channels, 9, 11), (filters, channels, 3, 3), conv, dtype)
    assert is_checked(only_ours, fused(only_ours, x, w, y, conv), "implicit_gemm")


@pytest.mark.parametrize("spare", [1, 4])
def test_groups_in_slices_that_fill_no_vectors_are_right(only_ours, spare):
    conv = Conv(1, groups=3)
    x, w = sliced((2, 48, 9, 11), "float16", spare), last((48, 16, 3, 3), "float16")
    for problem in (
        only_ours.problem("convolve", x, w, conv, out=x),
        only_ours.problem("convolve_backward_filter", x, x, conv, w.shape),
    ):
        assert is_checked(only_ours, Case(problem), "grouped")


@pytest.mark.parametrize("tile", BY_WARPGROUPS, ids=lambda tile: tile.name)
def test_every_tile_of_warpgroups_is_right(only_ours, monkeypatch, tile):
    if only_ours.device.capability != HOPPER:
        pytest.skip("needs Hopper")
    monkeypatch.setattr(implicit_gemm, "_TILES", [tile])
    conv = Conv(1, groups=2)
    x, w, y = layer((3, 144, 9, 11), (272, 72, 3, 3), conv, "bfloat16")
    assert tile.name in check(only_ours, fused(only_ours, x, w, y, conv))


@pytest.mark.parametrize(
    ("x", "w", "dtype"),
    [
        ((3, 72, 9, 11), (72, 40, 2, 2), "float16"),
        ((2, 24, 3, 5, 4), (24, 136, 1, 3, 2), "bfloat16"),
        ((2, 16, 70), (16, 8, 4), "float16"),
    ],
    ids=str,
)
def test_a_transposed_convolution_with_tiled_windows_is_right(only_ours, x, w, dtype):
    problem = tiled_transposed(only_ours, x, w, dtype)
    for data in Data.NORMAL, Data.NON_FINITE:
        assert is_checked(only_ours, Case(problem, data=data), "implicit_gemm")


def test_a_program_doubles_an_image_into_a_concatenation_with_one_launch(support):
    rng, conv = numpy.random.default_rng(0), Conv(stride=2)
    x, w, skip = (
        support.device.to_device(rng.integers(-2, 3, s), dtype="float16", layout="channels_last")
        for s in [(2, 32, 5, 6), (32, 16, 2, 2), (2, 16, 10, 12)]
    )

    def function(x, skip):
        doubled = support.activate(support.convolve_transposed(x, w, conv), "relu")
        return support.concatenate([support.activate(skip, "relu"), doubled], 1)

    program = support.compile(function, x, skip)
    assert [len(step.steps) for step in program.steps] == [0, 0]
    numpy.testing.assert_array_equal(program(x, skip).numpy(), function(x, skip).numpy())


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_window_that_covers_the_image_is_never_left_to_cudnn_as_it_is(support, dtype):
    x, w = last((32, 512, 7, 7), dtype), last((4096, 512, 7, 7), dtype)
    first = support.runners(support.problem("convolve", x, w, Conv()))[0]
    assert first.name.startswith(("patch_rows", "pipelined"))


def test_a_patch_embedding_copies_nothing(support):
    if support.device.capability != HOPPER:
        pytest.skip("needs Hopper")
    problem = layer_problem(support, (3, 3, 32, 48), (40, 3, 16, 16), Conv(stride=16))
    plan = support.plan(problem)
    assert (plan.algorithm, len(plan.steps), plan.scratch_bytes) == ("patch_rows", 1, 0)
    assert "patch_rows" in check(support.with_config(best_algorithm_only=True), Case(problem))


@pytest.mark.parametrize(("width", "stride"), [(8, 1), (24, 2), (48, 1)])
def test_every_tiling_of_groups_is_right(only_ours, monkeypatch, width, stride):
    monkeypatch.setattr(grid, "_OFFERED", None)
    support, conv = only_ours, Conv(1, stride, groups=5)
    x, w, y = layer((5, 5 * width, 13, 37), (5 * width, width, 3, 3), conv, "bfloat16")
    backward = support.problem("convolve_backward_data", y, w, conv, x.shape)
    assert is_checked(support, Case(backward, data=Data.INTEGERS), "grouped")
    gradient = support.problem("convolve_backward_filter", x, y, conv, w.shape)
    assert is_checked(support, Case(gradient, data=Data.INTEGERS), "grouped")


@pytest.mark.parametrize("kind", ["forward", "fused", "backward", "filter"])
@settings(max_examples=settings().max_examples // 10)  # each compiles several kernels
@given(data=st.data())
def test_drawn_groups_are_right(support, kind, data):
    def integers(count, low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * count))

    batch, groups, channels, filters = *integers(1, 1, 5), *integers(1, 2, 9), *integers(2, 1, 7)
    padding, flip = (integers(2, 0, 4), integers(2, 0, 4)), data.draw(st.booleans())
    conv = Conv(padding, integers(2, 1, 3), integers(2, 1, 2), groups, flip)
    x = batch, 8 * channels * groups, *integers(2, 7, 30)
    w = 8 * filters * groups, 8 * channels, *integers(2, 1, 3)
    x, w, y = layer(x, w, conv, data.draw(HALVES), data.draw(st.sampled_from(dnn.Layout)))
    support = support.with_config(denied_algorithms=[*NOT_OURS, "im2col", "depthwise*"])
    case = {
        "forward": Case(support.problem("convolve", x, w, conv), data=Data.NON_FINITE),
        "fused": fused(support, x, w, y, conv, "gelu"),
        "backward": Case(support.problem("convolve_backward_data", y, w, conv, x.shape)),
        "filter": Case(
            support.problem("convolve_backward_filter", x, y, conv, w.shape, accumulate=True, out=w)
        ),
    }[kind]
    assert is_checked(support, case, "grouped")


def test_a_nan_stays_in_its_group(support):
    x, w = numpy.ones((2, 72, 9, 9)), numpy.ones((72, 24, 3, 3))
    x[:, 24] = numpy.nan
    x, w = (support.device.to_device(a, dtype="float16", layout="channels_last") for a in (x, w))
    y = support.convolve(x, w, Conv(groups=3)).numpy()
    assert numpy.isnan(y[:, 24:48]).all()
    assert (y[:, :24] == 216).all()
    assert (y[:, 48:] == 216).all()


@pytest.mark.parametrize("layout", dnn.Layout)
def test_int8_runs_on_int8_hardware(support, layout):
    x, w, y = layer((2, 64, 14, 14), (64, 64, 3, 3), Conv(1), "int8", layout)
    for problem in (
        support.problem("convolve", x, w, Conv(1)),
        fused(support, x, w, y, Conv(1)).problem,
    ):
        assert support.plan(problem).algorithm.startswith("implicit_gemm")


@pytest.mark.parametrize("activation", ["silu", "gelu", "hard_swish", "relu6"])
def test_any_activation_is_fused_into_a_1_by_1(support, activation):
    x, w = last((32, 40, 28, 28), "float16"), last((240, 40, 1, 1), "float16")
    parts = {"bias": dnn.TensorSpec((240,), "float16"), "activation": activation}
    assert not support.plan(support.problem("fused_convolve", x, w, Conv(), **parts)).steps
