"""Wrong values that a backend's author has declared, in a TOML file."""

import fnmatch
import os
import tomllib
from pathlib import Path

import attrs

from dnnbackend.arguments import suggest
from dnnbackend.config.sources import decoded
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.registry import checked_operations
from dnnbackend.errors import ConfigError
from dnnbackend.ops.operation import known_features
from dnnbackend.planning.plan import Plan
from dnnbackend.runtime.dtypes import DTYPES


def _choices() -> dict[str, list[str]]:
    return {
        "operation": checked_operations(),
        "dtype": [str(dtype) for dtype in DTYPES],
        "data": list(Data),
        "feature": known_features(),
    }


def _matches(name: object, pattern: str) -> bool:
    return fnmatch.fnmatchcase(str(name).lower(), pattern.lower())


def algorithms(plan: Plan, leaves_only: bool = False) -> list[str]:
    """A plan's own algorithm, and those of all the steps below it."""
    below = [name for step in plan.steps for name in algorithms(step, leaves_only)]
    return below if below and leaves_only else [plan.algorithm, *below]


@attrs.frozen(kw_only=True)
class Deviation:
    """Excuses wrong values where every pattern matches. It never excuses a stray write."""

    reason: str
    operation: str
    dtype: str = "*"
    algorithm: str = "*"
    data: str = "*"
    feature: str = "*"

    def covers(self, case: Case, plan: Plan) -> bool:
        problem = case.problem
        return (
            _matches(problem.op.name, self.operation)
            and _matches(problem.dtype, self.dtype)
            and _matches(case.data, self.data)
            and any(_matches(name, self.algorithm) for name in algorithms(plan))
            and any(_matches(name, self.feature) for name in ("", *problem.features))
        )


def _deviation(entry: object) -> Deviation:
    fields, choices = attrs.fields_dict(Deviation), _choices()
    if not isinstance(entry, dict):
        raise ValueError("it must be a table")
    for key, value in entry.items():
        if key not in fields:
            raise ValueError(f"{key!r} is no key; {suggest(key, fields)}")
        if not isinstance(value, str) or not value.strip():
            raise ValueError(f"{key} must be text, not {value!r}")
        if key in choices and not any(_matches(name, value) for name in choices[key]):
            raise ValueError(f"{key} {value!r} matches nothing; {suggest(value, choices[key])}")
    if missing := {"operation", "reason"} - entry.keys():
        raise ValueError(f"it needs a {min(missing)!r}")
    return Deviation(**entry)


def read_deviations(path: str | os.PathLike[str]) -> tuple[Deviation, ...]:
    try:
        table = tomllib.loads("\n".join(decoded(Path(path).read_bytes()).splitlines()))
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    entries = table.pop("deviation", [])
    if table or not isinstance(entries, list):
        raise ConfigError(f"in {path}: each entry must be headed [[deviation]]")
    found = []
    for number, entry in enumerate(entries, 1):
        try:
            found.append(_deviation(entry))
        except ValueError as error:
            raise ConfigError(f"in {path}, deviation {number}: {error}") from None
    return tuple(found)
