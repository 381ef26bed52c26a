"""The operations of `DnnSupport`. docs/operations.md gives their exact meaning."""

import contextlib
from collections.abc import Sequence
from typing import Any, TypedDict, Unpack, cast

import numpy

from dnnbackend.arguments import as_finite, as_flag, as_instance, entries, is_sequence
from dnnbackend.errors import InvalidArgumentError, OutOfMemoryError, UnsupportedError
from dnnbackend.ops import activation as activation_ops
from dnnbackend.ops import batch_norm as batch_norm_ops
from dnnbackend.ops import bias as bias_ops
from dnnbackend.ops import composite, convolution, ctc, fused_convolution, matmul, tensor
from dnnbackend.ops import lrn as lrn_ops
from dnnbackend.ops import pooling as pooling_ops
from dnnbackend.ops import rnn as rnn_ops
from dnnbackend.ops.activation import ActivationLike
from dnnbackend.ops.batch_norm import (
    DEFAULT_FACTOR,
    NORM_OPERANDS,
    BatchNorm,
    BatchNormGradients,
    BatchNormResult,
)
from dnnbackend.ops.convolution import ConvolutionDescriptor
from dnnbackend.ops.ctc import CtcResult
from dnnbackend.ops.dropout import DropoutState
from dnnbackend.ops.lrn import LrnDescriptor
from dnnbackend.ops.pooling import PoolingDescriptor, PoolingResult
from dnnbackend.ops.problem import scaled_names
from dnnbackend.ops.rnn import RnnGradients, RnnResult
from dnnbackend.ops.rnn_descriptor import RnnDescriptor
from dnnbackend.ops.tensor import ElementwiseOperation
from dnnbackend.ops.window import Padding, as_amounts
from dnnbackend.planning.dispatch import parse_options
from dnnbackend.planning.plan import Plan, Scratch
from dnnbackend.runtime import captures
from dnnbackend.runtime.dtypes import FLOATS, INTEGERS, Array, DType, as_dtype
from dnnbackend.runtime.spec import Layout
from dnnbackend.runtime.stream import Stream
from dnnbackend.runtime.tensor import Tensor
from dnnbackend.support.backend import Backend

Operand = Any  # a Tensor, or whatever the device's `as_tensor` takes

_FUSED_INPUTS: dict[str, Operand] = dict.fromkeys(["x", "w", "bias", *NORM_OPERANDS, "side_input"])
_ONE = 1.0
_UNSCALED = {"conv_scale": _ONE, "side_scale": _ONE}
_NO_NAMES: frozenset[str] = frozenset()


class Options(TypedDict, total=False):
    """The keywords of every operation."""

    out: Any  # where the result goes (a tuple for several); None allocates
    stream: Stream | None  # None is the device's default stream
    scratch: Scratch  # an allocator, or a buffer, for the call's scratch
    algorithm: str | None  # the name of a runner, to pin it


def _hashable(name: str, values: Any) -> Any:
    return entries(name, values) if is_sequence(values) else values


def _norm_operands(name: str, norm: BatchNorm) -> dict[str, Operand]:
    as_instance(name, norm, BatchNorm)
    return {
        "scale": norm.scale,
        "offset": norm.offset,
        "mean": norm.mean,
        "variance": norm.variance,
    }


def _of_kind(name: str, dtype: Any, kinds: Sequence[DType]) -> DType:
    if (checked := as_dtype(name, dtype)) not in kinds:
        raise InvalidArgumentError(f"{name} must be {' or '.join(map(str, kinds))}, not {checked}")
    return checked


def _as_step(scale: float) -> float:
    if as_finite("scale", scale) <= 0:
        raise InvalidArgumentError(f"scale must be positive, not {scale}")
    return float(scale)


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
        return self._run(convolution.convolve, {"x": x, "w": w}, (conv,), None, options)

    def convolve_backward_data(
        self,
        dy: Operand,
        w: Operand,
        conv: ConvolutionDescriptor,
        x_shape: Sequence[int],
        **options: Unpack[Options],
    ) -> Tensor:
        """`dx`. This is also transposed convolution."""
        describe, settings = (
            convolution.convolve_backward_data,
            (conv, _hashable("x_shape", x_shape)),
        )
        return self._run(describe, {"dy": dy, "w": w}, settings, None, options)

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
        settings = conv, _hashable("w_shape", w_shape), accumulate
        return self._run(describe, {"x": x, "dy": dy}, settings, None, options)

    def convolve_backward_bias(
        self, dy: Operand, *, accumulate: bool = False, **options: Unpack[Options]
    ) -> Tensor:
        """`db`, the sum of `dy` over each channel, added to `out` with `accumulate`."""
        return self._run(bias_ops.convolve_backward_bias, {"dy": dy}, (accumulate,), None, options)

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
        """`activation(batch_norm(conv_scale * conv + bias) + side_scale * side_input)`."""
        scales, scaled = _UNSCALED, _NO_NAMES
        if conv_scale is not _ONE or side_scale is not _ONE:  # the usual call checks nothing
            scales = {"conv_scale": conv_scale, "side_scale": side_scale}
            scales = {name: as_finite(name, value) for name, value in scales.items()}
            if side_input is None and not side_scale:  # StreamExecutor's "no side input"
                scales["side_scale"] = 1.0
            scaled = scaled_names(scales)
        inputs = _FUSED_INPUTS.copy()  # quicker than building it
        inputs["x"], inputs["w"], inputs["bias"], inputs["side_input"] = x, w, bias, side_input
        if batch_norm is not None:
            inputs |= _norm_operands("batch_norm", batch_norm)
        settings = conv, batch_norm and batch_norm.epsilon, activation, scaled
        return self._run(fused_convolution.fused_convolve, inputs, settings, scales, options)

    def separable_convolve(
        self,
        x: Operand,
        depthwise: Operand,
        pointwise: Operand,
        conv: ConvolutionDescriptor,
        **options: Unpack[Options],
    ) -> Tensor:
        """`conv` with `(C * multiplier, 1, *window)`, then `(K, C * multiplier, 1, ...)`."""
        inputs = {"x": x, "depthwise": depthwise, "pointwise": pointwise}
        return self._run(composite.separable_convolve, inputs, (conv,), None, options)

    def convolve_quantized(
        self,
        x: Operand,
        w: Operand,
        scales: Operand,
        conv: ConvolutionDescriptor,
        **options: Unpack[Options],
    ) -> Tensor:
        """Convolves float `x` with int8 or int16 filters, each times its entry in `scales`."""
        inputs = {"x": x, "w": w, "scales": scales}
        return self._run(composite.convolve_quantized, inputs, (conv,), None, options)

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
        return self._run(describe, inputs, (norm.epsilon, activation), None, options)

    def batch_norm_training(
        self,
        x: Operand,
        norm: BatchNorm,
        *,
        factor: float = DEFAULT_FACTOR,
        side_input: Operand = None,
        activation: ActivationLike = None,
        **options: Unpack[Options],
    ) -> BatchNormResult:
        """Normalises with the batch's statistics, and moves those of `norm` toward them."""
        inputs = {"x": x, **_norm_operands("norm", norm), "side_input": side_input}
        describe, settings = batch_norm_ops.batch_norm_training, (norm.epsilon, activation)
        values = {"factor": factor}
        return cast(BatchNormResult, self._run(describe, inputs, settings, values, options))

    def batch_norm_backward(
        self,
        x: Operand,
        dy: Operand,
        norm: BatchNorm,
        saved_mean: Operand = None,
        saved_inv_std: Operand = None,
        *,
        y: Operand = None,
        side_input: Operand = None,
        activation: ActivationLike = None,
        frozen: bool = False,
        **options: Unpack[Options],
    ) -> BatchNormGradients:
        """The gradients of `batch_norm_training`, or with `frozen` of `batch_norm_inference`.

        Give the forward's `side_input` and `activation` again. Its `y` and saved statistics are
        optional, and spare work.
        """
        inputs = {"x": x, "dy": dy, **_norm_operands("norm", norm)}
        if not as_flag("frozen", frozen):
            inputs |= {"mean": None, "variance": None}
        inputs |= {"saved_mean": saved_mean, "saved_inv_std": saved_inv_std}
        inputs |= {"y": y, "side_input": side_input}
        describe, settings = batch_norm_ops.batch_norm_backward, (norm.epsilon, activation, frozen)
        return cast(BatchNormGradients, self._run(describe, inputs, settings, None, options))

    def pool(self, x: Operand, pooling: PoolingDescriptor, **options: Unpack[Options]) -> Tensor:
        """The maximum or the average of each window."""
        cache = self.pooling_cache
        if (
            options.get("out") is None
            and self._caches(x, pooling, options)
            and cache.wants(x, pooling)
        ):
            parse_options("pool", options)  # so that an error names this method
            # The indices only save time later, so the call does not fail for their sake.
            with contextlib.suppress(OutOfMemoryError, UnsupportedError):
                y, indices = self.pool_training(x, pooling, **options)
                cache.store(x, y, pooling, cast(Tensor, indices))
                return y
        return self._run(pooling_ops.pool, {"x": x}, (pooling,), None, options)

    def pool_training(
        self, x: Operand, pooling: PoolingDescriptor, **options: Unpack[Options]
    ) -> PoolingResult:
        """`y`, and a reserve that spares `pool_backward` from finding the maxima again."""
        describe = pooling_ops.pool_training
        result = cast(PoolingResult, self._run(describe, {"x": x}, (pooling,), None, options))
        if result.reserve is not None and hasattr(x, "shape"):
            pooling_ops.remember_origin(result.reserve, x, pooling)
        return result

    def pool_backward(
        self,
        x: Operand,
        y: Operand,
        dy: Operand,
        pooling: PoolingDescriptor,
        *,
        reserve: Tensor | None = None,
        **options: Unpack[Options],
    ) -> Tensor:
        """`dx`. Without a `reserve`, the pooling cache may still have the forward's."""
        pooling_ops.check_origin(reserve, x, pooling)
        asks = reserve is None and isinstance(y, Tensor) and self._caches(x, pooling, options)
        if asks:
            reserve = self.pooling_cache.find(x, y, pooling)
        inputs = {"x": x, "y": y, "dy": dy, "indices": reserve}
        dx = self._run(pooling_ops.pool_backward, inputs, (pooling,), None, options)
        if asks and reserve is None:
            self.pooling_cache.note_miss(x, y, pooling)
        return dx

    def _caches(self, x: Operand, pooling: PoolingDescriptor, options: Options) -> bool:
        """A pinned algorithm is one for the problem as it was asked, without indices."""
        is_max = isinstance(pooling, PoolingDescriptor) and pooling.mode == "max"
        if not (is_max and options.get("algorithm") is None and self.pooling_cache.serves(x)):
            return False
        # A graph would go on using indices that the cache had found stale.
        return not captures.under_way(self.device.resolve_stream(options.get("stream")))

    def lrn(self, x: Operand, lrn: LrnDescriptor, **options: Unpack[Options]) -> Tensor:
        """Local response normalisation."""
        return self._run(lrn_ops.lrn, {"x": x}, (lrn,), None, options)

    def lrn_backward(
        self, x: Operand, y: Operand, dy: Operand, lrn: LrnDescriptor, **options: Unpack[Options]
    ) -> Tensor:
        """`dx`, where `y` is the forward's result."""
        return self._run(lrn_ops.lrn_backward, {"x": x, "y": y, "dy": dy}, (lrn,), None, options)

    def dropout_state(self, seed: int) -> DropoutState:
        """The source of an RNN's dropout masks. It advances at each training call."""
        return DropoutState(seed)

    def rnn_forward(
        self,
        x: Operand,
        params: Operand,
        rnn: RnnDescriptor,
        *,
        h0: Operand = None,
        c0: Operand = None,
        lengths: Any = None,
        training: bool = False,
        dropout_state: DropoutState | None = None,
        **options: Unpack[Options],
    ) -> RnnResult:
        """Runs `x`, which is `(T, N, features)`. `lengths` are host integers, in any order."""
        inputs = {"x": x, "params": params, "h0": h0, "c0": c0}
        describe, values = rnn_ops.rnn_forward, {"lengths": lengths, "dropout_state": dropout_state}
        return cast(RnnResult, self._run(describe, inputs, (rnn, training), values, options))

    def rnn_backward(
        self,
        x: Operand,
        params: Operand,
        rnn: RnnDescriptor,
        forward: RnnResult | Plan,
        dy: Operand,
        *,
        h0: Operand = None,
        c0: Operand = None,
        dh: Operand = None,
        dc: Operand = None,
        **options: Unpack[Options],
    ) -> RnnGradients:
        """`forward` is what `rnn_forward(training=True)` gave; for `problem`, its plan will do."""
        y: Operand
        if isinstance(forward, Plan) and isinstance(forward.problem, rnn_ops.RnnProblem):
            y, origin, reserve = forward.problem.y, forward.origin, None
        elif isinstance(forward, RnnResult) and forward.reserve is not None:
            y, origin, reserve = forward.y, forward.reserve.origin, forward.reserve
        else:
            raise InvalidArgumentError("forward must be a result of rnn_forward(training=True)")
        if origin.backend != self.name:
            raise InvalidArgumentError(f"forward ran on {origin.backend}, not on {self.name}")
        inputs = {
            "x": x,
            "params": params,
            "h0": h0,
            "c0": c0,
            "y": y,
            "dy": dy,
            "dh": dh,
            "dc": dc,
        }
        describe, values = rnn_ops.rnn_backward, {"reserve": reserve}
        return cast(RnnGradients, self._run(describe, inputs, (rnn, origin), values, options))

    def ctc_loss(
        self,
        logits: Operand,
        labels: Any = None,
        label_lengths: Any = None,
        input_lengths: Any = None,
        *,
        blank: int = 0,
        zero_infeasible: bool = False,
        **options: Unpack[Options],
    ) -> CtcResult:
        """Each sample's loss, and its gradient with respect to `logits`, `(T, N, classes)`.

        Labels (concatenated or padded) and lengths are host integers. Only `problem` may omit them.
        """
        values = {"labels": labels, "label_lengths": label_lengths, "input_lengths": input_lengths}
        inputs, settings = {"logits": logits}, (blank, zero_infeasible)
        return cast(CtcResult, self._run(ctc.ctc_loss, inputs, settings, values, options))

    def activate(
        self, x: Operand, activation: ActivationLike, **options: Unpack[Options]
    ) -> Tensor:
        """An activation function, given as an `Activation` or by name."""
        return self._run(activation_ops.activate, {"x": x}, (activation,), None, options)

    def activate_backward(
        self,
        x: Operand,
        y: Operand,
        dy: Operand,
        activation: ActivationLike,
        **options: Unpack[Options],
    ) -> Tensor:
        """`dx`: `dy` times the slope at `x`, where `y` is the forward's result."""
        inputs = {"x": x, "y": y, "dy": dy}
        return self._run(activation_ops.activate_backward, inputs, (activation,), None, options)

    def bias_add(self, x: Operand, bias: Operand, **options: Unpack[Options]) -> Tensor:
        """Adds `bias[c]` throughout each channel `c`."""
        return self._run(composite.bias_add, {"x": x, "bias": bias}, (), None, options)

    def matmul(self, a: Operand, b: Operand, **options: Unpack[Options]) -> Tensor:
        """`a @ b` in the last two axes. Any others broadcast."""
        return self._run(matmul.matmul, {"a": a, "b": b}, (), None, options)

    def matmul_quantized(
        self, x: Operand, w: Operand, scales: Operand, **options: Unpack[Options]
    ) -> Tensor:
        """`x @ w` for float `x` and int8 or int16 `w`, each column times its entry in `scales`."""
        inputs = {"x": x, "w": w, "scales": scales}
        return self._run(composite.matmul_quantized, inputs, (), None, options)

    def concatenate(
        self, tensors: Sequence[Operand], axis: int = 1, **options: Unpack[Options]
    ) -> Tensor:
        """Joins tensors that agree in every other axis."""
        if not isinstance(tensors, list | tuple):
            raise InvalidArgumentError(f"tensors must be a list, not {type(tensors).__name__}")
        inputs = {composite.part_name(index): part for index, part in enumerate(tensors)}
        return self._run(composite.concatenate, inputs, (axis,), None, options)

    def pad(
        self, x: Operand, padding: Padding, *, value: float = 0, **options: Unpack[Options]
    ) -> Tensor:
        """Adds a border: an int, or an int or `(before, after)` for each spatial axis."""
        settings = (as_amounts("padding", padding),)
        return self._run(composite.pad, {"x": x}, settings, {"value": value}, options)

    def slice(self, x: Operand, trim: Padding, **options: Unpack[Options]) -> Tensor:
        """A copy without a border, which is written as for `pad`."""
        return self._run(composite.slice_, {"x": x}, (as_amounts("trim", trim),), None, options)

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
        return self._run(tensor.elementwise, {"a": a, "b": b}, settings, scales, options)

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
        return self._run(tensor.transform, {"x": x}, settings, scales, options)

    def copy_to_host_quantized(
        self, x: Operand, dtype: Any, scale: float, **options: Unpack[Options]
    ) -> Array:
        """A host array of integers: `x * (1 / scale)`, rounded and saturated on the device."""
        parse_options("copy_to_host_quantized", options)
        dtype = _of_kind("dtype", dtype, INTEGERS)
        return self.transform(x, dtype=dtype, scale=1 / _as_step(scale), **options).numpy()

    def copy_to_device_quantized(
        self,
        array: Any,
        scale: float,
        *,
        dtype: Any = "float32",
        layout: Layout | str | None = None,
        **options: Unpack[Options],
    ) -> Tensor:
        """A float tensor `scale * array`, from host integers. Only the integers are copied."""
        parse_options("copy_to_device_quantized", options)
        array, scale = numpy.asarray(array), _as_step(scale)
        _of_kind("the array's dtype", array.dtype, INTEGERS)
        dtype = _of_kind("dtype", dtype, FLOATS)
        x = self.device.to_device(array, layout=layout, stream=options.get("stream"))
        return self.transform(x, dtype=dtype, scale=scale, **options)


_WITHOUT_PROBLEM = ("dropout_state", "copy_to_host_quantized", "copy_to_device_quantized")
DnnSupport.OPERATIONS = tuple(
    name
    for name, member in vars(DnnSupport).items()
    if callable(member) and not name.startswith("_") and name not in _WITHOUT_PROBLEM
)
