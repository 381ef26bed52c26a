"""Checks of plain Python arguments, whose errors name the argument and the cause."""

import difflib
import math
import numbers
from collections.abc import Iterable
from enum import StrEnum
from typing import Any, TypeVar

import attrs
import numpy

from dnnbackend.errors import InvalidArgumentError

_Choice = TypeVar("_Choice", bound=StrEnum)
_Kind = TypeVar("_Kind")


def suggest(word: object, choices: Iterable[str]) -> str:
    """The end of an error message: the nearest valid choice, or all of them."""
    names = {str(choice).lower(): str(choice) for choice in choices}
    nearest = difflib.get_close_matches(str(word).lower(), names, n=1)
    listed = f"choose from {', '.join(names.values())}"
    return f"did you mean {names[nearest[0]]!r}? ({listed})" if nearest else listed


def as_choice(name: str, value: object, kind: type[_Choice]) -> _Choice:
    if isinstance(value, str) and value in kind._value2member_map_:
        return kind(value)
    raise InvalidArgumentError(f"{name} cannot be {value!r}; {suggest(value, kind)}")


def as_int(name: str, value: object, minimum: int | None = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, int | numpy.integer):
        raise InvalidArgumentError(f"{name} must be an integer, not {value!r}")
    if minimum is not None and int(value) < minimum:
        raise InvalidArgumentError(f"{name} must be at least {minimum}, not {value}")
    return int(value)


def is_sequence(value: object) -> bool:
    return isinstance(value, tuple | list | range) or (
        isinstance(value, numpy.ndarray) and value.ndim > 0
    )


def as_ints(name: str, values: Any, minimum: int | None = 0) -> tuple[int, ...]:
    if type(values) is tuple and set(map(type, values)) == {int}:  # the usual case, checked quickly
        if minimum is None or min(values) >= minimum:
            return values
    elif not is_sequence(values):
        raise InvalidArgumentError(f"{name} must be a sequence of integers, not {values!r}")
    entry = f"each entry of {name}"
    return tuple([as_int(entry, value, minimum) for value in values])


def as_real(name: str, value: Any) -> float:
    """Any real number, infinities and NaN too."""
    if isinstance(value, bool) or not isinstance(value, float | numbers.Real):
        raise InvalidArgumentError(f"{name} must be a real number, not {value!r}")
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
    raise InvalidArgumentError(f"{name} must be True or False, not {value!r}")


def as_instance(name: str, value: object, kind: type[_Kind]) -> _Kind:
    if isinstance(value, kind):
        return value
    raise InvalidArgumentError(
        f"{name} must be of type {kind.__name__}, not {type(value).__name__}"
    )


def checked(check: Any, *limits: object, default: object = attrs.NOTHING) -> Any:
    """An attrs field whose value goes through `check(field name, value, *limits)`."""

    def convert(value: Any, field: Any) -> Any:
        return check(field.name, value, *limits)

    return attrs.field(default=default, converter=attrs.Converter(convert, takes_field=True))
