"""Strides and scaling factors in the form that both of cuDNN's APIs expect."""

import ctypes

from dnnbackend.gpu.kernels.source import VECTOR_BYTES
from dnnbackend.ops.problem import Problem
from dnnbackend.runtime.dtypes import DType, float64
from dnnbackend.runtime.spec import Layout, Shape, TensorSpec, packed_strides


def slice_strides(spec: TensorSpec) -> Shape | None:
    """Those of the wider channels-last tensor that this is some channels of, if there is one.

    Its pixels must be whole vectors, or cuDNN has only its slowest engines.
    """
    samples, channels, *sizes = spec.shape
    moving = [step for size, step in zip(spec.shape, spec.strides, strict=True) if size > 1]
    pitch = min((step for step in moving if step != 1), default=channels)
    if pitch <= channels or pitch * spec.dtype.itemsize % VECTOR_BYTES:
        return None
    whole = packed_strides((samples, pitch, *sizes), Layout.CHANNELS_LAST)
    return whole if TensorSpec(spec.shape, spec.dtype, whole, spec.aligned) == spec else None


def strides_of(shape: Shape, problem: Problem) -> Shape:
    """Packed strides in one layout for all operands: cuDNN infers it even from axes of size 1.

    If the operands are packed in both layouts, channels-last is chosen for its faster kernels.
    """
    images = problem.images.values()
    last = all(spec.is_packed(Layout.CHANNELS_LAST) or slice_strides(spec) for spec in images)
    return packed_strides(shape, Layout.CHANNELS_LAST if last else Layout.CHANNELS_FIRST)


def scalar(value: float, data: DType) -> ctypes.c_float | ctypes.c_double:
    return ctypes.c_double(value) if data == float64 else ctypes.c_float(value)
