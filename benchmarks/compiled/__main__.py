"""Times stock models through our `torch.compile` backend, beside Inductor and eager PyTorch.

python -m benchmarks.compiled [-k REGEX] [--contenders NAME ...] [--out FOLDER] [--kernels]

It needs transformers, and on a GPU timm.
It exits with 1 when an answer is wrong or a target is missed.
"""

import argparse
import importlib.util
import json
import math
import multiprocessing.forkserver
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.compiled.cases import CPU_STOCK, STOCK, Case
from benchmarks.compiled.crew import Crew, Heat
from benchmarks.compiled.report import CPU_ROWS, ROWS, report_on, side_of
from benchmarks.compiled.worker import Settings, Task
from benchmarks.side_by_side import options
from benchmarks.side_by_side.rows import BATCHES

CONTENDERS = "ours", "inductor", "reduce-overhead", "eager", "ours-live", "inductor-live"
_CPU_CONTENDERS, _CPU_BATCHES = ("ours", "inductor", "eager"), (1, 8)

_LIVE_PRIORITY = 0.4  # a frozen heat compiles twice, and matters more if time runs out


def _parser() -> argparse.ArgumentParser:
    program, description = "python -m benchmarks.compiled", __doc__.splitlines()[0]
    parser = argparse.ArgumentParser(prog=program, description=description)
    add, positive = parser.add_argument, options.positive
    add("--backend", help="default: from the configuration")
    add("-k", default="", type=options.pattern, metavar="REGEX", help="only the cases that match")
    add("--models", nargs="+", help=f"timm's names, or {', '.join(CPU_STOCK)}")
    add("--batches", nargs="+", type=positive, help="default: 1 and 32, or on the CPU 1 and 8")
    add("--layout", choices=["channels_last", "channels_first"], default="channels_last")
    add("--contenders", nargs="+", choices=CONTENDERS, help="default: all that suit the device")
    add("--out", type=Path, metavar="FOLDER", help="write compiled.md and compiled.jsonl there")
    add("--workers", type=positive, help="compilations at once; default: one a core, up to 16")
    add("--seconds", type=positive, default=math.inf, help="then time what is ready, and report")
    add("--kernels", action="store_true", help="record the kernels, and show those of each miss")
    add("--explain", action="store_true", help="record what `dnnbackend.torch.explain` says")
    add("--miniature", action="store_true", help="tiny models, to try the benchmark itself")
    return parser


def heats_of(cases: Sequence[Case], chosen: Sequence[str]) -> list[Heat]:
    """The longest come first, so that the last to end are short."""
    heats = []
    for case in cases:
        # These share a process, and with it Inductor's kernels and cudnn.benchmark's results.
        peers = tuple(name for name in ("inductor", "eager", "reduce-overhead") if name in chosen)
        frozen = [Task(case, True, peers)] if peers else []
        frozen += [Task(case, True, ("ours",))] if "ours" in chosen else []
        live = [Task(case, False, (n,)) for n in ("inductor", "ours") if f"{n}-live" in chosen]
        heats += filter(None, (frozen, live))
    return sorted(
        heats, key=lambda heat: -heat[0].case.effort * (1 if heat[0].is_frozen else _LIVE_PRIORITY)
    )


def _import_ahead(backend: str) -> None:
    """Each process is a fork of one that has imported both compilers, and has used no GPU."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or `is_available` would use it
    modules = Crew.__module__, backend, "torch._inductor.compile_fx", "timm"  # if it is installed
    multiprocessing.set_forkserver_preload(list(modules))
    multiprocessing.forkserver.ensure_running()


def main(arguments: list[str] | None = None) -> int:
    began, parser = time.monotonic(), _parser()
    args = parser.parse_args(arguments)
    support = options.backend_to_time(parser, args)
    is_cpu = support.device.is_host
    dtype = "float32" if is_cpu else "float16"
    cases = [
        Case(model, batch, args.layout, args.miniature, dtype)
        for model in args.models or (CPU_STOCK if is_cpu else STOCK)
        for batch in args.batches or (_CPU_BATCHES if is_cpu else BATCHES)
    ]
    if not (cases := [case for case in dict.fromkeys(cases) if args.k.search(str(case))]):
        parser.error(f"no case matches {args.k.pattern!r}")
    for case in cases:
        if not importlib.util.find_spec(case.library):
            parser.error(f"{case.name} needs {case.library}; run `pip install {case.library}`")
    if args.backend:
        os.environ["DNNBACKEND_BACKEND"] = args.backend
    _import_ahead(type(support).__module__)
    cores = len(os.sched_getaffinity(0))
    workers = args.workers or min(cores, 16)
    device = "cpu" if is_cpu else "cuda"
    crew = Crew(Settings(device, began + args.seconds, args.kernels, args.explain), workers)
    threads = f"{max(1, cores // workers)} core(s) for each compilation"
    threads = f"{torch.get_num_threads()} thread(s)" if is_cpu else threads
    setting = (
        f"{support.device.name}; {support.version}; PyTorch {torch.__version__}; {dtype}, "
        f"{args.layout.replace('_', '-')}; {threads}"
        f"{'; in miniature, so the times mean nothing' * args.miniature}"
    )
    records, labels = {}, [str(case) for case in cases]
    chosen = [*dict.fromkeys(args.contenders or (_CPU_CONTENDERS if is_cpu else CONTENDERS))]

    def write() -> tuple[str, bool]:
        text, is_met = report_on(
            list(records.values()), labels, chosen, CPU_ROWS if is_cpu else ROWS
        )
        count = f"{len(records)} of {len(cases) * len(chosen)} records"
        page = f"{setting}. {count} in {time.monotonic() - began:.0f} s.\n\n{text}"
        lines = "".join(json.dumps(record) + "\n" for record in records.values())
        if args.out:
            (args.out / "compiled.jsonl").write_text(lines, encoding="utf-8")
            (args.out / "compiled.md").write_text(page, encoding="utf-8")
        return page, is_met

    for news in crew.records(heats_of(cases, chosen)):
        for record in news:
            if (key := f"{record['case']}, {side_of(record)}") not in records:
                outcome = record.get("failure") or "timed"
                print(f"{time.monotonic() - began:.0f} s: {key}: {outcome}", file=sys.stderr)
            records[key] = record
        write()
    page, is_met = write()
    print(page, end="")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
