from dnnbackend.planning.lowerings.lowering import Lowering

BEFORE_COPIES: tuple[Lowering, ...] = ()
AFTER_COPIES: tuple[Lowering, ...] = ()
