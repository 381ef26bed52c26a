"""Max and average pooling."""

import math
import weakref
from collections.abc import Mapping
from enum import StrEnum
from typing import Any, ClassVar, NamedTuple

import attrs

from dnnbackend.arguments import as_choice, as_flag, as_instance, as_ints, checked
from dnnbackend.errors import InvalidArgumentError, UnsupportedError
from dnnbackend.ops.problem import (
    INDEX_LIMIT,
    Feature,
    Problem,
    Signature,
    check_image,
    check_operand,
    required,
    signature,
)
from dnnbackend.ops.window import (
    Padding,
    Pads,
    PerAxis,
    as_padding,
    as_per_axis,
    per_axis,
    resolve_padding,
    window_features,
)
from dnnbackend.runtime.dtypes import int32
from dnnbackend.runtime.spec import Shape, TensorSpec
from dnnbackend.runtime.tensor import Tensor


class PoolingMode(StrEnum):
    MAX = "max"
    AVERAGE = "average"  # leaves padding out of the divisor
    AVERAGE_INCLUSIVE = "average_inclusive"


def _as_stride(name: str, value: Any) -> PerAxis | None:
    return None if value is None else as_per_axis(name, value)


@attrs.frozen(cache_hash=True)
class PoolingDescriptor:
    """`stride` defaults to the window. `padding` is written as for a convolution."""

    mode: PoolingMode | str = checked(as_choice, PoolingMode)
    window: PerAxis = checked(as_per_axis)
    stride: PerAxis | None = checked(_as_stride, default=None)
    padding: Padding = checked(as_padding, default=0)
    ceil_mode: bool = checked(as_flag, default=False)

    def output_shape(self, x_shape: Shape) -> Shape:
        return _resolve(self, as_ints("x_shape", x_shape))[1]


class ResolvedPooling(PoolingDescriptor):
    """A descriptor as backends see it. `ceil_mode` is set only where it adds a window."""

    __slots__ = ()
    mode: PoolingMode
    window: Shape
    stride: Shape
    padding: Pads


def _window_count(size: int, window: int, step: int, pad: tuple[int, int], ceil: bool) -> int:
    count = (size + sum(pad) - window + (step - 1 if ceil else 0)) // step + 1
    starts_in_end_padding = (count - 1) * step >= size + pad[0]
    return count - starts_in_end_padding


def _resolve(pooling: PoolingDescriptor, x: Shape) -> tuple[ResolvedPooling, Shape]:
    as_instance("pooling", pooling, PoolingDescriptor)
    check_image("x", x)
    window = per_axis("window", pooling.window, len(x) - 2)
    stride = window if pooling.stride is None else per_axis("stride", pooling.stride, len(x) - 2)
    pads = resolve_padding(pooling.padding, x[2:], window, stride)
    if any(max(pad) >= size for pad, size in zip(pads, window, strict=True)):
        raise InvalidArgumentError(f"padding {pads} must be smaller than the window {window}")
    axes = list(zip(x[2:], window, stride, pads, strict=True))
    sizes = [_window_count(*axis, pooling.ceil_mode) for axis in axes]
    if min(sizes) < 1:
        raise InvalidArgumentError(f"window {window} is larger than x {x} with padding {pads}")
    overhangs = sizes != [_window_count(*axis, False) for axis in axes]
    return ResolvedPooling(pooling.mode, window, stride, pads, overhangs), (*x[:2], *sizes)


class PoolingResult(NamedTuple):
    y: Tensor
    reserve: Tensor | None  # opaque; an average needs none


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class PoolingProblem(Problem):
    """`indices`, for max pooling only, is the reserve: int32 in the shape of `y`.

    Each is the row-major position of a window's first maximum among the spatial axes of `x`.
    """

    FAMILY = "pooling"
    SIGNATURES: ClassVar[dict[str, Signature]] = {
        "forward": signature("pool", "x", "y"),
        "training": signature("pool_training", "x", "y indices", PoolingResult),
        "backward": signature("pool_backward", "x y dy indices", "dx"),
    }

    x: TensorSpec
    y: TensorSpec
    indices: TensorSpec | None = None
    dy: TensorSpec | None = None
    dx: TensorSpec | None = None
    pooling: ResolvedPooling

    @property
    def lacks_indices(self) -> bool:
        """Whether this is a backward pass that must find the maxima again."""
        is_max = self.pooling.mode == PoolingMode.MAX
        return is_max and self.kind == "backward" and self.indices is None

    def _options(self) -> Mapping[Feature, bool]:
        return {
            **window_features(self.pooling.padding, self.pooling.stride),
            Feature.CEIL_MODE: self.pooling.ceil_mode,
            Feature.INDICES: self.indices is not None,
        }

    @property
    def flops(self) -> int:
        return self.y.size * math.prod(self.pooling.window)


def pool(x: TensorSpec | None, pooling: PoolingDescriptor) -> PoolingProblem:
    x = required("x", x)
    resolved, shape = _resolve(pooling, x.shape)
    return PoolingProblem(x=x, y=x.like(shape), pooling=resolved)


def pool_training(x: TensorSpec | None, pooling: PoolingDescriptor) -> PoolingProblem:
    problem = pool(x, pooling)
    if problem.pooling.mode != PoolingMode.MAX:
        return attrs.evolve(problem, kind="training")
    if math.prod(problem.x.shape[2:]) >= INDEX_LIMIT:
        raise UnsupportedError(f"int32 indices cannot count the positions of x {problem.x.shape}")
    return attrs.evolve(problem, kind="training", indices=problem.y.like(dtype=int32))


# The forward pass of each reserve that `pool_training` returned.
_origins: weakref.WeakKeyDictionary[Tensor, tuple[Shape, PoolingDescriptor]] = (
    weakref.WeakKeyDictionary()
)


def remember_origin(reserve: Tensor, x: Any, pooling: PoolingDescriptor) -> None:
    _origins[reserve] = tuple(x.shape), pooling


def check_origin(reserve: object, x: Any, pooling: PoolingDescriptor) -> None:
    """Another forward's reserve may well have the right shape."""
    origin = _origins.get(reserve) if isinstance(reserve, Tensor) else None
    if origin is None or origin == (shape := tuple(getattr(x, "shape", origin[0])), pooling):
        return
    if shape != origin[0] or _resolve(pooling, shape) != _resolve(origin[1], shape):
        raise InvalidArgumentError(
            f"reserve is from another forward pass: {origin[1]} on {origin[0]}"
        )


def pool_backward(
    x: TensorSpec | None,
    y: TensorSpec | None,
    dy: TensorSpec | None,
    reserve: TensorSpec | None,
    pooling: PoolingDescriptor,
) -> PoolingProblem:
    problem = pool_training(x, pooling)
    y = check_operand("y", y, problem.y.shape, problem.dtype)
    dy = check_operand("dy", dy, problem.y.shape, problem.dtype)
    if reserve is not None:
        if problem.indices is None:
            raise InvalidArgumentError("reserve is given, but average pooling has none")
        check_operand("reserve, from pool_training,", reserve, y.shape, int32)
    dx = dy.like(problem.x.shape)
    return attrs.evolve(problem, kind="backward", y=y, dy=dy, dx=dx, indices=reserve)
