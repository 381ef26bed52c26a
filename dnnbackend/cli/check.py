"""`dnnbackend check`: tests and times a backend on this machine, and writes one report.

The backend runs only in child processes, so the report survives a crash or a hang in its library.
"""

import argparse
import contextlib
import importlib.metadata
import json
import os
import platform
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs

import dnnbackend
from dnnbackend.arguments import as_finite, as_int
from dnnbackend.cli import layers
from dnnbackend.cli.backends import SIMULATED, Target
from dnnbackend.cli.files import STANDARD, check_outputs, write_output
from dnnbackend.cli.info import library_paths
from dnnbackend.cli.terminal import counted, say
from dnnbackend.config import Config
from dnnbackend.conformance import command as conform
from dnnbackend.conformance.child import Child, ChildLostError
from dnnbackend.conformance.report import Report, Result, terminal_row
from dnnbackend.errors import DnnError, InvalidArgumentError
from dnnbackend.registry import check_names, get_backend, list_backends, look_in_working_directory
from dnnbackend.support import DnnSupport

FORMAT, VERSION = "dnnbackend-check", 1

_LAYERS_SHARE = 0.4  # the fraction of --minutes that the layers may use
_TIMEOUT_SECONDS = 120  # for opening the backend and for one case
_LOG_BYTES = 50_000
_VARIABLES = "MIOPEN_", "ROCBLAS_", "ROCM_", "ROCR_", "HIP_", "HSA_", "CUDNN_", "CUDA_VISIBLE"
_PACKAGES = "numpy", "hypothesis", "hip-python", "cuda-bindings", "torch"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--backend", metavar="NAME", help="a name or module:Class (default: from the configuration)"
    )
    add("--json", default="dnnbackend-check.json", metavar="FILE", help="default: %(default)s")
    add("--minutes", type=float, default=10, help="start nothing new after this long (default: 10)")
    conform.add_jobs_option(parser)


def _host() -> dict[str, Any]:
    packages = {"dnnbackend": dnnbackend.__version__}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            packages[name] = importlib.metadata.version(name)
    return {
        "system": platform.platform(),
        "python": platform.python_version(),
        "packages": packages,
        "variables": {k: v for k, v in sorted(os.environ.items()) if k.startswith(_VARIABLES)},
    }


def _unusable_backends(chosen: DnnSupport) -> dict[str, str]:
    """Why each other backend is unusable. One of them may be what the user meant to check."""
    reasons = {}
    for name in (each for each in list_backends() if each != chosen.name):
        try:
            get_backend(name, config=chosen.config)
        except DnnError as error:
            reasons[name] = str(error.__cause__ or error)
    return reasons


def _describe(
    support: DnnSupport, request: None, announce: Callable[[Any], None]
) -> dict[str, Any]:
    return {
        **Target(support.name, support).to_json(),
        "architecture": getattr(support.device, "architecture", None),
        "paths": library_paths(support),
        "passed_over": _unusable_backends(support) if support.config.backend == "auto" else {},
    }


@attrs.define
class _Check:
    """A run of the check, and its results so far."""

    config: Config
    log: Path  # what the child processes write to stderr
    pairs: list[tuple[str, str]]  # the operations and dtypes to run the conformance suite on
    backend: dict[str, Any] | None = None
    error: str | None = None  # why the backend did not open
    layers: list[dict[str, Any]] = attrs.field(factory=list)
    results: list[Result] = attrs.field(factory=list)

    def run(self, seconds: float, jobs: int) -> None:
        from dnnbackend.conformance import suite, workers

        start = time.monotonic()
        try:
            with Child(self.config, _describe, self.log) as child:
                self.backend = backend = child.ask(None, _TIMEOUT_SECONDS)
        except ChildLostError as lost:
            self.error = lost.cause
            return
        note = f" [{SIMULATED}]" if backend["simulated"] else ""
        for other in backend["passed_over"]:
            say(f"{other}: not usable; `dnnbackend info` and the report say why")
        say(f"{backend['name']}: {backend['library']} on {backend['device']}{note}\n")
        name = self.config.backend if ":" in str(self.config.backend) else backend["name"]
        deadline = start + _LAYERS_SHARE * seconds
        for row in layers.timed(self.config, self.log, deadline):
            self.layers.append(row)
            say(layers.line(row))
        say("\n" + terminal_row())
        for result in workers.results(
            attrs.evolve(self.config, **conform.SETTINGS),
            self.pairs,
            jobs,
            _TIMEOUT_SECONDS,
            deadline=start + seconds,
            log=self.log,
            cases=suite.case_count("quick"),
            backend=name,
        ):
            self.results.append(result)
            say(terminal_row(result.cells()))

    @property
    def not_run(self) -> list[str]:
        done = {(each.operation, each.dtype) for each in self.results}
        pairs = ["-".join(pair) for pair in self.pairs if pair not in done]
        finished = {row["name"] for row in self.layers}
        return [name for name in layers.LAYERS if name not in finished] + pairs

    @property
    def failures(self) -> list[str]:
        found = [f"the backend did not open: {self.error}"] if self.error else []
        for row in filter(layers.has_failed, self.layers):
            found.append(f"{row['name']}: {row['detail']}")
        for each in self.results:
            if each.failure:
                found.append(f"{each.operation}-{each.dtype}: {each.failure.message}")
        return found

    @property
    def verdict(self) -> str:
        if self.failures:
            return "failed"
        return "passed" if Report({}, self.results).conforms and not self.not_run else "incomplete"

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "version": VERSION,
            "verdict": self.verdict,
            "failures": self.failures,
            "not_run": self.not_run,
            "backend": self.backend,
            "host": _host(),
            "configuration": attrs.asdict(self.config),
            "layers": self.layers,
            "conformance": json.loads(Report({}, self.results).to_json()),
            "stderr": self.log.read_bytes()[-_LOG_BYTES:].decode(errors="replace"),
        }

    def summary(self) -> str:
        report = Report({}, self.results)
        lines = ["", *(f"FAILED {each}" for each in self.failures)]
        lines.append(
            f"{counted(report.total('passed'), 'case')} passed, {report.total('unsupported'):,} "
            f"unsupported, {report.total('deviated'):,} with declared deviations; "
            f"{counted(len(self.failures), 'failure')}."
        )
        if self.not_run and not self.error:
            lines.append(
                f"Not run: {len(self.not_run)} of the layers and operations. Give more --minutes, "
                "or run it again: vendors' libraries keep what they have compiled."
            )
        return "\n".join(lines)


@contextlib.contextmanager
def _interrupted_by(*signals: signal.Signals) -> Iterator[None]:
    """Treats signals as Ctrl-C, so that a job's time limit or a hang-up still leaves a report."""
    previous = {each: signal.getsignal(each) for each in signals}
    try:
        for each in signals:
            if previous[each] != signal.SIG_IGN:  # an ignored signal, as under nohup, stays ignored
                signal.signal(each, signal.default_int_handler)
        yield
    finally:
        for each, handler in previous.items():
            signal.signal(each, handler)


def run(arguments: argparse.Namespace) -> int:
    """Returns 0 if everything ran and nothing failed, else 1."""
    conform.require_hypothesis("check")
    from dnnbackend.conformance import suite

    seconds = 60 * as_finite("--minutes", arguments.minutes, 0.01, 1e4)
    jobs = as_int("--jobs", arguments.jobs, 1)
    if arguments.json == STANDARD:
        raise InvalidArgumentError("--json needs a file: standard output shows the progress")
    check_outputs({"--json": arguments.json}, [])
    config = Config.load(
        rules=(), **({} if arguments.backend is None else {"backend": arguments.backend})
    )
    look_in_working_directory(config.backend)
    check_names(config.backend, "--backend or the configuration")
    # Run float32 first and float16 next, so that they cover every operation if time runs out.
    pairs = sorted(suite.select(), key=lambda pair: (pair[1] != "float32", pair[1] != "float16"))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        (log := Path(folder, "stderr")).touch()
        check = _Check(config, log, pairs)
        try:
            with _interrupted_by(signal.SIGTERM, signal.SIGHUP):
                check.run(seconds, jobs)
        finally:
            write_output(arguments.json, json.dumps(check.to_json(), indent=1, default=str) + "\n")
    say(f"{check.summary()}\nThe verdict is: {check.verdict}. Please send us {arguments.json}")
    return int(check.verdict != "passed")
