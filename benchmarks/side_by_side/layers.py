"""Batch norm, pooling and activations, in each direction, and their rows from ResNet-50."""

from collections.abc import Iterator
from functools import partial

import attrs
import numpy as np
import torch
from torch.nn import functional

import dnnbackend as dnn
from benchmarks.side_by_side.arena import (
    Arena,
    Contest,
    Layer,
    backward_of,
    backward_through,
    by,
    leaf,
    square,
)

_ACTIVATIONS = {
    "relu": torch.relu,
    "relu6": functional.relu6,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "hard_swish": functional.hardswish,
}
# As networks use them after a convolution. `nn.GELU` has no such form.
ACTIVATIONS_IN_PLACE = _ACTIVATIONS | {
    name: partial(getattr(functional, name.replace("_", "")), inplace=True)
    for name in ("relu", "relu6", "silu", "hard_swish")
}


@attrs.frozen
class ImageLayer(Layer):
    """A layer with one input, `(batch, channels, *size)`. An int for `size` is a square."""

    channels: int
    size: tuple[int, ...] = attrs.field(converter=square)

    def __str__(self) -> str:
        return f"{self.channels} at {by(self.size)}"

    def shape(self, arena: Arena, batch: int) -> tuple[int, ...]:
        spatial = (arena.size(size, 6) for size in self.size)
        return arena.size(batch, 2), arena.size(self.channels, 8), *spatial


@attrs.frozen
class BatchNorm(ImageLayer):
    """With no spatial axes the input is a matrix, to which each sample adds `rows`."""

    activation: str | None = None
    rows: int = 1

    family = "batch norm"
    directions = "inference", "training", "backward"

    def __str__(self) -> str:
        sizes = super().__str__() if self.size else f"{self.channels} in {self.rows} rows"
        return f"{sizes} + {self.activation}" if self.activation else sizes

    def contest(self, arena: Arena, direction: str, batch: int) -> Contest:
        support, label = arena.support, f"batch norm, {direction}"
        samples, channels, *spatial = self.shape(arena, batch)
        x = arena.image(samples * self.rows, channels, *spatial)
        scale, offset, mean = (arena.random(channels, dtype="float32") for _ in range(3))
        variance = arena.put(np.linspace(0.5, 2, channels), "float32")
        norm = dnn.BatchNorm(scale.ours, offset.ours, mean.ours, variance.ours)
        operands, fused = (x.peer, scale.peer, offset.peer), {"activation": self.activation}

        def normalised(x: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
            is_training = direction != "inference"
            return functional.batch_norm(x, mean.peer, variance.peer, *parameters, is_training)

        def peer(*operands: torch.Tensor) -> torch.Tensor:
            y = normalised(*operands)
            return ACTIVATIONS_IN_PLACE[self.activation](y) if self.activation else y

        if direction != "backward":
            ours = partial(getattr(support, f"batch_norm_{direction}"), x.ours, norm, **fused)
            return Contest(label, ours, (partial(peer, *operands),))
        dy = arena.image(*x.ours.shape)
        y, *saved = support.batch_norm_training(x.ours, norm, **fused)
        ours = partial(support.batch_norm_backward, x.ours, dy.ours, norm, *saved)
        if not self.activation:
            backward = backward_of(partial(peer, *map(leaf, operands)), dy.peer)
            return Contest(label, ours, (backward,))
        # Rounding decides on which side of ReLU's kink these fall, so they get no gradient.
        dy.peer.masked_fill_(normalised(*operands).abs() < 1e-5, 0)
        backward = backward_through(peer, operands, dy.peer)
        return Contest(label, partial(ours, y=y, **fused), (backward,))


@attrs.frozen
class Pooling(ImageLayer):
    """`mode` is "max", "average", or "global" for the mean of the whole image."""

    mode: str
    window: int = 2
    stride: int = 2
    padding: int = 0

    def __str__(self) -> str:
        window = "" if self.mode == "global" else f"{self.window}/{self.stride}, "
        return window + super().__str__()

    @property
    def family(self) -> str:
        return f"{self.mode} pooling"

    def contest(self, arena: Arena, direction: str, batch: int) -> Contest:
        support, label = arena.support, f"{self.family}, {direction}"
        x = arena.image(*(shape := self.shape(arena, batch)))
        if self.mode == "global":
            descriptor = dnn.PoolingDescriptor("average", window=shape[2:])
            peer = partial(torch.mean, dim=tuple(range(2, len(shape))), keepdim=True)
        else:
            mode, name = ("max", "max") if self.mode == "max" else ("average_inclusive", "avg")
            steps = {"stride": self.stride, "padding": self.padding}
            descriptor = dnn.PoolingDescriptor(mode, window=self.window, **steps)
            function = getattr(functional, f"{name}_pool{len(self.size)}d")
            peer = partial(function, kernel_size=self.window, **steps)
        if direction == "forward":
            ours = partial(support.pool, x.ours, descriptor)
            return Contest(label, ours, (partial(peer, x.peer),))
        y, reserve = support.pool_training(x.ours, descriptor)
        dy = arena.image(*y.shape)
        ours = partial(support.pool_backward, x.ours, y, dy.ours, descriptor, reserve=reserve)
        # PyTorch 2.11's average pooling has a wrong gradient in channels-last on CUDA.
        oracle = backward_of(partial(peer, leaf(x.peer.contiguous())), dy.peer.contiguous())
        return Contest(label, ours, (backward_of(partial(peer, leaf(x.peer)), dy.peer),), oracle)


@attrs.frozen
class Activation(ImageLayer):
    mode: str

    family = "activation"

    def __str__(self) -> str:
        return f"{self.mode}, {super().__str__()}"

    def contest(self, arena: Arena, direction: str, batch: int) -> Contest:
        support, label, shape = arena.support, f"{self.mode}, {direction}", self.shape(arena, batch)
        x, peer = arena.image(*shape, scale=4), _ACTIVATIONS[self.mode]
        ours = partial(support.activate, x.ours, self.mode)
        if direction == "forward":
            return Contest(label, ours, (partial(peer, x.peer),))
        dy = arena.image(*shape)
        ours = partial(support.activate_backward, x.ours, ours(), dy.ours, self.mode)
        return Contest(label, ours, (backward_of(partial(peer, leaf(x.peer)), dy.peer),))


def _contests(arena: Arena, *layers: Layer) -> Iterator[Contest]:
    return (each.contest(arena, direction, 32) for each in layers for direction in each.directions)


def batch_norm(arena: Arena) -> Iterator[Contest]:
    return _contests(arena, BatchNorm(256, 56))


def pooling(arena: Arena) -> Iterator[Contest]:
    return _contests(arena, *(Pooling(256, 56, mode, 3, 2, 1) for mode in ("max", "average")))


def activations(arena: Arena) -> Iterator[Contest]:
    return _contests(arena, *(Activation(256, 56, mode) for mode in ("relu", "sigmoid", "tanh")))
