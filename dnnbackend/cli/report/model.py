"""The results of a replay, and the totals that every format of the report shows."""

import collections
from collections.abc import Iterator, Mapping, Sequence

import attrs

from dnnbackend.cli.backends import Target
from dnnbackend.cli.measure import Measurement, Status
from dnnbackend.cli.terminal import counted, duration
from dnnbackend.cli.wording import label
from dnnbackend.config.rules import Rule
from dnnbackend.driver.logs import Entry, Workload
from dnnbackend.locks import cached_property


@attrs.frozen(slots=False)
class Row:
    entry: Entry
    results: Mapping[str, Measurement]  # by backend; empty in a dry run
    rules: frozenset[int] = frozenset()  # those that matched it or a step of it, on any backend

    @cached_property
    def command(self) -> str:
        return label(self.entry.job)

    @property
    def operation(self) -> str:
        return self.entry.job.problem.op.name

    @property
    def place(self) -> str:
        return f"{self.entry.file}:{self.entry.line}"

    def total(self, backend: str) -> float:
        """The total seconds of its calls on a backend, or 0 if it was not timed."""
        return self.entry.calls * (self.results[backend].seconds or 0)


@attrs.frozen(slots=False)
class Report:
    files: Sequence[str]
    workload: Workload
    targets: Sequence[Target]
    unsorted_rows: Sequence[Row]
    rules: Sequence[Rule] = ()

    @cached_property
    def backends(self) -> list[str]:
        return [target.name for target in self.targets]

    def _sort_key(self, rows: Sequence[Row]) -> list[float]:
        """The time on each backend in turn, then the number of calls."""
        times = [sum(row.total(backend) for row in rows) for backend in self.backends]
        return [*times, sum(row.entry.calls for row in rows)]

    @cached_property
    def rows(self) -> list[Row]:
        return sorted(self.unsorted_rows, key=lambda row: self._sort_key([row]), reverse=True)

    @cached_property
    def by_operation(self) -> dict[str, list[Row]]:
        groups = collections.defaultdict(list)
        for row in self.rows:
            groups[row.operation].append(row)
        return dict(sorted(groups.items(), key=lambda pair: self._sort_key(pair[1]), reverse=True))

    @cached_property
    def totals(self) -> dict[str, float]:
        return {backend: sum(row.total(backend) for row in self.rows) for backend in self.backends}

    def share(self, backend: str, seconds: float) -> float:
        return seconds / (self.totals[backend] or 1)

    def heading(self, target: Target) -> str:
        return f"{target.name} (simulated)" if target.is_simulated else target.name

    def counts(self, backend: str) -> dict[Status, int]:
        found = collections.Counter(row.results[backend].status for row in self.rows)
        return {status: found[status] for status in Status if found[status]}

    def failures(self) -> Iterator[tuple[Row, str, Measurement]]:
        for row in self.unsorted_rows:
            yield from ((row, name, each) for name, each in row.results.items() if not each.is_good)

    @property
    def is_good(self) -> bool:
        return not (self.workload.bad_line_count or any(self.failures()))

    def matches(self) -> Iterator[tuple[int, Rule, int]]:
        """Each rule, with its number and with how many problems it matched."""
        for number, rule in enumerate(self.rules, 1):
            yield number, rule, sum(number in row.rules for row in self.rows)

    def summary(self) -> Iterator[str]:
        workload, calls = self.workload, sum(row.entry.calls for row in self.rows)
        yield (
            f"{counted(workload.commands, 'command')}: "
            f"{counted(len(self.rows), 'distinct problem')} in {counted(calls, 'call')}"
        )
        yield from left_out(workload)
        for number, rule, count in self.matches():
            yield f"rule {number} matched {counted(count, 'problem')}: {rule}"
        for target in self.targets:
            counts = ", ".join(f"{n:,} {status}" for status, n in self.counts(target.name).items())
            timed = sum(bool(row.total(target.name)) for row in self.rows)
            scope = "all" if timed == len(self.rows) else f"the {timed:,} that were timed"
            total = f"; {duration(self.totals[target.name])} for {scope}" if timed else ""
            yield f"{self.heading(target)}: {counts or 'nothing ran'}{total}"


def left_out(workload: Workload) -> Iterator[str]:
    """The summary's lines about what was not run."""
    if workload.outside:
        names = (f"{name} ({counted(n, 'line')})" for name, n in workload.outside.most_common())
        yield f"not run, outside the interface or the command format: {', '.join(names)}"
    if workload.bad_line_count:
        yield f"not run: {counted(workload.bad_line_count, 'bad line')}"
