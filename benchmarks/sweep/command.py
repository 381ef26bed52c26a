"""The command line and the files, which the sweep shares with the benchmark of whole models."""

import argparse
import json
import math
import os
import random
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import attrs
import torch

from benchmarks.side_by_side import options
from benchmarks.sweep.entries import Entry, Record
from benchmarks.sweep.report import Report
from benchmarks.sweep.rounds import Crew
from benchmarks.sweep.worker import Settings
from dnnbackend.conformance.child import ChildLostError

_PROFILING_SECONDS = 8  # what --kernels may add to --seconds


def parser_for(name: str, doc: str, timeout: int) -> argparse.ArgumentParser:
    program, description = f"python -m benchmarks.{name}", doc.splitlines()[0]
    parser = argparse.ArgumentParser(prog=program, description=description)
    add, positive = parser.add_argument, options.positive
    add("--backend", help="default: from the configuration")
    add("-k", default="", type=options.pattern, metavar="REGEX", help="only the labels that match")
    add("--out", type=Path, metavar="FOLDER", help=f"write {name}.md and {name}.jsonl there")
    add("--workers", type=positive, help="processes; default: on a GPU one a core, up to 16")
    add("--seconds", type=positive, default=math.inf, help="begin no problem after this long")
    add("--timeout", type=positive, default=timeout, help=f"of a hung worker; default: {timeout} s")
    add("--kernels", action="store_true", help="record the kernels of both sides")
    add("--cudnn-benchmark", action="store_true", help="let PyTorch time its algorithms")
    add("--miniature", action="store_true", help="tiny problems, to try the benchmark itself")
    parser.set_defaults(algorithms=None, algorithms_like=None)
    return parser


def _lines(*records: Record) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)


def run(
    name: str,
    parser: argparse.ArgumentParser,
    args: argparse.Namespace,
    entries: Sequence[Entry],
    report: Callable[[Sequence[Record]], Report],
    profile_under: float,
) -> int:
    """Runs the entries that match, prints the report, and returns the exit status."""
    began = time.monotonic()
    if not (entries := [entry for entry in entries if args.k.search(entry.label)]):
        parser.error(f"no problem matches {args.k.pattern!r}")
    random.Random(0).shuffle(entries)  # so that any start of the list is a fair sample
    support = options.backend_to_time(parser, args)
    config = attrs.evolve(support.config, allow_tf32=False)
    usual = 1 if support.device.is_host else min(len(os.sched_getaffinity(0)), 16)
    workers = min(args.workers or usual, len(entries))
    choices = args.miniature, args.cudnn_benchmark, args.algorithms, args.algorithms_like
    setting = (
        f"{support.device.name}; {support.version}; {config.algorithm_mode} mode; "
        f"PyTorch {torch.__version__}, cudnn.benchmark={args.cudnn_benchmark}"
        f"{'; in miniature, so the times mean nothing' * args.miniature}"
    )
    records: list[Record] = []

    def progress() -> str:
        left = len(entries) - len(records)
        done = f"{len(records):,} problems in {time.monotonic() - began:.0f} s"
        return done + (f"; {left:,} of {len(entries):,} left out" if left else "")

    def page() -> str:
        return f"{setting}. {progress()}.\n\n{report(records).text}"

    def write(suffix: str, text: str, mode: str = "w") -> None:
        if args.out:
            with open(args.out / f"{name}.{suffix}", mode, encoding="utf-8") as file:
                file.write(text)

    write("jsonl", "")
    with Crew(config, Settings(workers, *choices), args.timeout) as crew:
        try:
            for results in crew.rounds(entries, began + args.seconds):
                for record in results:
                    records.append(record)
                    write("jsonl", _lines(record), "a")
                write("md", page())
                print(progress().replace("left out", "to go"), file=sys.stderr)
        except ChildLostError as lost:
            parser.error(f"a worker cannot start: {lost}")
        if args.kernels:
            is_limited = math.isfinite(args.seconds)
            deadline = time.monotonic() + _PROFILING_SECONDS if is_limited else math.inf
            crew.profile(profile_under, deadline)
            write("jsonl", _lines(*records))
    write("md", text := page())
    print(text, end="")
    return 0 if records and report(records).is_met else 1
