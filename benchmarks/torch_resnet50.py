"""ResNet-50 as PyTorch users write it: the peer in benchmarks, and an oracle in tests."""

import numpy as np
import torch
from torch import nn

Weights = dict[str, np.ndarray]


class _Layer(nn.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        self.normalization = nn.BatchNorm2d(outputs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.normalization(self.convolution(x))


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.shortcut = _Layer(inputs, 4 * width, 1, stride) if inputs != 4 * width else None
        self.layer = nn.ModuleList(
            [_Layer(inputs, width, 1), _Layer(width, width, 3, stride), _Layer(width, 4 * width, 1)]
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        reduce, middle, expand = self.layer
        y = expand(middle(reduce(x).relu_()).relu_())
        return y.add_(x if self.shortcut is None else self.shortcut(x)).relu_()


class TorchResNet50(nn.Module):
    def __init__(self, weights: Weights | None = None) -> None:
        super().__init__()
        self.stem, self.head = _Layer(3, 64, 7, 2), nn.Linear(2048, 1000)
        self.blocks = nn.Sequential()
        # The modules, keyed by their names in the checkpoint.
        self.parts: dict[str, nn.Module] = {
            "resnet.embedder.embedder": self.stem,
            "classifier.1": self.head,
        }
        inputs = 64
        for stage, depth in enumerate([3, 4, 6, 3]):
            for index in range(depth):
                block = _Bottleneck(inputs, 64 << stage, 2 if stage and not index else 1)
                self.parts[f"resnet.encoder.stages.{stage}.layers.{index}"] = block
                self.blocks.append(block)
                inputs = 256 << stage
        if weights:
            for name, array in self.arrays().items():
                array[...] = weights[name]
        self.eval()

    def arrays(self) -> Weights:
        """Views of the parameters, by the checkpoint's names."""
        return {
            f"{prefix}.{name}": tensor.numpy()
            for prefix, part in self.parts.items()
            for name, tensor in part.state_dict().items()
        }

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.blocks(nn.functional.max_pool2d(self.stem(x).relu_(), 3, 2, 1))
        return self.head(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


def random_weights() -> Weights:
    torch.manual_seed(0)
    return TorchResNet50().arrays()
