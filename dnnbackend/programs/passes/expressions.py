"""Pointwise steps as expressions over slots, which can be joined and then stated as one step."""

from collections.abc import Mapping, Sequence
from typing import Self

import attrs

from dnnbackend.locks import cached_property
from dnnbackend.ops.activation import Activation, ActivationProblem
from dnnbackend.ops.batch_norm import BatchNormProblem
from dnnbackend.ops.chain import COPY, INVERSE_ROOT, NUMBERS, ChainProblem, Formula, Link
from dnnbackend.ops.composite import BIAS_ADD
from dnnbackend.ops.tensor import FILL, NUMBER, TRANSFORM, ElementwiseProblem
from dnnbackend.planning.steps import Slot, Step
from dnnbackend.programs.listing import Listing
from dnnbackend.programs.passes.followers import POINTWISE, broadcastable
from dnnbackend.programs.target import Target
from dnnbackend.programs.views import memory_order
from dnnbackend.runtime.dtypes import DType, accumulator, float32, int64
from dnnbackend.runtime.spec import TensorSpec

_LEAST_TILED_SIZE = 1 << 14
_LEAST_TILED_STRIDE = 16


@attrs.frozen(eq=False)
class Node:
    """A `Link`, with its arguments themselves in place of their names."""

    function: Activation | str
    arguments: tuple["Node | Slot | float", ...]
    rounding: str | None = None


Term = Node | Slot | float


@attrs.frozen(slots=False, eq=False)
class Expression:
    """What to store in each of some slots. All its slots have one shape. It loads first."""

    stores: Mapping[Slot, Node]

    @cached_property
    def nodes(self) -> list[Node]:
        """Each comes after its arguments."""
        found: dict[Node, None] = {}

        def visit(term: Term) -> None:
            if isinstance(term, Node) and term not in found:
                for argument in term.arguments:
                    visit(argument)
                found[term] = None

        for node in self.stores.values():
            visit(node)
        return list(found)

    @cached_property
    def loads(self) -> list[Slot]:
        terms = (term for node in self.nodes for term in node.arguments)
        return list(dict.fromkeys(term for term in terms if isinstance(term, Slot)))

    def loading(self, terms: Mapping[Slot, Term]) -> Self:
        """The same, with these in place of some of its loads."""
        new: dict[Term, Term] = dict(terms.items())
        nodes = {}
        for node in self.nodes:
            arguments = tuple(new.get(term, term) for term in node.arguments)
            new[node] = nodes[node] = Node(node.function, arguments, node.rounding)
        return type(self)({slot: nodes[node] for slot, node in self.stores.items()})

    def as_step(self, parts: Sequence[Step] = ()) -> Step:
        """`parts` are the steps whose work it does."""
        names: dict[Term, str] = {slot: f"x{at}" for at, slot in enumerate(self.loads)}
        names |= {node: f"v{at}" for at, node in enumerate(self.nodes)}
        numbers: list[float] = []

        def name(term: Term) -> str:
            if isinstance(term, Node | Slot):
                return names[term]
            numbers.append(term)
            return f"n{len(numbers) - 1}"

        links = [Link(n.function, tuple(map(name, n.arguments)), n.rounding) for n in self.nodes]
        inputs = tuple(slot.dtype.name for slot in self.loads)
        outputs = tuple(names[node] for node in self.stores.values())
        formula = Formula(inputs, len(numbers), tuple(links), outputs)
        return _chain_step(formula, self.loads, list(self.stores), numbers, parts)


def _chain_step(
    formula: Formula,
    xs: Sequence[Slot],
    ys: Sequence[Slot],
    numbers: Sequence[float],
    parts: Sequence[Step],
) -> Step:
    problem = ChainProblem(
        formula=formula, xs=tuple(x.spec for x in xs), ys=tuple(y.spec for y in ys)
    )
    slots = dict(zip(problem.operands, [*xs, *ys], strict=True))
    replaces = tuple(name for part in parts for name in part.replaces)
    return Step(problem, slots, {NUMBERS: tuple(numbers)}, replaces=replaces)


def formula_of(chain: Step) -> Formula:
    assert isinstance(chain.problem, ChainProblem)
    return chain.problem.formula


def bundled(chains: Sequence[Step], parts: Sequence[Step]) -> Step:
    """Independent chains with one formula, as one step that does the work of `parts`."""
    xs = [slot for chain in chains for slot in chain.reads]
    ys = [slot for chain in chains for slot in chain.writes]
    numbers = [number for chain in chains for number in chain.values[NUMBERS]]
    return _chain_step(formula_of(chains[0]), xs, ys, numbers, parts)


def kind_of(step: Step, listing: Listing) -> tuple[bool, DType]:
    """What the steps of one chain share, as a kernel computes in one type."""
    if isinstance(step.problem, ChainProblem):
        return listing.is_fixed(step), step.problem.formula.accumulator
    return listing.is_fixed(step), accumulator(*(slot.dtype for slot in step.slots.values()))


def movable_expressions(listing: Listing, target: Target) -> dict[int, Expression]:
    """Those of the steps that may join others, by position. Freezing sees to its own steps."""
    return {
        at: expression
        for at, step in enumerate(listing.steps if runs_chains(target) else ())
        if not (target.is_frozen and listing.is_fixed(step)) and (expression := expression_of(step))
    }


def runs_chains(target: Target) -> bool:
    """A quick answer for the backends that run none at all."""
    spec, copy = TensorSpec((1,), float32), Link(COPY, ("x0",), "float32")
    formula = Formula(("float32",), 0, (copy,), ("v0",))
    return target.planner.has_own_runner(ChainProblem(formula=formula, xs=(spec,), ys=(spec,)))


def is_crosswise(x: Slot, y: Slot) -> bool:
    """Whether `x` is read far apart in the order of `y`, so that it is best copied in tiles."""
    if x.size < _LEAST_TILED_SIZE or x.spec.overlaps_itself():
        return False
    innermost = next(axis for axis in reversed(memory_order(y.spec)) if y.shape[axis] > 1)
    return abs(x.strides[innermost]) >= _LEAST_TILED_STRIDE


def expression_of(step: Step) -> Expression | None:
    """None for a step that cannot be part of a chain, or that is faster alone."""
    problem = step.problem
    if isinstance(problem, ChainProblem) and problem.members == 1:
        return _read_back(step)
    if problem.op not in (*POINTWISE, FILL) or problem.is_empty or step.algorithm:
        return None
    if any(slot.dtype == int64 for slot in step.slots.values()):  # no float has all its digits
        return None
    y = step.slots["y"]
    slots = {name: slot.broadcast_to(y.shape) for name, slot in broadcastable(step).items()}
    if problem.op is TRANSFORM and is_crosswise(slots["x"], y):
        return None
    return Expression({y: attrs.evolve(_result(step, slots), rounding=y.dtype.name)})


def _read_back(chain: Step) -> Expression:
    formula = formula_of(chain)
    terms: dict[str, Term] = {f"x{at}": slot for at, slot in enumerate(chain.reads)}
    terms |= {f"n{at}": number for at, number in enumerate(chain.values[NUMBERS])}
    nodes = {}
    for at, link in enumerate(formula.links):
        arguments = tuple(terms[name] for name in link.arguments)
        terms[f"v{at}"] = nodes[f"v{at}"] = Node(link.function, arguments, link.rounding)
    return Expression({y: nodes[v] for y, v in zip(chain.writes, formula.outputs, strict=True)})


def _result(step: Step, slots: Mapping[str, Slot]) -> Node:
    problem, values = step.problem, step.values

    def scaled(name: str, scale: str) -> Term:
        if name not in slots:
            return float(values[NUMBER])
        x, factor = slots[name], float(values[scale])
        return x if factor == 1 else Node("multiply", (factor, x))

    if isinstance(problem, ElementwiseProblem):
        return Node(problem.operation.value, (scaled("a", "a_scale"), scaled("b", "b_scale")))
    if isinstance(problem, ActivationProblem):
        return Node(problem.activation, (slots["x"],))
    if isinstance(problem, BatchNormProblem):
        return _normalised(problem, slots)
    if problem.op is BIAS_ADD:
        return Node("add", (slots["x"], slots["bias"]))
    if problem.op is FILL:
        return Node(COPY, (float(values["value"]),))
    return Node("multiply", (slots["x"], float(values["scale"])))  # one form, scaled or not


def _normalised(problem: BatchNormProblem, slots: Mapping[str, Slot]) -> Node:
    inverse = Node(INVERSE_ROOT, (Node("add", (slots["variance"], problem.epsilon)),))
    centred = Node("subtract", (slots["x"], slots["mean"]))
    y = Node("multiply", (centred, Node("multiply", (slots["scale"], inverse))))
    y = Node("add", (y, slots["offset"]))
    if "side_input" in slots:
        y = Node("add", (y, slots["side_input"]))
    return Node(problem.activation, (y,)) if problem.activation else y
