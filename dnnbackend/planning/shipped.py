"""Tuning records that come with a deployment, in exports and folders. They are only read."""

import collections
import fnmatch
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from dnnbackend.errors import InvalidArgumentError
from dnnbackend.planning.tuning_record import TuningRecord, digest, problem_digest
from dnnbackend.planning.tuning_store import (
    RECORD_NAMES,
    TuningStore,
    TuningStoreWarning,
    read_export,
    reason_of,
)


class Export:
    """An export in memory. It is read as a `TuningStore` is."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._records = {digest(record.key): record for record in read_export(path)}
        self._keys: dict[str, list[Any]] = collections.defaultdict(list)
        for record in self._records.values():
            self._keys[problem_digest(record.key)].append(record.key)

    def get(self, key: Any) -> TuningRecord | None:
        return self._records.get(digest(key))

    def keys_like(self, key: Any) -> list[Any]:
        return self._keys.get(problem_digest(key), [])

    def records(self) -> list[TuningRecord]:
        return list(self._records.values())


Shelf = TuningStore | Export


def place_of_shelf(shelf: Shelf) -> Path:
    return shelf.path if isinstance(shelf, Export) else shelf.folder


def _warn(path: Path, reason: object) -> None:
    message = f"cannot use {path} of shipped_tuning: {reason_of(reason)}"
    warnings.warn(f"{message}; continuing without it", TuningStoreWarning, stacklevel=2)


def _export_at(path: Path) -> Iterator[Shelf]:
    try:
        export = Export(path)
    except InvalidArgumentError as error:
        _warn(path, error.__cause__)
        return
    if not export.records():
        _warn(path, "it holds no records")
    yield export


def _shelves_at(path: Path) -> Iterator[Shelf]:
    """A folder may be a store, or hold exports, or both."""
    try:
        names = sorted(fnmatch.filter(os.listdir(path), "*.json"))
    except NotADirectoryError:
        yield from _export_at(path)
        return
    except OSError as error:
        _warn(path, error)
        return
    exports = [name for name in names if not fnmatch.fnmatchcase(name, RECORD_NAMES)]
    if not names:  # as when a volume was not mounted
        _warn(path, "it holds no records and no exports")
    if len(exports) < len(names):
        yield TuningStore(path)
    for name in exports:
        yield from _export_at(path / name)


def open_shipped(paths: Iterable[Path]) -> tuple[Shelf, ...]:
    """The shelves at these paths, in order. One that cannot be read gives a warning."""
    return tuple(shelf for path in paths for shelf in _shelves_at(path.absolute()))
