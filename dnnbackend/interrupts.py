"""Clean-up that survives Ctrl-C.

A signal handler can raise between any two steps of the main thread, so it can cut a `finally`
block short. These helpers then run the clean-up again. So a clean-up must be idempotent, and safe
to run even if the work that it undoes never began.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import NoReturn, TypeVar

from dnnbackend.errors import DnnError

_Result = TypeVar("_Result")

# A signal handler may raise any exception, so an interrupt cannot be told from a clean-up's own
# failure. This limit stops the retries of a clean-up that always fails.
_ATTEMPTS = range(1000)


def always(work: Callable[[], _Result], clean_up: Callable[[], object]) -> _Result:
    """Returns `work()`. `clean_up` has run to completion when this returns or raises."""
    try:
        result = work()
        clean_up()
    except BaseException:
        # Call nothing outside the inner `try`: a second signal is delivered at the next call.
        for _ in _ATTEMPTS:
            try:
                clean_up()
                break
            except DnnError:
                raise
            except BaseException:  # retry; the caller gets the first exception
                continue
        else:
            clean_up()  # to raise its own error
        raise
    return result


def _raise_again() -> NoReturn:
    raise


@contextlib.contextmanager
def ensuring(clean_up: Callable[[], object]) -> Iterator[None]:
    """`always` for a `with` block, with a weaker guarantee.

    If the interrupt arrives inside `contextlib`, `clean_up` runs only when the exception is freed.
    """
    try:
        yield
        clean_up()
    except BaseException:
        always(_raise_again, clean_up)
