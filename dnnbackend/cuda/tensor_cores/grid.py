"""A launch's size, and a rough model of its time by which to choose among tiles."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import attrs

from dnnbackend.cuda.device import CudaDevice

_Choice = TypeVar("_Choice")

GATHER_PENALTY = 4  # how much more a byte costs that is not loaded in whole pieces

# Nanoseconds, fitted on an H100. Only their proportions matter.
_PER_BYTE, _PER_SUM = 0.012, 0.2  # of a multiprocessor
_PER_THREADS_BYTE, _PER_THREADS_SUM = 2.5, 8
_PER_BLOCK, _PER_STEP = 400, 40


@attrs.frozen
class Grid:
    """So many blocks, each of which loads some bytes in some steps, and finishes some sums."""

    blocks: int
    threads: int
    shared_bytes: int
    loaded_bytes: int
    steps: int
    sums: int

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
        return blocks * work + -(-blocks // at_once) * latency


def fastest_first(
    device: CudaDevice, choices: Iterable[_Choice], grid_of: Callable[[_Choice], Grid]
) -> list[_Choice]:
    """The choices whose blocks fit in shared memory, by their estimated time."""
    grids = [(grid_of(choice), choice) for choice in choices]
    fitting = [pair for pair in grids if pair[0].shared_bytes <= device.shared_bytes]
    return [choice for _, choice in sorted(fitting, key=lambda pair: pair[0].nanoseconds(device))]
