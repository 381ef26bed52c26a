"""What a command asks for."""

import attrs

from dnnbackend.ops.problem import Problem


@attrs.frozen(cache_hash=True)
class Job:
    """One pass of a command: a problem, and the launch values that the command fixes."""

    problem: Problem
    lengths: tuple[int, ...] | None = None  # of an RNN's or CTC's inputs; None when all are T
    label_lengths: tuple[int, ...] | None = None
    seed: int = 0  # of dropout


@attrs.frozen(cache_hash=True)
class Controls:
    """How to run the jobs."""

    iterations: int = 1
    verify: bool = True
    time: bool = True
    wall: bool = True
    algorithm_mode: str | None = None  # None leaves it to the configuration
    algorithm: str | None = None
    search: bool = False


@attrs.frozen
class Command:
    jobs: tuple[Job, ...]
    controls: Controls
    notes: tuple[str, ...] = ()  # such as of flags that were given, but change nothing
