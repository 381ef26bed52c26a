"""The settings, merged from a file, the environment and arguments."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import attrs

from dnnbackend.arguments import abridged, suggest
from dnnbackend.config import values
from dnnbackend.config.rules import Rule, matches_any, parse_rules
from dnnbackend.config.sources import from_file, from_variables
from dnnbackend.errors import ConfigError


def _as_rules(value: object) -> tuple[Rule, ...]:
    return parse_rules(value, attrs.fields_dict(Config))


@attrs.frozen(kw_only=True, init=False)
class Config:
    """Immutable settings: which backend to use, and how it chooses algorithms.

    The constructor reads only its keyword arguments. `Config.load` also reads the configuration
    file and the environment. A value may be given as text, such as "on", "512MiB" or "500ms".
    docs/configuration.md has the details.

    Attributes:
        backend: A name, "module:Class", or a list whose first usable entry is chosen.
            Default: "auto".
        device: The device's ordinal, or "local_rank" for the one that the launcher implies.
            Default: 0.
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
        shipped_tuning: Exports and folders of tuning records, which are only read. Default: none.
        kernel_cache: Keep the GPU kernels that planning compiles on disk. Default: True.
        kernel_cache_dir: That cache's folder. Default: None, for one in the user's cache folder.
        kernel_cache_bytes: That cache's limit in bytes. Default: 256 MiB.
        host_fallback: Run a call on the host if the device cannot. Default: False.
        log_commands: Print each call's MIOpenDriver command on standard error. Default: False.
        rules: Dicts of conditions and effects. The first that matches a problem applies to it.
            Default: none.

    Raises:
        ConfigError: A setting is unknown, or has a bad value.
    """

    backend: str | tuple[str, ...] = values.setting(values.backends, "auto")
    device: int | str = values.setting(values.device, 0)
    algorithm_mode: str = values.setting(values.mode, "immediate")
    exhaustive_search: bool = values.setting(values.flag, False)
    best_algorithm_only: bool = values.setting(values.flag, False)
    find_time_limit: float | None = values.setting(values.optional(values.seconds), 10.0)
    denied_algorithms: tuple[str, ...] = values.setting(values.names, ())
    scratch_limit: int | None = values.setting(values.optional(values.size), None)
    deterministic: bool = values.setting(values.flag, False)
    allow_tf32: bool = values.setting(values.flag, False)
    allow_deviations: bool = values.setting(values.flag, True)
    pooling_cache: bool = values.setting(values.flag, True)
    pooling_cache_bytes: int = values.setting(values.size, 256 << 20)
    pooling_cache_entries: int = values.setting(values.count, 1000)
    tuning_dir: Path | None = values.setting(values.optional(values.path), None)
    shipped_tuning: tuple[Path, ...] = values.setting(values.paths, ())
    kernel_cache: bool = values.setting(values.flag, True)
    kernel_cache_dir: Path | None = values.setting(values.optional(values.path), None)
    kernel_cache_bytes: int = values.setting(values.size, 256 << 20)
    host_fallback: bool = values.setting(values.flag, False)
    log_commands: bool = values.setting(values.flag, False)
    rules: tuple[Rule, ...] = attrs.field(default=(), converter=_as_rules)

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


def changed(config: Config, **changes: Any) -> Config:
    """A copy with these fields replaced, or the same object if they have these values already."""
    other = Config(**attrs.asdict(config, recurse=False) | changes) if changes else config
    return config if other == config else other


def read_settings(overrides: Mapping[str, Any]) -> dict[str, tuple[Any, str]]:
    """The value and the source of each setting that is given somewhere."""
    arguments = ((key, value, "the arguments") for key, value in overrides.items())
    settings = {}
    for key, value, source in (
        *from_file(),
        *from_variables(attrs.fields_dict(Config)),
        *arguments,
    ):
        try:
            settings[key] = getattr(Config(**{key: value}), key), source
        except ConfigError as error:
            raise ConfigError(f"in {source}: {error}") from None
    return settings


def denying_pattern(config: Config, algorithm: str) -> str | None:
    patterns = config.denied_algorithms
    return next((each for each in patterns if matches_any(algorithm, [each])), None)
