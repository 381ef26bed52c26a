"""Does something at each line of a call in turn, so that no test depends on timing."""

import contextlib
import functools
import linecache
import os
import sys
import threading

import numpy as np
import threadpoolctl

import dnnbackend as dnn

_TRACED = (
    os.path.dirname(dnn.__file__),
    threading.__file__,
    contextlib.__file__,
    functools.__file__,
    threadpoolctl.__file__,
    np.seterr.__code__.co_filename,
)


def trace(call, at_line, files=_TRACED):
    """Runs `call`, and `at_line((file, number))` before each line at which a signal can land.

    Python reports a `with` line again just before it leaves the block. No signal lands there.
    """

    def enter(frame, event, argument):
        if not frame.f_code.co_filename.startswith(files):
            return None
        entered = set()

        def step(frame, event, argument):
            if event == "line" and frame.f_lineno:
                place = frame.f_code.co_filename, frame.f_lineno
                if linecache.getline(*place).lstrip().startswith("with "):
                    if place in entered:
                        return step
                    entered.add(place)
                at_line(place)
            return step

        return step

    sys.settrace(enter)
    try:
        return call()
    finally:
        sys.settrace(None)


def visits(call, last_too=False):
    """The first visit of each line that `call` runs, as `(place, nth)`, and perhaps the last."""
    counts = {}
    trace(call, lambda place: counts.update({place: counts.get(place, 0) + 1}))
    firsts = [(place, 1) for place in counts]
    return firsts + [(place, count) for place, count in counts.items() if last_too and count > 1]


def at_visit(visit, call, action):
    """Runs `call`, and `action` when it makes this visit."""
    (wanted, nth), seen = visit, []

    def at_line(place):
        if place == wanted:
            seen.append(place)
            if len(seen) == nth:
                action()

    return trace(call, at_line, files=wanted[0])  # tracing the other files would only take time
