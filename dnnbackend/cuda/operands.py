"""Strides and scaling factors in the form that both of cuDNN's APIs expect."""

import ctypes

from dnnbackend.ops.problem import Problem
from dnnbackend.runtime.dtypes import DType, float64
from dnnbackend.runtime.spec import Layout, Shape, packed_strides


def strides_of(shape: Shape, problem: Problem) -> Shape:
    """Packed strides in one layout for all operands: cuDNN infers it even from axes of size 1.

    If the operands are packed in both layouts, channels-last is chosen for its faster kernels.
    """
    last = all(spec.is_packed(Layout.CHANNELS_LAST) for spec in problem.images.values())
    return packed_strides(shape, Layout.CHANNELS_LAST if last else Layout.CHANNELS_FIRST)


def scalar(value: float, data: DType) -> ctypes.c_float | ctypes.c_double:
    return ctypes.c_double(value) if data == float64 else ctypes.c_float(value)
