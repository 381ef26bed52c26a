"""A rule: conditions on a problem, and effects on how that problem is planned."""

import contextlib
import fnmatch
import importlib.metadata
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from dnnbackend.arguments import abridged, suggest
from dnnbackend.config import values
from dnnbackend.errors import ConfigError
from dnnbackend.ops.operation import known_features, operations
from dnnbackend.ops.problem import Problem
from dnnbackend.runtime.dtypes import DTYPES
from dnnbackend.runtime.spec import TensorSpec

ENTRY_POINT_GROUP = "dnnbackend.operations"

_SHAPE = re.compile(r"(?:[0-9*?]|\[!?[0-9-]++\])++(?:x(?:[0-9*?]|\[!?[0-9-]++\])++)*+")


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name.lower(), each.lower()) for each in patterns)


def _some_names(value: object) -> tuple[str, ...]:
    if not (listed := values.names(value)):
        raise ValueError("give a name, or leave the key out")
    return listed


def _import_installed_operations() -> None:
    """A rule may name another package's operation in a program that has not imported it."""
    for point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            point.load()
        except Exception as error:  # whatever a plug-in raises while it is imported
            raise ValueError(f"cannot import {point.value}: {error!r}") from error


def _patterns_of(kind: str, known: Callable[[], Iterable[str]]) -> Callable[[object], object]:
    """A parser of patterns, each of which must match something known."""

    def is_known(pattern: str) -> bool:
        return any(matches_any(name, [pattern]) for name in known())

    def parse(value: object) -> tuple[str, ...]:
        for pattern in (patterns := _some_names(value)):
            if not is_known(pattern):
                _import_installed_operations()
            if not is_known(pattern):
                hint = suggest(pattern, sorted(known()))
                raise ValueError(f"no {kind} matches {abridged(pattern)}; {hint}")
        return patterns

    return parse


def _dtypes(value: object) -> object:
    # NumPy's types are taken by their names.
    listed = value if isinstance(value, list | tuple) else [value]
    named = [getattr(each, "__name__", None) or str(each) for each in listed]
    return _patterns_of("type", lambda: map(str, DTYPES))(" ".join(named))


def _shapes(value: object) -> tuple[str, ...]:
    """Parses patterns such as `*x96x56x56`, or one list of sizes as `explain` prints it."""
    text = values.word(value).replace("\N{MULTIPLICATION SIGN}", "x")
    text = "x".join(part.strip() for part in text.split("x"))
    is_list = isinstance(value, list | tuple) or re.search(r"[,\s]", text)
    parts = values.names(text) if is_list else (text,)
    patterns = parts if "x" in text else ("x".join(parts),)
    if not all(map(_SHAPE.fullmatch, patterns)):
        raise ValueError("give sizes with an x between them and * for any, such as '*x96x56x56'")
    return patterns


def _backend_names(value: object) -> tuple[str, ...]:
    if "auto" in map(str.lower, listed := _some_names(value)):
        raise ValueError("name the backends themselves, or leave the key out")
    return listed


def _one_backend(value: object) -> str:
    if not isinstance(name := values.backends(value), str) or name == "auto":
        raise ValueError("name one backend, such as 'reference'")
    return name


_CONDITIONS: dict[str, Callable[[object], object]] = {
    "operation": _patterns_of("operation", operations),
    "backend": _backend_names,
    "dtype": _dtypes,
    "features": _patterns_of("feature", known_features),
    "shape": _shapes,
    "filter_shape": _shapes,
}
_EFFECTS: dict[str, Callable[[object], object]] = {
    "algorithm": _some_names,
    "denied_algorithms": values.names,
    "algorithm_mode": values.mode,
    "scratch_limit": values.optional(values.size),
    "allow_tf32": values.flag,
    "run_on": _one_backend,
}
_PARSERS = _CONDITIONS | _EFFECTS


def _has_shape(spec: TensorSpec | None, patterns: Iterable[str]) -> bool:
    return spec is not None and matches_any("x".join(map(str, spec.shape)), patterns)


class Rule(Mapping[str, Any]):
    """A rule's parsed keys. It is a mapping, since an absent `scratch_limit` differs from None."""

    def __init__(self, parsed: Mapping[str, Any]) -> None:
        self._parsed = {key: parsed[key] for key in _PARSERS if key in parsed}

    def __getitem__(self, key: str) -> Any:
        return self._parsed[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parsed)

    def __len__(self) -> int:
        return len(self._parsed)

    def __hash__(self) -> int:
        return hash(tuple(self._parsed.items()))

    def __repr__(self) -> str:
        return repr(self._parsed)

    def __str__(self) -> str:
        conditions, effects = self._text(_CONDITIONS), self._text(_EFFECTS)
        return f"{conditions or 'any problem'} -> {effects or 'no change'}"

    def _text(self, keys: Collection[str]) -> str:
        return " ".join(f"{key}={values.as_text(self[key], ',')}" for key in self if key in keys)

    def matches(self, problem: Problem, backend: str | None) -> bool:
        """If the backend is None, any condition on it counts as met."""
        names = {"operation": problem.op.name, "dtype": str(problem.dtype)}
        names |= {} if backend is None else {"backend": backend}
        operands = problem.operands
        shaped = {
            "shape": next(iter(operands.values())),
            "filter_shape": operands.get("w") or operands.get("dw"),
        }
        return (
            all(matches_any(name, self[key]) for key, name in names.items() if key in self)
            and all(_has_shape(spec, self[key]) for key, spec in shaped.items() if key in self)
            and all(
                any(matches_any(feature, [wanted]) for feature in problem.features)
                for wanted in self.get("features", ())
            )
        )


def first_match(rules: Iterable[Rule], problem: Problem, backend: str | None) -> int:
    """The number of the rule that applies, counted from 1, or else 0."""
    return next((at for at, rule in enumerate(rules, 1) if rule.matches(problem, backend)), 0)


def _parse_rule(table: object, settings: Collection[str]) -> Rule:
    if isinstance(table, Rule):
        return table
    if not isinstance(table, Mapping):
        raise ValueError(f"it must be a table of conditions and effects, not {abridged(table)}")
    parsed = {}
    for given, value in table.items():
        key = values.word(given).replace("-", "_")
        if key not in _PARSERS:
            hint = suggest(key, _PARSERS)
            if key in settings:
                hint = "it is a general setting, so in a file it goes above the first [[rules]]"
            raise ValueError(f"unknown key {abridged(given)}; {hint}")
        if key in parsed:
            raise ValueError(f"{key} is given twice")
        try:
            parsed[key] = _PARSERS[key](value)
        except ValueError as error:
            raise ValueError(f"{key} cannot be {abridged(value)}: {error}") from None
    return Rule(parsed)


def parse_rules(value: object, settings: Collection[str]) -> tuple[Rule, ...]:
    """Parses a list of tables, or TOML text for one. `settings` names the general settings."""
    tables = [value] if isinstance(value, Mapping) else value
    if value is None or (isinstance(value, str) and values.word(value) == "none"):
        return ()
    if isinstance(value, str):
        with contextlib.suppress(ValueError):  # the advice below is clearer than TOML's
            tables = values.toml(f"rules = {value}")["rules"]
    if not isinstance(tables, list | tuple):
        example = '[{operation = "ctc_loss", run_on = "reference"}]'
        raise ConfigError(f"rules cannot be {abridged(value)}: give a list such as {example}")
    rules = []
    for number, table in enumerate(tables, 1):
        try:
            rules.append(_parse_rule(table, settings))
        except ValueError as error:
            raise ConfigError(f"rule {number}: {error}") from None
    return tuple(rules)
