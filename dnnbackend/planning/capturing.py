"""What a call may do while a graph is being captured."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dnnbackend.errors import CaptureError
from dnnbackend.runtime import captures
from dnnbackend.runtime.allocator import CachingAllocator
from dnnbackend.runtime.graph import Recorder
from dnnbackend.runtime.stream import Stream

if TYPE_CHECKING:
    from dnnbackend.planning.plan import Plan

HOST_FALLBACK = "host_fallback"


def refuse_planning(problem: object) -> None:
    if captures.under_way():
        advice = "make the same call, or its plan, once before the capture"
        raise captures.refusal(f"the planning of {problem}", advice)


def check_replayable(plan: Plan, values: Mapping[str, Any]) -> None:
    what = "a host fallback" if plan.algorithm == HOST_FALLBACK else plan.problem.host_state(values)
    if what:
        raise captures.refusal(what, f"call {plan.problem.signature.method} outside the capture")


def check_recorder(recorder: Recorder, stream: Stream) -> None:
    if recorder.device is not stream.device:
        raise captures.refusal(f"work on {stream.device} with that on {recorder.device}")
    if not recorder.is_open:
        raise captures.refusal("a runner that calls other operations", "pin another algorithm")


def check_allocator(allocator: object, what: str) -> None:
    """For a framework's capture, of whose end and replays our own allocator hears nothing."""
    if isinstance(allocator, CachingAllocator):
        raise CaptureError(
            f"a framework's graph cannot keep {what} from our allocator alive; give get_backend "
            "the framework's allocator, or pass buffers as out= and scratch="
        )
