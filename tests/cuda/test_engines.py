"""cuDNN's engines at the sizes of real layers, which small drawn problems do not reach."""

import numpy
import pytest

import dnnbackend as dnn
from dnnbackend import ConvolutionDescriptor as Conv
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.check import check

pytestmark = pytest.mark.backend("cuda")

LAYERS = {
    "stem": ((2, 3, 32, 32), (64, 3, 7, 7), Conv(3, 2)),
    "3x3": ((2, 64, 14, 14), (64, 64, 3, 3), Conv(1)),
    "1x1_strided": ((2, 128, 14, 14), (64, 128, 1, 1), Conv(0, 2)),
    "depthwise": ((2, 32, 14, 14), (32, 1, 3, 3), Conv(1, groups=32)),
    "grouped": ((2, 64, 9, 9), (64, 8, 3, 3), Conv(2, dilation=2, groups=8)),
    "same_flipped": ((2, 32, 12, 12), (32, 32, 3, 3), Conv("same", 2, flip_filter=True)),
    "3d": ((1, 16, 6, 6, 6), (32, 16, 3, 3, 3), Conv(1)),
}


def specs(layer, dtype, layout):
    x, w, conv = LAYERS[layer]
    shapes = x, w, conv.output_shape(x, w)
    return *(dnn.TensorSpec.packed(shape, dtype, layout) for shape in shapes), conv


def engines(support, problem):
    return [runner for runner in support.runners(problem) if runner.name.startswith("eng")]


@pytest.mark.parametrize("layout", dnn.Layout)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("layer", LAYERS)
def test_every_engine_is_right_on_a_layer(support, layer, dtype, layout):
    x, w, y, conv = specs(layer, dtype, layout)
    support, bias = support.with_config(allow_tf32=True), dnn.TensorSpec(w.shape[:1], dtype)
    problems = [
        support.problem("convolve", x, w, conv),
        support.problem("convolve_backward_data", y, w, conv, x.shape),
        support.problem("convolve_backward_filter", x, y, conv, w.shape),
        support.problem("fused_convolve", x, w, conv, bias=bias, side_input=y, activation="relu"),
    ]
    for problem in problems:
        assert check(support, Case(problem))
    assert check(support, Case(problems[-1], data=Data.NON_FINITE))


@pytest.mark.parametrize("layout", dnn.Layout)
def test_float32_is_tf32_only_when_allowed(support, layout):
    x = support.device.to_device(numpy.full((8, 64, 8, 8), 1024.5, "float32"), layout=layout)
    w = support.device.to_device(numpy.eye(64, dtype="float32")[:, :, None, None])
    problem = support.problem("convolve", x, w, Conv())
    for runner in engines(support, problem):
        assert (support.convolve(x, w, Conv(), algorithm=runner.name).numpy() == 1024.5).all()
    allowed = engines(support.with_config(allow_tf32=True), problem)
    assert {dnn.Trait.TF32 in runner.traits for runner in allowed} == {False, True}


@pytest.mark.parametrize("setting", [{"scratch_limit": 0}, {"deterministic": True}], ids=str)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_an_engine_remains_under_a_setting(support, dtype, setting):
    x, w, y, conv = specs("3x3", dtype, "channels_first")
    support = support.with_config(**setting)
    for problem in (
        support.problem("convolve", x, w, conv),
        support.problem("convolve_backward_data", y, w, conv, x.shape),
        support.problem("convolve_backward_filter", x, y, conv, w.shape),
    ):
        assert support.plan(problem).algorithm.startswith("eng")


def test_names_are_unique_and_the_same_on_another_handle(support):
    x, w, _, conv = specs("3x3", "float16", "channels_last")
    problem = support.problem("convolve", x, w, conv)
    names = [runner.name for runner in engines(support, problem)]
    assert 1 < len(names) == len(set(names)) <= 40
    with type(support)() as other:
        assert [runner.name for runner in engines(other, problem)] == names


@pytest.mark.parametrize("in_place", [False, True])
def test_one_fused_engine_serves_every_value_of_the_scales(support, in_place):
    x, w, y, conv = specs("3x3", "float16", "channels_last")
    parts = {"bias": dnn.TensorSpec((64,), "float16"), "side_input": y, "activation": "relu"}
    parts |= {"conv_scale": 2, "side_scale": 2, "in_place": in_place}
    problem = support.problem("fused_convolve", x, w, conv, **parts)
    assert support.plan(problem).algorithm.startswith("eng")
    for conv_scale, side_scale in (0.01, -2), (1, 1), (0, 3), (3, 0):
        values = {"conv_scale": conv_scale, "side_scale": side_scale}
        assert check(support, Case(problem, values, reuses="side_input" if in_place else None))


def test_int8_is_exact_beyond_the_digits_of_float32(support):
    x = numpy.full((1, 2048, 1, 1), 127, "int8")
    w = numpy.full((16, 2048, 1, 1), 127, "int8")
    w[:, 0] = 2
    y = support.convolve(*map(support.device.to_device, (x, w)), Conv())
    assert (y.numpy() == 127 * (2047 * 127 + 2)).all()


def test_sizes_beyond_32_bits_never_reach_cudnn(support):
    w = dnn.TensorSpec((8, 8, 1, 1), "float16")
    for shape, conv in ((1, 8, 2**14, 2**15), Conv()), ((1, 8, 4, 4), Conv(stride=2**32 + 1)):
        assert not engines(
            support, support.problem("convolve", dnn.TensorSpec(shape, "float16"), w, conv)
        )
    batch = support.problem("convolve", dnn.TensorSpec((64, 8, 2048, 2048), "float16"), w, Conv())
    assert support.plan(batch).algorithm == "batch_slices"


def test_batch_norm_takes_a_batch_beyond_cudnns_grid(support):
    norm = dnn.BatchNorm(*[dnn.TensorSpec((1,), "float32")] * 4)
    x = dnn.TensorSpec((65536, 1, 1, 1), "float32")
    assert check(support, Case(support.problem("batch_norm_inference", x, norm)))
