"""Settings, and how they are read from a file, the environment and arguments."""

import codecs
import contextlib
import fnmatch
import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, Self

import attrs

from dnnbackend.arguments import abridged, suggest
from dnnbackend.errors import ConfigError

FILE_NAME = "dnnbackend.toml"
PREFIX = "DNNBACKEND_"
# Variables with our prefix that are not fields.
_OTHER_VARIABLES = ("CONFIG", "CUDNN_LIBRARY", "MIOPEN_LIBRARY")

_MAX_FILE_BYTES = 64 << 20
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


def _word(value: object) -> str:
    try:
        return str(value).strip().lower()
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _flag(value: object) -> bool:
    if _word(value) not in _FLAGS:
        raise ValueError(suggest(value, _FLAGS))
    return _FLAGS[_word(value)]


def _count(value: object) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", _word(value)):
        raise ValueError("give a whole number, 0 or more")
    return int(_word(value))


def _size(value: object) -> int:
    match = re.fullmatch(r"([0-9][0-9_]*(?:\.[0-9]+)?(?:e\+?[0-9]{1,2})?)\s*([a-z]*)", _word(value))
    if not match:
        raise ValueError("give a number of bytes, or a size such as '512MiB'")
    if match[2] not in _UNITS:
        units = ["B", "KiB", "MiB", "GiB", "TiB", "kB", "MB", "GB", "TB"]
        raise ValueError(f"the unit is unknown; {suggest(match[2], units)}")
    return int(min(Decimal(match[1].replace("_", "")), _UNLIMITED) * _UNITS[match[2]])


def _names(value: object) -> tuple[str, ...]:
    """Parses a list, or text: a TOML or Python list, or names between `,`, `;` or spaces."""
    parts = value
    if isinstance(value, str):
        listed = re.fullmatch(r"\s*[\[(](.*)[\])]\s*", value, re.S)
        parts = re.split(r"[,;\s'\"]+", listed[1] if listed else value)
    if value is None or _word(value) == "none":
        return ()
    if not isinstance(parts, list | tuple) or not all(isinstance(part, str) for part in parts):
        raise ValueError("give a name, or a list of names")
    return tuple(part.strip() for part in parts if part.strip())


def _backend(value: object) -> str | tuple[str, ...]:
    # A "module:Class" path keeps its letter case.
    names = tuple(name if ":" in name else name.lower() for name in _names(value))
    if not names:
        raise ValueError("name at least one backend, or 'auto'")
    return names[0] if len(names) == 1 else names


def _mode(value: object) -> str:
    if _word(value) not in _MODES:
        raise ValueError(suggest(value, _MODES))
    return _word(value)


def _seconds(value: object) -> float:
    number = r"(?:[0-9]*+\.)?[0-9]++(?:e[-+]?[0-9]{1,2})?"
    match = re.fullmatch(rf"({number})\s*+(ms|s|min|)", _word(value))
    if not match:
        raise ValueError("give seconds, or a time such as '500ms' or '2min'")
    return float(match[1]) * {"ms": 1e-3, "min": 60}.get(match[2], 1)


def _folder(value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or "\0" in str(value):
        raise ValueError("give the path of a folder")
    if _word(value) in _FLAGS:
        raise ValueError("give the path of a folder, not a switch")
    if "$" in str(value) and len(str(value)) > (longest := _MAX_PATH_WITH_VARIABLES):
        raise ValueError(f"a path with variables may have at most {longest:,} characters")
    path = os.path.expanduser(os.path.expandvars(value))
    if unset := re.search(r"\$\{?(\w+)", path):
        raise ValueError(f"the variable {unset[1]} is not set")
    return Path(path)


def _optional(parse: Callable[[object], object]) -> Callable[[object], object]:
    return lambda value: None if _word(value) == "none" else parse(value)


def _setting(parse: Callable[[object], object], default: object) -> Any:
    def convert(value: Any, field: Any) -> Any:
        try:
            return parse(value)
        except ValueError as error:
            raise ConfigError(f"{field.name} cannot be {abridged(value)}: {error}") from None

    return attrs.field(default=default, converter=attrs.Converter(convert, takes_field=True))


@attrs.frozen(kw_only=True, init=False)
class Config:
    """Immutable settings: which backend to use, and how it chooses algorithms.

    The constructor reads only its keyword arguments. `Config.load` also reads the configuration
    file and the environment. A value may be given as text, such as "on", "512MiB" or "500ms".
    docs/configuration.md has the details.

    Attributes:
        backend: A name, "module:Class", or a list whose first usable entry is chosen.
            Default: "auto".
        device: The device's ordinal. Default: 0.
        algorithm_mode: "immediate" (the default) never times anything. "find" times each new
            problem's candidates once.
        exhaustive_search: Find also lets MIOpen tune its kernels. Default: False.
        best_algorithm_only: `runners` and `find` list only the winner. Default: False.
        find_time_limit: The seconds that find may spend on a problem, or None. Default: 10.
        denied_algorithms: Patterns of algorithm names to skip, such as "fft*". Default: none.
        scratch_limit: Skip runners that need more bytes of scratch. Default: None, for no limit.
        deterministic: Use only runners that give the same bits on every run. Default: False.
        allow_tf32: float32 products may be computed in TF32. Default: False.
        allow_deviations: Allow runners that declare a deviation from our semantics. Default: True.
        pooling_cache: Keep max pooling's indices for the backward pass. Default: True.
        pooling_cache_bytes: That cache's limit in bytes. Default: 256 MiB.
        pooling_cache_entries: That cache's limit in entries. Default: 1000.
        tuning_dir: The tuning store's folder. Default: None, for one in the user's cache folder.
        kernel_cache: Keep the GPU kernels that planning compiles on disk. Default: True.
        kernel_cache_dir: That cache's folder. Default: None, for one in the user's cache folder.
        kernel_cache_bytes: That cache's limit in bytes. Default: 256 MiB.
        host_fallback: Run a call on the host if the device cannot. Default: False.
        log_commands: Print each call's MIOpenDriver command on standard error. Default: False.

    Raises:
        ConfigError: A setting is unknown, or has a bad value.
    """

    backend: str | tuple[str, ...] = _setting(_backend, "auto")
    device: int = _setting(_count, 0)
    algorithm_mode: str = _setting(_mode, "immediate")
    exhaustive_search: bool = _setting(_flag, False)
    best_algorithm_only: bool = _setting(_flag, False)
    find_time_limit: float | None = _setting(_optional(_seconds), 10.0)
    denied_algorithms: tuple[str, ...] = _setting(_names, ())
    scratch_limit: int | None = _setting(_optional(_size), None)
    deterministic: bool = _setting(_flag, False)
    allow_tf32: bool = _setting(_flag, False)
    allow_deviations: bool = _setting(_flag, True)
    pooling_cache: bool = _setting(_flag, True)
    pooling_cache_bytes: int = _setting(_size, 256 << 20)
    pooling_cache_entries: int = _setting(_count, 1000)
    tuning_dir: Path | None = _setting(_optional(_folder), None)  # None is the user's cache folder
    kernel_cache: bool = _setting(_flag, True)
    kernel_cache_dir: Path | None = _setting(_optional(_folder), None)
    kernel_cache_bytes: int = _setting(_size, 256 << 20)
    host_fallback: bool = _setting(_flag, False)
    log_commands: bool = _setting(_flag, False)

    def __init__(self, **settings: Any) -> None:
        fields = attrs.fields_dict(Config)
        if unknown := settings.keys() - fields.keys():
            key = min(unknown)
            raise ConfigError(f"unknown setting {abridged(key)}; {suggest(key, fields)}")
        self.__attrs_init__(**settings)

    def __getstate__(self) -> dict[str, Any]:
        return attrs.asdict(self, recurse=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Gives their defaults to the fields that an older release's pickle lacks."""
        for field in attrs.fields(Config):
            object.__setattr__(self, field.name, state.get(field.name, field.default))

    @classmethod
    def load(cls, **overrides: Any) -> Self:
        """Reads the settings from every source. A later source overrides an earlier one.

        The order is: the defaults; `dnnbackend.toml` in the working directory, or the file that
        `DNNBACKEND_CONFIG` names; `DNNBACKEND_<FIELD>` environment variables; `overrides`.

        Raises:
            ConfigError: The file cannot be read, or a setting is unknown or has a bad value. The
                message names the source.
        """
        return cls(**{key: value for key, (value, _) in read_settings(overrides).items()})


def read_settings(overrides: Mapping[str, Any]) -> dict[str, tuple[Any, str]]:
    """The value and the source of each setting that is given somewhere."""
    arguments = ((key, value, "the arguments") for key, value in overrides.items())
    settings = {}
    for key, value, source in (*_from_file(), *_from_variables(), *arguments):
        try:
            settings[key] = getattr(Config(**{key: value}), key), source
        except ConfigError as error:
            raise ConfigError(f"in {source}: {error}") from None
    return settings


def _unquoted(text: str) -> str:
    """Strips the quotes and carriage returns that env files often leave in a variable's value."""
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _from_variables() -> Iterator[tuple[str, Any, str]]:
    for variable, text in sorted(os.environ.items()):
        key, value = variable.upper().removeprefix(PREFIX), _unquoted(text)
        if variable.upper().startswith(PREFIX) and key not in _OTHER_VARIABLES and value:
            yield key.lower(), value, f"the variable {variable}"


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
    text = "\n".join(map(_with_quotes, decoded(data).splitlines()))
    # tomllib's time and memory grow with the square of a dotted key's length.
    if _STRING_OR_COMMENT.sub("", text).count(".") > _MAX_DOTS:
        raise ValueError(f"it has more than {_MAX_DOTS} dots outside quotes")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _from_file() -> Iterator[tuple[str, Any, str]]:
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
        if key.endswith("_dir") and isinstance(value, str) and _word(value) != "none":
            with contextlib.suppress(ValueError):  # reported with the other bad values
                value = path.absolute().parent / _folder(value)  # relative to the file
        yield key, value, str(path.absolute())


def denying_pattern(config: Config, algorithm: str) -> str | None:
    patterns = config.denied_algorithms
    return next((p for p in patterns if fnmatch.fnmatchcase(algorithm.lower(), p.lower())), None)
