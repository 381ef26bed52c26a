"""The rows of the table, with their targets."""

import statistics
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import attrs

from benchmarks.side_by_side import convolutions, layers, networks, sequences
from benchmarks.side_by_side.arena import Arena, Contest
from benchmarks.side_by_side.measure import Clock, Result

BATCHES = 1, 32


@attrs.frozen
class Row:
    """`target` is for the geometric mean of its contests' ratios, and `floor` for the lowest."""

    title: str
    peer: str
    contests: Callable[[Arena], Iterable[Contest]]
    clock: Clock = Clock.WALL
    target: float | None = None
    floor: float | None = None


@attrs.frozen
class Outcome:
    row: Row
    results: tuple[Result, ...] = ()
    failure: str | None = None  # why it has no results

    def mean(self, field: str) -> float:
        return statistics.geometric_mean(getattr(each, field) for each in self.results)

    @property
    def lowest(self) -> Result:
        return min(self.results, key=lambda each: each.ratio)

    @property
    def is_met(self) -> bool:
        return (
            self.failure is None
            and self.mean("ratio") >= (self.row.target or 0)
            and self.lowest.ratio >= (self.row.floor or 0)
        )


def _convolutions(peer: str, clock: Clock, target: float, floor: float | None) -> Iterator[Row]:
    for direction in convolutions.Convolution.directions:
        for batch in BATCHES:
            contests = partial(convolutions.plain, direction, batch)
            title = f"Convolutions, {direction}, batch {batch}"
            yield Row(title, peer, contests, clock, target, floor)


def gpu_rows() -> Iterator[Row]:
    for title, peer, kind, targets in (
        ("one call", "eager", "eager", (4, 3.5)),
        ("captured", "`torch.compile`", "compiled", (1.4, 1.25)),
        ("captured", "`torch.compile`, in a graph", "compiled in a graph", (1.0, 1.0)),
        ("captured", "fused by hand, in a graph", "fused", (1.05, 1.1)),
    ):
        for batch, target in zip(BATCHES, targets, strict=True):
            contests = partial(networks.resnet, kind, batch)
            yield Row(f"ResNet-50, {title}, batch {batch}", peer, contests, target=target)
    yield from _convolutions("its better setting", Clock.DEVICE, 1.0, 0.9)
    for batch in BATCHES:
        title = f"Convolution + bias + residual + ReLU, batch {batch}"
        yield Row(
            title, "separate operations", partial(convolutions.fused, batch), Clock.DEVICE, 1.8
        )
    for call, target in ("plan", 1.3), ("convolve", 0.9):
        contests = partial(convolutions.tiny, is_planned=call == "plan")
        yield Row(f"Tiny convolution, `{call}(...)`", "`F.conv2d`", contests, Clock.HOST, target)
    yield Row("LSTM, inference", "eager", partial(sequences.lstm, is_training=False), target=4)
    yield Row("LSTM, training step", "eager", partial(sequences.lstm, is_training=True), target=3)
    yield Row("CTC loss and gradient", "eager", sequences.ctc, target=2)
    yield Row("Batch norm", "eager", layers.batch_norm, Clock.DEVICE, floor=0.95)
    yield Row("Pooling", "eager", layers.pooling, Clock.DEVICE, floor=0.95)
    yield Row("Activations", "eager", layers.activations, Clock.DEVICE, floor=0.95)


def cpu_rows() -> Iterator[Row]:
    yield from _convolutions("eager", Clock.WALL, 0.85, None)
    for direction in convolutions.Convolution.directions:
        contests = partial(convolutions.plain_depthwise, direction)
        yield Row(f"Depthwise convolutions, {direction}, batch 4", "eager", contests, target=0.2)
    yield Row("ResNet-50, batch 1", "eager", partial(networks.resnet, "eager", 1), target=0.8)
    yield Row("LSTM, inference", "eager", partial(sequences.lstm, is_training=False), floor=0.3)
    yield Row("LSTM, training step", "eager", partial(sequences.lstm, is_training=True), floor=0.3)
    yield Row("CTC loss and gradient", "eager", sequences.ctc, floor=0.3)
    yield Row("Batch norm", "eager", layers.batch_norm, floor=0.3)
    yield Row("Pooling", "eager", layers.pooling, floor=0.3)
