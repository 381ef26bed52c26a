"""The forward passes of timm's layers that call `torch.nn.functional`, and not their base's.

timm is not imported. A layer is known by its name, and by the names that its forward pass uses, so
that a version of it which does anything more is left alone.
"""

from typing import Any

from torch import Tensor

from dnnbackend.torch import layers
from dnnbackend.torch.convolution import convolve
from dnnbackend.torch.sample_norms import layer_norm
from dnnbackend.torch.tensors import autocast_to_wide


class BatchNormAct(layers.BatchNorm):
    def forward(self: Any, x: Tensor) -> Any:
        if (y := self._replayed(x)) is not None:
            return self._activate(y)
        if not self._can_normalise(x, 4):
            return self._stock_forward(x)
        return self._ours_or_stock(self._learn, x, then=self._activate)

    def _activate(self: Any, y: Tensor) -> Any:
        return self.act(self.drop(y))


class SameConvolution(layers.Convolution):
    def forward(self: Any, x: Tensor) -> Any:
        if (y := self._replayed(x)) is not None:
            return y
        if not layers.can_run(self, x, 4):
            return self._stock_forward(x)
        return self._ours_or_stock(self._learn, x)

    def _compute(self: Any, x: Tensor) -> Tensor:
        return convolve(x, self.weight, self.bias, self.stride, "same", self.dilation, self.groups)


class ChannelNorm(layers.Layer):
    def is_expressible(self: Any) -> bool:
        return not getattr(self, "_fast_norm", False)  # which has rules of its own for autocast

    def forward(self: Any, x: Tensor) -> Any:
        if not layers.can_run(self, x, 4):
            return self._stock_forward(x)
        return self._ours_or_stock(self._normalise, x)

    def _normalise(self: Any, x: Tensor) -> Tensor:
        weight, bias = (
            each if each is None else autocast_to_wide(each) for each in (self.weight, self.bias)
        )
        rows = autocast_to_wide(x.permute(0, 2, 3, 1))
        return layer_norm(rows, self.normalized_shape, weight, bias, self.eps).permute(0, 3, 1, 2)


_KNOWN: dict[str, tuple[type[layers.Layer], str]] = {
    "timm.layers.norm_act.BatchNormAct2d": (
        BatchNormAct,
        "_assert ndim momentum training track_running_stats num_batches_tracked add_ float "
        "running_mean running_var F batch_norm weight bias eps drop act",
    ),
    "timm.layers.conv2d_same.Conv2dSame": (
        SameConvolution,
        "conv2d_same weight bias stride padding dilation groups",
    ),
    "timm.layers.norm.LayerNorm2d": (
        ChannelNorm,
        "permute _fast_norm fast_layer_norm normalized_shape weight bias eps F layer_norm",
    ),
}


def layer_for(kind: type[Any]) -> type[layers.Layer] | None:
    """The mixin that serves this very class, if it is one of timm's that we know."""
    layer, names = _KNOWN.get(f"{kind.__module__}.{kind.__qualname__}", (None, ""))
    code = getattr(kind.forward, "__code__", None) if layer else None
    return layer if code and set(code.co_names) == set(names.split()) else None
