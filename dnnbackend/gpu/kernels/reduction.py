"""Builds kernels that sum C expressions over some axes, and pass the results back over them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.axes import Axis, axes_fields, item_count, merged_axes, radix_fields
from dnnbackend.gpu.kernels.source import LARGEST_GRID, Kernel, blocks_for, common_macros, runner
from dnnbackend.gpu.kernels.tiling import Tiling, Work
from dnnbackend.ops.activation import IDENTITY, Activation
from dnnbackend.ops.features import WITH_ANY_TYPE
from dnnbackend.ops.problem import Problem
from dnnbackend.planning.runner import Call, Launch, Runner
from dnnbackend.runtime.dtypes import FLOATS
from dnnbackend.runtime.regions import Regions
from dnnbackend.runtime.spec import Shape, TensorSpec
from dnnbackend.runtime.views import broadcast_strides

# The files and the name of each kernel.
_HELD = "registers strand held", "reduce_held"
_STREAMED = "registers strand reduction", "reduce"
_MAX_SCALARS = 4
_UNUSED = [0.0] * _MAX_SCALARS
_DOUBLE_BYTES = 8
_GENERIC_RANK = 2  # axes are padded to this many, so that more problems share a kernel


@attrs.frozen
class Operands:
    """Operands by their names on the call. A result may be read and written."""

    inputs: Mapping[str, TensorSpec] = attrs.field(factory=dict)
    outputs: Mapping[str, TensorSpec] = attrs.field(factory=dict)

    @property
    def all(self) -> dict[str, TensorSpec]:
        return {**self.inputs, **self.outputs}

    @classmethod
    def among(cls, specs: Mapping[str, TensorSpec], inputs: str, outputs: str = "") -> "Operands":
        """Those of the named operands that `specs` has."""
        both = inputs.split(), outputs.split()
        return cls(*({name: specs[name] for name in names if name in specs} for names in both))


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


def over_axes(spec: TensorSpec, axes: Iterable[int]) -> TensorSpec:
    """A view with new axes of size 1 at these rising positions, so that it broadcasts over them."""
    shape, strides = list(spec.shape), list(spec.strides)
    for axis in axes:
        shape.insert(axis, 1)
        strides.insert(axis, 0)
    return TensorSpec(shape, spec.dtype, strides, spec.aligned)


def _one_line(statements: Iterable[str]) -> str:
    return " ".join(" ".join(statements).split())


@attrs.define(kw_only=True)
class Reduction:
    """Sums `terms` over some axes. Names work as in `pointwise`.

    The statements run in the order of the attributes. All can read the results' operands and
    `variables`, and those for an element can read its `position` in its sum. The launch uses the
    first `scratch_bytes` of the call's scratch.

    Attributes:
        elements: The operands with the first one's shape, or inputs that broadcast to it.
        results: The operands with one value for each sum. Only `start` can read an integer one.
        axes: What to sum over. By default, the axes where the first of the results has size 1.
        variables: More names that have a value for each result.
        indices: Likewise, for integers.
        start: Runs for each result. `first` is the first input's first element for that result.
        peak: An expression, whose largest value becomes the variable `pivot`. The terms may see a
            lower pivot, and `rebase` then corrects `sums[i]` for its `drop` below a higher one.
        centre: Or an expression whose mean becomes `pivot`. This needs `is_held`.
        setup: Runs for each element, before the terms and again before `spread`.
        terms: What to sum. A batch is summed as `Real`, unless `wide`, and all else in double.
            With none, `spread` is a pointwise pass that runs `start` only once.
        finish: Sets a result's outputs from `sums[i]`, and `share`, which is one over the number of
            elements in a sum.
        spread: Sets an element's outputs and tallies.
        tallies: Packed outputs that lack the results' axes, and are summed over them. Each of the
            `blocks` writes its part after the previous one's. This needs `is_held`.
    """

    elements: Operands
    results: Operands = Operands()
    axes: Sequence[int] | None = None
    variables: Sequence[str] = ()
    indices: Sequence[str] = ()
    start: str = ""
    peak: str = ""
    rebase: str = ""
    centre: str = ""
    setup: str = ""
    terms: Sequence[str] = ()
    wide: bool = False
    finish: str = ""
    spread: str = ""
    tallies: Mapping[str, TensorSpec] = attrs.field(factory=dict)
    scalars: Sequence[str] = ()
    constants: Mapping[str, float] = attrs.field(factory=dict)
    activation: Activation = IDENTITY
    _kept: Sequence[Axis] = attrs.field(init=False)
    _tiling: Tiling = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        shape, kept_shape = self._first.shape, self.kept_shape
        summed_shape = tuple(n if k == 1 else 1 for n, k in zip(shape, kept_shape, strict=True))
        strides = [broadcast_strides(spec, shape) for spec in self.operands.values()]
        varying = [*self.elements.all.values(), *self.tallies.values()]
        self._kept = merged_axes(kept_shape, strides)
        work = Work(
            kept=merged_axes(kept_shape, strides[: len(varying)]),
            summed=merged_axes(summed_shape, strides[: len(varying)]),
            specs=varying,
            reads=sum(spec.shape == shape for spec in self.elements.inputs.values()),
            totals=self._totals,
            spreads=bool(self.elements.outputs),
            tallies=bool(self.tallies),
        )
        if self._totals:
            self._tiling = (not self.wide and work.held()) or work.streamed()
        else:
            self._tiling = work.without_sums()

    @property
    def kept_shape(self) -> Shape:
        shape = self._first.shape
        if self.axes is not None:
            return tuple(1 if axis in self.axes else size for axis, size in enumerate(shape))
        result = next(iter(self.results.all.values())).shape
        return (1,) * (len(shape) - len(result)) + result

    @property
    def operands(self) -> dict[str, TensorSpec]:
        return {**self.elements.all, **self.tallies, **self.results.all}

    @property
    def _first(self) -> TensorSpec:
        return next(iter(self.elements.inputs.values()))

    @property
    def _reals(self) -> list[str]:
        results = [name for name, spec in self.results.all.items() if spec.dtype in FLOATS]
        return ["pivot", *results, *self.variables]

    @property
    def _totals(self) -> int:
        return len(self.terms) + bool(self.peak)

    @property
    def is_held(self) -> bool:
        """Whether each result's elements fit in one block's registers."""
        return self._tiling.is_held

    @property
    def is_split(self) -> bool:
        """Whether blocks share a result, which takes two launches."""
        return bool(self._totals) and self._tiling.splits > 1

    @property
    def blocks(self) -> int:
        tiling = self._tiling
        return tiling.tallying_blocks if self.tallies else min(tiling.tiles, LARGEST_GRID)

    @property
    def _partial_bytes(self) -> int:
        return _DOUBLE_BYTES * self._tiling.splits * self._totals * item_count(self._kept)

    @property
    def scratch_bytes(self) -> int:
        started = _DOUBLE_BYTES * (len(self._reals) + len(self.indices)) * item_count(self._kept)
        return self._partial_bytes + started if self.is_split else 0

    def _statements(self, named: NamedArguments) -> dict[str, str]:
        """The macros that hold C source."""
        elements, results, operands = self.elements, self.results, self.operands

        def address(name: str) -> str:
            at = list(operands).index(name)
            return f"arguments.data[{at}], offsets[{at}]"

        def place(name: str, lanes: int | str = 1) -> str:
            return f"Lanes<{operands[name].dtype}, {lanes}>::at({address(name)})"

        reads = [f"const Real {name} = in.{name}[lane];" for name in elements.inputs]
        statements = {
            "SCALARS": named.scalar_loads(),
            "VARIABLES": [
                *(f"Real {name};" for name in self._reals),
                *(f"Index {name};" for name in self.indices),
            ],
            "VECTORS": [
                *(
                    f"Loaded<{spec.dtype}, {1 if self._tiling.repeats(at) else 'N'}> {name};"
                    for at, (name, spec) in enumerate(elements.inputs.items())
                ),
                *(f"Lanes<{spec.dtype}, N> {name};" for name, spec in elements.outputs.items()),
            ],
            "LOAD_VECTORS": [f"in.{name}.load({address(name)});" for name in elements.inputs],
            "STORE_VECTORS": [f"{place(name, 'N')} = out.{name};" for name in elements.outputs],
            "START": [
                f"const Real first = {place(next(iter(operands)))}[0];",
                *(
                    f"{name} = {place(name)}[0];"
                    if spec.dtype in FLOATS
                    else f"const int64 {name} = {place(name)}.lane[0];"
                    for name, spec in results.inputs.items()
                ),
                self.start,
            ],
            "PIVOT_TERM": [*reads, f"return {self.peak or self.centre or 0};"],
            "REBASE": [self.rebase],
            "ADD": [
                *reads,
                self.setup,
                *(f"sums[{at}] += {term};" for at, term in enumerate(self.terms)),
            ],
            "FINISH": [self.finish],
            "STORE": [f"{place(name)}.set(0, {name});" for name in results.outputs],
            "SPREAD": [
                *reads,
                self.setup,
                *(f"Real {name};" for name in (*elements.outputs, *self.tallies)),
                self.spread,
                *(f"out.{name}.set(lane, {name});" for name in elements.outputs),
                *(f"tallies[{at}] += {name};" for at, name in enumerate(self.tallies)),
            ],
            "STORE_TALLY": [
                f"if (tally == {at}) {place(name, 'LANES')} = values;"
                for at, name in enumerate(self.tallies)
            ],
        }
        return {macro: _one_line(each) for macro, each in statements.items()}

    def _macros(self, named: NamedArguments) -> dict[str, Any]:
        tiling, specs = self._tiling, self.operands.values()
        floats = [spec for spec in specs if spec.dtype in FLOATS]
        least_rank = _GENERIC_RANK if tiling.is_generic else 1
        return {
            **common_macros(floats, items=max(spec.span for spec in specs)),
            **named.macros(),
            **self._statements(named),
            "ELEMENT_OPERANDS": len(self.elements.all) + len(self.tallies),
            "KEPT_RANK": max(len(self._kept), least_rank),
            "SUMMED_RANK": max(len(tiling.summed), least_rank),
            "HELD": tiling.is_held,
            "LOOPS": tiling.is_held and (bool(self.tallies) or self.blocks < tiling.tiles),
            "LOADS_AHEAD": tiling.loads_ahead,
            "COLUMNS_ADJOIN": tiling.columns_adjoin,
            "CONTIGUOUS": tiling.is_contiguous,
            "RAGGED": tiling.is_ragged,
            "LANES": tiling.lanes,
            "COLUMNS": tiling.columns,
            "ROWS": tiling.rows,
            "UNROLL": tiling.unroll,
            "TERMS": len(self.terms),
            "TALLIES": len(self.tallies),
            "PEAKS": bool(self.peak),
            "CENTRES": bool(self.centre),
            "WIDE": self.wide,
            "SPREADS": bool(self.elements.outputs),
        }

    def prepare(self, device: GpuDevice) -> Launch:
        named = NamedArguments(list(self.operands), self.scalars, self.constants, self.activation)
        tiling, macros, partial_bytes = self._tiling, self._macros(named), self._partial_bytes
        count = self._first.size // item_count(self._kept)

        def kernel(sums: bool, finishes: bool) -> Kernel:
            tasks = tiling.tiles * (tiling.splits if sums or self.elements.outputs else 1)
            fields: list[float] = [
                *axes_fields(self._kept, macros["KEPT_RANK"]),
                *axes_fields(tiling.summed, macros["SUMMED_RANK"]),
                *radix_fields(tiling.tiles),
                *(tasks, tiling.splits, tiling.batches, count, 1 / count),
                *named.fields(),
            ]
            phase = {**macros, "SUMS": sums, "FINISHES": finishes}
            source = _HELD if self.is_held else _STREAMED
            grid = self.blocks if self.is_held else blocks_for(tasks, 1), tiling.threads
            return Kernel(device, *source, phase, fields, named.launch_format + "QQ", *grid)

        if self.is_split:
            kernels = [kernel(sums=True, finishes=False), kernel(sums=False, finishes=True)]
        else:
            kernels = [kernel(sums=bool(self._totals), finishes=True)]

        def launch(call: Call) -> None:
            values, scratch = named.values(call), call.scratch.pointer if kernels[1:] else 0
            for each in kernels:
                each(call.stream, *values, scratch, scratch + partial_bytes)

        return launch


def reductions_runner(device: GpuDevice, problem: Problem, steps: Iterable[Reduction]) -> Runner:
    """Runs them in turn. An operand that the problem lacks is a packed temporary in scratch."""
    reductions, regions = list(steps), Regions()
    regions.add(max(each.scratch_bytes for each in reductions))
    specs = {name: spec for each in reductions for name, spec in each.operands.items()}
    temporaries = {n: regions.add(spec) for n, spec in specs.items() if n not in problem.operands}

    def prepare() -> Launch:
        launches = [each.prepare(device) for each in reductions]

        def launch(call: Call) -> None:
            vars(call).update((n, each.within(call.scratch)) for n, each in temporaries.items())
            for each in launches:
                each(call)

        return launch

    return runner(prepare, regions.nbytes, WITH_ANY_TYPE.union(problem.op.features))
