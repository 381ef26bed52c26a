"""What a backend offers for a problem."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from enum import StrEnum
from types import SimpleNamespace
from typing import Any

import attrs

from dnnbackend.arguments import as_choice, as_flag, as_function, as_instance, as_int, checked
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.operation import as_features
from dnnbackend.ops.problem import Problem
from dnnbackend.runtime.allocator import Allocator
from dnnbackend.runtime.device import Device
from dnnbackend.runtime.dtypes import uint8
from dnnbackend.runtime.memory import DeviceMemory
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.stream import Stream
from dnnbackend.runtime.tensor import Tensor


class Call(SimpleNamespace):
    """What a runner's launch is given.

    Each operand is an attribute, under its name in the problem, and is None if absent. So is each
    launch value.

    Attributes:
        stream: Where to enqueue the work.
        scratch: An aligned uint8 tensor of the runner's `scratch_bytes`, with arbitrary contents.
    """

    stream: Stream
    scratch: Tensor


Launch = Callable[[Call], None]


def blank_call(problem: Problem, device: Device) -> dict[str, Any]:
    """What every call starts from: None for each absent operand, and an empty scratch tensor."""
    scratch = Tensor(DeviceMemory(device, 0, 0), TensorSpec((0,), uint8), 0)
    return {**dict.fromkeys(problem.absent_names), "scratch": scratch}


class Trait(StrEnum):
    """Something that a runner declares about its arithmetic."""

    TF32 = "tf32"  # rounds float32 operands to 10 bits; chosen only with `allow_tf32`
    WINOGRAD = "winograd"  # this and FFT are correct, but with a wider error bound than a sum's
    FFT = "fft"
    NON_FINITE = "non_finite"  # may lose a NaN, or treat an infinity wrongly
    ONE_PASS_VARIANCE = "one_pass_variance"  # loses digits when the mean dwarfs the spread
    UNDERFLOW = "underflow"  # CTC from float32 probabilities, which vanish for very low logits
    OVERFLOW = "overflow"  # a norm from float32 squares, which are infinite beyond 1e19
    NARROW_SUMS = "narrow_sums"  # keeps partial sums of 16-bit data in 16 bits


DEVIATIONS = frozenset(
    {Trait.NON_FINITE, Trait.ONE_PASS_VARIANCE, Trait.UNDERFLOW, Trait.OVERFLOW, Trait.NARROW_SUMS}
)


def _as_traits(name: str, values: Iterable[str]) -> frozenset[Trait]:
    if isinstance(values, str):
        raise InvalidArgumentError(f"{name} must be a set of names, not the string {values!r}")
    return frozenset(as_choice(f"an entry of {name}", value, Trait) for value in values)


def _as_key(name: str, value: Hashable) -> Hashable:
    try:
        hash(value)
    except TypeError as error:
        raise InvalidArgumentError(f"{name} must be hashable: {error}") from None
    return value


@attrs.frozen(eq=False)
class Packing:
    """How a runner would have an input that never changes. A frozen program packs it once.

    Args:
        operand: The input's name.
        form: Equal for two packings only if they make the same bytes of the same tensor.
        nbytes: The size of the packed operand.
        pack: Takes the operand, a uint8 tensor to pack it into, a stream, and the allocator for
            any scratch.
        launch: In place of the runner's. Its call has that uint8 tensor for the operand.
        scratch_bytes: What that launch needs. Over `scratch_limit`, the packing is not used.

    Raises:
        InvalidArgumentError: A field has a bad value.
    """

    operand: str = checked(as_instance, str)
    form: Hashable = checked(_as_key)
    nbytes: int = checked(as_int)
    pack: Callable[[Tensor, Tensor, Stream, Allocator], None] = checked(as_function)
    launch: Launch = checked(as_function)
    scratch_bytes: int = checked(as_int, default=0)


@attrs.frozen(eq=False)
class Runner:
    """One algorithm for one problem. A backend's hooks yield these.

    Args:
        name: Unique for the problem, and the same in every process.
        launch: Takes a `Call`, and enqueues the work. Give this or `prepare`.
        prepare: Compiles, and returns the launch. It runs only if this runner is chosen. If the
            scratch size is known only after compiling, it returns a finished `Runner` instead. It
            may raise `UnsupportedError`, and then the next runner is tried.
        scratch_bytes: The size of `call.scratch`.
        handles: The features that it gets right. It is not given a problem with any other.
        deterministic: Whether repeated launches give the same bits.
        traits: What it declares about its arithmetic.
        last_resort: Whether it ranks after the lowerings, rather than before them.
        reserve_bytes: For an RNN's training pass, the size of `call.reserve.memory`.
        scratch_for: Gives the scratch for a call's launch values, where it depends on them.
            `scratch_bytes` is then the most that it can be.
        warning: Text for a `RuntimeWarning`. It is given once in a process, when a call gets this
            runner without naming it.
        steps: Any plans that the launch calls. `plan.steps` and `plan.explain()` show them.
        packing: Gives a `Packing`, or None. A frozen program calls it, for a step with a constant.

    Raises:
        InvalidArgumentError: A field has a bad value, such as an unknown feature or trait.
    """

    name: str = checked(as_instance, str)
    launch: Launch | None = attrs.field(default=None, repr=False)
    prepare: Callable[[], Launch | Runner] | None = attrs.field(
        default=None, kw_only=True, repr=False
    )
    scratch_bytes: int = checked(as_int, default=0)
    handles: frozenset[str] | Iterable[str] = checked(as_features, default=())
    deterministic: bool = checked(as_flag, default=False)
    traits: frozenset[Trait] | Iterable[str] = checked(_as_traits, default=())
    last_resort: bool = checked(as_flag, default=False)
    reserve_bytes: int = checked(as_int, default=0)
    scratch_for: Callable[[Mapping[str, Any]], int] | None = attrs.field(
        default=None, kw_only=True, repr=False
    )
    warning: str | None = attrs.field(default=None, kw_only=True, repr=False)
    steps: tuple[Any, ...] = attrs.field(default=(), kw_only=True, repr=False)
    packing: Callable[[], Packing | None] | None = attrs.field(
        default=None, kw_only=True, repr=False
    )

    def __attrs_post_init__(self) -> None:
        if (self.launch is None) == (self.prepare is None):
            raise InvalidArgumentError(f"runner {self.name!r} needs one of launch and prepare")
        if self.packing is not None:
            as_function("packing", self.packing)

    def prepared(self) -> Runner:
        """This runner with its `launch`, after running `prepare` if it has that."""
        if self.prepare is None:
            return self
        result = self.prepare()
        if isinstance(result, Runner):
            kept = "name", "handles", "last_resort", "warning"
            return attrs.evolve(result, **{field: getattr(self, field) for field in kept})
        return attrs.evolve(self, launch=result, prepare=None)
