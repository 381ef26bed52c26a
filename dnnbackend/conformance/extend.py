"""The public names for adding an operation to the conformance suite. It needs hypothesis."""

from dnnbackend.conformance.bounds.model import EXACT, Context, rounding, roundoff, sum_error
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.registry import Adjoint, Checks, register_checks
from dnnbackend.conformance.strategies.builder import CaseBuilder

__all__ = [
    "EXACT",
    "Adjoint",
    "Case",
    "CaseBuilder",
    "Checks",
    "Context",
    "Data",
    "register_checks",
    "rounding",
    "roundoff",
    "sum_error",
]
