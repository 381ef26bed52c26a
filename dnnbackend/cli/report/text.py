"""The report for the terminal."""

from dnnbackend.cli.report.model import Report, Row
from dnnbackend.cli.terminal import counted, duration, table
from dnnbackend.cli.wording import abridged

TOP = 20


def time_cells(report: Report, backend: str, rows: list[Row]) -> list[str]:
    """The rows' total time and its share. A star means that some rows were not timed."""
    seconds = sum(row.total(backend) for row in rows)
    if not seconds:
        return ["-", "-"]
    star = "" if all(row.total(backend) for row in rows) else "*"
    return [star + duration(seconds), f"{report.share(backend, seconds):.1%}"]


def _operations(report: Report) -> str:
    heads = ["operation", "problems", "calls"]
    heads += [head for target in report.targets for head in (report.heading(target), "share")]
    lines = [heads]
    for operation, rows in report.by_operation.items():
        times = [cell for name in report.backends for cell in time_cells(report, name, rows)]
        calls = sum(row.entry.calls for row in rows)
        lines.append([operation, f"{len(rows):,}", f"{calls:,}", *times])
    text = table(lines, right=range(1, len(heads)))
    return f"{text}\n* without the problems that were not timed" if "*" in text else text


def _problems(report: Report, top: int) -> str:
    heads = ["calls"]
    for target in report.targets:
        heads += f"{report.heading(target)}/call", "share", "algorithm"
    lines = [[*heads, "problem"]]
    for row in report.rows[:top]:
        cells = [f"{row.entry.calls:,}"]
        for backend, measured in row.results.items():
            each = duration(measured.seconds) if measured.seconds else "-"
            cells += [
                each if measured.is_good else measured.status.upper(),
                time_cells(report, backend, [row])[1],
                measured.algorithm or "-",
            ]
        lines.append([*cells, abridged(row.command)])
    text = table(lines, right=[at for at, head in enumerate(heads) if head != "algorithm"])
    hidden = len(report.rows) - top
    return f"{text}\nand {counted(hidden, 'more problem')}; see --top" if hidden > 0 else text


def render(report: Report, top: int = TOP) -> str:
    failures = (
        f"{row.place}: {measured.status.upper()} on {backend}: {row.command}\n  {measured.detail}"
        for row, backend, measured in report.failures()
    )
    parts = [
        "\n".join(map(str, report.targets)),
        *((_operations(report), _problems(report, top)) if report.rows else ()),
        "\n".join(failures),
        "\n".join(report.summary()),
    ]
    return "\n\n".join(filter(None, parts))
