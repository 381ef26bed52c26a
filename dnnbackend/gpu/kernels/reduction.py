"""Builds kernels that sum C expressions over some axes of broadcast operands."""

from collections.abc import Mapping, Sequence

import attrs

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.axes import axes_fields, item_count, merged_axes
from dnnbackend.gpu.kernels.pointwise import NamedArguments
from dnnbackend.gpu.kernels.source import THREADS, Kernel, blocks_for, common_macros
from dnnbackend.ops.activation import IDENTITY, Activation
from dnnbackend.planning.runner import Call, Launch
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.views import broadcast_strides

_BLOCKS_WANTED = 1024
_TERMS_PER_THREAD = 8  # the least that makes another block worthwhile
_MAX_SPLITS = 256


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


@attrs.define
class Reduction:
    """Sums each of `terms`, after `setup`, over the axes where the outputs have size 1.

    The first input has the full shape. `finish` sets the outputs from the doubles `sums[i]`, and
    can read those inputs that have the outputs' shape. Names work as in `pointwise`; one may be
    both an input and an output. The launch uses the first `scratch_bytes` of the call's scratch.
    """

    terms: Sequence[str]
    finish: str
    outputs: Mapping[str, TensorSpec]
    inputs: Mapping[str, TensorSpec]
    setup: str = ""
    scalars: Sequence[str] = ()
    constants: Mapping[str, float] = attrs.field(factory=dict)
    activation: Activation = IDENTITY

    def _geometry(self) -> tuple[list[int], int, int, int]:
        """The kernel's first fields, and how many results, splits and blocks there are."""
        specs = list({**self.inputs, **self.outputs}.values())
        shape, result = specs[0].shape, next(iter(self.outputs.values())).shape
        kept_shape = (1,) * (len(shape) - len(result)) + result
        summed_shape = tuple(n if k == 1 else 1 for n, k in zip(shape, kept_shape, strict=True))
        strides = [broadcast_strides(spec, shape) for spec in specs]
        kept, summed = merged_axes(kept_shape, strides), merged_axes(summed_shape, strides)
        results, depth = item_count(kept), item_count(summed)
        # Coalesce loads: adjacent threads move along the innermost axis, whether kept or summed.
        columns_adjoin = results > 1 and abs(kept[0][1][0]) < abs(summed[0][1][0])
        rows = min(_power_of_two(depth), THREADS)
        if columns_adjoin:
            rows = max(min(rows, THREADS // 32), THREADS // _power_of_two(results))
        tiles = -(-results // (THREADS // rows))
        splits = max(
            min(_BLOCKS_WANTED // tiles, depth // (rows * _TERMS_PER_THREAD), _MAX_SPLITS), 1
        )
        fields = [
            *axes_fields(kept),
            *axes_fields(summed),
            THREADS // rows,
            rows,
            columns_adjoin,
            splits,
        ]
        return fields, results, splits, blocks_for(tiles * splits, 1)

    @property
    def scratch_bytes(self) -> int:
        _, results, splits, _ = self._geometry()
        return 8 * splits * len(self.terms) * results

    def prepare(self, device: GpuDevice) -> Launch:
        operands = {**self.inputs, **self.outputs}
        named = NamedArguments(list(operands), self.scalars, self.constants, self.activation)
        loads, stores = named.scalar_loads(), []
        for at, (name, spec) in enumerate(operands.items()):
            element = f"Lanes<{spec.dtype}, 1>::at(arguments.data[{at}], offsets[{at}])"
            loads.append(f"Real {name} = {element}[0];" if name in self.inputs else f"Real {name};")
            if name in self.outputs:
                stores.append(f"{element}.set(0, {name});")
        additions = [f"sums[{at}] += {term};" for at, term in enumerate(self.terms)]
        macros = {
            **common_macros(operands.values()),
            **named.macros(),
            "TERMS": len(self.terms),
            "LOADS": " ".join(loads),
            "BODY": " ".join([*self.setup.split(), *additions]),
            "FINISH": " ".join([*self.finish.split(), *stores]),
        }
        geometry, results, _, blocks = self._geometry()
        fields, letters = [*geometry, *named.fields()], named.launch_format + "Q"
        kernels = [
            Kernel(device, "reduction", name, macros, fields, letters, count)
            for name, count in (("partial_sums", blocks), ("finish_sums", blocks_for(results)))
        ]

        def launch(call: Call) -> None:
            values = named.values(call)
            for kernel in kernels:
                kernel(call.stream, *values, call.scratch.pointer)

        return launch
