"""Builds a kernel that evaluates C statements at each position of broadcast operands."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.axes import Axis, axes_fields, item_count, merged_axes
from dnnbackend.gpu.kernels.source import VECTOR_BYTES, Kernel, blocks_for, common_macros
from dnnbackend.ops.activation import IDENTITY, Activation
from dnnbackend.planning.runner import Call, Launch
from dnnbackend.runtime.spec import MAX_RANK, TensorSpec
from dnnbackend.runtime.views import broadcast_strides

_MAX_SCALARS = 4
_UNUSED = [0.0] * _MAX_SCALARS
_USUAL_RANK = 3  # a plane, the channels and the batch; kernels for up to this many have no branches
_THREADS_AT_ONCE = 1 << 16  # a large GPU runs at least this many
_MOST_SCATTERED_LANES = 4  # enough loads in flight; each lane costs registers
_WIDEST_WARP = 64


@attrs.frozen
class NamedArguments:
    """The part of a generated kernel's arguments that its statements refer to by name."""

    operands: Sequence[str]
    scalars: Sequence[str]  # launch values
    constants: Mapping[str, float]
    activation: Activation

    @property
    def launch_format(self) -> str:
        return f"{len(self.operands)}Q{_MAX_SCALARS}d"

    def macros(self) -> dict[str, Any]:
        return {"OPERANDS": len(self.operands), "ACTIVATION": self.activation.mode.name}

    def fields(self) -> list[float]:
        return [self.activation.alpha, self.activation.beta, self.activation.gamma]

    def scalar_loads(self) -> list[str]:
        names = [*self.scalars, *self.constants]
        return [f"const Real {name} = arguments.scalars[{at}];" for at, name in enumerate(names)]

    def values(self, call: Call) -> list[float]:
        given = vars(call)
        scalars = [*[given[name] for name in self.scalars], *self.constants.values(), *_UNUSED]
        return [given[name].pointer for name in self.operands] + scalars[:_MAX_SCALARS]


@attrs.frozen
class _Walk:
    """How threads share the positions, and how they reach each operand. See pointwise.cu."""

    lanes: int
    lane_step: int
    accesses: Sequence[str]
    has_tail: bool

    @classmethod
    def of(cls, axes: Sequence[Axis], specs: Sequence[TensorSpec], activates: bool) -> "_Walk":
        lanes = VECTOR_BYTES // specs[0].dtype.itemsize
        is_small = item_count(axes) < _THREADS_AT_ONCE
        if is_small and activates:  # the time is then one thread's arithmetic, not the memory's
            lanes = 2
        accesses = [_access(axes, at, spec.aligned, lanes) for at, spec in enumerate(specs)]
        if not {"TWO_ROWS", "SCATTERED"}.isdisjoint(accesses):
            scattered = ["SCATTERED"] * len(specs)
            if is_small or len(axes) > _USUAL_RANK:
                return cls(1, 1, scattered, has_tail=False)
            if accesses[0] == "SCATTERED":  # then only neighbouring threads' stores can coalesce
                return cls(min(lanes, _MOST_SCATTERED_LANES), _WIDEST_WARP, scattered, True)
        # One axis always gets a tail, so that one compiled kernel serves every size.
        return cls(lanes, 1, accesses, has_tail=len(axes) == 1 or axes[0][0] % lanes != 0)

    def threads(self, count: int) -> int:
        """A tail gets warps of its own, so that it does not wait behind other work."""
        tail = count % (self.lanes * self.lane_step)
        return (count - tail) // self.lanes + (tail and tail + _WIDEST_WARP)


def _access(axes: Sequence[Axis], at: int, aligned: bool, lanes: int) -> str:
    """The cheapest `Access` to the operand `at`, for `lanes` positions side by side."""
    (row, *sizes), (step, *strides) = zip(*((size, steps[at]) for size, steps in axes), strict=True)
    stays_in_row = not sizes or row % lanes == 0
    if step == 0 and stays_in_row:
        return "ONE_ROW"
    if step == 0 and row >= lanes:
        return "TWO_ROWS"
    if step == 1 and aligned:
        if strides == list(itertools.accumulate([row, *sizes], operator.mul))[:-1]:
            return "DENSE"
        if stays_in_row and all(stride % lanes == 0 for stride in strides):
            return "VECTOR"
    return "SCATTERED"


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

    In `body` each name is a `Real` variable, and `activation` is a function. The inputs broadcast
    to the outputs' shape. `scalars` names launch values, and `constants` are fixed now.
    """
    names, specs = [*outputs, *inputs], [*outputs.values(), *inputs.values()]
    axes = merged_axes(specs[0].shape, [broadcast_strides(s, specs[0].shape) for s in specs])
    walk = _Walk.of(axes, specs, bool(activation))
    rank = next(room for room in (1, _USUAL_RANK, MAX_RANK) if room >= len(axes))

    named = NamedArguments(names, scalars, constants or {}, activation)
    loads, reads, writes, stores = named.scalar_loads(), [], [], []
    for at, (name, spec, access) in enumerate(zip(names, specs, walk.accesses, strict=True)):
        if at < len(outputs):
            loads.append(f"Lanes<{spec.dtype}, N> {name}_lanes;")
            reads.append(f"Real {name};")
            writes.append(f"{name}_lanes.set(lane, {name});")
            stores.append(f"positions.template store<{spec.dtype}, {access}>({at}, {name}_lanes);")
        else:
            load = f"positions.template load<{spec.dtype}, {access}>({at})"
            loads.append(f"const auto {name}_lanes = {load};")
            reads.append(f"const Real {name} = {name}_lanes[lane];")
    macros = {
        **common_macros(specs),
        **named.macros(),
        "RANK": 0 if rank == MAX_RANK else rank,
        "LANES": walk.lanes,
        "LANE_STEP": walk.lane_step,
        "HAS_TAIL": walk.has_tail,
        "LOADS": " ".join(loads),
        "BODY": " ".join([*reads, *body.split(), *writes]),
        "STORES": " ".join(stores),
    }
    fields = [*axes_fields(axes, rank), *named.fields()]
    blocks = blocks_for(walk.threads(item_count(axes)))
    kernel = Kernel(device, "pointwise", "pointwise", macros, fields, named.launch_format, blocks)
    return lambda call: kernel(call.stream, *named.values(call))
