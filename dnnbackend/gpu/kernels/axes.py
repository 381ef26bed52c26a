"""Builds `Axes` of prelude.cu, with which a kernel iterates over several strided operands."""

import math
from collections.abc import Sequence

from dnnbackend.runtime.spec import MAX_RANK, Shape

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


def axes_fields(axes: Sequence[Axis]) -> list[int]:
    """The fields of the C struct `Axes`, in order."""
    unused = [0] * (MAX_RANK - len(axes))
    fields = [item_count(axes), len(axes), *[size for size, _ in axes], *unused]
    for strides in zip(*(steps for _, steps in axes), strict=True):
        fields += [*strides, *unused]
    return fields
