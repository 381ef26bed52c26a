"""The records as Markdown, and whether they meet the targets."""

import statistics
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import NamedTuple

from benchmarks.side_by_side.report import duration, markdown
from benchmarks.sweep.entries import Record
from benchmarks.sweep.layers import Int8
from benchmarks.sweep.modern_layers import Attention, GroupNorm, LayerNorm

GEOMEAN, FLOOR = 1.0, 0.8  # for each family, direction and format
OWN_BARS = {  # in place of those two
    (LayerNorm.family, "forward"): (1.3, 0.9),
    (LayerNorm.family, "backward"): (1.3, 0.9),
    (GroupNorm.family, "forward"): (1.3, 0.9),
    (GroupNorm.family, "backward"): (1.3, 0.9),
    (Attention.family, "forward"): (0.9, 0),
    (Attention.family, "backward"): (0.7, 0),
}
TARGETS = {  # for the geometric mean, in TARGET_FORMAT
    "depthwise + bias + SiLU": 2.0,
    "1 x 1 + bias + SiLU or GELU": 1.8,
    "groups of 8 to 48, forward": 1.3,
    "int8, against our float16": 0.8,
}
TARGET_FORMAT = "float16 channels-last"
CPU_GEOMEANS = {"channels-last": 0.95, "channels-first": 0.9, "row-major": 0.95}  # of all families
CPU_FLOOR = 0.5

_WORST = 30
_PROFILED = 10
_NAME_LENGTH = 90


class Report(NamedTuple):
    text: str
    is_met: bool


def section(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return f"## {title}\n\n{markdown(header, rows)}\n" if rows else ""


def worst_first(records: Iterable[Record]) -> list[Record]:
    return sorted((each for each in records if each["ratio"]), key=itemgetter("ratio"))


def times(record: Record) -> list[str]:
    return [duration(record["peer"]), duration(record["ours"]), f"{record['ratio']:.2f}x"]


def verdict(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


def failures(records: Sequence[Record]) -> str:
    """Errors and wrong answers, those of the other algorithms too. It is empty if there is none."""
    rows = [
        [record["label"], each.get("algorithm", ""), each["failure"]]
        for record in records
        for each in (record, *record["algorithms"])
        if each.get("failure")
    ]
    return section("Failures", ["Problem", "Algorithm", "Failure"], rows)


def profiles(records: Iterable[Record], count: int) -> str:
    """The `count` longest kernels of each side."""

    def one(record: Record) -> str:
        rows = [
            [side, f"`{k['name'][:_NAME_LENGTH]}`", str(k["launches"]), duration(k["seconds"])]
            for side, kernels in record.get("kernels", {}).items()
            for k in kernels[:count]
        ]
        return section(
            f"Kernels of {record['label']}", ["Side", "Kernel", "Launches", "Time"], rows
        )

    return "".join(map(one, records))


def _grouped(records: Iterable[Record], *fields: str) -> list[tuple[tuple[str, ...], list[Record]]]:
    groups: dict[tuple[str, ...], list[Record]] = {}
    for record in records:
        groups.setdefault(tuple(record[field] for field in fields), []).append(record)
    return sorted(groups.items())


def _geomean(records: Iterable[Record]) -> float:
    ratios = [each["ratio"] for each in records if each["ratio"]]
    return statistics.geometric_mean(ratios) if ratios else 0.0


def _is_met(group: list[Record], geomean: float, floor: float = 0) -> bool:
    is_sound = all(not each["failure"] and each["ratio"] >= floor for each in group)
    return is_sound and _geomean(group) >= geomean


_FIGURES = "Problems", "Geomean", "Batch 1", "Larger", "Lowest", f"Under {FLOOR}x"


def _figures(group: list[Record], floor: float = FLOOR) -> list[str]:
    ratios = [each["ratio"] for each in worst_first(group)]
    batches = (_geomean(r for r in group if (r["batch"] > 1) == larger) for larger in (False, True))
    shown = (f"{r:.2f}x" if r else "" for r in (_geomean(group), *batches, min(ratios, default=0)))
    return [str(len(group)), *shown, str(sum(ratio < floor for ratio in ratios))]


def sweep(records: Sequence[Record]) -> Report:
    against_torch = [each for each in records if each["family"] != Int8.family]
    families, targets, results = [], [], []
    for names, group in _grouped(against_torch, "family", "direction", "format"):
        geomean, floor = OWN_BARS.get(names[:2], (GEOMEAN, FLOOR))
        results.append(_is_met(group, geomean, floor))
        bar = f"{geomean}x" + (f", {floor}x" if floor else "")
        families.append([*names, *_figures(group), bar, verdict(results[-1])])
    for (name, format), group in _grouped((r for r in records if r["target"]), "target", "format"):
        judged = ["", ""]
        if format == TARGET_FORMAT:
            results.append(_is_met(group, TARGETS[name]))
            judged = [f"{TARGETS[name]:g}x", verdict(results[-1])]
        targets.append([name, format, *_figures(group), *judged])
    tables = (
        section(
            "Families: the target is for the geomean, and then the lowest",
            ["Family", "Direction", "Format", *_FIGURES, "Target", "Result"],
            families,
        ),
        section("Targets", ["Row", "Format", *_FIGURES, "Target", "Result"], targets),
    )
    return _report(records, tables, all(results))


def cpu_sweep(records: Sequence[Record]) -> Report:
    targets, results = [], []
    for [format], group in _grouped(records, "format"):
        geomean = CPU_GEOMEANS[format.split()[1]]
        results.append(_is_met(group, geomean, CPU_FLOOR))
        bar = f"{geomean}x, {CPU_FLOOR}x"
        targets.append([format, *_figures(group, CPU_FLOOR), bar, verdict(results[-1])])
    groups = _grouped(records, "family", "direction", "format")
    families = [[*names, *_figures(group, CPU_FLOOR)] for names, group in groups]
    header = *_FIGURES[:-1], f"Under {CPU_FLOOR}x"
    tables = (
        section("Targets", ["Format", *header, "Target", "Result"], targets),
        section("Families", ["Family", "Direction", "Format", *header], families),
    )
    return _report(records, tables, all(results))


def _report(records: Sequence[Record], tables: Iterable[str], is_met: bool) -> Report:
    worst, failed = worst_first(records)[:_WORST], failures(records)
    rows = [[each["label"], *times(each), each["algorithm"]] for each in worst]
    listed = section("The worst problems", ["Problem", "Peer", "Ours", "Ratio", "Algorithm"], rows)
    text = "".join([failed, listed, *tables, profiles(worst[:_PROFILED], 4)])
    return Report(text, is_met and not failed)
