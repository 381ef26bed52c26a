"""Swaps `torch.nn` modules for subclasses that compute with dnnbackend."""

from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from dnnbackend.torch import layers

_Model = TypeVar("_Model", bound=nn.Module)

_CONVERTED: dict[type[nn.Module], Any] = {}
_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"


def _define(layer: type[layers.Layer], *stock_classes: type[nn.Module], **members: Any) -> None:
    for stock in stock_classes:
        converted = type(stock.__name__, (layer, stock), {"__module__": __name__, **members})
        _CONVERTED[stock] = globals()[stock.__name__] = converted  # where pickle looks for it


_define(layers.Convolution, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_define(layers.TransposedConvolution, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_define(layers.BatchNorm, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_define(layers.Pooling, nn.MaxPool1d, nn.AvgPool1d, SPATIAL_AXES=1)
_define(layers.Pooling, nn.MaxPool2d, nn.AvgPool2d, SPATIAL_AXES=2)
_define(layers.Pooling, nn.MaxPool3d, nn.AvgPool3d, SPATIAL_AXES=3)
_define(layers.Lrn, nn.LocalResponseNorm)
_define(layers.Recurrent, nn.RNN, nn.LSTM, nn.GRU)
_define(layers.Ctc, nn.CTCLoss)
_STOCK = {converted: stock for stock, converted in _CONVERTED.items()}


def _is_customised(module: nn.Module) -> bool:
    return "forward" in vars(module) or any(getattr(module, hooks) for hooks in _HOOKS)


def convert(model: _Model) -> _Model:
    """Makes a model's supported modules compute with dnnbackend, in place.

    It converts convolutions, transposed convolutions, batch norm, max and average pooling,
    `LocalResponseNorm`, `RNN`, `LSTM`, `GRU` and `CTCLoss`. Only their classes change, so
    parameters, optimisers and `state_dict` keys stay as they are.

    Subclasses, modules with hooks and modules with unsupported settings are left alone. A converted
    module falls back to PyTorch for a call that dnnbackend refuses.

    Args:
        model: Any module. It and all its submodules are considered.

    Returns:
        The same model.
    """
    for module in model.modules():
        converted = _CONVERTED.get(type(module))
        if converted and converted.is_expressible(module) and not _is_customised(module):
            module.__class__ = converted
        if stock := _STOCK.get(type(module)):
            module.__module__ = stock.__module__  # so that torch.fx treats it as a leaf
    return model


def _stock_class(kind: type[nn.Module]) -> type[nn.Module]:
    if kind in _STOCK:
        return _STOCK[kind]
    # torch.nn.utils.parametrize gives each module a subclass of its own.
    if kind.__module__ == parametrize.__name__ and kind.__base__ in _STOCK:
        return type(kind.__name__, (_STOCK[kind.__base__],), dict(vars(kind)))
    return kind


def revert(model: _Model) -> _Model:
    """Undoes `convert`, in place. Parameters and buffers stay as they are.

    Use it before a tool that looks modules up by their exact type, such as quantization.

    Args:
        model: Any module. Submodules that are not converted are left alone.

    Returns:
        The same model.
    """
    for module in model.modules():
        if (stock := _stock_class(type(module))) is not type(module):
            module.__class__ = stock
            vars(module).pop("__module__", None)
    return model
