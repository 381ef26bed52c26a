"""Describes public names as plain data, and says how two descriptions are incompatible."""

import ast
import enum
import inspect
from inspect import Parameter

import attrs
import numpy as np

_POSITIONAL = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
_VARIADIC = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD


class _Source(str):
    """Prints without quotes in a signature."""

    __repr__ = str.__str__


def source_of(value):
    """A default as a Python expression that is the same in every process."""
    if isinstance(value, enum.StrEnum):
        return repr(value.value)
    if isinstance(value, attrs.Factory) and not value.takes_self:
        return source_of(value.factory())
    if isinstance(value, set | frozenset):
        return f"set([{', '.join(sorted(map(source_of, value)))}])"
    if isinstance(value, np.dtype):
        return repr(value.name)
    if isinstance(value, tuple):
        return repr(tuple(_Source(source_of(each)) for each in value))
    if attrs.has(type(value)):
        return f"{type(value).__name__}(...)"
    return repr(value) if isinstance(value, int | float | str | list | dict | None) else "..."


def parameters_of(function):
    """As in a `def`, without `self` and annotations."""
    parameters = [
        Parameter(
            each.name,
            each.kind,
            default=each.empty if each.default is each.empty else _Source(source_of(each.default)),
        )
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(parameters))[1:-1]


def fields_of(kind):
    """The fields of an attrs class, written like keyword parameters."""
    fields = (
        each.name if each.default is attrs.NOTHING else f"{each.name}={source_of(each.default)}"
        for each in attrs.fields(kind)
        if not each.name.startswith("_")
    )
    return ", ".join(["*", *fields])


def _parse(text):
    """The parameters in `text` by name. Each default is its source."""
    tree = ast.parse(f"def function({text}): pass").body[0].args
    positional = [(each, Parameter.POSITIONAL_ONLY) for each in tree.posonlyargs]
    positional += [(each, Parameter.POSITIONAL_OR_KEYWORD) for each in tree.args]
    defaults = [None] * (len(positional) - len(tree.defaults)) + tree.defaults + tree.kw_defaults
    named = positional + [(each, Parameter.KEYWORD_ONLY) for each in tree.kwonlyargs]
    parameters = {
        each.arg: Parameter(
            each.arg, kind, default=ast.unparse(value) if value else Parameter.empty
        )
        for (each, kind), value in zip(named, defaults, strict=True)
    }
    if tree.vararg:
        parameters["*args"] = Parameter("args", Parameter.VAR_POSITIONAL)
    if tree.kwarg:
        parameters["**kwargs"] = Parameter("kwargs", Parameter.VAR_KEYWORD)
    return parameters


def incompatibilities(old_text, new_text):
    """Yields each way in which a call that suited the old parameters could break."""
    old, new = _parse(old_text), _parse(new_text)
    positions = [name for name, each in new.items() if each.kind in _POSITIONAL]
    matched = set()
    for index, (name, before) in enumerate(old.items()):
        at_index = positions[index] if index < len(positions) else None
        # Callers never see the name of a positional-only parameter.
        current = at_index if before.kind == Parameter.POSITIONAL_ONLY else name
        if current not in new:
            yield f"lost the parameter {name}"
            continue
        matched.add(current)
        after = new[current]
        if before.kind in _POSITIONAL and current != at_index:
            yield f"moved the parameter {name}"
        if after.kind == Parameter.POSITIONAL_ONLY and before.kind != after.kind:
            yield f"no longer takes {name} by keyword"
        if before.default is not Parameter.empty and after.default != before.default:
            yield f"changed the default of {name}, which was {before.default}"
    for name, each in new.items():
        if name not in matched and each.default is Parameter.empty and each.kind not in _VARIADIC:
            yield f"requires the new parameter {name}"
