"""The backends on the host that another one hands problems to, by a rule or as a fallback."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING

from dnnbackend.arguments import misspelling_of, suggest
from dnnbackend.config import Config, changed
from dnnbackend.config.rules import Rule, matches_any
from dnnbackend.config.values import names
from dnnbackend.errors import BackendUnavailableError, ConfigError
from dnnbackend.ops.problem import Problem
from dnnbackend.planning.plan import Plan
from dnnbackend.planning.rulings import Ruling
from dnnbackend.support import catalogue

if TYPE_CHECKING:
    from dnnbackend.support.backend import Backend


@functools.lru_cache(16)
def open_host(backend: Callable[[Config], Backend], config: Config) -> Backend:
    return backend(config)


def plan_on(host: Backend, problem: Problem, ruling: Ruling | None = None) -> Plan:
    """The host's plan for a copy of the operands, with the algorithm that a rule prefers."""
    offered = []
    if problem.op.reserve or (ruling and ruling.algorithms):
        # Avoid runners that keep a reserve: it would be in the device's memory.
        offered = [each.name for each in host.runners(problem) if not each.reserve_bytes]
    preferred = sorted(filter(ruling.prefers, offered), key=ruling.rank_of) if ruling else []
    choices = preferred or (offered if problem.op.reserve else [])
    return host.plan(problem, algorithm=next(iter(choices), None))


def _check_names(rule: Rule, owner: Backend, sources: Mapping[str, str | type]) -> None:
    """A name may be that of a plug-in which this node lacks, so only a misspelt one is an error."""
    known, own_class = [owner.name, *sources], type(owner)
    own_sources = own_class, f"{own_class.__module__}:{own_class.__name__}"
    named = [(key, name) for key in ("backend", "run_on") for name in names(rule.get(key))]
    for key, name in named:
        is_unknown = not any(matches_any(each, [name]) for each in known)
        if is_unknown and misspelling_of(name.lower(), known):
            raise ValueError(f"{key} cannot be {name!r}; {suggest(name, known)}")
        is_other_name = key == "backend" and not matches_any(owner.name, [name])
        if is_other_name and sources.get(name.lower(), name) in own_sources:
            raise ValueError(f"backend cannot be {name!r}: give its own name, {owner.name!r}")


def _host_class(name: str, base: type[Backend]) -> type[Backend]:
    if not catalogue.is_known(name):
        others = (each for each in catalogue.sources() if each not in ("rocm", "cuda"))
        raise ValueError(f"run_on cannot be {name!r}; {suggest(name, others)}")
    try:
        if (backend := catalogue.load(name, base))._runs_on_the_host():
            return backend
    except BackendUnavailableError as error:
        raise ValueError(f"run_on cannot be {name!r}: {error}") from None
    raise ValueError(f"run_on cannot be {name!r}: it must be a usable backend on the host")


class RulesHosts:
    """Those that one backend's rules name in `run_on`. Making this checks the rules' names."""

    def __init__(self, owner: Backend, base: type[Backend]) -> None:
        self._owner = owner
        self._opened: dict[Ruling, Backend] = {}
        self._classes: dict[str, Callable[[Config], Backend]] = {}
        names_backends = any("backend" in rule or "run_on" in rule for rule in owner.config.rules)
        sources = catalogue.sources() if names_backends else {}  # listing plug-ins takes a while
        for number, rule in enumerate(owner.config.rules, 1):
            try:
                _check_names(rule, owner, sources)
                if "run_on" in rule and matches_any(owner.name, rule.get("backend", ["*"])):
                    self._classes[rule["run_on"]] = _host_class(rule["run_on"], base)
            except ValueError as error:
                raise ConfigError(f"rule {number}: {error}") from None
        # Where the list of backends has fallen back on the host's own, nothing needs copying.
        self.names: Collection[str] = {
            name for name, backend in self._classes.items() if backend is not type(owner)
        }

    def _host(self, ruling: Ruling) -> Backend:
        if ruling not in self._opened:
            # The general denials and limit are about the device's algorithms and memory.
            lifted = {"denied_algorithms": (), "scratch_limit": None, **ruling.changes}
            own = {"device": 0, "rules": (), "shipped_tuning": (), "log_commands": False}
            host = self._classes[str(ruling.run_on)](changed(ruling.config, **lifted, **own))
            host.tuning_store = self._owner.tuning_store
            host._shipped_tuning = self._owner._shipped_tuning
            self._opened.setdefault(ruling, host)
        return self._opened[ruling]

    def can_run(self, problem: Problem, ruling: Ruling) -> bool:
        return bool(self._host(ruling).runners(problem))

    def plan(self, problem: Problem, ruling: Ruling) -> Plan:
        if ruling.run_on is None:  # a backward pass that follows its forward pass
            return self._owner.plan_on_host(problem)
        return plan_on(self._host(ruling), problem, ruling)

    def close(self) -> None:
        while self._opened:
            self._opened.popitem()[1].close()
