"""Runs the suite in child processes, so that a backend that crashes or hangs is reported."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from dnnbackend.config import Config
from dnnbackend.conformance.child import Child, ChildLostError
from dnnbackend.conformance.report import Failure, Result
from dnnbackend.conformance.reproduce import reproducer
from dnnbackend.conformance.subjects import AnyCase
from dnnbackend.conformance.suite import conform
from dnnbackend.support import DnnSupport

_THREADS = "OMP_NUM_THREADS"


def _conform(
    options: dict[str, Any],
    support: DnnSupport,
    pair: tuple[str, str],
    announce: Callable[[Failure], None],
) -> Result:
    def before(case: AnyCase) -> None:
        announce(Failure(f"\nin {case!r}", reproducer(case, options["backend"], support.config)))

    return conform(support, *pair, announce=before, **options)


@contextlib.contextmanager
def _sharing_cores(jobs: int) -> Iterator[None]:
    """Each worker's BLAS would otherwise keep a thread spinning on every core."""
    if jobs == 1 or _THREADS in os.environ:
        yield
        return
    os.environ[_THREADS] = str(max(len(os.sched_getaffinity(0)) // jobs, 1))
    try:
        yield
    finally:
        del os.environ[_THREADS]


def results(
    config: Config,
    pairs: Sequence[tuple[str, str]],
    jobs: int,
    timeout: float,
    deadline: float = math.inf,
    log: Path | None = None,
    **options: Any,
) -> Iterator[Result]:
    """A result for each pair that starts before the deadline, in order. Each job is a process."""
    local, children = threading.local(), []

    def one(pair: tuple[str, str]) -> Result | None:
        if time.monotonic() > deadline:
            return None
        if not hasattr(local, "child"):
            local.child = Child(config, partial(_conform, options), log)
            children.append(local.child)
        try:
            result: Result = local.child.ask(pair, timeout)
        except ChildLostError as lost:
            last = lost.announced or Failure("", "")
            return Result(*pair, failure=Failure(lost.cause + last.message, last.reproducer))
        if result.failure:  # after a fault a GPU refuses all work, which would fail the rest too
            local.child.stop()
        return result

    threads = ThreadPoolExecutor(jobs)
    try:
        with _sharing_cores(jobs):
            yield from filter(None, threads.map(one, pairs))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for child in children:
            child.stop()
