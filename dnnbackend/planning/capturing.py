"""What a call does, and may not do, while a graph is being captured."""

from collections.abc import Mapping
from typing import Any

from dnnbackend.errors import CaptureError
from dnnbackend.ops.methods import Scratch
from dnnbackend.planning.compiled import Compiled
from dnnbackend.planning.runner import Call
from dnnbackend.runtime import captures
from dnnbackend.runtime.allocator import Allocator, CachingAllocator
from dnnbackend.runtime.graph import Recorder
from dnnbackend.runtime.stream import Stream
from dnnbackend.runtime.tensor import Tensor


def refuse_planning(problem: object) -> None:
    if captures.under_way():
        advice = "make the same call, or its plan, once before the capture"
        raise captures.refusal(f"the planning of {problem}", advice)


def _check_replayable(compiled: Compiled, values: Mapping[str, Any]) -> None:
    problem = compiled.problem
    what = "a host fallback" if compiled.uses_host else problem.host_state(values)
    if what:
        raise captures.refusal(what, f"call {problem.op.name} outside the capture")


# Our own capture, `device.capture()`


def check_recorder(recorder: Recorder, stream: Stream) -> None:
    if recorder.device is not stream.device:
        raise captures.refusal(f"work on {stream.device} with that on {recorder.device}")
    if not recorder.is_open:
        raise captures.refusal("a runner that calls other operations", "pin another algorithm")


def check_recordable(
    recorder: Recorder, compiled: Compiled, values: Mapping[str, Any], stream: Stream
) -> None:
    check_recorder(recorder, stream)
    _check_replayable(compiled, values)


def record(
    recorder: Recorder, compiled: Compiled, call: Call, scratch: Scratch, allocator: Allocator
) -> None:
    """Adds the launch to the graph. Its scratch and reserve come from the graph's own pool."""
    problem, given = compiled.problem, vars(call)
    if compiled.scratch_bytes:
        spec = compiled.scratch_spec_for(given)
        if not isinstance(scratch, Tensor):
            pool = recorder.allocator(allocator if scratch is None else scratch)
            scratch = recorder.device.empty(spec, stream=call.stream, allocator=pool)
        call.scratch = Tensor(scratch.memory, spec, scratch.pointer)
    if problem.op.reserve and call.reserve is not None:
        compiled.open_reserve(call, recorder.allocator(allocator))
        recorder.note(call.reserve.memory, written=problem.op.reserve == "writes")
    written = {*problem.output_names, *problem.updated, "scratch"}
    names = *problem.operands, "scratch"
    noted = {name: recorder.note(given[name], written=name in written) for name in names}
    recorder.add(compiled.launch, Call(**given | noted), needs=compiled)


# A framework's capture of its own stream. We are told neither of its end nor of its replays.


def join_framework_capture(
    compiled: Compiled,
    fields: Mapping[str, Any],
    scratch: Scratch,
    allocator: Allocator,
    *,
    allocates_outputs: bool,
) -> None:
    problem = compiled.problem
    _check_replayable(compiled, fields)
    if allocates_outputs or (compiled.reserve_bytes and problem.op.reserve == "writes"):
        check_allocator(allocator, "results")
    if compiled.scratch_bytes:
        check_allocator(allocator if scratch is None else scratch, "scratch")
    for name in fields.keys() & problem.operands.keys():
        fields[name].memory.expose()  # a replay may write it without our knowledge


def check_allocator(allocator: object, what: str) -> None:
    if isinstance(allocator, CachingAllocator):
        raise CaptureError(
            f"a framework's graph cannot keep {what} from our allocator alive; give get_backend "
            "the framework's allocator, or pass buffers as out= and scratch="
        )
