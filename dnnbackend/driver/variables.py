"""Expands the shell variables that have a plain assignment. Nothing is executed.

An assignment is plain if it is a statement of its own, outside any block or condition. A variable
that is set in any other way becomes unknown, and its uses are left unexpanded.
"""

import re
from collections.abc import Iterable, Iterator

from dnnbackend.driver.parsing import PROGRAM
from dnnbackend.driver.shell import QUOTED, Statement
from dnnbackend.driver.text import BARE

MAX_VARIABLES = 4096
MAX_VALUE_LENGTH = 4096  # characters
_MAX_USES = 256  # in one statement

_IN_BLOCK = (
    "loops, conditions and functions are not followed: a command in one counts once, with the "
    "values that variables had above it"
)
_SOURCED = "files that a script sources are not read: variables keep the values that it gave them"

_NAME = r"[A-Za-z_]\w{0,99}+"
_ASSIGNMENT = re.compile(
    rf"""\s*+({_NAME})(\+?)=(?:"((?:[^"\\`$]|\$(?!\())*+)"|'([^']*+)'|([^\s;&|<>()`'"\\]*+))(?!\S)"""
)
_BEFORE_ASSIGNMENTS = re.compile(r"[\s\ufeff]*+(?:[$+]\s++)?(?:(?:export|readonly|declare)\s++)?")
_AFTER_ASSIGNMENTS = re.compile(r"\s*+(?:#|$)")
_VARIABLE = rf"\$(?:{_NAME}|\{{{_NAME}\}})"
_USE = re.compile(rf"""(?<!\w)'[^']*+'|\\.|(?<!\S)#.*|("{_VARIABLE}"|{_VARIABLE})""")
_SOURCES = re.compile(r"\s*+(?:source|\.)\s")
_SETS_BY_NAME = re.compile(r"\b(?:for|select|read|unset|let|eval|getopts|mapfile|printf -v)\s")
_ANY_NAME = re.compile(rf"(?<![\w$-])(?<!\$\{{)({_NAME})")
_SET_NAME = re.compile(rf"(?<![\w$-])({_NAME})(?:\s*+[-+*/:]?=|\+\+|--|\[)")


def _plain_assignments(statement: Statement) -> list[re.Match[str]]:
    text, assignments = statement.text, []
    if "=" in text and statement.runs_once:
        at = start.end() if (start := _BEFORE_ASSIGNMENTS.match(text)) else 0
        while assignment := _ASSIGNMENT.match(text, at):
            assignments.append(assignment)
            if _AFTER_ASSIGNMENTS.match(text, at := assignment.end()):
                return assignments
    return []


def _names_set_by(text: str) -> list[str]:
    """The names of the variables that a statement may set."""
    if text.lstrip().startswith(("echo ", "#")):
        return []
    code = re.sub(QUOTED, "", text)
    return _ANY_NAME.findall(text) if _SETS_BY_NAME.search(code) else _SET_NAME.findall(code)


class _Script:
    """The variables' known values, as a script is read from top to bottom."""

    def __init__(self) -> None:
        self._values: dict[str, str] = {}
        self._set_by_functions: set[str] = set()  # never expanded: any call may change them
        self._has_sourced = False
        # Commands that were assigned to a variable. One that is never expanded counts once.
        self.unused: dict[str, Statement] = {}

    def read(self, statement: Statement) -> Iterator[Statement]:
        number, text = statement.number, statement.text
        if assignments := _plain_assignments(statement):
            for assignment in assignments:
                yield from self._assign(number, assignment)
            return
        notes: tuple[str, ...] = () if statement.runs_once else (_IN_BLOCK,)
        if (expanded := self._expand(text)) != text and self._has_sourced:
            notes += (_SOURCED,)
        yield Statement(number, expanded, notes=notes)
        if self._values or statement.in_braces:
            self._forget(statement)

    def _forget(self, statement: Statement) -> None:
        self._has_sourced |= _SOURCES.match(statement.text) is not None
        outlives_the_call = statement.in_braces and "local " not in statement.text
        for name in _names_set_by(statement.text):
            self._values.pop(name, None)
            if outlives_the_call and len(self._set_by_functions) < MAX_VARIABLES:
                self._set_by_functions.add(name)

    def _assign(self, number: int, assignment: re.Match[str]) -> Iterator[Statement]:
        name, appends, quoted, literal, bare = assignment.groups()
        value = self._expand(quoted or bare or "") if literal is None else literal
        if appends:
            value = self._expand(f"${{{name}}}") + value
        self._values.pop(name, None)
        if name in self.unused:
            yield self.unused.pop(name)
        fits = (
            len(value) <= MAX_VALUE_LENGTH and len(self._values) + len(self.unused) < MAX_VARIABLES
        )
        if is_kept := fits and name not in self._set_by_functions:
            self._values[name] = value
        if PROGRAM in value or BARE.match(value):
            line = Statement(number, value, is_run=False)
            if is_kept:
                self.unused[name] = line
            else:
                yield line

    def _expand(self, text: str) -> str:
        def value_of(use: re.Match[str]) -> str:
            if (name := (use[1] or "").strip('"${}')) not in self._values:
                return use[0]
            self.unused.pop(name, None)
            value = self._values[name]
            # Drop the quotes, which would split a word such as "$N"6. Keep them around an empty
            # value, and around a whole command, so that it is seen as quoted.
            is_command = f"{PROGRAM} " in value and not text.lstrip().startswith("eval ")
            keeps_quotes = use[0][0] == '"' and (is_command or not value)
            return f'"{value}"' if keeps_quotes else value

        return _USE.sub(value_of, text, _MAX_USES) if self._values and "$" in text else text


def expanded(statements: Iterable[Statement]) -> Iterator[Statement]:
    """The statements with known variables expanded, and without the plain assignments."""
    script = _Script()
    for statement in statements:
        if statement.is_output:
            yield statement
        else:
            yield from script.read(statement)
    yield from script.unused.values()
