"""The rewrites of a program, in order. Each takes a listing and its target, and gives another."""

from collections.abc import Callable

from dnnbackend.programs.listing import Listing
from dnnbackend.programs.passes.dead_steps import drop_dead_steps
from dnnbackend.programs.passes.renaming import rename_overwritten
from dnnbackend.programs.target import Target

PASSES: tuple[Callable[[Listing, Target], Listing], ...] = (
    rename_overwritten,
    drop_dead_steps,
)
