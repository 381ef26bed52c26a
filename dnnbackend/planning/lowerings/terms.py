"""Elementwise formulas, written with Python's operators, as the steps of a recipe."""

from __future__ import annotations

import attrs

from dnnbackend.ops.activation import Activation, ActivationLike, activate_backward
from dnnbackend.planning.lowerings.recipe import Recipe, Scale
from dnnbackend.planning.steps import Slot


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

    def power(self, exponent: float) -> Term:
        return self.then(Activation("power", -0.0, 1, exponent))  # adding 0 would turn -0 into 0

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
