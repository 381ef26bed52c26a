"""Takes a function's results out of their tuples, lists and dicts, and puts others back."""

from collections.abc import Callable, Iterator
from typing import Any

Nesting = Callable[[Iterator[Any]], Any]  # it takes the new results, in order


def is_leaf(value: object) -> bool:
    return not isinstance(value, tuple | list | dict)


def flattened(value: Any) -> tuple[list[Any], Nesting]:
    if value is None:
        return [], lambda results: None
    if is_leaf(value):
        return [value], next
    parts = [flattened(each) for each in (value.values() if isinstance(value, dict) else value)]
    nestings, kind = [nesting for _, nesting in parts], type(value)
    keys = list(value) if isinstance(value, dict) else None
    make = getattr(kind, "_make", kind)  # a named tuple's takes one iterable, as the others do

    def nest(results: Iterator[Any]) -> Any:
        entries = [nesting(results) for nesting in nestings]
        return make(entries) if keys is None else dict(zip(keys, entries, strict=True))

    return [leaf for leaves, _ in parts for leaf in leaves], nest
