"""Finds the RMS norms that models write out by hand, which would take three passes for one.

Only the last call of each is replaced. The others then drop out, unless something else needs them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import torch

from dnnbackend.torch.compiler.recording import Call, Recording, View, found

aten = torch.ops.aten


class _Norm(NamedTuple):
    x: View
    shape: Sequence[int]
    weight: View | None
    epsilon: float


def with_whole_rms_norms(recording: Recording) -> Recording:
    changed = {buffer for call in recording.calls for buffer in call.changes}
    makers, calls = _Makers(), []
    for call in recording.calls:
        if call.creates and (norm := makers.norm_ending_in(call)):
            reads = tuple(dict.fromkeys(view.buffer for view in found(View, norm)))
            op, arguments = aten.rms_norm.default, tuple(norm)
            call = attrs.evolve(call, op=op, arguments=arguments, keywords={}, reads=reads)
        if call.creates and changed.isdisjoint(call.reads + call.creates):
            makers.calls[call.results[0]] = call
        calls.append(call)
    return attrs.evolve(recording, calls=calls)


class _Makers:
    """The calls whose operands and results never change, by their results."""

    def __init__(self) -> None:
        self.calls: dict[View, Call] = {}

    def norm_ending_in(self, call: Call) -> _Norm | None:
        norm = None
        if call.op is aten.mul.Tensor:
            a, b = call.arguments
            norm = self._bare(a, b) or self._bare(b, a) or self._scaled(a, b) or self._scaled(b, a)
        elif call.op is aten._to_copy.default and (wide := self._norm(call.arguments[0])):
            narrow = self._before_widening(wide.x)
            norm = None if narrow == wide.x else wide._replace(x=narrow)
        y = call.results[0]
        return norm if norm and _kind(norm.x) == _kind(y) else None

    def _arguments(self, value: object, op: object, count: int) -> tuple[Any, ...]:
        """Those of the call that made the value, if it is of this form, or else Nones."""
        call = self.calls.get(value) if isinstance(value, View) else None
        if call and call.op is op and len(call.arguments) == count and not call.keywords:
            return call.arguments
        return (None,) * count

    def _before_widening(self, value: View) -> View:
        call = self.calls.get(value)
        if call and call.op is aten._to_copy.default and value.geometry.dtype == torch.float32:
            source: View = call.arguments[0]
            if source.geometry.dtype in (torch.float16, torch.bfloat16):
                return source
        return value

    def _bare(self, x: object, factor: object) -> _Norm | None:
        """`x * rsqrt(mean(x ** 2, -1) + epsilon)`"""
        [total] = self._arguments(factor, aten.rsqrt.default, 1)
        mean, epsilon = self._arguments(total, aten.add.Tensor, 2)
        squares, axes, keeps_axis = self._arguments(mean, aten.mean.dim, 3)
        base, exponent = self._arguments(squares, aten.pow.Tensor_Scalar, 2)
        if not (
            exponent == 2 and keeps_axis and isinstance(epsilon, float) and isinstance(x, View)
        ):
            return None
        shape = base.geometry.shape
        is_same = self._before_widening(x) == self._before_widening(base)
        is_last = shape and axes in ([-1], [len(shape) - 1])
        is_real = base.geometry.dtype.is_floating_point
        return _Norm(base, shape[-1:], None, epsilon) if is_same and is_last and is_real else None

    def _norm(self, value: object) -> _Norm | None:
        norm = _Norm(*self._arguments(value, aten.rms_norm.default, 4))
        return norm if norm.x else None

    def _scaled(self, value: object, weight: object) -> _Norm | None:
        norm = self._norm(value)
        if norm and norm.weight is None and isinstance(weight, View):
            wanted = tuple(norm.shape), *_kind(norm.x)[1:]
            return norm._replace(weight=weight) if _kind(weight) == wanted else None
        return None


def _kind(view: View) -> tuple[object, ...]:
    return view.geometry.shape, view.geometry.dtype, view.buffer.device
