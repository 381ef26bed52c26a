"""Which of our kernels a layer is offered, and that they compile. No GPU is needed."""

from types import SimpleNamespace

import pytest

import dnnbackend as dnn
from dnnbackend import ConvolutionDescriptor as Conv
from dnnbackend.cuda import tensor_cores
from dnnbackend.cuda.tensor_cores import layers, pipelined
from dnnbackend.cuda.tensor_cores.layer import as_layer
from dnnbackend.cuda.tensor_cores.schedule import schedule
from tests.cuda.helpers import A100, H100, compiled_first_choice, layer_problem


def problem(*arguments, **settings):
    return layer_problem(dnn.get_backend("reference"), *arguments, **settings)


def firsts(gpu, problem):
    runners = layers.runners(SimpleNamespace(**gpu), problem)
    return [runner.name for runner in runners if not runner.last_resort]


@pytest.mark.parametrize(
    ("gpu", "layer"),
    [
        (H100, ((5000, 200), (328, 200))),
        (H100, ((1, 256, 9, 9), (64, 256, 3, 3), Conv(1, 2), "bfloat16")),
        (H100, ((8, 32, 64, 64), (32, 32, 3, 3), Conv(1))),
        (H100, ((8, 64, 64, 64), (3, 64, 1, 1), Conv(), "float16", 0, False)),
        (A100, ((3, 50), (7, 50))),
    ],
    ids=["matrix", "split_windows", "patches", "odd_filters", "direct"],
)
def test_the_first_choice_compiles_and_sets_up_before_it_waits(gpu, layer, caplog):
    compiled_first_choice(layers.runners, gpu, problem(*layer), caplog)


@pytest.mark.parametrize(
    "layer",
    [
        ((500, 100), (64, 100)),
        ((500, 64), (100, 64)),
        ((500, 64), (64, 64), None, "float16", 4),
        ((500, 64), (64, 64), None, "float32"),
        ((2, 64, 40, 40), (64, 64, 3, 3), Conv(stride=9)),
        ((2, 64, 40, 40), (64, 64, 3, 3), Conv(200)),
        ((2, 64, 40, 40), (64, 64, 3, 3), Conv(flip_filter=True)),
        ((2, 64, 40, 40), (64, 32, 3, 3), Conv(groups=2)),
        ((2, 64, 9, 9, 9), (64, 64, 3, 3, 3), Conv()),
    ],
    ids=str,
)
def test_the_copy_engine_gets_nothing_that_it_cannot_address(layer):
    runners = layers.runners(SimpleNamespace(**H100), problem(*layer))
    assert not any(runner.name.startswith("pipelined") for runner in runners)


def test_every_schedule_fits_in_shared_memory():
    device = SimpleNamespace(**H100)
    for size, channels, taps in (7, 2048, 3), (56, 64, 5), (200, 8, 1), (64, 640, 1):
        x, w = (4, channels, size, size), (256, channels, taps, taps)
        layer = as_layer(problem(x, w, Conv(taps // 2)))
        schedules = [each for tile in layers._PIPELINED if (each := schedule(device, layer, tile))]
        assert 0 < max(each.shared_bytes for each in schedules) <= device.shared_bytes


def test_cublas_comes_first_for_a_long_product_unless_that_costs_a_pass():
    sizes = (8192, 4096), (4096, 4096)
    assert not firsts(H100, problem(*sizes, activation=None))
    assert firsts(H100, problem(*sizes, activation="gelu"))


@pytest.mark.parametrize("depth", [8, 16, 24, 50])
def test_the_direct_kernel_gets_no_large_result(depth):
    names = firsts(H100, problem((400_000, depth), (96, depth)))
    assert not any(name.startswith("direct") for name in names)


def test_ours_come_first_for_a_large_window():
    """cuDNN takes 50 times as long."""
    sizes = (32, 512, 7, 7), (4096, 512, 7, 7), Conv()
    assert firsts(H100, problem(*sizes, has_side=False, activation="relu"))


def test_before_hopper_a_linear_layer_gets_the_convolutions_kernel(caplog):
    linear = problem((5000, 200), (328, 200))
    name = compiled_first_choice(tensor_cores.linear_runners, A100, linear, caplog)
    assert name.startswith("implicit_gemm")


@pytest.mark.parametrize(
    ("depth", "filters", "is_ours"), [(64, 3, True), (768, 1001, True), (64, 1001, False)]
)
def test_odd_filters_are_ours_if_the_products_hide_the_stores(depth, filters, is_ours):
    linear = problem((50_000, depth), (filters, depth), has_side=False)
    assert bool(firsts(H100, linear)) == is_ours


@pytest.mark.parametrize(
    ("batch", "channels", "is_ours"), [(64, 128, True), (64, 160, False), (2, 160, True)]
)
def test_a_very_long_strided_layer_is_ours_if_it_reads_whole_lines(batch, channels, is_ours):
    shapes = (batch, channels, 100, 100), (128, channels, 3, 3)
    assert bool(firsts(H100, problem(*shapes, Conv(1, 2), has_side=False))) == is_ours


def test_a_window_that_covers_the_image_is_a_matrix():
    layer = as_layer(problem((5, 64, 7, 7), (32, 64, 7, 7), Conv()))
    assert layer.x.shape == (5, 7 * 7 * 64)


def test_weights_whose_rows_overlap_are_not_prefetched_beyond_their_end(reference):
    x, w = dnn.TensorSpec((500, 512), "float16"), dnn.TensorSpec((256, 512), "float16", (8, 1))
    layer = as_layer(reference.problem("linear", x, w))
    assert pipelined.prefetched_bytes(layer) == 2 * (255 * 8 + 512)
