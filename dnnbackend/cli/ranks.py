"""How the ranks of one `dnnbackend tune` job divide the work, with only the store between them."""

import contextlib
import errno
import fcntl
import os
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dnnbackend.config.launchers import Place
from dnnbackend.driver.logs import Entry
from dnnbackend.planning.tuning_record import digest
from dnnbackend.planning.tuning_store import TuningStore, TuningStoreWarning

_LOCK_FILE = ".claims"
_POLL_SECONDS = 0.02
_LONGEST_WAIT = 300  # seconds; after that, the other rank is taken to have hung


def share_of(entries: Sequence[Entry], place: Place) -> list[Entry]:
    """This rank's entries. They are dealt out by size, so that the shares take about as long."""
    by_size = sorted(range(len(entries)), key=lambda at: -entries[at].job.problem.flops)
    return [entries[at] for at in sorted(by_size[place.rank :: place.size])]


class ClaimingStore(TuningStore):
    """Lets one rank at a time tune a problem, since lowerings in different shares have like steps.

    A claim is a lock on one byte of a file. The system drops it when its process dies.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._file: int | None = None  # never closed, as that would drop every claim
        self._can_lock = True

    def _acquire(self, byte: int) -> bool:
        if self._file is None:
            self._file = os.open(self.folder / _LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o666)
        deadline = time.monotonic() + _LONGEST_WAIT
        while time.monotonic() < deadline:
            try:
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    raise
                time.sleep(_POLL_SECONDS)
            else:
                # NFS remembers that the record was missing, until the folder is opened again.
                os.close(os.open(self.folder, os.O_RDONLY))
                return True
        return False

    @contextlib.contextmanager
    def claim(self, search: Any) -> Iterator[None]:
        byte, is_held = int(digest(search)[:15], 16), False
        try:
            is_held = self._can_lock and self._acquire(byte)
        except OSError as error:
            self._can_lock = False
            cause = f"cannot lock {self.folder / _LOCK_FILE}: {error.strerror}"
            message = f"{cause}; two ranks may time the same step of a lowering"
            warnings.warn(message, TuningStoreWarning, stacklevel=1)
        try:
            yield
        finally:
            if is_held and self._file is not None:
                fcntl.lockf(self._file, fcntl.LOCK_UN, 1, byte)
