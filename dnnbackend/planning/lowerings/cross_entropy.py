"""Cross-entropy from softmax, reductions and elementwise steps.

No such step can index or choose, so a label becomes a row of zeros with a 1 at its class.
"""

from collections.abc import Sequence

import numpy

from dnnbackend.ops.cross_entropy import SMOOTHING, CrossEntropyProblem
from dnnbackend.ops.features import BASE_FEATURES
from dnnbackend.ops.softmax import softmax
from dnnbackend.planning.lowerings.lowering import Lowering
from dnnbackend.planning.lowerings.recipe import Recipe
from dnnbackend.planning.lowerings.terms import Term, blank, load, reduced, store
from dnnbackend.planning.steps import Slot
from dnnbackend.runtime.dtypes import FLOAT32_INTEGERS, int16, int64, uint8


def decomposed_cross_entropy(problem: CrossEntropyProblem, recipe: Recipe) -> bool:
    classes, smoothing = problem.logits.shape[1], problem.smoothing
    if classes > FLOAT32_INTEGERS:  # the classes are counted in floats
        return False
    logs = load(recipe, "logits")
    recipe.run(softmax(logs.slot.spec, 1, log=True), {"x": logs.slot, "y": logs.slot})
    # Labels are read byte by byte. A float cannot tell all of them apart, and int64 may be missing.
    digits = load(recipe, recipe["labels"][:, None].pieces(uint8))
    is_label, counts = _one_hot(problem, digits), _counts(problem, digits)
    matches = reduced("sum", is_label, 1)
    weight = matches / matches  # NaN for a label that is out of range
    if problem.kind == "backward":
        weight *= load(recipe, "dloss", weight.slot.shape)

    gradient = logs.then("exp")
    gradient -= is_label * (1 - smoothing)
    if smoothing:
        gradient -= smoothing / classes
    gradient *= weight
    store("gradient", _kept(gradient, counts))
    if problem.kind == "forward":
        spread = reduced("mean", logs, 1) * smoothing if smoothing else 0.0
        loss = reduced("sum", _kept(logs, is_label), 1) * (smoothing - 1) - spread
        store("loss", _kept(loss * weight, counts))
    return True


def _one_hot(problem: CrossEntropyProblem, digits: Term) -> Term:
    """`relu(1 - abs(index - label))`. Read without its sign, a negative label is beyond all."""
    recipe, shape = digits.recipe, problem.logits.shape
    places = _vector(recipe, [256.0**place for place in range(digits.slot.shape[-1])])
    labels = reduced("sum", digits * places, -1, keepdims=False)
    indices = _indices(recipe, shape[1]).reshape((-1, *[1] * (len(shape) - 2)))
    ones = recipe.elementwise("subtract", indices, labels.slot, blank(recipe, shape))
    recipe.activate(ones, ones, "abs")
    recipe.elementwise("subtract", 1.0, ones, ones)
    return Term(recipe, recipe.activate(ones, ones, "relu"))


def _counts(problem: CrossEntropyProblem, digits: Term) -> Term:
    """0 where the label is the ignored one, and 1 elsewhere."""
    recipe, dtype = digits.recipe, problem.labels.dtype
    if not numpy.iinfo(dtype).min <= problem.ignore <= numpy.iinfo(dtype).max:
        return _vector(recipe, [1])
    ignore = _vector(recipe, problem.ignore.to_bytes(dtype.itemsize, "little", signed=True))
    return reduced("sum", (digits - ignore).then("abs"), -1, keepdims=False).combine("min", 1.0)


def _kept(x: Term, mask: Term) -> Term:
    """Zeroes `x` where the mask is 0. It multiplies the bits, since NaN or -inf times 0 is NaN."""
    recipe, bits = x.recipe, x.slot.pieces(int16)
    pieces = load(recipe, bits)
    pieces *= Term(recipe, mask.slot[..., None])
    recipe.copy(pieces.slot, bits)
    return x


def _vector(recipe: Recipe, values: Sequence[float]) -> Term:
    vector = blank(recipe, (len(values),))
    for at, value in enumerate(values):
        recipe.fill(vector[at], value)
    return Term(recipe, vector)


def _indices(recipe: Recipe, count: int) -> Slot:
    """0, 1, 2 and so on. Each step doubles the part that is done."""
    indices, done = blank(recipe, (count,)), 1
    recipe.fill(indices[:1], 0)
    while more := min(done, count - done):
        recipe.elementwise("add", indices[:more], float(done), indices[done : done + more])
        done += more
    return indices


_HANDLES = BASE_FEATURES | {SMOOTHING, str(int64)}

DECOMPOSED = Lowering("decomposed", CrossEntropyProblem, decomposed_cross_entropy, _HANDLES)
