"""A validated, hashable statement of one call, without addresses."""

import abc
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self

import attrs

from dnnbackend.arguments import as_finite
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.locks import cached_property
from dnnbackend.ops.features import BASE_FEATURES, DTYPE_FEATURES
from dnnbackend.ops.features import Feature as Feature
from dnnbackend.ops.operation import Operation, operation_of
from dnnbackend.ops.reserve import Origin
from dnnbackend.runtime.dtypes import FLOATS, DType, accumulator
from dnnbackend.runtime.spec import Layout, Shape, TensorSpec

INDEX_LIMIT = 2**31  # vendor kernels count elements in 32-bit integers
ALL_FEATURES = BASE_FEATURES  # plug-ins import it under this name


@attrs.frozen
class Axis:
    """An axis, such as the batch, whose entries can be computed separately.

    Attributes:
        count: The number of entries.
        positions: For each operand that has this axis, which of its axes that is. The operand's
            size there is a multiple of `count`.
        summed: The outputs that lack the axis, and are the sum of each entry's result.
    """

    count: int
    positions: Mapping[str, int]
    summed: tuple[str, ...] = ()


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class Problem(abc.ABC):
    """One call without its data: validated, hashable, and the key of plans and tuning records.

    `support.problem` makes one. Each family has a subclass, with a `TensorSpec` field for each
    operand (None if absent) and a field for each setting. A subclass must define `FAMILY`,
    `independent_axes` and `empty_result`.
    """

    FAMILY: ClassVar[str]  # the backend's hook is FAMILY + "_runners"
    FIELDS: ClassVar[Mapping[str, str]] = {}  # for operands whose field has another name
    INDEX_OPERANDS: ClassVar[tuple[str, ...]] = ()  # integers that a formula gets unconverted
    SCALES: ClassVar[tuple[str, ...]] = ()  # launch values that multiply something
    VALUES: ClassVar[tuple[str, ...]] = ()  # the other attributes that `launch_values` gives a call

    kind: str = "forward"
    scaled: frozenset[str] = frozenset()  # the SCALES that may differ from 1
    in_place: bool = False

    # What each family must state. Any default would be wrong for some operation.

    @abc.abstractmethod
    def independent_axes(self) -> Iterable[Axis]:
        """The axes along which the problem may be cut into smaller ones. `()` is always safe."""

    @property
    @abc.abstractmethod
    def empty_result(self) -> float | Mapping[str, float]:
        """What fills the outputs, or each by name, when the problem `is_empty`: 0 for a sum."""

    # What a family may override

    def own_features(self) -> Mapping[Any, bool]:
        """For each feature of this family, whether the problem has it."""
        return {}

    @property
    def updated(self) -> tuple[str, ...]:
        """The operands that are both read and written."""
        return ()

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to compute. No runner is given such a problem."""
        return any(spec.size == 0 for spec in self.operands.values())

    @property
    def flops(self) -> int:
        """The arithmetic of the plain algorithm; a multiply-add counts as two."""
        return sum(spec.size for spec in self.outputs)

    def launch_values(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Checks the values that may change from one launch to the next, and fills in defaults."""
        refuse_others(self, given, self.SCALES)
        if missing := self.scaled - given.keys():
            raise InvalidArgumentError(
                f"{min(missing)} is missing: the problem was stated with one"
            )
        values = {name: as_finite(name, given.get(name, 1.0)) for name in self.SCALES}
        if unexpected := scaled_names(values) - self.scaled:
            raise InvalidArgumentError(
                f"{min(unexpected)} must be 1: the problem was stated without one"
            )
        return values

    def sample_values(self) -> dict[str, Any]:
        """Typical arguments for `launch_values`, to time the problem with."""
        return dict.fromkeys(self.scaled, 0.5)

    def timing_values(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The launch values for timing. Timing must change no state of the caller's."""
        return {**self.sample_values(), **given}

    def host_state(self, values: Mapping[str, Any]) -> str | None:
        """Names any launch value that is valid for one call only, and so cannot be captured."""
        return None

    @property
    def required_origin(self) -> Origin | None:
        """For a problem that reads a reserve, the runner that wrote it."""
        return None

    # Operands

    @property
    def op(self) -> Operation[Any]:
        """The operation that this is a problem of."""
        return operation_of(type(self), self.kind)

    signature = op  # plug-ins read `problem.signature.method`

    @cached_property
    def operands(self) -> Mapping[str, TensorSpec]:
        """The operands that are present, by name, inputs first."""
        names = self.op.inputs + self.op.outputs
        specs = {name: getattr(self, self.FIELDS.get(name, name)) for name in names}
        return {name: spec for name, spec in specs.items() if spec is not None}

    @cached_property
    def input_names(self) -> tuple[str, ...]:
        return tuple(name for name in self.operands if name not in self.output_names)

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        return tuple(name for name in self.op.outputs if name in self.operands)

    @cached_property
    def absent_names(self) -> tuple[str, ...]:
        """The optional operands that this problem does not have."""
        return tuple(name for name in self.op.inputs + self.op.outputs if name not in self.operands)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The specs of the inputs that are present, in the order that a plan takes them."""
        return tuple(self.operands[name] for name in self.input_names)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The specs of the outputs that are present."""
        return tuple(self.operands[name] for name in self.output_names)

    @property
    def dtype(self) -> DType:
        """The type of the first operand."""
        return next(iter(self.operands.values())).dtype

    @cached_property
    def stated_values(self) -> dict[str, Any]:
        """Launch values that were given to `support.problem`. They are its plan's defaults.

        This is not a field: problems that differ only in it are equal, and `evolve` drops it.
        """
        return {}

    def with_operands(self, specs: Mapping[str, TensorSpec | None], **changes: Any) -> Self:
        """A copy with these operands, and other fields, replaced. Nothing is validated."""
        fields: dict[str, Any] = {self.FIELDS.get(name, name): spec for name, spec in specs.items()}
        return attrs.evolve(self, **fields, **changes)

    def with_outputs(self, specs: Mapping[str, TensorSpec]) -> Self:
        """The same problem, writing to the caller's tensors."""
        for name, spec in specs.items():
            label, wanted = f"out ({name})", self.operands[name]
            check_operand(label, spec, wanted.shape, wanted.dtype)
            if spec.overlaps_itself():
                raise InvalidArgumentError(f"{label} overlaps itself: strides {spec.strides}")
        return self.with_operands(specs)

    # Layout and features

    @property
    def images(self) -> Mapping[str, TensorSpec]:
        """The operands that are `(N, C, *spatial)`, and so have a layout. See `ImageProblem`."""
        return {}

    @cached_property
    def layout(self) -> Layout:
        """The layout that all images are packed in, or else the one that most of the bytes have."""
        images = self.images.values()
        for layout in Layout:
            if all(spec.is_packed(layout) for spec in images):
                return layout
        return max(Layout, key=lambda each: sum(s.nbytes for s in images if s.layout == each))

    def layout_of(self, name: str, layout: Layout) -> Layout:
        """The layout of one operand when the images are in `layout`. Others are row-major."""
        return layout if name in self.images else Layout.CHANNELS_FIRST

    @cached_property
    def features(self) -> frozenset[str]:
        """All that is not plain about the problem. A runner gets it only if it handles each."""
        operands, specs = self.operands, self.operands.values()
        packed = (s.is_packed(self.layout_of(name, self.layout)) for name, s in operands.items())
        present: dict[str, bool] = {
            Feature.CHANNELS_LAST: self.layout == Layout.CHANNELS_LAST,
            Feature.STRIDED: not all(packed),
            Feature.UNALIGNED: not all(spec.aligned for spec in specs),
            Feature.LARGE: any(spec.span >= INDEX_LIMIT for spec in specs),
            Feature.INTEGER: self.dtype not in FLOATS,
            Feature.SCALED: bool(self.scaled),
            Feature.IN_PLACE: self.in_place,
            **{DTYPE_FEATURES[spec.dtype]: True for spec in specs if spec.dtype in DTYPE_FEATURES},
            **self.own_features(),
        }
        return frozenset(feature for feature, on in present.items() if on)

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        """A field that is newer than the pickle takes its default."""
        fields = attrs.fields(type(self))
        defaults = {each.name: each.default for each in fields if each.default is not attrs.NOTHING}
        vars(self).update(defaults, **state)

    def _settings(self) -> Iterator[str]:
        """The fields that neither the operation's name nor its operands show."""
        for field in attrs.fields(type(self)):
            value = getattr(self, field.name)
            if value is None or value == field.default or _holds_operands(value):
                continue
            if field.name != "kind" or len(self.op.kinds) > 1:
                yield f"{field.name}={sorted(value) if isinstance(value, frozenset) else value}"

    def __str__(self) -> str:
        operands = (f"{name}={spec}" for name, spec in self.operands.items())
        return f"{self.op.name}({', '.join([*operands, *self._settings()])})"


def _holds_operands(value: object) -> bool:
    first = value[0] if isinstance(value, tuple) and value else value
    return isinstance(first, TensorSpec)


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class ImageProblem(Problem):
    """A problem whose operands are `(N, C, *spatial)`, so that channels-last is a packed layout."""

    PARAMETERS: ClassVar[Collection[str]] = ()  # the operands that are `(C, ...)` instead

    @cached_property
    def images(self) -> Mapping[str, TensorSpec]:
        return {name: spec for name, spec in self.operands.items() if name not in self.PARAMETERS}

    def batch_axis(self) -> Axis:
        """For `independent_axes`. An output that is a parameter is a sum over the batch."""
        summed = tuple(name for name in self.output_names if name not in self.images)
        return Axis(self.inputs[0].shape[0], dict.fromkeys(self.images, 0), summed)

    def channel_axis(self) -> Axis:
        """For `independent_axes`, where no channel affects another."""
        positions = {name: 1 if name in self.images else 0 for name in self.operands}
        return Axis(self.inputs[0].shape[1], positions)


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class PointwiseProblem(ImageProblem):
    """Each element of the output depends only on the same element of the inputs."""

    empty_result = 0.0  # never used: an empty input has an empty output

    def independent_axes(self) -> Iterator[Axis]:
        shape = self.outputs[0].shape
        for axis, size in enumerate(shape):
            positions = {}
            for name, spec in self.operands.items():
                position = axis - len(shape) + spec.rank  # broadcasting aligns the last axes
                if position >= 0 and spec.shape[position] == size:
                    positions[name] = position
            yield Axis(size, positions)


def sample_axis(problem: Problem, position: int, shared: Collection[str]) -> Axis:
    """An axis that all operands have at `position`, but for those that its entries share.

    An output among the `shared` ones, such as a parameter's gradient, is a sum over the axis.
    """
    positions = {name: position for name in problem.operands if name not in shared}
    summed = tuple(name for name in problem.output_names if name in shared)
    return Axis(problem.inputs[0].shape[position], positions, summed)


def refuse_others(problem: Problem, given: Mapping[str, Any], known: Collection[str]) -> None:
    if others := given.keys() - known:
        raise InvalidArgumentError(f"{problem.op.name} takes no value {min(others)!r}")


def scaled_names(scales: Mapping[str, float]) -> frozenset[str]:
    return frozenset([name for name, value in scales.items() if value != 1])


def required(name: str, spec: TensorSpec | None, dtypes: Collection[DType] = FLOATS) -> TensorSpec:
    """Checks that an operand is given, in an allowed type, and returns its spec.

    Args:
        name: The operand's name, for the error.
        spec: What the describe function was given.
        dtypes: A list of NumPy types; by default the four float types.

    Raises:
        InvalidArgumentError: `spec` is None, or has another type.
    """
    if spec is None:
        raise InvalidArgumentError(f"{name} must be a tensor, not None")
    if spec.dtype not in dtypes:
        allowed = " or ".join(map(str, dtypes))
        raise InvalidArgumentError(f"{name} must have type {allowed}, not {spec.dtype}")
    return spec


def check_operand(name: str, spec: TensorSpec | None, shape: Shape, dtype: DType) -> TensorSpec:
    """As `required`, for an operand whose shape and type follow from the others'."""
    spec = required(name, spec, [dtype])
    if spec.shape != tuple(shape):
        raise InvalidArgumentError(f"{name} must have shape {shape}, not {spec.shape}")
    return spec


def check_parameter(name: str, spec: TensorSpec, shape: Shape, dtype: DType) -> TensorSpec:
    """As `check_operand`, for a parameter that may be float32 where the data has 16 bits."""
    allowed = list(dict.fromkeys([dtype, accumulator(dtype)]))
    return check_operand(name, spec, shape, required(name, spec, allowed).dtype)


def check_image(name: str, shape: Shape, min_rank: int = 3, max_rank: int = 5) -> None:
    """Checks the rank, and that no axis but the batch is empty."""
    if not min_rank <= len(shape) <= max_rank:
        spatial = f"{min_rank - 2} to {max_rank - 2}" if min_rank < max_rank else min_rank - 2
        raise InvalidArgumentError(
            f"{name} must be (N, C, *spatial) with {spatial} spatial axes, not {shape}"
        )
    if 0 in shape[1:]:
        raise InvalidArgumentError(f"{name} may be empty only in the batch axis, not {shape}")
