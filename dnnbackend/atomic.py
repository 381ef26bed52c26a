"""Atomic file writes: a reader sees the old contents or the new, even after a crash."""

import contextlib
import os
import stat
import uuid
from pathlib import Path

_MAX_PREFIX_BYTES = 200  # leaves room for a suffix within a file name's 255 bytes


def private_path(path: Path) -> Path:
    """A unique temporary name in the same folder as `path`."""
    start = os.fsdecode(os.fsencode(path.name)[:_MAX_PREFIX_BYTES])
    return path.with_name(f".{start}.{uuid.uuid4().hex}.tmp")


def _copy_owner_and_mode(descriptor: int, old: os.stat_result) -> None:
    for owner in old.st_uid, -1:  # only root may change the owner; else set just the group
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, old.st_gid)
            break
    os.fchmod(descriptor, stat.S_IMODE(old.st_mode))


def write_whole(
    path: Path, data: bytes, *, mode: int = 0o666, like: os.stat_result | None = None
) -> None:
    """Atomically replaces `path` with a new file, with the owner and mode of `like` if given."""
    private, mode = private_path(path), 0o600 if like else mode
    try:
        with open(private, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if like:
                _copy_owner_and_mode(file.fileno(), like)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(private, path)
    except BaseException:
        with contextlib.suppress(OSError):
            private.unlink()
        raise


def write_users_file(name: str | os.PathLike[str], data: bytes) -> None:
    """Like `write_whole`, but changes only the contents, as `>` does in a shell.

    A symbolic link is followed, a file keeps its owner and mode, a read-only one is refused, and
    a pipe or a device is written in place.
    """
    try:
        old = os.stat(name)
    except FileNotFoundError:
        old = None
        os.stat(os.path.dirname(name) or os.curdir)  # realpath would accept `missing/..`
    if old and not stat.S_ISREG(old.st_mode):
        Path(name).write_bytes(data)
    elif old and not os.access(name, os.W_OK):
        raise PermissionError("it is read-only")
    else:
        write_whole(Path(os.path.realpath(name)), data, like=old)
