"""Which of our other kernels a convolution is offered, and that they compile. No GPU is needed."""

from types import SimpleNamespace

import pytest

import dnnbackend as dnn
from dnnbackend import ConvolutionDescriptor as Conv
from dnnbackend.cuda import stem, tensor_cores
from dnnbackend.cuda.tensor_cores import transposed
from tests.cuda.helpers import (
    A100,
    H100,
    compiled_first_choice,
    layer_problem,
    tiled_transposed,
)


@pytest.mark.parametrize(
    ("runners", "layer", "kernel"),
    [
        (stem.runners, ((1, 3, 64, 64), (96, 3, 4, 4), Conv(0, 4)), "stem"),
        (tensor_cores.runners, ((1, 72, 9, 9), (72, 24, 3, 3), Conv(1, groups=3)), "grouped"),
        (tensor_cores.runners, ((1, 36, 9, 9), (26, 36, 3, 3), Conv(1)), "implicit_gemm"),
    ],
    ids=["stem", "grouped", "short_runs"],
)
def test_the_first_choice_compiles(reference, runners, layer, kernel, caplog):
    problem = layer_problem(reference, *layer, has_side=False)
    assert compiled_first_choice(runners, H100, problem, caplog).startswith(kernel)


@pytest.mark.parametrize("gpu", [H100, A100], ids=["H100", "A100"])
def test_only_hopper_gets_warpgroups(reference, gpu, caplog):
    problem = tiled_transposed(reference, (8, 256, 32, 32), (256, 128, 2, 2))
    name = compiled_first_choice(transposed.runners, gpu, problem, caplog)
    assert name.endswith("_w") == (gpu is H100)


@pytest.mark.parametrize(
    ("window", "conv", "options"),
    [
        (3, Conv(stride=2), {}),
        (2, Conv(stride=3), {}),
        (2, Conv(1, 2), {"output_padding": 1}),
        (2, Conv(stride=2), {"output_padding": 1}),
        (2, Conv(stride=2, groups=2), {}),
        (2, Conv(stride=2, flip_filter=True), {}),
    ],
    ids=str,
)
def test_other_transposed_convolutions_are_left_to_cudnn(reference, window, conv, options):
    tiled = tiled_transposed(reference, (2, 16, 4, 4), (16, 8, window, window))
    problem = reference.problem("convolve_transposed", tiled.x, tiled.w, conv, **options)
    offers = (list(transposed.runners(SimpleNamespace(**H100), each)) for each in (tiled, problem))
    assert list(map(bool, offers)) == [True, False]


@pytest.mark.parametrize(
    ("channels", "filters", "layout", "is_first"),
    [
        (58, 58, "channels_last", True),
        (256, 255, "channels_last", True),
        (64, 64, "channels_last", False),
        (514, 512, "channels_last", False),
        (58, 58, "channels_first", False),
    ],
)
def test_ours_is_first_for_channels_that_fill_no_vectors(
    reference, channels, filters, layout, is_first
):
    shapes = (8, channels, 28, 28), (filters, channels, 3, 3)
    operands = (dnn.TensorSpec.packed(shape, "float16", layout) for shape in shapes)
    problem = reference.problem("convolve", *operands, Conv(1))
    assert next(tensor_cores.runners(SimpleNamespace(**H100), problem)).last_resort != is_first


@pytest.mark.parametrize(("side", "is_offered"), [(1024, True), (8192, False)])
def test_no_offset_into_the_padding_overflows(reference, side, is_offered):
    """Four planes of padding are 2**31 elements of the larger image."""
    sizes = (1, 8, 1, side, side), (8, 8, 9, 1, 1), Conv((4, 0, 0))
    runners = tensor_cores.runners(SimpleNamespace(**A100), layer_problem(reference, *sizes))
    assert any(runners) == is_offered
