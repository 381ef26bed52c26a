"""Expands the variables that a script assigns plainly. Nothing is run.

An assignment is plain if it is a statement of its own, outside any loop, condition or function.
A variable that is set in any other way is forgotten, so that its uses stay as they are written.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dnnbackend.driver.parsing import PROGRAM

MOST_VARIABLES = 4096
LONGEST_VALUE = 4096  # characters
_MOST_USES = 256  # in one line

_NAME = r"[A-Za-z_]\w*+"
_ASSIGNMENT = re.compile(
    rf"""\s*+({_NAME})=(?:"([^"\\]*+)"|'([^']*+)'|([^\s;&|<>()`'"\\]*+))(?![^\s;])"""
)
_STATEMENT_START = re.compile(r"[\s\ufeff]*+(?:\$\s++)?(?:(?:export|readonly|declare)\s++)?")
_STATEMENT_END = re.compile(r"\s*+(?:;|$)|\s++#.*")
_USE = re.compile(rf"'[^']*+'|\\.|\$({_NAME})|\$\{{({_NAME})\}}")
_SET_OTHERWISE = re.compile(
    rf"(?<![\w$-])({_NAME})(?:\s*+[-+*/:]?=|\+\+|--|\[)"
    rf"|\b(?:for|select|read|unset|let|getopts|printf -v)\s((?:\s*+[\w:'\"-]++)*+)"
)
_KEYWORDS = "for", "if", "while", "until", "case", "function", "do", "then", "else"
_COMMAND_START = r"(?:^|[;&]|\bdo\b|\bthen\b|\belse\b)\s*+"
_OPENS = re.compile(
    rf"{_COMMAND_START}(?:for\s++(?:\(\(|\w++\s*+(?:in\b|;|$))"
    rf"|(?:if|while|until)\s++(?:[\[!($]|test\b|read\b|true\b|[^;]{{1,200}}+;\s*+(?:then|do)\b)"
    rf"|case\s++\S++\s++in\b|function\s++[\w-]++\s*+(?:[({{]|$)|[\w-]++\s*+\(\)\s*+(?:\{{|$))"
)
_CLOSES = re.compile(r"(?:^|;)\s*+(?:done|fi|esac|\})(?=\s*+(?:$|[;&|<>#)]|[0-9]>))")
_COMMENT = re.compile(r"(?:^|\s)#.*")


class Line(NamedTuple):
    number: int
    text: str
    in_block: bool = False  # a loop, a condition or a function


class _Script:
    def __init__(self) -> None:
        self._values: dict[str, str] = {}
        self._depth = 0
        # Commands that were assigned to a variable. Each counts where it is used, or else once.
        self.unused: dict[str, Line] = {}

    def read(self, number: int, text: str) -> Iterator[Line]:
        while not self._depth and (statement := _plain_assignments(text)):
            assignments, text = statement
            for assignment in assignments:
                yield from self._assign(number, assignment)
        code = _COMMENT.sub("", text) if "#" in text else text
        opened = _blocks_opened(code)
        in_block = self._depth + opened > 0
        if in_block:
            self._depth = max(self._depth + opened - len(_CLOSES.findall(code)), 0)
        if self._values:
            for name, names in _SET_OTHERWISE.findall(code):
                for each in (name, *names.split()):
                    self._values.pop(each, None)
            if code.strip():
                text = self._expand(code) + text[len(code) :]
        yield Line(number, text, in_block)

    def _assign(self, number: int, assignment: re.Match[str]) -> Iterator[Line]:
        name, quoted, literal, bare = assignment.groups()
        value = self._expand(quoted or bare or "") if literal is None else literal
        self._values.pop(name, None)
        if name in self.unused:
            yield self.unused.pop(name)
        is_kept = len(value) <= LONGEST_VALUE and len(self._values) < MOST_VARIABLES
        if is_kept:
            self._values[name] = value
        if PROGRAM in value:
            if is_kept:
                self.unused[name] = Line(number, value)
            else:
                yield Line(number, value)

    def _expand(self, text: str) -> str:
        def value_of(use: re.Match[str]) -> str:
            if (name := use[1] or use[2]) not in self._values:
                return use[0]
            self.unused.pop(name, None)
            return self._values[name]

        return _USE.sub(value_of, text, _MOST_USES) if "$" in text else text


def _blocks_opened(code: str) -> int:
    may_open = code.lstrip().startswith(_KEYWORDS) or ";" in code or "&" in code or "()" in code
    is_python = code.endswith(":")
    return len(_OPENS.findall(code)) if may_open and not is_python else 0


def _plain_assignments(text: str) -> tuple[list[re.Match[str]], str] | None:
    """Those of the first statement and the rest of the line, if that statement has nothing else."""
    start = _STATEMENT_START.match(text) if "=" in text else None
    at, assignments = start.end() if start else 0, []
    while start and (assignment := _ASSIGNMENT.match(text, at)):
        assignments.append(assignment)
        if end := _STATEMENT_END.match(text, at := assignment.end()):
            return assignments, text[end.end() :]
    return None


def expanded(lines: Iterable[tuple[int, str]], logged_mark: str) -> Iterator[Line]:
    """The lines without their plain assignments, and with those variables' values filled in."""
    script = _Script()
    for number, text in lines:
        if logged_mark in text:  # no shell wrote it, and a log may have millions
            yield Line(number, text)
        else:
            yield from script.read(number, text)
    yield from script.unused.values()
