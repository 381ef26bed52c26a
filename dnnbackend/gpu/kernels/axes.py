"""Builds `Axes` of prelude.cu, with which a kernel iterates over several strided operands."""

import math
from collections.abc import Iterable, Mapping, Sequence

from dnnbackend.runtime.spec import MAX_RANK, Shape, TensorSpec

Axis = tuple[int, Shape]  # a size, and each operand's stride


def merged_axes(shape: Shape, strides: Sequence[Shape]) -> list[Axis]:
    """The axes in the first operand's memory order, innermost first, merged where contiguous."""
    axes = [(size, steps) for size, *steps in zip(shape, *strides, strict=True) if size > 1]
    merged: list[Axis] = []
    for size, steps in sorted(axes, key=lambda axis: abs(axis[1][0])):
        if merged and steps == [merged[-1][0] * step for step in merged[-1][1]]:
            merged[-1] = (merged[-1][0] * size, merged[-1][1])
        else:
            merged.append((size, tuple(steps)))
    return merged or [(1, (0,) * len(strides))]


def item_count(axes: Sequence[Axis]) -> int:
    return math.prod(size for size, _ in axes)


def power_of_two(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


def widest_vector(limit: int, axes: Sequence[Axis], specs: Mapping[int, TensorSpec]) -> int:
    """How many elements along the first axis, up to `limit`, one access can move.

    `specs` has the operands that are accessed so, by their position in the axes' strides.
    """
    (size, inner), *outer = axes
    if not all(spec.aligned and inner[at] == 1 for at, spec in specs.items()):
        return 1
    return math.gcd(limit, size, *(steps[at] for _, steps in outer for at in specs))


def vector_width(specs: Iterable[TensorSpec], axis: int, most: int) -> int:
    """How many elements along an axis, up to `most`, one access can move in each of the specs."""
    for spec in specs:
        if not (spec.aligned and spec.shape[axis] > 1 and spec.strides[axis] == 1):
            return 1
        steps = [step for size, step in zip(spec.shape, spec.strides, strict=True) if size > 1]
        steps.remove(1)
        most = math.gcd(most, spec.shape[axis], *steps)
    return most


def in_vectors(axes: Sequence[Axis], lanes: int) -> list[Axis]:
    """The same axes, with the first one counted in vectors of `lanes` elements."""
    (size, inner), *outer = axes
    return [(size // lanes, tuple(step * lanes for step in inner)), *outer]


def radix_fields(size: int) -> list[int]:
    """The fields of the C struct `Radix`. Its quotients are exact for items under 2**31."""
    shift = 31 + (size - 1).bit_length()
    return [size, shift << 32 | -(-(1 << shift) // size)]


def axes_fields(axes: Sequence[Axis], room: int = MAX_RANK) -> list[int]:
    """The fields of the C struct `Axes`, in order. `room` is its FIXED_RANK, if it has one."""
    unused = [(1, (0,) * len(axes[0][1]))] * (room - len(axes))
    fields = [item_count(axes), len(axes)]
    for size, steps in [*axes, *unused]:
        fields += [*radix_fields(size), *steps]
    return fields
