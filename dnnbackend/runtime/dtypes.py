"""The element types, and the rules for converting between them."""

import contextvars
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import ml_dtypes
import numpy
from numpy.typing import NDArray

from dnnbackend.arguments import abridged, as_real
from dnnbackend.errors import InvalidArgumentError

DType: TypeAlias = numpy.dtype[Any]
Array: TypeAlias = NDArray[Any]
_Result = TypeVar("_Result")

float16: DType = numpy.dtype(numpy.float16)
bfloat16: DType = numpy.dtype(ml_dtypes.bfloat16)
float32: DType = numpy.dtype(numpy.float32)
float64: DType = numpy.dtype(numpy.float64)
int8: DType = numpy.dtype(numpy.int8)
int16: DType = numpy.dtype(numpy.int16)
int32: DType = numpy.dtype(numpy.int32)
int64: DType = numpy.dtype(numpy.int64)
bool_: DType = numpy.dtype(numpy.bool_)
uint8: DType = numpy.dtype(numpy.uint8)

HALVES = (float16, bfloat16)
FLOATS = (*HALVES, float32, float64)
INTEGERS = (int8, int16, int32, uint8)  # those that quantized data may have
DTYPES = (*FLOATS, *INTEGERS, int64, bool_)
FLOAT32_INTEGERS = 2**24  # every integer up to this is exact
_BEYOND_FLOAT32 = frozenset({float64, int32, int64})
_CANONICAL = {dtype: dtype for dtype in DTYPES}


def as_dtype(name: str, value: Any) -> DType:
    if isinstance(value, numpy.dtype) and value in _CANONICAL:
        return _CANONICAL[value]
    try:
        dtype = None if value is None else numpy.dtype(value)
    except (TypeError, ValueError, RecursionError, SyntaxError):
        dtype = None
    if dtype is None or dtype not in DTYPES:
        known = ", ".join(map(str, DTYPES))
        given = abridged(value) if dtype is None else dtype
        raise InvalidArgumentError(f"{name} must be one of {known}, not {given}")
    return _CANONICAL[dtype]


def accumulator(*dtypes: DType) -> DType:
    """The type to compute in: float32, unless it would lose digits of an operand."""
    return float32 if _BEYOND_FLOAT32.isdisjoint(dtypes) else float64


def ignoring_float_errors(compute: Callable[[], _Result]) -> _Result:
    """Calls `compute` with NumPy's floating-point warnings and errors turned off.

    NumPy keeps these settings in a context variable, so they are changed in a copy of the context.
    With `numpy.errstate`, an interrupt could leave them changed for the caller.
    """

    def in_copy() -> _Result:
        numpy.seterr(all="ignore")
        return compute()

    return contextvars.copy_context().run(in_copy)


def _saturated(values: Array, dtype: DType) -> Array:
    """The nearest values of an integer type."""
    limits = numpy.iinfo(dtype)
    if values.dtype.kind in "iu":  # not through float64, which has too few digits for int64
        own = numpy.iinfo(values.dtype)
        return numpy.asarray(values.clip(max(limits.min, own.min), min(limits.max, own.max)))
    rounded = numpy.rint(numpy.nan_to_num(values.astype(float64)))
    if dtype == int64:  # its maximum is no float64, and rounds up
        fits = rounded < 2.0**63
        return numpy.where(fits, (fits * rounded).clip(limits.min).astype(dtype), limits.max)
    return numpy.asarray(numpy.clip(rounded, limits.min, limits.max))


def store(destination: Array, values: Array) -> None:
    """Writes values in the destination's type.

    Integers round half to even and saturate, and a bool is true for anything but 0.
    """
    if values.dtype == destination.dtype:
        numpy.copyto(destination, values)
        return
    if destination.dtype.kind in "iu":
        values = _saturated(values, destination.dtype)
    ignoring_float_errors(lambda: numpy.copyto(destination, values, casting="unsafe"))


def fill_value(value: Any, dtype: DType) -> float:
    """Checks the `value` to fill a tensor with. For bool and int64 it becomes an exact int."""
    if dtype not in (bool_, int64):
        return as_real("value", value)
    is_whole = isinstance(value, int | numpy.integer | numpy.bool_) and abs(int(value)) < 2**63
    element = numpy.empty((), dtype)
    store(element, numpy.asarray(value if is_whole else as_real("value", value)))
    return int(element)
