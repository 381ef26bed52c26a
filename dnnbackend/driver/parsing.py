"""Parses a MIOpenDriver command into jobs."""

import re
from collections.abc import Sequence

import attrs

from dnnbackend.arguments import suggest
from dnnbackend.driver.activation import ACTIV
from dnnbackend.driver.batch_norm import BNORM
from dnnbackend.driver.command import Command, Controls, OutsideInterfaceError
from dnnbackend.driver.convolution import CONV
from dnnbackend.driver.ctc import CTC
from dnnbackend.driver.flags import Family, Given, Values
from dnnbackend.driver.fusion import CBA_INFER
from dnnbackend.driver.lrn import LRN
from dnnbackend.driver.norm import GROUP_NORM, LAYER_NORM, RMS_NORM
from dnnbackend.driver.pooling import OLDER_POOL, POOL, is_older_form
from dnnbackend.driver.reduce import REDUCE
from dnnbackend.driver.rnn import RNN, RNN_SEQ
from dnnbackend.driver.softmax import SOFTMAX
from dnnbackend.errors import InvalidArgumentError

FAMILIES = (
    *(CONV, CBA_INFER, BNORM, POOL, LRN, ACTIV, RNN, RNN_SEQ, CTC),
    *(SOFTMAX, LAYER_NORM, RMS_NORM, GROUP_NORM, REDUCE),
)
BASES = {base: family for family in FAMILIES for base in family.bases}

PROGRAM = "MIOpenDriver"
_OTHER_BASES = re.compile(
    r"(gemm|dropout|tensorop|reduce(extreme|calculation|int8?)|addlayernorm"
    r"|sum|cat|argmax|(transformers)?(amp)?adamw?|getitem|rope|prelu|kthvalue|glu"
    r"|(soft|multi)marginloss|(conv|reduce)(?=b?fp8))(b?fp(8|16|32|64))?"
)


def is_base(word: str) -> bool:
    """Whether `word` names a MIOpenDriver operation, whether or not dnnbackend has it."""
    return word in BASES or _OTHER_BASES.fullmatch(word) is not None


def is_program(word: str) -> bool:
    return word.lower().removesuffix(".exe").endswith(PROGRAM.lower())


def _family(base: str) -> Family:
    if base in BASES:
        return BASES[base]
    if is_base(base):
        raise OutsideInterfaceError(base)
    raise InvalidArgumentError(f"there is no operation {base!r:.60}; {suggest(base[:60], BASES)}")


def _values(base: str, family: Family, words: Sequence[str]) -> Values:
    """Parses the flags. As in the driver, the last value of a repeated flag wins."""
    values, rest = {}, iter(words)
    for word in rest:
        name, equals, attached = word.partition("=")
        if (flag := family.by_spelling.get(name)) is None:
            hint = f"see `dnnbackend {base} --help`"
            if name.startswith("--"):
                nearest, _, _ = suggest(name[2:60], family.by_long).rpartition("(choose")
                hint = nearest.replace("'", "'--", 1) + hint
            raise InvalidArgumentError(f"{base} has no flag {word!r:.60}; {hint}")
        if (text := attached if equals else next(rest, None)) is None:
            raise InvalidArgumentError(f"{flag} needs a value")
        values[flag.long] = flag.value_of(text)
    return values


def _controls(given: Given) -> Controls:
    verify, time, wall = (bool(given[long]) for long in ("verify", "time", "wall"))
    controls = Controls(given["iter"], verify, time, wall)
    if given.family is not CONV:
        return controls
    # Ignore a logged -S: it is the recording machine's choice, not part of the problem.
    if "solution" in given and not given.logged:
        solution = given["solution"]
        if solution == "0":
            return attrs.evolve(controls, algorithm_mode="immediate")
        if not solution.startswith("-"):
            return attrs.evolve(controls, algorithm=solution)
        controls = attrs.evolve(controls, algorithm_mode="find")
    if given["search"]:
        return attrs.evolve(controls, algorithm_mode="find", search=True)
    return controls


def base_and_rest(words: Sequence[str], logged: bool) -> tuple[str, list[str]]:
    """Splits the words into the operation's name (the driver's "base argument") and its flags."""
    base, *rest = words or [""]
    if logged and base == "-J":  # ROCm 7.2 leaves out the name for most fusions
        return "CBAInfer", list(words)
    return base, rest


def parse_command(command: str | Sequence[str], *, logged: bool = False) -> Command:
    """Parses a MIOpenDriver command, such as `"conv -n 8 -c 3 -k 16 -F 1"`.

    Args:
        command: `[MIOpenDriver] OPERATION [FLAG VALUE]...`, as a string or a sequence of words.
            In a string, a comment after ` # ` is ignored.
        logged: Whether MIOpen's logger wrote the command. It uses a few flags differently from
            the driver; docs/command-line.md lists them.

    Returns:
        The command's jobs, one for each pass, with how to run them and any notes for the user.

    Raises:
        InvalidArgumentError: The operation or a flag is unknown, or a value is invalid or cannot
            be honoured.
        UnsupportedError: MIOpenDriver has the operation, but dnnbackend does not.
    """
    words = command.partition(" # ")[0].split() if isinstance(command, str) else list(command)
    base, rest = base_and_rest(words[1:] if words and is_program(words[0]) else words, logged)
    family = _family(base)
    if family is POOL and is_older_form(rest):
        family = OLDER_POOL
    given = Given(family, _values(base, family, rest), logged, rest)
    jobs, controls = tuple(family.read(given, family.bases[base])), _controls(given)
    notes = (*given.notes, *(flag.note(base) for flag in given.without_effect()))
    return Command(jobs, controls, notes)
