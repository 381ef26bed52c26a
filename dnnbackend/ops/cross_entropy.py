"""The cross-entropy of logits against class labels."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Unpack

import attrs

from dnnbackend.arguments import as_finite, as_int
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.methods import Methods, Operand, Options
from dnnbackend.ops.operation import Operation, register_operation
from dnnbackend.ops.problem import Axis, ImageProblem, check_image, check_operand, required
from dnnbackend.runtime.dtypes import accumulator, int32, int64
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.tensor import Tensor

SMOOTHING = "smoothing"
LABEL_DTYPES = (int32, int64)


class CrossEntropyResult(NamedTuple):
    loss: Tensor
    gradient: Tensor


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class CrossEntropyProblem(ImageProblem):
    """The backward pass writes only `gradient`, which it weights by `dloss`."""

    FAMILY = "cross_entropy"
    PARAMETERS = ("labels", "loss", "dloss")
    INDEX_OPERANDS = ("labels",)

    logits: TensorSpec
    labels: TensorSpec
    loss: TensorSpec
    gradient: TensorSpec
    dloss: TensorSpec | None = None
    ignore: int = -100
    smoothing: float = 0.0

    empty_result = 0.0  # never used: only the batch may be empty

    def independent_axes(self) -> Iterable[Axis]:
        return (Axis(self.logits.shape[0], dict.fromkeys(self.operands, 0)),)

    def own_features(self) -> Mapping[str, bool]:
        return {SMOOTHING: self.smoothing > 0}


def cross_entropy(
    logits: TensorSpec | None, labels: TensorSpec | None, ignore: int, smoothing: float
) -> CrossEntropyProblem:
    logits = required("logits", logits)
    check_image("logits", logits.shape, min_rank=2)
    shape = logits.shape[0], *logits.shape[2:]
    labels = check_operand("labels", labels, shape, required("labels", labels, LABEL_DTYPES).dtype)
    if not -(2**63) <= (ignore := as_int("ignore", ignore, None)) < 2**63:
        raise InvalidArgumentError(f"ignore must fit in int64, and {ignore} does not")
    return CrossEntropyProblem(
        logits=logits,
        labels=labels,
        loss=TensorSpec(shape, accumulator(logits.dtype)),
        gradient=logits.like(),
        ignore=ignore,
        smoothing=as_finite("smoothing", smoothing, 0, 1),
    )


def cross_entropy_backward(
    logits: TensorSpec | None,
    labels: TensorSpec | None,
    dloss: TensorSpec | None,
    ignore: int,
    smoothing: float,
) -> CrossEntropyProblem:
    forward = cross_entropy(logits, labels, ignore, smoothing)
    dloss = check_operand("dloss", dloss, forward.loss.shape, forward.loss.dtype)
    return attrs.evolve(forward, kind="backward", dloss=dloss)


class CrossEntropyMethods(Methods):
    def cross_entropy(
        self,
        logits: Operand,
        labels: Operand,
        *,
        ignore: int = -100,
        smoothing: float = 0.0,
        **options: Unpack[Options],
    ) -> CrossEntropyResult:
        """The negative log-likelihood of each label under the softmax of its logits.

        Args:
            logits: `(N, classes, *spatial)`, with 0 to 3 spatial axes.
            labels: An int32 or int64 tensor on the device, `(N, *spatial)`. A label that is out of
                range gives NaN.
            ignore: The label that gives a loss and a gradient of zero.
            smoothing: The share of the target that is spread evenly over all classes.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `loss`, in the shape of `labels`, and float32 for 16-bit data; and `gradient`, that of
            the losses' sum with respect to `logits`.

        Raises:
            InvalidArgumentError: `labels` does not fit `logits`, or a setting is out of range.
            UnsupportedError: This backend cannot run the call.
        """
        settings = ignore, smoothing
        return self.run_operation(CROSS_ENTROPY, (logits, labels), settings, None, options)

    def cross_entropy_backward(
        self,
        logits: Operand,
        labels: Operand,
        dloss: Operand,
        *,
        ignore: int = -100,
        smoothing: float = 0.0,
        **options: Unpack[Options],
    ) -> Tensor:
        """The gradient of a weighted sum of the losses. It is weighted before it is rounded.

        Args:
            logits: The forward pass's.
            labels: Likewise.
            dloss: The gradient of `loss`, in its shape and type.
            ignore: The forward pass's.
            smoothing: Likewise.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `gradient`, in the shape, type and layout of `logits`.

        Raises:
            InvalidArgumentError: The tensors do not fit each other, or a setting is out of range.
            UnsupportedError: This backend cannot run the call.
        """
        inputs, settings = (logits, labels, dloss), (ignore, smoothing)
        return self.run_operation(CROSS_ENTROPY_BACKWARD, inputs, settings, None, options)


CROSS_ENTROPY = register_operation(
    Operation(
        "cross_entropy",
        CrossEntropyProblem,
        cross_entropy,
        CrossEntropyMethods.cross_entropy,
        inputs="logits labels",
        outputs="loss gradient",
        result=CrossEntropyResult,
        features=SMOOTHING,
    )
)
CROSS_ENTROPY_BACKWARD = register_operation(
    Operation(
        "cross_entropy_backward",
        CrossEntropyProblem,
        cross_entropy_backward,
        CrossEntropyMethods.cross_entropy_backward,
        inputs="logits labels dloss",
        outputs="gradient",
        kinds="backward",
        features=SMOOTHING,
    )
)
