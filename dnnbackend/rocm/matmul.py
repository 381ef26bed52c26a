"""Matrix products through rocBLAS, without copying the operands."""

import ctypes
import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from dnnbackend.errors import LibraryError
from dnnbackend.gpu.kernels.axes import Axis, merged_axes
from dnnbackend.gpu.library import Library, Owned
from dnnbackend.locks import new_lock
from dnnbackend.ops.features import Feature
from dnnbackend.ops.matmul import WIDE_RESULT, MatmulProblem
from dnnbackend.planning.runner import Call, Launch, Runner
from dnnbackend.rocm import install
from dnnbackend.rocm.base_handle import BaseHandle
from dnnbackend.rocm.device import HipDevice
from dnnbackend.rocm.rocblas_api import AtomicsMode, Datatype, GemmAlgo, Operation, Status
from dnnbackend.runtime.allocator import Allocator
from dnnbackend.runtime.dtypes import accumulator, bfloat16, float16, float32, float64
from dnnbackend.runtime.views import broadcast_strides

_TYPES = {
    float16: Datatype.F16_R,
    bfloat16: Datatype.BF16_R,
    float32: Datatype.F32_R,
    float64: Datatype.F64_R,
}
_HANDLES = {Feature.BROADCAST, Feature.STRIDED, Feature.UNALIGNED, WIDE_RESULT}
_REFUSALS = (Status.NOT_IMPLEMENTED, Status.EXCLUDED_FROM_BUILD, Status.ARCH_MISMATCH)
_MAX_BATCH = 2**16 - 1  # the batch is a grid dimension that some GPUs limit to 16 bits
_MAX_CALLS = 1024  # for the batch axes that one call cannot cover


def _destroy(rocblas: Library, device: HipDevice, address: int) -> None:
    try:
        device.synchronize()  # the handle's workspace is freed with it
    finally:
        rocblas.rocblas_destroy_handle(address)


class _Handle(BaseHandle):
    def __init__(self, device: HipDevice, allocator: Allocator) -> None:
        self.rocblas = rocblas = install.load().rocblas
        destroy = device.bound(partial(_destroy, rocblas, device))
        owned = device.bound(Owned)("rocblas_handle", rocblas.rocblas_create_handle, destroy)
        rocblas.rocblas_set_atomics_mode(owned, AtomicsMode.NOT_ALLOWED)
        super().__init__(device, owned, None, allocator)

    def _set_stream(self, stream: int) -> None:
        self.rocblas.rocblas_set_stream(self, stream)

    def _is_refusal(self, error: LibraryError) -> bool:
        return error.status in _REFUSALS


class _Matrix(NamedTuple):
    """An operand, with its strides in elements."""

    name: str
    rows: int
    columns: int
    row_stride: int
    column_stride: int

    def transposed(self) -> "_Matrix":
        return _Matrix(self.name, self.columns, self.rows, self.column_stride, self.row_stride)

    @property
    def leading_dimension(self) -> int | None:
        """None unless the matrix is column-major, as rocBLAS requires."""
        leading = self.column_stride if self.columns > 1 else self.rows
        has_packed_columns = self.rows == 1 or self.row_stride == 1
        return leading if has_packed_columns and leading >= self.rows else None

    def as_factor(self) -> tuple[Operation, int] | None:
        """The operation and leading dimension with which rocBLAS can read it, if any."""
        if leading := self.leading_dimension:
            return Operation.NONE, leading
        if leading := self.transposed().leading_dimension:
            return Operation.TRANSPOSE, leading
        return None


class _Gemm(NamedTuple):
    """`y = a @ b` in rocBLAS's terms. Its a and b may be our b and a, transposed."""

    names: tuple[str, ...]  # of a, b and y; the fields below use the same order
    operations: tuple[Operation, Operation]
    sizes: tuple[int, int, int]  # m, n and k
    leading_dimensions: tuple[int, int, int]
    batch_strides: tuple[int, ...]
    calls: list[tuple[int, list[int]]]  # batch size, and operand offsets in elements, per call


def _matrices(problem: MatmulProblem) -> tuple[list[_Matrix], list[Axis]]:
    """y, a and b, and the axes of their batch."""
    specs = {"y": problem.y, "a": problem.a, "b": problem.b}
    y, a, b = (_Matrix(name, *s.shape[-2:], *s.strides[-2:]) for name, s in specs.items())
    strides = [broadcast_strides(spec, problem.y.shape)[:-2] for spec in specs.values()]
    batch = merged_axes(problem.y.shape[:-2], strides)
    # If the batch shares b, as with a layer's weights, merge a contiguous batch axis into the rows.
    (size, (y_step, a_step, b_step)), *outer = batch
    adjoins = (y_step, a_step) == (y.rows * y.row_stride, a.rows * a.row_stride)
    if size > 1 and b_step == 0 and (adjoins or y.rows == 1):
        y, a = (
            each._replace(rows=size * each.rows, row_stride=step // each.rows)
            for each, step in ((y, y_step), (a, a_step))
        )
        batch = outer or [(1, (0, 0, 0))]
    return [y, a, b], batch


def _gemm(problem: MatmulProblem) -> _Gemm | None:
    """The problem as rocBLAS calls, or None if rocBLAS cannot handle the strides."""
    (y, a, b), axes = _matrices(problem)
    order = 1, 2, 0  # the indices of a, b and y in each batch axis's strides
    if y.leading_dimension is None:
        # y is not column-major, so compute y.T = b.T @ a.T.
        y, a, b = y.transposed(), b.transposed(), a.transposed()
        order = 2, 1, 0
    first, second, leading = a.as_factor(), b.as_factor(), y.leading_dimension
    # rocBLAS batches over the longest axis, and we loop over the others.
    *outer, (batch, batch_strides) = sorted((n, [steps[at] for at in order]) for n, steps in axes)
    call_count = math.prod(size for size, _ in outer) * math.ceil(batch / _MAX_BATCH)
    if not (first and second and leading) or min(batch_strides) < 0 or call_count > _MAX_CALLS:
        return None
    calls, strides = [], [*(steps for _, steps in outer), batch_strides]
    for index in itertools.product(*(range(n) for n, _ in outer), range(0, batch, _MAX_BATCH)):
        offsets = [sum(map(int.__mul__, index, steps)) for steps in zip(*strides, strict=True)]
        calls.append((min(batch - index[-1], _MAX_BATCH), offsets))
    return _Gemm(
        (a.name, b.name, y.name),
        (first[0], second[0]),
        (y.rows, y.columns, a.columns),
        (first[1], second[1], leading),
        tuple(batch_strides),
        calls,
    )


class Blas:
    """A support's matmul runners. The handle takes device memory, so the first plan creates it."""

    def __init__(self, device: HipDevice, allocator: Allocator) -> None:
        self._open = partial(_Handle, device, allocator)
        self._handle: _Handle | None = None
        self._open_lock = new_lock()

    def runners(self, problem: MatmulProblem) -> Iterator[Runner]:
        if problem.features <= _HANDLES and (gemm := _gemm(problem)):
            prepare = partial(self._prepare, problem, gemm)
            yield Runner("rocblas", prepare=prepare, handles=_HANDLES, deterministic=True)

    def _prepare(self, problem: MatmulProblem, gemm: _Gemm) -> Launch:
        with self._open_lock:
            handle = self._handle = self._handle or self._open()
        multiply = handle.rocblas.rocblas_gemm_strided_batched_ex
        sum_type = accumulator(problem.dtype)
        scalar = ctypes.c_double if sum_type == float64 else ctypes.c_float
        one, zero = ctypes.byref(scalar(1)), ctypes.byref(scalar(0))
        dtypes = [problem.operands[name].dtype for name in gemm.names]
        types = [_TYPES[dtype] for dtype in dtypes]
        a_form, b_form, y_form = zip(
            types, gemm.leading_dimensions, gemm.batch_strides, strict=True
        )

        def enqueue(call: Call) -> None:
            starts = [getattr(call, name).pointer for name in gemm.names]
            for batch, offsets in gemm.calls:
                a, b, y = (
                    start + offset * dtype.itemsize
                    for start, offset, dtype in zip(starts, offsets, dtypes, strict=True)
                )
                multiply(
                    *(handle, *gemm.operations, *gemm.sizes, one, a, *a_form, b, *b_form),
                    *(zero, y, *y_form, y, *y_form, batch),
                    *(_TYPES[sum_type], GemmAlgo.STANDARD, 0, 0),
                )

        # rocBLAS loads its kernels at their first use, which a capture would not allow.
        return handle.warmed_up(problem, enqueue, uses_rocblas=True)
