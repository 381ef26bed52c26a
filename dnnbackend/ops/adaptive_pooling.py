"""Pooling to a given size, with windows that follow from it."""

import math
from collections.abc import Mapping
from typing import TypeVar, Unpack

import attrs

from dnnbackend.arguments import as_choice, hashable
from dnnbackend.errors import InvalidArgumentError, UnsupportedError
from dnnbackend.ops.features import Feature
from dnnbackend.ops.methods import Methods, Operand, Options
from dnnbackend.ops.operation import Operation, register_operation
from dnnbackend.ops.pooling import PoolingMode, PoolingResult
from dnnbackend.ops.problem import INDEX_LIMIT, check_operand, required
from dnnbackend.ops.resampling import ResamplingProblem, resampled_shape
from dnnbackend.ops.window import PerAxis
from dnnbackend.runtime.dtypes import Array, int32
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.tensor import Tensor

_Positions = TypeVar("_Positions", int, Array)


def window(position: _Positions, old: int, new: int) -> tuple[_Positions, _Positions]:
    """Where the window of a position in `y` starts and ends, along an axis with these sizes."""
    return position * old // new, -(-(position + 1) * old // new)


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class AdaptivePoolingProblem(ResamplingProblem):
    """`mode` is `MAX` or `AVERAGE`. `indices` is the reserve, as in `PoolingProblem`."""

    FAMILY = "adaptive_pooling"
    INDEX_OPERANDS = ("indices",)

    indices: TensorSpec | None = None
    dy: TensorSpec | None = None
    dx: TensorSpec | None = None
    mode: PoolingMode

    @property
    def lacks_indices(self) -> bool:
        """Whether this is a backward pass that must find the maxima again."""
        return self.mode == PoolingMode.MAX and self.kind == "backward" and self.indices is None

    def own_features(self) -> Mapping[Feature, bool]:
        return {Feature.INDICES: self.indices is not None}

    @property
    def flops(self) -> int:
        """The elements in all windows."""
        covered = (old + new - math.gcd(old, new) for old, new in self.sizes)
        return math.prod([*self.x.shape[:2], *covered])


def adaptive_pool(
    x: TensorSpec | None, mode: PoolingMode | str, size: PerAxis
) -> AdaptivePoolingProblem:
    x = required("x", x)
    is_max = as_choice("mode", mode, PoolingMode) == PoolingMode.MAX
    y = x.like(resampled_shape("x", x.shape, "size", size))
    return AdaptivePoolingProblem(x=x, y=y, mode=PoolingMode.MAX if is_max else PoolingMode.AVERAGE)


def adaptive_pool_training(
    x: TensorSpec | None, mode: PoolingMode | str, size: PerAxis
) -> AdaptivePoolingProblem:
    problem = adaptive_pool(x, mode, size)
    if problem.mode != PoolingMode.MAX:
        return attrs.evolve(problem, kind="training")
    if math.prod(problem.x.shape[2:]) >= INDEX_LIMIT:
        raise UnsupportedError(f"int32 indices cannot count the positions of x {problem.x.shape}")
    return attrs.evolve(problem, kind="training", indices=problem.y.like(dtype=int32))


def adaptive_pool_backward(
    x: TensorSpec | None,
    y: TensorSpec | None,
    dy: TensorSpec | None,
    reserve: TensorSpec | None,
    mode: PoolingMode | str,
    size: PerAxis,
) -> AdaptivePoolingProblem:
    problem = adaptive_pool_training(x, mode, size)
    y = check_operand("y", y, problem.y.shape, problem.dtype)
    dy = check_operand("dy", dy, y.shape, y.dtype)
    if reserve is not None:
        if problem.indices is None:
            raise InvalidArgumentError("reserve is given, but average pooling has none")
        check_operand("reserve, from adaptive_pool_training,", reserve, y.shape, int32)
    # After global pooling, `dy` is packed in both layouts, so it cannot show one.
    dx = problem.x.like() if math.prod(y.shape[2:]) == 1 else dy.like(problem.x.shape)
    return attrs.evolve(problem, kind="backward", y=y, dy=dy, dx=dx, indices=reserve)


class AdaptivePoolingMethods(Methods):
    def adaptive_pool(
        self, x: Operand, mode: PoolingMode | str, size: PerAxis, **options: Unpack[Options]
    ) -> Tensor:
        """Pools to a given size. A size of 1 is global pooling.

        Along an axis of `n` elements, window `p` runs from `floor(p * n / size)` up to
        `ceil((p + 1) * n / size)`.

        Args:
            x: The input, `(N, C, *spatial)`, with 1 to 3 spatial axes.
            mode: "max" or "average". There is no padding, so "average_inclusive" is the latter.
            size: An int, or one for each spatial axis. It may exceed that of `x`.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y`, `(N, C, *size)`, in the type and layout of `x`.

        Raises:
            InvalidArgumentError: `mode` is unknown, or `size` does not fit `x`.
            UnsupportedError: This backend cannot run the call.
        """
        settings = mode, hashable("size", size)
        return self.run_operation(ADAPTIVE_POOL, (x,), settings, None, options)

    def adaptive_pool_training(
        self, x: Operand, mode: PoolingMode | str, size: PerAxis, **options: Unpack[Options]
    ) -> PoolingResult:
        """`adaptive_pool`, which also keeps the positions of the maxima for the backward pass.

        Args:
            x: The input, `(N, C, *spatial)`, with 1 to 3 spatial axes.
            mode: "max" or "average".
            size: An int, or one for each spatial axis.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y` and `reserve`. The reserve is opaque, and None for an average.

        Raises:
            InvalidArgumentError: `mode` is unknown, or `size` does not fit `x`.
            UnsupportedError: This backend cannot run the call.
        """
        settings = mode, hashable("size", size)
        return self.run_operation(ADAPTIVE_POOL_TRAINING, (x,), settings, None, options)

    def adaptive_pool_backward(
        self,
        x: Operand,
        y: Operand,
        dy: Operand,
        mode: PoolingMode | str,
        size: PerAxis,
        *,
        reserve: Tensor | None = None,
        **options: Unpack[Options],
    ) -> Tensor:
        """The gradient of `adaptive_pool`.

        Args:
            x: The forward pass's input.
            y: Its result.
            dy: The gradient of `y`.
            mode: The forward pass's.
            size: Likewise.
            reserve: From `adaptive_pool_training`. Without it, the maxima are found again.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `dx`, in the shape of `x`, and the type and layout of `dy`. After global pooling it has
            the layout of `x`.

        Raises:
            InvalidArgumentError: The shapes do not fit, or `reserve` is from another forward pass.
            UnsupportedError: This backend cannot run the call.
        """
        inputs, settings = (x, y, dy, reserve), (mode, hashable("size", size))
        return self.run_operation(ADAPTIVE_POOL_BACKWARD, inputs, settings, None, options)


ADAPTIVE_POOL = register_operation(
    Operation(
        "adaptive_pool",
        AdaptivePoolingProblem,
        adaptive_pool,
        AdaptivePoolingMethods.adaptive_pool,
        inputs="x",
        outputs="y",
    )
)
ADAPTIVE_POOL_TRAINING = register_operation(
    Operation(
        "adaptive_pool_training",
        AdaptivePoolingProblem,
        adaptive_pool_training,
        AdaptivePoolingMethods.adaptive_pool_training,
        inputs="x",
        outputs="y indices",
        result=PoolingResult,
        kinds="training",
    )
)
ADAPTIVE_POOL_BACKWARD = register_operation(
    Operation(
        "adaptive_pool_backward",
        AdaptivePoolingProblem,
        adaptive_pool_backward,
        AdaptivePoolingMethods.adaptive_pool_backward,
        inputs="x y dy indices",
        outputs="dx",
        kinds="backward",
    )
)
