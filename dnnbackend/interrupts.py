"""Clean-up that survives Ctrl-C.

A signal handler can raise between any two steps of the main thread, so it can cut a `finally`
block short. These run the clean-up again when that happens. It must be safe to repeat, and safe to
run when the work that it undoes never began.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

_Result = TypeVar("_Result")


def _to_the_end(clean_up: Callable[[], object]) -> None:
    while True:
        try:
            clean_up()
            return
        except (KeyboardInterrupt, SystemExit):  # one more signal; the caller raises the first
            continue


def always(work: Callable[[], _Result], clean_up: Callable[[], object]) -> _Result:
    """The result of `work`. `clean_up` has run to its end when this returns or raises."""
    try:
        result = work()
        clean_up()
    except BaseException:
        _to_the_end(clean_up)
        raise
    return result


@contextlib.contextmanager
def ensuring(clean_up: Callable[[], object]) -> Iterator[None]:
    """`always` for a `with` block, with a weaker promise.

    If the interrupt lands in `contextlib` itself, `clean_up` runs when the exception is freed.
    """
    try:
        yield
        clean_up()
    except BaseException:
        _to_the_end(clean_up)
        raise
