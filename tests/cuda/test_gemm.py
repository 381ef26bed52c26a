"""1 x 1 convolutions through cuBLASLt."""

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dnnbackend as dnn
from dnnbackend import ConvolutionDescriptor as Conv
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.check import check
from dnnbackend.cuda import cublas
from tests.cuda.helpers import (
    DIRECTIONS,
    HALVES,
    KINDS_OF_DATA,
    LAYER_KERNELS,
    NOT_OURS,
    directions,
    last,
)

pytestmark = pytest.mark.backend("cuda")

LAYERS = {
    "resnet": ((2, 64, 14, 14), (256, 64, 1, 1)),
    "least": ((1, 8, 1, 1), (8, 8, 1, 1)),
    "classifier": ((1, 2048, 1, 1), (1000, 2048, 1, 1)),
    "odd_pixels": ((3, 24, 5, 7), (40, 24, 1, 1)),
    "many_pixels": ((4, 16, 64, 64), (8, 16, 1, 1)),  # the filter's gradient is split
    "odd_channels": ((3, 5, 4, 4), (7, 5, 1, 1)),
    "one_channel": ((3, 1, 4, 4), (8, 1, 1, 1)),
    "one_filter": ((1, 8, 4, 4), (1, 8, 1, 1)),
    "1d": ((2, 16, 9), (8, 16, 1)),
    "3d": ((2, 8, 3, 4, 5), (16, 8, 1, 1, 1)),
}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("layer", LAYERS)
def test_every_direction_is_right(support, layer, dtype):
    support = support.with_config(denied_algorithms=NOT_OURS)
    for problem in directions(support, *LAYERS[layer], Conv(), dtype):
        for data in Data.NORMAL, Data.NON_FINITE:
            assert "gemm0" in check(support, Case(problem, data=data))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize("layer", LAYERS)
def test_channels_first_is_a_batch_of_products(support, layer, dtype):
    support = support.with_config(denied_algorithms=NOT_OURS)
    for problem in directions(support, *LAYERS[layer], Conv(), dtype, "channels_first")[:4]:
        assert "gemm0" in check(support, Case(problem))


@pytest.mark.parametrize("activation", [None, "relu"])
def test_the_side_input_may_be_written_over(support, activation):
    x, w = (last(shape, "float16") for shape in [(2, 16, 5, 5), (16, 16, 1, 1)])
    parts = {"side_input": x, "activation": activation, "in_place": True}
    problem = support.problem("fused_convolve", x, w, Conv(), **parts)
    assert "gemm0" in check(support, Case(problem, reuses="side_input"))


@pytest.mark.parametrize("pixels", [2**9, 2**13, 2**17])
@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_partial_sums_are_never_rounded(support, pixels, layout):
    rng, shape = numpy.random.default_rng(0), (2, 16, pixels // 2, 1)
    arrays = [rng.integers(-8, 9, shape) for _ in range(2)]
    x, dy = (support.device.to_device(a, dtype="bfloat16", layout=layout) for a in arrays)
    exact = numpy.einsum("nchw,nkhw->kc", *arrays).astype(x.dtype)
    arguments = x, dy, Conv(), (16, 16, 1, 1)
    runners = support.runners(support.problem("convolve_backward_filter", *arguments))
    names = [runner.name for runner in runners if runner.name.startswith("gemm")]
    assert names
    for name in names:
        dw = support.convolve_backward_filter(*arguments, algorithm=name)
        assert (dw.numpy().squeeze() == exact).all()


def test_one_plan_takes_each_calls_own_bias(support):
    x, w = (support.device.to_device(numpy.ones((8, 8, 1, 1), "float16")) for _ in range(2))
    biases = [support.device.to_device(numpy.full(8, value, "float16")) for value in range(3)]
    for value, bias in 2 * list(enumerate(biases)):
        y = support.fused_convolve(x, w, Conv(), bias=bias, algorithm="gemm0")
        assert (y.numpy() == 8 + value).all()


def test_cudnn_serves_without_cublas(support, monkeypatch):
    def missing():
        raise dnn.UnsupportedError("cannot load cuBLASLt")

    monkeypatch.setattr(cublas, "load_cublas", missing)
    with type(support)(dnn.Config(denied_algorithms=LAYER_KERNELS)) as own:
        problem, *_ = directions(own, *LAYERS["resnet"], Conv(), "float16")
        assert own.plan(problem).algorithm.startswith("eng")


def test_cudnn_comes_first_for_long_products_except_a_filters_gradient(support):
    support = support.with_config(denied_algorithms=LAYER_KERNELS)

    def firsts(batch):
        problems = directions(support, (batch, 128, 28, 28), (512, 128, 1, 1), Conv(), "float16")
        return [support.plan(problem).algorithm[:3] for problem in problems[:3]]

    assert (firsts(1), firsts(32)) == (["gem", "gem", "gem"], ["eng", "eng", "gem"])


@pytest.mark.parametrize(
    ("x", "w", "stride", "layout"),
    [
        ((2, 3, 28, 28), (48, 3, 14, 14), 14, "channels_last"),
        ((2, 3, 33, 33), (48, 3, 4, 4), 4, "channels_first"),
        ((16, 384, 7, 7), (256, 384, 1, 1), 1, "channels_first"),
    ],
)
def test_a_copy_and_one_product_come_first_where_cudnn_is_slow(support, x, w, stride, layout):
    for problem in directions(support, x, w, Conv(stride=stride), "float16", layout)[:3]:
        assert support.plan(problem).algorithm == "im2col"
        assert "im2col" in check(support.with_config(denied_algorithms=["eng*"]), Case(problem))


@pytest.mark.parametrize("direction", DIRECTIONS)
@given(data=st.data())
def test_drawn_layers_are_right(support, direction, data):
    """The conformance suite's channels are too few to come here."""
    channels, filters = (8 * data.draw(st.integers(1, 40)) for _ in range(2))
    batch, *sizes = data.draw(st.tuples(*[st.integers(1, 12)] * 3))
    x, w = (batch, channels, *sizes), (filters, channels, 1, 1)
    support = support.with_config(denied_algorithms=NOT_OURS)
    problem = directions(support, x, w, Conv(), data.draw(HALVES))[direction]
    assert "gemm0" in check(support, Case(problem, data=data.draw(KINDS_OF_DATA)))
