"""Convolution together with the steps that usually follow it."""

from collections.abc import Mapping
from typing import ClassVar

import attrs

from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.activation import IDENTITY, Activation, ActivationLike, as_activation
from dnnbackend.ops.batch_norm import NORM_OPERANDS, check_parameters
from dnnbackend.ops.convolution import ConvolutionBase, ConvolutionDescriptor, convolve
from dnnbackend.ops.problem import Feature, Signature, check_operand, signature
from dnnbackend.runtime.dtypes import float32, int8
from dnnbackend.runtime.spec import TensorSpec


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class FusedConvolutionProblem(ConvolutionBase):
    """`y = activation(batch_norm(conv_scale * conv + bias) + side_scale * side_input)`."""

    FAMILY = "fused_convolution"
    SIGNATURES: ClassVar[dict[str, Signature]] = {
        "forward": signature(
            "fused_convolve",
            "x w bias scale offset mean variance side_input",
            "y",
            reusable="side_input",
        )
    }
    PARAMETERS = ("bias", *NORM_OPERANDS)
    SCALES = ("conv_scale", "side_scale")

    bias: TensorSpec | None = None
    scale: TensorSpec | None = None
    offset: TensorSpec | None = None
    mean: TensorSpec | None = None
    variance: TensorSpec | None = None
    side_input: TensorSpec | None = None
    epsilon: float | None = None  # None without a batch norm
    activation: Activation = IDENTITY

    def _options(self) -> Mapping[Feature, bool]:
        return {
            **super()._options(),
            Feature.BIAS: self.bias is not None,
            Feature.BATCH_NORM: self.scale is not None,
            Feature.PER_ACTIVATION: self.scale is not None and self.scale.size != self.y.shape[1],
            Feature.SIDE_INPUT: self.side_input is not None,
            Feature.ACTIVATION: bool(self.activation),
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
