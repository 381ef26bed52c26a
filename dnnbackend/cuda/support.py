"""`DnnSupport` on cuDNN."""

import os
from collections.abc import Iterable, Iterator
from itertools import chain

from dnnbackend.config import Config
from dnnbackend.cuda import (
    attention,
    batch_norm,
    batch_norm_training,
    convolution,
    ctc,
    errata,
    fused_convolution,
    gemm,
    groups,
    im2col,
    linear,
    one_by_one,
    pooling,
    rnn,
    stem,
    tensor_cores,
)
from dnnbackend.cuda.device import CudaDevice
from dnnbackend.cuda.handle import Handle
from dnnbackend.cuda.loader import load_cudnn
from dnnbackend.cuda.selection import EngineSelector
from dnnbackend.cuda.tensor_cores import layers, transposed
from dnnbackend.errors import BackendUnavailableError, LibraryError
from dnnbackend.gpu.cross_check import cross_checked
from dnnbackend.gpu.support import GpuSupport
from dnnbackend.ops.attention import AttentionProblem
from dnnbackend.ops.batch_norm import BatchNormProblem
from dnnbackend.ops.convolution import ConvolutionBase, ConvolutionProblem
from dnnbackend.ops.ctc import CtcProblem
from dnnbackend.ops.fused_convolution import FusedConvolutionProblem
from dnnbackend.ops.linear import LinearProblem
from dnnbackend.ops.matmul import MatmulProblem
from dnnbackend.ops.pooling import PoolingProblem
from dnnbackend.ops.prologue import PrologueProblem
from dnnbackend.ops.rnn import RnnProblem
from dnnbackend.ops.transposed_convolution import TransposedConvolutionProblem
from dnnbackend.planning.candidates import place_of
from dnnbackend.planning.runner import Runner
from dnnbackend.runtime.allocator import Allocator
from dnnbackend.runtime.dtypes import HALVES, float32
from dnnbackend.runtime.spec import Layout


def _ranked(ours: Iterable[Runner], cudnns: Iterable[Runner], cudnn_wins: bool) -> Iterator[Runner]:
    return chain(cudnns, ours) if cudnn_wins else chain(ours, cudnns)


class CudnnSupport(GpuSupport):
    """The "cuda" backend: cuDNN 9, cuBLASLt and our own kernels on an NVIDIA GPU.

    Open it with `get_backend("cuda")`. `DnnSupport` describes its arguments and methods.

    Raises:
        BackendUnavailableError: There is no usable GPU, or cuda-bindings, NVRTC or cuDNN is
            missing or cannot start.
    """

    name = "cuda"
    priority = 10
    _DEVICE_CLASS = CudaDevice
    device: CudaDevice

    def __init__(self, config: Config | None = None, *, allocator: Allocator | None = None) -> None:
        super().__init__(config, allocator=allocator)
        self._cudnn = load_cudnn()
        try:
            handle = Handle(self._cudnn, self.device)
        except LibraryError as error:
            message = f"{self.version} cannot start on {self.device.name}: {error}"
            raise BackendUnavailableError(message) from error
        self._open_selector: EngineSelector | None = EngineSelector(handle)
        self._gemm: gemm.Gemm | None = gemm.Gemm(self.device)

    @classmethod
    def hardware_present(cls) -> bool:
        return os.path.exists("/dev/nvidiactl")

    @property
    def version(self) -> str:
        return "cuDNN {}.{}.{}".format(*self._cudnn.version)

    def _drop_plans_and_handles(self) -> None:
        """The handles live on while a `with_config` copy or a plan uses them."""
        super()._drop_plans_and_handles()
        self._open_selector = self._gemm = None

    @property
    def _selector(self) -> EngineSelector:
        return self._open_selector or self._refuse()

    def _with_gemm(self, cudnns: Iterable[Runner], problem: ConvolutionBase) -> Iterator[Runner]:
        """Puts cuBLASLt's runners before or after cuDNN's."""
        products = one_by_one.runners(self._gemm or self._refuse(), problem)
        yield from _ranked(products, cudnns, cudnn_wins=not one_by_one.beats_cudnn(problem))

    def _engines(self, problem: ConvolutionProblem) -> Iterator[Runner]:
        for runner in convolution.runners(self._selector, problem):
            if errata.needs_cross_check(self._selector.handle, problem, runner):
                runner = cross_checked(self, problem, runner, is_optional=False)
            yield runner

    def preferred_layout(self, problem: ConvolutionBase) -> Layout | None:
        """Tensor cores read channels side by side. cuDNN transposes other data in each call."""
        uses_tf32 = problem.dtype == float32 and self.config.allow_tf32
        return Layout.CHANNELS_LAST if problem.dtype in HALVES or uses_tf32 else None

    def _first_convolutions(self, problem: ConvolutionBase, lowering: str) -> Iterator[Runner]:
        """`lowering` is the one that leads to a copy of the windows and one product."""
        yield from stem.runners(self.device, problem)
        yield from layers.runners(self.device, problem)
        if im2col.needs_no_copy(self.device, problem):
            yield place_of("patch_rows")
        if im2col.is_fastest(problem, self.config.allow_tf32):
            yield place_of(lowering)

    def convolution_runners(self, problem: ConvolutionProblem) -> Iterator[Runner]:
        yield from self._first_convolutions(problem, lowering="im2col")
        on_tensor_cores = tensor_cores.runners(self.device, problem)
        ours = chain(on_tensor_cores, super().convolution_runners(problem))
        cudnns = self._with_gemm(self._engines(problem), problem)
        yield from _ranked(ours, cudnns, cudnn_wins=groups.cudnn_wins(problem))

    def fused_convolution_runners(self, problem: FusedConvolutionProblem) -> Iterator[Runner]:
        yield from self._first_convolutions(problem, lowering="unfused")
        yield from tensor_cores.runners(self.device, problem)
        yield from super().fused_convolution_runners(problem)
        yield from self._with_gemm(fused_convolution.runners(self._selector, problem), problem)

    def prologue_runners(self, problem: PrologueProblem) -> Iterator[Runner]:
        yield from layers.runners(self.device, problem)

    def transposed_convolution_runners(
        self, problem: TransposedConvolutionProblem
    ) -> Iterator[Runner]:
        return transposed.runners(self.device, problem)

    def matmul_runners(self, problem: MatmulProblem) -> Iterator[Runner]:
        yield from (self._gemm or self._refuse()).matmul_runners(problem)
        yield from super().matmul_runners(problem)

    def linear_runners(self, problem: LinearProblem) -> Iterator[Runner]:
        yield from layers.runners(self.device, problem)
        yield from tensor_cores.linear_runners(self.device, problem)
        yield from linear.runners(self._gemm or self._refuse(), problem)

    def attention_runners(self, problem: AttentionProblem) -> Iterator[Runner]:
        yield from attention.runners(self._selector, problem)
        yield from super().attention_runners(problem)

    def batch_norm_runners(self, problem: BatchNormProblem) -> Iterator[Runner]:
        yield from super().batch_norm_runners(problem)
        cudnns = batch_norm if problem.kind == "inference" else batch_norm_training
        yield from cudnns.runners(self._selector.handle, problem)

    def pooling_runners(self, problem: PoolingProblem) -> Iterator[Runner]:
        yield from super().pooling_runners(problem)
        yield from pooling.runners(self._selector.handle, problem)

    def ctc_runners(self, problem: CtcProblem) -> Iterator[Runner]:
        yield from super().ctc_runners(problem)  # faster than cuDNN
        yield from ctc.runners(self._selector.handle, problem)

    def rnn_runners(self, problem: RnnProblem) -> Iterator[Runner]:
        return rnn.runners(self._selector.handle, problem)
