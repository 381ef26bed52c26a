"""Reads settings, not yet checked, from the configuration file and from the environment."""

import codecs
import contextlib
import os
import re
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from dnnbackend.arguments import abridged, misspelling_of
from dnnbackend.config import values
from dnnbackend.errors import ConfigError

FILE_NAME = "dnnbackend.toml"
PREFIX = "DNNBACKEND_"
# Variables with our prefix that are not fields.
_OTHER_VARIABLES = ("config", "cudnn_library", "miopen_library", "onednn_library")

_LIKENESS = 0.78  # "algorithm" is a mistake for "algorithm_mode", but "service" not for "device"
_MAX_FILE_BYTES = 64 << 20

Given = tuple[str, Any, str]  # a key, its value, and where it is from


def _unquoted(text: str) -> str:
    """Strips the quotes and carriage returns that env files often leave in a variable's value."""
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def from_variables(fields: Collection[str]) -> Iterator[Given]:
    """Other programs set variables with our prefix too, so only a misspelt one is an error."""
    for variable, text in sorted(os.environ.items()):
        key, value = variable.upper().removeprefix(PREFIX).lower(), _unquoted(text)
        if not (variable.upper().startswith(PREFIX) and value) or key in _OTHER_VARIABLES:
            continue
        if key in fields:
            yield key, value, f"the variable {variable}"
        elif meant := misspelling_of(key, [*fields, *_OTHER_VARIABLES], _LIKENESS):
            raise ConfigError(
                f"in the variable {variable}: unknown setting {abridged(key)}; "
                f"did you mean {meant!r}?"
            )
        else:
            message = f"the variable {variable} is not a setting, and is ignored"
            warnings.warn(message, RuntimeWarning, stacklevel=1)  # so that it is shown once


def decoded(data: bytes) -> str:
    """Decodes a text file: UTF-8 with or without a BOM, or UTF-16 with one."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig")


def _with_quotes(line: str) -> str:
    """Quotes a bare value such as `True` or `512 MiB`, to make it TOML, and lowercases the key."""
    match = re.fullmatch(r"\s*([\w-]+)\s*=\s*(.*)", line)
    if not match:
        return line
    key, value = match[1].lower().replace("-", "_"), match[2]
    bare = re.split(r"\s#", value, maxsplit=1)[0].rstrip()
    is_bare = bare and bare[0] not in '"[{#' and "'" not in bare
    return f"{key} = '{bare}'" if is_bare else f"{key} = {value}"


def _read_table(path: Path) -> dict[str, Any]:
    with open(path, "rb") as file:
        data = file.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise ValueError(f"it is larger than {_MAX_FILE_BYTES >> 20} MiB")
    return values.toml("\n".join(map(_with_quotes, decoded(data).splitlines())))


def _relative_to(folder: Path, key: str, value: Any) -> Any:
    with contextlib.suppress(ValueError):  # reported with the other bad values
        if key == "shipped_tuning":
            return [folder / each for each in values.paths(value)]
        if key.endswith("_dir") and values.word(value) != "none":
            return folder / values.path(value)
    return value


def from_file() -> Iterator[Given]:
    named = _unquoted({k.upper(): v for k, v in os.environ.items()}.get(PREFIX + "CONFIG", ""))
    path = Path(os.path.expanduser(named or FILE_NAME))
    if not named and not os.path.exists(path):
        return
    try:
        table = _read_table(path)
    except (OSError, ValueError) as error:
        origin = f" (named by {PREFIX}CONFIG)" if named else ""
        raise ConfigError(f"cannot read {path}{origin}: {error}") from None
    for key, value in table.items():
        yield key, _relative_to(path.absolute().parent, key, value), str(path.absolute())
