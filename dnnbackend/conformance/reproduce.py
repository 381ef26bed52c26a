"""Writes a case as Python that runs it again."""

import math
from enum import Enum
from typing import Any

import attrs

from dnnbackend.config import Config
from dnnbackend.conformance.case import Case
from dnnbackend.conformance.programs.case import ProgramCase
from dnnbackend.conformance.registry import checks_for
from dnnbackend.ops.activation import Activation
from dnnbackend.ops.dropout import DropoutState
from dnnbackend.runtime.spec import TensorSpec

_SETTINGS = "device", "deterministic", "allow_tf32", "scratch_limit", "denied_algorithms"


def _source(value: Any, imports: set[str], indent: str = "") -> str:
    kind = type(value)
    if isinstance(value, TensorSpec | Activation | DropoutState):
        return f"dnn.{value!r}"
    if isinstance(value, Enum):
        return repr(value.value)
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{k!r}: {_source(v, imports)}" for k, v in value.items()) + "}"
    if isinstance(value, tuple):
        entries = ", ".join(_source(each, imports) for each in value)
        return f"({entries},)" if len(value) == 1 else f"({entries})"
    if attrs.has(kind):
        imports.add(f"from {kind.__module__} import {kind.__name__}")
        fields = ((field, getattr(value, field.name)) for field in attrs.fields(kind))
        parts = [f"{f.name}={_source(v, imports)}" for f, v in fields if v != f.default]
        if indent:
            return f"{kind.__name__}(\n" + "".join(f"{indent}{part},\n" for part in parts) + ")"
        return f"{kind.__name__}({', '.join(parts)})"
    return repr(value)


def _operation_lines(case: Case) -> tuple[set[str], str, str]:
    imports = {"from dnnbackend.conformance.case import Case"}
    imports.add("from dnnbackend.conformance.check import check")
    checks_module = getattr(checks_for(case.problem.op.name).bound, "__module__", "dnnbackend")
    if checks_module.partition(".")[0] != "dnnbackend":  # importing it registers the checks
        imports.add(f"import {checks_module}")
    problem = _source(case.problem, imports, "    ")
    rest = [
        _source(each, imports) for each in (dict(case.values), case.data, case.seed, case.reuses)
    ]
    return imports, f"problem = {problem}", f"check(support, Case(problem, {', '.join(rest)}))"


def _program_lines(case: ProgramCase) -> tuple[set[str], str, str]:
    imports = {"from dnnbackend.conformance.programs.check import check_program"}
    return imports, f"case = {_source(case, imports, '    ')}", "check_program(support, case)"


def reproducer(case: Case | ProgramCase, backend: str, settings: Config) -> str:
    imports, stating, checking = (
        _operation_lines(case) if isinstance(case, Case) else _program_lines(case)
    )
    defaults = Config()
    given = [name for name in _SETTINGS if getattr(settings, name) != getattr(defaults, name)]
    config = ", ".join(f"{name}={getattr(settings, name)!r}" for name in given)
    opening = f"support = dnn.get_backend({backend!r}, config=dnn.Config({config}))"
    return "\n".join(["import dnnbackend as dnn", *sorted(imports), stating, opening, checking])
