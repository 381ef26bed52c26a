"""A fully connected layer or a dense convolution as `y = activation(x @ w.T + bias + side)`."""

import math
from collections.abc import Callable
from typing import Any

import attrs

from dnnbackend.cuda.tensor_cores.operands import INSTRUCTIONS
from dnnbackend.gpu.kernels.source import common_macros
from dnnbackend.ops.activation import IDENTITY, WITH_ANY_ACTIVATION, Activation
from dnnbackend.ops.convolution import ConvolutionBase
from dnnbackend.ops.features import Feature
from dnnbackend.ops.linear import LinearProblem
from dnnbackend.ops.problem import INDEX_LIMIT, Problem
from dnnbackend.ops.prologue import PrologueProblem
from dnnbackend.planning.shortcut import Addresses, AddressLaunch
from dnnbackend.runtime.dtypes import HALVES, float32
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.stream import Stream
from dnnbackend.runtime.views import reshaped_strides

HANDLES = {PrologueProblem.FAMILY} | WITH_ANY_ACTIVATION - {
    Feature.BATCH_NORM,
    Feature.PER_ACTIVATION,
    Feature.LARGE,
    Feature.SCALED,
    Feature.GROUPS,
}
ITEM_BYTES = 2


@attrs.frozen
class Prologue:
    """What happens to x first, as in `PrologueProblem`. By default, nothing."""

    has_norm: bool = False
    epsilon: float = 0.0
    activation: Activation = IDENTITY
    gate: TensorSpec | None = None  # with a row for each sample
    rows_per_sample: int = 1


@attrs.frozen
class Layer:
    """Its operands as matrices. `x` is None where its rows are the windows of an image."""

    problem: LinearProblem | ConvolutionBase
    x: TensorSpec | None
    w: TensorSpec
    y: TensorSpec
    side_input: TensorSpec | None
    prologue: Prologue

    @property
    def rows(self) -> int:
        return self.y.shape[0]

    @property
    def columns(self) -> int:
        return self.y.shape[1]

    @property
    def depth(self) -> int:
        return self.w.shape[1]

    @property
    def channels(self) -> int:
        """The depth of one tap. Where `x` is a matrix, there is only one."""
        return self.depth if self.x else self.problem.w.shape[1]

    @property
    def taps(self) -> int:
        return self.depth // self.channels

    @property
    def bias(self) -> TensorSpec | None:
        return self.problem.operands.get("bias")

    @property
    def activation(self) -> Activation:
        return getattr(self.problem, "activation", IDENTITY)

    @property
    def macros(self) -> dict[str, Any]:
        dtype = self.problem.dtype
        return {
            **common_macros(self.problem.operands.values()),
            "T": dtype,
            "SUM": float32,
            "MMA": f'"mma.sync.aligned.{INSTRUCTIONS[dtype]}"',
            "ACTIVATION": self.activation.mode.name,
        }

    def launch(self, run: Callable[..., None], *more_roles: str) -> AddressLaunch:
        """`run` takes the stream, then the address or 0 of x, w, y, bias, side input and more."""
        roles = "x", "w", "y", "bias", "side_input", *more_roles
        names = ["scratch", *self.problem.operands]
        places = [names.index(role) if role in names else None for role in roles]

        def enqueue(stream: Stream, addresses: Addresses) -> None:
            run(stream, *[addresses[at] if at else 0 for at in places])

        return AddressLaunch(self.problem, enqueue)


def _matrix(spec: TensorSpec, axis: int, rows: int) -> TensorSpec | None:
    """The spec with `axis` moved to the end and then reshaped, if its strides allow that."""
    order = sorted(range(spec.rank), key=lambda each: each == axis % spec.rank)
    moved = TensorSpec([spec.shape[i] for i in order], spec.dtype, [spec.strides[i] for i in order])
    shape = rows, spec.size // rows
    strides = reshaped_strides(moved, shape)
    if strides is None:
        return None
    pitch = strides[0] if rows > 1 else shape[1]
    return TensorSpec(shape, spec.dtype, (pitch, strides[1]), spec.aligned)


def _prologue(problem: Problem) -> Prologue:
    if not isinstance(problem, PrologueProblem):
        return Prologue()
    gate = problem.gate and _matrix(problem.gate, 1, problem.gate.shape[0])
    epsilon, pixels = float(problem.x_epsilon or 0), math.prod(problem.y.shape[2:])
    return Prologue(problem.x_scale is not None, epsilon, problem.x_activation, gate, pixels)


def as_layer(problem: LinearProblem | ConvolutionBase) -> Layer | None:
    """None unless it is a forward pass of 16-bit data whose result is one matrix."""
    counts = [count for spec in problem.operands.values() for count in (spec.span, spec.size)]
    if not (
        problem.output_names == ("y",)
        and problem.dtype in HALVES
        and problem.features <= HANDLES
        and problem.w.size
        and max(counts) < INDEX_LIMIT // 2
    ):
        return None
    axis, is_matrix = -1, True
    if isinstance(problem, ConvolutionBase):
        window = problem.w.shape[2:]
        if math.prod(window) > 1 and problem.conv.flip_filter:
            return None
        is_pointwise = math.prod(window) == 1 and Feature.STRIDE not in problem.features
        is_whole_image = window == problem.x.shape[2:]
        axis = 1
        is_matrix = (is_pointwise or is_whole_image) and Feature.PADDING not in problem.features
    columns, side = problem.w.shape[0], problem.operands.get("side_input")
    rows = problem.y.size // columns
    x = _matrix(problem.x, axis, rows) if is_matrix else None
    w, y = _matrix(problem.w, axis, columns), _matrix(problem.y, axis, rows)
    side_matrix = side and _matrix(side, axis, rows)
    if w is None or y is None or (side and not side_matrix):
        return None
    return Layer(problem, x, w, y, side_matrix, _prologue(problem))


def activation_fields(activation: Activation) -> list[float]:
    return [activation.alpha, activation.beta, activation.gamma]


def is_in_pieces(spec: TensorSpec) -> bool:
    """Whether a matrix's rows are whole, aligned pieces of 16 bytes."""
    pitch, step = spec.strides
    return spec.aligned and step == 1 and pitch > 0 and pitch % 8 == 0 and spec.shape[1] % 8 == 0
