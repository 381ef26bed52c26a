"""Decodes a file into lines, and splits a command's text into words."""

import io
import re
from collections.abc import Iterator
from typing import TextIO

from dnnbackend.driver.parsing import BASES, PROGRAM
from dnnbackend.errors import InvalidArgumentError

LINE_LIMIT = 65_536  # characters, continuations included
TOO_LONG = "\n"  # replaces a line that is over the limit; no real line contains a newline
_MAX_SKIPPED_CHUNKS = 1024  # give up on a file if one line is this many times the limit

QUOTES = "\"'`\u2018\u2019\u201c\u201d"
FLAG = r"--?\\?[A-Za-z!@$#^%_&~]"
BASE = f"(?:{'|'.join(BASES)})"
LEAD = (  # what may precede a command: a bullet or a number, a prompt, quotes, "dnnbackend"
    rf"[\s\ufeff]*+(?:(?:[-*\u2022]|[0-9]++[.)]?)\s)?"
    rf"(?:[\s{QUOTES}]|\$(?!\w)){{0,100}}+(?:(?:python3? -m )?dnnbackend\s+)?"
)
# A command that starts with the operation's name, without "MIOpenDriver".
BARE = re.compile(rf"{LEAD}(?={BASE}(?:\$\S*+)?\s+(?:{FLAG}|\$|[\\^`]$))")

_ESCAPES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\)|\(B)")
_CONTINUED = ("\\", " ^", " `")  # in sh, cmd and PowerShell
_MAY_BE_SHELL = re.compile(r"\$[\w{]|^\s*+(?:export\s++)?\w++=")
# Markdown's bold and italics. An underscore inside a word, or in the flag -_, is not emphasis.
_EMPHASIS = re.compile(
    r"(?<![\w*/-])(\*{1,3}+)([^\s*][^*]*+)(?<!\s)\1(?![\w*])"
    r"|(?<![\w/-])(_{1,3}+)((?!\s)(?:[^_]|(?<=[^\W_])_(?=[^\W_])|(?<=-)_)++)(?<!\s)\3(?!\w)"
)
_TYPOGRAPHY = str.maketrans(
    {"\u2212": "-", "\u2013": "-", "\u2014": "--", "\ufeff": "", "\u200b": "", "\x1a": "", "\0": ""}
)
_SHELL = re.compile(r"[#|;&].*|[0-9]?>.*")  # a word that ends a command
# These do not end a command if a flag follows: redirections, the prompt of a continued line, and
# the marker that closes bold text.
_AMONG_FLAGS = re.compile(
    rf"(?:(?:\s[0-9&]?>>?(?:\s*+[^\s-]\S{{0,200}}+)?){{1,4}}|[`)])(?=\s++`?{FLAG})"
)
_ESCAPED = re.compile(r"(?<=^-)\\|(?:\\r)?\\n$")  # a shell's `-\!`, or the line's end in JSON


def as_text(stream: io.BufferedReader) -> TextIO:
    """Decodes UTF-8, UTF-16 or UTF-32, which it tells apart by the first four bytes."""
    start = stream.peek(4)[:4]
    if start in (b"\xff\xfe\0\0", b"\0\0\xfe\xff"):
        encoding = "utf-32"
    elif start[:2] in (b"\xff\xfe", b"\xfe\xff"):
        encoding = "utf-16"
    else:  # no byte order mark: detect UTF-16 by the zero byte in each ASCII character
        zeros = "".join("x" if byte else "0" for byte in start)
        encoding = {"x0x0": "utf-16-le", "0x0x": "utf-16-be"}.get(zeros, "utf-8-sig")
    return io.TextIOWrapper(stream, encoding, errors="replace")


def _may_be_continued(line: str) -> bool:
    """Whether the line looks like a command or shell code. Other output is never continued."""
    line = line.lstrip("*_")
    return PROGRAM in line or bool(BARE.match(line) or _MAY_BE_SHELL.search(line))


def _continues(pending: str, line: str) -> bool:
    """Whether `line` continues `pending`. A stray backslash must not join two commands."""
    if PROGRAM in pending:
        return PROGRAM not in line and not line.lstrip().startswith("#")
    return "$" in pending or not (BARE.match(line) or line.lstrip().startswith("#"))


def lines_of(name: str, text: TextIO) -> Iterator[tuple[int, str]]:
    """Each line with its continuations, and the number that it starts at."""
    number, first, pending = 0, 0, ""
    while line := text.readline(LINE_LIMIT + 1):
        number += 1
        if len(line) > LINE_LIMIT and line[-1] != "\n":
            yield first or number, TOO_LONG
            pieces = (text.readline(LINE_LIMIT) for _ in range(_MAX_SKIPPED_CHUNKS))
            if not any(piece[-1:] in "\n" for piece in pieces):
                raise InvalidArgumentError(f"{name} is not a log: line {number} does not end")
            first, pending = 0, ""
            continue
        if "\x1b" in line:
            line = _ESCAPES.sub("", line)
        line = line.rstrip()
        if pending and not _continues(pending, line):
            yield first, pending
            first, pending = 0, ""
        if len(pending) + len(line) > LINE_LIMIT:
            yield first, TOO_LONG
            first, pending = 0, ""
        elif line.endswith(_CONTINUED) and (pending or _may_be_continued(line)):
            first, pending = first or number, f"{pending}{line[:-1]} "
        else:
            yield first or number, pending + line
            first, pending = 0, ""
    if pending:
        yield first, pending


def without_emphasis(line: str) -> str:
    """Replaces Markdown's bold and italic markers with backticks, which are then read as quotes."""
    if "*" not in line and " _" not in f" {line}":
        return line
    return _EMPHASIS.sub(lambda match: f"`{(match[2] or match[4]).strip('`')}`", line)


def words_of(text: str) -> list[str]:
    """The words up to the command's end. Quotes are only stripped: no value contains a space."""
    words: list[str] = []
    open_quotes = 0
    for word in _AMONG_FLAGS.sub("", text.translate(_TYPOGRAPHY)).split():
        if _SHELL.fullmatch(word):
            break
        opens = word[0] in QUOTES
        value, *after = re.split(f"[{QUOTES};)]", word[opens:])
        if value or (opens and after):
            words.append(_ESCAPED.sub("", value))
        open_quotes += opens - len(after)
        if open_quotes < 0:  # the end of a quote or a bracket around the whole command
            break
    return words
