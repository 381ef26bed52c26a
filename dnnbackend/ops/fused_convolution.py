"""Convolution together with the steps that usually follow it."""

from collections.abc import Mapping
from typing import Any, ClassVar, Unpack

import attrs

from dnnbackend.arguments import as_finite
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.activation import IDENTITY, Activation, ActivationLike, as_activation
from dnnbackend.ops.batch_norm import NORM_OPERANDS, BatchNorm, check_parameters, norm_operands
from dnnbackend.ops.convolution import ConvolutionBase, ConvolutionDescriptor, convolve
from dnnbackend.ops.features import Feature
from dnnbackend.ops.methods import Methods, Operand, Options
from dnnbackend.ops.operation import Operation, register_operation
from dnnbackend.ops.problem import check_operand, scaled_names
from dnnbackend.runtime.dtypes import FLOATS, float32, int8
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.tensor import Tensor

_ONE = 1.0
_UNSCALED = {"conv_scale": _ONE, "side_scale": _ONE}
_NO_NAMES: frozenset[str] = frozenset()


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class FusedConvolutionProblem(ConvolutionBase):
    """`y = activation(batch_norm(conv_scale * conv + bias) + side_scale * side_input)`."""

    FAMILY = "fused_convolution"
    PARAMETERS: ClassVar[tuple[str, ...]] = ("bias", *NORM_OPERANDS)
    SCALES = ("conv_scale", "side_scale")

    bias: TensorSpec | None = None
    scale: TensorSpec | None = None
    offset: TensorSpec | None = None
    mean: TensorSpec | None = None
    variance: TensorSpec | None = None
    side_input: TensorSpec | None = None
    epsilon: float | None = None  # None without a batch norm
    activation: Activation = IDENTITY

    def own_features(self) -> Mapping[Any, bool]:
        return {
            **super().own_features(),
            Feature.BIAS: self.bias is not None,
            Feature.BATCH_NORM: self.scale is not None,
            Feature.PER_ACTIVATION: self.scale is not None and self.scale.size != self.y.shape[1],
            Feature.SIDE_INPUT: self.side_input is not None,
            Feature.ACTIVATION: bool(self.activation),
            **self.activation.mode_feature(),
        }


def fused_convolve(
    x: TensorSpec | None,
    w: TensorSpec | None,
    bias: TensorSpec | None,
    scale: TensorSpec | None,
    offset: TensorSpec | None,
    mean: TensorSpec | None,
    variance: TensorSpec | None,
    side_input: TensorSpec | None,
    conv: ConvolutionDescriptor,
    epsilon: float | None,
    activation: ActivationLike,
    scaled: frozenset[str],
) -> FusedConvolutionProblem:
    plain = convolve(x, w, conv)
    y = plain.y.like(dtype=plain.dtype)
    if bias is not None:
        check_operand("bias", bias, y.shape[1:2], float32 if y.dtype == int8 else y.dtype)
    if epsilon is not None:
        check_parameters(y, scale=scale, offset=offset, mean=mean, variance=variance)
    if side_input is not None:
        check_operand("side_input", side_input, y.shape, y.dtype)
    elif "side_scale" in scaled:
        raise InvalidArgumentError("side_scale is given, but there is no side_input to scale")
    return FusedConvolutionProblem(
        x=plain.x,
        w=plain.w,
        y=y,
        conv=plain.conv,
        bias=bias,
        scale=scale,
        offset=offset,
        mean=mean,
        variance=variance,
        side_input=side_input,
        epsilon=epsilon,
        activation=as_activation(activation),
        scaled=scaled,
    )


class FusedConvolutionMethods(Methods):
    def fused_convolve(
        self,
        x: Operand,
        w: Operand,
        conv: ConvolutionDescriptor,
        *,
        bias: Operand = None,
        batch_norm: BatchNorm | None = None,
        side_input: Operand = None,
        conv_scale: float = _ONE,
        side_scale: float = _ONE,
        activation: ActivationLike = None,
        **options: Unpack[Options],
    ) -> Tensor:
        """`activation(batch_norm(conv_scale * conv + bias) + side_scale * side_input)`.

        Each step after the convolution is optional.

        Args:
            x: The input, `(N, C, *spatial)`, with 1 to 3 spatial axes.
            w: The filters, `(K, C/groups, *window)`, in the same type.
            conv: The padding, stride, dilation and groups.
            bias: `(K,)`, in the type of `x`, or float32 for int8.
            batch_norm: Its parameters and running statistics, as for `batch_norm_inference`.
            side_input: A tensor like the result, such as a residual. It may also be `out`.
            conv_scale: Multiplies the convolution.
            side_scale: Multiplies the side input.
            activation: An `Activation`, the name of its mode, or None.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y`, `(N, K, *spatial)`, in the type and layout of `x`.

        Raises:
            InvalidArgumentError: The shapes or types do not fit each other or `conv`.
            UnsupportedError: This backend cannot run the call.
        """
        scales, scaled = _UNSCALED, _NO_NAMES
        if conv_scale is not _ONE or side_scale is not _ONE:  # the defaults need no checks
            scales = {"conv_scale": conv_scale, "side_scale": side_scale}
            scales = {name: as_finite(name, value) for name, value in scales.items()}
            if side_input is None and not side_scale:  # StreamExecutor's "no side input"
                scales["side_scale"] = 1.0
            scaled = scaled_names(scales)
        if batch_norm is None:
            inputs, epsilon = (x, w, bias, None, None, None, None, side_input), None
        else:
            inputs = x, w, bias, *norm_operands("batch_norm", batch_norm), side_input
            epsilon = batch_norm.epsilon
        settings = conv, epsilon, activation, scaled
        return self.run_operation(FUSED_CONVOLVE, inputs, settings, scales, options)


FUSED_CONVOLVE = register_operation(
    Operation(
        "fused_convolve",
        FusedConvolutionProblem,
        fused_convolve,
        FusedConvolutionMethods.fused_convolve,
        inputs="x w bias scale offset mean variance side_input",
        outputs="y",
        dtypes=(*FLOATS, int8),
        reusable="side_input",
    )
)
