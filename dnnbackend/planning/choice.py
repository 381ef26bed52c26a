"""Why a plan runs the algorithm that it does, and how `explain` words that."""

from collections.abc import Callable, Iterable, Mapping

import attrs

from dnnbackend.planning.compiled import Compiled


@attrs.frozen
class Choice:
    basis: str
    pinned: bool
    seconds: float | None = None  # its time, if it was timed
    passed_over: Callable[[], Mapping[str, str]] = dict  # lazy, since listing them is slow

    def explain(self, compiled: Compiled, steps: Iterable[str]) -> str:
        notes = [f"{compiled.scratch_bytes:,} bytes of scratch", *sorted(compiled.traits)]
        if compiled.deterministic:
            notes.append("deterministic")
        if self.seconds is not None:
            notes.append(f"{self.seconds * 1e6:,.1f} us")
        lines = [f"runs {compiled.algorithm} ({', '.join(notes)}): {self.basis}"]
        lines += [f"passed over {name}: {reason}" for name, reason in self.passed_over().items()]
        for number, step in enumerate(steps, 1):
            lines.append(f"step {number}: " + step.replace("\n", "\n  "))
        return "\n  ".join([str(compiled.problem), *lines])


FOR_TIMING = Choice("timing", pinned=True)  # pinned, so that no leaner runner is timed instead
