"""A squeeze-and-excitation gate in one launch, where each sample's blocks can hold the weights."""

from collections.abc import Iterator
from functools import partial

import attrs

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.axes import power_of_two, vector_width
from dnnbackend.gpu.kernels.source import (
    LARGEST_GRID,
    LONG_SUM,
    THREADS,
    VECTOR_BYTES,
    WARP,
    Kernel,
    common_macros,
    runner,
)
from dnnbackend.ops.excitation import ExcitationProblem
from dnnbackend.planning.runner import Launch, Runner
from dnnbackend.planning.shortcut import AddressLaunch
from dnnbackend.runtime.spec import TensorSpec

_LEAST_COLUMNS = 4  # adjacent vectors, so that loads coalesce
_MOST_UNROLL = 8
_MOST_HELD = 72  # registers for the weights
# In the time of the launches saved, a multiprocessor gets through so much of the weights, or of x.
_WEIGHT_BYTES, _DATA_BYTES = 128 << 10, 384 << 10


def _lanes(*matrices: TensorSpec) -> int:
    """How many elements of a row one access can move."""
    return vector_width(matrices, -1, VECTOR_BYTES // matrices[0].dtype.itemsize)


@attrs.frozen
class _Matrix:
    """A block's share of a layer's weights."""

    rows: int
    vectors: int  # in a row
    vector_bytes: int
    threads: int

    def _held(self, team: int) -> int:
        return -(-self.rows * team // self.threads) * -(-self.vectors // team)

    @property
    def team(self) -> int:
        least = min(power_of_two(self.vectors), _LEAST_COLUMNS)
        return min((1 << n for n in range(WARP.bit_length()) if 1 << n >= least), key=self._held)

    @property
    def registers(self) -> int:
        return self._held(self.team) * -(-self.vector_bytes // 4)


@attrs.frozen
class Cluster:
    """The blocks that take one sample. The names are those of excitation.cu."""

    problem: ExcitationProblem
    blocks: int
    threads: int

    @property
    def lanes(self) -> int:
        return _lanes(self.problem.x, self.problem.w)

    @property
    def vectors(self) -> int:
        return self.problem.x.shape[2] // self.lanes

    @property
    def slices(self) -> int:
        return min(self.blocks, power_of_two(self.vectors // _LEAST_COLUMNS + 1) // 2 or 1)

    @property
    def columns(self) -> int:
        return -(-self.vectors // self.slices)

    @property
    def part_positions(self) -> int:
        return -(-self.problem.x.shape[1] * self.slices // self.blocks)

    @property
    def terms(self) -> int:
        """The vectors of x that a thread adds up."""
        return -(-self.part_positions // (self.threads // self.columns))

    @property
    def matrices(self) -> tuple[_Matrix, _Matrix]:
        (outs, hidden), itemsize = self.problem.gate_w.shape, self.problem.dtype.itemsize
        lanes, gates = _lanes(self.problem.gate_w), -(-outs // self.blocks)
        return (
            _Matrix(hidden, self.columns, self.lanes * itemsize, self.threads),
            _Matrix(gates, hidden // lanes, lanes * itemsize, self.threads),
        )

    @property
    def is_feasible(self) -> bool:
        return (
            max(self.columns, self.problem.w.shape[0]) <= self.threads
            and self.terms <= LONG_SUM
            and max(each.registers for each in self.matrices) <= _MOST_HELD
            and self.problem.x.shape[0] * self.blocks <= LARGEST_GRID
        )

    def is_quick(self, processors: int) -> bool:
        """Whether it beats separate launches, which use the whole GPU and read the weights once."""
        problem, samples = self.problem, self.problem.x.shape[0]
        working = min(samples * self.blocks, processors)
        weights = samples * (problem.w.nbytes + problem.gate_w.nbytes) / working
        data = problem.x.size * problem.dtype.itemsize
        return weights / _WEIGHT_BYTES + (data / working - data / processors) / _DATA_BYTES <= 1

    def prepare(self, device: GpuDevice) -> Launch:
        problem, (first, second) = self.problem, self.matrices
        (samples, positions, _), (outs, hidden) = problem.x.shape, problem.gate_w.shape
        beyond = _MOST_UNROLL * self.threads * abs(problem.x.strides[1])
        macros = {
            **common_macros(problem.operands.values(), beyond, items=positions),
            "T": problem.dtype,
            "THREADS": self.threads,
            "SLICES": self.slices,
            "PARTS": self.blocks // self.slices,
            "COLUMNS": self.columns,
            "LANES": self.lanes,
            "UNROLL": min(self.terms, _MOST_UNROLL),
            "HIDDEN": hidden,
            "GATES": second.rows,
            "GATE_LANES": hidden // second.vectors,
            "TEAM": first.team,
            "GATE_TEAM": second.team,
            "ALL_AT_ONCE": first.registers + second.registers <= _MOST_HELD,
            "BIAS": problem.bias is not None,
            "GATE_BIAS": problem.gate_bias is not None,
            "ACTIVATION": problem.activation.mode.name,
            "GATE_ACTIVATION": problem.gate_activation.mode.name,
        }
        fields: list[float] = [self.vectors, positions, self.part_positions, outs]
        fields += [*problem.x.strides[:2], *problem.y.strides, 1 / positions]
        for w, bias, activation in (
            (problem.w, problem.bias, problem.activation),
            (problem.gate_w, problem.gate_bias, problem.gate_activation),
        ):
            fields += [w.strides[0], bias.strides[0] if bias else 0]
            fields += [activation.alpha, activation.beta, activation.gamma]
        values, grid = f"{1 + len(problem.operands)}Q", (samples * self.blocks, self.threads)
        kernel = Kernel(device, "registers excitation", "excitation", macros, fields, values, *grid)
        return AddressLaunch(problem, lambda stream, addresses: kernel(stream, *addresses))


def choose_cluster(device: GpuDevice, problem: ExcitationProblem) -> Cluster | None:
    """All blocks should run at once: a large one on each multiprocessor, or two small ones."""
    samples, processors, blocks = problem.x.shape[0], device.multiprocessors, device.largest_cluster
    while blocks > 1 and samples * blocks > 2 * processors:
        blocks //= 2
    cluster = Cluster(problem, blocks, 2 * THREADS if samples * blocks <= processors else THREADS)
    return cluster if cluster.is_feasible and cluster.is_quick(processors) else None


def excitation_runners(device: GpuDevice, problem: ExcitationProblem) -> Iterator[Runner]:
    rows = problem.x, problem.w, problem.gate_w
    has_rows = all(spec.strides[-1] == 1 or spec.shape[-1] == 1 for spec in rows)
    if has_rows and (cluster := choose_cluster(device, problem)):
        yield runner(partial(cluster.prepare, device), also_handles=[problem.FAMILY])
