"""Takes a function's results out of their tuples, lists and dicts, and puts others back."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dnnbackend.arguments import abridged
from dnnbackend.errors import InvalidArgumentError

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


def matched(given: Any, nesting: Nesting, count: int) -> list[Any]:
    """What `out=` has for each result. It is nested as the results are, or else is a flat list."""
    flat = [given] if is_leaf(given) else given
    if not isinstance(flat, dict) and len(flat) == count and all(map(is_leaf, flat)):
        return list(flat)

    def entries(given: Any, pattern: Any) -> Iterator[Any]:
        if given is None:
            yield from (None for _ in flattened(pattern)[0])
        elif pattern is not None and is_leaf(pattern) and is_leaf(given):
            yield given
        elif is_leaf(pattern) or is_leaf(given) or set(_keys(given)) != set(_keys(pattern)):
            raise InvalidArgumentError(
                f"out must hold a tensor or None for each of the {count} result(s), in a flat "
                f"list or in the form {abridged(nesting(iter(range(count))))}"
            )
        else:
            for key in _keys(pattern):
                yield from entries(given[key], pattern[key])

    return list(entries(given, nesting(iter(range(count)))))


def _keys(container: Any) -> Iterable[Any]:
    return container if isinstance(container, dict) else range(len(container))
