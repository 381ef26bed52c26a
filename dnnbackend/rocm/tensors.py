"""Describes tensors to MIOpen."""

import math

from dnnbackend.binding import Owned
from dnnbackend.gpu.arguments import c_ints
from dnnbackend.rocm.api import DataType, TensorLayout
from dnnbackend.rocm.handle import Handle
from dnnbackend.runtime.dtypes import DType, bfloat16, float16, float32, int8, int32
from dnnbackend.runtime.spec import Layout, Shape, TensorSpec

DATA_TYPES = {
    float16: DataType.HALF,
    bfloat16: DataType.BFLOAT16,
    float32: DataType.FLOAT,
    int8: DataType.INT8,
    int32: DataType.INT32,
}
# Apart from convolution, kernels refuse or misread all other types; the norms truncate bfloat16.
KERNEL_TYPES = (float16, float32)

_LAYOUTS = {
    (4, Layout.CHANNELS_FIRST): TensorLayout.NCHW,
    (4, Layout.CHANNELS_LAST): TensorLayout.NHWC,
    (5, Layout.CHANNELS_FIRST): TensorLayout.NCDHW,
    (5, Layout.CHANNELS_LAST): TensorLayout.NDHWC,
}


def as_4d(shape: Shape) -> Shape:
    """Merges or adds spatial axes to get rank 4, for operations that treat all positions alike."""
    return (*shape[:2], math.prod(shape[2:-1]), math.prod(shape[2:][-1:]))


def describe(
    handle: Handle, shape: Shape, dtype: DType, layout: Layout = Layout.CHANNELS_FIRST
) -> Owned:
    """A packed tensor of rank 4 or 5.

    The layout is explicit because strides are ambiguous when there is one channel or one position,
    and MIOpen would then guess a different layout for each operand.
    """
    descriptor = handle.create("TensorDescriptor")
    handle.miopen.miopenSetNdTensorDescriptorWithLayout(
        descriptor, DATA_TYPES[dtype], _LAYOUTS[len(shape), layout], c_ints(shape), len(shape)
    )
    return descriptor


def describe_array(handle: Handle, shape: Shape, dtype: DType) -> Owned:
    """A row-major tensor of any rank, without an image layout."""
    descriptor, strides = handle.create("TensorDescriptor"), TensorSpec(shape, dtype).strides
    handle.miopen.miopenSetTensorDescriptor(
        descriptor, DATA_TYPES[dtype], len(shape), c_ints(shape), c_ints(strides)
    )
    return descriptor
