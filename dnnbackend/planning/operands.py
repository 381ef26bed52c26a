"""Checks of a call's tensors that planning cannot make, since a problem has no addresses."""

from collections.abc import Mapping
from typing import Any

from dnnbackend.errors import InvalidArgumentError, OutOfMemoryError
from dnnbackend.ops.problem import Problem
from dnnbackend.planning.compiled import Compiled
from dnnbackend.runtime.allocator import Allocator
from dnnbackend.runtime.device import Device
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.tensor import Tensor


def mismatch(name: str, given: TensorSpec, planned: TensorSpec, what: str) -> str | None:
    """Why an operand does not fit. What is planned for unaligned ones also accepts aligned ones."""
    if given is planned or TensorSpec(given.shape, given.dtype, given.strides, False) is planned:
        return None
    return f"{name} is {given}, but the {what} is for {planned}"


def wrong_count(problem: Problem, count: int) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"the plan takes the operands ({', '.join(problem.input_names)}), then optionally "
        f"({', '.join(problem.output_names)}); it got {count}"
    )


def check_writes(problem: Problem, tensors: Mapping[str, Tensor], written: list[str]) -> bool:
    """Checks the tensors that will be written, and tells whether the call is in place."""
    in_place = False
    for name in written:
        target = tensors[name]
        if target.memory.read_only:
            raise InvalidArgumentError(f"{_label(problem, name)} is read-only")
        for other_name in problem.operands:
            other = tensors.get(other_name)
            if other_name == name or other is None or not target.overlaps(other):
                continue
            reusable = name == problem.output_names[0] and other_name in problem.op.reusable
            if not (reusable and (target.pointer, target.spec) == (other.pointer, other.spec)):
                rule = "it may be that very tensor, but not a part of it" if reusable else None
                raise InvalidArgumentError(
                    f"{_label(problem, name)} overlaps {other_name}; "
                    f"{rule or 'give it memory of its own'}"
                )
            in_place = True
    return in_place


def _label(problem: Problem, name: str) -> str:
    return f"out ({name})" if name in problem.output_names else name


def check_scratch(
    compiled: Compiled,
    scratch: object,
    fields: Mapping[str, Any],
    device: Device,
    limit: int | None,
) -> int:
    """Checks all about `scratch=` but its size, and gives the bytes that this launch needs."""
    needed = compiled.scratch_spec_for(fields).nbytes
    if compiled.scratch_for and limit is not None and needed > limit:
        raise OutOfMemoryError(needed, f"{device} within scratch_limit, {limit:,}")
    operands = {name: fields[name] for name in compiled.problem.operands if name in fields}
    check_scratch_source(scratch, operands, device)
    return needed


def check_scratch_source(scratch: object, operands: Mapping[str, Tensor], device: Device) -> None:
    if scratch is None or isinstance(scratch, Allocator):
        return
    if not isinstance(scratch, Tensor):
        kind = type(scratch).__name__
        raise InvalidArgumentError(f"scratch must be an Allocator or a Tensor, not {kind}")
    spec = device.as_tensor(scratch, "scratch").spec
    if not spec.is_plain or scratch.memory.read_only:
        raise InvalidArgumentError(f"scratch must be writable, packed and aligned, not {spec}")
    for name, operand in operands.items():
        if scratch.overlaps(operand):
            raise InvalidArgumentError(f"scratch overlaps {name}")
