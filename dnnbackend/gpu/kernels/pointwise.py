"""Builds a kernel that evaluates C statements at each position of broadcast operands."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.axes import Axis, axes_fields, item_count, merged_axes
from dnnbackend.gpu.kernels.source import VECTOR_BYTES, Kernel, blocks_for, common_macros
from dnnbackend.ops.activation import IDENTITY, Activation
from dnnbackend.planning.runner import Call, Launch
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.views import broadcast_strides

_MAX_SCALARS = 4
_UNUSED = [0.0] * _MAX_SCALARS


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


def _lane_count(axes: list[Axis], specs: Sequence[TensorSpec]) -> int:
    """Elements per thread: a whole vector if each operand is broadcast or can load one, else 1."""
    lanes = VECTOR_BYTES // specs[0].dtype.itemsize
    (size, inner), *outer = axes
    for at, spec in enumerate(specs):
        whole = spec.aligned and all(steps[at] % lanes == 0 for _, steps in outer)
        if inner[at] != 0 and not (inner[at] == 1 and whole):
            return 1
    return 1 if size % lanes else lanes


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
    lanes, inner = _lane_count(axes, specs), axes[0][1]
    axes[0] = (axes[0][0] // lanes, tuple(step * lanes for step in inner))

    named = NamedArguments(names, scalars, constants or {}, activation)
    loads, reads, writes, stores = named.scalar_loads(), [], [], []
    for at, (name, spec) in enumerate(zip(names, specs, strict=True)):
        vector = f"Lanes<{spec.dtype}, {lanes if inner[at] else 1}>"
        place = f"{vector}::at(arguments.data[{at}], offsets[{at}])"
        if at < len(outputs):
            loads.append(f"{vector} {name}_lanes;")
            reads.append(f"Real {name};")
            writes.append(f"{name}_lanes.set(lane, {name});")
            stores.append(f"{place} = {name}_lanes;")
        else:
            loads.append(f"const auto {name}_lanes = {place};")
            reads.append(f"const Real {name} = {name}_lanes[lane];")
    macros = {
        **common_macros(specs),
        **named.macros(),
        "LANES": lanes,
        "LOADS": " ".join(loads),
        "BODY": " ".join([*reads, *body.split(), *writes]),
        "STORES": " ".join(stores),
    }
    fields, blocks = [*axes_fields(axes), *named.fields()], blocks_for(item_count(axes))
    kernel = Kernel(device, "pointwise", "pointwise", macros, fields, named.launch_format, blocks)
    return lambda call: kernel(call.stream, *named.values(call))
