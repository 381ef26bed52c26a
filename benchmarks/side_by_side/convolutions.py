"""ResNet-50's distinct convolutions, one by one."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional

import dnnbackend as dnn
from benchmarks.side_by_side.arena import Arena, Contest, Pair, backward_of, leaf


class Layer(NamedTuple):
    channels: int
    side: int
    filters: int
    window: int
    stride: int = 1

    def __str__(self) -> str:
        stride = f"/{self.stride}" if self.stride > 1 else ""
        window = f"{self.window}x{self.window}{stride}"
        return f"{window}, {self.channels} to {self.filters} at {self.side}"

    @property
    def conv(self) -> dnn.ConvolutionDescriptor:
        return dnn.ConvolutionDescriptor(padding=self.window // 2, stride=self.stride)

    def peer(self, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None = None):
        return functional.conv2d(x, w, bias, self.stride, self.window // 2)

    def operands(self, arena: Arena, batch: int) -> tuple[Pair, Pair, Pair]:
        """Random x and w, and a tensor of y's shape."""
        w_shape = self.filters, self.channels, self.window, self.window
        x_shape = arena.size(batch, 2), self.channels, self.side, self.side
        return (
            arena.random(*x_shape),
            arena.random(*w_shape, scale=math.prod(w_shape[1:]) ** -0.5),
            arena.random(*self.conv.output_shape(x_shape, w_shape)),
        )


def layers(arena: Arena) -> list[Layer]:
    if arena.miniature:
        return [Layer(4, 8, 8, 3, 2)]
    found, channels, side = [Layer(3, 224, 64, 7, 2)], 64, 56
    for width, stride in (64, 1), (128, 2), (256, 2), (512, 2):
        found += Layer(channels, side, 4 * width, 1, stride), Layer(channels, side, width, 1)
        found.append(Layer(width, side, width, 3, stride))
        channels, side = 4 * width, side // stride
        found += Layer(width, side, channels, 1), Layer(channels, side, width, 1)
        found.append(Layer(width, side, width, 3))
    return list(dict.fromkeys(found))


def plain(direction: str, batch: int, arena: Arena) -> Iterator[Contest]:
    support = arena.support
    for layer in layers(arena):
        (x, w, dy), conv = layer.operands(arena, batch), layer.conv
        if direction == "forward":
            ours = partial(support.convolve, x.ours, w.ours, conv)
            peer = partial(layer.peer, x.peer, w.peer)
        elif direction == "backward data":
            ours = partial(support.convolve_backward_data, dy.ours, w.ours, conv, x.ours.shape)
            peer = backward_of(partial(layer.peer, leaf(x.peer), w.peer), dy.peer)
        else:
            ours = partial(support.convolve_backward_filter, x.ours, dy.ours, conv, w.ours.shape)
            peer = backward_of(partial(layer.peer, x.peer, leaf(w.peer)), dy.peer)
        yield Contest(str(layer), ours, arena.tunings(peer))


def fused(batch: int, arena: Arena) -> Iterator[Contest]:
    def separate(layer: Layer, x: Pair, w: Pair, bias: Pair, side: Pair) -> torch.Tensor:
        return layer.peer(x.peer, w.peer, bias.peer).add_(side.peer).relu_()

    for layer in layers(arena):
        (x, w, side), bias = layer.operands(arena, batch), arena.random(layer.filters)
        options = {"bias": bias.ours, "side_input": side.ours, "activation": "relu"}
        ours = partial(arena.support.fused_convolve, x.ours, w.ours, layer.conv, **options)
        yield Contest(str(layer), ours, arena.tunings(partial(separate, layer, x, w, bias, side)))


def tiny(arena: Arena, *, is_planned: bool) -> Iterator[Contest]:
    support, layer = arena.support, Layer(16, 8, 16, 3)
    (x, w, _), conv = layer.operands(arena, 1), layer.conv
    ours = partial(support.convolve, x.ours, w.ours, conv)
    if is_planned:
        plan = support.plan(support.problem("convolve", x.ours, w.ours, conv))
        ours = partial(plan, x.ours, w.ours)
    yield Contest(str(layer), ours, (partial(functional.conv2d, x.peer, w.peer, None, 1, 1),))
