"""Clean-up that survives Ctrl-C.

A signal handler can raise between any two steps of the main thread, so it can cut a `finally`
block short. These run the clean-up again when that happens. It must be safe to repeat, and safe to
run when the work that it undoes never began.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import NoReturn, TypeVar

from dnnbackend.errors import DnnError

_Result = TypeVar("_Result")

# A handler may raise any exception, so only this limit ends a clean-up that fails by itself.
_ATTEMPTS = range(1000)


def always(work: Callable[[], _Result], clean_up: Callable[[], object]) -> _Result:
    """The result of `work`. `clean_up` has run to its end when this returns or raises."""
    try:
        result = work()
        clean_up()
    except BaseException:
        # Nothing is called outside the inner `try`, as a second signal lands at the next call.
        for _ in _ATTEMPTS:
            try:
                clean_up()
                break
            except DnnError:
                raise
            except BaseException:  # the caller gets the first
                continue
        else:
            clean_up()  # to raise its own error
        raise
    return result


def _raise_again() -> NoReturn:
    raise


@contextlib.contextmanager
def ensuring(clean_up: Callable[[], object]) -> Iterator[None]:
    """`always` for a `with` block, with a weaker promise.

    If the interrupt lands in `contextlib` itself, `clean_up` runs when the exception is freed.
    """
    try:
        yield
        clean_up()
    except BaseException:
        always(_raise_again, clean_up)
