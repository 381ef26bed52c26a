"""The forward passes of converted modules. Each is mixed into the `torch.nn` class it serves."""

import sys
import warnings
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import profiler
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import dnnbackend as dnn
from dnnbackend.torch import replays
from dnnbackend.torch.bridge import DEVICE_TYPES, in_forward_mode
from dnnbackend.torch.compiler.backend import is_tracing_for_us
from dnnbackend.torch.convolution import convolve_transposed, fused_convolve
from dnnbackend.torch.ctc import ctc_loss
from dnnbackend.torch.normalisation import batch_norm, lrn
from dnnbackend.torch.pooling import pool
from dnnbackend.torch.recurrent import rnn
from dnnbackend.torch.tensors import is_eager, is_jit_tracing

_FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
_TENSOR_NAMES = "weight", "bias", "running_mean", "running_var"
_WINDOW = attrgetter("kernel_size", "stride", "padding", "ceil_mode")
_OTHER_POOLING_SETTINGS = "dilation", "return_indices", "count_include_pad", "divisor_override"


def can_run(layer: "Layer", x: Any, *ranks: int) -> bool:
    """Whether we handle this call. If not, PyTorch's own forward pass runs it or raises."""
    if not is_eager():
        if in_forward_mode() or torch._C._are_functorch_transforms_active():
            return False
        if _is_exported():  # the trace must run where dnnbackend is not installed
            return False
        if layer.HAS_TRANSLATION and _is_compiled_into_programs():
            return False
    if not layer.is_expressible():  # its attributes may have changed since `convert`
        return False
    if not isinstance(x, Tensor) or x.is_nested or x.layout != torch.strided:
        return False
    shape = x.shape
    if len(shape) not in ranks or (0 in tuple(shape)[1:] and not layer.TAKES_EMPTY_AXES):
        return False
    return x.dtype in _FLOATS and (x.is_cuda or x.is_cpu)


def _is_exported() -> bool:
    onnx = sys.modules.get("torch.onnx")  # PyTorch imports it on first use
    return is_jit_tracing() or (onnx is not None and onnx.is_in_onnx_export())


def _is_compiled_into_programs() -> bool:
    """Those are made of PyTorch's operators, and could not fuse the adapter's."""
    is_inference = torch.compiler.is_dynamo_compiling() and not torch.is_grad_enabled()
    return is_inference and is_tracing_for_us()


def _is_strictly_exported() -> bool:
    """`torch.export` with `strict=True`, which cannot trace a descriptor's constructor."""
    return torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting()


def _as_batch(function: Callable[..., Tensor], x: Tensor, rank: int, *arguments: Any) -> Tensor:
    """Calls `function`, adding a batch axis to an unbatched `x` and removing it afterwards."""
    return function(x, *arguments) if x.dim() == rank else function(x[None], *arguments)[0]


class Layer:
    """The base of the mixins. `self` is also the stock `torch.nn` module, with its attributes."""

    TAKES_EMPTY_AXES = False  # other than the first
    HAS_TRANSLATION = True  # whether a program can run the stock forward pass

    forward: Callable[..., Any]

    def is_expressible(self: Any) -> bool:
        """Whether dnnbackend supports this module's settings."""
        return True

    def _stock_forward(self: Any, *arguments: Any) -> Any:
        return super().forward(*arguments)  # type: ignore[misc]

    def _ours_or_stock(
        self: Any, ours: Callable[..., Any], *arguments: Any, then: Callable[..., Any] | None = None
    ) -> Any:
        """Runs `ours`, or falls back to PyTorch if we refuse the call, which has no side effect.

        `then` finishes our result, with what the stock forward pass does besides.
        """
        try:
            result = ours(*arguments)
        except (dnn.InvalidArgumentError, dnn.UnsupportedError) as refusal:
            try:
                self._check_for_stock(*arguments)
                result = self._stock_forward(*arguments)
            except Exception:  # both reject the call, and our error names the argument
                raise refusal  # noqa: B904, as PyTorch's error is its context
            if isinstance(refusal, dnn.UnsupportedError):
                warnings.warn(f"PyTorch runs {self}, since {refusal}", RuntimeWarning, stacklevel=2)
            return result
        return result if then is None else then(result)

    def _check_for_stock(self: Any, *arguments: Any) -> None:
        """Raises for bad arguments that PyTorch would not check."""


class ReplayedLayer(Layer):
    """In inference, a repeated call skips every check, since only its addresses are new.

    `_compute` must depend on nothing but the class, `_settings` and `_operands`.
    """

    _settings: Callable[[Any], Any]

    def _compute(self: Any, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _operands(self: Any, x: Tensor) -> tuple[Tensor | None, ...] | None:
        """None for a call that must not be replayed."""
        return (x,)

    def _as_replay(self: Any, x: Tensor) -> tuple[Any, Any] | None:
        if torch.is_grad_enabled() or not is_eager() or profiler._is_profiler_enabled:
            return None
        try:
            tensors = self._operands(x)
        except KeyError:  # a parameter is computed, as by weight norm
            return None
        if tensors is None or not vars(self).keys().isdisjoint(_TENSOR_NAMES):  # or is hidden
            return None
        settings: tuple[Any, ...] = type(self), self._settings(self)
        if torch._C._is_any_autocast_enabled():
            settings = *settings, *map(torch.get_autocast_dtype, DEVICE_TYPES)
        return settings, tensors

    def _replayed(self: Any, x: Tensor) -> Any:
        """The result, or None if this call is new."""
        call = self._as_replay(x)
        return call and replays.repeat(*call)

    def _learn(self: Any, x: Tensor) -> Any:
        if (call := self._as_replay(x)) is None or replays.is_unrepeatable(*call):
            return self._compute(x)
        settings, tensors = call
        return replays.learn(settings, tensors, lambda: self._compute(x))


class Convolution(ReplayedLayer):
    _settings = attrgetter("stride", "padding", "dilation", "groups", "padding_mode")

    def forward(self: Any, input: Tensor) -> Any:
        if (y := self._replayed(input)) is not None:
            return y
        rank = len(self.kernel_size) + 2
        if not can_run(self, input, rank - 1, rank):
            return self._stock_forward(input)
        return self._ours_or_stock(self._learn, input)

    def _operands(self: Any, x: Tensor) -> tuple[Tensor | None, ...]:
        parameters = self._parameters
        return x, parameters["weight"], parameters["bias"]

    def _compute(self: Any, x: Tensor) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":  # by PyTorch's pad, which keeps the second derivative
            x = nn.functional.pad(x, self._reversed_padding_repeated_twice, self.padding_mode)
            padding = 0
        settings = self.stride, padding, self.dilation, self.groups
        return _as_batch(
            fused_convolve, x, len(self.kernel_size) + 2, self.weight, self.bias, *settings
        )


class TransposedConvolution(Layer):
    def is_expressible(self: Any) -> bool:
        return len(self.output_padding) == len(self.stride) and self.padding_mode == "zeros"

    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Any:
        rank = len(self.kernel_size) + 2
        if output_size is not None or not can_run(self, input, rank - 1, rank):
            return self._stock_forward(input, output_size)
        return self._ours_or_stock(self._convolve, input)

    def _convolve(self: Any, x: Tensor) -> Tensor:
        rank = len(self.kernel_size) + 2
        settings = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return _as_batch(convolve_transposed, x, rank, self.weight, self.bias, *settings)


class BatchNorm(ReplayedLayer):
    _settings = attrgetter("eps")

    def forward(self: Any, input: Tensor) -> Any:
        if (y := self._replayed(input)) is not None:
            return y
        if not self._can_normalise(input, 2, 3, 4, 5):
            return self._stock_forward(input)
        self._check_input_dim(input)
        return self._ours_or_stock(self._learn, input)

    def _operands(self: Any, x: Tensor) -> tuple[Tensor | None, ...] | None:
        parameters, buffers = self._parameters, self._buffers
        running = buffers["running_mean"], buffers["running_var"]
        return None if self.training else (x, parameters["weight"], parameters["bias"], *running)

    def _can_normalise(self: Any, x: Tensor, *ranks: int) -> bool:
        if not (can_run(self, x, *ranks) and 0 <= (self.momentum or 0) <= 1):
            return False
        # PyTorch refuses to take statistics of one value.
        return not (x.numel() == x.shape[1] and (self.training or self.running_mean is None))

    def _compute(self: Any, x: Tensor) -> Tensor:
        running, momentum = (self.running_mean, self.running_var), self.momentum or 0.0
        counts_batches = (
            self.training and self.track_running_stats and self.num_batches_tracked is not None
        )
        if self.training and not self.track_running_stats:
            running = None, None
        elif counts_batches and self.momentum is None:
            momentum = 1 / (float(self.num_batches_tracked) + 1)
        settings = bool(self.training or running[0] is None), momentum, self.eps
        y = batch_norm(x, *running, self.weight, self.bias, *settings)
        # Only after the call: if we refuse it, PyTorch's fallback counts the batch itself.
        if counts_batches:
            self.num_batches_tracked.add_(1)
        return y


class Pooling(ReplayedLayer):
    SPATIAL_AXES: int

    @staticmethod
    def _settings(module: Any) -> tuple[Any, ...]:
        own = vars(module).get  # quicker than `getattr` for those that it lacks
        return *_WINDOW(module), *map(own, _OTHER_POOLING_SETTINGS)

    def is_expressible(self: Any) -> bool:
        return not (
            getattr(self, "return_indices", False) or getattr(self, "divisor_override", None)
        )

    def forward(self: Any, input: Tensor) -> Any:
        if (y := self._replayed(input)) is not None:
            return y
        rank = self.SPATIAL_AXES + 2
        if not can_run(self, input, rank - 1, rank):
            return self._stock_forward(input)
        return self._ours_or_stock(self._learn, input)

    def _compute(self: Any, x: Tensor) -> Tensor:
        mode = "max"
        if hasattr(self, "count_include_pad"):
            mode = "average_inclusive" if self.count_include_pad else "average"
        settings = self.kernel_size, self.stride or None, self.padding, self.ceil_mode
        dilation = getattr(self, "dilation", 1)
        return _as_batch(pool, x, self.SPATIAL_AXES + 2, mode, *settings, dilation)


class Lrn(Layer):
    def is_expressible(self: Any) -> bool:
        # An even window reaches one further backward in PyTorch, but forward in ours.
        return bool(self.size % 2 and self.alpha >= 0 and self.k >= 0)

    def forward(self: Any, input: Tensor) -> Any:
        if not can_run(self, input, 3, 4, 5):
            return self._stock_forward(input)
        return self._ours_or_stock(self._normalise, input)

    def _normalise(self: Any, x: Tensor) -> Tensor:
        return lrn(x, self.size, self.alpha, self.beta, self.k)


class Ctc(Layer):
    TAKES_EMPTY_AXES, HAS_TRANSLATION = True, False

    def forward(
        self: Any, log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any
    ) -> Any:
        arguments = log_probs, targets, input_lengths, target_lengths
        if not can_run(self, log_probs, 3) or targets.is_floating_point():
            return self._stock_forward(*arguments)
        return self._ours_or_stock(self._loss, *arguments)

    def _loss(self: Any, log_probs: Tensor, targets: Tensor, frames: Any, lengths: Any) -> Tensor:
        settings = self.blank, self.reduction, self.zero_infinity
        return ctc_loss(log_probs, targets, frames, lengths, *settings)

    def _check_for_stock(self: Any, *arguments: Any) -> None:
        """PyTorch indexes with the labels unchecked, which can crash the process."""
        log_probs, targets, _, lengths = arguments
        lengths = torch.as_tensor(lengths, device=targets.device)
        if targets.dim() == 2 and lengths.shape == targets.shape[:1]:  # ignore the padding
            steps = torch.arange(targets.shape[1], device=targets.device)
            targets = targets[steps < lengths[:, None]]
        if ((targets < 0) | (targets >= log_probs.shape[2])).any():
            raise IndexError("a label is out of range for log_probs")


class Recurrent(Layer):
    TAKES_EMPTY_AXES, HAS_TRANSLATION = True, False

    def forward(self: Any, input: Tensor | PackedSequence, hx: Any = None) -> Any:
        is_packed = isinstance(input, PackedSequence)
        is_ours = can_run(self, input.data, 2) if is_packed else can_run(self, input, 2, 3)
        if not is_ours or _is_strictly_exported():
            return self._stock_forward(input, hx)
        return self._ours_or_stock(self._run_any, input, hx)

    def _run_any(self: Any, input: Tensor | PackedSequence, hx: Any) -> Any:
        states: list[Tensor]
        if hx is None:
            states = []
        elif isinstance(self, nn.LSTM):
            states = list(hx)
            if len(states) != 2:
                raise dnn.InvalidArgumentError(f"hx must be (h0, c0), not {len(states)} tensors")
        else:
            states = [hx]
        if isinstance(input, PackedSequence):
            y, states = self._run_packed(input, states)
        elif input.dim() == 2:
            y, states = self._run(input[:, None], [state[:, None] for state in states])
            y, states = y[:, 0], [state[:, 0] for state in states]
        else:
            y, states = self._run(input.transpose(0, 1) if self.batch_first else input, states)
            y = y.transpose(0, 1) if self.batch_first else y
        return y, tuple(states) if isinstance(self, nn.LSTM) else states[0]

    def _run_packed(self: Any, packed: PackedSequence, states: list[Tensor]) -> Any:
        """The batch runs in the packed order, longest first."""
        x, lengths = pad_packed_sequence(PackedSequence(packed.data, packed.batch_sizes))
        if packed.sorted_indices is not None:
            states = [state[:, packed.sorted_indices] for state in states]
        y, states = self._run(x, states, lengths)
        if packed.unsorted_indices is not None:
            states = [state[:, packed.unsorted_indices] for state in states]
        return PackedSequence(pack_padded_sequence(y, lengths).data, *packed[1:]), states

    def _run(self: Any, x: Tensor, states: list[Tensor], lengths: Tensor | None = None) -> Any:
        descriptor = dnn.RnnDescriptor(
            self.mode.lower().removeprefix("rnn_"),
            self.input_size,
            self.hidden_size,
            self.num_layers,
            self.bidirectional,
            self.bias,
            projection_size=self.proj_size,
            dropout=self.dropout,
        )
        params = [weight for layer in self.all_weights for weight in layer]
        y, h, c = rnn(x, params, descriptor, *states, lengths=lengths, training=self.training)
        if y.is_cpu and y.requires_grad:
            # Our backward pass reads y, but on the CPU PyTorch lets the caller modify it in place.
            y = y.clone()
        return y, [h] if c is None else [h, c]
