"""Finds the MIOpenDriver commands in logs, scripts and notes, and counts each distinct problem."""

import collections
import functools
import itertools
import re
from collections.abc import Callable
from typing import NamedTuple, TextIO

import attrs

from dnnbackend.driver.command import Command, Controls, Job, OutsideInterfaceError
from dnnbackend.driver.parsing import PROGRAM
from dnnbackend.driver.printing import DIFFERS
from dnnbackend.driver.recognising import (
    LOGGED,
    Candidate,
    Note,
    Reading,
    candidates,
    gives_a_size,
    has_a_flag,
    read_command,
    read_other_line,
    without_comment,
)
from dnnbackend.driver.recording import NO_COMMAND
from dnnbackend.driver.shell import Statement, statements
from dnnbackend.driver.text import BARE, LINE_LIMIT, TOO_LONG, lines_of, without_emphasis, words_of
from dnnbackend.driver.variables import expanded
from dnnbackend.errors import DnnError, InvalidArgumentError

KEPT_BAD_LINES = 100
_CACHED_TEXTS, _SHORT_TEXT = 1 << 14, 512

_STARTS_THE_DRIVER = re.compile(r"(?:[/\\]|[$+>#%]\s++)$")  # a path or a prompt before its name
_PROMPT = re.compile(r"\s*+(?:[$\u276f\u279c]|\++)\s")  # a shell prompt, or the + of `set -x`
_PRINTS = re.compile(rf"(?:{_PROMPT.pattern})?\s*+(?:echo|printf)\s")
# The opening quote of a string argument, other than one that `eval` or `sh -c` would run.
_OPENS_AN_ARGUMENT = re.compile(r"""(?<!eval)(?<!\s-c)(?<=\w)[\s(]["'][^"']*+$""")
_AFTER_THE_ECHO = "PRNG seed"  # the driver's second line of output

_APPROXIMATE = "a command marked 'differs in' runs as written, not as the call was made"
_DEFAULTS = "a command without sizes runs at the driver's default sizes"
_ECHO = "the driver's echo of its command is not counted as another call"
_ALSO_RUN = "where a command is run, lines that print or quote it are not counted"
_ONLY_QUOTED = "a command that is only printed, quoted or assigned is run as it stands there"
_ALSO_LOGGED = (
    "where MIOpen logged a problem's calls, other lines with that problem are not counted"
)


class BadLine(NamedTuple):
    file: str
    line: int
    reason: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.reason}"


@attrs.define
class Entry:
    """A distinct problem, with its first location and the number of times it appears."""

    job: Job
    controls: Controls
    file: str
    line: int
    logged: int = 0  # lines written by MIOpen's logger
    listed: int = 0  # other lines that run the command
    quoted: int = 0  # lines that only print, quote or assign it, such as a script's `echo`

    @property
    def calls(self) -> int:
        """The number of calls. One call can appear in all three counts, so use the most direct."""
        return self.logged or self.listed or self.quoted or 1


class _Found(NamedTuple):
    line: Statement
    candidate: Candidate


def _logged_part(text: str) -> str:
    """A logger line without its timestamp and rank, as a cache key. Empty if unsafe to cache."""
    if (at := text.find(LOGGED)) < 0 or "#" in text:
        return ""
    return "" if text.find(PROGRAM) < at or BARE.match(text) else text[at:]


def _is_quoted(found: _Found) -> bool:
    """Whether the command is only printed, assigned or passed as a string, so it may never run."""
    prefix, text = found.candidate
    closes_a_quote = (text.count('"') + text.count("'")) % 2 == 1
    return bool(
        not found.line.is_run
        or _PRINTS.match(prefix)
        or (closes_a_quote and _OPENS_AN_ARGUMENT.search(found.candidate.prefix_end))
    )


def _is_echo(
    found: _Found, previous: _Found, line_before: Statement | None, next_line: Statement
) -> bool:
    """Whether `found` is MIOpenDriver echoing the previous command, without a path or a prompt."""
    this, before = found.candidate, previous.candidate
    if PROGRAM not in found.line.text or _STARTS_THE_DRIVER.search(this.prefix_end):
        return False
    if _is_quoted(previous) and not _PROMPT.match(before.prefix):
        return False
    was_started = (
        _STARTS_THE_DRIVER.search(before.prefix_end)
        or _PROMPT.match(before.prefix)
        or (previous.line is line_before and _AFTER_THE_ECHO in next_line.text)
    )
    return bool(was_started) and words_of(this.text) == words_of(before.text)


class Workload:
    """The problems found in a set of logs. Memory use grows only with the distinct problems."""

    def __init__(self, on_bad_line: Callable[[BadLine], None] = lambda bad: None) -> None:
        self.commands = 0
        # The number of lines for each operation that we cannot run.
        self.outside: collections.Counter[str] = collections.Counter()
        self.notes: dict[str, str] = {}  # each note, and the first "file:line" that it applies to
        self.bad_lines: list[BadLine] = []  # only the first few; `on_bad_line` is called for all
        self.bad_line_count = 0
        self._entries: dict[tuple[Job, Controls], Entry] = {}
        self._on_bad_line = on_bad_line
        # Caches the entries that each logger line counts towards: most lines of a log are repeats.
        self._logged_cache: dict[str, list[Entry]] = {}
        # Long commands get a smaller cache, so that neither holds more than a few MiB of text.
        self._read_short = functools.lru_cache(_CACHED_TEXTS)(read_command)
        self._read_long = functools.lru_cache(1 << 6)(read_command)

    @property
    def entries(self) -> list[Entry]:
        """The distinct problems. Logged calls replace other commands that have the same job."""
        logged = self._logged_jobs()
        return [each for each in self._entries.values() if each.logged or each.job not in logged]

    def _logged_jobs(self) -> set[Job]:
        return {entry.job for entry in self._entries.values() if entry.logged}

    def read(self, name: str, text: TextIO) -> None:
        """Adds the commands in `text`. `name` is the file's name in messages."""
        lines = expanded(statements(lines_of(name, text), LOGGED))
        previous, line_before, follows_command = None, None, False
        for line, next_line in itertools.pairwise(itertools.chain(lines, [Statement(0, "")])):
            if (entries := self._logged_cache.get(_logged_part(line.text))) is not None:
                self.commands, follows_command = self.commands + 1, True
                for entry in entries:
                    entry.logged += 1
                continue
            reading, candidate = self._read_line(line, follows_command)
            if candidate or not line.text.lstrip().startswith("#"):
                follows_command = isinstance(reading, Command)
            if candidate and LOGGED not in candidate.prefix:
                found = _Found(line, candidate)
                if previous and _is_echo(found, previous, line_before, next_line):
                    reading, previous = Note(_ECHO), None
                else:
                    previous = found
            line_before = line
            if isinstance(reading, Command) and candidate:
                self._count(name, line, candidate, reading)
            elif isinstance(reading, OutsideInterfaceError):
                self.outside[reading.base] += 1
            elif isinstance(reading, DnnError):
                self._reject(BadLine(name, line.number, str(reading)))
            elif isinstance(reading, Note):
                self.notes.setdefault(reading.text, f"{name}:{line.number}")
        logged = self._logged_jobs()
        for entry in self._entries.values():
            if entry.listed and entry.job in logged:
                self.notes.setdefault(_ALSO_LOGGED, f"{entry.file}:{entry.line}")
            elif entry.quoted and entry.job not in logged:
                note = _ALSO_RUN if entry.listed else _ONLY_QUOTED
                self.notes.setdefault(note, f"{entry.file}:{entry.line}")

    def _read_line(
        self, line: Statement, follows_command: bool
    ) -> tuple[Reading, Candidate | None]:
        """What the line holds, and the candidate that it was read from, if any."""
        text = line.text
        if text == TOO_LONG:
            return InvalidArgumentError(f"the line is over {LINE_LIMIT:,} characters long"), None
        if NO_COMMAND in text:
            operation = (text.partition(NO_COMMAND)[0].split() or ["?"])[-1]
            return OutsideInterfaceError(operation[:40]), None
        if line.is_output and PROGRAM not in text and not has_a_flag(text):
            return None, None  # the fast path for most lines of a verbose log
        if LOGGED not in text:
            text = without_emphasis(text)
        for candidate in candidates(code := without_comment(text)):
            read = self._read_short if len(candidate.text) < _SHORT_TEXT else self._read_long
            if reading := read(candidate.text, candidate.place):
                return reading, candidate
        return read_other_line(code, text[len(code) :], follows_command), None

    def _reject(self, bad: BadLine) -> None:
        self.bad_line_count += 1
        if len(self.bad_lines) < KEPT_BAD_LINES:
            self.bad_lines.append(bad)
        self._on_bad_line(bad)

    def _count(self, name: str, line: Statement, candidate: Candidate, command: Command) -> None:
        prefix, text = candidate
        self.commands += 1
        notes = [*command.notes, *line.notes]
        if DIFFERS in line.text:
            notes.append(_APPROXIMATE)
        if not gives_a_size(text):
            notes.append(_DEFAULTS)
        for note in notes:
            self.notes.setdefault(note, f"{name}:{line.number}")
        entries = []
        for job in command.jobs:
            if (entry := self._entries.get(key := (job, command.controls))) is None:
                entry = self._entries[key] = Entry(*key, name, line.number)
            entries.append(entry)
        if LOGGED in prefix:
            # Do not count a find as a call, nor an RNN's weight gradient: our backward pass
            # computes that together with the data gradient, which was logged just before.
            if "[LogCmdFind" in prefix or (text.startswith("rnn") and " -F 4" in text):
                entries = []
            cache_key = _logged_part(line.text)
            if 0 < len(cache_key) < _SHORT_TEXT and len(self._logged_cache) < _CACHED_TEXTS:
                self._logged_cache[cache_key] = entries
        is_quoted = _is_quoted(_Found(line, candidate))
        for entry in entries:
            if LOGGED in prefix:
                entry.logged += 1
            elif is_quoted:
                entry.quoted += 1
            else:
                entry.listed += 1
