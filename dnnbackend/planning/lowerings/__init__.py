"""Ways to solve a problem through other problems on the same device."""

from collections.abc import Iterator
from functools import cache, partial

import attrs

from dnnbackend.arguments import as_instance
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.problem import Problem
from dnnbackend.planning.lowerings.lowering import Lowering
from dnnbackend.planning.lowerings.recipe import Recipe
from dnnbackend.planning.lowerings.stages import EMPTY as EMPTY
from dnnbackend.planning.lowerings.stages import STAGES

_registered: dict[str, Lowering] = {}


def _checked_build(lowering: Lowering, problem: Problem, recipe: Recipe) -> bool:
    """Catches the mistakes that would silently drop a lowering, or leave an output unwritten."""
    applies = lowering.build(problem, recipe)
    if not isinstance(applies, bool):
        raise InvalidArgumentError(f"the build of {lowering.name} must return True or False")
    written = {s.slots[name].source for s in recipe.steps for name in s.problem.output_names}
    if applies and (unwritten := set(problem.output_names) - written):
        raise InvalidArgumentError(f"no step of {lowering.name} writes {min(unwritten)}")
    return applies


def register_lowering(lowering: Lowering) -> Lowering:
    """Offers a lowering to every backend in this process, and returns it.

    It ranks after a backend's own runners, and before the built-in lowerings. Register it before
    its problems are first planned, since backends cache their plans.

    Raises:
        InvalidArgumentError: Its name is taken.
    """
    name = as_instance("lowering", lowering, Lowering).name
    taken = [EMPTY, *(each for stage in STAGES for each in stage)]
    earlier = _registered.get(name)
    is_reload = earlier is not None and repr(earlier.problem) == repr(lowering.problem)
    if any(each.name == name for each in taken) or (earlier and not is_reload):
        raise InvalidArgumentError(f"a lowering named {name!r} already exists")
    # It belongs to no stage, so it must exclude itself for lowering to end.
    _registered[name] = attrs.evolve(
        lowering, build=partial(_checked_build, lowering), excludes=(name, *lowering.excludes)
    )
    return lowering


def lowering_names() -> list[str]:
    return [*_registered, *(each.name for stage in STAGES for each in stage)]


@cache
def _built_in(problem: type[Problem]) -> tuple[tuple[Lowering, int], ...]:
    """Those for a class of problems, each with the stage after its own."""
    staged = ((each, after) for after, stage in enumerate(STAGES, 1) for each in stage)
    return tuple((each, after) for each, after in staged if issubclass(problem, each.problem))


def lowerings_for(problem: Problem, first_stage: int) -> Iterator[tuple[Lowering, int]]:
    """Those for the problem's class, best first, each with the first stage for its own steps."""
    registered = [each for each in _registered.values() if isinstance(problem, each.problem)]
    yield from ((each, first_stage) for each in registered)
    yield from ((each, after) for each, after in _built_in(type(problem)) if after > first_stage)
