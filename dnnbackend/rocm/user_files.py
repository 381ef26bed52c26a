"""Keeps MIOpen away from a database or kernel cache that would fail every call, or flood stderr.

The user's files are never changed. MIOpen is pointed at a private copy of their undamaged parts.
"""

import atexit
import contextlib
import functools
import os
import shutil
import sqlite3
import tempfile
import warnings
from pathlib import Path

DATABASES = "MIOPEN_USER_DB_PATH"
KERNELS = "MIOPEN_CUSTOM_CACHE_DIR"

_LOCK_SECONDS = 5


def _folder(variable: str, default: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(os.environ.get(variable) or default)))


def database_folder() -> Path:
    return _folder(DATABASES, "~/.config/miopen")


@functools.cache
def replace_unusable(version: tuple[int, ...]) -> None:
    """Checks both folders. Call it before MIOpen's first use, when MIOpen reads the variables."""
    # Match only this release's files: other releases may share the folders.
    _replace_if_unusable(DATABASES, database_folder(), "*.{}_{}_{}_*db.txt".format(*version))
    pattern = "*.ukdb" if os.environ.get(KERNELS) else "{}.{}.{}.*/*.ukdb".format(*version)
    _replace_if_unusable(KERNELS, _folder(KERNELS, "~/.cache/miopen"), pattern)


def _replace_if_unusable(variable: str, folder: Path, pattern: str) -> None:
    files: list[Path] = []
    with contextlib.suppress(OSError):
        files = sorted(folder.glob(pattern))
    damage = {file: reason for file in files if (reason := _damage(file))}
    read_only = [] if _can_hold_files(folder) else [folder]
    read_only += [file for file in files if not os.access(file, os.W_OK)]
    faults = dict.fromkeys(read_only, "cannot be written") | damage
    if not faults:
        return
    try:
        os.environ[variable] = private = tempfile.mkdtemp(prefix="dnnbackend-miopen-")
    except OSError:
        return  # MIOpen's own error then names the path
    atexit.register(_remove, private, os.getpid())
    for file in files:
        with contextlib.suppress(OSError):
            if file.suffix == ".txt":
                records = filter(_is_record, file.read_bytes().splitlines(keepends=True))
                Path(private, file.name).write_bytes(b"".join(records))
            elif file not in damage:
                shutil.copyfile(file, Path(private, file.name))
    path, reason = next(iter(faults.items()))
    message = f"MIOpen's {path} {reason}; this process uses a temporary folder in its place"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # not in a forked child
        shutil.rmtree(folder, ignore_errors=True)


def _can_hold_files(folder: Path) -> bool:
    """Whether the folder is writable, or MIOpen can create it."""
    nearest = next(filter(os.path.exists, (folder, *folder.parents)))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)


def _is_record(line: bytes) -> bool:
    return line.find(b"=") > 0


def _damage(file: Path) -> str | None:
    try:
        if file.suffix == ".txt":
            lines = filter(None, file.read_bytes().splitlines())
            return None if all(map(_is_record, lines)) else "has a malformed line"
        uri = f"{file.as_uri()}?mode=rw"
        with contextlib.closing(sqlite3.connect(uri, timeout=_LOCK_SECONDS, uri=True)) as database:
            database.execute("SELECT count(*) FROM sqlite_master")  # fails on a truncated file
    except (OSError, sqlite3.Error) as error:
        return f"cannot be read ({error})"
    return None
