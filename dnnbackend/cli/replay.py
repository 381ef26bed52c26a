"""`dnnbackend replay`: runs each distinct problem of some logs."""

import argparse
from collections.abc import Iterator, Sequence

import attrs

from dnnbackend.cli import files
from dnnbackend.cli.backends import Target, add_backend_option, open_targets
from dnnbackend.cli.measure import measure
from dnnbackend.cli.report import data, page, text
from dnnbackend.cli.report.model import Report, Row
from dnnbackend.cli.terminal import complain, progress, say
from dnnbackend.config import Config
from dnnbackend.config.rules import first_match
from dnnbackend.driver.flags import SIZE
from dnnbackend.driver.logs import Entry
from dnnbackend.errors import InvalidArgumentError

_FORMATS = {"csv": data.render_csv, "json": data.render_json, "html": page.render}


def _positive(word: str) -> int:
    try:
        return int(SIZE(word))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    files.add_logs_argument(parser)
    add_backend_option(parser)
    add = parser.add_argument
    add("--dry-run", action="store_true", help="only parse, validate and count")
    add("--no-verify", action="store_true", help="only time the problems")
    add("--iterations", type=_positive, metavar="N", help="timed launches, in place of each -i")
    add("--top", type=_positive, metavar="N", help=f"problems to list (default {text.TOP})")
    for name in _FORMATS:
        add(
            f"--{name}",
            nargs="?",
            const=files.STANDARD,
            metavar="FILE",
            help=f"write the whole report as {name.upper()}; without FILE, to standard output",
        )


def _refuse_ineffective_options(arguments: argparse.Namespace, outputs: dict[str, str]) -> None:
    for name in "backend", "no_verify", "iterations":
        if arguments.dry_run and getattr(arguments, name):
            raise InvalidArgumentError(f"--{name.replace('_', '-')} has no effect with --dry-run")
    if arguments.top and files.STANDARD in outputs.values():
        raise InvalidArgumentError("--top shortens only the table, which is not printed here")


def _rows(
    entries: Sequence[Entry], targets: Sequence[Target], arguments: argparse.Namespace
) -> Iterator[Row]:
    with progress("replaying", len(entries)) as advance:
        for entry in entries:
            controls = attrs.evolve(
                entry.controls,
                verify=entry.controls.verify and not arguments.no_verify,
                iterations=arguments.iterations or entry.controls.iterations,
            )
            outcomes = {
                t.name: measure(t.configured(controls), entry.job, controls) for t in targets
            }
            rules = frozenset(number for each in outcomes.values() for number in each.rules)
            yield Row(entry, {name: each.chosen for name, each in outcomes.items()}, rules)
            advance()


def run(arguments: argparse.Namespace) -> int:
    outputs = {f: name for f in _FORMATS if (name := getattr(arguments, f)) is not None}
    _refuse_ineffective_options(arguments, outputs)
    files.check_outputs({f"--{form}": name for form, name in outputs.items()}, arguments.files)
    targets = [] if arguments.dry_run else open_targets(arguments.backend)
    workload = files.read_logs(arguments.files)
    entries = workload.entries
    rules = (targets[0].support.config if targets else Config.load()).rules
    if targets:
        rows = list(_rows(entries, targets, arguments))
    else:
        rows = [Row(e, {}, frozenset([first_match(rules, e.job.problem, None)])) for e in entries]
    report = Report(arguments.files, workload, targets, rows, rules)
    if outputs and not rows:
        raise InvalidArgumentError("no problem could be read, so no report is written")
    # Write files before standard output, which may be a closed pipe.
    for form, name in sorted(outputs.items(), key=lambda output: output[1] == files.STANDARD):
        files.write_output(name, _FORMATS[form](report))
    if files.STANDARD in outputs.values():
        for line in report.summary():
            complain(line)
    else:
        say(text.render(report, arguments.top or text.TOP))
    return int(not report.is_good)
