"""`DnnSupport`: a backend with every operation. docs/operations.md gives their exact meaning."""

import copy
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NoReturn, Unpack

import numpy

from dnnbackend.arguments import as_finite
from dnnbackend.config import Config
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.methods import Operand, Options, parse_options
from dnnbackend.ops.operation import operation_named
from dnnbackend.ops.problem import Problem
from dnnbackend.planning.bound import BoundCall
from dnnbackend.runtime.dtypes import FLOATS, INTEGERS, Array, DType, as_dtype
from dnnbackend.runtime.spec import Layout
from dnnbackend.runtime.tensor import Tensor
from dnnbackend.support.backend import Backend
from dnnbackend.support.describing import Describer
from dnnbackend.support.operations import METHOD_NAMES, Operations
from dnnbackend.support.pooling import CachedPooling
from dnnbackend.support.pooling_cache import PoolingCache


class _Described(Exception):
    """Carries a problem out of a subclass's method, which expects a real result."""


def _of_kind(name: str, dtype: Any, kinds: Sequence[DType]) -> DType:
    if (checked := as_dtype(name, dtype)) not in kinds:
        raise InvalidArgumentError(f"{name} must be {' or '.join(map(str, kinds))}, not {checked}")
    return checked


def _as_step(scale: float) -> float:
    if as_finite("scale", scale) <= 0:
        raise InvalidArgumentError(f"scale must be positive, not {scale}")
    return float(scale)


class DnnSupport(Backend, CachedPooling, Operations):
    """DNN primitives that give the same answer on every device. `get_backend` opens one.

    Images are `(N, C, *spatial)` and filters `(K, C/groups, *window)`; layout is in the strides.
    An operand is a `Tensor`, or anything that `device.as_tensor` takes. An operation only enqueues
    work, and each takes these keywords:

        out: Where the result goes; a tuple for several. Whatever is None is allocated.
        stream: By default, the device's default stream.
        scratch: An allocator, or a buffer, for the call's scratch.
        algorithm: The name of a runner, to pin it.

    Each raises `InvalidArgumentError` for a call that is wrong on every backend, and
    `UnsupportedError` for one that this backend cannot run. It may also raise `OutOfMemoryError`,
    `CaptureError` or `LibraryError`.

    A backend subclasses this, and overrides the `_runners` hooks of the families that it supports.

    Args:
        config: The settings; by default `Config()`.
        allocator: Where results and scratch come from; by default the device's caching allocator.

    Raises:
        BackendUnavailableError: The backend's library or device is missing.
    """

    OPERATIONS: ClassVar[tuple[str, ...]] = METHOD_NAMES

    def problem(
        self, operation: str, /, *arguments: Any, in_place: bool = False, **keywords: Any
    ) -> Problem:
        """States a call without running it, for `plan`, `runners` or `find`.

        Args:
            operation: The name of a method, or of a registered operation.
            *arguments: Its arguments. A `TensorSpec` may stand in for any tensor.
            in_place: Whether the result will be written over an input, which specs cannot show.
            **keywords: Its keywords. Launch values among them become the plan's defaults.

        Raises:
            InvalidArgumentError: The operation is unknown, or the call is invalid.
        """
        self._open()
        function = None
        if self._overrides(operation):
            function = functools.partial(self._describe_override, operation)
        return Describer(self.device, in_place).problem(operation, arguments, keywords, function)

    def bind(self, operation: str, /, *arguments: Any, **keywords: Any) -> BoundCall | None:
        """Plans a call without running it, for a framework to repeat by addresses.

        Args:
            operation: The name of a method, or of a registered operation.
            *arguments: Its arguments.
            **keywords: Its keywords, with `out` but without `stream` and `scratch`.

        Returns:
            None where addresses are not enough: the call is in place, leaves a result to be
            allocated, or has an RNN's reserve or values from the host; or a subclass overrides it.

        Raises:
            InvalidArgumentError: The operation is unknown, or the call is invalid.
            UnsupportedError: This backend cannot run the call.
        """
        dispatcher, function = self._open(), operation_named(operation).function
        run, stock = dispatcher.run, getattr(DnnSupport, operation, None)

        def is_overridden() -> bool:
            method = getattr(self, operation, None)
            return getattr(method, "__func__", method) is not stock or self.run_operation != run

        if function is None or is_overridden():
            return None
        binder = Operations()
        vars(binder)["run_operation"] = functools.partial(dispatcher.bind, is_overridden)
        bound = function(binder, *arguments, **keywords)
        return bound if isinstance(bound, BoundCall) else None

    def _overrides(self, operation: str) -> bool:
        """Whether a subclass has its own method for the operation."""
        if not isinstance(operation, str) or hasattr(Backend, operation):
            return False
        stock = getattr(DnnSupport, operation, None)
        return operation in vars(self) or getattr(type(self), operation, None) is not stock

    def _describe_override(
        self, operation: str, describer: Describer, /, *arguments: Any, **keywords: Any
    ) -> object:
        """Runs the subclass's method on a copy of this backend, as far as its first operation."""

        def stop(*packed: Any, **more: Any) -> NoReturn:
            raise _Described(describer.run_operation(*packed, **more))

        stand_in = copy.copy(self)
        vars(stand_in)["run_operation"] = stop
        stand_in.pooling_cache = PoolingCache(Config(pooling_cache=False))
        try:
            getattr(stand_in, operation)(*arguments, **keywords)
        except _Described as described:
            return described.args[0]
        raise InvalidArgumentError(f"{type(self).__name__}.{operation} states no problem")

    def copy_to_host_quantized(
        self, x: Operand, dtype: Any, scale: float, **options: Unpack[Options]
    ) -> Array:
        """Quantizes a tensor on the device, and copies the integers to the host.

        Args:
            x: The tensor.
            dtype: An integer type.
            scale: The positive value of one integer step.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            A NumPy array of `x * (1 / scale)`, rounded and saturated.

        Raises:
            InvalidArgumentError: `dtype` is not an integer type, or `scale` is not positive.
        """
        parse_options("copy_to_host_quantized", options)
        dtype = _of_kind("dtype", dtype, INTEGERS)
        return self.transform(x, dtype=dtype, scale=1 / _as_step(scale), **options).numpy()

    def copy_to_device_quantized(
        self,
        array: Any,
        scale: float,
        *,
        dtype: Any = "float32",
        layout: Layout | str | None = None,
        **options: Unpack[Options],
    ) -> Tensor:
        """Copies integers to the device, and converts them to floats there.

        Args:
            array: Integers on the host.
            scale: The positive value of one integer step.
            dtype: A float type.
            layout: "channels_first" or "channels_last", as for `device.to_device`.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            The tensor `scale * array`.

        Raises:
            InvalidArgumentError: A type is of the wrong kind, or `scale` is not positive.
        """
        parse_options("copy_to_device_quantized", options)
        array, scale = numpy.asarray(array), _as_step(scale)
        _of_kind("the array's dtype", array.dtype, INTEGERS)
        dtype = _of_kind("dtype", dtype, FLOATS)
        x = self.device.to_device(array, layout=layout, stream=options.get("stream"))
        return self.transform(x, dtype=dtype, scale=scale, **options)
