"""A recording, compiled: its programs and PyTorch's calls, ready to run in order."""

import contextlib
import hashlib
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

import dnnbackend as dnn
from dnnbackend.torch.bridge import Bridge, backend_for
from dnnbackend.torch.compiler import staging, translating
from dnnbackend.torch.compiler.constants import Constant, constants_of, serial_of
from dnnbackend.torch.compiler.masks import without_plain_mask
from dnnbackend.torch.compiler.recording import Buffer, Call, Recording, View, found, mapped
from dnnbackend.torch.compiler.translating import spec_of
from dnnbackend.torch.compiler.writer import Writer

Tensors = dict[Buffer, Tensor]
REFUSALS = dnn.UnsupportedError, dnn.InvalidArgumentError


@contextlib.contextmanager
def as_recorded() -> Iterator[None]:
    """The recorded calls already have autocast's types."""
    with torch.no_grad(), torch._C._DisableAutocast():
        yield


def stored_part(buffer: Buffer, tensor: Tensor) -> Tensor:
    """Without the repeats of the buffer's broadcast axes, so that it can be written."""
    return tensor[tuple(slice(None if step else 1) for step in buffer.geometry.strides)]


def copy_for(buffer: Buffer, tensor: Tensor) -> Tensor:
    """The same values, aligned, and with the recorded strides."""
    copy = buffer.geometry.empty(buffer.device)
    stored_part(buffer, copy).copy_(stored_part(buffer, tensor))
    return copy


def _is_addressable(tensor: Tensor) -> bool:
    """One that is mapped from a file may start at any byte. A program then needs a copy."""
    return not tensor.data_ptr() % tensor.itemsize


def _run_in_pytorch(call: Call, tensors: Tensors, used: Collection[Buffer]) -> None:
    arguments, keywords = mapped(
        lambda view: view.of(tensors[view.buffer]), View, (call.arguments, call.keywords)
    )
    results = found(Tensor, call.op(*arguments, **keywords))
    for view, result in zip(call.results, results, strict=False):
        if view.buffer in call.creates and view.buffer in used:
            tensors[view.buffer] = _as_expected(view.buffer, result)


def _as_expected(buffer: Buffer, result: Tensor) -> Tensor:
    """A kernel may choose other strides than its fake twin did."""
    shape, strides, dtype = buffer.geometry
    axes = zip(shape, strides, result.stride(), strict=True)
    is_alike = result.dtype == dtype and all(size == 1 or a == b for size, a, b in axes)
    if not is_alike or result.storage_offset():
        return copy_for(buffer, result)
    return result if result.stride() == strides else result.as_strided(shape, strides)


def _derivation(call: Call, earlier: dict[Buffer, Hashable]) -> bytes:
    """It is the same for two calls on constants only where their results are."""
    results = [(view.geometry, view.buffer.device) for view in call.results]
    operands = call.arguments, call.keywords
    operands = mapped(lambda view: (earlier[view.buffer], *view[1:]), View, operands)
    operands = mapped(Tensor.tolist, Tensor, operands)  # a literal
    return hashlib.sha256(repr((call.op, operands, results)).encode()).digest()


@attrs.frozen
class _Launch:
    """A program, and the buffers that it takes and gives."""

    program: dnn.Program
    arguments: Sequence[Buffer]
    results: Sequence[Buffer]

    def run(self, tensors: Tensors, device: torch.device, has_own_graph: bool) -> None:
        tensors.update({each: each.geometry.empty(device) for each in self.results})
        given = [tensors[each] for each in self.arguments]
        bridge = Bridge(tensors[(*self.results, *self.arguments)[0]])
        alignment = bridge.support.device.alignment
        for at, (buffer, tensor) in enumerate(zip(self.arguments, given, strict=True)):
            if tensor.data_ptr() % alignment or not _is_addressable(tensor):
                given[at] = copy_for(buffer, tensor)
        scratch = None
        if not has_own_graph:
            block = torch.empty(self.program.scratch_bytes, dtype=torch.uint8, device=device)
            scratch = bridge.support.device.wrap(
                block.data_ptr(), dnn.TensorSpec(block.shape, "uint8")
            )
        self.program(
            *map(bridge.wrap, given),
            out=[bridge.wrap(tensors[each]) for each in self.results],
            stream=bridge.stream,
            scratch=scratch,
        )
        if device.type == "cpu" and not bridge.support.device.is_host:
            bridge.support.device.default_stream.synchronize()


def _handled(stage: _Launch | Call) -> set[Buffer]:
    """The buffers whose tensors a run passes to the stage, or gets from it."""
    if isinstance(stage, _Launch):
        return {*stage.arguments, *stage.results}
    return {*stage.reads, *stage.writes}


class Executable:
    """It holds no live weights: each run takes them from its arguments.

    Attributes:
        declined: The calls that PyTorch makes in each run, with the reasons.
        aside: Those of them that have nothing to do with the device, and so are in no stage.
        fixed: The calls that PyTorch made once, for constants.
    """

    def __init__(
        self,
        recording: Recording,
        arguments: Sequence[Any],
        weights: Collection[int],
        is_frozen: bool,
        device: torch.device,
    ) -> None:
        self.recording, self.device, self._support = recording, device, backend_for(device)
        self._is_frozen, self._outputs = is_frozen, staging.output_buffers(recording)
        calls, self._used = staging.needed_calls(recording)
        own = {each: arguments[at] for each, at in recording.inputs.items() if at in weights}
        in_place = {buffer: each for buffer, each in own.items() if _is_addressable(each)}
        frozen, live = (own, {}) if is_frozen else ({}, in_place)
        self._shared = constants_of(self._support, frozen.values())
        self.fixed = staging.fixed_calls(calls, frozen, self._outputs)
        fixed = set(self.fixed)
        self.calls = [call for call in calls if call not in fixed]
        with torch.inference_mode(False), as_recorded():
            self._constants = self._computed_constants(frozen)
            self.calls = [without_plain_mask(call, self._constants) for call in self.calls]
        self.declined = {call: why for call in self.calls if (why := self._reason_to_decline(call))}
        self.aside = staging.calls_aside(self.calls, device)
        try:
            self._stages = self._compiled_stages(live)
        except REFUSALS:
            self._decline_refused_calls(live)
            self._stages = self._compiled_stages(live)
        # Programs hold most weights, and a run that handled them all would be much slower.
        handled = self._outputs.union(*map(_handled, [*self.aside, *(s for s, _ in self._stages)]))
        self._handled_inputs = {b: at for b, at in recording.inputs.items() if b in handled}
        self._handled_constants = {b: c for b, c in self._constants.items() if b in handled}

    @property
    def programs(self) -> list[dnn.Program]:
        return [stage.program for stage, _ in self._stages if isinstance(stage, _Launch)]

    def run(self, arguments: Sequence[Any], has_own_graphs: bool) -> Tensors:
        """Runs the stages, and gives the buffers that they create for the outputs.

        Without graphs of their own, the programs run step by step.
        """
        tensors = self._given(arguments)
        with as_recorded():
            for stage, dead in self._stages:
                if isinstance(stage, _Launch):
                    stage.run(tensors, self.device, has_own_graphs)
                else:
                    _run_in_pytorch(stage, tensors, self._used)
                for buffer in dead:
                    tensors.pop(buffer, None)
        created = self._outputs.intersection(tensors).difference(self.recording.inputs)
        return {buffer: tensors[buffer] for buffer in created}

    def _given(self, arguments: Sequence[Any]) -> Tensors:
        inputs = {buffer: arguments[at] for buffer, at in self._handled_inputs.items()}
        return inputs | {buffer: each.tensor for buffer, each in self._handled_constants.items()}

    def finish(self, arguments: Sequence[Any], tensors: Tensors) -> Any:
        """Gives the graph's outputs, from what `run` gave or a copy of it."""
        inputs = self.recording.inputs
        if self.aside:
            tensors = self._given(arguments) | tensors
            with as_recorded():
                for call in self.aside:
                    _run_in_pytorch(call, tensors, self._used)

        def output(each: View | Buffer) -> Any:
            if isinstance(each, Buffer):
                return arguments[inputs[each]]
            at = inputs.get(each.buffer)
            return each.of(tensors[each.buffer] if at is None else arguments[at].detach())

        return mapped(output, View | Buffer, self.recording.outputs)

    # Constants

    def _computed_constants(self, frozen: Tensors) -> dict[Buffer, Constant]:
        """Those that the other calls read. Another shape's executable may have them already."""
        derivations: dict[Buffer, Hashable] = {  # `module.half()` keeps a parameter's identity
            buffer: (serial_of(weight), buffer.geometry, buffer.device)
            for buffer, weight in frozen.items()
        }
        for call in self.fixed:
            derivation = _derivation(call, derivations)
            derivations |= {buffer: (derivation, at) for at, buffer in enumerate(call.writes)}
        read = {buffer for call in self.calls for buffer in call.reads} & derivations.keys()
        known = {each: self._shared.by_derivation.get(derivations[each]) for each in read}
        missing = {buffer for buffer, constant in known.items() if constant is None}
        needed, tensors = [], {buffer: weight.detach() for buffer, weight in frozen.items()}
        for call in reversed(self.fixed):
            if not missing.isdisjoint(call.writes):
                missing.update(call.reads)
                needed.append(call)
        for call in reversed(needed):
            _run_in_pytorch(call, tensors, self._used)
        if needed and self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()  # any stream may read them
        share = self._shared.by_derivation.setdefault
        return {b: known[b] or share(derivations[b], Constant(tensors[b])) for b in read}

    def _wrapped(self, buffer: Buffer, tensor: Tensor) -> dnn.Tensor:
        return self._support.device.wrap(tensor.data_ptr(), spec_of(buffer.geometry))

    def _closed_over(self, buffer: Buffer, live: Tensors) -> dnn.Tensor:
        if (constant := self._constants.get(buffer)) is None:
            return self._wrapped(buffer, live[buffer])
        if constant.wrapped is None:
            if not _is_addressable(constant.tensor):
                constant.tensor = copy_for(buffer, constant.tensor)
            constant.wrapped = self._wrapped(buffer, constant.tensor)
        return constant.wrapped

    # Programs

    def _reason_to_decline(self, call: Call) -> str | None:
        if any(buffer in self.recording.inputs for buffer in call.changes):
            return "it writes to an input"  # so PyTorch counts the tensor's versions
        return translating.reason_to_decline(call, self._used, self.device, self._support)

    def _decline_refused_calls(self, live: Tensors) -> None:
        """Finds by trial which calls the backend cannot run. That is slow, and seldom needed."""
        for call in self.calls:
            if call not in self.declined:
                try:
                    self._compiled([call], self._used, live)
                except REFUSALS as error:
                    self.declined[call] = str(error).partition("\n")[0]

    def _compiled_stages(self, live: Tensors) -> list[tuple[_Launch | Call, set[Buffer]]]:
        """Each comes with the buffers that no later one needs."""
        stages: list[tuple[_Launch | Call, set[Buffer]]] = []
        later = set(self._outputs)
        staged = [call for call in self.calls if call not in self.aside]
        for stage in reversed(staging.staged(staged, self.declined)):
            for calls in [stage.calls] if stage.is_program else [[c] for c in stage.calls[::-1]]:
                touched = {buffer for call in calls for buffer in call.reads + call.writes}
                work = self._compiled(calls, later, live) if stage.is_program else calls[0]
                stages.append((work, _handled(work) - later))
                later |= touched
        return stages[::-1]

    def _compiled(self, calls: Sequence[Call], later: set[Buffer], live: Tensors) -> _Launch:
        created = dict.fromkeys(call.results[0].buffer for call in calls if not call.changes)
        taken = dict.fromkeys(each for call in calls for each in call.reads if each not in created)
        closed = {b: self._closed_over(b, live) for b in taken if b in live or b in self._constants}
        arguments = [buffer for buffer in taken if buffer not in closed]
        results = [buffer for buffer in created if buffer in later]

        def function(*symbols: dnn.Tensor) -> list[dnn.Tensor]:
            ops, tensors = Writer(self._support), dict(zip(arguments, symbols, strict=True))
            tensors |= closed | {each: ops.empty(spec_of(each.geometry)) for each in created}
            for call in calls:
                translating.write(call, ops, tensors.__getitem__)
            return [tensors[buffer] for buffer in results]

        specs = [spec_of(buffer.geometry) for buffer in arguments]
        share = self._shared.last_frozen_program if self._is_frozen else None
        program = self._support.compile(function, *specs, freeze=self._is_frozen, share=share)
        if self._is_frozen:
            self._shared.last_frozen_program = program
        return _Launch(program, arguments, results)
