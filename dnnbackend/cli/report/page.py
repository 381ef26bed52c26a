"""The report as one HTML page, which has no script and loads nothing."""

import html
import re
from collections.abc import Iterable, Iterator

from dnnbackend.cli.report.model import Report, Row
from dnnbackend.cli.report.text import time_cells
from dnnbackend.cli.terminal import counted, visible
from dnnbackend.cli.wording import MEASUREMENT_HEADS, abridged, measurement_cells

_CHARTED_PROBLEMS = 10
_COLOURS = ("#2a78c8", "#e08a1e", "#2f9e77", "#b5619b")
_HEAD = """\
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 76rem; margin: auto; padding: 1rem; }
body { overflow-wrap: anywhere; }
h1 { font-size: 1.5rem; }
h2 { font-size: 1.15rem; margin-top: 2rem; }
code { font: 12.5px/1.4 ui-monospace, monospace; }
code span { display: inline-block; white-space: pre-wrap; }
.warning { border-left: 4px solid #e08a1e; background: #e08a1e22; padding: .6rem .9rem; }
.key { display: inline-block; width: .8em; height: .8em; margin-right: .4em; }
.chart { display: grid; grid-template-columns: fit-content(45%) 1fr; gap: .45rem 1rem; }
.chart > * { align-self: center; }
.bar { display: flex; align-items: center; gap: .5em; font-size: 13px; white-space: nowrap; }
.bar i { height: .95em; min-width: 1px; flex: none; }
.wide { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-size: 13.5px; }
tbody { border-top: 1px solid #8884; }
th, td { padding: .25rem .5rem; text-align: right; white-space: nowrap; vertical-align: top; }
.words { text-align: left; }
.problem { text-align: left; white-space: normal; min-width: 16rem; }
.bad { color: #d93b3b; font-weight: 600; }
@media (max-width: 40rem) { .chart { grid-template-columns: 1fr; } }
</style>"""


class _Markup(str):
    """Text that is HTML already. All other text is escaped."""


def _tag(name: str, *children: str | Iterable[str], **attributes: object) -> _Markup:
    parts = (p for child in children for p in ([child] if isinstance(child, str) else child))
    inner = "".join(p if isinstance(p, _Markup) else html.escape(visible(p)) for p in parts)
    settings = "".join(
        f' {key.rstrip("_")}="{html.escape(str(value))}"' for key, value in attributes.items()
    )
    return _Markup(f"<{name}{settings}>{inner}</{name}>")


def _code(text: str) -> _Markup:
    """Marks up a command so that it wraps only before a flag."""
    pieces = (_tag("span", piece) for piece in re.split(r"(?<= )(?=-)", text))
    return _tag("code", pieces)


def _colour(report: Report, backend: str) -> str:
    return f"background: {_COLOURS[report.backends.index(backend) % len(_COLOURS)]}"


def _chart(report: Report, groups: list[tuple[str, list[Row]]]) -> _Markup:
    def total(rows: list[Row], backend: str) -> float:
        return sum(row.total(backend) for row in rows)

    longest = max(total(rows, name) for _, rows in groups for name in report.backends) or 1

    def bars(rows: list[Row]) -> Iterator[str]:
        for target in report.targets:
            seconds, colour = total(rows, target.name), _colour(report, target.name)
            text = ", ".join(time_cells(report, target.name, rows)) if seconds else "not timed"
            width = f"calc((100% - 13rem) * {seconds / longest:.4f})"
            bar = _tag("i", style=f"width: {width}; {colour}")
            if target.is_simulated:
                text += " (simulated)"
            yield _tag("div", bar, text, class_="bar", title=target.name)

    cells = (cell for name, rows in groups for cell in (_code(name), _tag("div", bars(rows))))
    return _tag("div", cells, class_="chart")


def _table_rows(report: Report, row: Row) -> Iterator[str]:
    span = max(len(report.targets), 1)
    lead = [
        _tag("td", _code(row.command), class_="problem", rowspan=span, title=row.place),
        _tag("td", f"{row.entry.calls:,}", rowspan=span),
    ]
    if not report.targets:
        yield _tag("tr", lead)
    for target in report.targets:
        measured = row.results[target.name]
        algorithm, *figures, verdict = measurement_cells(row.entry.job.problem, measured)
        style = "words" if measured.is_good else "words bad"
        yield _tag(
            "tr",
            lead if target is report.targets[0] else (),
            (_tag("td", text, class_="words") for text in (report.heading(target), algorithm)),
            (_tag("td", text) for text in (*figures, *time_cells(report, target.name, [row]))),
            _tag("td", verdict.partition(" (")[0], class_=style, title=verdict),
        )


def _table(report: Report) -> _Markup:
    heads = ["problem", "calls"]
    if report.targets:
        heads += "backend", *MEASUREMENT_HEADS[:-1], "total", "share", "result"
    words = "problem", "backend", "algorithm", "result"
    head = _tag("tr", (_tag("th", text, class_="words" if text in words else "") for text in heads))
    bodies = (_tag("tbody", _table_rows(report, row)) for row in report.rows)
    return _tag("div", _tag("table", _tag("thead", head), bodies), class_="wide")


def _failures(report: Report) -> Iterator[str]:
    for row, backend, measured in report.failures():
        verdict = _tag("span", f"{measured.status} on {backend}", class_="bad")
        summary = _tag("summary", f"{row.place}: ", verdict, ": ", _code(abridged(row.command)))
        reasons = (_tag("p", line) for line in measured.detail.splitlines())
        yield _tag("details", summary, reasons)
    yield from (_tag("div", str(bad)) for bad in report.workload.bad_lines)
    if more := report.workload.bad_line_count - len(report.workload.bad_lines):
        yield _tag("div", f"and {counted(more, 'more bad line')}")


def _body(report: Report, title: str) -> Iterator[str]:
    yield _tag("h1", title)
    for target in report.targets:
        key = _tag("span", class_="key", style=_colour(report, target.name))
        yield _tag("p", key, str(target), class_="warning" if target.is_simulated else "")
    yield _tag("ul", (_tag("li", line) for line in report.summary()))
    if failures := list(_failures(report)):
        yield from (_tag("h2", "Failures and bad lines"), _tag("div", failures))
    if any(report.totals.values()):
        yield _tag("h2", "Time by operation")
        yield (chart := _chart(report, list(report.by_operation.items())))
        if ">*" in chart:
            yield _tag("p", "A time marked * leaves out problems that were not timed.")
        yield _tag("h2", "The costliest problems")
        yield _chart(
            report, [(abridged(row.command), [row]) for row in report.rows[:_CHARTED_PROBLEMS]]
        )
    if report.rows:
        yield from (_tag("h2", "Every problem"), _table(report))


def render(report: Report) -> str:
    title = f"Replay of {', '.join(report.files)}"
    head = _tag("head", _Markup(_HEAD), _tag("title", title))
    return f"<!DOCTYPE html>\n{_tag('html', head, _tag('body', _body(report, title)), lang='en')}\n"
