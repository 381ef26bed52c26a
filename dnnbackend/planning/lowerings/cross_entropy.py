"""Cross-entropy from softmax, reductions and elementwise steps.

No such step can index or choose, so a label becomes a row of zeros with a 1 at its class.
"""

from collections.abc import Iterator, Sequence

import numpy

from dnnbackend.ops.cross_entropy import SMOOTHING, CrossEntropyProblem
from dnnbackend.ops.features import BASE_FEATURES
from dnnbackend.ops.softmax import softmax
from dnnbackend.planning.lowerings.lowering import Lowering
from dnnbackend.planning.lowerings.recipe import Recipe
from dnnbackend.planning.lowerings.terms import Term, blank, counting, load, reduced, store
from dnnbackend.planning.steps import Slot
from dnnbackend.runtime.dtypes import FLOAT32_INTEGERS, int16, int64, uint8
from dnnbackend.runtime.spec import Shape

_MOST_BLOCKS = 16  # the steps on a block need about this many float32 copies of it
_SMALLEST_BLOCK = 2**20  # in elements


def decomposed_cross_entropy(problem: CrossEntropyProblem, recipe: Recipe) -> bool:
    if problem.logits.shape[1] > FLOAT32_INTEGERS:  # the classes are counted in floats
        return False
    whole = recipe.operands
    for block in list(_blocks(problem, recipe)):
        recipe.operands = block
        _one_block(problem, recipe)
    recipe.operands = whole
    return True


def _blocks(problem: CrossEntropyProblem, recipe: Recipe) -> Iterator[dict[str, Slot]]:
    """The operands, cut along the longest axis of the labels."""
    length = max(problem.labels.shape)
    axis = problem.labels.shape.index(length)
    step = -(-length // min(_MOST_BLOCKS, -(-problem.logits.size // _SMALLEST_BLOCK)))
    for start in range(0, length, step):
        rows = (*[slice(None)] * axis, slice(start, start + step))
        with_classes = (rows[0], slice(None), *rows[1:])
        yield {
            name: slot[rows if name in problem.PARAMETERS else with_classes]
            for name, slot in recipe.operands.items()
        }


def _one_block(problem: CrossEntropyProblem, recipe: Recipe) -> None:
    classes, smoothing = problem.logits.shape[1], problem.smoothing
    logs = load(recipe, "logits")
    recipe.run(softmax(logs.slot.spec, 1, log=True), {"x": logs.slot, "y": logs.slot})
    # Labels are read byte by byte. A float cannot tell all of them apart, and int64 may be missing.
    digits = load(recipe, recipe["labels"][:, None].pieces(uint8))
    is_label, counts = _one_hot(logs.slot.shape, digits), _counts(problem, digits)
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


def _one_hot(shape: Shape, digits: Term) -> Term:
    """`relu(1 - abs(index - label))`. Read without its sign, a negative label is beyond all."""
    recipe = digits.recipe
    places = _vector(recipe, [256.0**place for place in range(digits.slot.shape[-1])])
    labels = reduced("sum", digits * places, -1, keepdims=False)
    indices = counting(recipe, shape[1]).reshape((-1, *[1] * (len(shape) - 2)))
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


_HANDLES = BASE_FEATURES | {SMOOTHING, str(int64)}

DECOMPOSED = Lowering("decomposed", CrossEntropyProblem, decomposed_cross_entropy, _HANDLES)
