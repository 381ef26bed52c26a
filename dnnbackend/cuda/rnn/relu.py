"""Corrects the slope of cuDNN's ReLU cell at 0, which is 1, to our 0."""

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
    """Returns a launch that moves the zeros in a reserve to just below zero.

    The reserve holds only each ReLU's input, and the lower layers' outputs. Zeros in those outputs
    move too, but by far less than the rounding error of the sums that use them.
    """
    limits, spec = ml_dtypes.finfo(dtype), TensorSpec((nbytes // dtype.itemsize,), dtype)
    # float16's subnormals are normal in float32. Other types' could be flushed to zero.
    least = float(limits.smallest_subnormal if dtype == float16 else limits.smallest_normal)
    body = "moved = kept == 0 ? -least : kept;"
    kernel = pointwise(device, body, {"moved": spec}, {"kept": spec}, constants={"least": least})

    def launch(stream: Stream, address: int) -> None:
        reserve = SimpleNamespace(pointer=address)
        kernel(Call(stream=stream, moved=reserve, kept=reserve))

    return launch
