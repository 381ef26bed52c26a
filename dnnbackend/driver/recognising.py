"""Tells a command from prose and other output, one line at a time."""

import difflib
import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from dnnbackend.driver.command import Command
from dnnbackend.driver.parsing import BASES, PROGRAM, base_and_rest, is_base, parse_command
from dnnbackend.driver.text import BARE, BASE, FLAG, LEAD, QUOTES, words_of
from dnnbackend.errors import DnnError, InvalidArgumentError

LOGGED = "Command ["  # before the program's name, in a line of MIOpen's logger

_VARIABLE = r"\$[\w{(@*]\S*+|%\w++%"
_SIZE_FLAG = r"\s-[ncHWk]\s++[\"']?[0-9$]"
_TWO_SIZES = rf"(?:\s++\S++){{0,40}}?{_SIZE_FLAG}\S*+(?:\s++\S++){{0,40}}?{_SIZE_FLAG}"

# Each of these ends where the operation's name begins.
_AFTER_PROGRAM = re.compile(rf"{PROGRAM}(?:\.exe|\.EXE)?[)}}]?[{QUOTES}:]?\s++(?=\S)")
_AFTER_OTHER_PROGRAM = re.compile(
    rf"(?:\bdnnbackend|\$[\w{{][^\s$]*+)\s++(?=[{QUOTES}]?{BASE}[{QUOTES}]?\s++(?:{FLAG}|\$))"
)
_OTHER_BARE = re.compile(rf"{LEAD}(?=(\w{{3,30}})\s+({FLAG}\w{{0,30}})\s+[0-9])")
_VARIABLES_AND_SIZES = re.compile(
    rf"(?:^{LEAD}|\bdo\s++)(?=(?:\s*+[{QUOTES}]?(?:{_VARIABLE})){{1,4}}+(?=\s++-){_TWO_SIZES})"
)

_HAS_SIZE = re.compile(r"-[ncHWk]\s")  # spares most lines the next search
_STRAY = re.compile(rf"(?<![\w/.-]){BASE}[{QUOTES}]?(?=\s++{FLAG}){_TWO_SIZES}")
_LONE_NAME = re.compile(rf"{LEAD}{BASE}[\s{QUOTES}]*+(?:#.*)?")
_ONLY_FLAGS = re.compile(rf"(?:\s*+{FLAG}\w*+\s++\S++)++")
_COMMENT = re.compile(r"\s*#(?![0-9])")  # docker starts its lines with "#12"
_SECOND = re.compile(rf"{PROGRAM}|[;&|]{BARE.pattern}")
_IN_A_SENTENCE = re.compile(r"(?:`\S*|[A-Za-z][,:]?\s++\S?)$")  # of what precedes the program
_ALONE = re.compile(r"\W*+\w++[^A-Za-z#|;&>]*+(?:[#|;&>].*)?")  # of a name, and what follows it

# MIOpen's logger always writes one of these after the sizes. Most families have a direction.
_LAST_LOGGED = {"CBAInfer": ("-g", "-m", "-j"), "lrn": ("-n",), "ctc": ("-k",)}
_DIRECTION = ("-F", "--forw", "-t")
_CUT_SHORT = "the logged command is cut short"


class Note(NamedTuple):
    """Why a line that names an operation is not run."""

    text: str


Reading = Command | DnnError | Note | None  # None is other output

_NO_FLAGS = Note("an operation's name alone may be other output, and is not run; give it a flag")
_ASKS_FOR_HELP = Note("a command that asks for help is not run")


class Candidate(NamedTuple):
    """Text that may be a command, from its operation's name on, and what precedes that."""

    prefix: str
    text: str


@functools.lru_cache(1 << 8)
def _is_meant_as_base(word: str, flag: str) -> bool:
    """An operation outside the interface, or a misspelt one that has such a flag."""
    nearest = difflib.get_close_matches(word, BASES, cutoff=0.7)
    return is_base(word) or any(flag in BASES[base].by_spelling for base in nearest)


def candidates(line: str) -> Iterator[Candidate]:
    """The places in a line where a command may start, the likeliest first."""
    if start := BARE.match(line):
        yield Candidate("", line[start.end() :])
    if _COMMENT.match(line):
        return
    if first := _AFTER_PROGRAM.search(line):
        yield Candidate(line[: first.start()], line[first.end() :])
        # As in `make MIOpenDriver && bin/MIOpenDriver conv`.
        if last := _AFTER_PROGRAM.match(line, line.rfind(PROGRAM)):
            yield Candidate(line[: last.start()], line[last.end() :])
    may_name_program = "$" in line or "dnnbackend" in line
    if may_name_program and (
        start := _AFTER_OTHER_PROGRAM.search(line) or _VARIABLES_AND_SIZES.search(line)
    ):
        yield Candidate(line[: start.start()], line[start.end() :])
    if (start := _OTHER_BARE.match(line)) and _is_meant_as_base(*start.groups()):
        yield Candidate("", line[start.end() :])


def is_in_a_sentence(prefix: str) -> bool:
    return _IN_A_SENTENCE.search(prefix[-200:]) is not None


def _is_flag(word: str) -> bool:
    return re.match(FLAG, word) is not None


def _is_cut_short(base: str, rest: list[str]) -> bool:
    """As by a crash. The defaults of the missing flags would make it another problem."""
    family = next(iter(BASES[base].bases))
    return set(rest).isdisjoint(_LAST_LOGGED.get(family, _DIRECTION))


def read_command(text: str, logged: bool, in_a_sentence: bool) -> Reading:
    """What a candidate's text is. `logged` says that MIOpen's logger wrote it."""
    words = words_of(text)
    base, rest = base_and_rest(words, logged)
    variables = [found[0] for word in words if (found := re.search(_VARIABLE, word))]
    if not logged:
        has_flags = bool(variables) or any(map(_is_flag, rest))
        goes_on_in_words = len(rest) > 1 and rest[0].isalpha() and rest[1].isalpha()
        if not is_base(base):
            is_damaged = bool(rest) and rest[0].startswith("-") and rest[0] != "-"
            lacks_base = _is_flag(base) and re.match(_TWO_SIZES, f" {text}") is not None
            if not (is_damaged or lacks_base or re.match(_VARIABLE, base)):
                return None
        elif goes_on_in_words or not (has_flags or (_ALONE.fullmatch(text) and not in_a_sentence)):
            return _NO_FLAGS
        if {"-h", "--help"} & set(rest):
            return _ASKS_FOR_HELP
    if _SECOND.search(text):
        return InvalidArgumentError("it holds several commands; give each a line of its own")
    if variables:
        return InvalidArgumentError(
            f"{variables[0]:.60} has no value here: variables are not expanded, except those that "
            "the file assigns plainly, as in N=32, outside loops, conditions and functions"
        )
    if logged and base in BASES and _is_cut_short(base, rest):
        return InvalidArgumentError(_CUT_SHORT)
    try:
        return parse_command(words, logged=logged)
    except DnnError as error:
        return error.with_traceback(None)


def read_other_line(line: str, follows_command: bool) -> Reading:
    """For a line that holds no command: the damage that it shows, if any."""
    if _COMMENT.match(line):
        return None
    if LOGGED in line and line.endswith(PROGRAM):
        return InvalidArgumentError(_CUT_SHORT)
    if follows_command and _ONLY_FLAGS.fullmatch(line):
        return InvalidArgumentError(
            "these flags have no command; to continue a line, end it with a backslash"
        )
    if _HAS_SIZE.search(line) and _STRAY.search(line):
        return InvalidArgumentError(
            f"it looks like a command; start the line with it, or put {PROGRAM} before it"
        )
    return _NO_FLAGS if _LONE_NAME.fullmatch(line) else None
