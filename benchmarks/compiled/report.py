"""The records as Markdown, and whether they meet the targets."""

import collections
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from benchmarks.side_by_side.report import duration
from benchmarks.sweep.entries import Record
from benchmarks.sweep.report import Report, profiles, section, verdict

_PROFILED_KERNELS = 12
_MOST_MEMORY = 1.5  # times eager PyTorch's


class Row(NamedTuple):
    title: str
    peer: str
    is_frozen: bool
    field: str  # of the records, in seconds
    geomean: float
    floor: float = 0


ROWS = (
    Row("GPU time, frozen", "inductor", True, "gpu", 1.2, 0.9),
    Row("GPU time, live weights", "inductor", False, "gpu", 1.1),
    Row("Wall time", "reduce-overhead", True, "wall", 1.2),
    Row("Wall time", "eager", True, "wall", 3),
    Row("First result", "inductor", True, "first", 2),
)
CPU_ROWS = (
    Row("Wall time", "inductor", True, "wall", 1),
    Row("Wall time", "eager", True, "wall", 1.4),
)


def _seconds(value: float | None) -> str:
    return "" if not value else f"{value:.1f} s" if value >= 1 else duration(value)


def _cell(value: float | None, unit: str = "x") -> str:
    return f"{value:.2f}{unit}" if value else ""


def side_of(record: Record) -> str:
    return record["contender"] + ("" if record["is_frozen"] else "-live")


def kernels(record: Record) -> list[Record]:
    """A record's launches, gathered by kernel, from the most time down."""
    times = collections.defaultdict(list)
    for launch in record.get("launches", []):
        times[launch["name"]].append(launch["seconds"])
    found = [{"name": name, "launches": len(t), "seconds": sum(t)} for name, t in times.items()]
    return sorted(found, key=lambda each: -each["seconds"])


def _memory(ours: Record) -> float | None:
    if "eager_peak_bytes" not in ours:
        return None
    return (ours["peak_bytes"] - ours["folded_bytes"]) / ours["eager_peak_bytes"]


def report_on(
    records: Sequence[Record],
    cases: Sequence[str],
    chosen: Sequence[str],
    rows: Sequence[Row] = ROWS,
) -> Report:
    """A row is met only if every case has been measured for it, with right answers."""
    found = {(each["case"], side_of(each)): each for each in records}

    def sides(row: Row) -> tuple[str, str]:
        suffix = "" if row.is_frozen else "-live"
        return f"ours{suffix}", row.peer + suffix

    def ratio(row: Row, case: str) -> float | None:
        ours, peer = (found.get((case, side), {}) for side in sides(row))
        is_sound = all(row.field in each and not each.get("failure") for each in (ours, peer))
        return peer[row.field] / ours[row.field] if is_sound else None

    def memory(case: str) -> float | None:
        return _memory(found.get((case, "ours"), {}))

    def measured(figure: Callable[[str], float | None]) -> list[float]:
        return [each for each in map(figure, cases) if each]

    rows = [row for row in rows if set(sides(row)) <= set(chosen)]
    targets, results = [], []
    for row in rows:
        ratios = measured(lambda case, row=row: ratio(row, case))
        mean, lowest = statistics.geometric_mean(ratios) if ratios else 0, min(ratios, default=0)
        results.append(len(ratios) == len(cases) and mean >= row.geomean and lowest >= row.floor)
        target = f"{row.geomean}x" + (f", none under {row.floor}x" if row.floor else "")
        figures = f"{len(ratios)} of {len(cases)}", _cell(mean), _cell(lowest), target
        targets.append([row.title, row.peer, *figures, verdict(results[-1])])
    if shares := measured(memory):
        results.append(len(shares) == len(cases) and max(shares) <= _MOST_MEMORY)
        figures = f"{statistics.geometric_mean(shares):.2f} times", f"{max(shares):.2f} times"
        count, target = f"{len(shares)} of {len(cases)}", f"at most {_MOST_MEMORY} times"
        targets.append(["Peak memory", "eager", count, *figures, target, verdict(results[-1])])

    ratios = [
        [case, *(_cell(ratio(row, case)) for row in rows), _cell(memory(case), "")]
        for case in cases
    ]
    ordered = [found[case, side] for case in cases for side in chosen if (case, side) in found]
    figures = [
        [
            each["case"],
            side_of(each),
            *(_seconds(each.get(field)) for field in ("gpu", "wall", "first")),
            f"{each['error']:.1e}" if "error" in each else "",
        ]
        for each in ordered
    ]
    failed = [
        [each["case"], side_of(each), each["failure"]] for each in ordered if each.get("failure")
    ]
    profiled = [
        {
            "label": f"{case}, {row.title.removeprefix('GPU time, ')}",
            "kernels": {side: kernels(found.get((case, side), {})) for side in sides(row)},
        }
        for row in rows
        if row.peer == "inductor" and row.field != "first"
        for case in cases
        if (ratio(row, case) or 0) < row.geomean
    ]
    titles = (f"{row.title} ({row.peer})" for row in rows)
    parts = (
        section("Failures", ["Case", "Contender", "Failure"], failed),
        section(
            "Targets", ["Row", "Peer", "Cases", "Geomean", "Worst", "Target", "Result"], targets
        ),
        section("The peer's time over ours", ["Case", *titles, "Memory"], ratios if rows else []),
        section("Times", ["Case", "Contender", "GPU", "Wall", "First result", "Error"], figures),
        profiles(profiled, _PROFILED_KERNELS),
    )
    is_whole = len(ordered) == len(cases) * len(chosen)
    return Report("".join(parts), is_whole and all(results) and not failed)
