"""Cuts a convolution into tiles: some whole samples, or some rows of one sample's output.

A tile's buffers do not grow with the batch. Images are indexed
`(channels, samples, *spatial)` here, whatever their order in memory.
"""

import math
from collections.abc import Iterator

import numpy
from numpy.lib.stride_tricks import as_strided

from dnnbackend.ops.convolution import ResolvedConvolution
from dnnbackend.ops.window import interior, padded_sizes
from dnnbackend.reference.fast.buffers import copy
from dnnbackend.runtime.dtypes import Array
from dnnbackend.runtime.spec import Shape

Tile = tuple[slice, slice, slice]  # its index in the output


def by_channel(tensor: object) -> Array:
    return numpy.asarray(tensor).swapaxes(0, 1)


def _runs(count: int, length: int) -> Iterator[slice]:
    return (slice(at, min(at + length, count)) for at in range(0, count, length))


class Tiles:
    """Tiles of up to `positions` output positions. `counts` is the output's spatial shape."""

    def __init__(
        self, x: Shape, conv: ResolvedConvolution, window: Shape, counts: Shape, positions: int
    ) -> None:
        self.conv, self.window, self.counts = conv, window, counts
        self.batch, channels, *sizes = x
        self.inside = interior(tuple(sizes), conv.padding)
        self.is_padded = any(before or after for before, after in conv.padding)
        padded, row = padded_sizes(tuple(sizes), conv.padding), math.prod(counts[1:])
        # With a large stride, a sample's padded image takes far more memory than its windows.
        plane = max(row * counts[0], math.prod(padded) // (4 * math.prod(window)))
        self.samples = min(max(positions // plane, 1), self.batch)
        tiles_per_sample = math.ceil(counts[0] / max(positions // row, 1))
        self.rows = math.ceil(counts[0] / tiles_per_sample)
        self.positions = self.samples * self.rows * row
        self.image_shape = channels, self.samples, *padded

    def __iter__(self) -> Iterator[Tile]:
        return (tile for samples in self.sample_runs() for tile in self.within(samples))

    def __len__(self) -> int:
        return math.ceil(self.batch / self.samples) * math.ceil(self.counts[0] / self.rows)

    def sample_runs(self) -> Iterator[slice]:
        return _runs(self.batch, self.samples)

    def within(self, samples: slice) -> Iterator[Tile]:
        return ((slice(None), samples, rows) for rows in _runs(self.counts[0], self.rows))

    def windows_of(self, image: Array) -> Array:
        """A view of a padded image, indexed `(channels, *window, samples, *counts)`."""
        channel, sample, *steps = image.strides
        gaps = (step * gap for step, gap in zip(steps, self.conv.dilation, strict=True))
        hops = (step * hop for step, hop in zip(steps, self.conv.stride, strict=True))
        shape = len(image), *self.window, image.shape[1], *self.counts
        # The stride of an axis of size 1 is never used, and may overflow NumPy's integers.
        strides = zip(shape, (channel, *gaps, sample, *hops), strict=True)
        windows = as_strided(image, shape, [step if size > 1 else 0 for size, step in strides])
        step = -1 if self.conv.flip_filter else 1
        return windows[:, *[slice(None, None, step)] * len(self.window)]

    def rows_of(self, windows: Array, tile: Tile) -> Array:
        return windows[*[slice(None)] * (2 + len(self.window)), tile[2]]

    def gather(self, x: Array, buffer: Array | None) -> Iterator[tuple[Tile, Array]]:
        """Yields each tile with its windows of x. Padding needs a `buffer` of `image_shape`."""
        if buffer is not None:
            for axis, inside in enumerate(self.inside[2:], 2):
                along = buffer.swapaxes(0, axis)
                along[: inside.start] = along[inside.stop :] = 0
        for samples in self.sample_runs():
            image = x[:, samples]
            if buffer is not None:
                padded = buffer[:, : image.shape[1]]
                copy(padded[self.inside], image)
                image = padded
            windows = self.windows_of(image)
            for tile in self.within(samples):
                yield tile, self.rows_of(windows, tile)
