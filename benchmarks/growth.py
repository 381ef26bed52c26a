"""Checks that time and memory grow no faster than the work, at ten times the batch or sequence.

python -m benchmarks.growth [--backend NAME] [-k TEXT]

It exits with 1 if either grows faster. Attention's work grows with the square of the sequence, but
its memory must not.
"""

import argparse
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import dnnbackend as dnn

FACTOR = 10
ALLOWED_TIME = 1.3  # times the growth of the work, to allow for caches and noise
ALLOWED_MEMORY = 10.5  # above FACTOR, because the pool rounds sizes up
ROUNDS = 7

Work = Callable[[], object]


def calls(support: dnn.DnnSupport, scale: int) -> Iterator[tuple[str, Work]]:
    rng = np.random.default_rng(0)

    def random(*shape: int, dtype: str = "float32") -> dnn.Tensor:
        return support.device.to_device((rng.random(shape, np.float32) - 0.5) / 8, dtype=dtype)

    x, dy = random(8 * scale, 64, 56, 56), random(8 * scale, 64, 56, 56)
    w, conv = random(64, 64, 3, 3), dnn.ConvolutionDescriptor(padding=1)
    yield "Convolution, forward", partial(support.convolve, x, w, conv)
    yield (
        "Convolution, backward data",
        partial(support.convolve_backward_data, dy, w, conv, x.shape),
    )
    backward_filter = partial(support.convolve_backward_filter, x, dy, conv, w.shape)
    yield "Convolution, backward filter", backward_filter
    norm = dnn.BatchNorm(random(64), random(64))
    yield "Batch norm, training", partial(support.batch_norm_training, x, norm)
    yield "Batch norm, backward", partial(support.batch_norm_backward, x, dy, norm)
    pooling = dnn.PoolingDescriptor("max", 3, stride=2, padding=1)
    y, reserve = support.pool_training(x, pooling)
    yield "Max pooling, training", partial(support.pool_training, x, pooling)
    yield "Max pooling, backward", partial(support.pool_backward, x, y, y, pooling, reserve=reserve)
    yield "LRN", partial(support.lrn, x, dnn.LrnDescriptor(5))

    def step(rnn: dnn.RnnDescriptor, x: dnn.Tensor, params: dnn.Tensor) -> object:
        forward = support.rnn_forward(x, params, rnn, training=True)
        return support.rnn_backward(x, params, rnn, forward, x)

    for axis, steps, batch in ("batch", 100, 8 * scale), ("sequence", 100 * scale, 8):
        for cell in "lstm", "gru":
            rnn = dnn.RnnDescriptor(cell, 128, 128, num_layers=2)
            operands = random(steps, batch, 128), random(rnn.parameter_count)
            yield f"{cell.upper()} training step, by {axis}", partial(step, rnn, *operands)
        targets = rng.integers(1, 29, (batch, 30)), [30] * batch, [steps] * batch
        yield f"CTC, by {axis}", partial(support.ctc_loss, random(steps, batch, 29), *targets)

    def attend(q: dnn.Tensor, k: dnn.Tensor, v: dnn.Tensor) -> object:
        y, reserve = support.attention_training(q, k, v, causal=True)
        return support.attention_backward(q, k, v, y, q, causal=True, reserve=reserve)

    for dtype in "float16", "float32":  # a backend may have other kernels for each
        qkv = [random(1, 4, 512 * scale, 64, dtype=dtype) for _ in range(3)]
        yield f"Attention, {dtype}", partial(support.attention, *qkv)
        yield f"Attention training step, {dtype}", partial(attend, *qkv)


def seconds(support: dnn.DnnSupport, work: Work) -> float:
    support.device.synchronize()
    start = time.perf_counter()
    work()
    support.device.synchronize()
    return time.perf_counter() - start


def working_bytes(support: dnn.DnnSupport, work: Work) -> int:
    """A call's peak memory beyond its results: scratch, a reserve and NumPy's temporaries."""
    pool = support.device.allocator
    work()
    pool.reset_peak()
    tracemalloc.start()
    result = work()
    nbytes = pool.peak_bytes - pool.current_bytes + tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    del result
    return nbytes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend")
    parser.add_argument("-k", default="", metavar="TEXT", help="only the calls that contain it")
    args = parser.parse_args()
    support, results = dnn.get_backend(args.backend), []
    is_timed = not support.device.is_simulated
    print(f"{support.version} on {support.device.name}\n")
    print("| Call | Time | Working memory | Result |\n|---|---|---|---|")
    for (name, small), (_, large) in zip(calls(support, 1), calls(support, FACTOR), strict=True):
        if args.k.lower() not in name.lower():
            continue
        before, after = (working_bytes(support, work) / 2**20 for work in (small, large))
        is_linear, growth = after <= ALLOWED_MEMORY * max(before, 0.1), "not timed"
        if is_timed:
            times = [[seconds(support, work) for work in (small, large)] for _ in range(ROUNDS)]
            ratio = np.median([long / short for short, long in times])
            work = FACTOR**2 if name.startswith("Attention") else FACTOR
            is_linear, growth = is_linear and ratio <= ALLOWED_TIME * work, f"{ratio:.1f}x"
        verdict = "met" if is_linear else "**missed**"
        results.append(is_linear)
        print(f"| {name} | {growth} | {before:.1f} to {after:.1f} MiB | {verdict} |", flush=True)
    if not results:
        parser.error(f"no call contains {args.k!r}")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
