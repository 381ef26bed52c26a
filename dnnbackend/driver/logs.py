"""Finds the commands in logs and lists, as people save them, and merges the repeats."""

import collections
import difflib
import functools
import io
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, TextIO

import attrs

from dnnbackend.driver.command import Command, Controls, Job
from dnnbackend.driver.parsing import BASES, PROGRAM, OutsideInterfaceError, is_base, parse_command
from dnnbackend.driver.printing import DIFFERS
from dnnbackend.driver.recording import NO_COMMAND
from dnnbackend.errors import DnnError, InvalidArgumentError

LINE_LIMIT = 65_536  # characters, continuations included
KEPT_BAD_LINES = 100
_ENDLESS = 1024  # times the limit: such a file has no lines

_ESCAPES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\)|\(B)")
_QUOTES = "\"'`\u2018\u2019\u201c\u201d"
_TYPOGRAPHY = str.maketrans(
    {"\u2212": "-", "\u2013": "-", "\u2014": "--", "\ufeff": "", "\u200b": "", "\x1a": "", "\0": ""}
)
_AFTER_PROGRAM = re.compile(rf"(?:\.exe|\.EXE)?[{_QUOTES}:]?\s+[{_QUOTES}]?(?=[\w?])")
_FLAG = r"--?\\?[A-Za-z!@$#^%_]"
_LEAD = (  # a bullet or a number, a prompt, quotes, and our own name
    rf"[\s\ufeff]*+(?:(?:[-*\u2022]|[0-9]++[.)]?)\s)?"
    rf"[\s{_QUOTES}$]*+(?:(?:python3? -m )?dnnbackend\s+)?"
)
_BARE = re.compile(rf"{_LEAD}(?=(?:{'|'.join(BASES)})\s+(?:{_FLAG}|[\\^`]$))")
_LONE_NAME = re.compile(rf"{_LEAD}(?:{'|'.join(BASES)})[\s{_QUOTES}]*+(?:#.*)?")
_OTHER_BARE = re.compile(rf"{_LEAD}(?=(\w{{3,30}})\s+({_FLAG}\w{{0,30}})\s+[0-9])")
_SECOND = re.compile(rf"{PROGRAM}|[;&|]{_BARE.pattern}")
_ONLY_FLAGS = re.compile(rf"(?:\s*+{_FLAG}\w*+\s++\S++)++")
_SHELL = re.compile(r"[#|;&].*|[0-9]?>.*")  # a word that ends a command
_TRAILING_COMMENT = re.compile(r"\s#")
_ESCAPED = re.compile(r"(?<=^-)\\|(?:\\r)?\\n$")  # a shell's `-\!`, or the line's end in JSON
_COMMENT = re.compile(r"\s*#(?![0-9])")  # docker starts its lines with "#12"
_APPROXIMATE = "a command marked 'differs in' runs as written, not as the call was made"
_NO_FLAGS = "an operation's name alone may be other output, and is not run; give it a flag"
_CONTINUED = ("\\", " ^", " `")  # in sh, cmd and PowerShell
# MIOpen's logger always writes one of these after the sizes. Most families have a direction.
_LAST_LOGGED = {"CBAInfer": ("-g", "-m", "-j"), "lrn": ("-n",), "ctc": ("-k",)}
_DIRECTION = ("-F", "--forw", "-t")
_CUT_SHORT = "the logged command is cut short"


class BadLine(NamedTuple):
    file: str
    line: int
    reason: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.reason}"


@attrs.define
class Entry:
    """A distinct problem, where it first appears, and how often it does."""

    job: Job
    controls: Controls
    file: str
    line: int
    logged: int = 0
    listed: int = 0

    @property
    def calls(self) -> int:
        """A log may echo its commands in plain form, so the logger's own lines decide."""
        return self.logged or self.listed or 1


def as_text(stream: io.BufferedReader) -> TextIO:
    start = stream.peek(4)[:4]
    if start in (b"\xff\xfe\0\0", b"\0\0\xfe\xff"):
        encoding = "utf-32"
    elif start[:2] in (b"\xff\xfe", b"\xfe\xff"):
        encoding = "utf-16"
    else:  # without a mark, UTF-16 shows in the zeros beside ASCII
        zeros = "".join("x" if byte else "0" for byte in start)
        encoding = {"x0x0": "utf-16-le", "0x0x": "utf-16-be"}.get(zeros, "utf-8-sig")
    return io.TextIOWrapper(stream, encoding, errors="replace")


def _lines(name: str, text: TextIO, refuse: Callable[[int], None]) -> Iterator[tuple[int, str]]:
    """Each line with its continuations, and the number that it starts at."""
    number, first, held = 0, 0, ""
    while line := text.readline(LINE_LIMIT + 1):
        number += 1
        if len(line) > LINE_LIMIT and line[-1] != "\n":
            refuse(first or number)
            pieces = (text.readline(LINE_LIMIT) for _ in range(_ENDLESS))
            if not any(piece[-1:] in "\n" for piece in pieces):
                raise InvalidArgumentError(f"{name} is no log: line {number} does not end")
            first, held = 0, ""
            continue
        if "\x1b" in line:
            line = _ESCAPES.sub("", line)
        line = line.rstrip()
        if held and PROGRAM in held and PROGRAM in line:  # a stray backslash joins no two commands
            yield first, held
            first, held = 0, ""
        if len(held) + len(line) > LINE_LIMIT:
            refuse(first)
            first, held = 0, ""
        elif line.endswith(_CONTINUED) and (held or PROGRAM in line or _BARE.match(line)):
            first, held = first or number, f"{held}{line[:-1]} "
        else:
            yield first or number, held + line
            first, held = 0, ""
    if held:
        yield first, held


def _words(text: str) -> list[str]:
    """No value has a space in it, so quotes only need to come off."""
    words: list[str] = []
    for word in text.translate(_TYPOGRAPHY).split():
        if _SHELL.fullmatch(word):
            break
        opens = word[0] in _QUOTES
        value, *after = re.split(f"[{_QUOTES};]", word[opens:])
        if value or opens:
            words.append(_ESCAPED.sub("", value))
        if len(after) > opens:  # a quote around the whole command, or a semicolon
            break
    return words


@functools.lru_cache(1 << 8)
def _is_meant_as_base(word: str, flag: str) -> bool:
    """An operation outside the interface, or a misspelt one that has such a flag."""
    nearest = difflib.get_close_matches(word, BASES, cutoff=0.7)
    return is_base(word) or any(flag in BASES[base].by_spelling for base in nearest)


def _is_cut_short(words: list[str]) -> bool:
    """As by a crash. The defaults of the missing flags would make it another problem."""
    family = next(iter(BASES[words[0]].bases))
    return set(words).isdisjoint(_LAST_LOGGED.get(family, _DIRECTION))


def _read(text: str, logged: bool) -> Command | DnnError | None:
    """None for other output that happens to name the driver."""
    base, *rest = words = _words(text) or [""]
    if not (is_base(base) or logged or (rest and rest[0].startswith("-"))):
        return None
    if _SECOND.search(text):
        return InvalidArgumentError("it holds several commands; give each a line of its own")
    if logged and base in BASES and _is_cut_short(words):
        return InvalidArgumentError(_CUT_SHORT)
    try:
        return parse_command(words, logged=logged)
    except DnnError as error:
        return error.with_traceback(None)


class Workload:
    """What some logs ask for. Its memory grows only with the distinct problems."""

    def __init__(self, on_bad_line: Callable[[BadLine], None] = lambda bad: None) -> None:
        self.commands = 0
        self.outside: collections.Counter[str] = collections.Counter()  # lines, by operation
        self.notes: dict[str, str] = {}  # each with the first place that it applies to
        self.bad_lines: list[BadLine] = []  # the first few; `on_bad_line` hears of all
        self.bad_line_count = 0
        self._entries: dict[tuple[Job, Controls], Entry] = {}
        self._on_bad_line = on_bad_line
        # Fewer of the long texts are kept, so that neither cache outgrows a few MiB of them.
        self._read_short = functools.lru_cache(1 << 14)(_read)
        self._read_long = functools.lru_cache(1 << 6)(_read)

    @property
    def entries(self) -> list[Entry]:
        return list(self._entries.values())

    def read(self, name: str, text: TextIO) -> None:
        def refuse(number: int) -> None:
            self._reject(BadLine(name, number, f"the line is over {LINE_LIMIT:,} characters long"))

        commands = self.commands
        for number, line in _lines(name, text, refuse):
            follows_command, commands = self.commands > commands, self.commands
            before, named, after = line.partition(PROGRAM)
            if start := _BARE.match(line):
                self._add(name, number, "", line[start.end() :])
            elif named and NO_COMMAND in line:
                self.outside[(before.split(" has no ")[0].split() or ["?"])[-1][:40]] += 1
            elif (start := _AFTER_PROGRAM.match(after)) and not _COMMENT.match(before):
                self._add(name, number, before, after[start.end() :])
            elif named and not after and "Command [" in before:
                self._reject(BadLine(name, number, _CUT_SHORT))
            elif (start := _OTHER_BARE.match(line)) and _is_meant_as_base(*start.groups()):
                self._add(name, number, "", line[start.end() :])
            elif follows_command and _ONLY_FLAGS.fullmatch(line):
                reason = "these flags have no command; to continue a line, end it with a backslash"
                self._reject(BadLine(name, number, reason))
            elif _LONE_NAME.fullmatch(line):
                self.notes.setdefault(_NO_FLAGS, f"{name}:{number}")

    def _reject(self, bad: BadLine) -> None:
        self.bad_line_count += 1
        if len(self.bad_lines) < KEPT_BAD_LINES:
            self.bad_lines.append(bad)
        self._on_bad_line(bad)

    def _add(self, name: str, number: int, prefix: str, text: str) -> None:
        logged = "Command [" in prefix
        read = self._read_short if len(text) < 512 else self._read_long
        command = read(_TRAILING_COMMENT.split(text, 1)[0] if "#" in text else text, logged)
        if isinstance(command, OutsideInterfaceError):
            self.outside[command.base] += 1
        elif isinstance(command, DnnError):
            self._reject(BadLine(name, number, str(command)))
        elif command is not None:
            self.commands += 1
            for note in command.notes + (_APPROXIMATE,) * (DIFFERS in text):
                self.notes.setdefault(note, f"{name}:{number}")
            # A search is no call, and an RNN's weight gradient is half of the call before it.
            is_half = text.startswith("rnn") and " -F 4" in text
            is_call = not (is_half or "[LogCmdFind" in prefix)
            for job in command.jobs:
                if (entry := self._entries.get(key := (job, command.controls))) is None:
                    entry = self._entries[key] = Entry(*key, name, number)
                entry.logged += logged and is_call
                entry.listed += not logged
