"""Max and average pooling."""

import math
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import Any, NamedTuple, Unpack

import attrs

from dnnbackend.arguments import as_choice, as_flag, as_instance, as_ints, checked
from dnnbackend.errors import InvalidArgumentError, UnsupportedError
from dnnbackend.ops.convolution import filter_reach
from dnnbackend.ops.features import BASE_FEATURES, Feature
from dnnbackend.ops.methods import Methods, Operand, Options
from dnnbackend.ops.operation import Operation, register_operation
from dnnbackend.ops.problem import (
    INDEX_LIMIT,
    Axis,
    ImageProblem,
    check_image,
    check_operand,
    required,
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

# Not `Feature.DILATION`, which runners claimed before pooling had any.
POOLING_DILATION = "pooling_dilation"
WITH_DILATION = BASE_FEATURES | {POOLING_DILATION}


class PoolingMode(StrEnum):
    """What pooling takes of each window."""

    MAX = "max"
    AVERAGE = "average"  # leaves padding out of the divisor
    AVERAGE_INCLUSIVE = "average_inclusive"


def _as_stride(name: str, value: Any) -> PerAxis | None:
    return None if value is None else as_per_axis(name, value)


@attrs.frozen(cache_hash=True)
class PoolingDescriptor:
    """The kind and geometry of a pooling.

    Args:
        mode: "max"; "average", which leaves padding out of the divisor; or "average_inclusive".
        window: An int, or one for each spatial axis.
        stride: Likewise. It defaults to the window.
        padding: As for a convolution. Each amount must be smaller than the dilated window.
        ceil_mode: Whether to round the output size up, so that the last window may overhang.
        dilation: The step between a window's elements: an int, or one for each spatial axis.

    Raises:
        InvalidArgumentError: A setting has the wrong type, or is out of range.
    """

    mode: PoolingMode | str = checked(as_choice, PoolingMode)
    window: PerAxis = checked(as_per_axis)
    stride: PerAxis | None = checked(_as_stride, default=None)
    padding: Padding = checked(as_padding, default=0)
    ceil_mode: bool = checked(as_flag, default=False)
    dilation: PerAxis = checked(as_per_axis, default=1)

    def output_shape(self, x_shape: Shape) -> Shape:
        """The shape of `y`. Raises `InvalidArgumentError` if the window does not fit."""
        return _resolve(self, as_ints("x_shape", x_shape))[1]

    def __getstate__(self) -> dict[str, Any]:
        return attrs.asdict(self, recurse=False)

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        """A field that is newer than the pickle takes its default."""
        PoolingDescriptor.__init__(self, **state)


class ResolvedPooling(PoolingDescriptor):
    """A descriptor as backends see it. `ceil_mode` is set only where it adds a window.

    Without any dilation, that field keeps its default, which tuning records leave out. `spacing`
    always has an entry for each axis.
    """

    __slots__ = ()
    mode: PoolingMode
    window: Shape
    stride: Shape
    padding: Pads

    @property
    def spacing(self) -> Shape:
        return per_axis("dilation", self.dilation, len(self.window))

    @property
    def reach(self) -> Shape:
        """How far each window extends along each axis."""
        return filter_reach(self.window, self.spacing)


def _window_count(size: int, reach: int, step: int, pad: tuple[int, int], ceil: bool) -> int:
    count = (size + sum(pad) - reach + (step - 1 if ceil else 0)) // step + 1
    starts_in_end_padding = (count - 1) * step >= size + pad[0]
    return count - 1 if starts_in_end_padding else count


def _steps_over_x(size: int, gap: int, step: int, before: int, count: int) -> bool:
    """Whether a window that starts in the padding has its next element beyond the axis."""
    starts = range(-before, 0, step)[: min(count, size + 1)]  # the remainders then repeat
    return gap > size and any(start % gap >= size for start in starts)


def _resolve(pooling: PoolingDescriptor, x: Shape) -> tuple[ResolvedPooling, Shape]:
    as_instance("pooling", pooling, PoolingDescriptor)
    check_image("x", x)
    window = per_axis("window", pooling.window, len(x) - 2)
    stride = window if pooling.stride is None else per_axis("stride", pooling.stride, len(x) - 2)
    gaps = per_axis("dilation", pooling.dilation, len(x) - 2)
    spacing = tuple(gap if size > 1 else 1 for size, gap in zip(window, gaps, strict=True))
    reach = filter_reach(window, spacing)
    named = f"window {window}" if reach == window else f"window {window} with dilation {spacing}"
    pads = resolve_padding(pooling.padding, x[2:], reach, stride)
    if any(max(pad) >= size for pad, size in zip(pads, reach, strict=True)):
        raise InvalidArgumentError(f"padding {pads} must be smaller than the {named}")
    axes = list(zip(x[2:], reach, stride, pads, strict=True))
    sizes = [_window_count(*axis, pooling.ceil_mode) for axis in axes]
    if min(sizes) < 1:
        raise InvalidArgumentError(f"{named} is larger than x {x} with padding {pads}")
    if any(map(_steps_over_x, x[2:], spacing, stride, (before for before, _ in pads), sizes)):
        raise InvalidArgumentError(f"a {named} holds only padding {pads}, and nothing of x {x}")
    overhangs = sizes != [_window_count(*axis, False) for axis in axes]
    dilation = 1 if reach == window else spacing
    resolved = ResolvedPooling(pooling.mode, window, stride, pads, overhangs, dilation)
    return resolved, (*x[:2], *sizes)


def same_windows(first: PoolingDescriptor, second: PoolingDescriptor, x_shape: Shape) -> bool:
    """Whether two descriptors, however they are spelled, pool this shape in the same way."""
    return _resolve(first, x_shape) == _resolve(second, x_shape)


class PoolingResult(NamedTuple):
    y: Tensor
    reserve: Tensor | None  # opaque; an average needs none


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class PoolingProblem(ImageProblem):
    """`indices`, for max pooling only, is the reserve: int32 in the shape of `y`.

    Each is the row-major position of a window's first maximum among the spatial axes of `x`.
    """

    FAMILY = "pooling"
    INDEX_OPERANDS = ("indices",)

    x: TensorSpec
    y: TensorSpec
    indices: TensorSpec | None = None
    dy: TensorSpec | None = None
    dx: TensorSpec | None = None
    pooling: ResolvedPooling

    empty_result = 0.0

    def independent_axes(self) -> Iterable[Axis]:
        return self.batch_axis(), self.channel_axis()

    @property
    def lacks_indices(self) -> bool:
        """Whether this is a backward pass that must find the maxima again."""
        is_max = self.pooling.mode == PoolingMode.MAX
        return is_max and self.kind == "backward" and self.indices is None

    def own_features(self) -> Mapping[Any, bool]:
        return {
            **window_features(self.pooling.padding, self.pooling.stride),
            Feature.CEIL_MODE: self.pooling.ceil_mode,
            POOLING_DILATION: self.pooling.dilation != 1,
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


class PoolingMethods(Methods):
    def pool(self, x: Operand, pooling: PoolingDescriptor, **options: Unpack[Options]) -> Tensor:
        """The maximum or the average of each window.

        Args:
            x: The input, `(N, C, *spatial)`, with 1 to 3 spatial axes.
            pooling: The mode, window, stride and padding.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y`, `(N, C, *pooled)`, in the type and layout of `x`.

        Raises:
            InvalidArgumentError: The window or padding does not fit `x`.
            UnsupportedError: This backend cannot run the call.
        """
        return self.run_operation(POOL, (x,), (pooling,), None, options)

    def pool_training(
        self, x: Operand, pooling: PoolingDescriptor, **options: Unpack[Options]
    ) -> PoolingResult:
        """`pool`, which also keeps the positions of the maxima for `pool_backward`.

        Args:
            x: The input, `(N, C, *spatial)`, with 1 to 3 spatial axes.
            pooling: The mode, window, stride and padding.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y` and `reserve`. The reserve is opaque, and None for an average.

        Raises:
            InvalidArgumentError: The window or padding does not fit `x`.
            UnsupportedError: This backend cannot run the call.
        """
        return self.run_operation(POOL_TRAINING, (x,), (pooling,), None, options)

    def pool_backward(
        self,
        x: Operand,
        y: Operand,
        dy: Operand,
        pooling: PoolingDescriptor,
        *,
        reserve: Tensor | None = None,
        **options: Unpack[Options],
    ) -> Tensor:
        """The gradient of `pool`.

        Args:
            x: The forward pass's input.
            y: Its result.
            dy: The gradient of `y`.
            pooling: The forward pass's.
            reserve: From `pool_training`. Without it, the positions of the maxima come from the
                pooling cache, or are found again.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `dx`, in the shape of `x`, and the type and layout of `dy`.

        Raises:
            InvalidArgumentError: The shapes do not fit, or `reserve` is from another forward pass.
            UnsupportedError: This backend cannot run the call.
        """
        return self.run_operation(POOL_BACKWARD, (x, y, dy, reserve), (pooling,), None, options)


POOL = register_operation(
    Operation(
        "pool",
        PoolingProblem,
        pool,
        PoolingMethods.pool,
        inputs="x",
        outputs="y",
        features=[POOLING_DILATION],
    )
)
POOL_TRAINING = register_operation(
    Operation(
        "pool_training",
        PoolingProblem,
        pool_training,
        PoolingMethods.pool_training,
        inputs="x",
        outputs="y indices",
        result=PoolingResult,
        kinds="training",
        features=[POOLING_DILATION],
    )
)
POOL_BACKWARD = register_operation(
    Operation(
        "pool_backward",
        PoolingProblem,
        pool_backward,
        PoolingMethods.pool_backward,
        inputs="x y dy indices",
        outputs="dx",
        kinds="backward",
        features=[POOLING_DILATION],
    )
)
