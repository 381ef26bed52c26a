"""Trains a small network to read strings of handwritten digits, through DnnSupport alone.

    python examples/train_ocr.py [--backend NAME] [--steps 600]

Convolution, batch norm, ReLU and max pooling turn an image into columns of features. A
bidirectional LSTM reads the columns, and CTC aligns its guesses with the label.
"""

import argparse
import sys
import time
from typing import NamedTuple

import numpy as np
from rich.progress import Progress

import dnnbackend as dnn

try:
    from sklearn.datasets import load_digits
except ModuleNotFoundError as missing:
    sys.exit(f'error: {missing}. Run `pip install ".[examples]"` in a clone of dnnbackend.')

HEIGHT, WIDTH, LONGEST = 8, 56, 5
CHANNELS, HIDDEN, CLASSES = 16, 64, 11  # class 0 is CTC's blank, and digit d is class d + 1
BATCH, RATE, MOMENTUM = 32, 0.03, 0.9

CONV = dnn.ConvolutionDescriptor(padding="same")
POOL = dnn.PoolingDescriptor("max", window=2)
LSTM = dnn.RnnDescriptor("lstm", CHANNELS * HEIGHT // 2, HIDDEN, bidirectional=True)


class Batch(NamedTuple):
    images: np.ndarray  # (N, 1, HEIGHT, WIDTH)
    labels: list[list[int]]
    columns: list[int]  # how many pooled columns each string fills


class Strings:
    """Writes random digits side by side, with uneven gaps."""

    def __init__(self, seed: int, held_out: bool = False) -> None:
        digits = load_digits()
        chosen = (np.arange(len(digits.target)) % 5 == 0) == held_out
        self.glyphs, self.classes = digits.images[chosen] / 16, digits.target[chosen] + 1
        self.rng = np.random.default_rng(seed)

    def draw(self, count: int) -> Batch:
        batch = Batch(np.zeros((count, 1, HEIGHT, WIDTH), np.float32), [], [])
        for image in batch.images:
            picks, end = (
                self.rng.integers(len(self.glyphs), size=self.rng.integers(2, LONGEST + 1)),
                0,
            )
            for pick in picks:
                end += 8 + self.rng.integers(4)
                image[0, :, end - 8 : end] = self.glyphs[pick]
            batch.labels.append(self.classes[picks].tolist())
            batch.columns.append(int(end + 1) // 2)
        return batch


def initial_parameters(seed: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    parameters = {
        "filters": rng.normal(0, 0.3, (CHANNELS, 1, 3, 3)),
        "scale": np.ones(CHANNELS),
        "offset": np.zeros(CHANNELS),
        "lstm": rng.uniform(-1, 1, LSTM.parameter_count) / np.sqrt(HIDDEN),
        "weights": rng.normal(0, 0.1, (LSTM.output_size, CLASSES)),
        "bias": np.zeros(CLASSES),
    }
    return {name: values.astype(np.float32) for name, values in parameters.items()}


class Reader:
    """The network. Its parameters, gradients and optimiser all stay on the device."""

    def __init__(self, support: dnn.DnnSupport, seed: int) -> None:
        self.support, put, start = support, support.device.to_device, initial_parameters(seed)
        self.p = {name: put(values) for name, values in start.items()}
        self.velocity = {name: put(0 * values) for name, values in start.items()}
        mean, variance = put(np.zeros(CHANNELS, np.float32)), put(np.ones(CHANNELS, np.float32))
        self.norm = dnn.BatchNorm(self.p["scale"], self.p["offset"], mean, variance)

    def _as_sequence(self, pooled: dnn.Tensor) -> dnn.Tensor:
        """(N, C, H, W) as (W, N, C * H): a column at each step."""
        columns = pooled.permute((3, 0, 1, 2))
        packed = self.support.transform(columns, layout="channels_first")
        return packed.reshape((*packed.shape[:2], -1))

    def _logits(self, rows: dnn.Tensor) -> dnn.Tensor:
        scores = self.support.bias_add(self.support.matmul(rows, self.p["weights"]), self.p["bias"])
        return scores.reshape((WIDTH // 2, -1, CLASSES))

    def read(self, batch: Batch) -> list[list[int]]:
        s, p = self.support, self.p
        x = s.device.to_device(batch.images)
        features = s.fused_convolve(x, p["filters"], CONV, batch_norm=self.norm, activation="relu")
        sequence = self._as_sequence(s.pool(features, POOL))
        states = s.rnn_forward(sequence, p["lstm"], LSTM, lengths=batch.columns).y
        best = self._logits(states.reshape((-1, LSTM.output_size))).numpy().argmax(2).T
        paths = (path[:length] for path, length in zip(best, batch.columns, strict=True))
        return [path[(path != 0) & (np.diff(path, prepend=0) != 0)].tolist() for path in paths]

    def gradients(self, batch: Batch) -> tuple[dnn.Tensor, dict[str, dnn.Tensor]]:
        """Each sample's loss, and the gradients of their sum."""
        s, p, g = self.support, self.p, {}
        x = s.device.to_device(batch.images)
        edges = s.convolve(x, p["filters"], CONV)
        features, *saved = s.batch_norm_training(edges, self.norm, activation="relu")
        pooled = s.pool(features, POOL)
        sequence = self._as_sequence(pooled)
        lstm = s.rnn_forward(sequence, p["lstm"], LSTM, lengths=batch.columns, training=True)
        rows = lstm.y.reshape((-1, LSTM.output_size))
        labels, lengths = np.concatenate(batch.labels), [len(label) for label in batch.labels]
        loss, d_logits = s.ctc_loss(self._logits(rows), labels, lengths, batch.columns)

        d_scores = d_logits.reshape((-1, CLASSES))
        g["bias"] = s.convolve_backward_bias(d_scores)
        g["weights"] = s.matmul(rows.permute((1, 0)), d_scores)
        d_states = s.matmul(d_scores, p["weights"].permute((1, 0))).reshape(lstm.y.shape)
        d_sequence, _, _, g["lstm"] = s.rnn_backward(sequence, p["lstm"], LSTM, lstm, d_states)
        d_columns = d_sequence.reshape((*sequence.shape[:2], CHANNELS, -1))
        d_pooled = s.transform(d_columns.permute((1, 2, 3, 0)), layout="channels_first")
        d_features = s.pool_backward(features, pooled, d_pooled, POOL)
        d_edges, g["scale"], g["offset"], _ = s.batch_norm_backward(
            edges, d_features, self.norm, *saved, y=features, activation="relu"
        )
        g["filters"] = s.convolve_backward_filter(x, d_edges, CONV, p["filters"].shape)
        return loss, g

    def train(self, batch: Batch, rate: float) -> float:
        """One step of gradient descent with momentum. Gives the mean loss before it."""
        loss, gradients = self.gradients(batch)
        for name, gradient in gradients.items():
            value, velocity = self.p[name], self.velocity[name]
            self.support.elementwise("add", velocity, gradient, a_scale=MOMENTUM, out=velocity)
            self.support.elementwise("add", value, velocity, b_scale=-rate / BATCH, out=value)
        return float(loss.numpy().mean())


def learning_rate(step: int, steps: int) -> float:
    """Rises for 30 steps, and then falls to zero."""
    return RATE * min((step + 1) / 30, 1 - step / steps)


def edit_distance(a: list[int], b: list[int]) -> int:
    row = list(range(len(b) + 1))
    for i, left in enumerate(a, 1):
        above, row = row, [i]
        for j, right in enumerate(b):
            row.append(min(above[j] + (left != right), above[j + 1] + 1, row[j] + 1))
    return row[-1]


def accuracy(reader: Reader, batch: Batch) -> float:
    """The share of characters read right: every wrong, missing or extra one counts against it."""
    errors = sum(map(edit_distance, reader.read(batch), batch.labels))
    return 1 - errors / sum(map(len, batch.labels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", help="default: from the configuration")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.steps < 1 or args.seed < 0:
        parser.error("--steps must be at least 1, and --seed at least 0")
    try:
        support = dnn.get_backend(args.backend)
    except dnn.DnnError as error:
        sys.exit(f"error: {error}")

    reader, strings, start = Reader(support, args.seed), Strings(args.seed), time.perf_counter()
    with Progress() as progress:
        task = progress.add_task("training", total=args.steps)
        for step in range(args.steps):
            loss = reader.train(strings.draw(BATCH), learning_rate(step, args.steps))
            progress.update(task, advance=1, description=f"loss {loss:6.3f}")
    seconds = time.perf_counter() - start

    unseen = Strings(args.seed, held_out=True)
    sample = unseen.draw(4)
    for label, guess in zip(sample.labels, reader.read(sample), strict=True):
        wrote, read = ("".join(str(c - 1) for c in classes) for classes in (label, guess))
        print(f"{wrote:>{LONGEST}} reads as {read}")
    print(f"{accuracy(reader, unseen.draw(500)):.1%} of held-out characters are right")
    print(f"{support.name} ({support.version} on {support.device.name}) took {seconds:.0f} s")


if __name__ == "__main__":
    main()
