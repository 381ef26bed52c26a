"""A lowering as a value."""

from collections.abc import Callable, Iterable
from typing import Any

import attrs

from dnnbackend.arguments import abridged, as_function, as_instance, checked
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.features import BASE_FEATURES
from dnnbackend.ops.operation import as_features, as_names
from dnnbackend.ops.problem import Problem
from dnnbackend.planning.lowerings.recipe import Recipe


def _as_handles(name: str, features: Iterable[str] | None) -> frozenset[str] | None:
    return None if features is None else as_features(name, features)


@attrs.frozen
class Lowering:
    """A way to solve a problem through other problems, and so on every backend that has those.

    Attributes:
        name: Unique. It is the plan's `algorithm`.
        problem: The class of the problems that it is for, or a tuple of classes.
        build: Takes a problem and an empty `Recipe`. It adds the steps and returns True, or
            returns False where it does not apply.
        handles: The features that it gets right: by default, all of `Feature`. None means any,
            for a lowering that leaves every option to a step of the same operation.
        excludes: The lowerings that no step below it may use, since they would lead back to it.
        splits: Whether its steps are the separate parts of a fusion. If the device lacks only
            some of them, `host_fallback` sends only those to the host.
    """

    name: str
    problem: type[Problem] | tuple[type[Problem], ...]
    build: Callable[[Any, Recipe], bool]
    handles: Iterable[str] | None = checked(_as_handles, default=BASE_FEATURES)
    excludes: tuple[str, ...] = attrs.field(converter=as_names, default=(), kw_only=True)
    splits: bool = attrs.field(default=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        as_instance("name", self.name, str)
        classes = self.problem if isinstance(self.problem, tuple) else (self.problem,)
        if not all(isinstance(each, type) and issubclass(each, Problem) for each in classes):
            raise InvalidArgumentError(
                f"problem must be a subclass of Problem, not {abridged(self.problem)}"
            )
        as_function("build", self.build)
