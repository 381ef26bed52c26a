"""Gives cuDNN's ReLU cell the slope 0 at 0, where its own is 1."""

from collections.abc import Callable
from types import SimpleNamespace

import ml_dtypes

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.pointwise import pointwise
from dnnbackend.planning.runner import Call
from dnnbackend.runtime.dtypes import DType, float16
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.stream import Stream


def close_at_zero(device: GpuDevice, dtype: DType, nbytes: int) -> Callable[[Stream, int], None]:
    """A launch that moves the zeros of a reserve just below zero.

    The reserve holds only what each ReLU was given, and the lower layers' outputs. Those outputs
    move too, by far less than the rounding of the sums that they go into.
    """
    limits, spec = ml_dtypes.finfo(dtype), TensorSpec((nbytes // dtype.itemsize,), dtype)
    # Only float16's subnormal numbers are safe from being flushed to zero in float32.
    least = float(limits.smallest_subnormal if dtype == float16 else limits.smallest_normal)
    body = "moved = kept == 0 ? -least : kept;"
    kernel = pointwise(device, body, {"moved": spec}, {"kept": spec}, constants={"least": least})

    def launch(stream: Stream, address: int) -> None:
        reserve = SimpleNamespace(pointer=address)
        kernel(Call(stream=stream, moved=reserve, kept=reserve))

    return launch
