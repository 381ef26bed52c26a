"""The pages of the manual, and their blocks of code."""

import functools
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

# An indented block has no language, so its first word tells a command from a formula or a message.
_PROGRAMS = (
    "./",
    ".ci/",
    "EXTRAS=",
    "DNNBACKEND_",
    "tests/",
    "apt-get ",
    "dnnbackend ",
    "pip ",
    "python ",
    "pytest ",
)


class Sample(NamedTuple):
    language: str
    code: str
    line: int


def name_of(page):
    return str(page.relative_to(ROOT).with_suffix("")).removeprefix("docs/")


def _after(prompt, lines):
    return "".join(line.removeprefix(prompt) for line in lines if line.startswith(prompt))


@functools.cache
def _tokens(page):
    return MarkdownIt().parse(page.read_text())


def samples(page, language=None):
    """The blocks that are code, without the prompts and the output of a transcript."""
    found = []
    for token in _tokens(page):
        if token.type not in ("fence", "code_block"):
            continue
        kind, code = token.info, token.content
        if code.startswith("$ "):
            kind, code = "sh", _after("$ ", code.splitlines(keepends=True))
        elif code.startswith(">>> "):
            kind, code = "python", _after(">>> ", code.splitlines(keepends=True))
        elif not kind and code.startswith(_PROGRAMS):
            kind = "sh"
        if kind not in ("", "text") and language in (None, kind):
            found.append(Sample(kind, code, token.map[0] + 1))
    return found


def commands(page):
    """The shell commands, without their comments."""
    text = "".join(sample.code for sample in samples(page, "sh")).replace("\\\n", " ")
    lines = (" ".join(line.partition("#")[0].split()) for line in text.splitlines())
    return [line for line in lines if line]
