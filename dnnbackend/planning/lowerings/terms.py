"""Formulas of elementwise steps and reductions, written with Python's operators, for a recipe."""

from __future__ import annotations

import attrs

from dnnbackend.ops.activation import Activation, ActivationLike, activate_backward
from dnnbackend.ops.reduce import reduce
from dnnbackend.planning.lowerings.recipe import Recipe, Scale
from dnnbackend.planning.steps import Slot
from dnnbackend.runtime.dtypes import accumulator
from dnnbackend.runtime.spec import Shape, TensorSpec


@attrs.frozen
class Term:
    """A slot's values. Each operation on it adds a step, which writes to a new temporary."""

    recipe: Recipe
    slot: Slot

    def _blank(self) -> Slot:
        return self.recipe.temporary(self.slot.spec.like())

    def scaled(self, scale: Scale) -> Term:
        if scale == 1:
            return self
        return Term(self.recipe, self.recipe.copy(self.slot, self._blank(), scale))

    def then(self, activation: ActivationLike) -> Term:
        return Term(self.recipe, self.recipe.activate(self.slot, self._blank(), activation))

    def gradient(self, activation: ActivationLike, dy: Term) -> Term:
        """`dy` times the activation's slope at these values."""
        slots = {"x": self.slot, "y": self.then(activation).slot, "dy": dy.slot}
        problem = activate_backward(self.slot.spec, self.slot.spec, self.slot.spec, activation)
        self.recipe.run(problem, {**slots, "dx": (dx := self._blank())})
        return Term(self.recipe, dx)

    def power(self, exponent: float, out: Slot | None = None) -> Term:
        power = Activation("power", -0.0, 1, exponent)  # adding 0 would turn -0 into 0
        y = self._blank() if out is None else out
        return Term(self.recipe, self.recipe.activate(self.slot, y, power))

    def combine(self, operation: str, other: Term | float) -> Term:
        """`other` broadcasts to this term, unless this has no axes."""
        y = other._blank() if isinstance(other, Term) and not self.slot.ndim else self._blank()
        b = other.slot if isinstance(other, Term) else other
        return Term(self.recipe, self.recipe.elementwise(operation, self.slot, b, y))

    def __add__(self, other: Term | float) -> Term:
        return self.combine("add", other)

    def __sub__(self, other: Term | float) -> Term:
        return self.combine("subtract", other)

    def __mul__(self, other: Term | float) -> Term:
        return self.combine("multiply", other) if isinstance(other, Term) else self.scaled(other)

    def __truediv__(self, other: Term) -> Term:
        return self.combine("divide", other)

    def _update(self, operation: str, other: Term | float) -> Term:
        """Augmented assignment writes over this term's own slot, to save scratch."""
        b = other.slot if isinstance(other, Term) else other
        self.recipe.elementwise(operation, self.slot, b, self.slot)
        return self

    def __iadd__(self, other: Term | float) -> Term:
        return self._update("add", other)

    def __isub__(self, other: Term | float) -> Term:
        return self._update("subtract", other)

    def __imul__(self, other: Term | float) -> Term:
        return self._update("multiply", other)

    def __itruediv__(self, other: Term) -> Term:
        return self._update("divide", other)


def blank(recipe: Recipe, shape: Shape) -> Slot:
    """A row-major temporary. It is float32 for 16-bit data, so that only results are rounded."""
    return recipe.temporary(TensorSpec(shape, accumulator(recipe.problem.dtype)))


def counting(recipe: Recipe, count: int) -> Slot:
    """0, 1, 2 and so on. Each step doubles the part that is done."""
    numbers, done = blank(recipe, (count,)), 1
    recipe.fill(numbers[:1], 0)
    while more := min(done, count - done):
        recipe.elementwise("add", numbers[:more], float(done), numbers[done : done + more])
        done += more
    return numbers


def load(recipe: Recipe, source: str | Slot, shape: Shape | None = None) -> Term:
    """A row-major copy of an operand or a slot, in any shape. Steps may write over it."""
    slot = recipe[source] if isinstance(source, str) else source
    copy = recipe.copy(slot, blank(recipe, slot.shape))
    return Term(recipe, copy if shape is None else copy.reshape(shape))


def store(name: str, x: Term, scale: float = 1.0) -> None:
    output = x.recipe[name]
    x.recipe.copy(x.slot.reshape(output.shape), output, scale)


def reduced(operation: str, x: Term, axes: int | tuple[int, ...], keepdims: bool = True) -> Term:
    step = reduce(x.slot.spec, operation, axes, keepdims)
    x.recipe.run(step, {"x": x.slot, "y": (y := blank(x.recipe, step.y.shape))})
    return Term(x.recipe, y)


def reduce_into(recipe: Recipe, operation: str, x: Slot, y: Slot) -> Slot:
    """Reduces over the axes along which `y` broadcasts to `x`. Their types may differ."""
    y = y[(None,) * (x.ndim - y.ndim)]
    axes = [axis for axis, size in enumerate(y.shape) if size != x.shape[axis]]
    if not axes:
        return recipe.copy(x, y)
    step = reduce(x.spec, operation, axes, keepdims=True)
    result = y if y.dtype == x.dtype else recipe.temporary(step.y)
    recipe.run(step, {"x": x, "y": result})
    return y if result is y else recipe.copy(result, y)
