"""The outcomes as a Markdown table and an SVG chart."""

import math
from collections.abc import Iterable, Sequence
from xml.sax.saxutils import escape

from benchmarks.side_by_side.rows import Outcome, Row

_PLOT_WIDTH, _ROW_HEIGHT, _MARGIN = 360, 22, 48
_LETTER_WIDTH = 7  # above the average of the widest common sans-serif font
_MET, _MISSED = "#2a7ab0", "#c8641e"
_LEGEND = "Speed relative to PyTorch. A black mark is the target; orange misses it."


def duration(seconds: float) -> str:
    value, unit = (seconds * 1e3, "ms") if seconds >= 1e-3 else (seconds * 1e6, "µs")
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = header, ["---"] * len(header), *rows
    return "".join(f"| {' | '.join(c.replace('|', '/') for c in line)} |\n" for line in lines)


def _target(row: Row) -> str:
    wanted = ("{:g}x", row.target), ("none under {:g}x", row.floor)
    return ", ".join(text.format(value) for text, value in wanted if value)


def _cells(outcome: Outcome) -> list[str]:
    row = outcome.row
    names = [row.title + ("" if row.clock == "wall" else f", {row.clock} time"), row.peer]
    if outcome.failure:
        return [*names, "", "", "", _target(row), f"**failed:** {outcome.failure}"]
    ratio = f"{outcome.mean('ratio'):.2f}x"
    if len(outcome.results) > 1:
        ratio += f", lowest {outcome.lowest.ratio:.2f}x"
    times = duration(outcome.mean("peer")), duration(outcome.mean("ours"))
    return [*names, *times, ratio, _target(row), "met" if outcome.is_met else "**missed**"]


def table(outcomes: Sequence[Outcome]) -> str:
    header = "Row", "PyTorch as", "PyTorch", "dnnbackend", "Ratio", "Target", "Result"
    return markdown(header, map(_cells, outcomes))


def _label(outcome: Outcome) -> str:
    row = outcome.row
    is_lowest = len(outcome.results) > 1 and not row.target
    title = f"{row.title}, lowest" if is_lowest else row.title
    return f"{title} ({row.peer})".replace("`", "")


def _figure(outcome: Outcome, ratio: float) -> str:
    """The text beside a bar. It adds the lowest ratio if that is under the row's floor."""
    row, lowest = outcome.row, outcome.lowest.ratio
    is_under_floor = row.target and row.floor and lowest < row.floor
    return f"{ratio:.2f}x" + (f", lowest {lowest:.2f}x < {row.floor:g}x" if is_under_floor else "")


def chart(outcomes: Sequence[Outcome], title: str) -> str:
    """Bars run from parity on a logarithmic axis, so that half and twice the speed look alike."""
    outcomes = [outcome for outcome in outcomes if not outcome.failure]
    # Each bar shows the figure that its target is about.
    ratios = [o.mean("ratio") if o.row.target else o.lowest.ratio for o in outcomes]
    targets = [o.row.target or o.row.floor or 1 for o in outcomes]
    powers = [math.log2(each) for each in (0.5, 2, *ratios, *targets)]
    low, high = math.floor(min(powers)), math.ceil(max(powers))
    labels, figures = list(map(_label, outcomes)), list(map(_figure, outcomes, ratios))

    def width_of(texts: list[str]) -> int:
        return _LETTER_WIDTH * max(map(len, texts), default=0) + 20

    start, bottom = width_of(labels), _MARGIN + _ROW_HEIGHT * len(outcomes)
    width = max(start + _PLOT_WIDTH + width_of(figures), width_of([title, _LEGEND]))

    def at(ratio: float) -> int:
        return round(start + _PLOT_WIDTH * (math.log2(ratio) - low) / (high - low))

    def text(x: float, y: float, words: str, anchor: str = "start") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom + 28}" '
        f'width="{width}" font-family="sans-serif" font-size="12" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        text(10, 18, title),
        text(10, 35, _LEGEND),
    ]
    for tick in (2.0**power for power in range(low, high + 1)):
        colour = "#666" if tick == 1 else "#ddd"
        parts.append(f'<path d="M{at(tick)} {_MARGIN}V{bottom}" stroke="{colour}"/>')
        parts.append(text(at(tick), bottom + 16, f"{tick:g}x", "middle"))
    for index, (outcome, ratio, target) in enumerate(zip(outcomes, ratios, targets, strict=True)):
        top, (left, right) = _MARGIN + _ROW_HEIGHT * index, sorted([at(1), at(ratio)])
        parts += [
            text(start - 10, top + 15, labels[index], "end"),
            f'<rect x="{left}" y="{top + 4}" width="{max(right - left, 1)}" height="14" '
            f'fill="{_MET if outcome.is_met else _MISSED}"/>',
            f'<path d="M{at(target)} {top + 1}v20" stroke="#000" stroke-width="2"/>',
            text(start + _PLOT_WIDTH + 10, top + 15, figures[index]),
        ]
    return "\n".join([*parts, "</svg>\n"])
