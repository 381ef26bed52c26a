"""Transposed convolution as a layer, with its bias and activation."""

import math
from collections.abc import Iterable, Mapping
from typing import ClassVar, NamedTuple, Unpack

import attrs

from dnnbackend.arguments import as_instance, hashable
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.locks import cached_property
from dnnbackend.ops.activation import IDENTITY, Activation, ActivationLike, as_activation
from dnnbackend.ops.convolution import (
    ConvolutionDescriptor,
    ConvolutionProblem,
    ResolvedConvolution,
    convolve,
    filter_reach,
)
from dnnbackend.ops.features import Feature
from dnnbackend.ops.linear import WEIGHT_OPERANDS, LayerResult, check_total
from dnnbackend.ops.methods import Methods, Operand, Options
from dnnbackend.ops.operation import Operation, register_operation
from dnnbackend.ops.problem import (
    Axis,
    ImageProblem,
    check_image,
    check_operand,
    required,
    sample_axis,
)
from dnnbackend.ops.window import PerAxis, as_distance, per_axis, resolve_padding
from dnnbackend.runtime.spec import Shape, TensorSpec
from dnnbackend.runtime.tensor import Tensor


class TransposedGradients(NamedTuple):
    dx: Tensor
    dw: Tensor
    dbias: Tensor | None


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class TransposedConvolutionProblem(ImageProblem):
    """`y = activation(total)`, where `total` is the transposed convolution plus the bias.

    `total` is the reserve, as in `LinearProblem`. The output padding shows in the shape of `y`,
    which in the backward pass describes `dy`.
    """

    FAMILY = "transposed_convolution"
    FIELDS: ClassVar[dict[str, str]] = {"dy": "y"}
    PARAMETERS = ("bias", "dbias")

    x: TensorSpec
    w: TensorSpec
    y: TensorSpec
    bias: TensorSpec | None = None
    total: TensorSpec | None = None
    dx: TensorSpec | None = None
    dw: TensorSpec | None = None
    dbias: TensorSpec | None = None
    conv: ResolvedConvolution
    activation: Activation = IDENTITY

    empty_result = 0.0

    @cached_property
    def plain(self) -> ConvolutionProblem:
        """The convolution that this is the transpose of. It takes `y`.

        It gives `x`, with more positions at the end where the output padding reaches the stride.
        """
        return convolve(self.y, self.w, self.conv)

    def independent_axes(self) -> Iterable[Axis]:
        return (sample_axis(self, 0, WEIGHT_OPERANDS),)

    def own_features(self) -> Mapping[str, bool]:
        return {
            **self.plain.own_features(),
            Feature.BIAS: self.bias is not None,
            Feature.ACTIVATION: bool(self.activation),
            **self.activation.mode_feature(),
        }

    @property
    def flops(self) -> int:
        return (4 if self.kind == "backward" else 2) * self.x.size * math.prod(self.w.shape[1:])


def _output_padding(given: PerAxis, stride: Shape, dilation: Shape) -> Shape:
    name = "output_padding"
    listed = per_axis(name, given, len(stride)) if type(given) is tuple else [given] * len(stride)
    amounts = tuple(as_distance(name, each, 0) for each in listed)
    if any(amount >= max(steps) for amount, *steps in zip(amounts, stride, dilation, strict=True)):
        raise InvalidArgumentError(
            f"{name} {amounts} must be smaller than the stride {stride} or the dilation {dilation}"
        )
    return amounts


def _output_shape(
    x: Shape, w: Shape, conv: ConvolutionDescriptor, output_padding: PerAxis
) -> Shape:
    as_instance("conv", conv, ConvolutionDescriptor)
    check_image("x", x)
    if len(w) != len(x) or w[0] != x[1] or 0 in w:
        raise InvalidArgumentError(
            f"w must be (C, K/groups, *window), not empty and with the channels and as many axes "
            f"as x {x}, not {w}"
        )
    if x[1] % conv.groups:
        raise InvalidArgumentError(
            f"x {x} has {x[1]} channels, which is no multiple of groups={conv.groups}"
        )
    stride = per_axis("stride", conv.stride, len(x) - 2)
    dilation = per_axis("dilation", conv.dilation, len(x) - 2)
    extra = _output_padding(output_padding, stride, dilation)
    if conv.padding == "same":
        if any(extra):
            raise InvalidArgumentError(
                f"output_padding must be 0 with padding 'same', which sets the size, not {extra}"
            )
        sizes = [size * step for size, step in zip(x[2:], stride, strict=True)]
    else:
        reach = filter_reach(w[2:], dilation)
        pads = resolve_padding(conv.padding, x[2:], reach, stride)
        axes = zip(x[2:], stride, reach, extra, pads, strict=True)
        sizes = [(n - 1) * step + far + more - sum(pad) for n, step, far, more, pad in axes]
        if min(sizes) < 1:
            raise InvalidArgumentError(f"padding {pads} leaves no output for x {x} and w {w}")
    return (x[0], w[1] * conv.groups, *sizes)


def convolve_transposed(
    x: TensorSpec | None,
    w: TensorSpec | None,
    bias: TensorSpec | None,
    conv: ConvolutionDescriptor,
    output_padding: PerAxis,
    activation: ActivationLike,
) -> TransposedConvolutionProblem:
    x = required("x", x)
    w = required("w", w, [x.dtype])
    y = x.like(_output_shape(x.shape, w.shape, conv, output_padding))
    if bias is not None:
        check_operand("bias", bias, y.shape[1:2], x.dtype)
    return TransposedConvolutionProblem(
        x=x,
        w=w,
        y=y,
        bias=bias,
        conv=convolve(y, w, conv).conv,
        activation=as_activation(activation),
    )


def convolve_transposed_training(
    x: TensorSpec | None,
    w: TensorSpec | None,
    bias: TensorSpec | None,
    conv: ConvolutionDescriptor,
    output_padding: PerAxis,
    activation: ActivationLike,
) -> TransposedConvolutionProblem:
    forward = convolve_transposed(x, w, bias, conv, output_padding, activation)
    return attrs.evolve(forward, kind="training", total=forward.y if forward.activation else None)


def convolve_transposed_backward(
    x: TensorSpec | None,
    w: TensorSpec | None,
    dy: TensorSpec | None,
    bias: TensorSpec | None,
    reserve: TensorSpec | None,
    conv: ConvolutionDescriptor,
    output_padding: PerAxis,
    activation: ActivationLike,
) -> TransposedConvolutionProblem:
    forward = convolve_transposed(x, w, bias, conv, output_padding, activation)
    dy = check_operand("dy", dy, forward.y.shape, forward.dtype)
    check_total(reserve, forward.y, forward.activation)
    return attrs.evolve(
        forward,
        kind="backward",
        total=reserve,
        y=dy,
        dx=dy.like(forward.x.shape),
        dw=dy.like(forward.w.shape),
        dbias=bias and bias.like(),
    )


class TransposedConvolutionMethods(Methods):
    def convolve_transposed(
        self,
        x: Operand,
        w: Operand,
        conv: ConvolutionDescriptor,
        *,
        output_padding: PerAxis = 0,
        bias: Operand = None,
        activation: ActivationLike = None,
        **options: Unpack[Options],
    ) -> Tensor:
        """Spreads each element of `x` over a window, then adds a bias and applies an activation.

        Args:
            x: The input, `(N, C, *spatial)`, with 1 to 3 spatial axes.
            w: The filters, `(C, K/groups, *window)`, in the same float type.
            conv: The geometry. Its padding is cut from the result; "same" leaves `size * stride`.
            output_padding: What to add to the result's end: an int, or one for each spatial axis.
                It must be smaller than the stride or the dilation.
            bias: `(K,)`.
            activation: An `Activation`, the name of its mode, or None.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y`, `(N, K, *spatial)`, in the type and layout of `x`.

        Raises:
            InvalidArgumentError: The shapes or types do not fit each other or the geometry.
            UnsupportedError: This backend cannot run the call.
        """
        settings = conv, hashable("output_padding", output_padding, 0), activation
        return self.run_operation(CONVOLVE_TRANSPOSED, (x, w, bias), settings, None, options)

    def convolve_transposed_training(
        self,
        x: Operand,
        w: Operand,
        conv: ConvolutionDescriptor,
        *,
        output_padding: PerAxis = 0,
        bias: Operand = None,
        activation: ActivationLike = None,
        **options: Unpack[Options],
    ) -> LayerResult:
        """`convolve_transposed`, which also keeps the activation's input for the backward pass.

        Args:
            x: The input, `(N, C, *spatial)`, with 1 to 3 spatial axes.
            w: The filters, `(C, K/groups, *window)`, in the same float type.
            conv: As for `convolve_transposed`.
            output_padding: Likewise.
            bias: `(K,)`.
            activation: An `Activation`, the name of its mode, or None.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y` and `reserve`, which is None without an activation.

        Raises:
            InvalidArgumentError: The shapes or types do not fit each other or the geometry.
            UnsupportedError: This backend cannot run the call.
        """
        inputs = x, w, bias
        settings = conv, hashable("output_padding", output_padding, 0), activation
        return self.run_operation(CONVOLVE_TRANSPOSED_TRAINING, inputs, settings, None, options)

    def convolve_transposed_backward(
        self,
        x: Operand,
        w: Operand,
        dy: Operand,
        conv: ConvolutionDescriptor,
        *,
        output_padding: PerAxis = 0,
        bias: Operand = None,
        activation: ActivationLike = None,
        reserve: Operand = None,
        **options: Unpack[Options],
    ) -> TransposedGradients:
        """The gradients of `convolve_transposed`.

        Args:
            x: The forward pass's input.
            w: Its filters.
            dy: The gradient of its result.
            conv: The forward pass's.
            output_padding: Likewise.
            bias: Likewise.
            activation: Likewise.
            reserve: From `convolve_transposed_training`. Without it, an activation costs one more
                convolution.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `dx` and `dw`, in the layout of `dy`, and `dbias`, which is None without a bias.

        Raises:
            InvalidArgumentError: The shapes or types do not fit each other or the geometry.
            UnsupportedError: This backend cannot run the call.
        """
        inputs = x, w, dy, bias, reserve
        settings = conv, hashable("output_padding", output_padding, 0), activation
        return self.run_operation(CONVOLVE_TRANSPOSED_BACKWARD, inputs, settings, None, options)


CONVOLVE_TRANSPOSED = register_operation(
    Operation(
        "convolve_transposed",
        TransposedConvolutionProblem,
        convolve_transposed,
        TransposedConvolutionMethods.convolve_transposed,
        inputs="x w bias",
        outputs="y",
    )
)
CONVOLVE_TRANSPOSED_TRAINING = register_operation(
    Operation(
        "convolve_transposed_training",
        TransposedConvolutionProblem,
        convolve_transposed_training,
        TransposedConvolutionMethods.convolve_transposed_training,
        inputs="x w bias",
        outputs="y total",
        result=LayerResult,
        kinds="training",
    )
)
CONVOLVE_TRANSPOSED_BACKWARD = register_operation(
    Operation(
        "convolve_transposed_backward",
        TransposedConvolutionProblem,
        convolve_transposed_backward,
        TransposedConvolutionMethods.convolve_transposed_backward,
        inputs="x w dy bias total",
        outputs="dx dw dbias",
        result=TransposedGradients,
        kinds="backward",
    )
)
