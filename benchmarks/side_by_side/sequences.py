"""LSTM and CTC."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch.nn import functional

import dnnbackend as dnn
from benchmarks.side_by_side.arena import Arena, Contest, leaf


def lstm(arena: Arena, *, is_training: bool) -> Iterator[Contest]:
    support, size = arena.support, arena.size(512, 8)
    shape = arena.size(100, 4), arena.size(32, 2), size
    rnn = dnn.RnnDescriptor("lstm", size, size, num_layers=2)
    module = torch.nn.LSTM(size, size, num_layers=2)
    params = arena.put(rnn.pack(each.detach().numpy() for each in module.parameters())).ours
    module.to(arena.peer_device, arena.peer_format["dtype"]).flatten_parameters()
    x, dy = arena.random(*shape), arena.random(*shape)
    forward = partial(support.rnn_forward, x.ours, params, rnn, training=is_training)
    if not is_training:
        module.eval()
        yield Contest("inference", lambda: forward().y, (lambda: module(x.peer)[0],))
        return

    def our_step() -> tuple[dnn.Tensor, ...]:
        gradients = support.rnn_backward(x.ours, params, rnn, result := forward(), dy.ours)
        return result.y, gradients.dx, gradients.dparams

    @torch.enable_grad()
    def peer_step() -> tuple[torch.Tensor, ...]:
        y, _ = module(source := leaf(x.peer))
        return y, *torch.autograd.grad(y, [source, *module.parameters()], dy.peer)

    def flat_peer_step() -> tuple[torch.Tensor, ...]:
        y, dx, *dparams = peer_step()
        return y, dx, torch.cat([each.flatten() for each in dparams])

    yield Contest("training step", our_step, (peer_step,), flat_peer_step)


def ctc(arena: Arena) -> Iterator[Contest]:
    steps, batch, classes = arena.size(150, 90), arena.size(32, 2), 29
    logits, rng = arena.random(steps, batch, classes, dtype="float32"), np.random.default_rng(0)
    label_lengths = rng.integers(20, 41, batch)
    targets = rng.integers(1, classes, label_lengths.sum()), label_lengths, np.full(batch, steps)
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
    yield Contest(
        "loss and gradient", partial(arena.support.ctc_loss, logits.ours, *targets), peers
    )
