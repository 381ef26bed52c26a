"""The outcome of a run, for a terminal, as JSON and as Markdown."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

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
    failure: Failure | None = None  # testing stops at the first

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
    """Escapes control characters, since names and messages come from the backend."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def _escaped(text: str) -> str:
    """Escapes Markdown's special characters."""
    return re.sub(
        r"[\\`*\[\]<>|&#~!$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", _printable(text).replace("\n", " ")
    )


def terminal_row(cells: Sequence[str] = _HEADINGS) -> str:
    operation, dtype, *counts, worst = cells
    numbers = "  ".join(
        n.rjust(len(heading)) for n, heading in zip(counts, _HEADINGS[2:], strict=False)
    )
    return _printable(f"{operation:<29} {dtype:<10}{numbers}  {worst}".rstrip())


@attrs.frozen
class Report:
    context: Mapping[str, str]  # where and how it ran
    results: Sequence[Result]
    unused_deviations: Sequence[str] = ()
    required: Collection[tuple[str, str]] = ()  # operations and types that must pass a case
    suite_size: int = 0  # the pairs of operation and type in the whole suite, if known

    def total(self, count: str) -> int:
        return sum(getattr(result, count) for result in self.results)

    @property
    def supported(self) -> list[Result]:
        return [result for result in self.results if result.passed]

    @property
    def missing(self) -> list[str]:
        """What was required, and passed no case."""
        passed = {(result.operation, result.dtype) for result in self.supported}
        return ["-".join(pair) for pair in self.required if pair not in passed]

    @property
    def conforms(self) -> bool:
        """Nothing failed, something passed, and nothing that was required is missing."""
        return bool(self.supported) and not (self.total("failed") or self.missing)

    def _coverage(self) -> str:
        tested, untested = len(self.results), self.suite_size - len(self.results)
        operations = len({result.operation for result in self.results})
        supported_operations = len({result.operation for result in self.supported})
        text = (
            f"It passed cases in {supported_operations} of {operations} operations, and in "
            f"{len(self.supported)} of {tested} pairs of operation and type."
        )
        return f"{text} Another {untested} pairs were not run." if untested > 0 else text

    def _verdict(self) -> str:
        counts = [f"{self.total(name)} {name}" for name in ("passed", "failed", "unsupported")]
        counts.append(f"{self.total('deviated')} declared deviations")
        if self.conforms:
            is_whole = not self.total("unsupported") and len(self.supported) == len(self.results)
            outcome = "conforms" if is_whole else "conforms in what it supports"
        elif self.total("failed"):
            outcome = "does not conform"
        elif self.missing:
            outcome = f"does not conform, since it lacks {', '.join(self.missing)}"
        else:
            outcome = "does not conform, since it passed nothing"
        return f"{', '.join(counts)}. The backend {outcome}. {self._coverage()}"

    def _notes(self) -> Iterator[str]:
        runs = sum((Counter(each.runs_by_algorithm) for each in self.results), Counter[str]())
        if runs:
            listed = ", ".join(
                f"{name} ({count})" for name, count in runs.most_common(_ALGORITHMS_SHOWN)
            )
            more = len(runs) - _ALGORITHMS_SHOWN
            yield f"Runs of each algorithm: {listed}" + (f", and {more} more" if more > 0 else "")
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
        document |= {"supported_pairs": len(self.supported), "missing": self.missing}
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
