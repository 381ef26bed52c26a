"""Why a plan runs the algorithm that it does, and how `explain` words that."""

from collections.abc import Callable, Iterable, Mapping

import attrs

from dnnbackend.planning.compiled import Compiled
from dnnbackend.planning.rulings import Ruling
from dnnbackend.planning.tuning_record import TuningRecord


@attrs.frozen
class Choice:
    basis: str
    pinned: bool
    ruling: Ruling | None = None
    unmet: str | None = None  # why the algorithm or the place that the rule asks for was not taken
    seconds: float | None = None  # its time, if it was timed
    record: TuningRecord | None = None  # the one that holds that time
    # These two are lazy, since listing them is slow.
    passed_over: Callable[[], Mapping[str, str]] = dict
    unused_records: Callable[[], Iterable[str]] = tuple

    @property
    def rule_number(self) -> int:
        """Counted from 1. It is 0 if no rule applied."""
        return self.ruling.number if self.ruling else 0

    def explain(self, compiled: Compiled, steps: Iterable[str]) -> str:
        notes = [f"{compiled.scratch_bytes:,} bytes of scratch", *sorted(compiled.traits)]
        if compiled.deterministic:
            notes.append("deterministic")
        if self.seconds is not None:
            notes.append(f"{self.seconds * 1e6:,.1f} us")
        lines = [f"runs {compiled.algorithm} ({', '.join(notes)}): {self.basis}"]
        if self.ruling and self.ruling.number:
            but = f", but {self.unmet}" if self.unmet else ""
            lines.append(f"rule {self.ruling.number} applies: {self.ruling.rule}{but}")
        lines += [f"unused tuning record in {each}" for each in self.unused_records()]
        lines += [f"passed over {name}: {reason}" for name, reason in self.passed_over().items()]
        for number, step in enumerate(steps, 1):
            lines.append(f"step {number}: " + step.replace("\n", "\n  "))
        return "\n  ".join([str(compiled.problem), *lines])


FOR_TIMING = Choice("timing", pinned=True)  # pinned, so that no leaner runner is timed instead
