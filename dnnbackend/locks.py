"""Fork-safe locks, which are reset in a forked child. The package uses no others."""

import functools
import os
import threading
import weakref
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

Lock = AbstractContextManager[bool]

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def new_lock() -> Lock:
    """Creates a lock. It is reentrant, because a finalizer can run inside any locked section."""
    _locks.add(lock := threading.RLock())
    return lock


def _free_other_threads_locks() -> None:
    """Resets locks that other threads held at the fork: those threads do not exist in the child."""
    for lock in list(_locks):
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()


os.register_at_fork(after_in_child=_free_other_threads_locks)

# Hold this to make forks wait, during an import or a C function that takes a lock of its own. A
# child forked in the middle of one could neither take that lock nor use what is half made.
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
        """Omits Python 3.11's lock, which is not fork-safe. In a race, the first value wins."""

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))
