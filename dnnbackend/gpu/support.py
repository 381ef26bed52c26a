"""The base class of both GPU backends, with the operations that our own kernels implement."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import ClassVar, TypeVar

import attrs

from dnnbackend.config import Config
from dnnbackend.errors import BackendUnavailableError
from dnnbackend.gpu import kernel_cache
from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.adaptive_pooling import adaptive_pooling_runners
from dnnbackend.gpu.kernels.arithmetic import (
    chain_runners,
    elementwise_backward_runners,
    elementwise_runners,
)
from dnnbackend.gpu.kernels.attention import attention_runners
from dnnbackend.gpu.kernels.batch_norm import batch_norm_runner, over_batch
from dnnbackend.gpu.kernels.cross_entropy import cross_entropy_runners
from dnnbackend.gpu.kernels.ctc import ctc_runner
from dnnbackend.gpu.kernels.depthwise import depthwise_runners
from dnnbackend.gpu.kernels.excitation import excitation_runners
from dnnbackend.gpu.kernels.group_norm import group_norm_runners
from dnnbackend.gpu.kernels.layer_norm import layer_norm_runners
from dnnbackend.gpu.kernels.matmul import matmul
from dnnbackend.gpu.kernels.padding import padding_runners
from dnnbackend.gpu.kernels.pointwise import pointwise
from dnnbackend.gpu.kernels.reduce import reduce_runners
from dnnbackend.gpu.kernels.reduction import Operands, Reduction
from dnnbackend.gpu.kernels.resize import resize_runners
from dnnbackend.gpu.kernels.softmax import softmax_runners
from dnnbackend.gpu.kernels.source import runner
from dnnbackend.gpu.kernels.transpose import fill, transform
from dnnbackend.gpu.kernels.windows import lrn_runner, pooling_runner
from dnnbackend.ops.activation import ActivationProblem
from dnnbackend.ops.adaptive_pooling import AdaptivePoolingProblem
from dnnbackend.ops.attention import AttentionProblem
from dnnbackend.ops.batch_norm import BatchNormProblem
from dnnbackend.ops.bias import BiasGradientProblem
from dnnbackend.ops.chain import ChainProblem
from dnnbackend.ops.convolution import ConvolutionProblem
from dnnbackend.ops.cross_entropy import CrossEntropyProblem
from dnnbackend.ops.ctc import CtcProblem
from dnnbackend.ops.elementwise_backward import ElementwiseBackwardProblem
from dnnbackend.ops.epilogue import EpilogueProblem
from dnnbackend.ops.excitation import ExcitationProblem
from dnnbackend.ops.features import WITH_ANY_TYPE
from dnnbackend.ops.fused_convolution import FusedConvolutionProblem
from dnnbackend.ops.group_norm import GroupNormProblem
from dnnbackend.ops.layer_norm import LayerNormProblem
from dnnbackend.ops.lrn import LrnProblem
from dnnbackend.ops.matmul import MATMUL, MatmulProblem
from dnnbackend.ops.padding import PaddingProblem
from dnnbackend.ops.pooling import WITH_DILATION, PoolingProblem
from dnnbackend.ops.reduce import ReduceProblem
from dnnbackend.ops.resize import ResizeProblem
from dnnbackend.ops.softmax import SoftmaxProblem
from dnnbackend.ops.tensor import ElementwiseProblem, FillProblem, TransformProblem
from dnnbackend.planning.runner import Runner
from dnnbackend.support import DnnSupport

_Result = TypeVar("_Result")


class GpuSupport(DnnSupport):
    """Offers our kernels. A subclass yields its library's runners before or after these."""

    _DEVICE_CLASS: ClassVar[type[GpuDevice]]
    device: GpuDevice

    @classmethod
    def open_device(cls, ordinal: int) -> GpuDevice:
        return cls._DEVICE_CLASS.open(ordinal)

    @classmethod
    def device_count(cls) -> int:
        try:
            return cls._DEVICE_CLASS.count()
        except BackendUnavailableError:
            return 0

    @classmethod
    def _may_use_memory(cls, dlpack_type: int) -> bool:
        return dlpack_type in cls._DEVICE_CLASS.dlpack_types

    def _configure(self, config: Config) -> None:
        self._kernel_cache = kernel_cache.configured(config)
        super()._configure(config)

    def _for_planning(self, function: Callable[..., _Result]) -> Callable[..., _Result]:
        return kernel_cache.using(self._kernel_cache, super()._for_planning(function))

    def convolution_runners(self, problem: ConvolutionProblem) -> Iterable[Runner]:
        return depthwise_runners(self.device, problem)

    def fused_convolution_runners(self, problem: FusedConvolutionProblem) -> Iterable[Runner]:
        return depthwise_runners(self.device, problem)

    def batch_norm_runners(self, problem: BatchNormProblem) -> Iterable[Runner]:
        yield batch_norm_runner(self.device, problem)

    def pooling_runners(self, problem: PoolingProblem) -> Iterable[Runner]:
        if not problem.lacks_indices:
            yield attrs.evolve(pooling_runner(self.device, problem), handles=WITH_DILATION)

    def lrn_runners(self, problem: LrnProblem) -> Iterable[Runner]:
        yield lrn_runner(self.device, problem)

    def ctc_runners(self, problem: CtcProblem) -> Iterable[Runner]:
        yield ctc_runner(self.device, problem)

    def softmax_runners(self, problem: SoftmaxProblem) -> Iterable[Runner]:
        return softmax_runners(self.device, problem)

    def cross_entropy_runners(self, problem: CrossEntropyProblem) -> Iterable[Runner]:
        return cross_entropy_runners(self.device, problem)

    def layer_norm_runners(self, problem: LayerNormProblem) -> Iterable[Runner]:
        return layer_norm_runners(self.device, problem)

    def group_norm_runners(self, problem: GroupNormProblem) -> Iterable[Runner]:
        return group_norm_runners(self.device, problem)

    def reduce_runners(self, problem: ReduceProblem) -> Iterable[Runner]:
        return reduce_runners(self.device, problem)

    def attention_runners(self, problem: AttentionProblem) -> Iterable[Runner]:
        return attention_runners(self.device, problem)

    def resize_runners(self, problem: ResizeProblem) -> Iterable[Runner]:
        return resize_runners(self.device, problem)

    def adaptive_pooling_runners(self, problem: AdaptivePoolingProblem) -> Iterable[Runner]:
        return adaptive_pooling_runners(self.device, problem)

    def matmul_runners(self, problem: MatmulProblem) -> Iterable[Runner]:
        # A last resort, because a lowering's copies let the vendor's tuned kernels run.
        kernel = runner(partial(matmul, self.device, problem), also_handles=MATMUL.features)
        yield attrs.evolve(kernel, last_resort=True)

    def bias_gradient_runners(self, problem: BiasGradientProblem) -> Iterable[Runner]:
        db = {"db": over_batch(problem.db, problem.dy)}
        finish, old = ("db += sums[0];", db) if problem.accumulate else ("db = sums[0];", {})
        reduction = Reduction(
            elements=Operands({"dy": problem.dy}),
            results=Operands(old, db),
            terms=["dy"],
            finish=finish,
        )
        yield runner(partial(reduction.prepare, self.device), reduction.scratch_bytes)

    def activation_runners(self, problem: ActivationProblem) -> Iterable[Runner]:
        body, outputs, inputs = "y = activation(x);", {"y": problem.y}, {"x": problem.x}
        if problem.dx and problem.dy:
            body, outputs = "dx = dy * activation.slope(x);", {"dx": problem.dx}
            inputs["dy"] = problem.dy
        activation = problem.activation
        yield runner(partial(pointwise, self.device, body, outputs, inputs, activation=activation))

    def epilogue_runners(self, problem: EpilogueProblem) -> Iterable[Runner]:
        terms = {"x": "x_scale * x", "bias": "bias", "side_input": "side_scale * side_input"}
        inputs = {name: problem.operands[name] for name in problem.input_names}
        total = " + ".join(term for name, term in terms.items() if name in inputs)
        body = f"y = dy * activation.slope({total});" if problem.dy else f"y = activation({total});"
        arguments = body, {"y": problem.y}, inputs, problem.SCALES
        prepare = partial(pointwise, self.device, *arguments, activation=problem.activation)
        yield runner(prepare, also_handles=[problem.FAMILY])

    def pointwise_chain_runners(self, problem: ChainProblem) -> Iterable[Runner]:
        return chain_runners(self.device, problem)

    def excitation_runners(self, problem: ExcitationProblem) -> Iterable[Runner]:
        return excitation_runners(self.device, problem)

    def elementwise_runners(self, problem: ElementwiseProblem) -> Iterable[Runner]:
        return elementwise_runners(self.device, problem)

    def elementwise_backward_runners(self, problem: ElementwiseBackwardProblem) -> Iterable[Runner]:
        return elementwise_backward_runners(self.device, problem)

    def padding_runners(self, problem: PaddingProblem) -> Iterable[Runner]:
        return padding_runners(self.device, problem)

    def transform_runners(self, problem: TransformProblem) -> Iterable[Runner]:
        yield runner(partial(transform, self.device, problem), also_handles=WITH_ANY_TYPE)

    def fill_runners(self, problem: FillProblem) -> Iterable[Runner]:
        yield runner(partial(fill, self.device, problem), also_handles=WITH_ANY_TYPE)
