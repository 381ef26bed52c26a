"""Hands a call to the reference, for the rare data that oneDNN gets wrong."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from dnnbackend import Call, Runner
from dnnbackend.extend import Slot
from dnnbackend.onednn.schedule import Schedule, memory_order
from dnnbackend.onednn.sums import sum_rows

Launch = Callable[[Call], None]

_CHECKED_PARTS = 64


def launch_of(inherited: Sequence[Runner]) -> Launch:
    """That of the reference's first runner, which needs no scratch and is right on any data."""
    assert inherited[0].launch is not None
    return inherited[0].launch


def redo_unless_finite(schedule: Schedule, slot: Slot, exact: Launch) -> None:
    """Launches `exact` if the slot has a NaN or an infinity, either of which its sum would show."""

    def check(call: Call, terms: Any) -> None:
        if not math.isfinite(sum(terms.tolist())):
            exact(call)

    terms = schedule.staged(slot.permute(memory_order(slot)), dtype=slot.dtype).reshape((-1,))
    if terms.size > _CHECKED_PARTS:
        sums = schedule.floats(math.gcd(terms.size, _CHECKED_PARTS))
        sum_rows(schedule, terms, sums)
        terms = sums
    schedule.in_numpy(check, terms)
