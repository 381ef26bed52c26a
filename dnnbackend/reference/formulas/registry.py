"""Each operation's formula, and how one is evaluated."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy

from dnnbackend.arguments import as_instance
from dnnbackend.errors import UnsupportedError
from dnnbackend.ops.operation import Operation
from dnnbackend.ops.problem import Problem
from dnnbackend.runtime.dtypes import Array, DType, float64, ignoring_float_errors

Formula = Callable[[Any, SimpleNamespace], dict[str, Array]]
_Formula = TypeVar("_Formula", bound=Formula)

_formulas: dict[str, Formula] = {}


def register_formula(operation: Operation[Any]) -> Callable[[_Formula], _Formula]:
    """A decorator that makes a function the definition of an operation.

    The function takes a problem, and a namespace with the inputs (NumPy arrays, or None) and the
    launch values. It returns a dict with an array for all that the operation writes, and must not
    change its inputs. In float64 it is the oracle. The reference backend runs it too, and so does
    `host_fallback`.
    """
    name = as_instance("operation", operation, Operation).name

    def register(formula: _Formula) -> _Formula:
        _formulas[name] = formula
        return formula

    return register


def has_formula(problem: Problem) -> bool:
    return problem.op.name in _formulas


def evaluate(
    problem: Problem, given: Mapping[str, Any], dtype: DType = float64
) -> dict[str, Array]:
    """Computes in `dtype`, from operands and launch values by name. Results stay in that type."""
    if not has_formula(problem):
        raise UnsupportedError(f"{problem.op.name} has no formula; see register_formula")
    # Any other empty problem goes to its formula, so that the suite checks its `empty_result`.
    written = {name: problem.operands[name] for name in (*problem.output_names, *problem.updated)}
    if not any(spec.size for spec in written.values()):
        return {name: numpy.zeros(spec.shape) for name, spec in written.items()}
    arguments = {**dict.fromkeys(problem.absent_names), **given}
    for name in (*problem.input_names, *problem.updated):
        array = numpy.asarray(given[name])
        arguments[name] = (
            array if name in problem.INDEX_OPERANDS else array.astype(dtype, copy=False)
        )
    formula = _formulas[problem.op.name]
    return ignoring_float_errors(lambda: formula(problem, SimpleNamespace(**arguments)))
