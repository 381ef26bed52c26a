"""Reads logs and writes reports."""

import argparse
import contextlib
import gzip
import io
import os
import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dnnbackend.atomic import private_path, write_users_file
from dnnbackend.cli.terminal import complain, visible
from dnnbackend.driver.logs import Workload
from dnnbackend.driver.text import LINE_LIMIT, as_text
from dnnbackend.errors import InvalidArgumentError

STANDARD = "-"  # the file name for standard input or output


@contextlib.contextmanager
def _file_errors(action: str, name: str) -> Iterator[None]:
    """Turns an I/O error into an `InvalidArgumentError` that names the file."""
    try:
        yield
    except BrokenPipeError:
        raise
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InvalidArgumentError(f"cannot {action} {visible(name)}: {reason}") from None


def add_logs_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help=f"a log or a list of commands, in lines of up to {LINE_LIMIT:,} characters; "
        "- is standard input",
    )


def _read_log(workload: Workload, name: str) -> None:
    with _file_errors("read", name), contextlib.ExitStack() as files:
        stream: Any = (
            sys.stdin.buffer if name == STANDARD else files.enter_context(open(name, "rb"))
        )
        if stream.peek(2)[:2] == b"\x1f\x8b":
            stream = io.BufferedReader(files.enter_context(gzip.open(stream)))
        workload.read("<stdin>" if name == STANDARD else visible(name), as_text(stream))


def read_logs(names: Sequence[str]) -> Workload:
    """Reads the logs into one workload, and reports each bad line as soon as it is found."""
    if names.count(STANDARD) > 1:
        raise InvalidArgumentError("standard input can be read only once")
    if STANDARD in names and sys.stdin is None:
        raise InvalidArgumentError("standard input is closed")
    for name in names:  # report a missing file before spending time on a long log
        if name != STANDARD:
            with _file_errors("read", name):
                os.stat(name)
    workload = Workload(lambda bad: complain(str(bad)))
    for name in names:
        before = workload.commands, workload.outside.total(), workload.bad_line_count
        _read_log(workload, name)
        if before == (workload.commands, workload.outside.total(), workload.bad_line_count):
            complain(f"{visible(name)} holds no MIOpenDriver commands")
    for note, place in workload.notes.items():
        complain(f"{place}: note: {note}")
    if not (workload.commands or workload.outside or workload.bad_line_count):
        raise InvalidArgumentError(
            "there is nothing to run. To record a program, set MIOPEN_ENABLE_LOGGING_CMD=1 or "
            "DNNBACKEND_LOG_COMMANDS=1, and save its standard error"
        )
    return workload


def _is_special(path: Path) -> bool:
    """Whether it is a pipe or a device, which is written in place instead of being replaced."""
    return path.exists() and not path.is_file()


def check_outputs(outputs: Mapping[str, str], inputs: Sequence[str]) -> None:
    """Fails early if a report could not be written. `outputs` maps each option to its file."""
    taken = {os.path.realpath(name): "a log" for name in inputs if name != STANDARD}
    for option, name in outputs.items():
        place = name if name == STANDARD else os.path.realpath(name)
        if place in taken:
            raise InvalidArgumentError(f"{option} {visible(name)} would overwrite {taken[place]}")
        taken[place] = f"the output of {option}"
        if name == STANDARD:
            continue
        with _file_errors("write", name):
            path = Path(place)
            if path.is_dir() or name.endswith(os.sep):
                raise IsADirectoryError("it is a folder")
            if path.exists() and not os.access(path, os.W_OK):
                raise PermissionError("it is read-only")
            # Protect logs: in `--json a.log b.log`, a.log is parsed as the report's name.
            suffix = f".{option.lstrip('-')}"
            if path.is_file() and path.stat().st_size and not place.lower().endswith(suffix):
                link = f", and it is a link to {place}" if os.path.islink(name) else ""
                raise FileExistsError(f"{option} replaces only a file that ends in {suffix}{link}")
            if not _is_special(Path(name)):
                (probe := private_path(path)).touch()
                probe.unlink()


def write_output(name: str, text: str) -> None:
    """Writes to standard output, or replaces a file atomically."""
    if name == STANDARD:
        sys.stdout.write(text)
        return
    with _file_errors("write", name):
        write_users_file(name, text.encode(errors="backslashreplace"))
