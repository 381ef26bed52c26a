"""Whether a subclass can stand on a converted base, and still compute what it did.

Its own code stays as it is. Only what `super().forward` reaches is ours.
"""

import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

from dnnbackend.torch import layers

# No stock forward pass calls these.
_FREE_TO_OVERRIDE = frozenset(
    {
        *("forward", "train", "extra_repr", "reset_parameters", "reset_running_stats"),
        *("__init__", "__repr__", "__setstate__", "_load_from_state_dict", "_save_to_state_dict"),
    }
)


def _overridden(kind: type[Any], base: type[nn.Module]) -> Iterator[str]:
    for name in vars(kind).keys() - _FREE_TO_OVERRIDE - {"__dict__", "__weakref__"}:
        if hasattr(inspect.getattr_static(base, name, None), "__get__"):  # a method or a property
            yield name


def _forward_obstacle(forward: Any, layer: type[layers.Layer]) -> str | None:
    code = getattr(inspect.unwrap(forward), "__code__", None)
    names = set(code.co_names if code else ())
    if not names >= {"super", "forward"}:
        return "its forward does not call super().forward"
    if names & {"type", "__class__"}:  # as `super(type(self), self)` would never end
        return "its forward depends on its exact class"
    if layer is layers.Recurrent:  # PyTorch's reads a private list, which some subclasses replace
        return "its forward may replace the recurrent weights"
    return None


def obstacle(kind: type[nn.Module], base: type[nn.Module], layer: type[layers.Layer]) -> str | None:
    """Why `kind` must be left alone, though `layer` serves its `base`."""
    above = kind.__mro__[: kind.__mro__.index(base)]
    if type(kind) is not type or any(
        "__init_subclass__" in vars(each) for each in kind.__mro__[:-1]
    ):
        return "its class keeps track of its subclasses"
    for each in above:
        if each.__module__.startswith("torch."):  # lazy and quantized layers change their class
            return "PyTorch finds it by its exact class"
        if name := min(_overridden(each, base), default=None):
            return f"it overrides {name}"
        if "forward" in vars(each) and (reason := _forward_obstacle(vars(each)["forward"], layer)):
            return reason
    return None
