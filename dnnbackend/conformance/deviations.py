"""Wrong values that a backend's author has declared, in a TOML file."""

import fnmatch
import os
import tomllib
from pathlib import Path

import attrs

from dnnbackend.arguments import suggest
from dnnbackend.config import decoded
from dnnbackend.conformance.case import Case, Data
from dnnbackend.errors import ConfigError
from dnnbackend.ops.problem import Feature
from dnnbackend.planning.plan import Plan
from dnnbackend.runtime.dtypes import DTYPES
from dnnbackend.support import DnnSupport

_CHOICES = {
    "operation": DnnSupport.OPERATIONS,
    "dtype": [str(dtype) for dtype in DTYPES],
    "data": list(Data),
    "feature": list(Feature),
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
            _matches(problem.signature.method, self.operation)
            and _matches(problem.dtype, self.dtype)
            and _matches(case.data, self.data)
            and any(_matches(name, self.algorithm) for name in algorithms(plan))
            and any(_matches(name, self.feature) for name in ("", *problem.features))
        )


def _deviation(entry: object) -> Deviation:
    fields = attrs.fields_dict(Deviation)
    if not isinstance(entry, dict):
        raise ValueError("it must be a table")
    for key, value in entry.items():
        if key not in fields:
            raise ValueError(f"{key!r} is no key; {suggest(key, fields)}")
        if not isinstance(value, str) or not value.strip():
            raise ValueError(f"{key} must be text, not {value!r}")
        if key in _CHOICES and not any(_matches(name, value) for name in _CHOICES[key]):
            raise ValueError(f"{key} {value!r} matches nothing; {suggest(value, _CHOICES[key])}")
    for key in {"operation", "reason"} - entry.keys():
        raise ValueError(f"it needs a {key!r}")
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
