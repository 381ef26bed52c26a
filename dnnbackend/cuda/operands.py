"""How both of cuDNN's APIs want tensors and scaling factors stated."""

import ctypes

from dnnbackend.ops.problem import Problem
from dnnbackend.runtime.dtypes import DType, float64
from dnnbackend.runtime.spec import Layout, Shape, packed_strides


def strides_of(shape: Shape, problem: Problem) -> Shape:
    """cuDNN reads the layout from the strides, even those of axes of size 1, so all must agree.

    Where both layouts describe the problem, channels-last has the faster kernels.
    """
    last = all(spec.is_packed(Layout.CHANNELS_LAST) for spec in problem.images.values())
    return packed_strides(shape, Layout.CHANNELS_LAST if last else Layout.CHANNELS_FIRST)


def scalar(value: float, data: DType) -> ctypes.c_float | ctypes.c_double:
    return ctypes.c_double(value) if data == float64 else ctypes.c_float(value)
