"""ResNet-50 inference, with random weights."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import nn
from torch.nn import functional

from benchmarks.side_by_side.arena import Arena, Contender, Contest
from benchmarks.torch_resnet50 import TorchResNet50, Weights, random_weights
from examples.resnet50 import ResNet50

Peers = tuple[Contender, ...]


class _FusedLayer:
    """A layer with its batch norm folded in, through PyTorch's own fused convolutions."""

    def __init__(self, layer: nn.Module, arena: Arena) -> None:
        folded = nn.utils.fuse_conv_bn_eval(layer.convolution, layer.normalization)
        folded = folded.to(**arena.peer_format)
        self.w, self.bias = folded.weight, folded.bias
        self.geometry = folded.stride, folded.padding, folded.dilation, folded.groups
        library = "miopen" if torch.version.hip else "cudnn"
        self.with_relu = getattr(torch, f"{library}_convolution_relu")
        self.with_add_relu = getattr(torch, f"{library}_convolution_add_relu")

    def linear(self, x: torch.Tensor) -> torch.Tensor:
        return functional.conv2d(x, self.w, self.bias, *self.geometry)

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        if not x.is_cuda:
            return self.linear(x).add_(0 if residual is None else residual).relu_()
        if residual is None:
            return self.with_relu(x, self.w, self.bias, *self.geometry)
        return self.with_add_relu(x, self.w, residual, 1.0, self.bias, *self.geometry)


def _fused_by_hand(model: TorchResNet50, arena: Arena, x: torch.Tensor) -> Contender:
    stem, head = _FusedLayer(model.stem, arena), model.head.to(**arena.peer_format)
    blocks = [
        [layer and _FusedLayer(layer, arena) for layer in (block.shortcut, *block.layer)]
        for block in model.blocks
    ]

    def forward() -> torch.Tensor:
        y = functional.max_pool2d(stem(x), 3, 2, 1)
        for shortcut, reduce, middle, expand in blocks:
            y = expand(middle(reduce(y)), shortcut.linear(y) if shortcut else y)
        return head(functional.adaptive_avg_pool2d(y, 1).flatten(1))

    return forward


def _compiled(model: TorchResNet50, arena: Arena, x: torch.Tensor, in_graph: bool) -> Peers:
    """`torch.compile`. Capturing it ourselves avoids reduce-overhead's guards and copies."""
    from torch._inductor import config

    torch.compiler.reset()
    mode = "default" if in_graph else "reduce-overhead"
    forward = partial(torch.compile(model.to(**arena.peer_format), mode=mode, dynamic=False), x)
    with config.patch(freezing=True):
        if in_graph:
            return tuple(map(arena.peer_graph, arena.tunings(forward)))
        for _ in range(3):  # it compiles, warms up and then records its graph
            forward()
    return (forward,)


def _scaled_weights() -> Weights:
    """Random weights, scaled up: PyTorch's shrink the signal until a wrong layer would not show."""
    weights = random_weights()
    for name, array in weights.items():
        if name.endswith("convolution.weight"):
            array *= 6**0.5
        elif name.endswith("layer.2.normalization.weight"):  # keeps the sums within float16
            array *= 0.5
    return weights


def resnet(peer: str, batch: int, arena: Arena) -> Iterator[Contest]:
    """ResNet-50 against one kind of peer. Unless that is "eager", ours runs in a graph too."""
    weights, x = _scaled_weights(), arena.random(arena.size(batch, 1), 3, 224, 224)
    ours = partial(ResNet50(arena.support, weights, arena.dtype, arena.layout), x.ours)
    model = TorchResNet50(weights)
    if peer == "fused":
        peers = tuple(map(arena.peer_graph, arena.tunings(_fused_by_hand(model, arena, x.peer))))
    elif peer.startswith("compiled"):
        peers = _compiled(model, arena, x.peer, in_graph=peer == "compiled in a graph")
    else:
        peers = (partial(model.to(**arena.peer_format), x.peer),)
    yield Contest(f"batch {batch}", ours if peer == "eager" else arena.our_graph(ours), peers)
