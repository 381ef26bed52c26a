"""Decides whether a program can run a recorded call, and writes it into one."""

import functools
import inspect
import math
from collections.abc import Callable

import torch

import dnnbackend as dnn
from dnnbackend.torch.bridge import DTYPES
from dnnbackend.torch.compiler.recording import Buffer, Call, Geometry, View, found, mapped
from dnnbackend.torch.compiler.translations.table import TRANSLATIONS, Translation
from dnnbackend.torch.compiler.writer import DeclinedError, Rehearsal, Writer, dense_like, require

_signature = functools.cache(inspect.signature)


def spec_of(geometry: Geometry) -> dnn.TensorSpec:
    return dnn.TensorSpec(geometry.shape, DTYPES[geometry.dtype], geometry.strides)


def _translation(call: Call) -> Translation | None:
    """An operator that works in place has the name of its twin, and an underscore."""
    name = call.op.overloadpacket.__name__.removesuffix("_")
    return TRANSLATIONS.get(name) if call.op.namespace == "aten" else None


def write(call: Call, ops: Writer, tensor_of: Callable[[Buffer], dnn.Tensor]) -> None:
    def operand(view: View) -> dnn.Tensor:
        whole, (shape, strides, dtype) = tensor_of(view.buffer), view.geometry
        return whole.as_strided(shape, strides, view.offset // dtype.itemsize)

    translation = _translation(call)
    assert translation is not None
    y, arguments, keywords = mapped(operand, View, (call.results[0], call.arguments, call.keywords))
    translation(ops, y, *arguments, **keywords)


def reason_to_decline(
    call: Call, used: set[Buffer], device: torch.device, support: dnn.DnnSupport
) -> str | None:
    """It plans nothing, so the backend may yet refuse a call that passes."""
    rehearsal = Rehearsal(support)
    try:
        _check_operands(call, used, device)
        write(call, rehearsal, lambda buffer: rehearsal.empty(spec_of(buffer.geometry)))
    except (DeclinedError, dnn.InvalidArgumentError) as error:
        return str(error)
    return None


def _check_operands(call: Call, used: set[Buffer], device: torch.device) -> None:
    require(call.op.namespace in ("aten", "prims"), "it is a custom operator")
    if (translation := _translation(call)) is None:
        raise DeclinedError("the library has no such operation")
    try:
        _signature(translation).bind("ops", "y", *call.arguments, **call.keywords)
    except TypeError:
        raise DeclinedError(f"the library has nothing like {call.op}") from None
    require(not any(each.is_out for each in call.op._schema.arguments), "it has out=")
    y, *others = call.results
    require(all(each.buffer not in used for each in others), "its other results are used")
    require(math.prod(y.geometry.shape), "its result is empty")
    for view in y, *found(View, (call.arguments, call.keywords)):
        dtype = view.geometry.dtype
        is_mask = dtype == torch.bool and "attention" in call.op.__name__
        require(view.buffer.device == device, f"it has a tensor on {view.buffer.device}")
        require(dtype in DTYPES and (dtype.is_floating_point or is_mask), f"it works on {dtype}")
        require(dtype == view.buffer.geometry.dtype, "it reads memory as another type")
    if not call.changes:
        require(y.buffer in call.creates, "its result is a view")
        require(spec_of(y.geometry) is dense_like(spec_of(y.geometry)), "its result has gaps")
