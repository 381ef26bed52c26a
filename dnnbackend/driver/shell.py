"""Splits lines into a shell's statements, and follows the blocks that they are in.

Most lines are not a shell's, so nothing is an error: what is not understood stays as it is.
"""

import collections
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

QUOTED = r"""\\.|"(?:[^"\\]|\\.)*+"|'[^']*+'"""
_DEEPEST = 64  # blocks within blocks

_STAMPED = re.compile(r"\[\w|[0-9]++[-:/][0-9]|MIOpen\(")  # with a rank, a time or its source
# Only the first group separates. The others hide what would.
_PIECE = re.compile(
    rf"(&&|\|\||;|(?<=\s)&(?=\s|$))|{QUOTED}|`[^`]*+`|\(\([^()]*+\)\)|(?<!\S)#(?![0-9]).*"
)
_BEGINS = re.compile(
    r"[\s\ufeff]*+(?:(do|then|else|\{|\((?!\())(?:\s++|$|(?<=\())"
    r"|(?:function\s++[\w-]++(?:\s*+\(\))?|[\w-]++\s*+\(\))\s*+(?=\{|$))"  # a function's head
)
_HEAD = re.compile(r"(?:^|\|)[\s\ufeff]*+(if|elif|for|select|while|until)\b")
_CASE = re.compile(r"""\s*+case\s++"?\$\S*+\s++in\b""")
_HERE_DOCUMENT = re.compile(r"""(?<!<)<<-?(?:\s*+['"]|\s*+(?=[A-Z]{2}))?([A-Za-z]\w{1,30}+)""")
_FIRST_WORD = re.compile(r"\s*+(\w++|\})(?=\s*+(?:$|[|<>#)]|[0-9&]>))")
_CLOSERS = {"do": "done", "then": "fi", "{": "}", "(": ")"}


class Statement(NamedTuple):
    number: int  # of its line
    text: str  # without the keywords before it, but with the comment after it
    runs_once: bool = True  # it is in no block, and not after && or ||
    in_braces: bool = False  # as in a function
    is_output: bool = False  # of a program, so no shell would read it
    is_run: bool = True  # and not just assigned to a variable
    notes: tuple[str, ...] = ()  # for its command, if it has one


class _Blocks:
    def __init__(self) -> None:
        self._closers: collections.deque[str] = collections.deque(maxlen=_DEEPEST)
        self._awaited = ""  # what opens the block whose head came last; prose has these words too

    def statement(self, number: int, text: str, is_conditional: bool) -> Statement:
        if text := self._open(text, is_conditional):
            self._read_head(text, is_conditional)
        found = Statement(number, text, not (is_conditional or self._closers), "}" in self._closers)
        if self._closers:
            self._close(text)
        return found

    def _open(self, text: str, is_conditional: bool) -> str:
        """The text after the keywords that begin it."""
        at = 0
        while begins := _BEGINS.match(text, at):
            word, end = begins[1], begins.end()
            if word is None:
                self._awaited, at = "{", end
                continue
            if word == "(":
                opens = not at and text.count("(") > text.count(")")
            elif word == "{":  # JSON has braces too, and a plain group changes nothing
                opens = word == self._awaited or is_conditional or bool(self._closers)
            else:
                opens = word == self._awaited or (word != "else" and end == len(text))
            if opens:
                self._closers.append(_CLOSERS[word])
                self._awaited = ""
            elif word == "(" or not (word == "{" or self._closers):
                break
            at = end
        return text[at:]

    def _close(self, text: str) -> None:
        if first := _FIRST_WORD.match(text):
            closer = first[1]
        elif text.lstrip().startswith("elif "):  # its own `then` follows
            closer = "fi"
        else:
            closer = ""
        if closer not in self._closers and self._closers[-1] == ")":
            closer = ")" if text.count(")") > text.count("(") else ""
        if closer in self._closers:
            while self._closers.pop() != closer:
                pass

    def _read_head(self, text: str, is_conditional: bool) -> None:
        if head := (_HEAD.search if "|" in text else _HEAD.match)(text):
            self._awaited = "then" if head[1].endswith("if") else "do"
        elif not (is_conditional or text.startswith("#")):
            self._awaited = ""
        if _CASE.match(text):
            self._closers.append("esac")
        if "<<" in text and (here := _HERE_DOCUMENT.search(text)):
            self._closers.append(here[1])


def _split(line: str) -> Iterator[tuple[str, str]]:
    """Each statement, and the operator after it."""
    start = 0
    if ";" in line or "&" in line or "||" in line:
        for piece in _PIECE.finditer(line):
            if piece[1]:
                yield line[start : piece.start()].rstrip(), piece[1]
                start = piece.end()
    yield line[start:], ""


def statements(lines: Iterable[tuple[int, str]], logged_mark: str) -> Iterator[Statement]:
    blocks, is_conditional = _Blocks(), False
    for number, line in lines:
        if logged_mark in line or _STAMPED.match(line):
            yield Statement(number, line, is_output=True)
            continue
        for text, operator in _split(line):
            if text.lstrip().startswith("#"):
                yield Statement(number, text)
            elif text:
                yield blocks.statement(number, text, is_conditional)
                is_conditional = operator in ("&&", "||")
