"""Flags and their values. One table per family of commands drives parsing, printing and help."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from dnnbackend.arguments import suggest
from dnnbackend.driver.command import Job
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.locks import cached_property
from dnnbackend.runtime.dtypes import DType

Parse = Callable[[str], Any]  # raises ValueError for bad text
Values = dict[str, Any]  # keyed by the flag's long name

INT_LIMIT = 2**31 - 1  # the driver's flags are C ints
IMAGE_SIZES = "ncHWk"


def integer(minimum: int = 0, maximum: int = INT_LIMIT) -> Parse:
    def parse(text: str) -> int:
        if not (re.fullmatch(r"[-+]?[0-9]{1,19}", text) and minimum <= int(text) <= maximum):
            raise ValueError(f"give a whole number from {minimum} to {maximum}")
        return int(text)

    return parse


def integers(minimum: int) -> Parse:
    each = integer(minimum)
    return lambda text: tuple(map(each, text.split(","))) if text else ()


def real(text: str) -> float:
    is_number = re.fullmatch(r"[-+]?([0-9]++\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", text)
    if not (is_number and math.isfinite(float(text))):
        raise ValueError("give a finite number, such as 0.75 or 1e-4")
    return float(text)


def choice(*names: str, **aliases: str) -> Parse:
    known = {**{name.lower(): name for name in names}, **aliases}

    def parse(text: str) -> str:
        if text.lower() not in known:
            raise ValueError(suggest(text, names))
        return known[text.lower()]

    return parse


SIZE, COUNT, SWITCH = integer(1), integer(0), integer(0, 1)


@attrs.frozen
class Flag:
    """One flag of MIOpenDriver."""

    shorts: str  # its one-character names: the first is printed, others come from later releases
    long: str
    default: str
    parse: Parse
    help: str
    honoured: bool = True  # if False, only the default is accepted, and `help` says why
    always_printed: bool = False

    def __str__(self) -> str:
        return f"-{self.shorts[0]}/--{self.long}"

    @property
    def printed_name(self) -> str:
        """The short name, unless that is punctuation, which a shell would need quoted."""
        return f"-{self.shorts[0]}" if self.shorts[0].isalpha() else f"--{self.long}"

    def note(self, base: str) -> str:
        """The note for the user when this flag was given but had no effect."""
        reason = f": {self.help.removeprefix(NO_EFFECT)}" if self.help.startswith(NO_EFFECT) else ""
        return f"{self} has no effect on this {base} problem{reason}"

    @property
    def default_value(self) -> Any:
        return self.parse(self.default)

    def value_of(self, text: str) -> Any:
        try:
            value = self.parse(text)
        except ValueError as error:
            raise InvalidArgumentError(f"{self} cannot be {text!r:.60}: {error}") from None
        if not self.honoured and value != self.default_value:
            raise InvalidArgumentError(f"{self} {text!r:.60} cannot be honoured: {self.help}")
        return value


def shown(shorts: str, long: str, default: int | str, parse: Parse, help: str) -> Flag:
    """A flag that is always printed, even at its default value."""
    return Flag(shorts, long, str(default), parse, help, always_printed=True)


def refused(shorts: str, long: str, default: str, reason: str, parse: Parse = str) -> Flag:
    """An unsupported flag. Any value but the default is an error that gives `reason`."""
    return Flag(shorts, long, default, parse, reason, honoured=False)


def inert(shorts: str, long: str, default: str, reason: str, parse: Parse = str) -> Flag:
    """A flag that changes nothing about the problem. Any value but the default gets a note."""
    return Flag(shorts, long, default, parse, NO_EFFECT + reason)


NO_EFFECT = "no effect: "

# Flags that the driver of ROCm 7 adds.
TUNING_POLICY = inert(
    "&", "tuning_policy", "0", "the settings, or conv's -s, ask for tuning", COUNT
)
BUFFER_CHECK = inert("~", "gpubuffer_check", "0", "`dnnbackend conform` checks for overruns", COUNT)


def control_flags(iterations: int) -> tuple[Flag, ...]:
    return (
        Flag("i", "iter", str(iterations), SIZE, "timed launches, after one to warm up"),
        Flag("V", "verify", "1", SWITCH, "compare with the oracle"),
        Flag("t", "time", "1", SWITCH, "report the kernel time"),
        Flag("w", "wall", "1", integer(0, 3), "report the wall-clock time"),
    )


def image_flags(batch: int) -> tuple[Flag, ...]:
    return (
        shown("n", "batchsize", batch, SIZE, "batch size"),
        shown("c", "in_channels", 3, SIZE, "input channels"),
        shown("H", "in_h", 32, SIZE, "input height"),
        shown("W", "in_w", 32, SIZE, "input width"),
    )


NO_FILES = "tensors are generated, never read from or written to files"
PRINT_CONV = inert("P", "printconv", "1", "shapes are always printed", SWITCH)
PAD_VALUE = inert("r", "pad_val", "0", "the driver pads with zeros too", real)
DUMP_OUTPUT = inert("o", "dump_output", "0", NO_FILES, SWITCH)
NOT_BLENDED = "the result is not blended with the old output"
NO_BLENDING = (
    refused("A", "alpha", "1", NOT_BLENDED, real),
    refused("B", "beta", "0", NOT_BLENDED, real),
)


@attrs.frozen(slots=False, eq=False)
class Family:
    """The commands that share a table of flags."""

    summary: str
    bases: Mapping[
        str, DType
    ]  # command name to dtype; of several for a dtype, the first is printed
    flags: tuple[Flag, ...]
    read: Callable[["Given", DType], Sequence[Job]]
    size_flags: str = IMAGE_SIZES  # the short names of those that give an operand's size

    @cached_property
    def by_long(self) -> Mapping[str, Flag]:
        return {flag.long: flag for flag in self.flags}

    @cached_property
    def by_spelling(self) -> Mapping[str, Flag]:
        shorts = {f"-{short}": flag for flag in self.flags for short in flag.shorts}
        return shorts | {f"--{flag.long}": flag for flag in self.flags}

    @cached_property
    def defaults(self) -> Values:
        return {flag.long: flag.default_value for flag in self.flags}


@attrs.define
class Given:
    """A command's flag values. It tracks which are read, so that ignored flags can be reported.

    `logged` is True if MIOpen's logger wrote the command, which changes the meaning of a few flags.
    """

    family: Family
    values: Values
    logged: bool
    words: Sequence[str]  # as typed, because a flag's spelling can identify the driver's release
    notes: list[str] = attrs.field(factory=list, init=False)
    _read: set[str] = attrs.field(factory=set, init=False)

    def __getitem__(self, long: str) -> Any:
        self._read.add(long)
        return self.values[long] if long in self.values else self.family.defaults[long]

    def __contains__(self, long: str) -> bool:
        return long in self.values

    def error(self, long: str, reason: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{self.family.by_long[long]}: {reason}")

    def without_effect(self) -> list[Flag]:
        """The flags that were given a value other than their default, but never read."""
        return [
            flag
            for long, value in self.values.items()
            if long not in self._read
            and (flag := self.family.by_long.get(long))
            and value != self.family.defaults[long]
        ]
