"""How a family writes down the primitives that solve a problem. Nothing is compiled here."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dnnbackend import InvalidArgumentError, Layout, TensorSpec, UnsupportedError
from dnnbackend.extend import Slot
from dnnbackend.onednn.api import OneDnn
from dnnbackend.onednn.descriptors import Description, Format, PostOp
from dnnbackend.onednn.enums import Arg

SCRATCH = "scratch"
CACHE_LINE = 64


class Place(NamedTuple):
    """Like a slot, but in any of oneDNN's layouts."""

    source: str
    offset: int
    format: Format


class Primitive(NamedTuple):
    description: Description
    places: Mapping[int, Place]  # by role


class InNumPy(NamedTuple):
    function: Callable[..., None]
    slots: Sequence[Slot]


Operands = Mapping[Arg, Slot | Place | None]


def packed(slot: Slot, layout: Layout = Layout.CHANNELS_FIRST, dtype: Any = None) -> Slot:
    """For `describe`: a stand-in with this layout and type, to which `run` reorders the operand."""
    spec = TensorSpec.packed(slot.shape, slot.dtype if dtype is None else dtype, layout)
    return Slot(slot.source, 0, spec, 1)


def dense(slot: Slot) -> Slot:
    """For `describe`: the slot itself, unless it has gaps."""
    has_gaps = slot.spec.extent != (0, slot.nbytes) or slot.spec.overlaps_itself()
    return packed(slot, slot.layout) if has_gaps else slot


def memory_order(slot: Slot) -> list[int]:
    """The axes, from the outermost to the innermost."""
    return sorted(range(slot.ndim), key=lambda axis: -slot.strides[axis])


def check_sample_size(*images: Slot) -> None:
    if any(image.nbytes // image.shape[0] >= 1 << 31 for image in images):
        raise UnsupportedError("oneDNN's offsets within a sample have 32 bits")


class Schedule:
    """A list of primitives over the operands and scratch. `schedule[name]` is an operand's slot.

    Any method raises `UnsupportedError` where oneDNN declines.

    Attributes:
        constant: The operand that a program will pack once, if any.
        packing: That operand as it is, and the format in which a primitive wants it.
    """

    def __init__(
        self, library: OneDnn, operands: Mapping[str, TensorSpec], constant: str | None = None
    ) -> None:
        self.library, self.threads = library, library.threads.setting()
        self.slots = {name: Slot(name, 0, spec, 1) for name, spec in operands.items()}
        self.steps: list[Primitive | InNumPy] = []
        self.constant = constant
        self.packing: tuple[Place, Format] | None = None
        self.scratch_bytes = 0
        self._used_bytes = 0

    def __getitem__(self, name: str) -> Slot:
        return self.slots[name]

    def get(self, name: str) -> Slot | None:
        return self.slots.get(name)

    # Memory

    def _reserve(self, nbytes: int) -> int:
        start = self._used_bytes
        self._used_bytes += nbytes + -nbytes % CACHE_LINE
        # The caller's scratch may start anywhere, so a launch skips to the next line.
        self.scratch_bytes = max(self.scratch_bytes, self._used_bytes + CACHE_LINE)
        return start

    def temporary(self, spec: TensorSpec) -> Slot:
        """Scratch for a tensor without gaps, until the end of any enclosing `scope`."""
        return Slot(SCRATCH, self._reserve(spec.nbytes), spec, 1)

    def floats(self, *shape: int) -> Slot:
        return self.temporary(TensorSpec(shape, "float32"))

    def temporary_like(
        self, slot: Slot, layout: Layout = Layout.CHANNELS_FIRST, dtype: Any = "float32"
    ) -> Slot:
        return self.temporary(TensorSpec.packed(slot.shape, dtype, layout))

    def room_for(self, format: Format) -> Place:
        return Place(SCRATCH, self._reserve(format.nbytes), format)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Later steps may use the scratch that is reserved inside it."""
        before = self._used_bytes
        yield
        self._used_bytes = before

    def _place(self, operand: Slot | Place) -> Place:
        if isinstance(operand, Place):
            return operand
        return Place(operand.source, operand.offset, Format.of(self.library, operand.spec))

    def room(
        self, result: Slot, layout: Layout = Layout.CHANNELS_FIRST, dtype: Any = "float32"
    ) -> Slot:
        """Where to compute a result, packed and in this type: its own memory, or else scratch."""
        if result.dtype == dtype and result.spec.is_packed(layout):
            return result
        return self.temporary_like(result, layout, dtype)

    def deliver(self, computed: Slot, result: Slot) -> None:
        """Copies a result from its `room`, if that is elsewhere."""
        if computed != result:
            self.copy(computed, result)

    def staged(
        self, slot: Slot, layout: Layout = Layout.CHANNELS_FIRST, dtype: Any = "float32"
    ) -> Slot:
        """An input, packed and in this type: the slot itself, or else a copy."""
        self.deliver(slot, room := self.room(slot, layout, dtype))
        return room

    def reshaped(self, slot: Slot, shape: Sequence[int], *, may_copy: bool) -> Slot:
        """A view, or if the strides do not allow that, a copy, which only an input may be."""
        try:
            return slot.reshape(shape)
        except InvalidArgumentError as error:
            if not may_copy:
                raise UnsupportedError(str(error)) from None
        return self.staged(slot, dtype=slot.dtype).reshape(shape)

    # Steps

    def any(self, slot: Slot) -> Format:
        """For `describe`: the slot's shape and type, in whichever layout the primitive prefers."""
        return Format.any(self.library, slot.spec)

    def image(self, slot: Slot, layout: Layout) -> Format:
        """For `describe`: packed, with strides that tell the layout even on axes of size 1."""
        if layout == Layout.CHANNELS_LAST:
            return Format.channels_last(self.library, slot.spec)
        return Format.of(self.library, packed(slot).spec)

    def describe(self, kind: str, *arguments: Any, post_ops: Sequence[PostOp] = ()) -> Description:
        """A `Description` whose implementation is an optimised one."""
        description = Description(self.library, kind, *arguments, post_ops=post_ops)
        if description.is_slow:
            raise UnsupportedError(f"oneDNN has only {description.implementation} for its {kind}")
        return description

    def _add(self, description: Description, places: dict[int, Place]) -> None:
        places |= {role: self._place(slot) for role, slot in description.post_operands.items()}
        with self.scope():
            if (scratchpad := description.format_of(Arg.SCRATCHPAD)).nbytes:
                places[Arg.SCRATCHPAD] = self.room_for(scratchpad)
        self.steps.append(Primitive(description, places))

    def copy(self, source: Slot | Place, target: Slot | Place) -> None:
        """A reorder, between any two layouts and types."""
        source, target = self._place(source), self._place(target)
        if source.source == self.constant:
            raise UnsupportedError(f"only one primitive may read the packed {self.constant}")
        reorder = Description(self.library, "reorder", source.format, target.format)
        self._add(reorder, {Arg.SRC: source, Arg.DST: target})

    def _as_wanted(self, given: Place, wanted: Format) -> Place:
        if given.source == self.constant:
            self.packing = given, wanted
            return Place(given.source, 0, wanted)
        if given.format == wanted:
            return given._replace(format=wanted)
        self.copy(given, staged := self.room_for(wanted))
        return staged

    def run(
        self,
        description: Description,
        reads: Operands,
        writes: Operands,
        initial: Slot | None = None,
    ) -> None:
        """Adds a primitive, with reorders for the operands that it wants in other layouts.

        `initial` is what `Arg.DST` must hold first, for the post-operation `Sum`.
        """
        places: dict[int, Place] = {}
        with self.scope():
            for role, operand in reads.items():
                if operand is not None:
                    wanted = description.format_of(role)
                    places[role] = self._as_wanted(self._place(operand), wanted)
            results = {role: self._place(each) for role, each in writes.items() if each is not None}
            for role, result in results.items():
                wanted = description.format_of(role)
                is_direct = result.format == wanted
                places[role] = (
                    result._replace(format=wanted) if is_direct else self.room_for(wanted)
                )
            if initial is not None and self._place(initial) != places[Arg.DST]:
                self.copy(initial, places[Arg.DST])
            self._add(description, dict(places))
            for role, result in results.items():
                if places[role] != result:
                    self.copy(places[role], result)

    def in_numpy(self, function: Callable[..., None], *slots: Slot) -> None:
        """Adds a small step that oneDNN lacks. It takes the `Call`, and an array for each slot."""
        self.steps.append(InNumPy(function, slots))
