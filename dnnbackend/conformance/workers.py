"""Runs the suite in child processes, so that a backend that crashes is reported, not fatal."""

import functools
import multiprocessing
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from dnnbackend.config import Config
from dnnbackend.conformance.report import Failure, Result
from dnnbackend.conformance.suite import conform
from dnnbackend.registry import get_backend
from dnnbackend.support import DnnSupport


@functools.cache
def _support(config: Config) -> DnnSupport:
    return get_backend(config=config)


def _conform(config: Config, pair: tuple[str, str], options: dict[str, Any]) -> Result:
    return conform(_support(config), *pair, **options)


def results(
    config: Config, pairs: Sequence[tuple[str, str]], jobs: int, **options: Any
) -> Iterator[Result]:
    """In the order of `pairs`. Each of `jobs` threads drives one process."""
    local, context = threading.local(), multiprocessing.get_context("spawn")
    others = set(multiprocessing.active_children())

    def one(pair: tuple[str, str]) -> Result:
        process = getattr(local, "process", None) or ProcessPoolExecutor(1, context)
        try:
            result = process.submit(_conform, config, pair, options).result()
        except BrokenProcessPool:
            result = Result(*pair, failure=Failure("the backend ended the process", ""))
        # After a fault a GPU refuses all work, which would fail every later operation too.
        local.process = None if result.failure else process
        if result.failure:
            process.shutdown(wait=False)
        return result

    threads = ThreadPoolExecutor(jobs)
    try:
        yield from threads.map(one, pairs)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for child in set(multiprocessing.active_children()) - others:
            child.terminate()
