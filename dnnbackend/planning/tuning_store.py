"""Keeps tuning records between processes: a folder with one JSON file for each.

There are no locks. A file is written under a private name and renamed into place, so a reader
sees a whole record or none, on NFS too.
"""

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
)

_RECORD_NAMES = "[0-9a-f]" * 32 + ".json"
_MAX_RECORD_BYTES = 1 << 20
_MAX_EXPORT_BYTES = 1 << 30
_MAX_UNSAVED = 4096
_UNREADABLE = (OSError, ValueError)


class TuningStoreWarning(RuntimeWarning):
    """The store cannot be read or written. Results stay right; only tuning is lost."""


def default_folder() -> Path:
    return platformdirs.user_cache_path("dnnbackend") / "tuning"


def _read_json(path: Path, limit: int) -> Any:
    # Opening a pipe that lies in the folder would otherwise wait for ever.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or status.st_size > limit:
            raise ValueError(f"it is not a plain file of at most {limit:,} bytes")
        try:
            return json.loads(file.read())
        except RecursionError:
            raise ValueError("it is nested too deeply") from None


def _as_json(document: Any, limit: int) -> bytes:
    """Refuses what `_read_json` could not read back."""
    data = f"{json.dumps(document, indent=1)}\n".encode()
    if len(data) > limit:
        raise ValueError(f"it would take {len(data):,} bytes, and the limit is {limit:,}")
    return data


def _reason(error: Exception) -> str:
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
    """The records of a file, all checked. Of two for one problem, the later one counts."""
    try:
        records = _records_of(_read_json(Path(path), _MAX_EXPORT_BYTES))
        return list({digest(record.key): record for record in records}.values())
    except _UNREADABLE as error:
        raise InvalidArgumentError(f"cannot import {path}: {_reason(error)}") from error


class TuningStore:
    """The records in `folder`, by default in the user's cache. It is made on the first write."""

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self.folder = (
            default_folder() if folder is None else Path(os.path.expanduser(folder)).absolute()
        )
        self._unsaved: dict[Path, TuningRecord] = {}
        self._lock = new_lock()
        self._warned = False

    def __repr__(self) -> str:
        return f"TuningStore({str(self.folder)!r})"

    def _path(self, key: Any) -> Path:
        return self.folder / f"{digest(key)}.json"

    def _warn(self, action: str, path: Path, error: Exception) -> None:
        with self._lock:
            warned, self._warned = self._warned, True
        if not warned:
            message = f"cannot {action} the tuning record {path}: {_reason(error)}"
            warnings.warn(f"{message}; going on without it", TuningStoreWarning, stacklevel=2)

    def _read(self, path: Path) -> TuningRecord:
        record = TuningRecord.from_json(_read_json(path, _MAX_RECORD_BYTES))
        if path != self._path(record.key):
            raise ValueError("it is the record of another problem")
        return record

    def _try_read(self, path: Path) -> TuningRecord | None:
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
        write_whole(path, data)
        self._unsaved.pop(path, None)

    def get(self, key: Any) -> TuningRecord | None:
        path = self._path(key)
        return self._unsaved.get(path) or self._try_read(path)

    def put(self, record: TuningRecord) -> None:
        """What cannot be written is kept in memory, so that this process does not tune again."""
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
            message = f"cannot write the tuning record {self._path(record.key)}: {_reason(error)}"
            raise InvalidArgumentError(message) from error

    def is_unsaved(self, record: TuningRecord) -> bool:
        """Whether `put` could keep it only in memory."""
        return self._path(record.key) in self._unsaved

    def records(self) -> list[TuningRecord]:
        """All that can be read, for every device and library."""
        found = {path: self._try_read(path) for path in sorted(self.folder.glob(_RECORD_NAMES))}
        return [record for record in {**found, **self._unsaved}.values() if record]

    def export_to(self, path: str | os.PathLike[str]) -> int:
        """Writes every record to one file, and says how many there are."""
        records = [record.to_json() for record in self.records()]
        document = {"format": EXPORT_FORMAT, "version": FORMAT_VERSION, "records": records}
        try:
            write_users_file(path, _as_json(document, _MAX_EXPORT_BYTES))
        except (OSError, ValueError) as error:
            raise InvalidArgumentError(f"cannot export to {path}: {_reason(error)}") from error
        return len(records)

    def import_from(self, path: str | os.PathLike[str]) -> int:
        """Adds the records of an export, and says how many are now in force.

        A bad file changes nothing. Records that cannot be written are kept in memory, as by `put`.
        """
        records = read_export(path)
        for record in records:
            self.put(record)
        return sum(self.get(record.key) is not None for record in records)

    def clear(self) -> None:
        """Deletes the records, and what killed writers left. Other files in the folder stay."""
        self._unsaved.clear()
        for path in (
            *self.folder.glob(_RECORD_NAMES),
            *self.folder.glob(f".{_RECORD_NAMES}.*.tmp"),
        ):
            path.unlink(missing_ok=True)
