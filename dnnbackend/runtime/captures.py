"""Tracks graph captures, ours or a framework's, and holds back work that would break them."""

from __future__ import annotations

import collections
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from dnnbackend.errors import CaptureError, InvalidArgumentError
from dnnbackend.interrupts import ensuring

if TYPE_CHECKING:
    from dnnbackend.runtime.graph import Recorder
    from dnnbackend.runtime.stream import Stream

_Item = TypeVar("_Item")


class Tracer(Protocol):
    """Takes a thread's calls, in place of the device, while `support.compile` runs a function."""

    def call(self, planner: Any, *packed: Any) -> Any: ...

    def call_plan(self, plan: Any, operands: Any, values: Any, options: Any) -> Any: ...

    def new_tensor(self, device: Any, spec: Any, value: float | None) -> Any: ...


recorders: dict[int, Recorder] = {}  # by thread id; every launch checks whether it is empty
tracers: dict[int, Tracer] = {}  # likewise
_shared_streams: dict[int, weakref.ref[Stream]] = {}
_deferred: collections.deque[Callable[[], object]] = collections.deque()


def recorder() -> Recorder | None:
    """The recorder of this thread's `with device.capture()` block, or None outside one."""
    return recorders.get(threading.get_ident())


def tracer() -> Tracer | None:
    return tracers.get(threading.get_ident())


def refuse_in_trace(action: str, advice: str) -> None:
    """For what would happen once, now, and not in each call of the program."""
    if tracer():
        raise InvalidArgumentError(f"a compiled function cannot {action}; {advice}")


@contextlib.contextmanager
def traced_by(new: Tracer | None) -> Iterator[None]:
    """Gives this thread's calls to a tracer, or with None to the device, for a `with` block."""
    thread, previous = threading.get_ident(), tracer()

    def use(chosen: Tracer | None) -> None:
        if chosen is None:
            tracers.pop(thread, None)
        else:
            tracers[thread] = chosen

    with ensuring(lambda: use(previous)):
        use(new)
        yield


def _forget_other_threads() -> None:
    """Drops their entries in a forked child, where a new thread could reuse their ids."""
    for by_thread in recorders, tracers:
        for thread in by_thread.keys() - {threading.get_ident()}:
            del by_thread[thread]


os.register_at_fork(after_in_child=_forget_other_threads)


def watch(stream: Stream) -> None:
    """Registers a stream on which a framework may begin a capture without telling us."""
    serial, forget = stream.serial, _shared_streams.pop
    stream.shared = True
    _shared_streams[serial] = weakref.ref(stream, lambda _: forget(serial, None))


def watched() -> list[Stream]:
    return [stream for reference in _shared_streams.copy().values() if (stream := reference())]


def under_way(stream: Stream | None = None) -> bool:
    """Whether this thread is recording, or a framework is capturing `stream` (by default, any)."""
    streams = watched() if stream is None else [stream]
    return recorder() is not None or any(each.is_capturing for each in streams)


def refusal(what: str, advice: str = "do it outside the capture") -> CaptureError:
    return CaptureError(f"a graph cannot replay {what}; {advice}")


def refuse(what: str, stream: Stream | None = None) -> None:
    """Raises `CaptureError` if a capture is under way. `what` names the forbidden action."""
    if under_way(stream):
        raise refusal(what)


def drain(queue: collections.deque[_Item]) -> Iterator[_Item]:
    """Pops every item. Other threads and finalizers may drain the same queue at the same time."""
    while queue:
        try:
            item = queue.popleft()
        except IndexError:
            return
        yield item


def defer_until_capture_ends(clean_up: Callable[..., object], *arguments: object) -> None:
    """Runs `clean_up` now, or after the current captures: a free or a wait would break them."""
    _deferred.append(partial(clean_up, *arguments))
    run_deferred()


def run_deferred() -> None:
    """Runs the deferred clean-ups, unless a capture is under way or any thread builds a graph."""
    building = recorders and not all(each.is_open for each in recorders.copy().values())
    if _deferred and not building and not under_way():
        for clean_up in drain(_deferred):
            clean_up()
