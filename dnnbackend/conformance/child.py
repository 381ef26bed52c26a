"""A backend in a child process, so that its crash or hang can be reported."""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Self

from dnnbackend.config import Config
from dnnbackend.errors import DnnError
from dnnbackend.registry import get_backend
from dnnbackend.support import DnnSupport

# Answers a request. Before each risky step, it may send a note to report if the process dies.
Task = Callable[[DnnSupport, Any, Callable[[Any], None]], Any]

_STDERR = 2


class ChildLostError(Exception):
    def __init__(self, cause: str, announced: Any, timed_out: bool = False) -> None:
        super().__init__(cause)
        self.cause, self.announced, self.timed_out = cause, announced, timed_out


def _serve(pipe: Connection, config: Config, task: Task, log: Path | None) -> None:
    if log:
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), _STDERR)
        faulthandler.enable()
        os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = str(log.parent)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        request = pipe.recv()
        try:
            support = get_backend(config=config)
        except DnnError as error:
            pipe.send(("error", str(error)))
            return
        while True:
            pipe.send(("answer", task(support, request, lambda note: pipe.send(("note", note)))))
            request = pipe.recv()


def _ending(status: int | None) -> str:
    with contextlib.suppress(ValueError):
        if status and status < 0:
            return f"status {status} ({signal.Signals(-status).name})"
    return f"status {status}"


class Child:
    """The process starts with the first request, and again after it is stopped or lost.

    Given a `log`, it adds its stderr to that file, and keeps hypothesis's caches beside it.
    """

    def __init__(self, config: Config, task: Task, log: Path | None = None) -> None:
        self._arguments = config, task, log
        self._running: tuple[BaseProcess, Connection] | None = None

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, *self._arguments))
        process.start()
        theirs.close()
        return process, ours

    def ask(self, request: Any, timeout: float) -> Any:
        """The task's answer. `timeout` is for the silence after each announcement."""
        process, pipe = self._running = self._running or self._start()
        announced = None
        try:
            pipe.send(request)
            while pipe.poll(timeout):
                kind, content = pipe.recv()
                if kind == "answer":
                    return content
                if kind == "error":
                    lost = ChildLostError(content, announced)
                    break
                announced = content
            else:
                lost = ChildLostError(f"one case took more than {timeout:g} s", announced, True)
        except (EOFError, OSError):
            process.join()
            cause = f"the backend ended the process, with {_ending(process.exitcode)}"
            lost = ChildLostError(cause, announced)
        self.stop()
        raise lost

    def stop(self) -> None:
        running, self._running = self._running, None
        if running:
            running[0].kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()
