"""Softmax, losses, reductions, resampling, linear layers, the norms and attention.

A backward pass gets what its own library's forward pass saved. A shape leaves out the batch.
"""

from collections.abc import Callable, Sequence
from functools import partial

import attrs
import torch
from torch.nn import functional

from benchmarks.side_by_side.arena import Contest, Layer, Pair, backward_through, by, leaf, square
from benchmarks.side_by_side.layers import ACTIVATIONS_IN_PLACE, ImageLayer
from benchmarks.sweep.arena import SharedArena

_GROUPS = 32
_EPSILON = 1e-5


def _ours(operands: Sequence[Pair]) -> list:
    return [each.ours for each in operands]


class _Modern(Layer):
    dtypes = "float16", "float32"
    layouts = ("row_major",)

    def forward(self, ours: partial, peer: Callable, *operands: Pair) -> Contest:
        return Contest(str(self), ours, (partial(peer, *(each.peer for each in operands)),))

    def backward(self, ours: partial, peer: Callable, *operands: Pair, dy: Pair) -> Contest:
        inputs = tuple(each.peer for each in operands)
        return Contest(str(self), ours, (backward_through(peer, inputs, dy.peer),))


class _OnImages(ImageLayer, _Modern):
    layouts = "channels_first", "channels_last"


@attrs.frozen
class _OnTensors(_Modern):
    shape: tuple[int, ...]

    def x(self, arena: SharedArena, batch: int, scale: float = 1.0) -> Pair:
        sizes = (arena.size(size, 6) for size in self.shape)
        return arena.random(arena.size(batch, 2), *sizes, scale=scale)


@attrs.frozen
class Softmax(_OnTensors):
    axis: int = -1
    log: bool = False

    family = "softmax"

    def __str__(self) -> str:
        return f"{'log, ' * self.log}{by(self.shape)} over axis {self.axis}"

    def contest(self, arena: SharedArena, direction: str, batch: int) -> Contest:
        support, x = arena.support, self.x(arena, batch, scale=8)
        ours = partial(support.softmax, x.ours, self.axis, log=self.log)
        peer = partial(torch.log_softmax if self.log else torch.softmax, dim=self.axis)
        if direction == "forward":
            return self.forward(ours, peer, x)
        dy = self.x(arena, batch)
        ours = partial(support.softmax_backward, ours(), dy.ours, self.axis, log=self.log)
        return self.backward(ours, peer, x, dy=dy)


@attrs.frozen
class CrossEntropy(_OnTensors):
    """`shape` is `(classes, *spatial)`, and each sample has `rows` of them."""

    rows: int = 1
    smoothing: float = 0.0

    family = "cross-entropy"
    directions = "loss and gradient", "backward"

    def __str__(self) -> str:
        return f"{self.rows} rows of {by(self.shape)}{', smoothed' * bool(self.smoothing)}"

    def contest(self, arena: SharedArena, direction: str, batch: int) -> Contest:
        support, logits = arena.support, self.x(arena, batch * self.rows, scale=8)
        rows, classes, *spatial = logits.ours.shape
        labels, options = arena.integers(classes, rows, *spatial), {"smoothing": self.smoothing}

        def peer(logits: torch.Tensor) -> torch.Tensor:
            settings = {"reduction": "none", "label_smoothing": self.smoothing}
            return functional.cross_entropy(logits, labels.peer, **settings)

        operands, dloss = (logits.ours, labels.ours), arena.random(rows, *spatial)
        if direction == "backward":
            in_float32 = arena.share(dloss.peer.float()).ours
            ours = partial(support.cross_entropy_backward, *operands, in_float32, **options)
            return self.backward(ours, peer, logits, dy=dloss)
        ones = torch.ones_like(dloss.peer)

        @torch.enable_grad()
        def both() -> tuple[torch.Tensor, ...]:
            loss = peer(x := leaf(logits.peer))
            return loss.detach(), *torch.autograd.grad(loss, x, ones)

        return self.forward(partial(support.cross_entropy, *operands, **options), both)


@attrs.frozen
class Reduction(_OnTensors):
    """Axis 0 is the batch."""

    operation: str
    axes: tuple[int, ...]

    family = "reduction"

    def __str__(self) -> str:
        return f"{self.operation} of {by(self.shape)} over axes {self.axes}"

    def contest(self, arena: SharedArena, direction: str, batch: int) -> Contest:
        support, x = arena.support, self.x(arena, batch)
        functions = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}
        peer = partial(functions[self.operation], dim=self.axes)
        ours = partial(support.reduce, self.operation, x.ours, self.axes)
        if direction == "forward":
            return self.forward(ours, peer, x)
        dy = arena.random(*(y := ours()).shape)
        ours = partial(support.reduce_backward, self.operation, x.ours, y, dy.ours, self.axes)
        backward = backward_through(peer, (x.peer,), dy.peer)
        # PyTorch's gradient of a sum is only a view of dy.
        return Contest(str(self), ours, (lambda: backward()[0].contiguous(),))


@attrs.frozen
class Resize(_OnImages):
    to: tuple[int, ...] = attrs.field(converter=square)
    mode: str = "linear"
    align_corners: bool = False

    family = "resize"

    def __str__(self) -> str:
        return (
            f"{self.mode}{', aligned' * self.align_corners}, {super().__str__()} to {by(self.to)}"
        )

    def contest(self, arena: SharedArena, direction: str, batch: int) -> Contest:
        support, x = arena.support, arena.image(*self.shape(arena, batch))
        size, corners = [arena.size(each, 9) for each in self.to], self.align_corners
        bilinear = {"mode": "bilinear", "align_corners": corners} if self.mode == "linear" else {}
        peer = partial(functional.interpolate, size=size, **bilinear)
        if direction == "forward":
            ours = partial(support.resize, x.ours, tuple(size), self.mode, align_corners=corners)
            return self.forward(ours, peer, x)
        dy = arena.image(*x.ours.shape[:2], *size)
        operands = dy.ours, x.ours.shape, self.mode
        ours = partial(support.resize_backward, *operands, align_corners=corners)
        return self.backward(ours, peer, x, dy=dy)


@attrs.frozen
class AdaptivePooling(_OnImages):
    to: int
    mode: str = "average"

    family = "adaptive pooling"

    def __str__(self) -> str:
        return f"{self.mode}, {super().__str__()} to {self.to}"

    def contest(self, arena: SharedArena, direction: str, batch: int) -> Contest:
        support, x = arena.support, arena.image(*self.shape(arena, batch))
        function = getattr(functional, f"adaptive_{'max' if self.mode == 'max' else 'avg'}_pool2d")
        peer, settings = partial(function, output_size=self.to), (self.mode, self.to)
        if direction == "forward":
            return self.forward(partial(support.adaptive_pool, x.ours, *settings), peer, x)
        y, reserve = support.adaptive_pool_training(x.ours, *settings)
        dy, backward = arena.image(*y.shape), support.adaptive_pool_backward
        ours = partial(backward, x.ours, y, dy.ours, *settings, reserve=reserve)
        return self.backward(ours, peer, x, dy=dy)


@attrs.frozen
class Linear(_Modern):
    """A residual counts only forward, since its gradient is `dy` itself."""

    rows: int
    inputs: int
    outputs: int
    activation: str | None = None
    has_bias: bool = True
    has_residual: bool = False

    family = "linear"

    def __str__(self) -> str:
        steps = "bias" * self.has_bias, "residual" * self.has_residual, self.activation
        sizes = f"{self.rows} rows, {self.inputs} to {self.outputs}"
        return " + ".join(filter(None, (sizes, *steps)))

    def contest(self, arena: SharedArena, direction: str, batch: int) -> Contest:
        sizes = batch * self.rows, self.inputs, self.outputs
        support, (m, k, n) = arena.support, (arena.size(size, 8) for size in sizes)
        x, w = arena.random(m, k), arena.random(n, k, scale=4 * k**-0.5)
        extras = {"bias": arena.random(n)} if self.has_bias else {}
        if self.has_residual and direction == "forward":
            extras["side_input"] = arena.random(m, n)
        options = {name: each.ours for name, each in extras.items()}
        options["activation"] = self.activation

        def peer(x: torch.Tensor, w: torch.Tensor, *rest: torch.Tensor) -> torch.Tensor:
            given = dict(zip(extras, rest, strict=True))
            y = functional.linear(x, w, given.get("bias"))
            y = y.add_(given["side_input"]) if "side_input" in given else y
            return ACTIVATIONS_IN_PLACE[self.activation](y) if self.activation else y

        operands = x, w, *extras.values()
        if direction == "forward":
            return self.forward(partial(support.linear, x.ours, w.ours, **options), peer, *operands)
        dy, (_, reserve) = arena.random(m, n), support.linear_training(x.ours, w.ours, **options)
        ours = partial(support.linear_backward, x.ours, w.ours, dy.ours, reserve=reserve, **options)
        return self.backward(ours, peer, *operands, dy=dy)


@attrs.frozen
class LayerNorm(_Modern):
    rows: int
    width: int
    rms: bool = False

    family = "layer norm"

    def __str__(self) -> str:
        return f"{'RMS, ' * self.rms}{self.rows} rows of {self.width}"

    def contest(self, arena: SharedArena, direction: str, batch: int) -> Contest:
        support, width = arena.support, arena.size(self.width, 8)
        x = arena.random(arena.size(batch * self.rows, 6), width)
        scale, offset = arena.random(width), arena.random(width)
        operands = (x, scale) if self.rms else (x, scale, offset)

        def peer(x: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
            function = functional.rms_norm if self.rms else functional.layer_norm
            return function(x, (width,), *parameters, eps=_EPSILON)

        options = {"epsilon": _EPSILON, "rms": self.rms}
        if direction == "forward":
            ours = partial(support.layer_norm, *_ours(operands), **options)
            return self.forward(ours, peer, *operands)
        _, *saved = support.layer_norm_training(*_ours(operands), **options)
        dy = arena.random(*x.ours.shape)
        parameters = scale.ours, None if self.rms else offset.ours
        ours = partial(support.layer_norm_backward, x.ours, dy.ours, *parameters, *saved, **options)
        return self.backward(ours, peer, *operands, dy=dy)


@attrs.frozen
class GroupNorm(_OnImages):
    family = "group norm + SiLU"

    def contest(self, arena: SharedArena, direction: str, batch: int) -> Contest:
        support, x = arena.support, arena.image(*self.shape(arena, batch))
        parameters = [arena.random(x.ours.shape[1]) for _ in range(2)]
        groups, options = arena.size(_GROUPS, 2), {"epsilon": _EPSILON, "activation": "silu"}
        rest = groups, *_ours(parameters)

        def peer(x: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
            return functional.silu(functional.group_norm(x, groups, *parameters, _EPSILON))

        if direction == "forward":
            ours = partial(support.group_norm, x.ours, *rest, **options)
            return self.forward(ours, peer, x, *parameters)
        _, *saved = support.group_norm_training(x.ours, *rest, **options)
        dy = arena.image(*x.ours.shape)
        ours = partial(support.group_norm_backward, x.ours, dy.ours, *rest, *saved, **options)
        return self.backward(ours, peer, x, *parameters, dy=dy)


@attrs.frozen
class Attention(_Modern):
    """`mask` is "causal", "padding" for a bool of each key, or "bias" for a learnt one.

    Each token's heads are adjacent in memory, as a linear layer leaves them.
    """

    heads: int
    queries: int
    keys: int
    features: int
    mask: str | None = None
    heads_per_key: int = 1
    windows: int = 1  # of each sample

    family = "attention"
    dtypes = "float16", "bfloat16"

    def __str__(self) -> str:
        windows = f"{self.windows} windows, " if self.windows > 1 else ""
        shared = f" sharing {self.heads // self.heads_per_key}" if self.heads_per_key > 1 else ""
        sizes = f"{self.heads} heads{shared} of {self.features}, {self.queries}x{self.keys}"
        return windows + sizes + (f", {self.mask}" if self.mask else "")

    @property
    def directions(self) -> tuple[str, ...]:
        return ("forward",) if self.queries == 1 else Layer.directions  # decoding never trains

    def contest(self, arena: SharedArena, direction: str, batch: int) -> Contest:
        support, batch = arena.support, arena.size(batch * self.windows, 2)
        queries, keys, features = (
            arena.size(n, 8) for n in (self.queries, self.keys, self.features)
        )
        key_heads = arena.size(self.heads // self.heads_per_key, 2)
        heads = key_heads * self.heads_per_key

        def tokens(count: int, heads: int) -> Pair:
            values = arena.random(batch, count, heads, features, scale=2).peer
            return arena.share(values.transpose(1, 2))

        qkv = tokens(queries, heads), tokens(keys, key_heads), tokens(keys, key_heads)
        operands, mask, is_causal = qkv, Pair(None, None), self.mask == "causal"
        if self.mask == "padding":
            lengths = keys - arena.integers(keys // 2, batch, 1, 1, 1).peer
            mask = arena.share(torch.arange(keys, device=arena.peer_device) < lengths)
        elif self.mask == "bias":
            operands = *qkv, (mask := arena.random(1, heads, queries, keys))

        def peer(q, k, v, mask=mask.peer) -> torch.Tensor:
            settings = {"is_causal": is_causal, "enable_gqa": heads != key_heads}
            return functional.scaled_dot_product_attention(q, k, v, mask, **settings)

        options = {"mask": mask.ours, "causal": is_causal}
        if direction == "forward":
            return self.forward(partial(support.attention, *_ours(qkv), **options), peer, *operands)
        y, reserve = support.attention_training(*_ours(qkv), **options)
        dy = tokens(queries, heads)
        saved = {"reserve": reserve, "mask_gradient": self.mask == "bias"}
        ours = partial(support.attention_backward, *_ours(qkv), y, dy.ours, **options, **saved)
        return self.backward(ours, peer, *operands, dy=dy)
