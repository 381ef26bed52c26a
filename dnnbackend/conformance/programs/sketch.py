"""A function while it is being drawn, line by line."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from dnnbackend.conformance.programs.case import ProgramCase, namespace
from dnnbackend.conformance.programs.oracle import Recorder
from dnnbackend.conformance.strategies.builder import CaseBuilder
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.planning.steps import Slot
from dnnbackend.runtime.dtypes import DType
from dnnbackend.runtime.spec import Shape, TensorSpec

_MOST_ELEMENTS = 40_000


class MisfitError(Exception):
    """The line that was drawn does not suit its tensors, or the backend has refused its like."""


@attrs.frozen
class Value:
    """A tensor of the function. It prints as its name."""

    name: str
    slot: Slot

    def __str__(self) -> str:
        return self.name

    @property
    def shape(self) -> Shape:
        return self.slot.shape

    @property
    def dtype(self) -> DType:
        return self.slot.dtype


class Sketch:
    """Each line is run on a `Recorder` as it is added, which gives its results' specs."""

    def __init__(self, d: CaseBuilder) -> None:
        self.d, self.values = d, list[Value]()
        self.expressions: list[str] = []  # of the calls that allocate their results
        self.may_take_nan = True
        self._recorder, self._lines = Recorder(), list[str]()
        self._names = namespace(self._recorder)
        self._arguments: dict[str, TensorSpec] = {}
        self._constants: dict[str, TensorSpec] = {}

    def _given(self, kind: str, spec: TensorSpec, listed: dict[str, TensorSpec]) -> Value:
        listed[name := f"{kind}{len(self._arguments) + len(self._constants)}"] = spec
        self._names[name] = self._recorder.full(spec, 0, name)
        return Value(name, self._names[name])

    def argument(self, spec: TensorSpec, kind: str = "x") -> Value:
        return self._given(kind, spec, self._arguments)

    def parameter(self, shape: Sequence[int], dtype: DType, kind: str = "c") -> Value:
        """Mostly a new constant; but it may be an argument, or one that is already in use."""
        spec = TensorSpec.packed(
            shape, dtype, self.layout() if len(shape) > 2 else "channels_first"
        )
        alike = [n for n, each in self._constants.items() if each == spec and n.startswith(kind)]
        if alike and self.d.sometimes(6):
            return Value(name := self.d.pick(*alike), self._names[name])
        return self._given(kind, spec, self._arguments if self.d.sometimes(12) else self._constants)

    def layout(self) -> str:
        is_mixed = self.d.style in ("mixed", "strided")
        return self.d.pick("channels_first", "channels_last") if is_mixed else str(self.d.style)

    def several(self, expression: str) -> list[Value]:
        """Adds a line, and gives the tensors that it makes."""
        calls = self._recorder.calls
        before, name = len(calls), f"t{len(self._lines)}"
        try:
            result = eval(expression, self._names)
        except InvalidArgumentError as error:
            raise MisfitError from error
        made = {name: result}
        if isinstance(result, tuple):
            made = {f"{name}.{field}": each for field, each in result._asdict().items() if each}  # type: ignore[attr-defined]
        is_refused = any(call.problem.op.name in self.d.scope.without for call in calls[before:])
        if is_refused or any(slot.size > _MOST_ELEMENTS for slot in made.values()):
            del calls[before:]
            raise MisfitError
        self._names[name] = result
        self._lines.append(f"{name} = {expression}")
        self.values += (values := [Value(*each) for each in made.items()])
        return values

    def add(self, expression: str) -> Value:
        return self.several(expression)[0]

    def call(self, method: str, *arguments: Any, **keywords: Any) -> Value:
        """The first result of a method. Arguments are written as they print."""
        named = (f"{name}={each}" for name, each in keywords.items() if each is not None)
        expression = f"support.{method}({', '.join([*map(str, arguments), *named])})"
        value = self.add(expression)
        if keywords.get("out") is None and "backward" not in method:
            self.expressions.append(expression)
        return value

    def unwritten(self, shape: Shape, dtype: DType) -> Value:
        """A new tensor, which no other line uses until it is added to `values`."""
        self.add(f"support.device.empty({shape}, '{dtype}', layout='{self.layout()}')")
        return self.values.pop()

    def is_writable(self, x: Value) -> bool:
        """A variance must stay positive, so parameters are never written."""
        is_data = x.slot.source.startswith("x") or x.slot.source.isdigit()
        return is_data and not x.slot.spec.overlaps_itself()

    def earlier(self, suits: Callable[[Value], bool]) -> Value | None:
        fitting = [each for each in reversed(self.values) if suits(each)]
        return self.d.pick(*fitting) if fitting else None

    def finished(self) -> ProgramCase:
        """It returns most of the values that nothing reads, and sometimes others."""
        d, read = self.d, set[str]()
        for call in self._recorder.calls:
            read.update(call.slots[name].source for name in call.problem.input_names)
        ends = {each.slot.source: each for each in self.values if each.slot.source not in read}
        results = [each for each in ends.values() if not d.sometimes(8)] or self.values[-1:]
        results += [d.pick(*self.values) for _ in range(d.pick(0, 0, 1, 2))]
        body = "\n".join([*self._lines, f"return ({', '.join(map(str, results))},)"])
        used = set(compile(body.replace("return ", ""), "", "exec").co_names)
        constants = {name: spec for name, spec in self._constants.items() if name in used}
        freeze, has_nan = not d.sometimes(3), self.may_take_nan and d.sometimes(8)
        return ProgramCase(body, self._arguments, constants, freeze, d.pick(*range(100)), has_nan)
