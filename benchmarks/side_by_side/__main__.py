"""Runs dnnbackend and PyTorch side by side, checks the answers and prints the table.

python -m benchmarks.side_by_side [--backend NAME] [-k REGEX] [--out FOLDER]

It exits with 1 when an answer is wrong or a target is missed.
"""

import argparse
import os
import re
import sys
import traceback
from pathlib import Path

import threadpoolctl
import torch

import dnnbackend as dnn
from benchmarks.side_by_side import options, report
from benchmarks.side_by_side.arena import Arena
from benchmarks.side_by_side.measure import measure
from benchmarks.side_by_side.rows import Outcome, Row, cpu_rows, gpu_rows


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.side_by_side", description=__doc__.splitlines()[0]
    )
    add = parser.add_argument
    add("--backend", help="default: from the configuration")
    add("-k", default="", type=options.pattern, metavar="REGEX", help="only the rows that match")
    add("--layout", choices=list(map(str, dnn.Layout)), help="default: last on a GPU, else first")
    add("--threads", type=options.positive, help="of both libraries; default: one for each core")
    add(
        "--rounds",
        type=options.positive,
        default=5,
        help="turns that each library gets; default: 5",
    )
    add("--out", type=Path, metavar="FOLDER", help="write the table and the chart there too")
    return parser


def _setting(arena: Arena) -> str:
    support, hardware = arena.support, arena.support.device.name
    if not arena.is_gpu:
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        threads = torch.get_num_threads()
        noun = "threads" if threads > 1 else "thread"
        hardware = f"{model[1] if model else hardware}, {threads} {noun}"
    return (
        f"{hardware}; {support.version}; PyTorch {torch.__version__}; {arena.dtype}, "
        f"{arena.layout.replace('_', '-')}, {support.config.algorithm_mode} mode"
    )


@torch.no_grad()
def run(arena: Arena, row: Row, rounds: int) -> Outcome:
    torch.manual_seed(0)
    print(row.title, file=sys.stderr)
    results = []
    try:
        for contest in row.contests(arena):
            results.append(result := measure(arena, contest, row.clock, rounds))
            peer, ours = report.duration(result.peer), report.duration(result.ours)
            line = f"{peer:>9} {ours:>9} {result.ratio:5.2f}x  error {result.error:.0e}"
            print(f"  {result.label:30} {line}", file=sys.stderr)
    except Exception as error:  # the other rows are still worth having
        traceback.print_exc()
        return Outcome(row, failure=f"{type(error).__name__}: {error}".splitlines()[0])
    return Outcome(row, tuple(results))


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(arguments)
    support = options.backend_to_time(parser, args)
    if support.device.is_host:
        arena = Arena(support, "cpu", "float32", args.layout or "channels_first")
        threads = args.threads or len(os.sched_getaffinity(0))
        threadpoolctl.threadpool_limits(threads)
        torch.set_num_threads(threads)
        os.environ["OPENBLAS_NUM_THREADS"] = str(
            threads
        )  # also limits our own threads, outside BLAS
        options.keep_freed_memory()
    elif args.threads:
        parser.error("--threads is for the CPU")
    else:
        torch.cuda.set_device(support.config.device)
        torch.backends.cudnn.benchmark = True
        arena = Arena(support, "cuda", "float16", args.layout or "channels_last")
    listed = gpu_rows() if arena.is_gpu else cpu_rows()
    rows = [row for row in listed if args.k.search(f"{row.title}, {row.peer}")]
    if not rows:
        parser.error(f"no row matches {args.k.pattern!r}")

    outcomes, setting = [], _setting(arena)
    print(f"{setting}\n\n{report.table([])}", end="")
    for row in rows:  # write after each row, so that an interrupted run keeps its results
        outcomes.append(run(arena, row, args.rounds))
        print((table := report.table(outcomes)).splitlines()[-1], flush=True)
        if args.out:
            (args.out / f"{support.name}.md").write_text(f"{setting}\n\n{table}", "utf-8")
            (args.out / f"{support.name}.svg").write_text(report.chart(outcomes, setting), "utf-8")
    return 0 if all(outcome.is_met for outcome in outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
