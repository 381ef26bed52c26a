"""1 x 1 convolutions of channels-last 16-bit data, as matrix products by cuBLASLt.

cuDNN's best engines for them also call cuBLAS, but offer only one kernel, which may round partial
sums.
"""

import ctypes
import functools
import logging
import math
from collections.abc import Iterator
from ctypes import c_int, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

from dnnbackend.cuda import cublas
from dnnbackend.cuda.device import CudaDevice
from dnnbackend.cuda.execution import PACKS_PER_PLAN, scratch_for, workspace_in
from dnnbackend.errors import LibraryError, UnsupportedError
from dnnbackend.gpu.library import Owned, as_pointer
from dnnbackend.locks import cached_property
from dnnbackend.ops.activation import IDENTITY
from dnnbackend.ops.convolution import ConvolutionBase
from dnnbackend.ops.features import Feature
from dnnbackend.planning.runner import Launch, Runner
from dnnbackend.planning.shortcut import Addresses, AddressLaunch
from dnnbackend.runtime.dtypes import HALVES, float32
from dnnbackend.runtime.spec import Layout
from dnnbackend.runtime.stream import Stream

log = logging.getLogger("dnnbackend")

_HANDLES = frozenset(
    {
        Feature.CHANNELS_LAST,
        Feature.DILATION,  # these two mean nothing to a 1 x 1 filter
        Feature.FLIP,
        Feature.ACCUMULATE,
        Feature.BIAS,
        Feature.SIDE_INPUT,
        Feature.ACTIVATION,
        Feature.IN_PLACE,
    }
)
_PROPOSALS = 4
_MAX_WORKSPACE_BYTES = 32 << 20
_LONG_PRODUCT_FLOPS = 1 << 29
_HOPPER = 90

# cuBLAS sees each operand as a column-major matrix with one row per channel. For each direction,
# these are the factors A and B, and whether each is transposed.
_FACTORS = {
    "forward": {"w": True, "x": False},
    "backward_data": {"w": False, "dy": False},
    "backward_filter": {"x": False, "dy": True},
}
_ZERO, _ONE = (ctypes.byref(ctypes.c_float(value)) for value in (0, 1))


def _is_product(problem: ConvolutionBase, device: CudaDevice) -> bool:
    # cuBLAS does not document whether its ReLU propagates NaN. On Hopper it was seen to.
    activations = ("identity", "relu") if device.capability == _HOPPER else ("identity",)
    return (
        problem.dtype in HALVES
        and getattr(problem, "activation", IDENTITY).mode in activations
        and problem.features <= _HANDLES
        and math.prod(problem.w.shape[2:]) == 1
        and all(spec.is_packed(Layout.CHANNELS_LAST) for spec in problem.images.values())
        and all(
            size * problem.dtype.itemsize % device.alignment == 0 for size in problem.w.shape[:2]
        )
    )


def beats_cudnn(problem: ConvolutionBase) -> bool:
    """Whether to rank cuBLASLt first: for a filter's gradient, and for short products.

    It has less host overhead, but cuDNN's heuristic picks better kernels for long products.
    """
    return problem.kind == "backward_filter" or problem.flops < _LONG_PRODUCT_FLOPS


class _Product:
    """D = A B + C, where C is the side input, the gradient so far, or nothing."""

    def __init__(self, device: CudaDevice, handle: Owned, problem: ConvolutionBase) -> None:
        self._device, self._handle, self._problem = device, handle, problem
        self._library, [result] = cublas.load_cublas(), problem.output_names
        added = "side_input" if Feature.SIDE_INPUT in problem.features else result
        self._names = *_FACTORS[problem.kind], added, result
        self._layouts = [self._layout(name) for name in self._names]

    def _layout(self, name: str) -> Owned:
        spec = self._problem.operands[name]
        rows, dtype = spec.shape[1], cublas.DATA_TYPES[spec.dtype]
        return self._library.create("MatrixLayout", dtype, rows, spec.size // rows, rows)

    def _operation(self, bias: int) -> Owned:
        features, (a, b) = self._problem.features, _FACTORS[self._problem.kind].values()
        epilogue = cublas.Epilogue.BIAS if Feature.BIAS in features else 0
        if Feature.ACTIVATION in features:
            epilogue |= cublas.Epilogue.RELU
        return self._library.create(
            "MatmulDesc",
            cublas.Compute.COMPUTE_32F,
            cublas.DATA_TYPES[float32],
            TRANSA=c_int(a),
            TRANSB=c_int(b),
            EPILOGUE=c_uint32(epilogue or cublas.Epilogue.DEFAULT),
            BIAS_POINTER=c_void_p(bias),
        )

    def proposals(self) -> list[cublas.Proposal]:
        """The algorithms, from the predicted fastest down. All keep partial sums in float32."""
        alignment = self._device.alignment
        preference = self._library.create(
            "MatmulPreference",
            MAX_WORKSPACE_BYTES=c_uint64(_MAX_WORKSPACE_BYTES),
            REDUCTION_SCHEME_MASK=c_uint32(cublas.ReductionScheme.COMPUTE_TYPE),
            **{f"MIN_ALIGNMENT_{matrix}_BYTES": c_uint32(alignment) for matrix in "ABCD"},
        )
        operation = self._operation(bias=alignment)  # a dummy address: only its alignment matters
        proposals, count = (cublas.Proposal * _PROPOSALS)(), c_int()
        self._library.cublasLtMatmulAlgoGetHeuristic(
            self._handle, operation, *self._layouts, preference, _PROPOSALS, proposals, count
        )
        return [each for each in proposals[: count.value] if not each.state]

    def launch(self, proposal: cublas.Proposal) -> Launch:
        features, library, device = self._problem.features, self._library, self._device
        beta = _ONE if features & {Feature.SIDE_INPUT, Feature.ACCUMULATE} else _ZERO

        # Cache the arguments: they cost more to build than the launch, and a loop repeats them.
        @functools.lru_cache(PACKS_PER_PLAN)
        def arguments_for(stream: int, addresses: Addresses) -> tuple[Any, ...]:
            at = dict(zip(["scratch", *self._problem.operands], addresses, strict=True))
            a, b, c, d = (
                (as_pointer(at[name]), layout.argument)
                for name, layout in zip(self._names, self._layouts, strict=True)
            )
            operation, terms = self._operation(at.get("bias", 0)), (_ONE, *a, *b, beta, *c, *d)
            workspace = as_pointer(workspace_in(at["scratch"])), c_size_t(proposal.workspaceSize)
            settings = ctypes.byref(proposal), *workspace, as_pointer(stream)
            return self._handle.argument, operation, *terms, *settings

        matmul = library.bare("cublasLtMatmul")

        def enqueue(stream: Stream, addresses: Addresses) -> None:
            device.ensure_context()
            if status := matmul(*arguments_for(stream.handle, addresses)):
                raise library.error("cublasLtMatmul", status)

        return AddressLaunch(self._problem, enqueue)


class Gemm:
    """Offers cuBLASLt's runners, and loads it on first use. Its handle needs no lock."""

    def __init__(self, device: CudaDevice) -> None:
        self._device = device

    @cached_property
    def _handle(self) -> Owned:
        library, bound = cublas.load_cublas(), self._device.bound
        return Owned("cublasLt handle", library.cublasLtCreate, bound(library.cublasLtDestroy))

    def runners(self, problem: ConvolutionBase) -> Iterator[Runner]:
        if not _is_product(problem, self._device):
            return
        self._device.ensure_context()
        try:
            product = _Product(self._device, self._handle, problem)
            proposals = product.proposals()
        except (UnsupportedError, LibraryError) as error:  # cuDNN's engines follow
            log.info("cuBLASLt offers nothing for %s: %s", problem, error)
            return
        for rank, proposal in enumerate(proposals):
            yield Runner(
                f"gemm{rank}",
                prepare=functools.partial(product.launch, proposal),
                scratch_bytes=scratch_for(proposal.workspaceSize),
                handles=_HANDLES,
                deterministic=True,
            )
