"""The rewrites of a program, in order. Each takes a listing and its target, and gives another."""

from collections.abc import Callable

from dnnbackend.programs.listing import Listing
from dnnbackend.programs.passes.bundles import bundle_steps
from dnnbackend.programs.passes.chains import fuse_chains
from dnnbackend.programs.passes.common_steps import share_common_steps
from dnnbackend.programs.passes.concatenation import split_concatenations
from dnnbackend.programs.passes.copies import drop_copies, drop_plain_copies
from dnnbackend.programs.passes.dead_steps import drop_dead_steps
from dnnbackend.programs.passes.excitation import fuse_excitations
from dnnbackend.programs.passes.filters import repack_filters
from dnnbackend.programs.passes.folding import fold_scales
from dnnbackend.programs.passes.fusion import fuse_epilogues
from dnnbackend.programs.passes.layouts import choose_layouts
from dnnbackend.programs.passes.padding import fold_padding
from dnnbackend.programs.passes.prologues import fuse_prologues
from dnnbackend.programs.passes.renaming import rename_overwritten
from dnnbackend.programs.passes.siblings import merge_sibling_linears
from dnnbackend.programs.passes.slabs import cut_into_slabs
from dnnbackend.programs.passes.unread_rows import skip_unread_rows
from dnnbackend.programs.passes.widening import widen_parameters
from dnnbackend.programs.target import Target

PASSES: tuple[Callable[[Listing, Target], Listing], ...] = (
    rename_overwritten,
    drop_dead_steps,
    drop_plain_copies,
    share_common_steps,
    fold_padding,
    widen_parameters,
    choose_layouts,
    drop_plain_copies,
    fold_scales,
    repack_filters,
    fuse_excitations,
    fuse_epilogues,
    merge_sibling_linears,
    fuse_prologues,
    split_concatenations,
    drop_copies,
    skip_unread_rows,
    fuse_chains,
    cut_into_slabs,
    bundle_steps,
)
