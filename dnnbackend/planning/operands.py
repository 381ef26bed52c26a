"""The checks that depend on addresses, which a problem does not hold."""

from collections.abc import Mapping

from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.problem import Problem
from dnnbackend.runtime.tensor import Tensor


def check_writes(problem: Problem, tensors: Mapping[str, Tensor], written: list[str]) -> bool:
    """Checks the caller's tensors that will be written. True when one is an input it may reuse."""
    in_place = False
    for name in written:
        target = tensors[name]
        if target.memory.read_only:
            raise InvalidArgumentError(f"{_label(problem, name)} is read-only")
        for other_name in problem.operands:
            other = tensors.get(other_name)
            if other_name == name or other is None or not target.overlaps(other):
                continue
            reusable = name == problem.output_names[0] and other_name in problem.signature.reusable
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
