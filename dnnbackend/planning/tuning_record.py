"""What find mode learned about one problem, and its form in JSON. docs/tuning.md has the format."""

import hashlib
import itertools
import json
import math
import operator
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import attrs
import numpy

from dnnbackend.arguments import abridged
from dnnbackend.config import Config
from dnnbackend.config.values import as_text
from dnnbackend.ops.problem import Problem
from dnnbackend.planning.profiling import ProfileResult
from dnnbackend.runtime.spec import TensorSpec

FORMAT_VERSION = 1
RECORD_FORMAT = "dnnbackend-tuning-record"
EXPORT_FORMAT = "dnnbackend-tuning-export"
MAX_KEY_DEPTH = 32  # ours nest 5 deep

# The settings in a key. Each test says whether one value allows every candidate that another does.
_IS_AS_LOOSE: dict[str, Callable[[Any, Any], bool]] = {
    "allow_deviations": operator.ge,
    "allow_tf32": operator.ge,
    "denied_algorithms": lambda a, b: {*map(str.lower, a)} <= {*map(str.lower, b)},
    "deterministic": operator.le,
    "scratch_limit": lambda a, b: a is None or (b is not None and a >= b),
}
_DEFAULTS = {name: attrs.fields_dict(Config)[name].default for name in _IS_AS_LOOSE}
_LOOSEST = {"allow_deviations": True, "allow_tf32": True, "deterministic": False}  # the switches
_KINDS = dict.fromkeys(_LOOSEST, bool) | {"denied_algorithms": list, "scratch_limit": int}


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


def _without_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _plain(each) for name, each in settings.items() if each != _DEFAULTS[name]}


def tuning_key(problem: Problem, backend: str, library: str, device: str, config: Config) -> Any:
    settings = _without_defaults({name: getattr(config, name) for name in _IS_AS_LOOSE})
    settings.get("denied_algorithms", []).sort()
    return {
        "operation": problem.op.name,
        "problem": _plain(problem),
        "backend": backend,
        "library": library,
        "device": device,
        "settings": settings,
    }


def digest(key: Any) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]


def problem_in(key: Any) -> list[Any]:
    """What all keys of one problem share, whatever their backend, device and settings."""
    return [key.get("operation"), key.get("problem")]


def problem_digest(key: Any) -> str:
    return digest(problem_in(key))


def _are_our_settings(settings: Any) -> bool:
    """An imported key may hold anything."""
    if not isinstance(settings, dict):
        return False
    is_typed = all(type(value) is _KINDS.get(name) for name, value in settings.items())
    return is_typed and all(type(each) is str for each in settings.get("denied_algorithms", ()))


def mismatch(made: Any, wanted: Any) -> str | None:
    """Why a record with the key `made` cannot serve the key `wanted` of the same problem."""
    if made == wanted:
        return None
    for name in "backend", "device", "library":
        if made.get(name) != wanted[name]:
            return f"its {name} is {abridged(made.get(name))}, not {wanted[name]!r}"
    if made.keys() != wanted.keys() or not _are_our_settings(made["settings"]):
        return "this release does not know its settings"
    theirs, ours = _DEFAULTS | made["settings"], _DEFAULTS | wanted["settings"]
    for name, is_as_loose in _IS_AS_LOOSE.items():
        if not is_as_loose(theirs[name], ours[name]):
            change = f"{name} was {as_text(theirs[name])}, and is {as_text(ours[name])}"
            return f"it was made under stricter settings: {change}"
    return None


def distance(made: Any, wanted: Any) -> tuple[int, int]:
    """A sort key that puts first the keys with the fewest differences from `wanted`."""
    theirs = made["settings"] if isinstance(made.get("settings"), dict) else {}
    settings = sum(theirs.get(name) != wanted["settings"].get(name) for name in _IS_AS_LOOSE)
    return sum(made.get(name) != wanted[name] for name in wanted), settings


def looser_keys(key: Any, keys_like: Callable[[Any], Iterable[Any]]) -> list[Any]:
    """The other keys whose records may serve this one, the nearest first.

    `keys_like` searches a whole store, so it is called only if the keys cannot be listed.
    """
    ours = key["settings"]
    if not ours.keys() <= _LOOSEST.keys():
        others = (each for each in keys_like(key) if each != key and not mismatch(each, key))
        return sorted(others, key=lambda each: (distance(each, key), digest(each)))
    strict = [name for name in _LOOSEST if ours.get(name, _DEFAULTS[name]) != _LOOSEST[name]]
    return [
        {**key, "settings": _without_defaults(ours | {name: _LOOSEST[name] for name in loosened})}
        for count in range(1, len(strict) + 1)
        for loosened in itertools.combinations(strict, count)
    ]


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

    def shortfall(self, config: Config) -> str | None:
        """How its search was less thorough than these settings ask for, if it was."""
        limit = math.inf if config.find_time_limit is None else config.find_time_limit
        if self.cut_short_at is not None and limit > self.cut_short_at:
            return f"its search was cut short at {self.cut_short_at:g} s"
        if config.exhaustive_search and not self.exhaustive:
            return "its search was not exhaustive"
        return None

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
