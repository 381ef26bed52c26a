"""The element types, and the rules for converting between them."""

import contextvars
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import ml_dtypes
import numpy
from numpy.typing import NDArray

from dnnbackend.arguments import abridged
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
INTEGERS = (int8, int16, int32, uint8)
DTYPES = (*FLOATS, *INTEGERS, int64, bool_)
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
    return float64 if float64 in dtypes or int32 in dtypes else float32


def ignoring_float_errors(compute: Callable[[], _Result]) -> _Result:
    """Calls `compute` with NumPy's floating-point warnings and errors turned off.

    NumPy keeps these settings in a context variable, so they are changed in a copy of the context.
    With `numpy.errstate`, an interrupt could leave them changed for the caller.
    """

    def in_copy() -> _Result:
        numpy.seterr(all="ignore")
        return compute()

    return contextvars.copy_context().run(in_copy)


def store(destination: Array, values: Array) -> None:
    """Writes values in the destination's type. Integers round half to even and saturate."""
    if destination.dtype in INTEGERS and values.dtype != destination.dtype:
        limits = numpy.iinfo(destination.dtype)
        rounded = numpy.rint(numpy.nan_to_num(values.astype(float64)))
        values = numpy.clip(rounded, limits.min, limits.max)
    if values.dtype == destination.dtype:
        numpy.copyto(destination, values)
    else:
        ignoring_float_errors(lambda: numpy.copyto(destination, values, casting="unsafe"))
