"""What find mode learned about one problem, and its form in JSON. docs/tuning.md has the format."""

import hashlib
import json
import math
import sys
from collections.abc import Mapping
from typing import Any, Self

import attrs
import numpy

from dnnbackend.arguments import abridged
from dnnbackend.config import Config
from dnnbackend.ops.problem import Problem
from dnnbackend.planning.profiling import ProfileResult
from dnnbackend.runtime.spec import TensorSpec

FORMAT_VERSION = 1
RECORD_FORMAT = "dnnbackend-tuning-record"
EXPORT_FORMAT = "dnnbackend-tuning-export"
MAX_KEY_DEPTH = 32  # ours nest 5 deep

_SELECTION_SETTINGS = (
    "allow_deviations",
    "allow_tf32",
    "denied_algorithms",
    "deterministic",
    "scratch_limit",
)


class NewerFormatError(ValueError):
    pass


def _plain(value: Any) -> Any:
    """As JSON. Fields at their defaults are left out, so adding one changes no existing key."""
    if isinstance(value, TensorSpec):
        strides = "" if value.is_packed() else f" strides {list(value.strides)}"
        return f"{value.dtype}{list(value.shape)}{strides}{'' if value.aligned else ' unaligned'}"
    if attrs.has(type(value)):
        fields = ((field, getattr(value, field.name)) for field in attrs.fields(type(value)))
        return {field.name: _plain(each) for field, each in fields if each != field.default}
    if isinstance(value, tuple | frozenset):
        return [_plain(each) for each in (value if isinstance(value, tuple) else sorted(value))]
    if isinstance(value, numpy.generic):
        return value.item()
    return str(value) if isinstance(value, str | numpy.dtype) else value


def tuning_key(problem: Problem, backend: str, library: str, device: str, config: Config) -> Any:
    settings = _plain(config)
    settings.get("denied_algorithms", []).sort()
    return {
        "operation": problem.op.name,
        "problem": _plain(problem),
        "backend": backend,
        "library": library,
        "device": device,
        "settings": {name: settings[name] for name in _SELECTION_SETTINGS if name in settings},
    }


def digest(key: Any) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]


def check_format(document: Any, wanted: str) -> None:
    if not isinstance(document, dict) or document.get("format") != wanted:
        raise ValueError(f"it is not a {wanted}")
    version = _typed(document.get("version"), int)
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"its format version {abridged(version)} is newer than ours, {FORMAT_VERSION}"
        )
    if version < 1:
        raise ValueError(f"there is no format version {version}")


def _typed(value: Any, *kinds: type) -> Any:
    is_number = type(value) in (int, float)
    if type(value) not in kinds or (is_number and not 0 <= value <= sys.float_info.max):
        raise ValueError(f"it holds {abridged(value)} where it needs a valid {kinds[0].__name__}")
    return value


def _shallow(key: dict[str, Any]) -> dict[str, Any]:
    """Limits the nesting, since hashing, printing and writing a key all recurse."""
    level: list[Any] = [key]
    for _ in range(MAX_KEY_DEPTH):
        contents = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in contents for item in items if isinstance(item, dict | list)]
        if not level:
            return key
    raise ValueError(f"its key is nested more than {MAX_KEY_DEPTH} deep")


@attrs.frozen
class TuningRecord:
    """`results` are fastest first. `candidates` names all that were on offer, timed or not."""

    key: Mapping[str, Any]
    results: tuple[ProfileResult, ...]
    candidates: frozenset[str]
    exhaustive: bool
    cut_short_at: float | None = None  # the time limit that left some candidates untimed

    def satisfies(self, config: Config) -> bool:
        """Whether its search was at least as thorough as these settings ask for."""
        limit = math.inf if config.find_time_limit is None else config.find_time_limit
        had_time = self.cut_short_at is None or limit <= self.cut_short_at
        return had_time and self.exhaustive >= config.exhaustive_search

    def merged_into(self, older: "TuningRecord | None") -> "TuningRecord":
        """Keeps an older record's times for the candidates that were not timed again."""
        if older is None:
            return self
        results = {result.algorithm: result for result in (*older.results, *self.results)}
        complete = older.cut_short_at is None and self.candidates <= older.candidates
        return TuningRecord(
            self.key,
            tuple(sorted(results.values(), key=lambda result: result.time)),
            self.candidates | older.candidates,
            self.exhaustive or older.exhaustive,
            None if complete else self.cut_short_at,
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "format": RECORD_FORMAT,
            "version": FORMAT_VERSION,
            "key": self.key,
            "results": [result._asdict() for result in self.results],
            "candidates": sorted(self.candidates),
            "exhaustive": self.exhaustive,
            **({} if self.cut_short_at is None else {"cut_short_at": self.cut_short_at}),
        }

    @classmethod
    def from_json(cls, document: Any) -> Self:
        """Raises ValueError for anything but a whole record."""
        check_format(document, RECORD_FORMAT)
        results = [
            ProfileResult(
                _typed(_typed(each, dict).get("algorithm"), str),
                _typed(each.get("time"), float, int),
                _typed(each.get("scratch_bytes"), int),
            )
            for each in _typed(document.get("results"), list)
        ]
        return cls(
            _shallow(_typed(document.get("key"), dict)),
            tuple(sorted(results, key=lambda result: result.time)),
            frozenset(_typed(name, str) for name in _typed(document.get("candidates"), list)),
            _typed(document.get("exhaustive"), bool),
            _typed(document.get("cut_short_at"), float, int, type(None)),
        )
