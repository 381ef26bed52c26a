"""Keeps compiled kernels on disk: a folder with one file for each compilation.

There are no file locks. An entry is renamed into place whole, and processes that race write the
same code. A file is a SHA-256 of its key and its code, and then the code. Its modification time is
its last use. The cache only saves time, so every failure is a miss.
"""

import contextlib
import contextvars
import functools
import hashlib
import logging
import os
import re
import stat
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import platformdirs

from dnnbackend.atomic import write_whole
from dnnbackend.config import Config

_Result = TypeVar("_Result")

_FORMAT_VERSION = 1  # part of every key, so an entry in another format is never looked up
_ENTRY = re.compile(r"[0-9a-f]{64}\.kernel")
_TEMPORARY = re.compile(rf"\.{_ENTRY.pattern}\.[0-9a-f]{{32}}\.tmp")
_ABANDONED_SECONDS = 3600  # a temporary file of this age was left by a killed process
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_MAX_ENTRY_BYTES = 1 << 28
_HEADROOM = 32  # eviction frees one part in this many, so few writes have to list the folder

log = logging.getLogger("dnnbackend")

_active = contextvars.ContextVar["KernelCache | None"]("kernel_cache", default=None)


def _default_folder() -> Path | None:
    """None for a user with no home. platformdirs then raises, or in older releases leaves a `~`."""
    with contextlib.suppress(RuntimeError):
        if (folder := platformdirs.user_cache_path("dnnbackend")).is_absolute():
            return folder / "kernels"
    return None


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _is_trusted(status: os.stat_result) -> bool:
    """Whether only this user or root can have written the file. Its contents will be run."""
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _is_evictable(file: os.DirEntry[str]) -> bool:
    if not file.is_file(follow_symlinks=False):
        return False
    if _TEMPORARY.fullmatch(file.name):
        return time.time() - file.stat().st_mtime > _ABANDONED_SECONDS
    return bool(_ENTRY.fullmatch(file.name))


class KernelCache:
    """A folder of at most `limit` bytes of code, which any threads and processes may share.

    A folder that cannot be used gives one warning if the user chose it, and else one log line.
    """

    def __init__(self, folder: Path, limit: int, *, warns: bool = True) -> None:
        self.folder, self.limit = folder, limit
        self._warns, self._has_complained = warns, False
        self._room = 0  # the bytes that may be written before the folder is measured again

    def get_or_compile(self, key: object, compile_code: Callable[[], bytes]) -> bytes:
        """The code stored under `key`, whose `repr` must hold all that decides the code."""
        digest = hashlib.sha256(repr((_FORMAT_VERSION, key)).encode()).hexdigest()
        path = self.folder / f"{digest}.kernel"
        if (code := self._read(path)) is None:
            code = compile_code()
            try:
                self._write(path, code)
            except OSError as error:
                self._complain(f"cannot write to it: {error.strerror or error}")
        return code

    def _read(self, path: Path) -> bytes | None:
        def opener(name: str, flags: int) -> int:
            return os.open(name, flags | os.O_NONBLOCK)  # or a named pipe would block forever

        try:
            with open(path, "rb", opener=opener) as file:
                status = os.fstat(file.fileno())
                if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_ENTRY_BYTES:
                    return None
                checksum, code = file.read(_CHECKSUM_BYTES), file.read()
        except OSError:
            return None
        if not _is_trusted(status):
            self._complain(f"another user can write {path.name}")
            return None
        if checksum != _checksum(path, code):
            return None
        with contextlib.suppress(OSError):  # a read-only cache still serves
            os.utime(path)
        return code

    def _write(self, path: Path, code: bytes) -> None:
        entry = _checksum(path, code) + code
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if len(entry) > self.limit:
            self._evict(self.limit)
            raise OSError(f"a kernel of {len(entry):,} bytes exceeds kernel_cache_bytes")
        write_whole(path, entry, mode=0o600)
        self._room -= len(entry)
        if self._room < 0:
            target = max(self.limit - self.limit // _HEADROOM, len(entry))
            self._evict(target)
            self._room = self.limit - target

    def _evict(self, target: int) -> None:
        """Deletes the least recently used entries until the rest take at most `target` bytes."""
        entries = []
        with os.scandir(self.folder) as listing:
            for file in listing:
                with contextlib.suppress(FileNotFoundError):  # another process evicted it
                    if _is_evictable(file):
                        status = file.stat()
                        entries.append((status.st_mtime_ns, status.st_size, file.path))
        excess = sum(size for _, size, _ in entries) - target
        for _, size, path in sorted(entries):
            if excess <= 0:
                break
            with contextlib.suppress(PermissionError):  # another user's, in a sticky folder
                Path(path).unlink(missing_ok=True)
                excess -= size

    def _complain(self, reason: str) -> None:
        if not self._has_complained:
            self._has_complained = True
            message = f"the kernel cache {self.folder}: {reason}; compiling instead"
            if self._warns:
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            else:
                log.info("%s", message)


_shared = functools.cache(KernelCache)


def configured(config: Config) -> KernelCache | None:
    """The process's cache for these settings, or None if they turn it off. It touches no file."""
    if not (config.kernel_cache and config.kernel_cache_bytes):
        return None
    if config.kernel_cache_dir is not None:
        return _shared(config.kernel_cache_dir.absolute(), config.kernel_cache_bytes)
    folder = _default_folder()
    return _shared(folder, config.kernel_cache_bytes, warns=False) if folder else None


def active() -> KernelCache | None:
    """The cache of the backend that is planning on this thread.

    Backends with different settings share a device, so the cache cannot be the device's.
    """
    return _active.get()


def using(cache: KernelCache | None, function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Wraps a function so that `cache` is the active one while it runs."""

    def activate_and_call(*arguments: Any) -> _Result:
        _active.set(cache)
        return function(*arguments)

    # A copy of the context leaves nothing to restore, and so nothing for Ctrl-C to cut short.
    return lambda *arguments: contextvars.copy_context().run(activate_and_call, *arguments)
