"""Layer norm and group norm from reductions and elementwise steps."""

from dnnbackend.ops.activation import WITH_ANY_ACTIVATION, Activation
from dnnbackend.ops.layer_norm import LAYER_NORM
from dnnbackend.ops.norm import SHARING_A_PARAMETER, WITHIN_GROUP, NormProblem
from dnnbackend.planning.lowerings.lowering import Lowering
from dnnbackend.planning.lowerings.recipe import Recipe
from dnnbackend.planning.lowerings.terms import Term, load, reduced, store


def decomposed_norm(problem: NormProblem, recipe: Recipe) -> bool:
    scale, offset = (
        load(recipe, name, problem.parameter_shape) if name in problem.operands else None
        for name in ("scale", "offset")
    )
    unit, inv_std = _normalised(problem, load(recipe, "x", problem.grouped_shape))
    if problem.kind == "backward":
        dy = load(recipe, "dy", problem.grouped_shape)
        if problem.activation:
            dy = _affine(load(recipe, unit.slot), scale, offset).gradient(problem.activation, dy)
        _backward(problem, dy, unit, inv_std, scale)
    else:
        y = _affine(unit, scale, offset)
        store("y", y.then(problem.activation) if problem.activation else y)
    return True


def _normalised(problem: NormProblem, x: Term) -> tuple[Term, Term]:
    """Writes over `x`, and also gives `inv_std`. It reads or writes any saved statistics."""

    def saved(name: str) -> Term | None:
        shape = *problem.grouped_shape[:2], 1, 1
        return load(x.recipe, name, shape) if name in problem.input_names else None

    if problem.is_centred:
        mean = saved("saved_mean") or reduced("mean", x, WITHIN_GROUP)
        x -= mean
        if problem.kind == "training":
            store("saved_mean", mean)
    inverse_root = Activation("power", alpha=problem.epsilon, gamma=-0.5)
    inv_std = saved("saved_inv_std") or reduced("mean", x * x, WITHIN_GROUP).then(inverse_root)
    if problem.kind == "training":
        store("saved_inv_std", inv_std)
    x *= inv_std
    return x, inv_std


def _affine(x: Term, scale: Term | None, offset: Term | None) -> Term:
    if scale:
        x *= scale
    if offset:
        x += offset
    return x


def _backward(
    problem: NormProblem, dy: Term, unit: Term, inv_std: Term, scale: Term | None
) -> None:
    if problem.offset:
        store("doffset", reduced("sum", dy, SHARING_A_PARAMETER))
    products = dy * unit
    if scale:
        store("dscale", reduced("sum", products, SHARING_A_PARAMETER))
        products *= scale
        dy *= scale
    if problem.is_centred:
        dy -= reduced("mean", dy, WITHIN_GROUP)
    unit *= reduced("mean", products, WITHIN_GROUP)
    dy -= unit
    dy *= inv_std
    store("dx", dy)


_HANDLES = WITH_ANY_ACTIVATION.union(LAYER_NORM.features)

DECOMPOSED = Lowering("decomposed", NormProblem, decomposed_norm, _HANDLES)
