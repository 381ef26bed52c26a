"""Our own convolution kernels for images of few channels."""

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dnnbackend as dnn
from dnnbackend import ConvolutionDescriptor as Conv
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.check import check
from tests.cuda.helpers import (
    DIRECTIONS,
    HALVES,
    KINDS_OF_DATA,
    NOT_OURS,
    directions,
    last,
    layer_problem,
)

pytestmark = pytest.mark.backend("cuda")

LAYERS = {
    "resnet": ((2, 3, 45, 70), (64, 3, 7, 7), Conv(3, 2), "float16"),
    "vgg": ((3, 3, 17, 33), (64, 3, 3, 3), Conv(1), "bfloat16"),
    "mobilenet": ((2, 3, 32, 32), (32, 3, 3, 3), Conv("same", 2), "float16"),
    "unread_border": ((1, 4, 16, 38), (32, 4, 5, 5), Conv(0, 2), "bfloat16"),
    "uneven": ((2, 1, 9, 40), (64, 1, 4, 6), Conv(((0, 3), (7, 1)), (1, 2)), "float16"),
    "one_pixel": ((1, 2, 7, 7), (64, 2, 7, 7), Conv(), "float16"),
    "more_tiles_than_blocks": ((150, 2, 18, 18), (32, 2, 3, 3), Conv(1), "float16"),
}


@pytest.fixture
def only_ours(support):
    return support.with_config(denied_algorithms=NOT_OURS)


@pytest.mark.parametrize("layer", LAYERS)
def test_every_direction_is_right(only_ours, layer):
    for problem in directions(only_ours, *LAYERS[layer]):
        for data in Data.NORMAL, Data.INTEGERS, Data.NON_FINITE:
            assert "stem" in check(only_ours, Case(problem, data=data))


@pytest.mark.parametrize(
    "layer",
    [
        ((2, 3, 37, 40), (16, 3, 3, 3), Conv(1, 2)),
        ((2, 3, 40, 72), (104, 3, 4, 4), Conv(0, 4)),
        ((150, 1, 18, 18), (128, 1, 3, 3), Conv(1)),
    ],
    ids=str,
)
def test_the_forward_pass_takes_any_eights_of_filters_and_writes_slices(only_ours, layer):
    problem = layer_problem(only_ours, *layer, spare=8, has_side=False)
    assert "stem" in check(only_ours, Case(problem))


def test_x_and_w_may_have_any_strides(only_ours):
    x = dnn.TensorSpec((2, 3, 20, 20), "float16", (1300, 1, -63, 3), aligned=False)
    w, y = dnn.TensorSpec((32, 3, 3, 3), "float16"), last((2, 32, 18, 18), "float16")
    for problem in (
        only_ours.problem("convolve", x, w, Conv(), out=y),
        only_ours.problem("convolve_backward_data", y, w, Conv(), x.shape, out=x),
        only_ours.problem("convolve_backward_filter", x, y, Conv(), w.shape, out=w),
    ):
        assert "stem" in check(only_ours, Case(problem))


def test_it_fuses_scales_and_any_activation_in_place(only_ours):
    x, w, y = (last(s, "float16") for s in [(2, 3, 20, 20), (32, 3, 3, 3), (2, 32, 18, 18)])
    scales = {"conv_scale": 0.5, "side_scale": -2}
    parts = {"side_input": y, "activation": "leaky_relu", "in_place": True, **scales}
    problem = only_ours.problem("fused_convolve", x, w, Conv(), **parts)
    assert "stem" in check(only_ours, Case(problem, scales, reuses="side_input"))


def test_a_nan_that_no_window_reads_stays_out_of_the_filters_gradient(support):
    x = numpy.ones((1, 3, 8, 8))
    x[:, :, 7], x[:, :, :, 7] = numpy.nan, numpy.nan
    x, dy = (
        support.device.to_device(each, dtype="float16", layout="channels_last")
        for each in (x, numpy.ones((1, 32, 3, 3)))
    )
    dw = support.convolve_backward_filter(x, dy, Conv(0, 2), (32, 3, 3, 3), algorithm="stem")
    assert (dw.numpy() == 9).all()


@pytest.mark.parametrize("direction", DIRECTIONS)
@settings(max_examples=settings().max_examples // 10)  # each compiles a kernel
@given(data=st.data())
def test_drawn_layers_are_right(support, direction, data):
    """The conformance suite's filters are too few to come here."""

    def integers(count, low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * count))

    (batch, channels), window = integers(2, 1, 4), integers(2, 3, 7)
    conv = Conv((integers(2, 0, 8), integers(2, 0, 8)), integers(2, 1, 2))
    filters, dtype = data.draw(st.sampled_from([32, 64])), data.draw(HALVES)
    x, w = (batch, channels, *integers(2, 7, 50)), (filters, channels, *window)
    support = support.with_config(denied_algorithms=NOT_OURS)
    problem = directions(support, x, w, conv, dtype)[direction]
    assert "stem" in check(support, Case(problem, data=data.draw(KINDS_OF_DATA)))
