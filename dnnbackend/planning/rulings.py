"""Applies the configuration's rules to problems, and to the steps of their lowerings."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import attrs

from dnnbackend.config import Config, changed
from dnnbackend.config.rules import first_match, matches_any
from dnnbackend.ops.problem import Problem


def lower_limit(a: int | None, b: int | None) -> int | None:
    return b if a is None else a if b is None else min(a, b)


def _both(a: tuple[str, ...], b: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(a + b))


# The settings that a rule may change, and how the values of a step's rule and its lowering's join.
_STRICTER: dict[str, Callable[[Any, Any], Any]] = {
    "denied_algorithms": _both,
    "algorithm_mode": lambda a, b: a if a == b else "immediate",
    "scratch_limit": lower_limit,
    "allow_tf32": min,
}


@attrs.frozen(eq=False)
class Ruling:
    """What the rules say of one problem."""

    config: Config  # with `changes` made
    changes: Mapping[str, Any] = {}  # by its own rule, and by those of the lowerings above it
    rule: Mapping[str, Any] = {}  # its own
    number: int = 0  # of that rule, counted from 1
    run_on: str | None = None  # the rule's, unless that is the backend itself
    stays: bool = False  # an outer problem stayed on the device despite `run_on`, so its steps do

    @property
    def algorithms(self) -> tuple[str, ...]:
        """The patterns of the algorithms that it prefers."""
        return tuple(self.rule.get("algorithm", ()))

    def prefers(self, algorithm: str) -> bool:
        return matches_any(algorithm, self.algorithms)

    def rank_of(self, algorithm: str) -> int:
        """A sort key: the position of the first pattern that matches."""
        matched = (at for at, each in enumerate(self.algorithms) if matches_any(algorithm, [each]))
        return next(matched, len(self.algorithms))


class Rulings:
    """One backend's. Equal rulings are one object, since they are part of the plan cache's keys."""

    def __init__(self, config: Config, backend: str, other_hosts: Collection[str]) -> None:
        self._config, self._backend, self._other_hosts = config, backend, other_hosts
        self.none = Ruling(config)
        self._made: dict[object, Ruling] = {(0, False, frozenset()): self.none}

    def of(self, problem: Problem, outer: Ruling) -> Ruling:
        """`outer` is that of the lowering whose step this is, or else `none`."""
        number = first_match(self._config.rules, problem, self._backend)
        rule = self._config.rules[number - 1] if number else self.none.rule
        changes = dict(outer.changes)
        for name in rule.keys() & _STRICTER.keys():
            changes[name] = _STRICTER[name](changes.get(name, rule[name]), rule[name])
        stays = outer.stays or bool(outer.run_on)
        if (key := (number, stays, frozenset(changes.items()))) not in self._made:
            is_sent = not stays and rule.get("run_on") in self._other_hosts
            run_on = rule["run_on"] if is_sent else None
            ruling = Ruling(self._changed(changes), changes, rule, number, run_on, stays)
            self._made.setdefault(key, ruling)
        return self._made[key]

    def _changed(self, changes: Mapping[str, Any]) -> Config:
        if not changes:
            return self._config
        # A rule adds to the general denials: an algorithm may be denied as it must never run.
        denied = _both(self._config.denied_algorithms, changes.get("denied_algorithms", ()))
        return changed(self._config, **{**changes, "denied_algorithms": denied}, rules=())
