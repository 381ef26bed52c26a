"""What a backend remembers between max pooling's forward and backward calls."""

import contextlib
import weakref
from typing import Any, ClassVar, Unpack, cast

from dnnbackend.config import Config
from dnnbackend.config.rules import first_match
from dnnbackend.errors import InvalidArgumentError, OutOfMemoryError, UnsupportedError
from dnnbackend.ops.methods import Operand, Options, parse_options
from dnnbackend.ops.pooling import (
    POOL,
    POOL_BACKWARD,
    POOL_TRAINING,
    PoolingDescriptor,
    PoolingMethods,
    PoolingResult,
    same_windows,
)
from dnnbackend.ops.stating import state_problem
from dnnbackend.runtime import captures
from dnnbackend.runtime.device import Device
from dnnbackend.runtime.spec import Shape, TensorSpec
from dnnbackend.runtime.tensor import Tensor
from dnnbackend.support.pooling_cache import PoolingCache

# The forward pass of each reserve that `pool_training` returned.
_origins: weakref.WeakKeyDictionary[Tensor, tuple[Shape, PoolingDescriptor]] = (
    weakref.WeakKeyDictionary()
)


def _check_origin(reserve: object, x: Any, pooling: PoolingDescriptor) -> None:
    """Checking the reserve's shape is not enough: another forward pass's may have the same."""
    if not isinstance(reserve, Tensor) or (origin := _origins.get(reserve)) is None:
        return
    shape, descriptor = origin
    same_input = tuple(getattr(x, "shape", shape)) == shape
    if not (same_input and (pooling == descriptor or same_windows(pooling, descriptor, shape))):
        raise InvalidArgumentError(f"reserve is from another forward pass: {descriptor} on {shape}")


class CachedPooling(PoolingMethods):
    """Adds the pooling cache to the pooling methods. Their docstrings are inherited."""

    name: ClassVar[str]
    config: Config
    device: Device
    pooling_cache: PoolingCache

    def pool(self, x: Operand, pooling: PoolingDescriptor, **options: Unpack[Options]) -> Tensor:
        cache = self.pooling_cache
        if (
            options.get("out") is None
            and self._uses_pooling_cache(x, pooling, options)
            and cache.wants(x, pooling)
        ):
            parse_options("pool", options)  # so that an error names this method
            # The indices only save time later, so if they cannot be had, pool without them.
            with contextlib.suppress(OutOfMemoryError, UnsupportedError):
                y, indices = self.pool_training(x, pooling, **options)
                cache.store(x, y, pooling, cast(Tensor, indices))
                return y
        return self.run_operation(POOL, (x,), (pooling,), None, options)  # faster than super()

    def pool_training(
        self, x: Operand, pooling: PoolingDescriptor, **options: Unpack[Options]
    ) -> PoolingResult:
        result = super().pool_training(x, pooling, **options)
        if result.reserve is not None and hasattr(x, "shape"):
            _origins[result.reserve] = tuple(x.shape), pooling
        return result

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
        _check_origin(reserve, x, pooling)
        looks_up = (
            reserve is None
            and isinstance(y, Tensor)
            and self._uses_pooling_cache(x, pooling, options)
        )
        if looks_up:
            reserve = self.pooling_cache.find(x, y, pooling)
        dx = self.run_operation(POOL_BACKWARD, (x, y, dy, reserve), (pooling,), None, options)
        if looks_up and reserve is None:
            self.pooling_cache.note_miss(
                x, y, pooling, lambda: self._is_ruled_alike(x.spec, pooling)
            )
        return dx

    def _is_ruled_alike(self, x: TensorSpec, pooling: PoolingDescriptor) -> bool:
        """Whether `pool_training`, which the cache runs in its place, gets the rule of `pool`."""
        if not (rules := self.config.rules):
            return True
        problems = (state_problem(each, (x,), (pooling,), None) for each in (POOL, POOL_TRAINING))
        return len({first_match(rules, problem, self.name) for problem in problems}) == 1

    def _uses_pooling_cache(self, x: Operand, pooling: PoolingDescriptor, options: Options) -> bool:
        """False with `algorithm=`: caching runs `pool_training`, which may not offer that one."""
        is_max = isinstance(pooling, PoolingDescriptor) and pooling.mode == "max"
        if not (is_max and options.get("algorithm") is None and self.pooling_cache.serves(x)):
            return False
        # Not for a graph or a program, which would keep using indices that had become stale.
        stream = self.device.resolve_stream(options.get("stream"))
        return not (captures.under_way(stream) or captures.tracer())
