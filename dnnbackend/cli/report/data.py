"""The report as JSON and CSV."""

import csv
import io
import json
from typing import Any

import attrs

from dnnbackend.cli.measure import Measurement
from dnnbackend.cli.report.model import Report, Row
from dnnbackend.cli.terminal import visible

_PROBLEM_COLUMNS = ("command", "operation", "calls", "flops", "file", "line")
_RESULT_COLUMNS = (
    *("backend", "library", "device", "simulated"),
    *attrs.fields_dict(Measurement),
    *("gflop_per_second", "gb_per_second", "total_seconds"),
)


def _problem(row: Row) -> dict[str, Any]:
    entry = row.entry
    values = (
        row.command,
        row.operation,
        entry.calls,
        entry.job.problem.flops,
        entry.file,
        entry.line,
    )
    return dict(zip(_PROBLEM_COLUMNS, values, strict=True))


def _result(row: Row, backend: str) -> dict[str, Any]:
    measured = row.results[backend].to_json(row.entry.job.problem)
    return {**measured, "total_seconds": row.total(backend) or None}


def render_json(report: Report) -> str:
    workload = report.workload
    document = {
        "files": report.files,
        "commands": workload.commands,
        "outside_interface": workload.outside,
        "bad_line_count": workload.bad_line_count,
        "bad_lines": [bad._asdict() for bad in workload.bad_lines],
        "backends": [
            {**t.to_json(), "counts": report.counts(t.name), "total_seconds": report.totals[t.name]}
            for t in report.targets
        ],
        "rules": [{"rule": dict(rule), "problems": count} for _, rule, count in report.matches()],
        "problems": [
            {**_problem(row), "results": {name: _result(row, name) for name in row.results}}
            for row in report.rows
        ],
    }
    return json.dumps(document, indent=1) + "\n"


def _cell(value: object) -> object:
    """Escapes text that a spreadsheet would evaluate as a formula."""
    if not isinstance(value, str):
        return value
    text = visible(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def render_csv(report: Report) -> str:
    """A line for each problem on each backend."""
    buffer = io.StringIO()
    columns = (*_PROBLEM_COLUMNS, *_RESULT_COLUMNS) if report.targets else _PROBLEM_COLUMNS
    # Quote all text, because some spreadsheets also split cells at semicolons.
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(columns)
    for row in report.rows:
        results = [
            {"backend": t.name, **t.to_json(), **_result(row, t.name)} for t in report.targets
        ]
        for result in results or [{}]:
            record = _problem(row) | result
            writer.writerow(_cell(record[column]) for column in columns)
    return buffer.getvalue()
