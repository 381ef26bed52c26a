"""`DnnSupport` on MIOpen."""

import os
from collections.abc import Iterable
from itertools import chain

from dnnbackend.config import Config
from dnnbackend.gpu.kernels.depthwise import has_small_groups
from dnnbackend.gpu.support import GpuSupport
from dnnbackend.ops.activation import ActivationProblem
from dnnbackend.ops.batch_norm import BatchNormProblem
from dnnbackend.ops.convolution import ConvolutionBase, ConvolutionProblem
from dnnbackend.ops.ctc import CtcProblem
from dnnbackend.ops.fused_convolution import FusedConvolutionProblem
from dnnbackend.ops.group_norm import GroupNormProblem
from dnnbackend.ops.layer_norm import LayerNormProblem
from dnnbackend.ops.lrn import LrnProblem
from dnnbackend.ops.matmul import MatmulProblem
from dnnbackend.ops.pooling import PoolingProblem
from dnnbackend.ops.problem import Problem
from dnnbackend.ops.reduce import ReduceProblem
from dnnbackend.ops.rnn import RnnProblem
from dnnbackend.ops.softmax import SoftmaxProblem
from dnnbackend.planning.runner import DEVIATIONS, Call, Runner
from dnnbackend.rocm import (
    activation,
    batch_norm,
    convolution,
    ctc,
    find,
    fused_convolution,
    install,
    lrn,
    norm,
    pooling,
    reduce,
    rnn,
    softmax,
    solvers,
    user_files,
    variables,
)
from dnnbackend.rocm.device import DRIVER_FILE, HipDevice
from dnnbackend.rocm.handle import Handle
from dnnbackend.rocm.matmul import Blas
from dnnbackend.runtime.dtypes import HALVES
from dnnbackend.runtime.spec import Layout

LAUNCHES_PER_HANDLE = 1024


def _exact_first(*runners: Runner) -> list[Runner]:
    """Moves the runners that deviate from our semantics to the end."""
    return sorted(runners, key=lambda runner: not DEVIATIONS.isdisjoint(runner.traits))


class MIOpenSupport(GpuSupport):
    """The rocm backend: MIOpen, rocBLAS and our own kernels. Open it with `get_backend("rocm")`."""

    name = "rocm"
    priority = 20
    _DEVICE_CLASS = HipDevice
    device: HipDevice

    _handle: Handle | None = None
    _blas: Blas | None = None

    @classmethod
    def hardware_present(cls) -> bool:
        return os.path.exists(DRIVER_FILE)

    @property
    def version(self) -> str:
        return "MIOpen " + ".".join(map(str, install.load().miopen_version))

    @property
    def handle(self) -> Handle:
        """The handle for new plans. MIOpen never evicts its kernels, so a full one is replaced."""
        handle = self._handle or self._refuse()
        if handle.launches_made >= LAUNCHES_PER_HANDLE:
            handle = self._handle = handle.renewed()
        return handle

    def _configure(self, config: Config) -> None:
        # A copy from `with_config` shares the handles, as far as its settings allow.
        if self._handle is None:
            variables.prepare()
            user_files.replace_unusable(install.load().miopen_version)
            self._blas = Blas(self.device, self.allocator)
        wanted, handle = (config.deterministic, config.allow_tf32), self._handle
        if handle is None or (handle.deterministic, handle.allow_tf32) != wanted:
            self._handle = Handle(self.device, self.allocator, *wanted)
        super()._configure(config)

    def _drop_plans_and_handles(self) -> None:
        """The handles are freed as soon as no copy of this support and no plan needs them."""
        super()._drop_plans_and_handles()
        self._handle = self._blas = None

    def search(self, problem: Problem, call: Call, exhaustive: bool) -> None:
        if isinstance(problem, ConvolutionProblem) and find.is_searchable(problem):
            find.search(self.handle, problem, call, exhaustive, self.config.scratch_limit)
            if exhaustive:  # the old handle may have cached the untuned kernels
                self._handle = self.handle.renewed()

    def preferred_layout(self, problem: ConvolutionBase) -> Layout | None:
        """The matrix-core solvers compute in channels-last, and transpose other data themselves."""
        is_theirs = problem.dtype in HALVES and solvers.uses_matrix_cores(self.device.architecture)
        return Layout.CHANNELS_LAST if is_theirs else None

    def convolution_runners(self, problem: ConvolutionProblem) -> Iterable[Runner]:
        ours = super().convolution_runners(problem)
        miopens = convolution.runners(self.handle, problem, self)
        # For small groups MIOpen has little but its naive solver and im2col.
        yield from chain(ours, miopens) if has_small_groups(problem) else chain(miopens, ours)

    def fused_convolution_runners(self, problem: FusedConvolutionProblem) -> Iterable[Runner]:
        yield from fused_convolution.runners(self.handle, problem)
        yield from super().fused_convolution_runners(problem)

    def batch_norm_runners(self, problem: BatchNormProblem) -> Iterable[Runner]:
        runners = *batch_norm.runners(self.handle, problem), *super().batch_norm_runners(problem)
        # In inference MIOpen's fusion stays first, as it does for convolution. In the other passes
        # a deviating runner goes last, as an inaccurate variance would harm ordinary data too.
        yield from runners if problem.kind == "inference" else _exact_first(*runners)

    def matmul_runners(self, problem: MatmulProblem) -> Iterable[Runner]:
        yield from (self._blas or self._refuse()).runners(problem)
        yield from super().matmul_runners(problem)

    def lrn_runners(self, problem: LrnProblem) -> Iterable[Runner]:
        yield from _exact_first(*lrn.runners(self.handle, problem), *super().lrn_runners(problem))

    def pooling_runners(self, problem: PoolingProblem) -> Iterable[Runner]:
        yield from pooling.runners(self.handle, problem)
        yield from super().pooling_runners(problem)

    def activation_runners(self, problem: ActivationProblem) -> Iterable[Runner]:
        # Our kernel is first: it propagates NaN, and compiles once for all shapes.
        yield from super().activation_runners(problem)
        yield from activation.runners(self.handle, problem)

    def ctc_runners(self, problem: CtcProblem) -> Iterable[Runner]:
        # Our kernel is first: MIOpen's waits for the stream, and compiles for nearly every batch.
        yield from super().ctc_runners(problem)
        yield from ctc.runners(self.handle, problem)

    def softmax_runners(self, problem: SoftmaxProblem) -> Iterable[Runner]:
        # Our kernel is first: MIOpen's reads a long row three times, one element at a time.
        yield from super().softmax_runners(problem)
        yield from softmax.runners(self.handle, problem)

    def layer_norm_runners(self, problem: LayerNormProblem) -> Iterable[Runner]:
        # Our kernel is first: MIOpen's reads each row twice, and has a one-pass variance.
        yield from super().layer_norm_runners(problem)
        yield from norm.runners(self.handle, problem)

    def group_norm_runners(self, problem: GroupNormProblem) -> Iterable[Runner]:
        yield from super().group_norm_runners(problem)  # as for layer norm
        yield from norm.runners(self.handle, problem)

    def reduce_runners(self, problem: ReduceProblem) -> Iterable[Runner]:
        # Our kernel is first: MIOpen launches a kernel to prepare for each one that reduces.
        yield from super().reduce_runners(problem)
        yield from reduce.runners(self.handle, problem)

    def rnn_runners(self, problem: RnnProblem) -> Iterable[Runner]:
        yield from rnn.runners(self.handle, problem)
        yield from super().rnn_runners(problem)
