"""Builds a kernel that evaluates C statements at each position of broadcast operands."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.source import Kernel, common_macros
from dnnbackend.gpu.kernels.walks import Job, Walk
from dnnbackend.ops.activation import IDENTITY, Activation
from dnnbackend.planning.runner import Call, Launch
from dnnbackend.runtime.spec import MAX_RANK, TensorSpec
from dnnbackend.runtime.stream import Stream

_FIELD_BYTES = 8

# It takes, for each job, the operands' addresses and then the scalars.
TableLaunch = Callable[[Stream, Sequence[Sequence[float]]], None]


@attrs.frozen
class Statements:
    """In `body` each name is a `Real` variable, and `activation` is a function."""

    body: str
    outputs: Sequence[str]
    inputs: Sequence[str]
    scalars: Sequence[str]
    activation: Activation = IDENTITY
    macros: Mapping[str, Any] = {}  # in place of the prelude's usual ones

    def for_one(self, device: GpuDevice, job: Job, activates: bool) -> Kernel:
        """The kernel takes the operands' addresses, and then the scalars."""
        return self._kernel(device, Walk.of(job, activates).repeating(job), [job], job.room, 1)

    def for_many(self, device: GpuDevice, jobs: Sequence[Job]) -> TableLaunch:
        """Runs independent jobs together. Their sizes are data, so few kernels are compiled.

        The table is the kernel's argument, so a graph keeps a copy and it needs no memory.
        """
        launches = []
        for walk, positions in _by_walk(jobs).items():
            room = max(jobs[at].room for at in positions)
            places = self._places(GpuDevice.ARGUMENT_BYTES, room)  # a longer one is slower
            if places < len(positions):
                places = self._places(device.ARGUMENT_BYTES, room)
            for start in range(0, len(positions), places):
                table = positions[start : start + places]
                kernel = self._kernel(device, walk, [jobs[at] for at in table], room, places)
                launches.append((kernel, table))

        def launch(stream: Stream, values: Sequence[Sequence[float]]) -> None:
            for kernel, table in launches:
                kernel(stream, *[value for at in table for value in values[at]])

        return launch

    @property
    def _operands(self) -> int:
        return len(self.outputs) + len(self.inputs)

    @property
    def _scalar_room(self) -> int:
        return max(len(self.scalars), 1)  # C has no empty arrays

    def _places(self, nbytes: int, room: int) -> int:
        """How many jobs fit in the C struct `Arguments`."""
        geometry, given = 4 + room * (2 + self._operands), self._operands + self._scalar_room
        return (nbytes // _FIELD_BYTES - 4) // (1 + geometry + given)

    def _kernel(
        self, device: GpuDevice, walk: Walk, jobs: Sequence[Job], room: int, places: int
    ) -> Kernel:
        geometries, blocks = zip(*(walk.geometry(job, room) for job in jobs), strict=True)
        first_blocks, unused = [0, *itertools.accumulate(blocks)], places - len(jobs)
        fields = [
            *(self.activation.alpha, self.activation.beta, self.activation.gamma),
            *first_blocks,
            *first_blocks[-1:] * unused,
            *itertools.chain(*geometries),
            *[0] * (len(geometries[0]) * unused),
        ]
        given = f"{self._operands}Q" + (f"{len(self.scalars)}d" if self.scalars else "8x")
        padding = f"{unused * (self._operands + self._scalar_room) * _FIELD_BYTES}x"
        macros = {
            **common_macros(spec for job in jobs for spec in job.specs),
            **self.macros,
            "ACTIVATION": self.activation.mode.name,
            "JOBS": places,
            "OPERANDS": self._operands,
            "SCALARS": self._scalar_room,
            "RANK": 0 if room == MAX_RANK else room,
            "LANES": walk.lanes,
            "LANE_STEP": walk.lane_step,
            "REPEATS": walk.repeats,
            "HAS_TAIL": walk.has_tail,
            "LOADS": " ".join(self._loads(walk, jobs[0])),
            "BODY": " ".join(self._body()),
            "STORES": " ".join(self._stores(walk, jobs[0])),
        }
        launch_format = given * len(jobs) + padding
        return Kernel(
            device, "pointwise", "pointwise", macros, fields, launch_format, first_blocks[-1]
        )

    def _loads(self, walk: Walk, job: Job) -> Iterator[str]:
        for at, name in enumerate(self.scalars):
            yield f"const Real {name} = given.scalars[{at}];"
        for at, name in enumerate(self.outputs):
            yield f"Lanes<{job.specs[at].dtype}, N> {name}_lanes;"
        for at, name in enumerate(self.inputs, len(self.outputs)):
            how = f"{job.specs[at].dtype}, {walk.accesses[at]}, {walk.parts_of(job, at)}"
            yield f"const auto {name}_lanes = positions.template load<{how}>({at});"

    def _body(self) -> Iterator[str]:
        yield from (f"Real {name};" for name in self.outputs)
        yield from (f"const Real {name} = {name}_lanes(part, lane);" for name in self.inputs)
        yield from self.body.split()
        yield from (f"{name}_lanes.set(lane, {name});" for name in self.outputs)

    def _stores(self, walk: Walk, job: Job) -> Iterator[str]:
        for at, name in enumerate(self.outputs):
            how = f"{job.specs[at].dtype}, {walk.accesses[at]}"
            yield f"positions.template store<{how}>({at}, part, {name}_lanes);"


def _by_walk(jobs: Sequence[Job]) -> dict[Walk, list[int]]:
    """The jobs' positions. A small job goes with the largest, in its tail if need be."""
    groups: dict[Walk, list[int]] = {}
    for at in sorted(range(len(jobs)), key=lambda at: -jobs[at].size):
        if groups and jobs[at].is_small:
            walk = next(iter(groups))
        else:
            walk = attrs.evolve(Walk.of(jobs[at]), has_tail=True)
        groups.setdefault(walk, []).append(at)
    return groups


def pointwise(
    device: GpuDevice,
    body: str,
    outputs: Mapping[str, TensorSpec],
    inputs: Mapping[str, TensorSpec],
    scalars: Sequence[str] = (),
    constants: Mapping[str, float] | None = None,
    activation: Activation = IDENTITY,
) -> Launch:
    """Compiles `body`, and returns a launch that looks its operands up by name on the call.

    See `Statements`. The inputs broadcast to the outputs' shape. `scalars` names launch values,
    and `constants` are fixed now.
    """
    names, fixed = [*outputs, *inputs], dict(constants or {})
    statements = Statements(body, [*outputs], [*inputs], [*scalars, *fixed], activation)
    job = Job.of([*outputs.values(), *inputs.values()])
    kernel = statements.for_one(device, job, bool(activation))

    def launch(call: Call) -> None:
        given = vars(call)
        addresses = [given[name].pointer for name in names]
        kernel(call.stream, *addresses, *[given[name] for name in scalars], *fixed.values())

    return launch
