"""Swaps `torch.nn` modules for subclasses that compute with dnnbackend."""

import collections
import logging
from typing import Any, SupportsIndex, TypeVar

from torch import nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from dnnbackend.torch import layers, subclasses, timm_layers

_Model = TypeVar("_Model", bound=nn.Module)
_Class = type[nn.Module]

log = logging.getLogger("dnnbackend")

_LAYERS: dict[_Class, type[layers.Layer]] = {}  # the mixin for each class that has its own
_CONVERTED: dict[_Class, _Class] = {}
_STOCK: dict[_Class, _Class] = {}
_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
_WEIGHT_HOOKS = WeightNorm, SpectralNorm, prune.BasePruningMethod  # they only compute a parameter
_NAMES_LOGGED = 3


def _derive(stock: _Class, *bases: type, **members: Any) -> _Class:
    new = type(stock.__name__, bases, {"__module__": __name__, **members})
    converted = _CONVERTED.setdefault(stock, new)
    _STOCK[converted] = stock
    return converted


def _define(layer: type[layers.Layer], *stock_classes: _Class, **members: Any) -> None:
    for stock in stock_classes:
        _LAYERS[stock] = layer
        globals()[stock.__name__] = _derive(stock, layer, stock, **members)  # where pickle looks


_define(layers.Convolution, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_define(layers.TransposedConvolution, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_define(layers.BatchNorm, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_define(layers.Pooling, nn.MaxPool1d, nn.AvgPool1d, SPATIAL_AXES=1)
_define(layers.Pooling, nn.MaxPool2d, nn.AvgPool2d, SPATIAL_AXES=2)
_define(layers.Pooling, nn.MaxPool3d, nn.AvgPool3d, SPATIAL_AXES=3)
_define(layers.Lrn, nn.LocalResponseNorm)
_define(layers.Recurrent, nn.RNN, nn.LSTM, nn.GRU)
_define(layers.Ctc, nn.CTCLoss)


# Classes


def _served_base(kind: _Class) -> tuple[_Class, type[layers.Layer]] | None:
    """The nearest of a class and its bases that has a mixin, with that mixin."""
    for base in kind.__mro__:
        if layer := _LAYERS.get(base) or timm_layers.layer_for(base):
            return base, layer
    return None


def _converted_class(kind: _Class) -> _Class:
    """The class itself, if it is not served."""
    if kind in _CONVERTED:
        return _CONVERTED[kind]
    if (served := _served_base(kind)) is None or subclasses.obstacle(kind, *served):
        return kind
    base, layer = served
    bases = (layer, kind) if kind is base else (kind, _converted_class(base))
    return _derive(kind, *bases, __reduce_ex__=_reduce)


def _reduce(module: nn.Module, protocol: SupportsIndex) -> tuple[Any, ...]:
    """Pickle cannot find a class that is made on demand, so this names the stock one."""
    stock = _STOCK.get(type(module))
    usual: Any = object.__reduce_ex__(module, 2)
    return (_blank_module, (stock,), *usual[2:]) if stock else tuple(usual)


def _blank_module(stock: _Class) -> nn.Module:
    """Pickles refer to this function by name."""
    return object.__new__(_converted_class(stock))


def _own_class(module: nn.Module) -> _Class:
    """`torch.nn.utils.parametrize` gives each module a subclass of its own, which this skips."""
    kind = type(module)
    return kind.__bases__[0] if kind.__module__ == parametrize.__name__ else kind


def _set_class(module: nn.Module, new: _Class) -> None:
    kind = type(module)
    is_parametrized = kind is not _own_class(module)
    module.__class__ = type(kind.__name__, (new,), dict(vars(kind))) if is_parametrized else new


# Modules


def _obstacle(module: nn.Module) -> str | None:
    """Why the module must be left alone."""
    kind = _own_class(module)
    if (served := _served_base(kind)) is None:
        return "dnnbackend has no such layer"
    base, layer = served
    if reason := subclasses.obstacle(kind, base, layer):
        return reason
    if "forward" in vars(module):
        return "its forward was replaced"
    hooks = (hook for name in _HOOKS for hook in getattr(module, name).values())
    if not all(isinstance(hook, _WEIGHT_HOOKS) for hook in hooks):
        return "it has hooks"
    needed = (name for name in dir(_converted_class(base)) if not hasattr(base, name))
    if name := next((name for name in needed if hasattr(module, name)), None):
        return f"it has an attribute {name} of its own"
    return None if layer.is_expressible(module) else "dnnbackend lacks one of its settings"


def _log(outcomes: dict[tuple[str, str | None], list[str]]) -> None:
    lines, counts = [], collections.Counter[bool]()
    for (kind, reason), names in sorted(outcomes.items(), key=lambda item: bool(item[0][1])):
        counts[bool(reason)] += len(names)
        shown = ", ".join(names[:_NAMES_LOGGED]) + ", ..." * (len(names) > _NAMES_LOGGED)
        what = f"{len(names)} {kind} ({shown})"
        lines.append(f"\n  left {what}: {reason}" if reason else f"\n  converted {what}")
    log.info("converted %d layers, and left %d%s", counts[False], counts[True], "".join(lines))


def convert(model: _Model) -> _Model:
    """Makes a model's supported modules compute with dnnbackend, in place.

    It converts convolutions, transposed convolutions, batch norm, max and average pooling,
    `LocalResponseNorm`, `RNN`, `LSTM`, `GRU` and `CTCLoss`. Only their classes change, so
    parameters, optimisers and `state_dict` keys stay as they are.

    It also converts those layers when they are parametrized, subclasses that keep the stock forward
    pass or add to `super().forward`, and timm's `BatchNormAct2d`, `Conv2dSame` and `LayerNorm2d`.
    Other subclasses, modules with hooks and modules with unsupported settings are left alone. The
    logger "dnnbackend" is told which and why, at INFO. A converted module falls back to PyTorch for
    a call that dnnbackend refuses.

    Args:
        model: Any module. It and all its submodules are considered.

    Returns:
        The same model.
    """
    outcomes = collections.defaultdict(list)
    for name, module in model.named_modules():
        kind = _own_class(module)
        reason = None if isinstance(module, layers.Layer) else _obstacle(module)
        if not (reason or isinstance(module, layers.Layer)):
            _set_class(module, _converted_class(kind))
        if stock := _STOCK.get(type(module)):
            module.__module__ = stock.__module__  # so that torch.fx finds the same leaves
        if _served_base(kind) or next(module.children(), None) is None:  # not a mere container
            outcomes[kind.__name__, reason].append(name or "the model")
    _log(outcomes)
    return model


def revert(model: _Model) -> _Model:
    """Undoes `convert`, in place. Parameters and buffers stay as they are.

    Use it before a tool that looks modules up by their exact type, such as quantization.

    Args:
        model: Any module. Submodules that are not converted are left alone.

    Returns:
        The same model.
    """
    for module in model.modules():
        if stock := _STOCK.get(_own_class(module)):
            _set_class(module, stock)
            vars(module).pop("__module__", None)
    return model
