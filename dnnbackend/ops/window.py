"""The geometry that convolution and pooling share: per-axis settings and padding."""

from collections.abc import Sequence
from typing import Any, TypeVar

from dnnbackend.arguments import abridged, as_int, entries, is_sequence
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.features import Feature
from dnnbackend.runtime.spec import Shape

PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]
Pads = tuple[tuple[int, int], ...]

_MAX_DISTANCE = 2**40
_Setting = TypeVar("_Setting")


def as_distance(name: str, value: Any, minimum: int = 1) -> int:
    """Bounded, so that no sum or product of positions overflows 64 bits in a kernel."""
    if (distance := as_int(name, value, minimum)) > _MAX_DISTANCE:
        raise InvalidArgumentError(f"{name} must be at most 2**40, not {distance}")
    return distance


def as_per_axis(name: str, value: Any) -> int | Shape:
    return (
        tuple(as_distance(name, each) for each in entries(name, value))
        if is_sequence(value)
        else as_distance(name, value)
    )


def _as_pad(name: str, value: Any) -> int | Shape:
    if not is_sequence(value):
        return as_distance(name, value, 0)
    if len(entries(name, value)) != 2:
        raise InvalidArgumentError(
            f"{name} takes an int or (before, after) per axis, not {abridged(value)}"
        )
    return tuple(as_distance(name, each, 0) for each in value)


def as_amounts(name: str, value: Any) -> Padding:
    """An int, or an int or a pair for each axis."""
    if is_sequence(value):
        return tuple(_as_pad(name, each) for each in entries(name, value))
    return as_distance(name, value, 0)


def as_padding(name: str, value: Any) -> Padding:
    if not isinstance(value, str):
        return as_amounts(name, value)
    if value.lower() not in ("same", "valid"):
        raise InvalidArgumentError(
            f"{name} must be numbers, 'same' or 'valid', not {abridged(value)}"
        )
    return value.lower()


def per_axis(name: str, value: _Setting | Sequence[_Setting], axes: int) -> tuple[_Setting, ...]:
    if not isinstance(value, Sequence):
        return (value,) * axes
    if len(value) != axes:
        raise InvalidArgumentError(
            f"{name} {value} needs one entry for each of {axes} spatial axes"
        )
    return tuple(value)


def pairs(name: str, amounts: Any, axes: int) -> Pads:
    return tuple(
        (each, each) if isinstance(each, int) else each for each in per_axis(name, amounts, axes)
    )


def resolve_padding(padding: Padding, sizes: Shape, reach: Shape, stride: Shape) -> Pads:
    """(before, after) for each axis, for windows that cover `reach` elements."""
    if padding != "same":
        return pairs("padding", 0 if padding == "valid" else padding, len(sizes))
    totals = [
        max((size - 1) // step * step + covered - size, 0)
        for size, covered, step in zip(sizes, reach, stride, strict=True)
    ]
    return tuple((total // 2, total - total // 2) for total in totals)


def padded_sizes(sizes: Shape, pads: Pads) -> Shape:
    return tuple(size + sum(pad) for size, pad in zip(sizes, pads, strict=True))


def interior(sizes: Shape, pads: Pads) -> tuple[slice, ...]:
    """The index of a tensor with these spatial sizes within its padded copy."""
    inner = (slice(before, before + size) for size, (before, _) in zip(sizes, pads, strict=True))
    return (slice(None), slice(None), *inner)


def window_features(pads: Pads, stride: Shape) -> dict[Feature, bool]:
    return {
        Feature.PADDING: any(before or after for before, after in pads),
        Feature.ASYMMETRIC: any(before != after for before, after in pads),
        Feature.STRIDE: any(step > 1 for step in stride),
    }
