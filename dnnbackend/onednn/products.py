"""Matrix products and linear layers, and the steps that follow any product."""

from collections.abc import Iterator
from typing import NamedTuple

from dnnbackend import Activation, Feature, Problem, Runner, TensorSpec, Trait, UnsupportedError
from dnnbackend.extend import Slot, place_of
from dnnbackend.onednn import activation
from dnnbackend.onednn.api import OneDnn
from dnnbackend.onednn.descriptors import Binary, PostOp, Sum
from dnnbackend.onednn.enums import Algorithm, Arg
from dnnbackend.onednn.runners import ANY_STRIDES, offer
from dnnbackend.onednn.schedule import Schedule, dense, packed
from dnnbackend.ops.linear import LinearProblem
from dnnbackend.ops.matmul import MatmulProblem

EPILOGUES = activation.ACTIVATIONS | {Feature.BIAS, Feature.SIDE_INPUT, Feature.IN_PLACE}


class Epilogue(NamedTuple):
    post_ops: list[PostOp]
    initial: Slot | None  # for `Schedule.run`


_NO_EPILOGUE = Epilogue([], None)


def _activation_of(problem: Problem) -> Activation:
    return getattr(problem, "activation", Activation("identity"))


def traits_of(problem: Problem) -> set[Trait]:
    """bfloat16's kernels take terms in pairs, and may pair the last with 0 times a neighbour."""
    spreading = {Trait.NON_FINITE} if problem.dtype == "bfloat16" else set()
    return spreading | activation.traits_of(_activation_of(problem))


def epilogue(problem: Problem, side: Slot | None, result: TensorSpec | None) -> Epilogue:
    """`result` is how the primitive will write its result, if that is known."""
    chain = activation.post_ops(_activation_of(problem))
    if side is None:
        return Epilogue([*chain], None)
    if side.spec == result and not problem.in_place:
        return Epilogue([Binary(Algorithm.BINARY_ADD, side), *chain], None)
    return Epilogue([Sum(), *chain], side)


def _matrices(slot: Slot, rank: int) -> Slot:
    """With this many axes. One that is broadcast gets the size 1, as oneDNN has no stride of 0."""
    slot = slot[(None,) * (rank - slot.ndim)]
    return slot[tuple(slice(None if step else 1) for step in slot.strides[:-2])]


def multiply(
    schedule: Schedule,
    a: Slot,
    b: Slot,
    y: Slot,
    epilogue: Epilogue = _NO_EPILOGUE,
    bias: Slot | None = None,
) -> None:
    """`y = a @ b + bias`, and then the epilogue."""
    a, b, bias = _matrices(a, y.ndim), _matrices(b, y.ndim), bias and _matrices(bias, y.ndim)
    b_format = schedule.any(b) if b.source == schedule.constant else dense(b)
    formats = dense(a), b_format, bias and dense(bias), packed(y)
    description = schedule.describe("matmul", *formats, post_ops=epilogue.post_ops)
    reads = {Arg.SRC: a, Arg.WEIGHTS: b, Arg.BIAS: bias}
    schedule.run(description, reads, {Arg.DST: y}, epilogue.initial)


def multiply_rows(schedule: Schedule, problem: Problem, w: Slot, axis: int) -> None:
    """A linear layer with the matrix `w`, along one axis of x, y and any side input."""

    def rows(name: str) -> Slot:
        slot = schedule[name]
        slot = slot.permute(sorted(range(slot.ndim), key=lambda each: each == axis % slot.ndim))
        return schedule.reshaped(slot, (-1, slot.shape[-1]), may_copy=name != "y")

    x, y, side = rows("x"), rows("y"), schedule.get("side_input") and rows("side_input")
    last = epilogue(problem, side, packed(y).spec)
    multiply(schedule, x, w.permute((1, 0)), y, last, schedule.get("bias"))


def _matmul(schedule: Schedule, problem: MatmulProblem) -> None:
    a, b, y = schedule["a"], schedule["b"], schedule["y"]
    if y.strides[-2] == 1 and min(y.shape[-2:]) > 1:  # oneDNN writes only rows
        order = *range(y.ndim - 2), y.ndim - 1, y.ndim - 2
        a, b, y = (_matrices(each, y.ndim).permute(order) for each in (b, a, y))
    multiply(schedule, a, b, y, Epilogue([Sum()], y) if problem.accumulate else _NO_EPILOGUE)


def _linear(schedule: Schedule, problem: LinearProblem) -> None:
    if not problem.w.size:
        raise UnsupportedError("oneDNN has no product without terms")
    multiply_rows(schedule, problem, schedule["w"], -1)


def matmul_runners(library: OneDnn, problem: MatmulProblem) -> Iterator[Runner]:
    handles = ANY_STRIDES | {Feature.BROADCAST, "accumulate_product", "wide_result"}
    return offer(library, "onednn", problem, _matmul, handles, packs="b", traits=traits_of(problem))


def linear_runners(library: OneDnn, problem: LinearProblem) -> Iterator[Runner]:
    if problem.output_names == ("y",):
        handles, traits = ANY_STRIDES | EPILOGUES, traits_of(problem)
        yield from offer(library, "onednn", problem, _linear, handles, packs="w", traits=traits)
    if has_products(library, problem):
        yield place_of("unfused")


def has_products(library: OneDnn, problem: Problem) -> bool:
    """Whether a lowering to products would run in oneDNN, given this CPU and the problem's type."""
    matrix = TensorSpec((16, 16), problem.dtype)
    return any(matmul_runners(library, MatmulProblem(a=matrix, b=matrix, y=matrix)))
