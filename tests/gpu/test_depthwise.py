"""Our kernels for small groups, at sizes and in tiles that the conformance suite seldom draws."""

import numpy
import pytest

import dnnbackend as dnn
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.check import check
from dnnbackend.gpu.kernels.depthwise import choice
from dnnbackend.gpu.kernels.depthwise.tiles import Tile
from tests.helpers import KINDS, convolution, get, put, spec

pytestmark = pytest.mark.backend("rocm", "cuda")

FIRST, LAST = dnn.Layout

# x, w, type, layout and settings; then a thread's channels, rows and columns.
LAYERS = {
    "mobilenet": ((3, 72, 15, 14), (72, 1, 3, 3), "float16", LAST, {"stride": 2}, (4, 2, 2)),
    "row_vectors": ((5, 3, 30, 48), (3, 1, 3, 5), "bfloat16", FIRST, {}, (1, 2, 4)),
    "resnext": ((2, 24, 9, 9), (24, 4, 3, 3), "float32", LAST, {"flip_filter": True}, (2, 1, 4)),
    "multiplier": (
        (2, 6, 41),
        (12, 1, 7),
        "float16",
        LAST,
        {"stride": 3, "dilation": 2},
        (2, 1, 2),
    ),
    "sparse": (
        (2, 2, 19, 20),
        (2, 1, 2, 3),
        "float64",
        FIRST,
        {"stride": 4, "dilation": 6},
        (1, 2, 1),
    ),
    "regnet": ((2, 24, 10, 9), (24, 12, 2, 3), "float32", FIRST, {"stride": 2}, (4, 2, 1)),
    "volume": (
        (2, 4, 5, 6, 7),
        (4, 2, 3, 2, 3),
        "bfloat16",
        LAST,
        {"stride": (2, 1, 1)},
        (2, 2, 2),
    ),
}


@pytest.fixture
def ours(support):
    """A backend with no other algorithm, and with no plans from before."""
    others = "[!d]*", "direct*"
    with type(support)(dnn.Config(denied_algorithms=others)) as opened:
        yield opened


def force_tile(monkeypatch, *shape):
    def tile(layer, processors):
        return Tile(layer, *shape, band=layer.axes[1].window)

    for rule in "_data_tile", "_filter_tile":
        monkeypatch.setattr(choice, rule, tile)


def test_upsampling_by_sixteen_is_right(ours):
    settings = {"groups": 3, "stride": 16, "padding": 8}
    shapes = (1, 3, 32, 48), (3, 1, 32, 32)
    problem = convolution(ours, "convolve_backward_data", *shapes, "float32", FIRST, **settings)
    assert "depthwise" in check(ours, Case(problem, data=Data.INTEGERS))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layer", LAYERS)
def test_tiles_that_overhang_the_image_are_right(ours, monkeypatch, layer, kind):
    x, w, dtype, layout, settings, tile = LAYERS[layer]
    force_tile(monkeypatch, *tile)
    settings = {"padding": "same", "groups": x[1] // w[1], **settings}
    problem = convolution(ours, kind, x, w, dtype, layout, **settings)
    for data in Data.INTEGERS, Data.NON_FINITE:
        assert "depthwise" in check(ours, Case(problem, data=data))


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_every_step_is_fused_in_place(ours, dtype):
    x, w = spec(2, 16, 9, 9, dtype=dtype, layout=LAST), spec(16, 1, 3, 3, dtype=dtype)
    conv, scales = dnn.ConvolutionDescriptor(1, groups=16), {"conv_scale": 0.004, "side_scale": -2}
    steps = {
        "bias": spec(16, dtype="float32" if dtype == "int8" else dtype),
        "batch_norm": dnn.BatchNorm(*[spec(16)] * 4, 1e-3),
        "side_input": x,
        "activation": "silu",
    }
    problem = ours.problem("fused_convolve", x, w, conv, **steps, **scales, in_place=True)
    assert "depthwise" in check(ours, Case(problem, scales, reuses="side_input"))


def test_a_long_filter_gradient_adds_its_shares_to_a_strided_flipped_filter(ours):
    x, y = spec(6, 8, 40, 40, layout=LAST), spec(6, 8, 38, 38, layout=LAST)
    w = dnn.TensorSpec((8, 2, 3, 3), "float32", (1, 100, -30, 8), aligned=False)
    conv = dnn.ConvolutionDescriptor(groups=4, flip_filter=True)
    problem = ours.problem("convolve_backward_filter", x, y, conv, w.shape, accumulate=True, out=w)
    assert ours.plan(problem).scratch_bytes
    assert "depthwise" in check(ours, Case(problem, data=Data.INTEGERS))


def test_an_infinity_reaches_only_the_taps_that_read_it(ours, monkeypatch):
    force_tile(monkeypatch, 1, 2, 2)
    x = numpy.ones((1, 2, 5, 5))
    x[:, :, 4, 4] = numpy.inf
    conv, dy = dnn.ConvolutionDescriptor(groups=2), put(ours, 1, (1, 2, 3, 3))
    dw = get(ours.convolve_backward_filter(put(ours, x), dy, conv, (2, 1, 3, 3)))
    assert dw[0].ravel().tolist() == [9] * 8 + [numpy.inf]


@pytest.mark.parametrize("layout", dnn.Layout)
@pytest.mark.parametrize("kind", KINDS)
def test_many_batches_and_sizes_share_a_few_kernels(ours, monkeypatch, kind, layout):
    sources = set()
    monkeypatch.setattr(ours.device, "kernel", lambda source, name: sources.add(source))
    for batch, size in zip(range(16, 48), range(40, 72), strict=True):
        shapes = (batch, 64, size, size), (64, 1, 3, 3)
        ours.plan(convolution(ours, kind, *shapes, "float16", layout, padding=1, groups=64))
    assert 0 < len(sources) <= 16
