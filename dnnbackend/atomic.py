"""Writes a file so that a reader, or a crash, finds either the old one or the new one."""

import contextlib
import os
import shutil
import uuid
from pathlib import Path

_LONGEST_START = 200  # bytes, of the 255 that a name may have


def private_path(path: Path) -> Path:
    """A name beside `path` that nothing else uses."""
    start = os.fsdecode(os.fsencode(path.name)[:_LONGEST_START])
    return path.with_name(f".{start}.{uuid.uuid4().hex}.tmp")


def write_whole(path: Path, data: bytes, *, keeps_mode: bool = False) -> None:
    private = private_path(path)
    try:
        with open(private, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if keeps_mode and path.exists():
            shutil.copymode(path, private)
        os.replace(private, path)
    except BaseException:
        with contextlib.suppress(OSError):
            private.unlink()
        raise
