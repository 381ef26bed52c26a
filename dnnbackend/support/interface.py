"""The operations of `DnnSupport`. docs/operations.md gives their exact meaning."""

from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

from dnnbackend.arguments import as_finite, as_instance, is_sequence
from dnnbackend.ops import activation as activation_ops
from dnnbackend.ops import batch_norm as batch_norm_ops
from dnnbackend.ops import convolution, fused_convolution, tensor
from dnnbackend.ops import pooling as pooling_ops
from dnnbackend.ops.activation import ActivationLike
from dnnbackend.ops.batch_norm import NORM_OPERANDS, BatchNorm
from dnnbackend.ops.convolution import ConvolutionDescriptor
from dnnbackend.ops.pooling import PoolingDescriptor
from dnnbackend.ops.problem import scaled_names
from dnnbackend.ops.tensor import ElementwiseOperation
from dnnbackend.planning.plan import Scratch
from dnnbackend.runtime.spec import Layout
from dnnbackend.runtime.stream import Stream
from dnnbackend.runtime.tensor import Tensor
from dnnbackend.support.backend import Backend

Operand = Any  # a Tensor, or whatever the device's `as_tensor` takes

_NO_NORM = dict.fromkeys(NORM_OPERANDS)


class Options(TypedDict, total=False):
    """The keywords of every operation."""

    out: Any  # where the result goes (a tuple for several); None allocates
    stream: Stream | None  # None is the device's default stream
    scratch: Scratch  # an allocator, or a buffer, for the call's scratch
    algorithm: str | None  # the name of a runner, to pin it


def _hashable(values: Any) -> Any:
    return tuple(values) if is_sequence(values) else values


def _norm_operands(name: str, norm: BatchNorm) -> dict[str, Operand]:
    as_instance(name, norm, BatchNorm)
    return {
        "scale": norm.scale,
        "offset": norm.offset,
        "mean": norm.mean,
        "variance": norm.variance,
    }


class DnnSupport(Backend):
    """DNN primitives that give the same answer on every device.

    Shapes are `(N, C, *spatial)` and filters `(K, C/groups, *window)`; layout is in the strides.
    Every operation takes `out=`, `stream=`, `scratch=` and `algorithm=`, and only enqueues work.
    A backend subclasses this and overrides the `_runners` hooks of the families it supports.
    """

    def convolve(
        self, x: Operand, w: Operand, conv: ConvolutionDescriptor, **options: Unpack[Options]
    ) -> Tensor:
        """`y`, in the type of `x`; int8 gives int32."""
        return self._run(convolution.convolve, {"x": x, "w": w}, (conv,), None, **options)

    def convolve_backward_data(
        self,
        dy: Operand,
        w: Operand,
        conv: ConvolutionDescriptor,
        x_shape: Sequence[int],
        **options: Unpack[Options],
    ) -> Tensor:
        """`dx`. This is also transposed convolution."""
        describe, settings = convolution.convolve_backward_data, (conv, _hashable(x_shape))
        return self._run(describe, {"dy": dy, "w": w}, settings, None, **options)

    def convolve_backward_filter(
        self,
        x: Operand,
        dy: Operand,
        conv: ConvolutionDescriptor,
        w_shape: Sequence[int],
        *,
        accumulate: bool = False,
        **options: Unpack[Options],
    ) -> Tensor:
        """`dw`, added to `out` with `accumulate`."""
        describe = convolution.convolve_backward_filter
        settings = conv, _hashable(w_shape), accumulate
        return self._run(describe, {"x": x, "dy": dy}, settings, None, **options)

    def fused_convolve(
        self,
        x: Operand,
        w: Operand,
        conv: ConvolutionDescriptor,
        *,
        bias: Operand = None,
        batch_norm: BatchNorm | None = None,
        side_input: Operand = None,
        conv_scale: float = 1.0,
        side_scale: float = 1.0,
        activation: ActivationLike = None,
        **options: Unpack[Options],
    ) -> Tensor:
        """`activation(batch_norm(conv_scale * conv + bias) + side_scale * side_input)`."""
        if side_input is None and side_scale == 0:  # StreamExecutor's way to say "no side input"
            side_scale = 1.0
        scales = {
            "conv_scale": as_finite("conv_scale", conv_scale),
            "side_scale": as_finite("side_scale", side_scale),
        }
        norm = _NO_NORM if batch_norm is None else _norm_operands("batch_norm", batch_norm)
        inputs = {"x": x, "w": w, "bias": bias, **norm, "side_input": side_input}
        settings = conv, batch_norm and batch_norm.epsilon, activation, scaled_names(scales)
        return self._run(fused_convolution.fused_convolve, inputs, settings, scales, **options)

    def batch_norm_inference(
        self,
        x: Operand,
        norm: BatchNorm,
        *,
        side_input: Operand = None,
        activation: ActivationLike = None,
        **options: Unpack[Options],
    ) -> Tensor:
        """`activation(x normalised with norm.mean and norm.variance + side_input)`."""
        inputs = {"x": x, **_norm_operands("norm", norm), "side_input": side_input}
        describe = batch_norm_ops.batch_norm_inference
        return self._run(describe, inputs, (norm.epsilon, activation), None, **options)

    def pool(self, x: Operand, pooling: PoolingDescriptor, **options: Unpack[Options]) -> Tensor:
        """The maximum or the average of each window."""
        return self._run(pooling_ops.pool, {"x": x}, (pooling,), None, **options)

    def activate(
        self, x: Operand, activation: ActivationLike, **options: Unpack[Options]
    ) -> Tensor:
        """An activation function, given as an `Activation` or by name."""
        return self._run(activation_ops.activate, {"x": x}, (activation,), None, **options)

    def elementwise(
        self,
        operation: ElementwiseOperation | str,
        a: Operand,
        b: Operand,
        *,
        a_scale: float = 1.0,
        b_scale: float = 1.0,
        **options: Unpack[Options],
    ) -> Tensor:
        """Add, multiply, min or max of `a_scale * a` and `b_scale * b`, which broadcast."""
        scales = {
            "a_scale": as_finite("a_scale", a_scale),
            "b_scale": as_finite("b_scale", b_scale),
        }
        settings = operation, scaled_names(scales)
        return self._run(tensor.elementwise, {"a": a, "b": b}, settings, scales, **options)

    def transform(
        self,
        x: Operand,
        *,
        layout: Layout | str | None = None,
        dtype: Any = None,
        scale: float = 1.0,
        **options: Unpack[Options],
    ) -> Tensor:
        """A copy of `scale * x` in another layout or type. Integers round and saturate."""
        scales = {"scale": as_finite("scale", scale)}
        settings = layout, dtype, scaled_names(scales)
        return self._run(tensor.transform, {"x": x}, settings, scales, **options)


DnnSupport.OPERATIONS = tuple(
    name for name, member in vars(DnnSupport).items() if callable(member) and name[0] != "_"
)
