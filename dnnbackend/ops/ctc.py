"""Connectionist temporal classification: the loss, and its gradient."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Unpack

import attrs
import numpy

from dnnbackend.arguments import as_flag, as_int
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.locks import cached_property
from dnnbackend.ops.batch_norm import parameter_dtype
from dnnbackend.ops.host_values import as_host_integers, as_lengths, check_sequences
from dnnbackend.ops.methods import Methods, Operand, Options
from dnnbackend.ops.operation import Operation, register_operation
from dnnbackend.ops.problem import Axis, Problem, refuse_others, required
from dnnbackend.runtime.dtypes import Array
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.tensor import Tensor


class CtcResult(NamedTuple):
    loss: Tensor
    gradient: Tensor


@attrs.frozen(eq=False, slots=False)
class CtcTargets:
    """A batch's checked labels (concatenated) and lengths, as int32 arrays."""

    labels: Array
    label_lengths: Array
    input_lengths: Array

    @cached_property
    def starts(self) -> Array:
        """Where each sample's labels begin."""
        return numpy.asarray(numpy.cumsum(self.label_lengths) - self.label_lengths, numpy.int32)

    @cached_property
    def feasible(self) -> Array:
        """Whether the input has a step for each label, and for a blank between equal ones."""
        sample = numpy.repeat(numpy.arange(len(self.label_lengths)), self.label_lengths)
        repeats = (self.labels[1:] == self.labels[:-1]) & (sample[1:] == sample[:-1])
        blanks = numpy.bincount(sample[1:][repeats], minlength=len(self.label_lengths))
        return numpy.asarray(self.label_lengths + blanks <= self.input_lengths)

    @cached_property
    def longest(self) -> int:
        """The longest label of a feasible sample."""
        return int(self.label_lengths[self.feasible].max(initial=0))


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class CtcProblem(Problem):
    """A runner finds the batch's `CtcTargets` in `call.targets`."""

    FAMILY = "ctc"
    VALUES = ("targets",)

    logits: TensorSpec
    loss: TensorSpec
    gradient: TensorSpec
    blank: int = 0
    zero_infeasible: bool = False

    empty_result = 0.0

    def independent_axes(self) -> Iterable[Axis]:
        return ()  # the labels would have to be cut along with the batch

    def host_state(self, values: Mapping[str, Any]) -> str | None:
        return "labels and lengths from the host"

    def sample_values(self) -> dict[str, Any]:
        steps, batch, classes = self.logits.shape
        symbols = numpy.delete(numpy.arange(classes), self.blank)
        length = steps // 4 if len(symbols) else 0
        return {
            "labels": numpy.resize(symbols, (batch, length)),
            "label_lengths": [length] * batch,
            "input_lengths": [steps] * batch,
        }

    def launch_values(self, given: Mapping[str, Any]) -> dict[str, Any]:
        refuse_others(self, given, ("labels", "label_lengths", "input_lengths"))
        steps, batch, classes = self.logits.shape
        labels = as_host_integers("labels", given.get("labels"))
        if labels.ndim != 1 and (labels.ndim, *labels.shape[:1]) != (2, batch):
            raise InvalidArgumentError(
                f"labels must be concatenated, or padded to ({batch}, longest), not {labels.shape}"
            )
        room = labels.shape[-1]
        lengths = as_lengths("label_lengths", given.get("label_lengths"), batch, room, "labels")
        frames = as_lengths("input_lengths", given.get("input_lengths"), batch, steps, "T")
        if labels.ndim == 2:
            labels = labels[numpy.arange(room) < lengths[:, None]]
        elif lengths.sum() != room:
            raise InvalidArgumentError(
                f"label_lengths add up to {lengths.sum()}, but labels has {room} entries"
            )
        invalid = (labels < 0) | (labels >= classes) | (labels == self.blank)
        if invalid.any():
            at = invalid.argmax()
            sample = numpy.searchsorted(numpy.cumsum(lengths), at, side="right")
            cause = "the blank" if labels[at] == self.blank else f"outside 0 to {classes - 1}"
            raise InvalidArgumentError(f"labels of sample {sample} hold {labels[at]}, {cause}")
        return {"targets": CtcTargets(labels.astype(numpy.int32), lengths, frames)}


def ctc_loss(logits: TensorSpec | None, blank: int, zero_infeasible: bool) -> CtcProblem:
    logits = required("logits", logits)
    if logits.rank != 3 or not (logits.shape[0] and logits.shape[2]):
        raise InvalidArgumentError(
            f"logits must be (T, N, classes), empty only in N, not {logits.shape}"
        )
    check_sequences("logits", logits.shape)
    if as_int("blank", blank) >= logits.shape[2]:
        raise InvalidArgumentError(f"blank is {blank}, but logits has {logits.shape[2]} classes")
    return CtcProblem(
        logits=logits,
        loss=TensorSpec(logits.shape[1:2], parameter_dtype(logits.dtype)),
        gradient=TensorSpec(logits.shape, logits.dtype),
        blank=int(blank),
        zero_infeasible=as_flag("zero_infeasible", zero_infeasible),
    )


class CtcMethods(Methods):
    def ctc_loss(
        self,
        logits: Operand,
        labels: Any = None,
        label_lengths: Any = None,
        input_lengths: Any = None,
        *,
        blank: int = 0,
        zero_infeasible: bool = False,
        **options: Unpack[Options],
    ) -> CtcResult:
        """Each sample's CTC loss, and its gradient with respect to the logits.

        The labels and lengths are integers on the host. Only `support.problem` may omit them.

        Args:
            logits: `(T, N, classes)`, before any softmax.
            labels: All samples' labels: concatenated, or padded to `(N, longest)`.
            label_lengths: `(N,)`, the length of each label.
            input_lengths: `(N,)`, the steps that each sample uses.
            blank: The class that means no label.
            zero_infeasible: Whether a label too long for its input gives the loss 0, not infinity.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `loss`, `(N,)`, and `gradient`, like `logits`. 16-bit logits give a float32 loss.

        Raises:
            InvalidArgumentError: A label is the blank or out of range, or a length is out of range.
            UnsupportedError: This backend cannot run the call.
        """
        values = {"labels": labels, "label_lengths": label_lengths, "input_lengths": input_lengths}
        return self.run_operation(CTC_LOSS, (logits,), (blank, zero_infeasible), values, options)


CTC_LOSS = register_operation(
    Operation(
        "ctc_loss",
        CtcProblem,
        ctc_loss,
        CtcMethods.ctc_loss,
        inputs="logits",
        outputs="loss gradient",
        result=CtcResult,
    )
)
