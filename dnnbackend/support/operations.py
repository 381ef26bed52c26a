"""The list of built-in families."""

from dnnbackend.ops.activation import ActivationMethods
from dnnbackend.ops.adaptive_pooling import AdaptivePoolingMethods
from dnnbackend.ops.attention import AttentionMethods
from dnnbackend.ops.batch_norm import BatchNormMethods
from dnnbackend.ops.bias import BiasMethods
from dnnbackend.ops.composite import CompositeMethods
from dnnbackend.ops.convolution import ConvolutionMethods
from dnnbackend.ops.cross_entropy import CrossEntropyMethods
from dnnbackend.ops.ctc import CtcMethods
from dnnbackend.ops.elementwise_backward import ElementwiseBackwardMethods
from dnnbackend.ops.fused_convolution import FusedConvolutionMethods
from dnnbackend.ops.group_norm import GroupNormMethods
from dnnbackend.ops.layer_norm import LayerNormMethods
from dnnbackend.ops.linear import LinearMethods
from dnnbackend.ops.lrn import LrnMethods
from dnnbackend.ops.matmul import MatmulMethods
from dnnbackend.ops.operation import operations
from dnnbackend.ops.padding import PaddingMethods
from dnnbackend.ops.pooling import PoolingMethods
from dnnbackend.ops.reduce import ReduceMethods
from dnnbackend.ops.resize import ResizeMethods
from dnnbackend.ops.rnn import RnnMethods
from dnnbackend.ops.softmax import SoftmaxMethods
from dnnbackend.ops.tensor import TensorMethods
from dnnbackend.ops.transposed_convolution import TransposedConvolutionMethods


class Operations(
    ConvolutionMethods,
    BiasMethods,
    FusedConvolutionMethods,
    BatchNormMethods,
    PoolingMethods,
    LrnMethods,
    RnnMethods,
    CtcMethods,
    ActivationMethods,
    MatmulMethods,
    CompositeMethods,
    PaddingMethods,
    TensorMethods,
    ElementwiseBackwardMethods,
    SoftmaxMethods,
    CrossEntropyMethods,
    LayerNormMethods,
    GroupNormMethods,
    ReduceMethods,
    LinearMethods,
    AttentionMethods,
    TransposedConvolutionMethods,
    ResizeMethods,
    AdaptivePoolingMethods,
):
    """Every built-in method. A subclass supplies `run_operation`, and so decides what they do."""


METHOD_NAMES = tuple(
    name for family in Operations.__bases__ for name in vars(family) if name in operations()
)
