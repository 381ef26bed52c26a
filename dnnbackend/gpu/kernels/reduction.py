"""Builds kernels that sum C expressions over some axes, and pass the results back over them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.axes import axes_fields, item_count, merged_axes, radix_fields
from dnnbackend.gpu.kernels.pointwise import NamedArguments
from dnnbackend.gpu.kernels.source import Kernel, blocks_for, common_macros
from dnnbackend.gpu.kernels.tiling import Tiling, choose_tiling
from dnnbackend.ops.activation import IDENTITY, Activation
from dnnbackend.planning.runner import Call, Launch
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.views import broadcast_strides

_DOUBLE_BYTES = 8


@attrs.frozen
class Operands:
    """Operands of one shape, by their names on the call. A result may be read and written."""

    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec] = attrs.field(factory=dict)

    @property
    def all(self) -> dict[str, TensorSpec]:
        return {**self.inputs, **self.outputs}


def _one_line(statements: Iterable[str]) -> str:
    return " ".join(" ".join(statements).split())


@attrs.define(kw_only=True)
class Reduction:
    """Sums `terms` over the axes where the results have size 1. Names work as in `pointwise`.

    The statements run in the order of the attributes. All can read the results' operands and
    `variables`. The launch uses the first `scratch_bytes` of the call's scratch.

    Attributes:
        elements: The operands with the full shape.
        results: The operands with one value for each sum.
        variables: More names that have a value for each result.
        start: Runs for each result. `first` is the first input's first element for that result.
        setup: Runs for each element, before the terms and again before `spread`.
        terms: What to sum. A few at a time are summed as `Real`, unless `wide`, and all else in
            double. With none, `spread` is a pointwise pass that runs `start` only once.
        finish: Sets a result's outputs from the doubles `sums[i]`, and `share`, which is one over
            the number of elements in a sum.
        spread: Sets an element's outputs.
    """

    elements: Operands
    results: Operands
    variables: Sequence[str] = ()
    start: str = ""
    setup: str = ""
    terms: Sequence[str] = ()
    wide: bool = False
    finish: str = ""
    spread: str = ""
    scalars: Sequence[str] = ()
    constants: Mapping[str, float] = attrs.field(factory=dict)
    activation: Activation = IDENTITY
    _tiling: Tiling = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        full = list(self.elements.all.values())
        shape, result = full[0].shape, next(iter(self.results.all.values())).shape
        kept_shape = (1,) * (len(shape) - len(result)) + result
        summed_shape = tuple(n if k == 1 else 1 for n, k in zip(shape, kept_shape, strict=True))
        strides = [broadcast_strides(spec, shape) for spec in self._operands.values()]
        kept = merged_axes(kept_shape, strides)
        summed = merged_axes(summed_shape, strides[: len(full)])
        self._tiling = choose_tiling(
            kept, summed, full, len(self.elements.inputs), bool(self.terms)
        )

    @property
    def _operands(self) -> dict[str, TensorSpec]:
        return {**self.elements.all, **self.results.all}

    @property
    def _variables(self) -> list[str]:
        return [*self.results.all, *self.variables]

    @property
    def _takes_two_launches(self) -> bool:
        return bool(self.terms) and self._tiling.splits > 1

    @property
    def _partial_bytes(self) -> int:
        return _DOUBLE_BYTES * self._tiling.splits * len(self.terms) * item_count(self._tiling.kept)

    @property
    def scratch_bytes(self) -> int:
        started = _DOUBLE_BYTES * len(self._variables) * item_count(self._tiling.kept)
        return self._partial_bytes + started if self._takes_two_launches else 0

    def _statements(self, named: NamedArguments) -> dict[str, str]:
        """The macros that hold C source."""
        elements, results, operands = self.elements, self.results, self._operands

        def place(name: str, lanes: int | str = 1) -> str:
            at = list(operands).index(name)
            return (
                f"Lanes<{operands[name].dtype}, {lanes}>::at(arguments.data[{at}], offsets[{at}])"
            )

        reads = [*(f"const Real {name} = in.{name}[lane];" for name in elements.inputs), self.setup]
        statements = {
            "SCALARS": named.scalar_loads(),
            "VARIABLES": [", ".join(self._variables)],
            "VECTORS": [
                *(f"Loaded<{spec.dtype}> {name};" for name, spec in elements.inputs.items()),
                *(f"Lanes<{spec.dtype}, LANES> {name};" for name, spec in elements.outputs.items()),
            ],
            "LOAD_VECTORS": [
                f"in.{name} = (const decltype(in.{name})&){place(name, 'LANES')};"
                for name in elements.inputs
            ],
            "STORE_VECTORS": [f"{place(name, 'LANES')} = out.{name};" for name in elements.outputs],
            "START": [
                f"const Real first = {place(next(iter(operands)))}[0];",
                *(f"{name} = {place(name)}[0];" for name in results.inputs),
                self.start,
            ],
            "ADD": [*reads, *(f"sums[{at}] += {term};" for at, term in enumerate(self.terms))],
            "FINISH": [self.finish],
            "STORE": [f"{place(name)}.set(0, {name});" for name in results.outputs],
            "SPREAD": [
                *reads,
                *(f"Real {name};" for name in elements.outputs),
                self.spread,
                *(f"out.{name}.set(lane, {name});" for name in elements.outputs),
            ],
        }
        return {macro: _one_line(each) for macro, each in statements.items()}

    def _macros(self, named: NamedArguments) -> dict[str, Any]:
        tiling, size = self._tiling, next(iter(self._operands.values())).size
        return {
            **common_macros(self._operands.values(), items=size),
            **named.macros(),
            **self._statements(named),
            "ELEMENT_OPERANDS": len(self.elements.all),
            "KEPT_RANK": len(tiling.kept),
            "SUMMED_RANK": len(tiling.summed),
            "COLUMNS_ADJOIN": tiling.columns_adjoin,
            "LANES": tiling.lanes,
            "COLUMNS": tiling.columns,
            "ROWS": tiling.rows,
            "UNROLL": tiling.unroll,
            "TERMS": len(self.terms),
            "WIDE": self.wide,
            "SPREADS": bool(self.elements.outputs),
        }

    def prepare(self, device: GpuDevice) -> Launch:
        named = NamedArguments(list(self._operands), self.scalars, self.constants, self.activation)
        tiling, macros, partial_bytes = self._tiling, self._macros(named), self._partial_bytes
        count = next(iter(self._operands.values())).size // item_count(tiling.kept)

        def kernel(sums: bool, finishes: bool) -> Kernel:
            tasks = tiling.tiles * (tiling.splits if sums or self.elements.outputs else 1)
            fields: list[float] = [
                *axes_fields(tiling.kept, len(tiling.kept)),
                *axes_fields(tiling.summed, len(tiling.summed)),
                *radix_fields(tiling.tiles),
                *(tasks, tiling.splits, tiling.batches, 1 / count),
                *named.fields(),
            ]
            phase = {**macros, "SUMS": sums, "FINISHES": finishes}
            grid = blocks_for(tasks, 1), tiling.columns * tiling.rows
            letters = named.launch_format + "QQ"
            return Kernel(device, "reduction", "reduce", phase, fields, letters, *grid)

        if self._takes_two_launches:
            kernels = [kernel(sums=True, finishes=False), kernel(sums=False, finishes=True)]
        else:
            kernels = [kernel(sums=bool(self.terms), finishes=True)]

        def launch(call: Call) -> None:
            values, scratch = named.values(call), call.scratch.pointer if kernels[1:] else 0
            for each in kernels:
                each(call.stream, *values, scratch, scratch + partial_bytes)

        return launch
