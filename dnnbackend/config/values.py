"""Parses a setting's value as people write it. Each parser raises ValueError with advice."""

import os
import re
import tomllib
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any

import attrs

from dnnbackend.arguments import abridged, suggest
from dnnbackend.errors import ConfigError

LOCAL_RANK = "local_rank"

_MAX_DOTS = 100
_MAX_PATH_WITH_VARIABLES = 1 << 14  # characters; expandvars takes quadratic time
_UNLIMITED = Decimal("1e200")  # sizes are capped here: a huge number takes minutes to convert
_STRING_OR_COMMENT = re.compile(
    r'''"""(?:\\.|[^\\])*?(?:"""|\\?\Z)|"(?:\\.|[^"\\\n])*+"?'''
    r"""|'''.*?(?:'''|\Z)|'[^'\n]*+'?|#[^\n]*+""",
    re.DOTALL,
)

_MODES = ("immediate", "find")
_FLAGS = {
    **dict.fromkeys(["true", "1", "on", "yes"], True),
    **dict.fromkeys(["false", "0", "off", "no"], False),
}
_UNITS = {
    **{f"{prefix}b": 1000**power for power, prefix in enumerate(["", *"kmgt"])},
    **{f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)},
    "": 1,
}


def word(value: object) -> str:
    try:
        return str(value).strip().lower()
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def flag(value: object) -> bool:
    if word(value) not in _FLAGS:
        raise ValueError(suggest(value, _FLAGS))
    return _FLAGS[word(value)]


def count(value: object) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", word(value)):
        raise ValueError("give a whole number, 0 or more")
    return int(word(value))


def size(value: object) -> int:
    match = re.fullmatch(r"([0-9][0-9_]*(?:\.[0-9]+)?(?:e\+?[0-9]{1,2})?)\s*([a-z]*)", word(value))
    if not match:
        raise ValueError("give a number of bytes, or a size such as '512MiB'")
    if match[2] not in _UNITS:
        units = ["B", "KiB", "MiB", "GiB", "TiB", "kB", "MB", "GB", "TB"]
        raise ValueError(f"the unit is unknown; {suggest(match[2], units)}")
    return int(min(Decimal(match[1].replace("_", "")), _UNLIMITED) * _UNITS[match[2]])


def _unbracketed(text: str) -> str:
    listed = re.fullmatch(r"\s*[\[(](.*)[\])]\s*", text, re.S)
    return listed[1] if listed else text


def names(value: object) -> tuple[str, ...]:
    """Parses a list, or text: a TOML or Python list, or names between `,`, `;` or spaces."""
    parts = value
    if isinstance(value, str):
        parts = re.split(r"[,;\s'\"]+", _unbracketed(value))
    if value is None or word(value) == "none":
        return ()
    if not isinstance(parts, list | tuple) or not all(isinstance(part, str) for part in parts):
        raise ValueError("give a name, or a list of names")
    return tuple(part.strip() for part in parts if part.strip())


def backends(value: object) -> str | tuple[str, ...]:
    # A "module:Class" path keeps its letter case.
    listed = tuple(name if ":" in name else name.lower() for name in names(value))
    if not listed:
        raise ValueError("name at least one backend, or 'auto'")
    return listed[0] if len(listed) == 1 else listed


def device(value: object) -> int | str:
    if word(value).replace("-", "_") == LOCAL_RANK:
        return LOCAL_RANK
    try:
        return count(value)
    except ValueError as error:
        raise ValueError(f"{error}, or {LOCAL_RANK!r}") from None


def mode(value: object) -> str:
    if word(value) not in _MODES:
        raise ValueError(suggest(value, _MODES))
    return word(value)


def seconds(value: object) -> float:
    number = r"(?:[0-9]*+\.)?[0-9]++(?:e[-+]?[0-9]{1,2})?"
    match = re.fullmatch(rf"({number})\s*+(ms|s|min|)", word(value))
    if not match:
        raise ValueError("give seconds, or a time such as '500ms' or '2min'")
    return float(match[1]) * {"ms": 1e-3, "min": 60}.get(match[2], 1)


def path(value: object, kind: str = "a folder") -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or "\0" in str(value):
        raise ValueError(f"give the path of {kind}")
    if word(value) in _FLAGS:
        raise ValueError(f"give the path of {kind}, not a switch")
    if "$" in str(value) and len(str(value)) > (longest := _MAX_PATH_WITH_VARIABLES):
        raise ValueError(f"a path with variables may have at most {longest:,} characters")
    expanded = os.path.expanduser(os.path.expandvars(value))
    if unset := re.search(r"\$\{?(\w+)", expanded):
        raise ValueError(f"the variable {unset[1]} is not set")
    return Path(expanded)


def paths(value: object) -> tuple[Path, ...]:
    """Parses a path, a list, or text with `:`, `,` or `;` between paths, which may have spaces."""
    parts = value if isinstance(value, list | tuple) else [value]
    if value is None or word(value) == "none":
        return ()
    if isinstance(value, str):
        stripped = (part.strip(" \t'\"") for part in re.split("[:,;]", _unbracketed(value)))
        parts = [part for part in stripped if part]
    return tuple(path(part, "an export or a folder") for part in parts)


def optional(parse: Callable[[object], object]) -> Callable[[object], object]:
    return lambda value: None if word(value) == "none" else parse(value)


def setting(parse: Callable[[object], object], default: object) -> Any:
    """A field of `Config`."""

    def convert(value: Any, field: Any) -> Any:
        try:
            return parse(value)
        except ValueError as error:
            raise ConfigError(f"{field.name} cannot be {abridged(value)}: {error}") from None

    return attrs.field(default=default, converter=attrs.Converter(convert, takes_field=True))


def toml(text: str) -> dict[str, Any]:
    # tomllib's time and memory grow with the square of a dotted key's length.
    if _STRING_OR_COMMENT.sub("", text).count(".") > _MAX_DOTS:
        raise ValueError(f"it has more than {_MAX_DOTS} dots outside quotes")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def as_text(value: object, separator: str = ", ") -> str:
    """A parsed value, as it would be written."""
    if isinstance(value, tuple | list):
        return separator.join(map(str, value)) or "none"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
