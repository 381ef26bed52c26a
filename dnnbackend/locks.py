"""Locks that a forked child finds free. Every lock of the package comes from here."""

import functools
import os
import threading
import weakref
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

Lock = AbstractContextManager[bool]

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def new_lock() -> Lock:
    """It is reentrant, because a finalizer can run in the middle of any locked section."""
    _locks.add(lock := threading.RLock())
    return lock


def _free_other_threads_locks() -> None:
    """Only the forking thread lives on in a child, so nothing else would release these."""
    for lock in list(_locks):
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()


os.register_at_fork(after_in_child=_free_other_threads_locks)

# For an import: a child could neither take its lock nor use its half-made module.
delaying_forks = threading.RLock()
os.register_at_fork(
    before=delaying_forks.acquire,
    after_in_parent=delaying_forks.release,
    after_in_child=delaying_forks.release,
)

if TYPE_CHECKING:
    cached_property = functools.cached_property
else:

    class cached_property(functools.cached_property):
        """Without the lock that Python 3.11's has. Of two threads' values, the first stays."""

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))
