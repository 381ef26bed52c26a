"""Matrix products through rocBLAS, without copying the operands."""

import ctypes
import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from dnnbackend.binding import Library, Owned
from dnnbackend.errors import LibraryError
from dnnbackend.gpu.kernels.axes import item_count
from dnnbackend.gpu.products import Product, as_product
from dnnbackend.locks import new_lock
from dnnbackend.ops.features import Feature
from dnnbackend.ops.matmul import MATMUL, MatmulProblem
from dnnbackend.planning.runner import Call, Launch, Runner
from dnnbackend.rocm import install
from dnnbackend.rocm.base_handle import BaseHandle
from dnnbackend.rocm.device import HipDevice
from dnnbackend.rocm.rocblas_api import AtomicsMode, Datatype, GemmAlgo, Operation, Status
from dnnbackend.runtime.allocator import Allocator
from dnnbackend.runtime.dtypes import accumulator, bfloat16, float16, float32, float64

_TYPES = {
    float16: Datatype.F16_R,
    bfloat16: Datatype.BF16_R,
    float32: Datatype.F32_R,
    float64: Datatype.F64_R,
}
_HANDLES = {Feature.BROADCAST, Feature.STRIDED, Feature.UNALIGNED, *MATMUL.features}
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


class _Calls(NamedTuple):
    """rocBLAS batches over a product's longest axis, and we loop over the others."""

    batch_strides: Sequence[int]  # of a, b and y
    each: list[tuple[int, list[int]]]  # the batch size, and the three offsets in elements


def _calls(product: Product) -> _Calls | None:
    *outer, (batch, batch_strides) = sorted(product.batch)
    call_count = item_count(outer) * math.ceil(batch / _MAX_BATCH)
    if min(batch_strides) < 0 or call_count > _MAX_CALLS:
        return None
    calls, strides = [], [*(steps for _, steps in outer), batch_strides]
    for index in itertools.product(*(range(n) for n, _ in outer), range(0, batch, _MAX_BATCH)):
        offsets = [sum(map(int.__mul__, index, steps)) for steps in zip(*strides, strict=True)]
        calls.append((min(batch - index[-1], _MAX_BATCH), offsets))
    return _Calls(batch_strides, calls)


class Blas:
    """A support's matmul runners. The handle takes device memory, so the first plan creates it."""

    def __init__(self, device: HipDevice, allocator: Allocator) -> None:
        self._open = partial(_Handle, device, allocator)
        self._handle: _Handle | None = None
        self._open_lock = new_lock()

    def runners(self, problem: MatmulProblem) -> Iterator[Runner]:
        product = as_product(problem.operands)
        if problem.features <= _HANDLES and product and (calls := _calls(product)):
            prepare = partial(self._prepare, problem, product, calls)
            yield Runner("rocblas", prepare=prepare, handles=_HANDLES, deterministic=True)

    def _prepare(self, problem: MatmulProblem, product: Product, calls: _Calls) -> Launch:
        with self._open_lock:
            handle = self._handle = self._handle or self._open()
        multiply = handle.rocblas.rocblas_gemm_strided_batched_ex
        sum_type = accumulator(problem.dtype)
        scalar = ctypes.c_double if sum_type == float64 else ctypes.c_float
        one, beta = ctypes.byref(scalar(1)), ctypes.byref(scalar(problem.accumulate))
        matrices, sizes = product.matrices, (product.y.rows, product.y.columns, product.a.columns)
        operations = [
            Operation.NONE if each.is_column_major else Operation.TRANSPOSE for each in matrices[:2]
        ]
        a_form, b_form, y_form = (
            (_TYPES[each.spec.dtype], each.stored.leading_dimension, stride)
            for each, stride in zip(matrices, calls.batch_strides, strict=True)
        )

        def enqueue(call: Call) -> None:
            for batch, offsets in calls.each:
                a, b, y = (
                    getattr(call, each.name).pointer + offset * each.spec.dtype.itemsize
                    for each, offset in zip(matrices, offsets, strict=True)
                )
                multiply(
                    *(handle, *operations, *sizes, one, a, *a_form, b, *b_form),
                    *(beta, y, *y_form, y, *y_form, batch),
                    *(_TYPES[sum_type], GemmAlgo.STANDARD, 0, 0),
                )

        # rocBLAS loads its kernels at their first use, which a capture would not allow.
        return handle.warmed_up(problem, enqueue, uses_rocblas=True)
