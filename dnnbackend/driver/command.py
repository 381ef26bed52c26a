"""A parsed MIOpenDriver command: the problems to run, and how to run them."""

import attrs

from dnnbackend.errors import UnsupportedError
from dnnbackend.ops.problem import Problem


class OutsideInterfaceError(UnsupportedError):
    """One of MIOpenDriver's operations that dnnbackend does not have."""

    def __init__(self, base: str) -> None:
        super().__init__(f"{base} is an operation outside dnnbackend's interface")
        self.base = base


@attrs.frozen(cache_hash=True)
class Job:
    """One pass of a command: a problem, and the launch values that the command sets.

    Attributes:
        problem: The operation with its operands' specs, ready for `DnnSupport.plan`.
        lengths: For an RNN or CTC, each input sequence's length. None if all have the full length.
        label_lengths: For CTC, each label's length.
        seed: The seed of an RNN's dropout.
    """

    problem: Problem
    lengths: tuple[int, ...] | None = None
    label_lengths: tuple[int, ...] | None = None
    seed: int = 0


@attrs.frozen(cache_hash=True)
class Controls:
    """How a command asks for its jobs to be run.

    Attributes:
        iterations: The number of timed launches, after one to warm up (`-i`).
        verify: Whether to compare the results with the oracle (`-V`).
        time: Whether to report the kernel time (`-t`).
        wall: Whether to report the wall-clock time (`-w`).
        algorithm_mode: "find" or "immediate" (`conv -S`), or None to use the configured mode.
        algorithm: The name or MIOpen solution id of the algorithm to use (`conv -S`), if any.
        search: Whether find mode also lets the vendor's library tune its kernels (`conv -s`).
    """

    iterations: int = 1
    verify: bool = True
    time: bool = True
    wall: bool = True
    algorithm_mode: str | None = None
    algorithm: str | None = None
    search: bool = False


@attrs.frozen
class Command:
    """The result of `parse_command`.

    Attributes:
        jobs: One job for each pass that the command asks for, in order.
        controls: How to run them.
        notes: Remarks for the user, such as that a flag was given but has no effect.
    """

    jobs: tuple[Job, ...]
    controls: Controls
    notes: tuple[str, ...] = ()
