"""Stores tuning records on disk: a folder with one JSON file for each record.

There are no file locks. A record is written to a temporary file and renamed into place, so a reader
never sees a partial one, even on NFS.
"""

import contextlib
import fnmatch
import json
import os
import stat
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs

from dnnbackend.atomic import write_users_file, write_whole
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.locks import new_lock
from dnnbackend.planning.tuning_record import (
    EXPORT_FORMAT,
    FORMAT_VERSION,
    NewerFormatError,
    TuningRecord,
    check_format,
    digest,
    problem_digest,
    problem_in,
)

RECORD_NAMES = "[0-9a-f]" * 32 + ".json"
_MAX_RECORD_BYTES = 1 << 20
_MAX_EXPORT_BYTES = 1 << 30
_MAX_UNSAVED = 4096
_UNREADABLE = (OSError, ValueError)


class TuningStoreWarning(RuntimeWarning):
    """A tuning record cannot be read or written. Results stay correct; only tuning is lost."""


def default_folder() -> Path:
    return platformdirs.user_cache_path("dnnbackend") / "tuning"


def _read_json(path: str | Path, limit: int) -> Any:
    # Without O_NONBLOCK, opening a named pipe in the folder would block forever.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or status.st_size > limit:
            raise ValueError(f"it is not a plain file of at most {limit:,} bytes")
        try:
            return json.loads(file.read())
        except RecursionError:
            raise ValueError("it is nested too deeply") from None


def _as_json(document: Any, limit: int) -> bytes:
    """Encodes a document. Raises ValueError if it is too large for `_read_json` to read back."""
    data = f"{json.dumps(document, indent=1)}\n".encode()
    if len(data) > limit:
        raise ValueError(f"it would take {len(data):,} bytes, and the limit is {limit:,}")
    return data


def reason_of(error: object) -> str:
    return str(getattr(error, "strerror", None) or error)


def _records_of(export: Any) -> Iterator[TuningRecord]:
    check_format(export, EXPORT_FORMAT)
    if not isinstance(export.get("records"), list):
        raise ValueError("it has no list of records")
    for number, document in enumerate(export["records"], 1):
        try:
            record = TuningRecord.from_json(document)
            _as_json(record.to_json(), _MAX_RECORD_BYTES)
        except ValueError as error:
            raise ValueError(f"record {number:,}: {error}") from None
        yield record


def read_export(path: str | os.PathLike[str]) -> list[TuningRecord]:
    """Reads and validates an export's records. If two have the same key, the later one wins."""
    try:
        records = _records_of(_read_json(Path(path), _MAX_EXPORT_BYTES))
        return list({digest(record.key): record for record in records}.values())
    except _UNREADABLE as error:
        raise InvalidArgumentError(f"cannot import {path}: {reason_of(error)}") from error


class TuningStore:
    """Find mode's results on disk, which any number of threads and processes may share.

    A backend's store is `support.tuning_store`. A record that cannot be read or written gives a
    `TuningStoreWarning`, once for each store, instead of an error. See docs/tuning.md.

    Args:
        folder: Where the records are kept; by default, in the user's cache directory. It is
            created on the first write.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self.folder = (
            default_folder() if folder is None else Path(os.path.expanduser(folder)).absolute()
        )
        self._unsaved: dict[str, TuningRecord] = {}
        self._lock = new_lock()
        self._warned = False
        # For `keys_like`. A file's name is its key's digest, so an entry never goes stale.
        self._keys: dict[str, dict[str, Any]] = {}  # by problem, and then by path
        self._indexed: set[str] = set()
        self._indexed_at: int | None = None  # the folder's time of modification

    def __repr__(self) -> str:
        return f"TuningStore({str(self.folder)!r})"

    def _path(self, key: Any) -> str:
        # Not a Path: that interns its name, and Python 3.12 never frees an interned string.
        return os.path.join(self.folder, f"{digest(key)}.json")

    def _warn(self, action: str, path: str, error: Exception) -> None:
        with self._lock:
            warned, self._warned = self._warned, True
        if not warned:
            message = f"cannot {action} the tuning record {path}: {reason_of(error)}"
            warnings.warn(f"{message}; continuing without it", TuningStoreWarning, stacklevel=2)

    def _read(self, path: str) -> TuningRecord:
        record = TuningRecord.from_json(_read_json(path, _MAX_RECORD_BYTES))
        if path != self._path(record.key):
            raise ValueError("it is the record of another problem")
        return record

    def _try_read(self, path: str) -> TuningRecord | None:
        try:
            return self._read(path)
        except FileNotFoundError:
            pass
        except _UNREADABLE as error:
            self._warn("read", path, error)
        return None

    def _write(self, record: TuningRecord) -> None:
        """Replaces an older or damaged record, but not one that a newer release wrote."""
        path, data = self._path(record.key), _as_json(record.to_json(), _MAX_RECORD_BYTES)
        try:
            self._read(path)
        except NewerFormatError:
            raise
        except _UNREADABLE:
            self.folder.mkdir(parents=True, exist_ok=True)
        write_whole(Path(path), data)
        self._unsaved.pop(path, None)
        self._indexed_at = None  # the folder's time may be too coarse to show this write

    def get(self, key: Any) -> TuningRecord | None:
        """The record for a key from `tuning_key`, or None if it is missing or unreadable."""
        path = self._path(key)
        return self._unsaved.get(path) or self._try_read(path)

    def _index_new_files(self) -> None:
        if (modified := os.stat(self.folder).st_mtime_ns) == self._indexed_at:
            return
        for name in fnmatch.filter(os.listdir(self.folder), RECORD_NAMES):
            path = os.path.join(self.folder, name)
            if path not in self._indexed and (record := self._try_read(path)):
                self._keys.setdefault(problem_digest(record.key), {})[path] = record.key
                self._indexed.add(path)
        self._indexed_at = modified

    def keys_like(self, key: Any) -> list[Any]:
        """The keys that records of this key's problem have had. It reads each new file once."""
        with self._lock:
            with contextlib.suppress(OSError):  # `get` has warned of such a folder
                self._index_new_files()
            found = dict(self._keys.get(problem_digest(key), {}))
        for path, record in self._unsaved.copy().items():
            if problem_in(record.key) == problem_in(key):
                found[path] = record.key
        return list(found.values())

    def claim(self, search: Any) -> contextlib.AbstractContextManager[object]:
        """Held while a problem is timed. It does nothing here; `dnnbackend tune` overrides it."""
        return contextlib.nullcontext()

    def put(self, record: TuningRecord) -> None:
        """Writes a record. On failure, warns and keeps it in memory, to avoid tuning again."""
        try:
            self._write(record)
        except (OSError, ValueError) as error:
            with self._lock:
                self._unsaved[self._path(record.key)] = record
                if len(self._unsaved) > _MAX_UNSAVED:
                    del self._unsaved[next(iter(self._unsaved))]
            self._warn("write", self._path(record.key), error)

    def save(self, record: TuningRecord) -> None:
        """Like `put`, but raises `InvalidArgumentError` if the record cannot be written."""
        try:
            self._write(record)
        except (OSError, ValueError) as error:
            message = f"cannot write the tuning record {self._path(record.key)}: {reason_of(error)}"
            raise InvalidArgumentError(message) from error

    def is_unsaved(self, record: TuningRecord) -> bool:
        """Whether the record is only in memory, because `put` could not write it."""
        return self._path(record.key) in self._unsaved

    def records(self) -> list[TuningRecord]:
        """Returns every readable record, for all backends and devices.

        This includes records that are only in memory because they could not be written.
        """
        paths = sorted(map(str, self.folder.glob(RECORD_NAMES)))
        found = {path: self._try_read(path) for path in paths}
        return [record for record in {**found, **self._unsaved}.values() if record]

    def export_to(self, path: str | os.PathLike[str]) -> int:
        """Writes every record to one JSON file, which `import_from` reads.

        Args:
            path: The file to write. An existing file is replaced atomically, and keeps its owner
                and mode. A symbolic link is followed.

        Returns:
            The number of records written.

        Raises:
            InvalidArgumentError: The file cannot be written, or would be larger than 1 GiB.
        """
        records = [record.to_json() for record in self.records()]
        document = {"format": EXPORT_FORMAT, "version": FORMAT_VERSION, "records": records}
        try:
            write_users_file(path, _as_json(document, _MAX_EXPORT_BYTES))
        except (OSError, ValueError) as error:
            raise InvalidArgumentError(f"cannot export to {path}: {reason_of(error)}") from error
        return len(records)

    def import_from(self, path: str | os.PathLike[str]) -> int:
        """Adds the records of an export, replacing those that have the same keys.

        Only plans made afterwards use them. A record that cannot be written to the folder is kept
        in memory, with a `TuningStoreWarning`.

        Args:
            path: A file that `export_to` wrote.

        Returns:
            The number of the file's records that the store now holds, on disk or in memory.

        Raises:
            InvalidArgumentError: The file cannot be read, is not a valid export, or has a newer
                format. The store is then unchanged.
        """
        records = read_export(path)
        for record in records:
            self.put(record)
        return sum(self.get(record.key) is not None for record in records)

    def clear(self) -> None:
        """Deletes every record, and temporary files left by killed writers. Other files stay.

        Raises:
            OSError: A file cannot be deleted.
        """
        self._unsaved.clear()
        for path in (
            *self.folder.glob(RECORD_NAMES),
            *self.folder.glob(f".{RECORD_NAMES}.*.tmp"),
        ):
            path.unlink(missing_ok=True)
