"""The result of running a job."""

from enum import StrEnum
from typing import Any

import attrs

from dnnbackend.ops.problem import Problem


class Status(StrEnum):
    VERIFIED = "verified"
    UNVERIFIED = "unverified"  # it ran with verification turned off
    WRONG = "wrong"
    UNSUPPORTED = "unsupported"
    TOO_LARGE = "too large"
    ERROR = "error"


@attrs.frozen
class Measurement:
    """One algorithm's result. Times are means per launch."""

    status: Status
    detail: str = ""  # what went wrong
    algorithm: str | None = None
    scratch_bytes: int | None = None
    kernel_seconds: float | None = None
    wall_seconds: float | None = None
    error_ratio: float | None = None  # the worst error, as a fraction of its bound

    @property
    def is_good(self) -> bool:
        return self.status in (Status.VERIFIED, Status.UNVERIFIED)

    @property
    def seconds(self) -> float | None:
        return self.kernel_seconds or self.wall_seconds

    def rates(self, problem: Problem) -> tuple[float, float] | tuple[None, None]:
        """GFLOP/s, counting the direct algorithm's flops, and GB/s, counting each operand once."""
        if not self.seconds:
            return None, None
        nbytes = sum(spec.nbytes for spec in problem.operands.values())
        return problem.flops / self.seconds / 1e9, nbytes / self.seconds / 1e9

    def to_json(self, problem: Problem) -> dict[str, Any]:
        gflops, gbps = self.rates(problem)
        return {**attrs.asdict(self), "gflop_per_second": gflops, "gb_per_second": gbps}


@attrs.frozen
class Outcome:
    """The chosen algorithm's measurement. Only --explain fills in the next two fields."""

    chosen: Measurement
    others: tuple[Measurement, ...] = ()
    explanation: str = ""
    rules: frozenset[int] = frozenset()  # the numbers of those that matched it, or a step of it

    @property
    def is_good(self) -> bool:
        """Whether the chosen algorithm succeeded, and no other was wrong or ended in an error."""
        faults = Status.WRONG, Status.ERROR
        return self.chosen.is_good and not any(each.status in faults for each in self.others)
