"""An operation's types and fixed cases, by its name."""

from collections.abc import Iterator

from dnnbackend.conformance.case import Case
from dnnbackend.conformance.registry import checks_for
from dnnbackend.ops.operation import operation_named
from dnnbackend.runtime.dtypes import DType


def dtypes_of(operation: str) -> tuple[DType, ...]:
    """The types that an operation's first operand may have."""
    return operation_named(operation).dtypes


def anchors(operation: str, dtype: DType) -> Iterator[Case]:
    """The cases that every run includes: the typical one, and the known hard ones."""
    return iter(checks_for(operation).fixed(dtype))


def typical(operation: str, dtype: DType) -> Case:
    """The operation as a network would use it, packed and channels-first."""
    return next(anchors(operation, dtype))
