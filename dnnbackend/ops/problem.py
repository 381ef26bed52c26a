"""A validated, hashable statement of one call, without addresses."""

from collections.abc import Collection, Iterator, Mapping
from enum import StrEnum
from typing import Any, ClassVar, NamedTuple, Self

import attrs

from dnnbackend.arguments import as_finite
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.locks import cached_property
from dnnbackend.runtime.dtypes import FLOATS, DType
from dnnbackend.runtime.spec import Layout, Shape, TensorSpec

INDEX_LIMIT = 2**31  # vendor kernels count elements in 32-bit integers


class Feature(StrEnum):
    """Something that is not plain about a problem. A runner lists those that it handles."""

    PADDING = "padding"
    ASYMMETRIC = "asymmetric"
    STRIDE = "stride"
    DILATION = "dilation"
    GROUPS = "groups"
    FLIP = "flip"
    CEIL_MODE = "ceil_mode"
    ACCUMULATE = "accumulate"
    BIAS = "bias"
    BATCH_NORM = "batch_norm"
    PER_ACTIVATION = "per_activation"
    SIDE_INPUT = "side_input"
    ACTIVATION = "activation"
    SCALED = "scaled"
    FROZEN = "frozen"
    INDICES = "indices"
    BIDIRECTIONAL = "bidirectional"
    SKIP_INPUT = "skip_input"
    PROJECTION = "projection"
    DROPOUT = "dropout"
    BROADCAST = "broadcast"
    INTEGER = "integer"
    CHANNELS_LAST = "channels_last"
    STRIDED = "strided"
    UNALIGNED = "unaligned"
    IN_PLACE = "in_place"
    LARGE = "large"


ALL_FEATURES = frozenset(Feature)


class StepFeature(StrEnum):
    """Features that only a lowering's steps have.

    They are no part of `Feature`, so a plug-in that claims all of that does not get them.
    """

    WIDE_RESULT = "wide_result"  # a product of 16-bit matrices that is left in float32


class Signature(NamedTuple):
    """A public method's name, and its operands in the order that a plan takes them."""

    method: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    result: Any  # the named tuple that holds several results, or None
    reusable: tuple[str, ...]  # inputs that the first output may be written over


def signature(
    method: str, inputs: str, outputs: str, result: Any = None, reusable: str = ""
) -> Signature:
    return Signature(
        method, tuple(inputs.split()), tuple(outputs.split()), result, tuple(reusable.split())
    )


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class Problem:
    """The base of every family's problem. Each operand is a field; an absent one is None."""

    FAMILY: ClassVar[str]  # the backend's hook is FAMILY + "_runners"
    SIGNATURES: ClassVar[Mapping[str, Signature]]  # by kind
    FIELDS: ClassVar[Mapping[str, str]] = {}  # for operands whose field has another name
    PARAMETERS: ClassVar[Collection[str]] = ()  # operands that are not (N, C, *spatial)
    SCALES: ClassVar[tuple[str, ...]] = ()  # launch values that multiply something
    VALUES: ClassVar[tuple[str, ...]] = ()  # the other attributes that `launch_values` gives a call

    kind: str = "forward"
    scaled: frozenset[str] = frozenset()  # the SCALES that may differ from 1
    in_place: bool = False

    @property
    def signature(self) -> Signature:
        return self.SIGNATURES[self.kind]

    @cached_property
    def operands(self) -> Mapping[str, TensorSpec]:
        """The operands that are present, inputs first."""
        names = self.signature.inputs + self.signature.outputs
        specs = {name: getattr(self, self.FIELDS.get(name, name)) for name in names}
        return {name: spec for name, spec in specs.items() if spec is not None}

    @cached_property
    def input_names(self) -> tuple[str, ...]:
        return tuple(name for name in self.operands if name not in self.signature.outputs)

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        return tuple(name for name in self.operands if name in self.signature.outputs)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return tuple(self.operands[name] for name in self.input_names)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return tuple(self.operands[name] for name in self.output_names)

    @cached_property
    def stated_values(self) -> dict[str, Any]:
        """Launch values that were given to `support.problem`. They are its plan's defaults.

        They are no field: problems that differ only in them are equal.
        """
        return {}

    @property
    def updated(self) -> tuple[str, ...]:
        """The operands that are both read and written."""
        return ()

    @property
    def batched(self) -> tuple[str, ...]:
        """The operands that can be cut along their first axis, to run the batch in slices."""
        return tuple(self.images)

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to compute: each output is empty or all zeros."""
        return any(spec.size == 0 for spec in self.operands.values())

    @property
    def dtype(self) -> DType:
        """The type of the first operand."""
        return next(iter(self.operands.values())).dtype

    @property
    def images(self) -> Mapping[str, TensorSpec]:
        """The operands that have a layout."""
        return {name: spec for name, spec in self.operands.items() if name not in self.PARAMETERS}

    @cached_property
    def layout(self) -> Layout:
        """The layout that all images are packed in, or else the one that most bytes are near."""
        images = self.images.values()
        for layout in Layout:
            if all(spec.is_packed(layout) for spec in images):
                return layout
        return max(Layout, key=lambda each: sum(s.nbytes for s in images if s.layout == each))

    def layout_of(self, name: str, layout: Layout) -> Layout:
        """The layout of one operand when the images are in `layout`."""
        return Layout.CHANNELS_FIRST if name in self.PARAMETERS else layout

    @cached_property
    def features(self) -> frozenset[Feature | StepFeature]:
        operands = self.operands
        packed = (s.is_packed(self.layout_of(name, self.layout)) for name, s in operands.items())
        present: dict[Any, bool] = {
            Feature.CHANNELS_LAST: self.layout == Layout.CHANNELS_LAST,
            Feature.STRIDED: not all(packed),
            Feature.UNALIGNED: not all(spec.aligned for spec in operands.values()),
            Feature.LARGE: any(spec.span >= INDEX_LIMIT for spec in operands.values()),
            Feature.INTEGER: self.dtype not in FLOATS,
            Feature.SCALED: bool(self.scaled),
            Feature.IN_PLACE: self.in_place,
            **self._options(),
        }
        return frozenset(feature for feature, on in present.items() if on)

    def _options(self) -> Mapping[Any, bool]:
        """The features of this family."""
        return {}

    @property
    def flops(self) -> int:
        """The arithmetic of the plain algorithm; a multiply-add counts as two."""
        return sum(spec.size for spec in self.outputs)

    def with_operands(self, specs: Mapping[str, TensorSpec | None], **changes: Any) -> Self:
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

    def launch_values(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Checks the values that may change from one launch to the next, and completes them."""
        refuse_others(self, given, self.SCALES)
        for name in self.scaled - given.keys():
            raise InvalidArgumentError(f"{name} is missing: the problem was stated with one")
        values = {name: as_finite(name, given.get(name, 1.0)) for name in self.SCALES}
        for name in scaled_names(values) - self.scaled:
            raise InvalidArgumentError(f"{name} must be 1: the problem was stated without one")
        return values

    def host_state(self, values: Mapping[str, Any]) -> str | None:
        """What in these launch values belongs to one call, so that a graph must not repeat it."""
        return None

    def sample_values(self) -> dict[str, Any]:
        """Typical arguments for `launch_values`, to time the problem with."""
        return dict.fromkeys(self.scaled, 0.5)

    @property
    def _shares_its_method(self) -> bool:
        return list(getattr(self, "SIGNATURES", {}).values()).count(self.signature) > 1

    def _settings(self) -> Iterator[str]:
        for field in attrs.fields(type(self)):
            value = getattr(self, field.name)
            implied = field.name == "parts" or (
                field.name == "kind" and not self._shares_its_method
            )
            plain = implied or value is None or isinstance(value, TensorSpec)
            if not plain and value != field.default:
                shown = sorted(value) if isinstance(value, frozenset) else value
                yield f"{field.name}={shown}"

    def __str__(self) -> str:
        operands = (f"{name}={spec}" for name, spec in self.operands.items())
        return f"{self.signature.method}({', '.join([*operands, *self._settings()])})"


def refuse_others(problem: Problem, given: Mapping[str, Any], known: Collection[str]) -> None:
    for name in given.keys() - known:
        raise InvalidArgumentError(f"{problem.signature.method} takes no value {name!r}")


def scaled_names(scales: Mapping[str, float]) -> frozenset[str]:
    return frozenset([name for name, value in scales.items() if value != 1])


def required(name: str, spec: TensorSpec | None, dtypes: Collection[DType] = FLOATS) -> TensorSpec:
    """An operand that must be given, in one of some types."""
    if spec is None:
        raise InvalidArgumentError(f"{name} must be a tensor, not None")
    if spec.dtype not in dtypes:
        allowed = " or ".join(map(str, dtypes))
        raise InvalidArgumentError(f"{name} must have type {allowed}, not {spec.dtype}")
    return spec


def check_operand(name: str, spec: TensorSpec | None, shape: Shape, dtype: DType) -> TensorSpec:
    """An operand whose shape and type follow from the others'."""
    spec = required(name, spec, [dtype])
    if spec.shape != shape:
        raise InvalidArgumentError(f"{name} must have shape {shape}, not {spec.shape}")
    return spec


def check_image(name: str, shape: Shape, min_rank: int = 3, max_rank: int = 5) -> None:
    """Only the batch may be empty."""
    if not min_rank <= len(shape) <= max_rank:
        spatial = f"{min_rank - 2} to {max_rank - 2}" if min_rank < max_rank else min_rank - 2
        raise InvalidArgumentError(
            f"{name} must be (N, C, *spatial) with {spatial} spatial axes, not {shape}"
        )
    if 0 in shape[1:]:
        raise InvalidArgumentError(f"{name} may be empty only in the batch axis, not {shape}")
