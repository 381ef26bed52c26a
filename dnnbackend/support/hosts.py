"""The backends on the host that another one hands problems to, by a rule or as a fallback."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from dnnbackend.arguments import misspelling_of, suggest
from dnnbackend.config import Config, changed
from dnnbackend.config.rules import Rule, matches_any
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
    names = []
    if problem.op.reserve or (ruling and ruling.algorithms):
        # Avoid runners that keep a reserve: it would be in the device's memory.
        names = [each.name for each in host.runners(problem) if not each.reserve_bytes]
    preferred = sorted(filter(ruling.prefers, names), key=ruling.rank_of) if ruling else []
    choices = preferred or (names if problem.op.reserve else [])
    return host.plan(problem, algorithm=next(iter(choices), None))


def _check_backend_condition(rule: Rule, own_name: str) -> None:
    """A name may be that of a plug-in which this node lacks, so only a misspelt one is an error."""
    for pattern in rule.get("backend", ()):
        known = [own_name, *catalogue.sources()]
        is_unknown = not any(matches_any(name, [pattern]) for name in known)
        if is_unknown and misspelling_of(pattern.lower(), known):
            raise ValueError(f"backend cannot be {pattern!r}; {suggest(pattern, known)}")


def _host_class(name: str, base: type[Backend]) -> type[Backend]:
    if not catalogue.is_known(name):
        raise ValueError(f"run_on cannot be {name!r}; {suggest(name, catalogue.sources())}")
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
        self._classes: dict[str, Callable[[Config], Backend]] = {}
        for number, rule in enumerate(owner.config.rules, 1):
            try:
                _check_backend_condition(rule, owner.name)
                if "run_on" in rule and matches_any(owner.name, rule.get("backend", ["*"])):
                    self._classes[rule["run_on"]] = _host_class(rule["run_on"], base)
            except ValueError as error:
                raise ConfigError(f"rule {number}: {error}") from None
        # Where the list of backends has fallen back on the host's own, nothing needs copying.
        self.names: Collection[str] = {
            name for name, backend in self._classes.items() if backend is not type(owner)
        }

    def plan(self, problem: Problem, ruling: Ruling) -> Plan:
        if ruling.run_on is None:  # a backward pass that follows its forward pass
            return self._owner.plan_on_host(problem)
        config = changed(ruling.config, device=0, rules=(), log_commands=False)
        return plan_on(open_host(self._classes[ruling.run_on], config), problem, ruling)
