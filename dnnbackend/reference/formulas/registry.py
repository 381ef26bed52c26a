"""Each operation's formula, and how one is evaluated."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy

from dnnbackend.arguments import as_instance
from dnnbackend.errors import InvalidArgumentError, UnsupportedError
from dnnbackend.ops.operation import Operation
from dnnbackend.ops.problem import Problem
from dnnbackend.runtime.dtypes import Array, DType, float64, ignoring_float_errors, int64
from dnnbackend.runtime.spec import Shape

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


def evaluator(
    problem: Problem, dtype: DType, *, in_blocks: bool = False
) -> Callable[[Mapping[str, Any]], dict[str, Array]]:
    """`evaluate` for repeated use. With `in_blocks`, it may be given parts of the operands."""
    name = problem.op.name
    if name not in _formulas:
        raise UnsupportedError(f"{name} has no formula; see register_formula")
    formula, absent = _formulas[name], dict.fromkeys(problem.absent_names)
    read = (*problem.input_names, *problem.updated)
    shapes = {each: problem.operands[each].shape for each in problem.output_names + problem.updated}
    # Any other empty problem goes to its formula, so that the suite checks its `empty_result`.
    if all(0 in shape for shape in shapes.values()):
        return lambda given: {each: numpy.zeros(shape) for each, shape in shapes.items()}

    def run(given: Mapping[str, Any]) -> dict[str, Array]:
        arguments = {**absent, **given}
        for each in read:
            array = numpy.asarray(given[each])
            is_kept = each in problem.INDEX_OPERANDS or array.dtype == int64  # no float holds it
            arguments[each] = array if is_kept else array.astype(dtype, copy=False)
        results = ignoring_float_errors(lambda: formula(problem, SimpleNamespace(**arguments)))
        return results if in_blocks else _checked(name, results, shapes)

    return run


def _checked(name: str, results: object, shapes: Mapping[str, Shape]) -> dict[str, Array]:
    """A missing or misshapen result would go unnoticed, since nothing else judges the oracle."""
    if isinstance(results, dict):
        arrays = {each: numpy.asarray(values) for each, values in results.items()}
        results = {each: array.shape for each, array in arrays.items()}
        if results == shapes:
            return arrays
    raise InvalidArgumentError(
        f"the formula of {name} must return a dict of arrays with the shapes {shapes}, "
        f"not {results if isinstance(results, dict) else type(results).__name__}"
    )


def evaluate(
    problem: Problem, given: Mapping[str, Any], dtype: DType = float64
) -> dict[str, Array]:
    """Computes in `dtype`, from operands and launch values by name. Results stay in that type."""
    return evaluator(problem, dtype)(given)
