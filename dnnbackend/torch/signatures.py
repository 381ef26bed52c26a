"""Checks a call against the function's annotations.

An operator's schema would take True for 1, and refuse the rest without the caller's name for it.
"""

import functools
import inspect
import reprlib
from collections.abc import Callable, Sequence
from types import UnionType
from typing import Any, ParamSpec, TypeVar, get_args, get_origin

import numpy
import torch

import dnnbackend as dnn
from dnnbackend.torch.tensors import is_jit_tracing

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_INTS = int, numpy.integer, torch.SymInt
_ACCEPTED: dict[type, tuple[type, ...]] = {
    int: _INTS,
    float: (float, numpy.floating, torch.SymFloat, *_INTS),
    bool: (bool, numpy.bool_, torch.SymBool),
}


def _test_for(annotation: Any) -> Callable[[Any], bool]:
    if get_origin(annotation) is UnionType:
        tests = [_test_for(each) for each in get_args(annotation)]
        return lambda value: any(test(value) for test in tests)
    if get_origin(annotation) is Sequence:
        fits = _test_for(*get_args(annotation))
        return lambda value: isinstance(value, (tuple, list, range)) and all(map(fits, value))
    accepted, is_flag = _ACCEPTED.get(annotation, annotation), annotation is bool
    return lambda value: is_flag if isinstance(value, bool) else isinstance(value, accepted)


def _is_traced(value: object) -> bool:
    """`torch.jit.trace` gives sizes as tensors, and `torch.fx` gives anything as a proxy."""
    return is_jit_tracing() or isinstance(value, torch.fx.Proxy)


def type_checked(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Makes an argument of the wrong type an `InvalidArgumentError`."""
    annotations = {name: p.annotation for name, p in inspect.signature(function).parameters.items()}
    names, tests = list(annotations), {name: _test_for(each) for name, each in annotations.items()}

    def checked(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        positional = zip(names, arguments)  # noqa: B905, as PyTorch 2.7 compiles any `strict` as True
        for name, value in [*positional, *keywords.items()]:
            if name in tests and not (tests[name](value) or _is_traced(value)):
                wanted = inspect.formatannotation(annotations[name]).replace("collections.abc.", "")
                raise dnn.InvalidArgumentError(
                    f"{name} must be {wanted}, not {reprlib.repr(value)}"
                )
        return function(*arguments, **keywords)

    # `torch.compile` allows each code object only a few compilations, so they must not share one.
    checked.__code__ = checked.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(checked)
