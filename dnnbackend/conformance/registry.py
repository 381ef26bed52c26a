"""What the suite must know of each operation, and the registry that holds it."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from dnnbackend.arguments import abridged, as_instance, suggest
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.operation import Operation
from dnnbackend.ops.problem import Problem
from dnnbackend.runtime.dtypes import Array, DType
from dnnbackend.support import DnnSupport

if TYPE_CHECKING:
    from numpy.random import Generator

    from dnnbackend.conformance.bounds.model import Context, Errors
    from dnnbackend.conformance.case import Case
    from dnnbackend.conformance.strategies.builder import CaseBuilder

ENTRY_POINT_GROUP = "dnnbackend.checks"


def _flops_for_each_element(problem: Problem) -> int:
    return max(problem.flops // max(problem.outputs[0].size, 1), 1)


@attrs.frozen
class Adjoint:
    """For a backward pass that is linear in `dy`: `<forward(v), dy>` must equal `<v, gradient>`.

    Attributes:
        gradient: The backward pass's output.
        operand: The forward pass's input that it is the gradient of.
        forward: Gives the forward problem, whose output is `y`, for a backward one.
        zeroed: The forward pass's inputs that must be zero for it to be linear in `operand`.
    """

    gradient: str
    operand: str
    forward: Callable[[Any], Problem]
    zeroed: tuple[str, ...] = ()


@attrs.frozen
class Checks:
    """How the conformance suite tests one operation. Only the first three are required.

    Attributes:
        draw: Draws a random case with a `CaseBuilder`.
        bound: Takes a problem and a `Context`. For each output, it gives the largest error of a
            right answer, before that is rounded to the output's type.
        fixed: Gives the cases of a type that every run includes: first a typical one, and then
            any that are known to be hard.
        terms: The most terms that one output element sums. By default, its share of the flops.
        forward: For a backward problem, the forward one. Inputs that the forward pass writes,
            such as `y`, then hold its results rather than random data. It gets the case's
            inputs and launch values of the same names, and random data for any other input.
        adjoint: Also checks the gradient against the backend's own forward pass.
        ranges: For each input that is drawn uniformly rather than normally, its `(low, high)`.
        adjust: Takes a case, its arrays and a random generator, and changes the arrays in place.
        infinities: Whether non-finite data may hold infinities, as well as NaN.
        has_windows: Whether to add cases with the wide, square windows that libraries tune for.
    """

    draw: Callable[[CaseBuilder], Case]
    bound: Callable[[Any, Context], Errors]
    fixed: Callable[[DType], Iterable[Case]]
    terms: Callable[[Any], int] = attrs.field(default=_flops_for_each_element, kw_only=True)
    forward: Callable[[Any], Problem] | None = attrs.field(default=None, kw_only=True)
    adjoint: Adjoint | None = attrs.field(default=None, kw_only=True)
    ranges: Mapping[str, tuple[float, float]] = attrs.field(factory=dict, kw_only=True)
    adjust: Callable[[Case, dict[str, Array], Generator], None] | None = attrs.field(
        default=None, kw_only=True
    )
    infinities: bool = attrs.field(default=True, kw_only=True)
    has_windows: bool = attrs.field(default=False, kw_only=True)


_checks: dict[str, Checks] = {}


def register_checks(operation: Operation[Any], checks: Checks) -> None:
    """Adds an operation to the conformance suite. It needs a formula too.

    For `dnnbackend conform` to find the module that calls this, name that module in the
    entry-point group `dnnbackend.checks`, or import it from the backend's module.
    """
    name = as_instance("operation", operation, Operation).name
    _checks[name] = as_instance("checks", checks, Checks)


@functools.cache
def _load_built_in() -> None:
    """Not at the top of this module, since the families import it."""
    importlib.import_module("dnnbackend.conformance.families")


@functools.cache
def _load_installed() -> None:
    for point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            point.load()
        except Exception as error:  # whatever a plug-in raises while it is imported
            message = f"skipping the checks in {point.value}: {error!r}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def checked_operations() -> list[str]:
    """The names of the operations that the suite tests: the built-in ones first."""
    _load_built_in()
    _load_installed()
    return [*DnnSupport.OPERATIONS, *sorted(_checks.keys() - DnnSupport.OPERATIONS)]


def checks_for(operation: str) -> Checks:
    _load_built_in()
    if operation not in _checks and operation not in (known := checked_operations()):
        raise InvalidArgumentError(
            f"operation cannot be {abridged(operation)}; {suggest(operation, known)}"
        )
    return _checks[operation]
