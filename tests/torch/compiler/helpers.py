import pytest

from tests.frameworks import NO_TORCH

torch = pytest.importorskip("torch", reason=NO_TORCH)

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

import dnnbackend.torch as ours  # noqa: E402

__all__ = ["Block", "F", "assert_same", "compiled", "nn", "ours", "torch"]


def compiled(model, freeze=False, **settings):
    return torch.compile(model, backend="dnnbackend", options={"freeze": freeze}, **settings)


def assert_same(got, want, **tolerances):
    """In values, types and strides. The stride of an axis of one element means nothing."""
    torch.testing.assert_close(got, want, equal_nan=True, **tolerances)
    assert list(map(_strides, tree_leaves(got))) == list(map(_strides, tree_leaves(want)))


def _strides(x):
    axes = zip(x.shape, x.stride(), strict=True) if isinstance(x, torch.Tensor) else ()
    return [step for size, step in axes if size > 1 and x.numel()]


class Block(nn.Module):
    def __init__(self, place="cpu"):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)
        for each in self.norm.weight, self.norm.running_mean, self.norm.running_var:
            nn.init.uniform_(each, 0.5, 1.5)
        self.to(place).eval()

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += x
        return y.relu_()
