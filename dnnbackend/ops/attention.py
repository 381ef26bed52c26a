"""Scaled dot-product attention."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Unpack

import attrs

from dnnbackend.arguments import as_finite, as_flag
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.methods import Methods, Operand, Options
from dnnbackend.ops.operation import Operation, register_operation
from dnnbackend.ops.problem import Axis, Problem, check_operand, required, sample_axis
from dnnbackend.runtime.dtypes import FLOATS, accumulator, bool_
from dnnbackend.runtime.spec import Shape, TensorSpec
from dnnbackend.runtime.tensor import Tensor

MASK, CAUSAL, SHARED_HEADS, MASK_GRADIENT = "mask", "causal", "shared_heads", "mask_gradient"
_FEATURES = MASK, CAUSAL, SHARED_HEADS


class AttentionResult(NamedTuple):
    y: Tensor
    reserve: Tensor  # for each query, the logarithm of the softmax's divisor


class AttentionGradients(NamedTuple):
    dq: Tensor
    dk: Tensor
    dv: Tensor
    dmask: Tensor | None


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class AttentionProblem(Problem):
    """`y = softmax(scale * q @ k.T + mask) @ v`, for each sample and head.

    `log_sum`, `(N, heads, T)`, is the reserve: the log-sum-exp of each query's scores, or -inf if
    it has no key. It is an output of the kind `training`, and an optional input of `backward`.
    """

    FAMILY = "attention"
    INDEX_OPERANDS = ("mask",)  # so that a bool one stays bool

    q: TensorSpec
    k: TensorSpec
    v: TensorSpec
    y: TensorSpec
    mask: TensorSpec | None = None
    log_sum: TensorSpec | None = None
    dy: TensorSpec | None = None
    dq: TensorSpec | None = None
    dk: TensorSpec | None = None
    dv: TensorSpec | None = None
    dmask: TensorSpec | None = None
    causal: bool = False
    scale: float

    @property
    def empty_result(self) -> Mapping[str, float]:
        return {name: -math.inf if name == "log_sum" else 0.0 for name in self.output_names}

    @property
    def scores_shape(self) -> Shape:
        """`(N, heads, T, keys)`, which the mask broadcasts to."""
        return *self.q.shape[:3], self.k.shape[2]

    @property
    def heads_per_key(self) -> int:
        """How many query heads share each head of `k` and `v`."""
        return self.q.shape[1] // self.k.shape[1]

    @property
    def lacks_log_sum(self) -> bool:
        """Whether this is a backward pass that must find the softmax's divisors again."""
        return self.kind == "backward" and self.log_sum is None

    def independent_axes(self) -> Iterable[Axis]:
        is_shared = self.mask and self.mask.shape[:-3] != self.q.shape[:1]
        return (sample_axis(self, 0, ("mask", "dmask") if is_shared else ()),)

    def own_features(self) -> Mapping[str, bool]:
        return {
            MASK: self.mask is not None,
            CAUSAL: self.causal,
            SHARED_HEADS: self.heads_per_key > 1,
            MASK_GRADIENT: self.dmask is not None,
        }

    @property
    def flops(self) -> int:
        features, values = self.q.shape[3], self.v.shape[3]
        each = 3 * features + 2 * values if self.kind == "backward" else features + values
        return 2 * math.prod(self.scores_shape) * each


def _heads(name: str, spec: TensorSpec) -> TensorSpec:
    if spec.rank != 4 or not (spec.shape[1] and spec.shape[3]):
        raise InvalidArgumentError(
            f"{name} must be (N, heads, T, features), with at least one head and one feature, "
            f"not {spec.shape}"
        )
    return spec


def _check_mask(mask: TensorSpec, q: TensorSpec, scores: Shape) -> None:
    required("mask", mask, list(dict.fromkeys([bool_, q.dtype, accumulator(q.dtype)])))
    sizes = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.rank > len(scores) or any(size not in (1, wanted) for size, wanted in sizes):
        raise InvalidArgumentError(
            f"mask {mask.shape} does not broadcast to (N, heads, T, keys), which is {scores}"
        )


def attention(
    q: TensorSpec | None,
    k: TensorSpec | None,
    v: TensorSpec | None,
    mask: TensorSpec | None,
    causal: bool,
    scale: float | None,
) -> AttentionProblem:
    q = _heads("q", required("q", q))
    k, v = _heads("k", required("k", k, [q.dtype])), _heads("v", required("v", v, [q.dtype]))
    batch, heads, length, features = q.shape
    if (k.shape[0], k.shape[3]) != (batch, features):
        raise InvalidArgumentError(f"k {k.shape} must have the batch and features of q {q.shape}")
    if heads % k.shape[1]:
        raise InvalidArgumentError(f"the {k.shape[1]} heads of k must divide the {heads} of q")
    if v.shape[:3] != k.shape[:3]:
        raise InvalidArgumentError(
            f"v {v.shape} must have the batch, heads and length of k {k.shape}"
        )
    if mask is not None:
        _check_mask(mask, q, (batch, heads, length, k.shape[2]))
    return AttentionProblem(
        q=q,
        k=k,
        v=v,
        y=TensorSpec((batch, heads, length, v.shape[3]), q.dtype),
        mask=mask,
        causal=as_flag("causal", causal),
        scale=features**-0.5 if scale is None else as_finite("scale", scale),
    )


def attention_training(
    q: TensorSpec | None,
    k: TensorSpec | None,
    v: TensorSpec | None,
    mask: TensorSpec | None,
    causal: bool,
    scale: float | None,
) -> AttentionProblem:
    forward = attention(q, k, v, mask, causal, scale)
    log_sum = TensorSpec(forward.q.shape[:3], accumulator(forward.dtype))
    return attrs.evolve(forward, kind="training", log_sum=log_sum)


def attention_backward(
    q: TensorSpec | None,
    k: TensorSpec | None,
    v: TensorSpec | None,
    y: TensorSpec | None,
    dy: TensorSpec | None,
    mask: TensorSpec | None,
    reserve: TensorSpec | None,
    causal: bool,
    scale: float | None,
    mask_gradient: bool,
) -> AttentionProblem:
    forward = attention(q, k, v, mask, causal, scale)
    dtype, dmask = forward.dtype, None
    if reserve is not None:
        check_operand("reserve", reserve, forward.q.shape[:3], accumulator(dtype))
    if as_flag("mask_gradient", mask_gradient):
        if mask is None or mask.dtype not in FLOATS:
            raise InvalidArgumentError("mask_gradient needs a float mask")
        dmask = TensorSpec(mask.shape, mask.dtype)
    return attrs.evolve(
        forward,
        kind="backward",
        y=check_operand("y", y, forward.y.shape, dtype),
        dy=check_operand("dy", dy, forward.y.shape, dtype),
        log_sum=reserve,
        dq=TensorSpec(forward.q.shape, dtype),
        dk=TensorSpec(forward.k.shape, dtype),
        dv=TensorSpec(forward.v.shape, dtype),
        dmask=dmask,
    )


class AttentionMethods(Methods):
    def attention(
        self,
        q: Operand,
        k: Operand,
        v: Operand,
        *,
        mask: Operand = None,
        causal: bool = False,
        scale: float | None = None,
        **options: Unpack[Options],
    ) -> Tensor:
        """`softmax(scale * q @ k.T + mask) @ v`, in memory that grows with T, not its square.

        Args:
            q: The queries, `(N, heads, T, features)`.
            k: The keys, `(N, key_heads, keys, features)`. Query head `h` uses the head
                `h // (heads // key_heads)`.
            v: The values, `(N, key_heads, keys, value_features)`.
            mask: It broadcasts to `(N, heads, T, keys)`. A bool mask keeps a key where it is true.
                A float one is added to the scores; for 16-bit data it may be float32.
            causal: Whether query `i` sees only the keys up to `i`. It combines with a mask.
            scale: By default `features ** -0.5`.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y`, `(N, heads, T, value_features)`, row-major. A query with no key gives zeros.

        Raises:
            InvalidArgumentError: The shapes, the head counts or the mask do not fit each other.
            UnsupportedError: This backend cannot run the call.
        """
        return self.run_operation(ATTENTION, (q, k, v, mask), (causal, scale), None, options)

    def attention_training(
        self,
        q: Operand,
        k: Operand,
        v: Operand,
        *,
        mask: Operand = None,
        causal: bool = False,
        scale: float | None = None,
        **options: Unpack[Options],
    ) -> AttentionResult:
        """`attention`, which also keeps the softmax's divisors for `attention_backward`.

        Args:
            q: The queries, as for `attention`.
            k: The keys.
            v: The values.
            mask: As for `attention`.
            causal: Likewise.
            scale: Likewise.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y` and `reserve`: the log-sum-exp of each query's scores, `(N, heads, T)`, which is
            float32 for 16-bit data.

        Raises:
            InvalidArgumentError: The shapes, the head counts or the mask do not fit each other.
            UnsupportedError: This backend cannot run the call.
        """
        inputs = q, k, v, mask
        return self.run_operation(ATTENTION_TRAINING, inputs, (causal, scale), None, options)

    def attention_backward(
        self,
        q: Operand,
        k: Operand,
        v: Operand,
        y: Operand,
        dy: Operand,
        *,
        mask: Operand = None,
        causal: bool = False,
        scale: float | None = None,
        reserve: Operand = None,
        mask_gradient: bool = False,
        **options: Unpack[Options],
    ) -> AttentionGradients:
        """The gradients of `attention`.

        Args:
            q: The forward pass's queries.
            k: Its keys.
            v: Its values.
            y: Its result.
            dy: The gradient of `y`.
            mask: The forward pass's.
            causal: Likewise.
            scale: Likewise.
            reserve: From `attention_training`. It is optional, and only saves work.
            mask_gradient: Whether to give the gradient of a float mask, such as a learnt bias.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `dq`, `dk` and `dv`, row-major; and `dmask`, which is None without `mask_gradient`.

        Raises:
            InvalidArgumentError: The shapes, the head counts or the mask do not fit each other.
            UnsupportedError: This backend cannot run the call.
        """
        inputs, settings = (q, k, v, y, dy, mask, reserve), (causal, scale, mask_gradient)
        return self.run_operation(ATTENTION_BACKWARD, inputs, settings, None, options)


ATTENTION = register_operation(
    Operation(
        "attention",
        AttentionProblem,
        attention,
        AttentionMethods.attention,
        inputs="q k v mask",
        outputs="y",
        features=_FEATURES,
    )
)
ATTENTION_TRAINING = register_operation(
    Operation(
        "attention_training",
        AttentionProblem,
        attention_training,
        AttentionMethods.attention_training,
        inputs="q k v mask",
        outputs="y log_sum",
        result=AttentionResult,
        kinds="training",
        features=_FEATURES,
    )
)
ATTENTION_BACKWARD = register_operation(
    Operation(
        "attention_backward",
        AttentionProblem,
        attention_backward,
        AttentionMethods.attention_backward,
        inputs="q k v y dy mask log_sum",
        outputs="dq dk dv dmask",
        result=AttentionGradients,
        kinds="backward",
        features=(*_FEATURES, MASK_GRADIENT),
    )
)
