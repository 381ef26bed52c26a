"""What planning needs of a backend."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, Protocol, Self, TypeVar

from dnnbackend.config import Config
from dnnbackend.ops.problem import Problem
from dnnbackend.planning.plan import Plan
from dnnbackend.planning.rulings import Ruling
from dnnbackend.planning.runner import Call, Runner
from dnnbackend.planning.shipped import Shelf
from dnnbackend.planning.tuning_store import TuningStore
from dnnbackend.runtime.allocator import Allocator
from dnnbackend.runtime.device import Device
from dnnbackend.runtime.spec import Layout

_Result = TypeVar("_Result")


class Hosts(Protocol):
    """The other backends that rules send problems to."""

    @property
    def names(self) -> Collection[str]: ...

    def can_run(self, problem: Problem, ruling: Ruling) -> bool: ...

    def plan(self, problem: Problem, ruling: Ruling) -> Plan: ...


class Source(Protocol):
    config: Config
    device: Device
    allocator: Allocator
    tuning_store: TuningStore
    _shipped_tuning: tuple[Shelf, ...]

    @property
    def name(self) -> str: ...

    @property
    def version(self) -> str: ...

    @property
    def _rules_hosts(self) -> Hosts: ...

    def _open(self) -> object: ...

    def _with_rule_settings(self, config: Config) -> Self: ...

    def _for_planning(self, function: Callable[..., _Result]) -> Callable[..., _Result]: ...

    def offered_runners(self, problem: Problem) -> Iterable[Runner]: ...

    def preferred_layout(self, problem: Any) -> Layout | str | None: ...

    def search(self, problem: Problem, call: Call, exhaustive: bool) -> None: ...

    def plan_on_host(self, problem: Problem) -> Plan: ...
