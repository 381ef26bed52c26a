"""A launch's size, and a rough model of its time by which to choose among tiles."""

from collections.abc import Iterable
from typing import Protocol, TypeVar

import attrs

from dnnbackend.cuda.device import CudaDevice

GATHER_PENALTY = 4  # how much more a byte costs that is not loaded in whole pieces
_OFFERED = 2

# Nanoseconds, fitted on an H100. Only their proportions matter.
_PER_BYTE, _PER_SUM = 0.012, 0.2  # of a multiprocessor
_PER_THREADS_BYTE, _PER_THREADS_SUM = 2.5, 8
_PER_BLOCK, _PER_STEP = 400, 40
_PER_LAUNCH, _PER_PART = 1500, 0.002  # to add up parts


@attrs.frozen
class Grid:
    """So many blocks, each of which loads some bytes in some steps, and finishes some sums."""

    blocks: int
    threads: int
    shared_bytes: int
    loaded_bytes: int
    steps: int
    sums: int
    writes_parts: bool = False  # of sums, for a second launch to add up

    def nanoseconds(self, device: CudaDevice) -> float:
        """A multiprocessor's throughput is shared among its blocks, but their latencies overlap."""
        blocks = -(-self.blocks // device.multiprocessors)
        threads_in_registers = 512 if self.sums > 32 * self.threads else 1024
        at_once = min(
            device.shared_bytes // self.shared_bytes, threads_in_registers // self.threads
        )
        work = _PER_BYTE * self.loaded_bytes + _PER_SUM * self.sums
        latency = _PER_THREADS_BYTE * self.loaded_bytes + _PER_THREADS_SUM * self.sums
        latency = latency / self.threads + _PER_BLOCK + _PER_STEP * self.steps
        adding_up = _PER_LAUNCH + _PER_PART * self.blocks * self.sums if self.writes_parts else 0
        return blocks * work + -(-blocks // at_once) * latency + adding_up


class _Choice(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def grid(self) -> Grid: ...


_SomeChoice = TypeVar("_SomeChoice", bound=_Choice)


def fastest(device: CudaDevice, choices: Iterable[_SomeChoice]) -> list[_SomeChoice]:
    """The best few, with distinct names, of the choices whose blocks fit in shared memory."""
    fitting = [choice for choice in choices if choice.grid.shared_bytes <= device.shared_bytes]
    by_name: dict[str, _SomeChoice] = {}
    for choice in sorted(fitting, key=lambda choice: choice.grid.nanoseconds(device)):
        by_name.setdefault(choice.name, choice)
    return list(by_name.values())[:_OFFERED]
