"""Splits lines into shell statements, and tracks the blocks that they are in.

Most input is not shell code, so nothing is an error: unrecognised text passes through unchanged.
"""

import collections
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

QUOTED = r"""\\.|"(?:[^"\\]|\\.)*+"|'[^']*+'"""
_MAX_DEPTH = 64  # of nested blocks

# A program's output, which starts with a rank, a timestamp or "MIOpen(".
_STAMPED = re.compile(r"\[\w|[0-9]++[-:/][0-9]|MIOpen\(")
# Group 1 is a separator. The other alternatives skip quotes, arithmetic and comments, which may
# contain the same characters.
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
    number: int  # its line number
    text: str  # without leading keywords such as `do`, but with any trailing comment
    runs_once: bool = True  # False inside a block, or after && or ||
    in_braces: bool = False  # inside { }, such as a function's body
    is_output: bool = False  # a program's output, not shell code
    is_run: bool = True  # False for a command that is only assigned to a variable
    notes: tuple[str, ...] = ()  # to report if it holds a command


class _Blocks:
    """The stack of open blocks, held as the keywords that will close them."""

    def __init__(self) -> None:
        self._closers: collections.deque[str] = collections.deque(maxlen=_MAX_DEPTH)
        # The keyword that the last `if`, loop or function header needs next. Prose also has the
        # words "do" and "then", so one that is not expected seldom opens a block.
        self._next_opener = ""

    def statement(self, number: int, text: str, is_conditional: bool) -> Statement:
        if text := self._open(text, is_conditional):
            self._read_head(text, is_conditional)
        found = Statement(number, text, not (is_conditional or self._closers), "}" in self._closers)
        if self._closers:
            self._close(text)
        return found

    def _open(self, text: str, is_conditional: bool) -> str:
        """Opens the blocks that the leading keywords start, and returns the remaining text."""
        at = 0
        while begins := _BEGINS.match(text, at):
            word, end = begins[1], begins.end()
            if word is None:
                self._next_opener, at = "{", end
                continue
            if word == "(":
                opens = not at and text.count("(") > text.count(")")
            elif word == "{":  # JSON has braces too, and a plain group changes nothing
                opens = word == self._next_opener or is_conditional or bool(self._closers)
            else:
                opens = word == self._next_opener or (word != "else" and end == len(text))
            if opens:
                self._closers.append(_CLOSERS[word])
                self._next_opener = ""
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
        head = _HEAD.search(text) if "|" in text else _HEAD.match(text)
        if head:
            self._next_opener = "then" if head[1].endswith("if") else "do"
        elif not (is_conditional or text.startswith("#")):
            self._next_opener = ""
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
