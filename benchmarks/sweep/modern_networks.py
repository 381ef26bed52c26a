"""The layers around the convolutions and products of today's networks, and their batch sizes."""

import random
from collections.abc import Callable

from benchmarks.side_by_side.arena import Layer
from benchmarks.sweep.entries import Entry, entries
from benchmarks.sweep.modern_layers import (
    AdaptivePooling,
    Attention,
    CrossEntropy,
    GroupNorm,
    LayerNorm,
    Linear,
    Reduction,
    Resize,
    Softmax,
)


def _networks(vary: Callable[..., int]) -> dict[tuple[str, int], list[Layer]]:
    """By name and training batch. Each size passes through `vary(size, multiple)`."""
    networks = {}

    t, heads = vary(128), vary(12)
    networks["BERT-base", 32] = [
        Linear(t, 64 * heads, 256 * heads, "gelu"),
        Linear(t, 256 * heads, 64 * heads, has_residual=True),
        LayerNorm(t, 64 * heads),
        Attention(heads, t, t, 64, "padding"),
        Softmax((heads, t, t)),
        CrossEntropy((vary(30522),), rows=t // 6),  # the masked tokens
        Reduction((t, 256 * heads), "sum", (0, 1)),  # a bias's gradient
    ]
    t, heads, words = vary(1024), vary(12), vary(50257)
    networks["GPT-2", 4] = [
        Linear(t, 64 * heads, 192 * heads),
        LayerNorm(t, 64 * heads),
        Attention(heads, t, t, 64, "causal"),
        Softmax((heads, t, t)),
        Softmax((words,)),  # sampling
        CrossEntropy((words,), rows=t),
    ]
    t, heads = vary(2048), vary(32, 4)
    networks["Mistral-7B", 2] = [
        Linear(t, 128 * heads, 448 * heads, "silu", has_bias=False),
        LayerNorm(t, 128 * heads, rms=True),
        Attention(heads, t, t, 128, "causal", heads_per_key=4),
        Attention(heads, 1, t, 128, heads_per_key=4),
        CrossEntropy((vary(32000),), rows=t),
        Reduction((t, 128 * heads), "mean", (2,)),  # each token's statistics
    ]

    t, heads = vary(1500), vary(8)
    networks["Whisper", 8] = [Attention(heads, t, t, 64), Attention(heads, vary(100), t, 64)]
    t = vary(499)  # 10 s
    networks["wav2vec 2.0", 8] = [LayerNorm(t, vary(512, 64)), Softmax((t, vary(32)), log=True)]

    t, heads = vary(197), vary(12)
    networks["ViT-B/16", 64] = [
        Attention(heads, t, t, 64),
        Softmax((heads, t, t)),
        Reduction((t, 64 * heads), "mean", (1,)),  # pooling the tokens
    ]
    t = vary(7) ** 2
    networks["Swin-T", 32] = [Attention(vary(3), t, t, 32, "bias", windows=64)]
    side, width = vary(56), vary(96, 16)
    networks["ConvNeXt-T", 32] = [
        LayerNorm(side**2, width),
        Linear(side**2, width, 4 * width, "gelu"),
    ]
    width, classes = vary(2048, 64), vary(1000)
    networks["ResNet-50", 128] = [
        AdaptivePooling(width, vary(7), 1),
        Linear(1, width, classes),
        CrossEntropy((classes,), smoothing=0.1),
    ]
    networks["VGG-16", 32] = [AdaptivePooling(vary(512, 64), vary(12), 7)]  # on a larger photo
    side, width = vary(28), vary(512, 64)
    networks["CBAM", 32] = [
        AdaptivePooling(width, side, 1, "max"),
        Reduction((width, side, side), "max", (1,)),
    ]
    networks["PointNet", 32] = [Reduction((vary(1024, 64), vary(1024)), "max", (2,))]

    side, width = vary(64, 4), vary(320, 64)
    networks["Stable Diffusion's UNet", 8] = [
        GroupNorm(width, side),
        GroupNorm(3 * width, side // 2),
        GroupNorm(4 * width, side // 4),
        Attention(8, side**2, side**2, width // 8),
        Attention(8, side**2 // 4, 77, width // 4),
        Resize(2 * width, side // 2, side, "nearest"),
    ]
    networks["Stable Diffusion's VAE", 2] = [
        GroupNorm(512, side),
        GroupNorm(128, 8 * side),
        Reduction((3, 8 * side, 8 * side), "mean", (0, 1, 2, 3)),  # the loss
    ]
    side, classes = vary(64), vary(21)
    networks["DeepLabV3", 8] = [
        Resize(classes, side + 1, 8 * side + 1, align_corners=True),
        Softmax((classes, 8 * side + 1, 8 * side + 1), axis=1),
        CrossEntropy((classes, 8 * side + 1, 8 * side + 1)),
    ]
    side = vary(32)
    networks["SegFormer", 8] = [Resize(vary(256, 32), side, 4 * side)]
    height, width = vary(50), vary(68)
    networks["FPN", 4] = [Resize(256, (height, width), (2 * height, 2 * width), "nearest")]
    side, width = vary(60), vary(2048, 128)
    networks["PSPNet", 8] = [
        AdaptivePooling(width, side, 2),
        AdaptivePooling(width, side, 6),
        Resize(width // 4, 6, side),
    ]
    return networks


def modern_entries(seed: int | None = None) -> list[Entry]:
    """A seed draws other sizes, from 0.6 to 1.4 times the real ones, on which nothing was tuned."""
    draws = random.Random(seed)

    def vary(size: int, multiple: int = 1) -> int:
        return size if seed is None else round(size * draws.uniform(0.6, 1.4) / multiple) * multiple

    return [
        entry
        for (name, batch), layers in _networks(vary).items()
        for entry in entries({name: layers}, (1, batch))
    ]
