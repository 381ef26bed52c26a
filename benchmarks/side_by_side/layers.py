"""Batch norm, pooling and activations, in each direction, on a tensor from ResNet-50."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch.nn import functional

import dnnbackend as dnn
from benchmarks.side_by_side.arena import Arena, Contest, backward_of, leaf


def _shape(arena: Arena) -> tuple[int, ...]:
    return arena.size(32, 2), arena.size(256, 8), arena.size(56, 6), arena.size(56, 6)


def batch_norm(arena: Arena) -> Iterator[Contest]:
    support, shape = arena.support, _shape(arena)
    x, dy = arena.random(*shape), arena.random(*shape)
    scale, offset, mean = (arena.random(shape[1], dtype="float32") for _ in range(3))
    variance = arena.put(np.linspace(0.5, 2, shape[1]), "float32")
    norm = dnn.BatchNorm(scale.ours, offset.ours, mean.ours, variance.ours)

    def peer(x: torch.Tensor, *parameters: torch.Tensor, training: bool) -> torch.Tensor:
        return functional.batch_norm(x, mean.peer, variance.peer, *parameters, training)

    operands = x.peer, scale.peer, offset.peer
    ours = partial(support.batch_norm_inference, x.ours, norm)
    yield Contest("batch norm, inference", ours, (partial(peer, *operands, training=False),))
    train = partial(support.batch_norm_training, x.ours, norm)
    peer_train = partial(peer, *operands, training=True)
    yield Contest("batch norm, training", lambda: train().y, (peer_train,))
    backward = partial(support.batch_norm_backward, x.ours, dy.ours, norm, *train()[1:])
    peer_backward = backward_of(partial(peer, *map(leaf, operands), training=True), dy.peer)
    yield Contest("batch norm, backward", lambda: backward()[:3], (peer_backward,))


def pooling(arena: Arena) -> Iterator[Contest]:
    support, x = arena.support, arena.random(*_shape(arena))
    for name, mode, function in (
        ("max", "max", functional.max_pool2d),
        ("average", "average_inclusive", functional.avg_pool2d),
    ):
        descriptor = dnn.PoolingDescriptor(mode, window=3, stride=2, padding=1)
        peer = partial(function, kernel_size=3, stride=2, padding=1)
        ours = partial(support.pool, x.ours, descriptor)
        yield Contest(f"{name} pooling, forward", ours, (partial(peer, x.peer),))

        y, reserve = support.pool_training(x.ours, descriptor)
        dy = arena.random(*y.shape)
        ours = partial(support.pool_backward, x.ours, y, dy.ours, descriptor, reserve=reserve)
        # PyTorch 2.11's average pooling has a wrong gradient in channels-last on CUDA.
        oracle = backward_of(partial(peer, leaf(x.peer.contiguous())), dy.peer.contiguous())
        peer_backward = backward_of(partial(peer, leaf(x.peer)), dy.peer)
        yield Contest(f"{name} pooling, backward", ours, (peer_backward,), oracle)


def activations(arena: Arena) -> Iterator[Contest]:
    support, shape = arena.support, _shape(arena)
    x, dy = arena.random(*shape, scale=3), arena.random(*shape)
    for name in "relu", "sigmoid", "tanh":
        ours, peer = partial(support.activate, x.ours, name), getattr(torch, name)
        yield Contest(f"{name}, forward", ours, (partial(peer, x.peer),))
        ours = partial(support.activate_backward, x.ours, ours(), dy.ours, name)
        yield Contest(
            f"{name}, backward", ours, (backward_of(partial(peer, leaf(x.peer)), dy.peer),)
        )
