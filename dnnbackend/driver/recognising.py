"""Distinguishes commands from prose and other output, one line at a time."""

import difflib
import enum
import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from dnnbackend.driver.command import Command
from dnnbackend.driver.flags import IMAGE_SIZES
from dnnbackend.driver.parsing import (
    BASES,
    FAMILIES,
    PROGRAM,
    base_and_rest,
    is_base,
    parse_command,
)
from dnnbackend.driver.text import BARE, BASE, FLAG, LEAD, QUOTES, words_of
from dnnbackend.errors import DnnError, InvalidArgumentError

LOGGED = "Command ["  # MIOpen's logger writes this before the program's name

_VARIABLE = r"\$[\w{(@*]\S*+|%\w++%"
_SIZE_NAMES = {
    spelling
    for family in FAMILIES
    for spelling, flag in family.by_spelling.items()
    if flag.shorts[0] in IMAGE_SIZES
}
_SIZE_FLAG = rf"(?:{'|'.join(sorted(_SIZE_NAMES))})[\"']?(?:\s++|=)[\"'`]?[0-9$]"
_NEXT_SIZE = rf"(?:\s++\S++){{0,40}}?\s++{_SIZE_FLAG}\S*+"
_TWO_SIZES = rf"(?>{_NEXT_SIZE}){{2}}"
_STATEMENT_START = rf"{LEAD}(?:(?:time|timeout\s++\S++|\w++=\S*+)\s++)*+"
_VARIABLES = rf"(?:\s*+[{QUOTES}]?(?:{_VARIABLE})){{1,4}}+(?=\s++-)"

# Each of these ends where the operation's name begins.
_AFTER_PROGRAM = re.compile(rf"{PROGRAM}(?:\.exe|\.EXE)?[)}}]?[{QUOTES}:]?\s++(?=\S)")
_AFTER_OTHER_PROGRAM = re.compile(
    r"(?:\bdnnbackend|\$[\w{][^\s$]*+)\s++"
    rf"(?=[{QUOTES}]?{BASE}[{QUOTES}]?(?:\s*+[{QUOTES}]?\$|\s++{FLAG}))"
)
_OTHER_BARE = re.compile(rf"{LEAD}(?=(\w{{3,30}})\s+({FLAG}\w{{0,30}})\s+[0-9])")
# A command named by variables, as in `$DRIVER $op -n 8 -c 3`. Launchers such as srun also take -n
# and -c, so a match in the middle of a statement needs a third size flag.
_VARIABLES_AND_SIZES = re.compile(
    rf"^{_STATEMENT_START}(?={_VARIABLES}{_TWO_SIZES})"
    rf"|\s(?=\S)(?={_VARIABLES}{_TWO_SIZES}{_NEXT_SIZE})"
)

_HAS_FLAG = re.compile(rf"\s{FLAG}")
_HAS_SIZE = re.compile(rf"(?<![\w-]){_SIZE_FLAG}")
# An operation's name and sizes in the middle of a line.
_STRAY_COMMAND = re.compile(rf"(?<![\w/.-]){BASE}[{QUOTES}]?(?=\s++{FLAG}){_TWO_SIZES}")
_LONE_NAME = re.compile(rf"{LEAD}{BASE}[\s{QUOTES}]*+")
_WRAPPED_FLAGS = re.compile(  # they may follow a prompt, a rank or a quote
    rf"(?:\s*+{FLAG}\w*+\s++\S++)++$|(?:\S{{1,40}}(?<=:)\s)?[\s>{QUOTES}]*+{FLAG}\w*+\s++[0-9]"
)
_LIST_OF_WORDS = re.compile(rf"{PROGRAM}(?:\.exe)?[\"'],\s*+[\"']{BASE}[\"'],")
_RUNS_A_VARIABLE = re.compile(rf"{_STATEMENT_START}(?:eval\s++)?\"?\$[A-Za-z_{{]")
_SECOND_COMMAND = re.compile(rf"{PROGRAM}|[;&|`]{BARE.pattern}")
_NAME_ONLY = re.compile(r"\W*+\w++[^A-Za-z#|;&>]*+(?:[#|;&>].*)?")  # a name with no words after it
_CONTINUES_AS_PROSE = re.compile(r"^\S++\s++[a-z]++\s|\s[a-z]++\s++[a-z]|`\W{0,9}+[A-Za-z]")

# Not every # starts a comment: Docker's lines start with "#12", and root's prompt is "host:~ #".
_WHOLE_COMMENT = re.compile(r"\s*+(?:#(?![0-9])|@?REM\b|@?rem\s|::)")
_TRAILING_COMMENT = re.compile(r"\s#")
_PROMPT_OR_NUMBER = re.compile(r"(?:(?! -\w).)*?(?:[~/:][^\s#]*+ #|\s#\s?[0-9])")
_NAMES_A_COMMAND = re.compile(rf"(?:{PROGRAM}\S{{0,9}}\s|[`#])\s*+{BASE}\s++{FLAG}")

# These are matched against the text before the program's name.
_IN_A_SENTENCE = re.compile(r"(?:`\S*|[A-Za-z][,:]?\s++\S?)$")
_AFTER_A_WORD = re.compile(r"[A-Za-z]\s")

# To detect a truncated line: MIOpen's logger always writes one of these flags after the sizes.
# Families that are not listed use _DIRECTION.
_LAST_LOGGED = {
    "CBAInfer": ("-g", "-m", "-j"),
    "lrn": ("-n",),
    "ctc": ("-k",),
    "softmax": ("-B",),
    "layernorm": ("-m",),
    "t5layernorm": ("-m",),
    "reduce": ("-R",),
}
_DIRECTION = ("-F", "--forw", "-t")
_CUT_SHORT = "the logged command is cut short"


class Note(NamedTuple):
    """Why a line that names an operation is not run."""

    text: str


Reading = Command | DnnError | Note | None  # None means that the line is unrelated output

_NO_FLAGS = Note("an operation's name alone may be other output, and is not run; give it a flag")
_PROSE = Note("a sentence that names an operation, but no size, is not run")
_ASKS_FOR_HELP = Note("a command that asks for help is not run")
_COMMENTED = Note("a command in a comment or a heading is not run")
_IN_A_LIST = Note("a command written as a list of words is not run")
_NOT_EXPANDED = (
    "variables are not expanded, except those that the file assigns plainly, as in N=32, outside "
    "loops, conditions and functions"
)
_MAY_HIDE_A_COMMAND = Note(f"a variable here may hold a command, which is not run: {_NOT_EXPANDED}")


class Place(enum.Enum):
    """The context in which a line names the program."""

    LOGGED = enum.auto()  # in a line of MIOpen's logger
    FIRST = enum.auto()  # at the start of the line, or after only a prompt or a path
    ARGUMENT = enum.auto()  # as an argument of another program, which may run it or just copy it
    SENTENCE = enum.auto()  # in prose


class Candidate(NamedTuple):
    """A possible command: `text` starts at the operation's name, and `prefix` precedes it."""

    prefix: str
    text: str

    @property
    def prefix_end(self) -> str:
        """The end of the prefix, so that patterns anchored there stay fast on long lines."""
        return self.prefix[-200:]

    @property
    def place(self) -> Place:
        if LOGGED in self.prefix:
            return Place.LOGGED
        if _IN_A_SENTENCE.search(self.prefix_end):
            return Place.SENTENCE
        return Place.ARGUMENT if _AFTER_A_WORD.search(self.prefix_end) else Place.FIRST


@functools.lru_cache(1 << 8)
def _is_meant_as_base(word: str, flag: str) -> bool:
    """Whether `word` is an operation's name, or a likely misspelling of one that has `flag`."""
    nearest = difflib.get_close_matches(word, BASES, cutoff=0.7)
    return is_base(word) or any(flag in BASES[base].by_spelling for base in nearest)


def without_comment(line: str) -> str:
    if _WHOLE_COMMENT.match(line):
        return ""
    if "#" not in line:
        return line
    prompt = _PROMPT_OR_NUMBER.match(line[:200])
    # Skip any # before the logger's prefix: it may be part of a progress bar.
    comment = _TRAILING_COMMENT.search(line, max(line.find(LOGGED), prompt.end() if prompt else 0))
    return line[: comment.start()].rstrip() if comment else line


def has_a_flag(text: str) -> bool:
    return _HAS_FLAG.search(text) is not None


def gives_a_size(text: str) -> bool:
    """Whether text that starts with an operation's name has one of that operation's sizes."""
    base, *rest = words_of(text) or [""]
    family = BASES.get(base)
    if family is None or family.size_flags == IMAGE_SIZES:
        return _HAS_SIZE.search(text) is not None
    given = (family.by_spelling.get(word.partition("=")[0]) for word in rest)
    return any(flag.shorts[0] in family.size_flags for flag in given if flag)


def candidates(line: str) -> Iterator[Candidate]:
    """The possible commands in a line, likeliest first. Its comment must be removed already."""
    if start := BARE.match(line):
        yield Candidate("", line[start.end() :])
    if first := _AFTER_PROGRAM.search(line):
        yield Candidate(line[: first.start()], line[first.end() :])
        # As in `bash -c "make MIOpenDriver && bin/MIOpenDriver conv"`.
        if last := _AFTER_PROGRAM.match(line, line.rfind(PROGRAM)):
            yield Candidate(line[: last.start()], line[last.end() :])
    may_name_program = "$" in line or "dnnbackend" in line
    if may_name_program and (
        start := _AFTER_OTHER_PROGRAM.search(line) or _VARIABLES_AND_SIZES.search(line)
    ):
        yield Candidate(line[: start.start()], line[start.end() :])
    if (start := _OTHER_BARE.match(line)) and _is_meant_as_base(*start.groups()):
        yield Candidate("", line[start.end() :])


def _is_flag(word: str) -> bool:
    return re.match(FLAG, word) is not None


def _is_cut_short(base: str, rest: list[str]) -> bool:
    """Whether a logged command was truncated. Defaults for its lost flags would change it."""
    family = next(iter(BASES[base].bases))
    return set(rest).isdisjoint(_LAST_LOGGED.get(family, _DIRECTION))


def _why_not_run(text: str, rest: list[str], place: Place) -> Note | None:
    """A note if text that starts with an operation's name is not a command, but prose or output."""
    has_flags = any(_is_flag(word) or re.search(_VARIABLE, word) for word in rest)
    if not (has_flags or (_NAME_ONLY.fullmatch(text) and place is not Place.SENTENCE)):
        return _NO_FLAGS
    starts_in_words = len(rest) > 1 and rest[0].isalpha() and rest[1].isalpha()
    is_a_mention = place is Place.SENTENCE and _CONTINUES_AS_PROSE.search(text)
    is_a_verb = text.startswith("reduce ") and any(map(str.isalpha, rest))  # "reduce -n to 8"
    is_prose = starts_in_words or ((is_a_mention or is_a_verb) and not gives_a_size(text))
    return _PROSE if is_prose else None


def read_command(text: str, place: Place) -> Reading:
    """Parses a candidate's text. Errors are returned, not raised, so that they can be cached."""
    words, logged = words_of(text), place is Place.LOGGED
    base, rest = base_and_rest(words, logged)
    variables = [found[0] for word in words if (found := re.search(_VARIABLE, word))]
    if not logged:
        if is_base(base):
            if note := _why_not_run(text, rest, place):
                return note
        elif re.search(_VARIABLE, base):
            if place is not Place.FIRST and not rest:
                return _MAY_HIDE_A_COMMAND
        else:
            is_damaged = bool(rest) and rest[0].startswith("-") and rest[0] != "-"
            lacks_base = _is_flag(base) and re.match(_TWO_SIZES, f" {text}") is not None
            if not (is_damaged or lacks_base):
                return None
        if {"-h", "--help"} & set(rest):
            return _ASKS_FOR_HELP
    if _SECOND_COMMAND.search(text):
        return InvalidArgumentError("it holds several commands; give each a line of its own")
    if variables:
        return InvalidArgumentError(f"{variables[0]:.60} has no value here: {_NOT_EXPANDED}")
    if logged and base in BASES and _is_cut_short(base, rest):
        return InvalidArgumentError(_CUT_SHORT)
    try:
        return parse_command(words, logged=logged)
    except DnnError as error:
        return error.with_traceback(None)


def read_other_line(line: str, comment: str, follows_command: bool) -> Reading:
    """For a line without a command: an error or a note if it seems meant as one, else None."""
    if LOGGED in line and line.endswith(PROGRAM):
        return InvalidArgumentError(_CUT_SHORT)
    if follows_command and _WRAPPED_FLAGS.match(line):
        return InvalidArgumentError(
            "these flags have no command; to continue a line, end it with a backslash"
        )
    if _HAS_SIZE.search(line) and _STRAY_COMMAND.search(line):
        return InvalidArgumentError(
            f"it looks like a command; start the line with it, or put {PROGRAM} before it"
        )
    if "$" in line and _RUNS_A_VARIABLE.match(line):
        return _MAY_HIDE_A_COMMAND
    if _LIST_OF_WORDS.search(line):
        return _IN_A_LIST
    if _NAMES_A_COMMAND.search(comment):
        return _COMMENTED
    return _NO_FLAGS if _LONE_NAME.fullmatch(line) else None
