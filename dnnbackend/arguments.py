"""Validates plain Python arguments. Each error names the argument and the cause."""

import difflib
import math
import numbers
import reprlib
from collections.abc import Iterable
from enum import StrEnum
from typing import Any, TypeVar

import attrs
import numpy

from dnnbackend.errors import InvalidArgumentError

_Choice = TypeVar("_Choice", bound=StrEnum)
_Kind = TypeVar("_Kind")

MOST_ENTRIES = 64  # the longest shape or per-axis setting that is accepted
_INT_BITS = 256


class _ShortRepr(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxtuple, self.maxlist = 3, 10, 10
        self.maxstring = self.maxother = 200

    def repr_int(self, x: int, level: int) -> str:
        bits = x.bit_length()  # Python refuses to convert a very long integer to text
        return f"<an integer of {bits:,} bits>" if bits > _INT_BITS else super().repr_int(x, level)


abridged = _ShortRepr().repr  # a `repr` for messages, short even for huge or nested values


def misspelling_of(word: str, choices: Iterable[str], likeness: float = 0.65) -> str | None:
    """The choice that `word` is so close to that it is probably a mistake for it."""
    return next(iter(difflib.get_close_matches(word[:200], list(choices), 1, likeness)), None)


def suggest(word: object, choices: Iterable[str]) -> str:
    """A hint for an error message: the closest valid choice, if any, and the list of choices."""
    names = {str(choice).lower(): str(choice) for choice in choices}
    text = word if isinstance(word, str) else abridged(word)
    nearest = difflib.get_close_matches(text[:200].lower(), names, n=1)
    listed = f"choose from {', '.join(names.values())}"
    return f"did you mean {names[nearest[0]]!r}? ({listed})" if nearest else listed


def as_choice(name: str, value: object, kind: type[_Choice]) -> _Choice:
    if isinstance(value, str) and value in kind._value2member_map_:
        return kind(value)
    raise InvalidArgumentError(f"{name} cannot be {abridged(value)}; {suggest(value, kind)}")


def as_int(name: str, value: object, minimum: int | None = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, int | numpy.integer):
        raise InvalidArgumentError(f"{name} must be an integer, not {abridged(value)}")
    if (number := int(value)).bit_length() > _INT_BITS:
        raise InvalidArgumentError(f"{name} is far too large: {abridged(number)}")
    if minimum is not None and number < minimum:
        raise InvalidArgumentError(f"{name} must be at least {minimum}, not {value}")
    return number


def is_sequence(value: object) -> bool:
    return isinstance(value, tuple | list | range) or (
        isinstance(value, numpy.ndarray) and value.ndim > 0
    )


def entries(name: str, values: Any) -> tuple[Any, ...]:
    """Converts a sequence to a tuple. A long one, such as a huge `range`, is refused unread."""
    if len(first := values[: MOST_ENTRIES + 1]) > MOST_ENTRIES:
        raise InvalidArgumentError(f"{name} has more than {MOST_ENTRIES} entries")
    return tuple(first)


def as_ints(name: str, values: Any, minimum: int | None = 0) -> tuple[int, ...]:
    if not is_sequence(values):
        raise InvalidArgumentError(f"{name} must be a sequence of integers, not {abridged(values)}")
    given = entries(name, values)
    # Fast path: plain integers that are in range.
    if set(map(type, given)) == {int} and (minimum or 0) <= min(given) and max(given) < 2**63:
        return given
    entry = f"each entry of {name}"
    return tuple([as_int(entry, value, minimum) for value in given])


def hashable(name: str, value: Any, minimum: int | None = 1) -> Any:
    """Checks any sequence early: the plan cache cannot tell `(True,)` or `(1.0,)` from `(1,)`."""
    return as_ints(name, value, minimum) if is_sequence(value) else value


def as_axis(name: str, value: object, tensor: str, shape: tuple[int, ...]) -> int:
    """An axis of `shape`, counted from the start. A negative one counts from the end."""
    if not -len(shape) <= (axis := as_int(name, value, None)) < len(shape):
        raise InvalidArgumentError(f"{name} {axis} is outside {tensor}, which is {shape}")
    return axis % len(shape)


def as_axes(name: str, values: Any, tensor: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """One axis, or a sequence of different ones, each as from `as_axis`."""
    given = as_ints(name, values, None) if is_sequence(values) else (as_int(name, values, None),)
    axes = tuple(as_axis(f"{name} {given}: axis", each, tensor, shape) for each in given)
    if len(set(axes)) < len(axes):
        raise InvalidArgumentError(f"{name} {given} names an axis of {tensor} twice")
    return axes


def as_real(name: str, value: Any) -> float:
    """Converts a real number to a float. Infinities and NaN are accepted."""
    if isinstance(value, bool) or not isinstance(value, float | numbers.Real):
        raise InvalidArgumentError(f"{name} must be a real number, not {abridged(value)}")
    try:
        return float(value)
    except OverflowError:
        raise InvalidArgumentError(f"{name} is too large for a float") from None


def as_finite(
    name: str, value: object, minimum: float = -math.inf, maximum: float = math.inf
) -> float:
    number = value if type(value) is float else as_real(name, value)
    if not math.isfinite(number):
        raise InvalidArgumentError(f"{name} must be finite, not {number}")
    if not minimum <= number <= maximum:
        limit = f"at least {minimum}" if number < minimum else f"at most {maximum}"
        raise InvalidArgumentError(f"{name} must be {limit}, not {number}")
    return number


def as_flag(name: str, value: object) -> bool:
    if isinstance(value, bool | numpy.bool_):
        return bool(value)
    raise InvalidArgumentError(f"{name} must be True or False, not {abridged(value)}")


def as_instance(name: str, value: object, kind: type[_Kind]) -> _Kind:
    if isinstance(value, kind):
        return value
    raise InvalidArgumentError(
        f"{name} must be of type {kind.__name__}, not {type(value).__name__}"
    )


def as_function(name: str, value: _Kind) -> _Kind:
    if callable(value):
        return value
    raise InvalidArgumentError(f"{name} must be a function, not {abridged(value)}")


def checked(check: Any, *limits: object, default: object = attrs.NOTHING) -> Any:
    """An attrs field whose value goes through `check(field name, value, *limits)`."""

    def convert(value: Any, field: Any) -> Any:
        return check(field.name, value, *limits)

    return attrs.field(default=default, converter=attrs.Converter(convert, takes_field=True))
