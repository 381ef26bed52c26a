"""What a backend offers for a problem."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from enum import StrEnum
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import attrs

from dnnbackend.arguments import as_choice, as_flag, as_instance, as_int, checked
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.problem import Feature, Problem, StepFeature
from dnnbackend.runtime.device import Device
from dnnbackend.runtime.dtypes import uint8
from dnnbackend.runtime.memory import DeviceMemory
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.stream import Stream
from dnnbackend.runtime.tensor import Tensor

if TYPE_CHECKING:
    from dnnbackend.planning.plan import Plan


class Call(SimpleNamespace):
    """One launch: each operand (None if absent) and launch value is an attribute.

    `scratch` is a uint8 tensor of the runner's `scratch_bytes`, aligned for the device.
    """

    stream: Stream
    scratch: Tensor


Launch = Callable[[Call], None]


def blank_call(problem: Problem, device: Device) -> dict[str, Any]:
    """The attributes of a call that has no scratch, for the operands that are absent."""
    names = problem.signature.inputs + problem.signature.outputs
    scratch = Tensor(DeviceMemory(device, 0, 0), TensorSpec((0,), uint8), 0)
    return {**{name: None for name in names if name not in problem.operands}, "scratch": scratch}


class Trait(StrEnum):
    """Something that a runner declares about its arithmetic."""

    TF32 = "tf32"  # rounds float32 operands to 10 bits; chosen only with `allow_tf32`
    WINOGRAD = "winograd"  # these two are right, within a wider bound than a plain sum's
    FFT = "fft"
    NON_FINITE = "non_finite"  # may lose a NaN, or treat an infinity wrongly
    ONE_PASS_VARIANCE = "one_pass_variance"  # loses digits when the mean dwarfs the spread
    UNDERFLOW = "underflow"  # CTC from float32 probabilities, which vanish for very low logits
    OVERFLOW = "overflow"  # batch norm from float32 squares, which are infinite beyond 1e19
    NARROW_SUMS = "narrow_sums"  # keeps partial sums of 16-bit data in 16 bits


DEVIATIONS = frozenset(
    {Trait.NON_FINITE, Trait.ONE_PASS_VARIANCE, Trait.UNDERFLOW, Trait.OVERFLOW, Trait.NARROW_SUMS}
)


def _as_set(name: str, values: Iterable[str], kind: Any) -> frozenset[Any]:
    if isinstance(values, str):
        raise InvalidArgumentError(f"{name} must be a set of names, not the string {values!r}")
    return frozenset(
        value
        if isinstance(value, kind | StepFeature)
        else as_choice(f"an entry of {name}", value, kind)
        for value in values
    )


@attrs.frozen(eq=False)
class Runner:
    """One algorithm for one problem.

    Give `launch`, which enqueues the work, or `prepare`, which runs only if this runner is chosen
    and returns the launch. When the scratch size is known only after compiling, `prepare` returns
    a finished Runner instead. It may raise `UnsupportedError` to make way for the next runner.
    Lowerings rank after a backend's runners, but before those that are a `last_resort`. A
    `warning` is given once in a process, when a call that did not name the runner gets it.

    Where the scratch depends on launch values (CTC's labels), `scratch_for` gives it for those,
    and `scratch_bytes` is the most that it can be. An RNN's training pass has `reserve_bytes`.
    """

    name: str = checked(as_instance, str)
    launch: Launch | None = attrs.field(default=None, repr=False)
    prepare: Callable[[], Launch | Runner] | None = attrs.field(
        default=None, kw_only=True, repr=False
    )
    scratch_bytes: int = checked(as_int, default=0)
    handles: frozenset[Feature] | Iterable[str] = checked(_as_set, Feature, default=())
    deterministic: bool = checked(as_flag, default=False)
    traits: frozenset[Trait] | Iterable[str] = checked(_as_set, Trait, default=())
    last_resort: bool = checked(as_flag, default=False)
    reserve_bytes: int = checked(as_int, default=0)
    scratch_for: Callable[[Mapping[str, Any]], int] | None = attrs.field(
        default=None, kw_only=True, repr=False
    )
    warning: str | None = attrs.field(default=None, kw_only=True, repr=False)
    steps: tuple[Plan, ...] = attrs.field(default=(), kw_only=True, repr=False)  # of a lowering

    def __attrs_post_init__(self) -> None:
        if (self.launch is None) == (self.prepare is None):
            raise InvalidArgumentError(f"runner {self.name!r} needs one of launch and prepare")

    def prepared(self) -> Runner:
        if self.prepare is None:
            return self
        result = self.prepare()
        if isinstance(result, Runner):
            kept = "name", "handles", "last_resort", "warning"
            return attrs.evolve(result, **{field: getattr(self, field) for field in kept})
        return attrs.evolve(self, launch=result, prepare=None)
