"""The outcome of a run, for a terminal, as JSON and as Markdown."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import attrs

REPORT_VERSION = 1
_ALGORITHMS_SHOWN = 30
_HEADINGS = (
    "Operation",
    "Type",
    "Passed",
    "Failed",
    "Unsupported",
    "Deviations",
    "Runs",
    "Worst error / bound",
)


@attrs.frozen
class Failure:
    message: str
    reproducer: str

    def __str__(self) -> str:
        return f"{self.message}\n\n{self.reproducer}" if self.reproducer else self.message


@attrs.frozen
class Result:
    """Counts cases of one operation and type. `runs` counts each runner of each case."""

    operation: str
    dtype: str
    passed: int = 0
    unsupported: int = 0
    deviations: Mapping[str, int] = attrs.field(factory=dict)  # by their reasons
    runs_by_algorithm: Mapping[str, int] = attrs.field(factory=dict)
    worst_error: float = 0.0
    worst_algorithm: str | None = None
    failure: Failure | None = None  # the first ends the search

    @property
    def failed(self) -> int:
        return int(self.failure is not None)

    @property
    def runs(self) -> int:
        return sum(self.runs_by_algorithm.values())

    @property
    def deviated(self) -> int:
        return sum(self.deviations.values())

    def cells(self) -> tuple[str, ...]:
        worst = (
            f"{self.worst_error:.2f} {self.worst_algorithm or ''}".strip() if self.passed else ""
        )
        counts = self.passed, self.failed, self.unsupported, self.deviated, self.runs
        return self.operation, self.dtype, *map(str, counts), worst


def _printable(text: str) -> str:
    """Names and messages come from the backend, and must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def _escaped(text: str) -> str:
    """Text that stays text in Markdown."""
    return re.sub(
        r"[\\`*\[\]<>|&#~!$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", _printable(text).replace("\n", " ")
    )


def terminal_row(cells: Sequence[str] = _HEADINGS) -> str:
    operation, dtype, *counts, worst = cells
    numbers = "  ".join(
        n.rjust(len(heading)) for n, heading in zip(counts, _HEADINGS[2:], strict=False)
    )
    return _printable(f"{operation:<25}{dtype:<10}{numbers}  {worst}".rstrip())


@attrs.frozen
class Report:
    context: Mapping[str, str]  # where and how it ran
    results: Sequence[Result]
    unused_deviations: Sequence[str] = ()

    def total(self, count: str) -> int:
        return sum(getattr(result, count) for result in self.results)

    @property
    def conforms(self) -> bool:
        """Nothing failed, and something passed."""
        return not self.total("failed") and self.total("passed") > 0

    def _verdict(self) -> str:
        counts = ", ".join(
            f"{self.total(name)} {name}" for name in ("passed", "failed", "unsupported")
        )
        outcome = "conforms" if self.conforms else "does not conform"
        cause = "" if self.conforms or self.total("failed") else ", since it passed nothing"
        return (
            f"{counts}, {self.total('deviated')} declared deviations. The backend {outcome}{cause}."
        )

    def _notes(self) -> Iterator[str]:
        runs = sum((Counter(each.runs_by_algorithm) for each in self.results), Counter[str]())
        if runs:
            listed = ", ".join(
                f"{name} ({count})" for name, count in runs.most_common(_ALGORITHMS_SHOWN)
            )
            more = len(runs) - _ALGORITHMS_SHOWN
            yield f"Runs of each algorithm: {listed}" + f", and {more} more" * (more > 0)
        for reason in dict.fromkeys(
            reason for result in self.results for reason in result.deviations
        ):
            where = dict.fromkeys(
                each.operation for each in self.results if reason in each.deviations
            )
            yield f"Declared deviation in {', '.join(where)}: {reason}"
        yield from (f"Declared, but not seen: {reason}" for reason in self.unused_deviations)

    def terminal_header(self) -> str:
        lines = [_printable(f"{name}: {value}") for name, value in self.context.items()]
        return "\n".join([*lines, "", terminal_row()])

    def terminal_summary(self) -> str:
        failures = [
            f"FAILED {r.operation}-{r.dtype}\n{r.failure}" for r in self.results if r.failure
        ]
        return _printable(
            "\n\n".join(["", *failures, "\n".join([*self._notes(), self._verdict()])])
        )[1:]

    def to_json(self) -> str:
        totals = {
            name: self.total(name) for name in ("passed", "failed", "unsupported", "deviated")
        }
        results = [{**attrs.asdict(result), "failed": result.failed} for result in self.results]
        document = {"version": REPORT_VERSION, **self.context, "conforms": self.conforms, **totals}
        document |= {"unused_deviations": list(self.unused_deviations), "results": results}
        return json.dumps(document, indent=1) + "\n"

    def to_markdown(self) -> str:
        lines = [f"# Conformance of {_escaped(self.context['backend'])}", "", self._verdict(), ""]
        lines += [f"- {name}: {_escaped(value)}" for name, value in self.context.items()]
        lines += [f"- {_escaped(note)}" for note in self._notes()]
        rows = [_HEADINGS, ["---", "---", *["--:"] * 5, "---"]]
        rows += [[_escaped(cell) for cell in result.cells()] for result in self.results]
        lines += ["", *(f"| {' | '.join(row)} |" for row in rows)]
        for result in (each for each in self.results if each.failure):
            block = [f"    {line}" for line in _printable(str(result.failure)).splitlines()]
            lines += ["", f"## Failed: {result.operation}, {result.dtype}", "", *block]
        return "\n".join(lines) + "\n"
