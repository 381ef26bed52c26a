"""Kernels on the rows of packed matrices, given by address. rows.cu says what each does."""

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.source import VECTOR_BYTES, Kernel, blocks_for, common_macros
from dnnbackend.ops import dropout
from dnnbackend.runtime.dtypes import DType
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.stream import Stream


class RowKernels:
    """The kernels of rows.cu, for matrices of up to `most` elements."""

    def __init__(self, device: GpuDevice, dtype: DType, most: int) -> None:
        self._itemsize = dtype.itemsize
        macros = common_macros([TensorSpec((most,), dtype)])
        macros |= {"T": dtype, "RANDOM_BITS": dropout.RANDOM_BITS}
        self._gather = Kernel(device, "rows", "gather_rows", macros, (), "4Q3q", 1)
        self._drop_out = Kernel(device, "rows", "drop_out", macros, (), "3Q2q3Qd", 1)

    def gather(
        self,
        stream: Stream,
        to: int,
        source: int,
        table: int,
        rows: int,
        width: int,
        fallback: int = 0,
    ) -> None:
        if rows * width:
            in_vectors = (to | source | fallback | width * self._itemsize) % VECTOR_BYTES == 0
            units = (
                rows * width * self._itemsize // (VECTOR_BYTES if in_vectors else self._itemsize)
            )
            values = to, source, fallback, table, rows, width, in_vectors
            self._gather(stream, *values, blocks=blocks_for(units))

    def copy(self, stream: Stream, to: int, source: int, count: int) -> None:
        """Copies `count` elements, or writes zeros if `source` is 0."""
        self.gather(stream, to, 0, 0, 1, count, fallback=source)

    def drop_out(
        self,
        stream: Stream,
        to: int,
        source: int,
        table: int,
        rows: int,
        width: int,
        key: int,
        first_position: int,
        rate: float,
    ) -> None:
        if rows:
            mask = key, first_position, dropout.threshold(rate), dropout.gain(rate)
            self._drop_out(
                stream, to, source, table, rows, width, *mask, blocks=blocks_for(rows * width)
            )
