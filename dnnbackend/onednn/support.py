"""The oneDNN backend's hooks. Each ranks oneDNN's runners before those of the reference."""

from collections.abc import Iterable

from dnnbackend import Allocator, Config, Device, Layout, Runner
from dnnbackend.onednn import (
    activation,
    arithmetic,
    attention,
    batch_norm,
    convolution,
    cross_entropy,
    group_norm,
    layer_norm,
    lrn,
    pooling,
    products,
    resampling,
    rnn,
    softmax,
    sums,
)
from dnnbackend.onednn.loader import library_path, load_onednn, version_of
from dnnbackend.onednn.redo import launch_of
from dnnbackend.ops.activation import ActivationProblem
from dnnbackend.ops.adaptive_pooling import AdaptivePoolingProblem
from dnnbackend.ops.attention import AttentionProblem
from dnnbackend.ops.batch_norm import BatchNormProblem
from dnnbackend.ops.bias import BiasGradientProblem
from dnnbackend.ops.convolution import ConvolutionBase, ConvolutionProblem
from dnnbackend.ops.cross_entropy import CrossEntropyProblem
from dnnbackend.ops.fused_convolution import FusedConvolutionProblem
from dnnbackend.ops.group_norm import GroupNormProblem
from dnnbackend.ops.layer_norm import LayerNormProblem
from dnnbackend.ops.linear import LinearProblem
from dnnbackend.ops.lrn import LrnProblem
from dnnbackend.ops.matmul import MatmulProblem
from dnnbackend.ops.pooling import PoolingProblem
from dnnbackend.ops.reduce import ReduceProblem
from dnnbackend.ops.resize import ResizeProblem
from dnnbackend.ops.rnn import RnnProblem
from dnnbackend.ops.softmax import SoftmaxProblem
from dnnbackend.ops.tensor import ElementwiseProblem, TransformProblem
from dnnbackend.ops.transposed_convolution import TransposedConvolutionProblem
from dnnbackend.reference import ReferenceSupport


class OneDnnSupport(ReferenceSupport):
    """Runs on the CPU with oneDNN. Whatever that lacks runs in NumPy, as on the reference."""

    name = "onednn"
    priority = 0  # listed before the reference, but after any plug-in that outranks that

    def __init__(self, config: Config | None = None, *, allocator: Allocator | None = None) -> None:
        self.library = load_onednn()
        super().__init__(config, allocator=allocator)

    @classmethod
    def open_device(cls, ordinal: int) -> Device:
        load_onednn()
        return super().open_device(ordinal)

    @classmethod
    def hardware_present(cls) -> bool:
        return library_path() is not None

    @property
    def version(self) -> str:
        return f"oneDNN {version_of(self.library.dll)} and {super().version}"

    def preferred_layout(self, problem: ConvolutionBase) -> Layout | None:
        return Layout.CHANNELS_LAST if products.has_products(self.library, problem) else None

    def convolution_runners(self, problem: ConvolutionProblem) -> Iterable[Runner]:
        yield from convolution.runners(self.library, problem)
        yield from super().convolution_runners(problem)

    def fused_convolution_runners(self, problem: FusedConvolutionProblem) -> Iterable[Runner]:
        yield from convolution.runners(self.library, problem)
        yield from super().fused_convolution_runners(problem)

    def transposed_convolution_runners(
        self, problem: TransposedConvolutionProblem
    ) -> Iterable[Runner]:
        yield from convolution.transposed_runners(self.library, problem)
        yield from super().transposed_convolution_runners(problem)

    def matmul_runners(self, problem: MatmulProblem) -> Iterable[Runner]:
        yield from products.matmul_runners(self.library, problem)
        yield from super().matmul_runners(problem)

    def linear_runners(self, problem: LinearProblem) -> Iterable[Runner]:
        yield from products.linear_runners(self.library, problem)
        yield from super().default_runners(problem)

    def bias_gradient_runners(self, problem: BiasGradientProblem) -> Iterable[Runner]:
        yield from sums.bias_gradient_runners(self.library, problem)
        yield from super().bias_gradient_runners(problem)

    def reduce_runners(self, problem: ReduceProblem) -> Iterable[Runner]:
        yield from sums.reduce_runners(self.library, problem)
        yield from super().default_runners(problem)

    def pooling_runners(self, problem: PoolingProblem) -> Iterable[Runner]:
        inherited = list(super().pooling_runners(problem))
        yield from pooling.runners(self.library, problem, launch_of(inherited))
        yield from inherited

    def adaptive_pooling_runners(self, problem: AdaptivePoolingProblem) -> Iterable[Runner]:
        inherited = list(super().default_runners(problem))
        yield from resampling.adaptive_runners(self.library, problem, launch_of(inherited))
        yield from inherited

    def resize_runners(self, problem: ResizeProblem) -> Iterable[Runner]:
        inherited = list(super().default_runners(problem))
        yield from resampling.resize_runners(self.library, problem, launch_of(inherited))
        yield from inherited

    def softmax_runners(self, problem: SoftmaxProblem) -> Iterable[Runner]:
        yield from softmax.runners(self.library, problem)
        yield from super().default_runners(problem)

    def cross_entropy_runners(self, problem: CrossEntropyProblem) -> Iterable[Runner]:
        inherited = list(super().default_runners(problem))
        yield from cross_entropy.runners(self.library, problem, launch_of(inherited))
        yield from inherited

    def attention_runners(self, problem: AttentionProblem) -> Iterable[Runner]:
        inherited = list(super().default_runners(problem))
        yield from attention.runners(self.library, problem, launch_of(inherited))
        yield from inherited

    def rnn_runners(self, problem: RnnProblem) -> Iterable[Runner]:
        inherited = list(super().rnn_runners(problem))
        yield from rnn.runners(self.library, problem, inherited)
        yield from inherited

    def batch_norm_runners(self, problem: BatchNormProblem) -> Iterable[Runner]:
        yield from batch_norm.runners(self.library, problem)
        yield from super().batch_norm_runners(problem)

    def layer_norm_runners(self, problem: LayerNormProblem) -> Iterable[Runner]:
        yield from layer_norm.runners(self.library, problem)
        yield from super().default_runners(problem)

    def group_norm_runners(self, problem: GroupNormProblem) -> Iterable[Runner]:
        yield from group_norm.runners(self.library, problem)
        yield from super().default_runners(problem)

    def lrn_runners(self, problem: LrnProblem) -> Iterable[Runner]:
        yield from lrn.runners(self.library, problem)
        yield from super().lrn_runners(problem)

    def activation_runners(self, problem: ActivationProblem) -> Iterable[Runner]:
        yield from activation.runners(self.library, problem)
        yield from super().activation_runners(problem)

    def elementwise_runners(self, problem: ElementwiseProblem) -> Iterable[Runner]:
        yield from arithmetic.elementwise_runners(self.library, problem)
        yield from super().elementwise_runners(problem)

    def transform_runners(self, problem: TransformProblem) -> Iterable[Runner]:
        yield from arithmetic.transform_runners(self.library, problem)
        yield from super().transform_runners(problem)
