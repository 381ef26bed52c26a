"""Builds a kernel that evaluates C statements at each position of broadcast operands."""

import math
from collections.abc import Mapping, Sequence

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.source import VECTOR_BYTES, Kernel, blocks_for, index_type
from dnnbackend.ops.activation import IDENTITY, Activation
from dnnbackend.planning.runner import Call, Launch
from dnnbackend.runtime.dtypes import accumulator
from dnnbackend.runtime.spec import MAX_RANK, Shape, TensorSpec
from dnnbackend.runtime.views import broadcast_strides

_MAX_SCALARS = 4

Axis = tuple[int, Shape]  # a size, and each operand's stride


def merged_axes(shape: Shape, strides: Sequence[Shape]) -> list[Axis]:
    """The axes in the first operand's memory order, innermost first, joined where they adjoin."""
    axes = [(size, steps) for size, *steps in zip(shape, *strides, strict=True) if size > 1]
    merged: list[Axis] = []
    for size, steps in sorted(axes, key=lambda axis: abs(axis[1][0])):
        if merged and steps == [merged[-1][0] * step for step in merged[-1][1]]:
            merged[-1] = (merged[-1][0] * size, merged[-1][1])
        else:
            merged.append((size, tuple(steps)))
    return merged or [(1, (0,) * len(strides))]


def _lane_count(axes: list[Axis], specs: Sequence[TensorSpec]) -> int:
    """A thread takes a whole vector where every operand has one there, or repeats one value."""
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
    """A launch that reads the call's attributes of these names.

    In `body` each name is a `Real`, and `activation` a function. The inputs broadcast to the
    outputs' shape. `scalars` are launch values, and `constants` are fixed now.
    """
    constants = constants or {}
    names, specs = [*outputs, *inputs], [*outputs.values(), *inputs.values()]
    axes = merged_axes(specs[0].shape, [broadcast_strides(s, specs[0].shape) for s in specs])
    lanes, inner = _lane_count(axes, specs), axes[0][1]
    axes[0] = (axes[0][0] // lanes, tuple(step * lanes for step in inner))

    loads, reads, writes, stores = [], [], [], []
    for at, name in enumerate([*scalars, *constants]):
        loads.append(f"const Real {name} = arguments.scalars[{at}];")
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
        "REAL": accumulator(*(spec.dtype for spec in specs)),
        "INDEX": index_type(specs),
        "OPERANDS": len(specs),
        "LANES": lanes,
        "ACTIVATION": activation.mode.name,
        "LOADS": " ".join(loads),
        "BODY": " ".join([*reads, *body.split(), *writes]),
        "STORES": " ".join(stores),
    }
    count, unused = math.prod(size for size, _ in axes), [0] * (MAX_RANK - len(axes))
    fields: list[float] = [count, len(axes), *[size for size, _ in axes], *unused]
    for at in range(len(specs)):
        fields += [*[steps[at] for _, steps in axes], *unused]
    fields += [activation.alpha, activation.beta, activation.gamma]
    launch_format = "Q" * len(specs) + "d" * _MAX_SCALARS
    kernel = Kernel(
        device, "pointwise", "pointwise", macros, fields, launch_format, blocks_for(count)
    )
    fixed = [*constants.values(), *[0.0] * (_MAX_SCALARS - len(scalars) - len(constants))]

    def launch(call: Call) -> None:
        given = vars(call)
        pointers = [given[name].pointer for name in names]
        kernel(call.stream, *pointers, *[given[name] for name in scalars], *fixed)

    return launch
