"""Finds a vendor's C library."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from dnnbackend.errors import BackendUnavailableError

_Loaded = TypeVar("_Loaded")


def loaded_path(file_name: str) -> str:
    """The path of a library that is already in this process, such as a framework's copy."""
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        path = line.split(maxsplit=5)[-1]
        if os.path.basename(path).startswith(file_name):
            return path
    raise OSError("not loaded")


def load_first(
    what: str,
    file_name: str,
    override: str,
    places: Iterable[tuple[str, Callable[[], str]]],
    load: Callable[[str], _Loaded],
    advice: str,
) -> _Loaded:
    """Loads a library from the first of `places` that works.

    If the environment variable `override` is set, only its path is tried. Otherwise, if the
    process has already loaded a copy, only that is tried, because a second would clash with it.
    """
    failures = []
    if path := os.environ.get(override):
        places = [(override, lambda: path)]
    else:
        try:
            held = loaded_path(file_name)
            places = [("this process, which cannot take a second copy", lambda: held)]
        except OSError as error:
            failures.append(f"\n  this process: {error}")
    for place, find in places:
        try:
            return load(find())
        except Exception as error:  # vendors' finders fail in undocumented ways
            failures.append(f"\n  {place}: {error}")
    raise BackendUnavailableError(f"cannot load {what}. Tried:{''.join(failures)}\n{advice}")
