"""Wrong backends for attention. Each is a fused kernel's arithmetic, with one step changed."""

import attrs
import numpy as np

from dnnbackend.ops.activation import WITH_ANY_ACTIVATION
from dnnbackend.ops.attention import ATTENTION_BACKWARD
from dnnbackend.runtime.dtypes import accumulator
from tests.conformance.wrong_backends import tf32, wrong

HANDLES = {*WITH_ANY_ACTIVATION, *ATTENTION_BACKWARD.features, "bool"}


class Fused:
    """It is right, but rounds wherever it may, and hides a key by adding -inf."""

    def __init__(self, t):
        self.t, self.problem, self.real = t, t.problem, accumulator(t.problem.dtype)
        self.q, self.k, self.v = t.q.astype(self.real), self.shared(t.k), self.shared(t.v)
        self.scale = self.real.type(t.problem.scale)
        self.queries, self.keys = np.indices(t.problem.scores_shape[2:])

    def shared(self, values):
        return values.repeat(self.problem.heads_per_key, 1).astype(self.real)

    def narrow(self, values):
        return values.astype(self.problem.dtype).astype(self.real)

    def product(self, a, b):
        return a @ b

    def bias(self):
        if self.problem.mask is None:
            return self.real.type(0)
        is_bool = self.problem.mask.dtype == bool
        return (np.where(self.t.mask, 0, -np.inf) if is_bool else self.t.mask).astype(self.real)

    def is_past(self):
        return self.keys <= self.queries

    def unscaled(self):
        return self.product(self.q, self.k.mT)

    def scores(self):
        scores = self.scale * self.unscaled() + self.bias()
        if self.problem.causal:
            scores += np.where(self.is_past(), 0, -np.inf).astype(self.real)
        return scores

    def shift(self, largest):
        return np.where(largest == -np.inf, 0, largest)

    def exp(self, values):
        return np.exp2(values * self.real.type(np.log2(np.e)))

    def divided(self, y, total):
        return y / np.where(total == 0, 1, total)

    def forward(self):
        scores = self.scores()
        shift = self.shift(scores.max(3, keepdims=True))
        powers = self.exp(scores - shift)
        total = powers.sum(3, keepdims=True)
        y = self.divided(self.product(self.narrow(powers), self.v), total)
        return {"y": y, "log_sum": (shift + np.log(total))[..., 0]}

    def summed(self, each_head):
        shape = *self.t.k.shape[:2], -1, *each_head.shape[2:]
        return self.narrow(each_head).reshape(shape).sum(2)

    def backward(self):
        t, dy = self.t, self.t.dy.astype(self.real)
        log_sum = self.forward()["log_sum"] if t.log_sum is None else t.log_sum.astype(self.real)
        p = self.exp(self.scores() - self.shift(log_sum[..., None]))
        mean = (dy * t.y.astype(self.real)).sum(3, keepdims=True)
        ds = p * (self.product(dy, self.v.mT) - mean)
        scaled = self.narrow(self.scale * ds)
        shape = t.problem.dmask.shape if t.problem.dmask else ()
        repeated = tuple(axis for axis in range(4) if (1, 1, 1, 1, *shape)[axis - 4] == 1)
        return {
            "dq": self.product(scaled, self.k),
            "dk": self.summed(self.product(scaled.mT, self.q)),
            "dv": self.summed(self.product(self.narrow(p).mT, dy)),
            "dmask": self.narrow(ds).sum(repeated).reshape(shape),
        }

    def results(self):
        results = self.backward() if self.problem.kind == "backward" else self.forward()
        return {name: results[name] for name in self.problem.output_names}


def replacing(step, operation="attention"):
    """Registers a backend in which the decorated function is this method of `Fused`."""

    def register(method):
        def fault(t):
            return type("Faulty", (Fused,), {step: method})(t).results()

        fault.__name__ = method.__name__
        return wrong(operation, HANDLES)(fault)

    return register


@replacing("is_past")
def causal_off_by_one(self):
    return self.keys <= self.queries + 1


@replacing("is_past")
def causal_off_by_one_after_the_first_block(self):
    return self.keys <= self.queries - (self.queries >= 64)


@replacing("is_past")
def causal_aligned_at_the_bottom_right(self):
    length, keys = self.keys.shape
    return self.keys <= self.queries + keys - length


@replacing("is_past")
def causal_ignored_beside_a_mask(self):
    return Fused.is_past(self) | (self.problem.mask is not None)


@replacing("shared")
def heads_shared_by_modulo(self, values):
    return np.tile(values, (1, self.problem.heads_per_key, 1, 1)).astype(self.real)


@replacing("divided")
def nan_for_a_query_with_no_key(self, y, total):
    return y / total


@replacing("divided")
def mean_of_v_for_a_query_with_no_key(self, y, total):
    return np.where(total == 0, self.v.mean(2, keepdims=True), y / total)


@replacing("divided")
def attention_loses_a_nan(self, y, total):
    return np.where(total > 0, y / total, 0)


@replacing("bias")
def inverted_bool_mask(self):
    is_bool = self.problem.mask and self.problem.mask.dtype == bool
    return np.where(self.t.mask, -np.inf, 0) if is_bool else Fused.bias(self)


@replacing("bias")
def mask_ignored_under_causal(self):
    return 0 if self.problem.causal else Fused.bias(self)


@replacing("bias")
def scale_applied_to_the_mask(self):
    bias = Fused.bias(self)
    return np.where(bias > -1000, self.scale * bias, bias)


@replacing("shift")
def attention_that_overflows(self, largest):
    return np.minimum(Fused.shift(self, largest), 0)


@replacing("unscaled")
def scores_rounded_to_16_bits(self):
    return self.narrow(Fused.unscaled(self))


@replacing("scores")
def keys_past_the_last_whole_block_dropped(self):
    keys = self.keys.shape[1]
    return np.where(self.keys < (keys // 64 * 64 or keys), Fused.scores(self), -np.inf)


@replacing("product")
def attention_in_silent_tf32(self, a, b):
    return tf32(a) @ tf32(b) if self.problem.dtype == "float32" else a @ b


@wrong("attention", HANDLES)
def default_scale_from_the_values(t):
    is_default = t.problem.scale == t.q.shape[3] ** -0.5
    t.problem = attrs.evolve(t.problem, scale=t.v.shape[3] ** -0.5) if is_default else t.problem
    return Fused(t).results()


@wrong("attention_training", HANDLES)
def reserve_in_base_two(t):
    results = Fused(t).results()
    return results | {"log_sum": results["log_sum"] / np.log(2)}


@wrong("attention_training", HANDLES)
def reserve_of_zero_for_a_query_with_no_key(t):
    results = Fused(t).results()
    return results | {"log_sum": np.where(results["log_sum"] == -np.inf, 0, results["log_sum"])}


@replacing("summed", "attention_backward")
def dk_not_summed_over_shared_heads(self, each_head):
    return each_head[:, :: self.problem.heads_per_key]


@replacing("shift", "attention_backward")
def nan_gradient_for_a_query_with_no_key(self, largest):
    return largest


@replacing("is_past", "attention_backward")
def gradient_that_ignores_causal(self):
    return True


@wrong("attention_backward", HANDLES)
def scale_applied_to_the_masks_gradient(t):
    results = Fused(t).results()
    return {n: each * t.problem.scale if n == "dmask" else each for n, each in results.items()}


@wrong("attention_backward", HANDLES)
def gradient_without_the_mean_term(t):
    t.y = np.zeros_like(t.y)
    return Fused(t).results()
