"""`DnnSupport` on MIOpen."""

import os
from collections.abc import Iterable

from dnnbackend.config import Config
from dnnbackend.gpu.support import GpuSupport
from dnnbackend.ops.activation import ActivationProblem
from dnnbackend.ops.batch_norm import BatchNormProblem
from dnnbackend.ops.convolution import ConvolutionProblem
from dnnbackend.ops.fused_convolution import FusedConvolutionProblem
from dnnbackend.ops.pooling import PoolingProblem
from dnnbackend.planning.runner import Runner
from dnnbackend.rocm import activation, batch_norm, convolution, fused_convolution, install, pooling
from dnnbackend.rocm.device import DRIVER_FILE, HipDevice
from dnnbackend.rocm.handle import Handle


class MIOpenSupport(GpuSupport):
    name = "rocm"
    priority = 20
    device: HipDevice

    _handle: Handle | None = None

    @classmethod
    def open_device(cls, ordinal: int) -> HipDevice:
        return HipDevice.open(ordinal)

    @classmethod
    def hardware_present(cls) -> bool:
        return os.path.exists(DRIVER_FILE)

    @property
    def version(self) -> str:
        return "MIOpen " + ".".join(map(str, install.load().miopen_version))

    @property
    def handle(self) -> Handle:
        return self._handle or self._refuse()

    def _configure(self, config: Config) -> None:
        # A copy from `with_config` shares the handle, unless determinism changes: the handle caches
        # prepared solutions under a key that leaves it out.
        if self._handle is None or self._handle.deterministic != config.deterministic:
            self._handle = Handle(install.load().miopen, self.device, config.deterministic)
        super()._configure(config)

    def close(self) -> None:
        """Also frees the handle, as soon as no copy of this support and no plan needs it."""
        super().close()
        self._handle = None

    def convolution_runners(self, problem: ConvolutionProblem) -> Iterable[Runner]:
        yield from convolution.runners(self.handle, problem)
        yield from super().convolution_runners(problem)

    def fused_convolution_runners(self, problem: FusedConvolutionProblem) -> Iterable[Runner]:
        yield from fused_convolution.runners(self.handle, problem)
        yield from super().fused_convolution_runners(problem)

    def batch_norm_runners(self, problem: BatchNormProblem) -> Iterable[Runner]:
        yield from batch_norm.runners(self.handle, problem)
        yield from super().batch_norm_runners(problem)

    def pooling_runners(self, problem: PoolingProblem) -> Iterable[Runner]:
        yield from pooling.runners(self.handle, problem)
        yield from super().pooling_runners(problem)

    def activation_runners(self, problem: ActivationProblem) -> Iterable[Runner]:
        # Ours is first: it keeps NaN, and one compiled kernel serves every shape.
        yield from super().activation_runners(problem)
        yield from activation.runners(self.handle, problem)
