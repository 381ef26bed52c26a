"""Which graph captures are under way, ours or a framework's, and what must not disturb them."""

from __future__ import annotations

import collections
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from dnnbackend.errors import CaptureError

if TYPE_CHECKING:
    from dnnbackend.runtime.graph import Recorder
    from dnnbackend.runtime.stream import Stream

_Item = TypeVar("_Item")

recorders: dict[int, Recorder] = {}  # by thread; every launch asks whether this is empty
_shared_streams: dict[int, weakref.ref[Stream]] = {}
_postponed: collections.deque[Callable[[], object]] = collections.deque()


def recorder() -> Recorder | None:
    """The recorder of this thread's `with device.capture()`."""
    return recorders.get(threading.get_ident())


def _forget_other_threads() -> None:
    """In a forked child, a new thread may get the id of one that was capturing."""
    for thread in recorders.keys() - {threading.get_ident()}:
        del recorders[thread]


os.register_at_fork(after_in_child=_forget_other_threads)


def watch(stream: Stream) -> None:
    """Notes a stream on which a framework may begin a capture without telling us."""
    serial, forget = stream.serial, _shared_streams.pop
    stream.shared = True
    _shared_streams[serial] = weakref.ref(stream, lambda _: forget(serial, None))


def watched() -> list[Stream]:
    return [stream for reference in _shared_streams.copy().values() if (stream := reference())]


def under_way(stream: Stream | None = None) -> bool:
    """Whether this thread records, or a framework captures `stream` (by default, any)."""
    streams = watched() if stream is None else [stream]
    return recorder() is not None or any(each.is_capturing for each in streams)


def refusal(what: str, advice: str = "do it outside the capture") -> CaptureError:
    return CaptureError(f"a graph cannot replay {what}; {advice}")


def refuse(what: str, stream: Stream | None = None) -> None:
    if under_way(stream):
        raise refusal(what)


def drain(queue: collections.deque[_Item]) -> Iterator[_Item]:
    """Takes each item once, while other threads and the garbage collector do the same."""
    while queue:
        try:
            item = queue.popleft()
        except IndexError:
            return
        yield item


def afterwards(clean_up: Callable[..., object], *arguments: object) -> None:
    """Cleans up now, or after the captures, which a free or a wait for the device would break."""
    _postponed.append(partial(clean_up, *arguments))
    catch_up()


def catch_up() -> None:
    building = recorders and not all(each.is_open for each in recorders.copy().values())
    if _postponed and not building and not under_way():
        for clean_up in drain(_postponed):
            clean_up()
