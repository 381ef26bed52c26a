"""Keeps waits for a whole device away from stream captures, which they would invalidate."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

from dnnbackend.locks import Lock, new_lock

_Result = TypeVar("_Result")


def _holding(locks: Sequence[Lock], work: Callable[[], _Result]) -> _Result:
    """Nests `with` blocks, because Ctrl-C can make an `ExitStack` lose a lock."""
    if not locks:
        return work()
    with locks[0]:
        return _holding(locks[1:], work)


class CaptureGate:
    """Lets in either one capture, or any number of waits.

    Waits must not queue behind each other: one device's work may depend on work that a thread will
    give to another device only after its own wait.
    """

    def __init__(self) -> None:
        self._entrance = new_lock()
        self._waits = weakref.WeakValueDictionary[int, Lock]()  # one for each thread that waits

    def waiting(self, wait: Callable[[], object]) -> None:
        thread = threading.get_ident()
        # A finalizer may wait within a wait. It must skip the entrance, where a capture may be
        # waiting for this thread.
        if (own := self._waits.get(thread)) is None:
            with self._entrance:
                own = self._waits.setdefault(thread, new_lock())
        with own:
            wait()

    def capturing(self, capture: Callable[[], _Result]) -> _Result:
        with self._entrance:
            return _holding(list(self._waits.values()), capture)
