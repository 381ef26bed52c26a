"""Recurrent networks, forward and backward."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol, Unpack, runtime_checkable

import attrs
import numpy

from dnnbackend.arguments import as_flag, as_instance
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.dropout import DropoutState
from dnnbackend.ops.features import Feature
from dnnbackend.ops.host_values import as_lengths, check_sequences
from dnnbackend.ops.methods import Methods, Operand, Options
from dnnbackend.ops.operation import Operation, register_operation
from dnnbackend.ops.problem import Axis, Problem, check_operand, refuse_others, required
from dnnbackend.ops.reserve import Origin, ReserveBase
from dnnbackend.ops.rnn_descriptor import RnnCell, RnnDescriptor
from dnnbackend.runtime.dtypes import Array
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.tensor import Tensor


@attrs.define(eq=False, repr=False)
class Reserve(ReserveBase):
    """What a training pass leaves for the backward pass. It may be used any number of times."""

    problem: "RnnProblem"
    lengths: Array
    dropout_state: DropoutState | None
    dropout_key: int = 0

    def begin(self, origin: Origin, memory: Tensor) -> None:
        """The dropout state advances only here, so that a refused call leaves it unchanged."""
        super().begin(origin, memory)
        if self.dropout_state is not None:
            self.dropout_key, self.dropout_state = self.dropout_state.advance(), None

    def __repr__(self) -> str:
        return f"<Reserve of {self.problem}>"


class RnnResult(NamedTuple):
    y: Tensor
    h: Tensor
    c: Tensor | None  # for an LSTM
    reserve: Reserve | None  # when training


class RnnGradients(NamedTuple):
    dx: Tensor
    dh0: Tensor
    dc0: Tensor | None
    dparams: Tensor


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class RnnProblem(Problem):
    """A runner finds int32 lengths in `call.lengths`, and a `Reserve` or None in `call.reserve`.

    Only the runner that wrote a reserve is chosen for its backward pass.
    """

    FAMILY = "rnn"
    VALUES = ("lengths", "reserve")

    x: TensorSpec
    params: TensorSpec
    y: TensorSpec
    h0: TensorSpec | None = None
    c0: TensorSpec | None = None
    h: TensorSpec | None = None
    c: TensorSpec | None = None
    dy: TensorSpec | None = None
    dh: TensorSpec | None = None
    dc: TensorSpec | None = None
    dx: TensorSpec | None = None
    dh0: TensorSpec | None = None
    dc0: TensorSpec | None = None
    dparams: TensorSpec | None = None
    rnn: RnnDescriptor
    origin: Origin | None = None

    empty_result = 0.0

    def independent_axes(self) -> Iterator[Axis]:
        """The batch, along with `lengths`. A dropout mask depends on the sample's position."""
        if not self.dropout:
            positions = {name: 1 for name, spec in self.operands.items() if spec.rank == 3}
            yield Axis(self.x.shape[1], positions, ("dparams",) if self.dparams else ())

    @property
    def required_origin(self) -> Origin | None:
        return self.origin

    @property
    def dropout(self) -> float:
        """The rate in force: it acts in training, between layers."""
        return self.rnn.dropout if self.kind != "inference" and self.rnn.num_layers > 1 else 0.0

    def own_features(self) -> Mapping[Feature, bool]:
        return {
            Feature.BIDIRECTIONAL: self.rnn.bidirectional,
            Feature.SKIP_INPUT: self.rnn.skip_input,
            Feature.PROJECTION: self.rnn.projection_size > 0,
            Feature.DROPOUT: self.dropout > 0,
        }

    @property
    def flops(self) -> int:
        steps, batch, _ = self.x.shape
        return (4 if self.kind == "backward" else 2) * steps * batch * self.params.size

    def host_state(self, values: Mapping[str, Any]) -> str | None:
        if values.get("has_lengths") or (values["lengths"] < self.x.shape[0]).any():
            return "lengths from the host"
        return "dropout, whose masks would never change" if self.dropout else None

    def sample_values(self) -> dict[str, Any]:
        """A reserve cannot be made up, so the caller must supply a backward pass's."""
        return {} if self.kind == "backward" else {"dropout_state": DropoutState(0)}

    def timing_values(self, given: Mapping[str, Any]) -> dict[str, Any]:
        values = super().timing_values(given)
        if isinstance(state := values.get("dropout_state"), DropoutState):
            values["dropout_state"] = state.clone()
        return values

    def launch_values(self, given: Mapping[str, Any]) -> dict[str, Any]:
        if self.kind == "backward":
            refuse_others(self, given, ("reserve",))
            reserve = as_instance("reserve", given.get("reserve"), Reserve)
            self.check_follows(reserve.problem)
            if reserve.origin != self.origin:
                raise InvalidArgumentError(f"reserve is from {reserve.origin}, not {self.origin}")
            return {"lengths": reserve.lengths, "reserve": reserve}
        refuse_others(self, given, ("lengths", "dropout_state"))
        steps, batch, _ = self.x.shape
        lengths, state = given.get("lengths"), given.get("dropout_state")
        if lengths is None:
            lengths = numpy.full(batch, steps, numpy.int32)
        else:
            lengths = as_lengths("lengths", lengths, batch, steps, "T")
        if state is not None:
            as_instance("dropout_state", state, DropoutState)
        elif self.dropout:
            raise InvalidArgumentError(
                "training with dropout needs dropout_state=support.dropout_state(seed)"
            )
        kept = Reserve(self, lengths, state) if self.kind == "training" else None
        has_lengths = given.get("lengths") is not None
        return {"lengths": lengths, "reserve": kept, "has_lengths": has_lengths}

    def check_follows(self, forward: "RnnProblem") -> None:
        """Checks that this backward pass was given the same arguments as its forward pass."""
        if forward.rnn != self.rnn:
            raise InvalidArgumentError(f"rnn differs from the forward pass's, {forward.rnn}")
        check_operand("x, as in the forward pass,", self.x, forward.x.shape, forward.dtype)
        for name in "h0", "c0":
            if (name in self.operands) != (name in forward.operands):
                raise InvalidArgumentError(f"{name} must be given exactly if the forward had it")


def _state_specs(x: TensorSpec, rnn: RnnDescriptor) -> tuple[TensorSpec, TensorSpec | None]:
    stack = rnn.num_layers * rnn.directions, x.shape[1]
    c = TensorSpec((*stack, rnn.hidden_size), x.dtype) if rnn.cell == RnnCell.LSTM else None
    return TensorSpec((*stack, rnn.state_size), x.dtype), c


def _check_state(name: str, given: TensorSpec | None, wanted: TensorSpec | None) -> None:
    if given is not None:
        if wanted is None:
            raise InvalidArgumentError(f"{name} is given, but only an lstm has a cell state")
        check_operand(name, given, wanted.shape, wanted.dtype)


def rnn_forward(
    x: TensorSpec | None,
    params: TensorSpec | None,
    h0: TensorSpec | None,
    c0: TensorSpec | None,
    rnn: RnnDescriptor,
    training: bool,
) -> RnnProblem:
    x, rnn = required("x", x), as_instance("rnn", rnn, RnnDescriptor)
    if x.rank != 3 or x.shape[2] != rnn.input_size or not x.shape[0]:
        raise InvalidArgumentError(
            f"x must be (T, N, {rnn.input_size}) with T at least 1, not {x.shape}"
        )
    check_sequences("x", x.shape)
    params = check_operand("params", params, (rnn.parameter_count,), x.dtype)
    h, c = _state_specs(x, rnn)
    _check_state("h0", h0, h)
    _check_state("c0", c0, c)
    kind = "training" if as_flag("training", training) else "inference"
    y = TensorSpec((*x.shape[:2], rnn.output_size), x.dtype)
    return RnnProblem(kind=kind, x=x, params=params, h0=h0, c0=c0, y=y, h=h, c=c, rnn=rnn)


def rnn_backward(
    x: TensorSpec | None,
    params: TensorSpec | None,
    h0: TensorSpec | None,
    c0: TensorSpec | None,
    y: TensorSpec | None,
    dy: TensorSpec | None,
    dh: TensorSpec | None,
    dc: TensorSpec | None,
    rnn: RnnDescriptor,
    origin: Origin | None,
) -> RnnProblem:
    forward = rnn_forward(x, params, h0, c0, rnn, True)
    _check_state("dh", dh, forward.h)
    _check_state("dc", dc, forward.c)
    return attrs.evolve(
        forward,
        kind="backward",
        y=check_operand("forward.y", y, forward.y.shape, forward.dtype),
        dy=check_operand("dy", dy, forward.y.shape, forward.dtype),
        dh=dh,
        dc=dc,
        h=None,
        c=None,
        dx=TensorSpec(forward.x.shape, forward.dtype),
        dh0=forward.h,
        dc0=forward.c,
        dparams=TensorSpec(forward.params.shape, forward.dtype),
        origin=origin,
    )


@runtime_checkable
class ForwardPlan(Protocol):
    """What `rnn_backward` needs of a `Plan`, which lies in a higher layer."""

    @property
    def problem(self) -> Problem: ...

    @property
    def origin(self) -> Origin: ...


class RnnMethods(Methods):
    def dropout_state(self, seed: int) -> DropoutState:
        """A new source of dropout masks for `rnn_forward`, from an integer seed."""
        return DropoutState(seed)

    def rnn_forward(
        self,
        x: Operand,
        params: Operand,
        rnn: RnnDescriptor,
        *,
        h0: Operand = None,
        c0: Operand = None,
        lengths: Any = None,
        training: bool = False,
        dropout_state: DropoutState | None = None,
        **options: Unpack[Options],
    ) -> RnnResult:
        """Runs a recurrent network over a batch of sequences.

        Args:
            x: `(T, N, rnn.input_size)`.
            params: The flat parameters, as from `rnn.pack`.
            rnn: The cell and the sizes.
            h0: The initial state, `(layers * directions, N, rnn.state_size)`. None means zeros.
            c0: An LSTM's initial cell state, `(layers * directions, N, rnn.hidden_size)`.
            lengths: Each sample's steps, as host integers in any order. None means T for all.
            training: Whether to apply dropout, and keep a reserve for `rnn_backward`.
            dropout_state: Needed for training with dropout. The call advances it.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y`, `(T, N, rnn.output_size)`; the final states `h` and `c`; and `reserve`. `c` is None
            except for an LSTM, and `reserve` except in training.

        Raises:
            InvalidArgumentError: A shape, type or length does not fit `rnn`.
            UnsupportedError: This backend cannot run the call.
        """
        inputs, values = (x, params, h0, c0), {"lengths": lengths, "dropout_state": dropout_state}
        return self.run_operation(RNN_FORWARD, inputs, (rnn, training), values, options)

    def rnn_backward(
        self,
        x: Operand,
        params: Operand,
        rnn: RnnDescriptor,
        forward: RnnResult | ForwardPlan,
        dy: Operand,
        *,
        h0: Operand = None,
        c0: Operand = None,
        dh: Operand = None,
        dc: Operand = None,
        **options: Unpack[Options],
    ) -> RnnGradients:
        """The gradients of `rnn_forward`.

        Args:
            x: As in the forward pass.
            params: Likewise.
            rnn: Likewise.
            forward: The result of `rnn_forward(training=True)`. For `support.problem`, the forward
                pass's plan will do.
            dy: The gradient of `y`.
            h0: The forward pass's, if it had one.
            c0: Likewise.
            dh: The gradient of the final state `h`. None means zeros.
            dc: Likewise for `c`.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `dx`, `dh0`, `dc0` (None except for an LSTM) and `dparams`.

        Raises:
            InvalidArgumentError: The arguments differ from the forward pass's, or that ran on
                another backend.
            UnsupportedError: This backend cannot run the call.
        """
        y: Operand
        if isinstance(forward, RnnResult) and forward.reserve is not None:
            y, origin, reserve = forward.y, forward.reserve.origin, forward.reserve
        elif isinstance(forward, ForwardPlan) and isinstance(forward.problem, RnnProblem):
            y, origin, reserve = forward.problem.y, forward.origin, None
        else:
            raise InvalidArgumentError("forward must be a result of rnn_forward(training=True)")
        inputs = x, params, h0, c0, y, dy, dh, dc
        values = {"reserve": reserve}
        return self.run_operation(RNN_BACKWARD, inputs, (rnn, origin), values, options)


RNN_FORWARD = register_operation(
    Operation(
        "rnn_forward",
        RnnProblem,
        rnn_forward,
        RnnMethods.rnn_forward,
        inputs="x params h0 c0",
        outputs="y h c",
        result=RnnResult,
        kinds="inference training",
        reserve="writes",
    )
)
RNN_BACKWARD = register_operation(
    Operation(
        "rnn_backward",
        RnnProblem,
        rnn_backward,
        RnnMethods.rnn_backward,
        inputs="x params h0 c0 y dy dh dc",
        outputs="dx dh0 dc0 dparams",
        result=RnnGradients,
        kinds="backward",
        reserve="reads",
    )
)
