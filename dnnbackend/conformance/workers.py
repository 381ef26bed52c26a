"""Runs the suite in child processes, so that a backend that crashes or hangs is reported."""

import contextlib
import multiprocessing
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

from dnnbackend.config import Config
from dnnbackend.conformance.case import Case
from dnnbackend.conformance.report import Failure, Result
from dnnbackend.conformance.reproduce import reproducer
from dnnbackend.conformance.suite import conform
from dnnbackend.registry import get_backend

_THREADS = "OMP_NUM_THREADS"


def _serve(pipe: Connection, config: Config, options: dict[str, Any]) -> None:
    """Before each case it sends what to report if nothing more is heard."""

    def announce(case: Case) -> None:
        pipe.send(Failure(f"\nin {case!r}", reproducer(case, options["backend"], config)))

    with contextlib.suppress(EOFError, KeyboardInterrupt):
        support = get_backend(config=config)
        while True:
            pipe.send(conform(support, *pipe.recv(), announce=announce, **options))


class _Worker:
    def __init__(self, config: Config, options: dict[str, Any]) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, config, options))
        self._process.start()
        theirs.close()

    def run(self, pair: tuple[str, str], timeout: float) -> Result:
        last = Failure("", "")
        try:
            self._pipe.send(pair)
            while self._pipe.poll(timeout):
                if isinstance(heard := self._pipe.recv(), Result):
                    return heard
                last = heard
            cause = f"one case took more than {timeout:g} s"
        except (EOFError, OSError):
            self._process.join()
            cause = f"the backend ended the process, with status {self._process.exitcode}"
        return Result(*pair, failure=Failure(cause + last.message, last.reproducer))

    def stop(self) -> None:
        self._process.kill()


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
    config: Config, pairs: Sequence[tuple[str, str]], jobs: int, timeout: float, **options: Any
) -> Iterator[Result]:
    """In the order of `pairs`. Each of `jobs` threads drives one process."""
    local, workers = threading.local(), []

    def one(pair: tuple[str, str]) -> Result:
        if getattr(local, "worker", None) is None:
            local.worker = _Worker(config, options)
            workers.append(local.worker)
        result: Result = local.worker.run(pair, timeout)
        if result.failure:  # after a fault a GPU refuses all work, which would fail the rest too
            local.worker.stop()
            local.worker = None
        return result

    threads = ThreadPoolExecutor(jobs)
    try:
        with _sharing_cores(jobs):
            yield from threads.map(one, pairs)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.stop()
