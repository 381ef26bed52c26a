"""Activations, alone and as post-operations."""

from collections.abc import Iterator, Sequence

from dnnbackend import Activation, Feature, Runner, Trait, UnsupportedError
from dnnbackend.extend import Slot
from dnnbackend.onednn.api import OneDnn
from dnnbackend.onednn.descriptors import Binary, Eltwise
from dnnbackend.onednn.enums import Algorithm, Arg, Propagation
from dnnbackend.onednn.runners import ANY_STRIDES, offer
from dnnbackend.onednn.schedule import Schedule, dense
from dnnbackend.ops.activation import ActivationProblem

# The features of a problem with one of the activations that `post_ops` has.
ACTIVATIONS = frozenset(
    {Feature.ACTIVATION, "gelu", "gelu_tanh", "silu", "hard_sigmoid", "hard_swish"}
)

# oneDNN's own ReLU turns NaN into 0. This is x * clip(huge * x + 1, 0, 1), plus 0 to mend its sign.
_RELU = Eltwise(Algorithm.ELTWISE_HARDSWISH, 3e38, 1), Eltwise(Algorithm.ELTWISE_LINEAR, 1, 0)
_CLIPPING = "relu6", "clipped_relu", "band_pass", "hard_sigmoid"
_WITH_A_KINK = *_CLIPPING, "relu", "leaky_relu", "elu", "abs", "hard_swish"


def _eltwise(activation: Activation) -> Eltwise:
    """oneDNN's softplus, mish, log and power are too inexact, and its exp makes NaN infinite."""
    alpha = activation.alpha
    functions = {
        "relu": Eltwise(Algorithm.ELTWISE_RELU),
        "leaky_relu": Eltwise(Algorithm.ELTWISE_RELU, alpha),
        "elu": Eltwise(Algorithm.ELTWISE_ELU, alpha),
        "relu6": Eltwise(Algorithm.ELTWISE_CLIP_V2, 0, 6),
        "clipped_relu": Eltwise(Algorithm.ELTWISE_CLIP_V2, 0, alpha),
        "band_pass": Eltwise(Algorithm.ELTWISE_CLIP_V2, -alpha, alpha),
        "abs": Eltwise(Algorithm.ELTWISE_ABS),
        "sigmoid": Eltwise(Algorithm.ELTWISE_LOGISTIC),
        "gelu": Eltwise(Algorithm.ELTWISE_GELU_ERF),
        "gelu_tanh": Eltwise(Algorithm.ELTWISE_GELU_TANH),
        "silu": Eltwise(Algorithm.ELTWISE_SWISH, 1),
        "hard_sigmoid": Eltwise(Algorithm.ELTWISE_HARDSIGMOID, 1 / 6, 0.5),
        "hard_swish": Eltwise(Algorithm.ELTWISE_HARDSWISH, 1 / 6, 0.5),
    }
    if activation == Activation("tanh"):
        return Eltwise(Algorithm.ELTWISE_TANH)
    if activation.mode not in functions:
        raise UnsupportedError(f"oneDNN has no accurate {activation}")
    return functions[activation.mode]


def _is_relu(activation: Activation) -> bool:
    return activation in (Activation("relu"), Activation("leaky_relu", 0))


def post_ops(activation: Activation) -> Sequence[Eltwise]:
    if not activation:
        return ()
    return _RELU if _is_relu(activation) else [_eltwise(activation)]


def traits_of(activation: Activation) -> set[Trait]:
    """Of its `post_ops`. A clip loses NaN. ReLU makes NaN of -inf, and GELU of +inf."""
    deviates = _is_relu(activation) or activation.mode in (*_CLIPPING, "gelu")
    return {Trait.NON_FINITE} if deviates else set()


def own_traits(activation: Activation, is_backward: bool) -> set[Trait]:
    """Of `apply` or `differentiate`."""
    if not is_backward:
        return set() if _is_relu(activation) else traits_of(activation)
    # The slope at NaN is that of one side of a kink, and at a huge x it is NaN for gelu_tanh.
    return {Trait.NON_FINITE} if activation.mode in (*_WITH_A_KINK, "gelu_tanh") else set()


def apply(schedule: Schedule, activation: Activation, x: Slot, y: Slot) -> None:
    if _is_relu(activation):
        return _exact_relu(schedule, x, y)
    both, kind = dense(y), Propagation.FORWARD_INFERENCE
    algorithm, *parameters = _eltwise(activation)
    description = schedule.describe("eltwise_forward", kind, algorithm, both, both, *parameters)
    schedule.run(description, {Arg.SRC: x}, {Arg.DST: y})


def _exact_relu(schedule: Schedule, x: Slot, y: Slot) -> None:
    """max(relu(max(x, x)), x): the CPU's maximum gives its second operand if that is NaN."""
    maximum = Algorithm.BINARY_MAX
    if dense(x) != x:
        schedule.copy(x, x := schedule.temporary(x.spec.like()))
    chain = Eltwise(Algorithm.ELTWISE_RELU), Binary(maximum, x)
    description = schedule.describe("binary", maximum, x, x, x, post_ops=chain)
    schedule.run(description, {Arg.SRC: x, Arg.SRC_1: x}, {Arg.DST: y})


def differentiate(schedule: Schedule, activation: Activation, x: Slot, dy: Slot, dx: Slot) -> None:
    formats, kind = [dense(dx)] * 3, Propagation.FORWARD_TRAINING
    algorithm, *parameters = _eltwise(activation)
    forward = schedule.describe("eltwise_forward", kind, algorithm, *formats[:2], *parameters)
    description = schedule.describe("eltwise_backward", algorithm, *formats, *parameters, forward)
    schedule.run(description, {Arg.SRC: x, Arg.DIFF_DST: dy}, {Arg.DIFF_SRC: dx})


def _write(schedule: Schedule, problem: ActivationProblem) -> None:
    if problem.kind == "forward":
        return apply(schedule, problem.activation, schedule["x"], schedule["y"])
    differentiate(schedule, problem.activation, schedule["x"], schedule["dy"], schedule["dx"])


def runners(library: OneDnn, problem: ActivationProblem) -> Iterator[Runner]:
    if problem.kind == "forward" and problem.activation.mode in _CLIPPING:
        return  # NumPy's clip is nearly as fast, and keeps NaN
    handles = ANY_STRIDES | ACTIVATIONS | {Feature.IN_PLACE}
    traits = own_traits(problem.activation, problem.kind == "backward")
    yield from offer(library, "onednn", problem, _write, handles, traits=traits)
