"""Convolutions, plain and fused, and ResNet-50's distinct ones."""

import math
from collections.abc import Iterator
from functools import partial

import attrs
import torch
from torch.nn import functional

import dnnbackend as dnn
from benchmarks.side_by_side.arena import Arena, Contest, Layer, Pair, by, square
from benchmarks.side_by_side.layers import ACTIVATIONS_IN_PLACE


def _per_axis(value: int | tuple[int, ...], layer: "Convolution") -> tuple[int, ...]:
    return value if isinstance(value, tuple) else (value,) * len(layer.size)


_PER_AXIS = attrs.Converter(_per_axis, takes_self=True)


@attrs.frozen
class Convolution(Layer):
    """An int for `size` is a square. By default the padding keeps the size, for an odd window."""

    channels: int
    size: tuple[int, ...] = attrs.field(converter=square)
    filters: int
    window: tuple[int, ...] = attrs.field(converter=_PER_AXIS)
    stride: tuple[int, ...] = attrs.field(default=1, converter=_PER_AXIS)
    groups: int = 1
    dilation: tuple[int, ...] = attrs.field(default=1, converter=_PER_AXIS)
    padding: tuple[int, ...] = attrs.field(converter=_PER_AXIS)

    directions = "forward", "backward data", "backward filter"

    @padding.default
    def _half_the_window(self) -> tuple[int, ...]:
        taps = zip(self.window, self.dilation, strict=True)
        return tuple(count // 2 * step if count % 2 else 0 for count, step in taps)

    def __str__(self) -> str:
        stride = f"/{by(self.stride)}" if max(self.stride) > 1 else ""
        dilation = f" dilated {by(self.dilation)}" if max(self.dilation) > 1 else ""
        groups = f" in groups of {self.width}" if self.groups > 1 else ""
        sizes = f"{self.channels} to {self.filters}{groups} at {by(self.size)}"
        return f"{by(self.window)}{stride}{dilation}, {sizes}"

    @property
    def width(self) -> int:
        """The input channels of a group."""
        return self.channels // self.groups

    @property
    def kind(self) -> str:
        if self.groups > 1:
            return "depthwise" if self.width == 1 else "grouped"
        return "1 x 1" if max(self.window) == 1 else "dense"

    @property
    def family(self) -> str:
        return f"{self.kind} convolution"

    def target(self, direction: str) -> str | None:
        is_counted = direction == "forward" and self.groups > 1 and 8 <= self.width <= 48
        return "groups of 8 to 48, forward" if is_counted else None

    @property
    def conv(self) -> dnn.ConvolutionDescriptor:
        return dnn.ConvolutionDescriptor(
            padding=self.padding, stride=self.stride, dilation=self.dilation, groups=self.groups
        )

    def fitted(self, arena: Arena) -> "Convolution":
        """The same layer, or in miniature a small one with the same window."""
        groups = arena.size(self.groups, 2)
        return attrs.evolve(
            self,
            channels=groups * arena.size(self.width, 8),
            size=tuple(arena.size(size, 8) for size in self.size),
            window=tuple(arena.size(size, 7) for size in self.window),
            dilation=tuple(arena.size(step, 2) for step in self.dilation),
            filters=groups * arena.size(self.filters // self.groups, 8),
            groups=groups,
        )

    def shapes(self, batch: int) -> tuple[tuple[int, ...], ...]:
        """Of x, w and y."""
        x, w = (batch, self.channels, *self.size), (self.filters, self.width, *self.window)
        return x, w, self.conv.output_shape(x, w)

    def operands(self, arena: Arena, batch: int) -> tuple[Pair, Pair, Pair]:
        """Random x and w, and a tensor of y's shape."""
        x, w, y = self.shapes(arena.size(batch, 2))
        return arena.image(*x), arena.image(*w, scale=math.prod(w[1:]) ** -0.5), arena.image(*y)

    def peer(self, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None = None):
        return torch.convolution(x, w, bias, *self._peer_settings)

    @property
    def _peer_settings(self) -> tuple:
        return self.stride, self.padding, self.dilation, False, [0] * len(self.size), self.groups

    def _peer_gradient(self, x: Pair, w: Pair, dy: Pair, index: int) -> torch.Tensor:
        """What autograd calls. It needs no forward pass, which may take a second to compile."""
        wanted = [each == index for each in range(3)]
        arguments = dy.peer, x.peer, w.peer, None, *self._peer_settings, wanted
        return torch.ops.aten.convolution_backward(*arguments)[index]

    def contest(self, arena: Arena, direction: str, batch: int) -> Contest:
        support, layer = arena.support, self.fitted(arena)
        (x, w, dy), conv = layer.operands(arena, batch), layer.conv
        if direction == "forward":
            ours = partial(support.convolve, x.ours, w.ours, conv)
            peer = partial(layer.peer, x.peer, w.peer)
        elif direction == "backward data":
            ours = partial(support.convolve_backward_data, dy.ours, w.ours, conv, x.ours.shape)
            peer = partial(layer._peer_gradient, x, w, dy, 0)
        else:
            ours = partial(support.convolve_backward_filter, x.ours, dy.ours, conv, w.ours.shape)
            peer = partial(layer._peer_gradient, x, w, dy, 1)
        return Contest(str(self), ours, (peer,))


@attrs.frozen
class Fused(Layer):
    """A convolution with bias and an activation, against PyTorch's separate operations."""

    convolution: Convolution
    activation: str = "relu"
    has_residual: bool = False

    directions = ("forward",)

    def __str__(self) -> str:
        return f"{self.convolution} + bias{' + residual' * self.has_residual} + {self.activation}"

    @property
    def family(self) -> str:
        return f"fused {self.convolution.family}"

    def target(self, direction: str) -> str | None:
        match self.convolution.kind, self.activation:
            case "depthwise", "silu":
                return "depthwise + bias + SiLU"
            case "1 x 1", "silu" | "gelu":
                return "1 x 1 + bias + SiLU or GELU"
        return None

    def contest(self, arena: Arena, direction: str, batch: int) -> Contest:
        layer = self.convolution.fitted(arena)
        (x, w, side), bias = layer.operands(arena, batch), arena.random(layer.filters)
        residual = side if self.has_residual else None

        def separate() -> torch.Tensor:
            y = layer.peer(x.peer, w.peer, bias.peer)
            return ACTIVATIONS_IN_PLACE[self.activation](y.add_(residual.peer) if residual else y)

        options = {"side_input": residual and residual.ours, "activation": self.activation}
        fused = arena.support.fused_convolve
        ours = partial(fused, x.ours, w.ours, layer.conv, bias=bias.ours, **options)
        return Contest(str(self.convolution), ours, (separate,))


def depthwise(
    channels: int, size: int | tuple[int, ...], window: int, stride: int = 1, dilation: int = 1
) -> Convolution:
    return Convolution(channels, size, channels, window, stride, channels, dilation)


def layers(arena: Arena) -> list[Convolution]:
    if arena.miniature:
        return [Convolution(4, 8, 8, 3, 2)]
    found, channels, side = [Convolution(3, 224, 64, 7, 2)], 64, 56
    for width, stride in (64, 1), (128, 2), (256, 2), (512, 2):
        found.append(Convolution(channels, side, 4 * width, 1, stride))
        found += Convolution(channels, side, width, 1), Convolution(width, side, width, 3, stride)
        channels, side = 4 * width, side // stride
        found += Convolution(width, side, channels, 1), Convolution(channels, side, width, 1)
        found.append(Convolution(width, side, width, 3))
    return list(dict.fromkeys(found))


def _against_both_tunings(arena: Arena, contest: Contest) -> Contest:
    return attrs.evolve(contest, peers=arena.tunings(*contest.peers))


def plain(direction: str, batch: int, arena: Arena) -> Iterator[Contest]:
    for layer in layers(arena):
        yield _against_both_tunings(arena, layer.contest(arena, direction, batch))


def plain_depthwise(direction: str, arena: Arena) -> Iterator[Contest]:
    for layer in (
        # MobileNetV2
        depthwise(32, 112, 3),
        depthwise(96, 112, 3, 2),
        depthwise(144, 56, 3),
        depthwise(384, 14, 3),
        depthwise(960, 7, 3),
        # EfficientNet-B0
        depthwise(144, 56, 5, 2),
        depthwise(240, 28, 5),
        depthwise(672, 14, 5),
        # ConvNeXt-T
        depthwise(96, 56, 7),
        depthwise(384, 14, 7),
    ):
        yield layer.contest(arena, direction, batch=4)


def fused(batch: int, arena: Arena) -> Iterator[Contest]:
    for layer in layers(arena):
        contest = Fused(layer, has_residual=True).contest(arena, "forward", batch)
        yield _against_both_tunings(arena, contest)


def tiny(arena: Arena, *, is_planned: bool) -> Iterator[Contest]:
    support, layer = arena.support, Convolution(16, 8, 16, 3)
    (x, w, _), conv = layer.operands(arena, 1), layer.conv
    ours = partial(support.convolve, x.ours, w.ours, conv)
    if is_planned:
        plan = support.plan(support.problem("convolve", x.ours, w.ours, conv))
        ours = partial(plan, x.ours, w.ours)
    yield Contest(str(layer), ours, (partial(functional.conv2d, x.peer, w.peer, None, 1, 1),))
