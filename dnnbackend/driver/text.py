"""From a file to its lines, and from a command's text to its words."""

import io
import re
from collections.abc import Iterator
from typing import TextIO

from dnnbackend.driver.parsing import BASES, PROGRAM
from dnnbackend.errors import InvalidArgumentError

LINE_LIMIT = 65_536  # characters, continuations included
TOO_LONG = "\n"  # stands for a line beyond the limit; no real line has this in it
_ENDLESS = 1024  # times the limit: such a file has no lines

QUOTES = "\"'`\u2018\u2019\u201c\u201d"
FLAG = r"--?\\?[A-Za-z!@$#^%_&~]"
BASE = f"(?:{'|'.join(BASES)})"
LEAD = (  # a bullet or a number, a prompt, quotes, and our own name
    rf"[\s\ufeff]*+(?:(?:[-*\u2022]|[0-9]++[.)]?)\s)?"
    rf"(?:[\s{QUOTES}]|\$(?!\w)){{0,100}}+(?:(?:python3? -m )?dnnbackend\s+)?"
)
BARE = re.compile(rf"{LEAD}(?={BASE}(?:\$\S*+)?\s+(?:{FLAG}|\$|[\\^`]$))")  # without the program

_ESCAPES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\)|\(B)")
_CONTINUED = ("\\", " ^", " `")  # in sh, cmd and PowerShell
_MAY_BE_SHELL = re.compile(r"\$[\w{]|^\s*+(?:export\s++)?\w++=")
# Markdown's bold and italics. An underscore within a word, or in the flag -_, is no mark.
_EMPHASIS = re.compile(
    r"(?<![\w*/-])(\*{1,3}+)([^\s*][^*]*+)(?<!\s)\1(?![\w*])"
    r"|(?<![\w/-])(_{1,3}+)((?!\s)(?:[^_]|(?<=[^\W_])_(?=[^\W_])|(?<=-)_)++)(?<!\s)\3(?!\w)"
)
_TYPOGRAPHY = str.maketrans(
    {"\u2212": "-", "\u2013": "-", "\u2014": "--", "\ufeff": "", "\u200b": "", "\x1a": "", "\0": ""}
)
_SHELL = re.compile(r"[#|;&].*|[0-9]?>.*")  # a word that ends a command
# These do not end a command if a flag follows: redirections, the prompt of a continued line, and
# the mark after a part in bold.
_AMONG_FLAGS = re.compile(
    rf"(?:(?:\s[0-9&]?>>?(?:\s*+[^\s-]\S{{0,200}}+)?){{1,4}}|[`)])(?=\s++`?{FLAG})"
)
_ESCAPED = re.compile(r"(?<=^-)\\|(?:\\r)?\\n$")  # a shell's `-\!`, or the line's end in JSON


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


def _may_be_continued(line: str) -> bool:
    """Other output may end in a backslash too, and must not swallow the next line."""
    line = line.lstrip("*_")
    return PROGRAM in line or bool(BARE.match(line) or _MAY_BE_SHELL.search(line))


def _continues(held: str, line: str) -> bool:
    """A stray backslash joins no two commands, and in a shell a comment ends the command."""
    if PROGRAM in held:
        return PROGRAM not in line and not line.lstrip().startswith("#")
    return "$" in held or not (BARE.match(line) or line.lstrip().startswith("#"))


def lines_of(name: str, text: TextIO) -> Iterator[tuple[int, str]]:
    """Each line with its continuations, and the number that it starts at."""
    number, first, held = 0, 0, ""
    while line := text.readline(LINE_LIMIT + 1):
        number += 1
        if len(line) > LINE_LIMIT and line[-1] != "\n":
            yield first or number, TOO_LONG
            pieces = (text.readline(LINE_LIMIT) for _ in range(_ENDLESS))
            if not any(piece[-1:] in "\n" for piece in pieces):
                raise InvalidArgumentError(f"{name} is no log: line {number} does not end")
            first, held = 0, ""
            continue
        if "\x1b" in line:
            line = _ESCAPES.sub("", line)
        line = line.rstrip()
        if held and not _continues(held, line):
            yield first, held
            first, held = 0, ""
        if len(held) + len(line) > LINE_LIMIT:
            yield first, TOO_LONG
            first, held = 0, ""
        elif line.endswith(_CONTINUED) and (held or _may_be_continued(line)):
            first, held = first or number, f"{held}{line[:-1]} "
        else:
            yield first or number, held + line
            first, held = 0, ""
    if held:
        yield first, held


def without_emphasis(line: str) -> str:
    """Markdown's marks become backticks, which are read as quotes."""
    if "*" not in line and " _" not in f" {line}":
        return line
    return _EMPHASIS.sub(lambda match: f"`{(match[2] or match[4]).strip('`')}`", line)


def words_of(text: str) -> list[str]:
    """The words up to the command's end. No value has a space in it, so quotes only come off."""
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
