"""Recurrent networks and CTC."""

from collections.abc import Iterator
from functools import partial

import attrs
import numpy as np
import torch
from torch.nn import functional

import dnnbackend as dnn
from benchmarks.side_by_side.arena import Arena, Contest, Layer, leaf


@attrs.frozen
class Recurrent(Layer):
    cell: str
    inputs: int
    hidden: int
    steps: int
    num_layers: int = 1
    bidirectional: bool = False

    family = "RNN"
    directions = "inference", "training step"
    has_images = is_captured = False

    def __str__(self) -> str:
        cell = f"{self.num_layers} x {'bidirectional ' * self.bidirectional}{self.cell.upper()}"
        return f"{cell}, {self.inputs} to {self.hidden}, T {self.steps}"

    def contest(self, arena: Arena, direction: str, batch: int) -> Contest:
        support, sizes = arena.support, (arena.size(self.inputs, 8), arena.size(self.hidden, 8))
        stack = {"num_layers": self.num_layers, "bidirectional": self.bidirectional}
        rnn = dnn.RnnDescriptor(self.cell, *sizes, **stack)
        params, values = arena.random(rnn.parameter_count, scale=rnn.hidden_size**-0.5)
        kind = getattr(torch.nn, self.cell.upper())
        module = kind(*sizes, **stack, device=values.device, dtype=values.dtype)
        weights = list(module.parameters())
        for weight, part in zip(weights, values.split([w.numel() for w in weights]), strict=True):
            weight.detach().copy_(part.view_as(weight))
        # PyTorch runs bfloat16 through cuDNN, but would pack its weights again in each call.
        torch.backends.cudnn.CUDNN_TENSOR_DTYPES.add(torch.bfloat16)
        module.flatten_parameters()
        shape = arena.size(self.steps, 4), arena.size(batch, 2)
        x, dy = arena.random(*shape, rnn.input_size), arena.random(*shape, rnn.output_size)
        if direction == "inference":
            module.eval()
            ours = partial(support.rnn_forward, x.ours, params, rnn)
            return Contest(direction, ours, (lambda: module(x.peer)[0],))

        def our_step(algorithm: str | None = None) -> tuple[dnn.Tensor, ...]:
            result = support.rnn_forward(x.ours, params, rnn, training=True, algorithm=algorithm)
            gradients = support.rnn_backward(x.ours, params, rnn, result, dy.ours)
            return result.y, gradients.dx, gradients.dparams

        @torch.enable_grad()
        def peer_step() -> tuple[torch.Tensor, ...]:
            y, _ = module(source := leaf(x.peer))
            return y, *torch.autograd.grad(y, [source, *weights], dy.peer)

        def flat_peer_step() -> tuple[torch.Tensor, ...]:
            y, dx, *dparams = peer_step()
            return y, dx, torch.cat([each.flatten() for each in dparams])

        problem = support.problem("rnn_forward", x.ours, params, rnn, training=True)
        return Contest(direction, our_step, (peer_step,), flat_peer_step, problem)


@attrs.frozen
class Ctc(Layer):
    steps: int
    classes: int

    family = "CTC"
    directions = ("loss and gradient",)
    dtypes = ("float32",)  # PyTorch has no other
    has_images = is_captured = False

    def __str__(self) -> str:
        return f"{self.classes} classes, T {self.steps}"

    def contest(self, arena: Arena, direction: str, batch: int) -> Contest:
        steps, batch, classes = arena.size(self.steps, 90), arena.size(batch, 2), self.classes
        logits, rng = arena.random(steps, batch, classes, dtype="float32"), np.random.default_rng(0)
        counts = rng.integers(20, 41, batch)
        targets = rng.integers(1, classes, counts.sum()), counts, np.full(batch, steps)
        # PyTorch can use the vendor's CTC for int32 labels on the host, and uses its own kernel for
        # labels on the device. Time both.
        placements = dict.fromkeys([("cpu", torch.int32), (arena.peer_device, torch.int64)])

        @torch.enable_grad()
        def peer(labels: torch.Tensor, lengths: torch.Tensor, frames: torch.Tensor):
            log_p = (source := leaf(logits.peer)).log_softmax(2)
            loss = functional.ctc_loss(log_p, labels, frames, lengths, reduction="none")
            return loss, *torch.autograd.grad(loss.sum(), source)

        labels, *lengths = map(torch.from_numpy, targets)
        peers = tuple(
            partial(peer, labels.to(device, dtype), *(each.to(dtype) for each in lengths))
            for device, dtype in placements
        )
        return Contest(direction, partial(arena.support.ctc_loss, logits.ours, *targets), peers)


def lstm(arena: Arena, *, is_training: bool) -> Iterator[Contest]:
    direction = "training step" if is_training else "inference"
    yield Recurrent("lstm", 512, 512, 100, num_layers=2).contest(arena, direction, 32)


def ctc(arena: Arena) -> Iterator[Contest]:
    yield Ctc(150, 29).contest(arena, "loss and gradient", 32)
