"""From a packed call's specs to its problem. Every interpreter does this the same way."""

from collections.abc import Sequence
from typing import Any, TypeVar

from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.operation import Operation, undeclared
from dnnbackend.ops.problem import Problem, required
from dnnbackend.ops.reserve import ReserveBase
from dnnbackend.runtime.spec import TensorSpec

Specs = tuple[TensorSpec | None, ...]
_Output = TypeVar("_Output")


def state_problem(
    operation: Operation[Any], inputs: Specs, settings: tuple[Any, ...], out: Specs | None
) -> Problem:
    """Validates a call. `out` has the specs of the outputs that the caller supplies."""
    problem: Problem = operation.describe(*inputs, *settings)
    if fault := _fault(operation, inputs, problem):
        raise InvalidArgumentError(f"the describe function of {operation.name} {fault}")
    name, first = next(iter(problem.operands.items()))
    required(name, first, operation.dtypes)
    return problem if out is None else problem.with_outputs(outputs_by_name(problem, out))


def _fault(operation: Operation[Any], inputs: Specs, problem: object) -> str | None:
    """Any mistake of the operation's author in what `describe` gave."""
    if not (isinstance(problem, Problem) and problem.op.name == operation.name):
        return "must give a problem of that operation"
    # Tensors are bound to operands by position, so a mismatch would give a runner the wrong ones.
    given = [(operation.input_name(at), spec) for at, spec in enumerate(inputs) if spec is not None]
    if given != list(zip(problem.input_names, problem.inputs, strict=True)):
        return "must keep each input's spec unchanged, in the field of its name"
    try:
        hash(problem)
    except TypeError as error:
        return f"must refuse or convert a setting that is not hashable ({error})"
    if unknown := undeclared(problem.features):
        return f"gave the feature {min(unknown)!r}, which the operation's `features` must list"
    return None


def listed_outputs(out: Any) -> list[Any]:
    """`out=` as a list. It may be an earlier result, whose reserve is not reused."""
    listed = out if isinstance(out, tuple | list) else [out]
    return [None if isinstance(each, ReserveBase) else each for each in listed]


def outputs_by_name(problem: Problem, out: Sequence[_Output | None]) -> dict[str, _Output]:
    """The outputs that are given. `out` follows the named tuple, or only the outputs that exist."""
    names = problem.output_names
    if len(out) > len(names):
        operation = problem.op
        names = operation.result_names[: max(len(out), len(operation.outputs))]
    given = {name: each for name, each in zip(names, out, strict=False) if each is not None}
    if len(out) != len(names) or not given.keys() <= set(problem.output_names):
        wanted = ", ".join(problem.output_names)
        raise InvalidArgumentError(f"out must hold a tensor or None for each of: {wanted}")
    return given
