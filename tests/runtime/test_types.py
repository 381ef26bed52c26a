"""bool and int64 tensors, and the tensors that a device fills."""

import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dnnbackend as dnn

LOW, HIGH = -(2**63), 2**63 - 1
# As float64 bits, the last two are signalling NaNs, and 1 is a subnormal.
WHOLE = [0, 1, -100, 2**53 + 1, LOW, HIGH, 0x7FF0000000000001, -(2**52) + 1]


def results(support, operation, *arguments, **keywords):
    """What each runner gives."""
    problem = support.problem(operation, *arguments, **keywords)
    tensors = arguments[0] if operation == "concatenate" else arguments[:1]
    names = [runner.name for runner in support.runners(problem)]
    assert names
    return [support.plan(problem, algorithm=name)(*tensors).numpy() for name in names]


@pytest.mark.parametrize("shape", [(1, 2, 2, 2), (1, 32, 16, 32)], ids=["small", "tiled"])
def test_int64_changes_layout_without_losing_a_digit(support, shape):
    x = np.resize(np.int64(WHOLE), shape)
    for y in results(support, "transform", support.device.to_device(x), layout="channels_last"):
        assert_array_equal(y, x, strict=True)


@pytest.mark.parametrize(
    ("x", "dtype", "expected"),
    [
        (
            np.float32([0.5, 1.5, -2.5, 2**63, -1e30, math.inf, math.nan, 2**62]),
            "int64",
            [0, 2, -2, HIGH, LOW, HIGH, 0, 2**62],
        ),
        (np.int64([LOW, HIGH, -7, 2**31]), "int32", [-(2**31), 2**31 - 1, -7, 2**31 - 1]),
        (np.int64([0, 256, LOW, 2**32]), "bool", [False, True, True, True]),
        (np.float64([0, -0.0, 1e-300, -0.25, math.nan]), "bool", [False, False, True, True, True]),
        (np.array([True, False]), "float16", [1, 0]),
    ],
)
def test_conversions_round_and_saturate(support, x, dtype, expected):
    device = support.device
    converted = results(support, "transform", device.to_device(x), dtype=dtype)
    for y in *converted, device.to_device(x, dtype=dtype).numpy():
        assert_array_equal(y, np.array(expected, dtype), strict=True)


def test_unsigned_host_data_saturates_to_int64(reference):
    x = reference.device.to_device(np.uint64([2**64 - 1, 2**53 + 1]), dtype="int64")
    assert x.numpy().tolist() == [HIGH, 2**53 + 1]


@pytest.mark.parametrize(
    ("dtype", "value", "stored"),
    [
        *(("int64", value, value) for value in WHOLE[2:]),
        ("int64", -math.inf, LOW),
        ("int64", 2**70, HIGH),
        ("bool", True, True),
        ("bool", 0.25, True),
    ],
)
def test_a_border_has_its_exact_value(support, dtype, value, stored):
    x = support.device.zeros((1, 1, 1), dtype)
    for y in results(support, "pad", x, 1, value=value):
        assert y.ravel().tolist() == [stored, 0, stored]


@pytest.mark.parametrize("array", [np.int64(WHOLE), np.array([True, False, True])])
def test_dlpack_carries_the_type_both_ways(reference, array):
    class Exporter:  # an array itself would bypass DLPack
        __dlpack__, __dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    tensor = reference.device.as_tensor(Exporter())
    assert tensor.pointer == array.ctypes.data
    assert_array_equal(np.from_dlpack(tensor), array, strict=True)


@pytest.mark.backend("cuda")
@pytest.mark.parametrize("array", [np.int64(WHOLE), np.array([True, False, True])])
def test_the_cuda_array_interface_carries_the_type_both_ways(support, array):
    tensor = support.device.to_device(array)

    class Exporter:
        __cuda_array_interface__ = tensor.__cuda_array_interface__

    assert_array_equal(support.transform(Exporter()).numpy(), array, strict=True)


def test_a_tensor_counts_its_axes_and_elements(reference):
    x = reference.device.empty((2, 3, 4))
    assert (x.ndim, x.size, x[0, 0, 0].ndim, x[0, 0, 0].size) == (3, 24, 0, 1)
    assert x.permute((0, -1, -2)).spec is x.permute((0, 2, 1)).spec
    for axes in (0, 2, -1), (0, 1, -4), (0, 1, 3), (0, -1):
        with pytest.raises(dnn.InvalidArgumentError, match="must permute"):
            x.permute(axes)


@pytest.mark.parametrize("size", [0, 5, 300_001])
@pytest.mark.parametrize(
    ("dtype", "value", "stored"),
    [(None, -1.5, -1.5), ("uint8", 300, 255), ("int64", 2**53 + 1, 2**53 + 1), ("bool", True, 1)],
)
def test_full_sets_every_element(support, size, dtype, value, stored):
    with support.device.create_stream() as stream:
        tensor = support.device.full((size,), value, dtype, stream=stream)
        assert_array_equal(tensor.numpy(), np.full(size, stored, dtype or "float32"), strict=True)


def test_zeros_takes_a_spec_and_clears_reused_memory(support):
    spec = dnn.TensorSpec((3, 4), "bfloat16", (-8, 2), aligned=False)
    assert (support.device.full(spec, 3).numpy() == 3).all()
    zeros = support.device.zeros(spec)
    assert zeros.spec is spec
    assert not zeros.numpy().any()


def test_full_refuses_a_bad_value_and_a_capture(support):
    device = support.device
    with pytest.raises(dnn.InvalidArgumentError, match="value must be a real number"):
        device.full((2,), "1")
    with pytest.raises(dnn.CaptureError, match=r"device\.zeros"), device.capture():
        device.zeros((2,))
