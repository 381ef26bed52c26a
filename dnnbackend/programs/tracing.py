"""The interpreter that records a function's calls as steps."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import attrs
import numpy

from dnnbackend.arguments import as_instance
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.methods import Operand, parse_options
from dnnbackend.ops.operation import Operation
from dnnbackend.ops.problem import Problem
from dnnbackend.ops.stating import listed_outputs, outputs_by_name, state_problem
from dnnbackend.planning.lowerings.writer import StepWriter
from dnnbackend.planning.operands import check_writes, mismatch, wrong_count
from dnnbackend.planning.plan import Plan
from dnnbackend.planning.planner import Planner
from dnnbackend.planning.runner import Call
from dnnbackend.planning.steps import Slot, Step
from dnnbackend.programs.listing import Listing
from dnnbackend.programs.nesting import Nesting, flattened
from dnnbackend.programs.views import is_dense
from dnnbackend.runtime import captures
from dnnbackend.runtime.device import Device
from dnnbackend.runtime.imports import is_exporter, take_for_call
from dnnbackend.runtime.memory import DeviceMemory
from dnnbackend.runtime.spec import MAX_ELEMENTS, TensorSpec
from dnnbackend.runtime.tensor import Tensor


@attrs.frozen(repr=False)
class Symbol(Slot):
    """What a function that is being compiled has in place of a tensor."""

    device: Device
    trace: object

    def numpy(self, *arguments: object, **keywords: object) -> NoReturn:
        raise InvalidArgumentError(
            "a symbolic tensor has no values: support.compile only records the function's calls; "
            "return the tensor, and read it from the program's result"
        )

    __array__ = __dlpack__ = __dlpack_device__ = __float__ = __int__ = numpy

    @property
    def pointer(self) -> NoReturn:
        self.numpy()

    memory = pointer

    def __repr__(self) -> str:
        return f"<symbolic tensor {self.shape} {self.dtype} on {self.device}>"


class Tracer:
    def __init__(self, planner: Planner) -> None:
        self._planner, self._device = planner, planner.device
        self._writer = StepWriter(self._device.alignment)
        self._constants: dict[str, Tensor] = {}
        self._constant_names: dict[tuple[int, TensorSpec], str] = {}

    def trace(
        self, function: Callable[..., Any], specs: Sequence[TensorSpec]
    ) -> tuple[Listing, Nesting]:
        """Calls the function. `Nesting` puts the results back in the form that it gave them."""
        arguments = {f"argument {at}": spec for at, spec in enumerate(specs)}
        alignment, writer = self._device.alignment, self._writer
        symbols = [self._symbol(Slot(name, 0, spec, alignment)) for name, spec in arguments.items()]
        with captures.traced_by(self):
            returned, nesting = flattened(function(*symbols))
        results: dict[str, TensorSpec] = {}
        for at, each in enumerate(returned):
            if not (isinstance(each, Symbol | Tensor) or is_exporter(each, self._device)):
                raise InvalidArgumentError(
                    f"result {at} is a {type(each).__name__}; a compiled function returns only "
                    "tensors and None, in any tuples, lists and dicts"
                )
            result = self._as_result(self._slot(f"result {at}", each))
            del writer.temporaries[result.source]
            results[result.source] = result.spec
        steps, temporaries = tuple(writer.steps), writer.temporaries
        return Listing(steps, arguments, results, self._constants, temporaries, alignment), nesting

    def _as_result(self, slot: Slot) -> Slot:
        """A result has memory of its own, so anything but a whole temporary is copied."""
        home, is_kept = self._writer.temporaries.get(slot.source), is_dense(slot.spec)
        if home is not None and is_kept and home.nbytes == slot.nbytes:
            return slot
        spec = TensorSpec(slot.shape, slot.dtype, slot.strides) if is_kept else slot.spec.like()
        return self._writer.copy(slot, self._writer.temporary(spec))

    # What the function may do. These three are the `captures.Tracer` protocol.

    def call(self, planner: Planner, *packed: Any) -> Any:
        self._check_backend(planner is self._planner, "a method")
        return self._call(*packed)

    def call_plan(
        self,
        plan: Plan,
        operands: Sequence[Operand],
        values: Mapping[str, Any],
        options: Mapping[str, Any],
    ) -> Any:
        self._check_backend(plan._context.replan == self._planner.plan, "a plan")
        self._check_options(**options)
        problem, slots = plan.problem, {}
        if len(operands) not in (len(problem.input_names), len(problem.operands)):
            raise wrong_count(problem, len(operands))
        for operand, name in zip(operands, problem.operands, strict=False):
            slots[name] = self._slot(name, operand)
            if reason := mismatch(name, slots[name].spec, problem.operands[name], "plan"):
                raise InvalidArgumentError(reason)
        algorithm = plan.algorithm if plan.choice.pinned else None
        problem = problem.with_operands({name: slot.spec for name, slot in slots.items()})
        return self._record(problem, slots, problem.launch_values(values), algorithm)

    def new_tensor(self, device: Device, spec: TensorSpec, value: float | None) -> Symbol:
        if device is not self._device:
            raise InvalidArgumentError(f"a program on {self._device} cannot allocate on {device}")
        if not (spec.aligned and is_dense(spec)):
            raise InvalidArgumentError(
                f"a compiled function allocates only aligned tensors without gaps, not {spec}; "
                "take a view of a larger one"
            )
        slot = self._writer.temporary(spec)
        return self._symbol(slot if value is None else self._writer.fill(slot, value))

    def _call(
        self,
        operation: Operation[Any],
        inputs: Sequence[Operand],
        settings: tuple[Any, ...],
        values: Mapping[str, Any] | None,
        options: Mapping[str, Any],
    ) -> Any:
        out, stream, scratch, algorithm = parse_options(operation.name, options)
        self._check_options(stream, scratch)
        if algorithm is not None:
            as_instance("algorithm", algorithm, str)
        named = {operation.input_name(at): each for at, each in enumerate(inputs)}
        slots = {name: self._slot(name, each) for name, each in named.items() if each is not None}
        specs = tuple(slots[name].spec if name in slots else None for name in named)
        outputs, out_specs = [], None
        if out is not None:
            outputs = [None if o is None else self._slot("out", o) for o in listed_outputs(out)]
            out_specs = tuple(each.spec if each else None for each in outputs)
        problem = state_problem(operation, specs, settings, out_specs)
        if out is not None:
            slots |= outputs_by_name(problem, outputs)
        return self._record(problem, slots, problem.launch_values(values or {}), algorithm)

    def _record(
        self,
        problem: Problem,
        slots: dict[str, Slot],
        values: dict[str, Any],
        algorithm: str | None,
    ) -> Any:
        operation = problem.op
        if what := problem.host_state(values):
            raise InvalidArgumentError(
                f"a program cannot hold {what}; call {operation.name} outside it"
            )
        if any(name not in slots for name in problem.updated):
            raise InvalidArgumentError("accumulate needs out=, the tensor to add to")
        self._check_writes(problem, slots)
        for name in problem.output_names:
            if name not in slots:
                slots[name] = self._new_output(problem.operands[name])
        # The caller may change an array before its next call, as it could between eager ones.
        values = {n: v.copy() if isinstance(v, numpy.ndarray) else v for n, v in values.items()}
        step = Step(problem, slots, values, algorithm, (operation.name,)).with_slots({})
        if operation.reserve and values["reserve"] is not None:
            step = self._with_reserve(step)
        self._writer.steps.append(step)
        given = {**values, **{name: self._symbol(slot) for name, slot in slots.items()}}
        results = [given.get(name) for name in operation.result_names]
        return operation.result(*results) if operation.result else results[0]

    def _new_output(self, spec: TensorSpec) -> Slot:
        """A plan may have been made for an output with gaps."""
        if spec.aligned and is_dense(spec):
            return self._writer.temporary(spec)
        raise InvalidArgumentError(f"a compiled function must give a plan its output for {spec}")

    def _with_reserve(self, step: Step) -> Step:
        """Planned at once, since the backward pass is stated for the runner that writes it."""
        plan = self._planner.plan(step.problem, step.algorithm)
        call = Call(reserve=step.values["reserve"], stream=self._device.default_stream)
        with captures.traced_by(None):
            plan.compiled.open_reserve(call, self._planner.allocator)
        return step

    # Operands

    def _symbol(self, slot: Slot) -> Symbol:
        return Symbol(slot.source, slot.offset, slot.spec, slot.alignment, self._device, self)

    def _slot(self, name: str, operand: Operand) -> Slot:
        if isinstance(operand, Symbol):
            if operand.trace is not self:
                raise InvalidArgumentError(f"{name} is a symbolic tensor from another compile")
            return Slot(operand.source, operand.offset, operand.spec, operand.alignment)
        tensor = take_for_call(self._device, operand, name, None, [])
        key = tensor.pointer, tensor.spec
        source = self._constant_names.setdefault(key, f"constant {len(self._constant_names)}")
        self._constants.setdefault(source, tensor)
        return Slot(source, 0, tensor.spec, self._device.alignment)

    def _check_writes(self, problem: Problem, slots: Mapping[str, Slot]) -> None:
        written = [name for name in (*problem.output_names, *problem.updated) if name in slots]
        for name in written:
            if slots[name].source in self._constants:
                raise InvalidArgumentError(
                    f"{problem.op.name} would write {name}, which is a constant of the program; "
                    "pass that tensor as an argument"
                )
        # Overlaps depend only on addresses, so give the buffers made-up ones, far apart.
        addresses = itertools.count(MAX_ELEMENTS >> 8, MAX_ELEMENTS >> 8)
        starts = dict(zip({slot.source for slot in slots.values()}, addresses, strict=False))
        memory = DeviceMemory(self._device, 0, 0)
        tensors = {n: Tensor(memory, s.spec, starts[s.source] + s.offset) for n, s in slots.items()}
        check_writes(problem, tensors, written)

    def _check_backend(self, is_ours: bool, what: str) -> None:
        if not is_ours:
            raise InvalidArgumentError(
                f"the function calls {what} of another backend object than the one that compiles it"
            )

    def _check_options(self, stream: object, scratch: object) -> None:
        if stream is not None or scratch is not None:
            name = "scratch" if stream is None else "stream"
            raise InvalidArgumentError(f"give {name}= to the program, not to a call inside it")
