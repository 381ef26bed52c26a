"""The kinds of layer that only the sweep has."""

import math
from functools import partial

import attrs
import torch
from torch.nn import functional

import dnnbackend as dnn
from benchmarks.side_by_side.arena import Contest, Layer, backward_through
from benchmarks.side_by_side.convolutions import Convolution, Fused
from benchmarks.side_by_side.layers import ImageLayer
from benchmarks.sweep.arena import SharedArena


@attrs.frozen
class Matmul(Layer):
    """`a @ b`, where each sample adds `rows` to a, or with `heads` has that many products.

    A linear layer's weights and attention's keys are stored transposed.
    """

    rows: int
    inner: int
    columns: int
    heads: int = 0
    is_b_transposed: bool = True

    directions = "forward", "backward a", "backward b"
    has_images = False

    def __str__(self) -> str:
        heads = f"{self.heads} heads, " if self.heads else ""
        return f"{heads}{self.rows} rows, {self.inner} to {self.columns}"

    @property
    def family(self) -> str:
        return "batched matmul" if self.heads else "matmul"

    def contest(self, arena: SharedArena, direction: str, batch: int) -> Contest:
        m, k, n = (arena.size(size, 8) for size in (self.rows, self.inner, self.columns))
        batch = arena.size(batch, 2)
        *stack, m = (batch, self.heads, m) if self.heads else (batch * m,)
        a, dy = arena.random(*stack, m, k).peer, arena.random(*stack, m, n).peer
        if self.is_b_transposed:  # and then so is its gradient
            b, for_db = arena.random(*stack, n, k).peer.mT, (dy.mT, a)
        else:
            b, for_db = arena.random(*stack, k, n).peer, (a.mT, dy)
        factors = {"forward": (a, b), "backward a": (dy, b.mT), "backward b": for_db}[direction]
        ours = partial(arena.support.matmul, *(arena.share(each).ours for each in factors))
        return Contest(str(self), ours, (partial(torch.matmul, *factors),))


@attrs.frozen
class Int8(Layer):
    """An int8 convolution with bias and ReLU. Its peer is our own float16."""

    convolution: Convolution

    family = "fused int8 convolution"
    directions = ("forward",)
    dtypes = ("float16",)

    def __str__(self) -> str:
        return f"{self.convolution} + bias + relu"

    def target(self, direction: str) -> str:
        return "int8, against our float16"

    def contest(self, arena: SharedArena, direction: str, batch: int) -> Contest:
        layer = self.convolution.fitted(arena)
        x_shape, w_shape, _ = layer.shapes(arena.size(batch, 2))
        x, w = (arena.image(*shape, scale=127, dtype="int8") for shape in (x_shape, w_shape))
        # With whole biases and a power of two, float32 is exact. A few results saturate.
        bias = arena.share(arena.random(layer.filters, scale=20, dtype="float32").peer.round())
        scale = 2.0 ** -round(math.log2(100 * math.prod(w_shape[1:]) ** 0.5))

        def oracle() -> torch.Tensor:
            sums = layer.peer(x.peer.double().contiguous(), w.peer.double().contiguous()).round_()
            sums.mul_(scale).add_(bias.peer.view(-1, *[1] * len(layer.size)))
            return sums.round_().clamp_(0, 127).to(torch.int8)

        options = {"bias": bias.ours, "conv_scale": scale, "activation": "relu"}
        ours = partial(arena.support.fused_convolve, x.ours, w.ours, layer.conv, **options)
        in_float16 = Fused(self.convolution).contest(arena, direction, batch).ours
        return Contest(str(self), ours, (in_float16,), oracle)


@attrs.frozen
class BiasGradient(ImageLayer):
    family = "bias gradient"
    directions = ("backward",)

    def contest(self, arena: SharedArena, direction: str, batch: int) -> Contest:
        dy = arena.image(*self.shape(arena, batch))
        peer = partial(dy.peer.sum, (0, *range(2, dy.peer.ndim)))
        return Contest(str(self), partial(arena.support.convolve_backward_bias, dy.ours), (peer,))


@attrs.frozen
class Lrn(ImageLayer):
    family = "LRN"

    def contest(self, arena: SharedArena, direction: str, batch: int) -> Contest:
        support, shape = arena.support, self.shape(arena, batch)
        # AlexNet's alpha of 1e-4 would leave these values almost as they are, and hide a fault.
        x, lrn = arena.image(*shape), dnn.LrnDescriptor(size=5, alpha=1.0, beta=0.75, bias=2.0)
        peer = partial(functional.local_response_norm, size=5, alpha=1.0, beta=0.75, k=2.0)
        ours = partial(support.lrn, x.ours, lrn)
        if direction == "forward":
            return Contest(str(self), ours, (partial(peer, x.peer),))
        dy = arena.image(*shape)
        ours = partial(support.lrn_backward, x.ours, ours(), dy.ours, lrn)
        return Contest(str(self), ours, (backward_through(peer, (x.peer,), dy.peer),))
