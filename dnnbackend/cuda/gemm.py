"""Matrix products by cuBLASLt, for matmul, linear and 1 x 1 convolutions."""

import ctypes
import functools
import logging
import math
from collections.abc import Iterator
from ctypes import c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

from dnnbackend.binding import Owned, as_pointer
from dnnbackend.cuda import cublas
from dnnbackend.cuda.cublas import BatchMode, Compute, Epilogue, ReductionScheme
from dnnbackend.cuda.device import CudaDevice
from dnnbackend.cuda.execution import PACKS_PER_PLAN, scratch_for, workspace_in
from dnnbackend.cuda.operands import scalar
from dnnbackend.errors import LibraryError, UnsupportedError
from dnnbackend.gpu.kernels.axes import axes_fields, item_count
from dnnbackend.gpu.kernels.pointwise import pointwise
from dnnbackend.gpu.kernels.source import Kernel, blocks_for
from dnnbackend.gpu.products import Product, as_product
from dnnbackend.locks import cached_property
from dnnbackend.ops.features import Feature
from dnnbackend.ops.matmul import MATMUL, MatmulProblem
from dnnbackend.ops.problem import INDEX_LIMIT, Problem
from dnnbackend.planning.runner import Runner, Trait
from dnnbackend.planning.shortcut import Addresses, AddressLaunch
from dnnbackend.runtime.dtypes import HALVES, accumulator, float32, float64
from dnnbackend.runtime.stream import Stream

log = logging.getLogger("dnnbackend")

_MATMUL_HANDLES = frozenset(
    {Feature.BROADCAST, Feature.STRIDED, Feature.UNALIGNED, Feature.LARGE, *MATMUL.features}
)
FUSIONS = frozenset({Feature.BIAS, Feature.SIDE_INPUT, Feature.ACTIVATION, Feature.IN_PLACE})
_PROPOSALS = 4
_MAX_WORKSPACE_BYTES = 32 << 20
_POINTER_BYTES = ctypes.sizeof(c_void_p)


class _Batch:
    """How cuBLASLt finds a batch's matrices: by one stride, or else from lists in scratch."""

    def __init__(self, product: Product) -> None:
        self.count, self._strides = item_count(product.batch), product.batch[0][1]
        self.is_listed = len(product.batch) > 1 or min(self._strides) < 0
        self._list_bytes = self.count * _POINTER_BYTES if self.is_listed else 0
        self.scratch_bytes = 3 * self._list_bytes
        itemsizes = [each.spec.dtype.itemsize for each in product.matrices]
        self.in_bytes = [
            (size, tuple(map(int.__mul__, steps, itemsizes))) for size, steps in product.batch
        ]

    def attributes(self, operand: int) -> dict[str, Any]:
        """For the layout of a, b or y."""
        count = {"BATCH_COUNT": c_int(self.count)}
        if self.is_listed:
            return {**count, "BATCH_MODE": c_uint32(BatchMode.POINTER_ARRAY)}
        return {**count, "STRIDED_BATCH_OFFSET": c_int64(self._strides[operand])}

    def lists_in(self, scratch: int) -> list[int]:
        return [scratch + operand * self._list_bytes for operand in range(3)]

    def lister(self, device: CudaDevice) -> Kernel:
        """The kernel that takes the addresses of a, b, y and the scratch, and writes the lists."""
        name, macros = "batch_pointers", {"REAL": float32, "INDEX": "int64"}
        fields, blocks = axes_fields(self.in_bytes), blocks_for(self.count)
        return Kernel(device, name, name, macros, fields, "4Q", blocks, package=__package__)


class _Multiplication:
    """`y = activation(a @ b + c + bias)`, where c is the side input, y so far, or nothing."""

    def __init__(
        self,
        device: CudaDevice,
        handle: Owned,
        problem: Problem,
        product: Product,
        compute: Compute,
    ) -> None:
        self._device, self._handle, self._problem = device, handle, problem
        self._product, self._compute = product, compute
        self._library, self._batch = cublas.load_cublas(), _Batch(product)
        self._layouts = [self._layout(operand) for operand in range(3)]

    def _layout(self, operand: int) -> Owned:
        matrix = self._product.matrices[operand].stored
        return self._library.create(
            "MatrixLayout",
            cublas.DATA_TYPES[matrix.spec.dtype],
            *(matrix.rows, matrix.columns, matrix.leading_dimension),
            **self._batch.attributes(operand),
        )

    def _alignment(self, operand: int) -> int:
        """What the address of each of its matrices is a multiple of."""
        spec = self._product.matrices[operand].spec
        first = self._device.alignment if spec.aligned else spec.dtype.itemsize
        return math.gcd(first, *(steps[operand] for _, steps in self._batch.in_bytes))

    def _operation(self, bias: int) -> Owned:
        features = self._problem.features
        epilogue = Epilogue.BIAS if Feature.BIAS in features else 0
        if Feature.ACTIVATION in features:
            epilogue |= Epilogue.RELU
        return self._library.create(
            "MatmulDesc",
            self._compute,
            cublas.DATA_TYPES[accumulator(self._problem.dtype)],
            TRANSA=c_int(not self._product.a.is_column_major),
            TRANSB=c_int(not self._product.b.is_column_major),
            EPILOGUE=c_uint32(epilogue or Epilogue.DEFAULT),
            BIAS_POINTER=c_void_p(bias),
        )

    def proposals(self) -> list[cublas.Proposal]:
        """The algorithms, from the predicted fastest down. None keeps partial sums in 16 bits."""
        is_narrow = self._product.y.spec.dtype in HALVES
        schemes = ReductionScheme.COMPUTE_TYPE if is_narrow else ReductionScheme.MASK
        preference = self._library.create(
            "MatmulPreference",
            MAX_WORKSPACE_BYTES=c_uint64(_MAX_WORKSPACE_BYTES),
            REDUCTION_SCHEME_MASK=c_uint32(schemes),
            **{
                f"MIN_ALIGNMENT_{matrix}_BYTES": c_uint32(self._alignment(operand))
                for matrix, operand in zip("ABCD", (0, 1, 2, 2), strict=True)
            },
        )
        operation = self._operation(bias=self._device.alignment)  # only its alignment matters
        (a, b, y), proposals, count = self._layouts, (cublas.Proposal * _PROPOSALS)(), c_int()
        self._library.cublasLtMatmulAlgoGetHeuristic(
            self._handle, operation, a, b, y, y, preference, _PROPOSALS, proposals, count
        )
        return [each for each in proposals[: count.value] if not each.state]

    def scratch_bytes(self, proposal: cublas.Proposal) -> int:
        return self._batch.scratch_bytes + scratch_for(proposal.workspaceSize)

    def launch(self, proposal: cublas.Proposal) -> AddressLaunch:
        problem, library, device, batch = self._problem, self._library, self._device, self._batch
        adds = bool(problem.updated) or Feature.SIDE_INPUT in problem.features
        alpha, beta = (ctypes.byref(scalar(value, problem.dtype)) for value in (1, adds))
        a_layout, b_layout, y_layout = (each.argument for each in self._layouts)
        names = ["scratch", *problem.operands]
        places = [names.index(matrix.name) for matrix in self._product.matrices]

        # Cache the arguments: they cost more to build than the launch, and a loop repeats them.
        @functools.lru_cache(PACKS_PER_PLAN)
        def arguments_for(stream: int, addresses: Addresses) -> tuple[Any, ...]:
            at, starts = dict(zip(names, addresses, strict=True)), [addresses[i] for i in places]
            a, b, y = map(as_pointer, batch.lists_in(at["scratch"]) if batch.is_listed else starts)
            c = as_pointer(at["side_input"]) if "side_input" in at else y
            terms = alpha, a, a_layout, b, b_layout, beta, c, y_layout, y, y_layout
            workspace = as_pointer(workspace_in(at["scratch"] + batch.scratch_bytes))
            settings = ctypes.byref(proposal), workspace, c_size_t(proposal.workspaceSize)
            operation = self._operation(at.get("bias", 0))
            return self._handle.argument, operation, *terms, *settings, as_pointer(stream)

        matmul = library.bare("cublasLtMatmul")
        list_matrices = batch.lister(device) if batch.is_listed else None

        def enqueue(stream: Stream, addresses: Addresses) -> None:
            device.ensure_context()
            if list_matrices:
                list_matrices(stream, *[addresses[i] for i in places], addresses[0])
            if status := matmul(*arguments_for(stream.handle, addresses)):
                raise library.error("cublasLtMatmul", status)

        return AddressLaunch(problem, enqueue)


def _fits_32_bits(product: Product) -> bool:
    """The API takes 64-bit sizes, but its kernels have 64 bits only for offsets."""
    stored = [each.stored for each in product.matrices]
    sizes = [size for each in stored for size in (each.columns, each.leading_dimension)]
    return max(*sizes, item_count(product.batch)) < INDEX_LIMIT


def _outer_product(device: CudaDevice, problem: Problem, product: Product) -> Runner:
    """With one term there is nothing to sum, and cuBLAS takes twice as long as a plain kernel."""
    a, b, y = product.matrices
    body, factors = f"{y.name} = {a.name} * {b.name};", {a.name: a.spec, b.name: b.spec}
    prepare = functools.partial(pointwise, device, body, {y.name: y.spec}, factors)
    return Runner("outer_product", prepare=prepare, handles=problem.features, deterministic=True)


class Gemm:
    """Offers cuBLASLt's runners, and loads it on first use. Its handle needs no lock."""

    def __init__(self, device: CudaDevice) -> None:
        self.device = device

    @cached_property
    def _handle(self) -> Owned:
        library, bound = cublas.load_cublas(), self.device.bound
        create, destroy = bound(library.cublasLtCreate), bound(library.cublasLtDestroy)
        return Owned("cublasLt handle", create, destroy)

    def matmul_runners(self, problem: MatmulProblem) -> Iterator[Runner]:
        if problem.features <= _MATMUL_HANDLES and (product := as_product(problem.operands)):
            yield from self.runners(problem, product)

    def runners(self, problem: Problem, product: Product) -> Iterator[Runner]:
        """For a product of the problem's operands. Any bias must be for the rows of its y."""
        if not _fits_32_bits(product):
            return
        if product.a.columns == 1 and not (problem.updated or problem.features & FUSIONS):
            yield _outer_product(self.device, problem, product)
        if problem.dtype == float32:
            yield from self._proposed(problem, product, Compute.COMPUTE_32F_FAST_TF32)
        exact = Compute.COMPUTE_64F if problem.dtype == float64 else Compute.COMPUTE_32F
        yield from self._proposed(problem, product, exact)

    def _proposed(self, problem: Problem, product: Product, compute: Compute) -> Iterator[Runner]:
        self.device.ensure_context()
        try:
            multiplication = _Multiplication(self.device, self._handle, problem, product, compute)
            proposals = multiplication.proposals()
        except (UnsupportedError, LibraryError) as error:  # other runners follow
            log.info("cuBLASLt offers nothing for %s: %s", problem, error)
            return
        is_tf32 = compute == Compute.COMPUTE_32F_FAST_TF32
        traits = [Trait.TF32] if is_tf32 else []
        if Feature.ACTIVATION in problem.features:  # in some kernels, ReLU turns NaN to 0
            traits.append(Trait.NON_FINITE)
        for rank, proposal in enumerate(proposals):
            yield Runner(
                f"gemm{rank}_tf32" if is_tf32 else f"gemm{rank}",
                prepare=functools.partial(multiplication.launch, proposal),
                scratch_bytes=multiplication.scratch_bytes(proposal),
                handles=problem.features,
                deterministic=True,
                traits=traits,
            )
