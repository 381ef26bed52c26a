"""Writes a file so that a reader, or a crash, finds either the old one or the new one."""

import contextlib
import os
import shutil
import uuid
from pathlib import Path


def private_path(path: Path) -> Path:
    """A name beside `path` that nothing else uses."""
    return path.with_name(f".{uuid.uuid4().hex}.tmp")


def write_whole(path: Path, data: bytes) -> None:
    private = private_path(path)
    try:
        with open(private, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, private)
        os.replace(private, path)
    except BaseException:
        with contextlib.suppress(OSError):
            private.unlink()
        raise
