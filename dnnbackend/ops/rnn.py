"""Recurrent networks, forward and backward."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import attrs
import numpy

from dnnbackend.arguments import as_flag, as_instance
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.dropout import DropoutState
from dnnbackend.ops.host_values import as_lengths, check_sequences
from dnnbackend.ops.problem import (
    Feature,
    Problem,
    Signature,
    check_operand,
    refuse_others,
    required,
    signature,
)
from dnnbackend.ops.rnn_descriptor import RnnCell, RnnDescriptor
from dnnbackend.runtime.dtypes import Array, DType
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.tensor import Tensor


class Origin(NamedTuple):
    """The backend's runner that wrote a reserve, and the type that it ran in."""

    backend: str
    algorithm: str
    dtype: DType


@attrs.define(eq=False, repr=False)
class Reserve:
    """What a training pass leaves for the backward pass. It may be used any number of times.

    A runner keeps its own data in `memory`, which has its `reserve_bytes`.
    """

    problem: "RnnProblem"
    lengths: Array
    dropout_state: DropoutState | None
    dropout_key: int = 0
    origin: Origin = attrs.field(init=False)
    memory: Tensor = attrs.field(init=False)

    def begin(self, origin: Origin, memory: Tensor) -> None:
        """Called once nothing can refuse the launch, so that a failed call advances nothing."""
        self.origin, self.memory = origin, memory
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


_FORWARD = signature("rnn_forward", "x params h0 c0", "y h c", RnnResult)
_BACKWARD = signature(
    "rnn_backward", "x params h0 c0 y dy dh dc", "dx dh0 dc0 dparams", RnnGradients
)


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class RnnProblem(Problem):
    """A runner finds int32 lengths in `call.lengths`, and a `Reserve` or None in `call.reserve`.

    Only the runner that wrote a reserve is chosen for its backward pass.
    """

    FAMILY = "rnn"
    SIGNATURES: ClassVar[dict[str, Signature]] = {
        "inference": _FORWARD,
        "training": _FORWARD,
        "backward": _BACKWARD,
    }
    PARAMETERS = (*_BACKWARD.inputs, *_BACKWARD.outputs, "h", "c")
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

    @property
    def dropout(self) -> float:
        """The rate in force: it acts in training, between layers."""
        return self.rnn.dropout if self.kind != "inference" and self.rnn.num_layers > 1 else 0.0

    def _options(self) -> Mapping[Feature, bool]:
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
        """A backward pass cannot do without a real reserve."""
        return {} if self.kind == "backward" else {"dropout_state": DropoutState(0)}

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
        """A backward pass takes the forward's arguments again."""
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
