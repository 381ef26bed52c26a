"""What a translation writes its calls to."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import dnnbackend as dnn


class DeclinedError(Exception):
    """Its message says why the call runs in PyTorch."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise DeclinedError(reason)


def dense_like(x: Any, dtype: Any = None) -> dnn.TensorSpec:
    """A spec without gaps, whose axes are in the same order in memory."""
    strides, step = [0] * len(x.shape), 1
    for axis in sorted(range(len(x.shape)), key=lambda axis: (x.strides[axis], -axis)):
        strides[axis], step = step, step * x.shape[axis]
    return dnn.TensorSpec(x.shape, dtype or x.dtype, strides)


class Writer:
    """It has a support's methods, for use in a function that is being compiled."""

    def __init__(self, support: dnn.DnnSupport) -> None:
        self._support = support

    def __getattr__(self, method: str) -> Callable[..., dnn.Tensor]:
        return getattr(self._support, method)  # type: ignore[no-any-return]

    def empty(self, spec: dnn.TensorSpec) -> dnn.Tensor:
        return self._support.device.empty(spec)

    def full(self, shape: Sequence[int], value: float, dtype: Any) -> dnn.Tensor:
        return self._support.device.full(shape, value, dtype)

    def like(self, x: dnn.Tensor, dtype: Any = None) -> dnn.Tensor:
        return self.empty(dense_like(x, dtype))

    def copy(self, x: dnn.Tensor, y: dnn.Tensor) -> dnn.Tensor:
        self.transform(x.broadcast_to(y.shape), dtype=y.dtype, out=y)
        return y

    def cast(self, x: dnn.Tensor, dtype: Any) -> dnn.Tensor:
        return x if x.dtype == dtype else self.copy(x, self.like(x, dtype))

    @contextlib.contextmanager
    def computed_as(self, dtype: Any, y: dnn.Tensor) -> Iterator[dnn.Tensor]:
        """Gives a tensor of this type to write, and converts it to `y` afterwards."""
        yield (result := y if y.dtype == dtype else self.like(y, dtype))
        if result is not y:
            self.copy(result, y)


class Rehearsal(Writer):
    """Only checks the calls. Its tensors have no memory behind them."""

    def __getattr__(self, method: str) -> Callable[..., dnn.Tensor]:
        def check(*arguments: Any, out: dnn.Tensor, **keywords: Any) -> dnn.Tensor:
            self._support.problem(method, *arguments, **keywords, out=out)
            return out

        return check

    def empty(self, spec: dnn.TensorSpec) -> dnn.Tensor:
        return self._support.device.wrap(1 << 40, spec)

    def full(self, shape: Sequence[int], value: float, dtype: Any) -> dnn.Tensor:
        return self.empty(dnn.TensorSpec(shape, dtype))
