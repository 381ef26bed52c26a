"""Depthwise convolution as elementwise products along the channels, which BLAS cannot do."""

import math
from collections.abc import Iterator

import numpy

from dnnbackend.ops.convolution import ConvolutionProblem
from dnnbackend.reference.fast.buffers import Buffers, copy
from dnnbackend.reference.fast.tiles import Tile, Tiles
from dnnbackend.runtime.dtypes import Array, accumulator, store
from dnnbackend.runtime.spec import Layout

TILE_BYTES = 1 << 19  # of the output, so that a tile and its windows stay in the cache

_FEWEST_CHANNELS = 16


def applies(problem: ConvolutionProblem) -> bool:
    return problem.conv.groups == problem.x.shape[1] == problem.y.shape[1] >= _FEWEST_CHANNELS


def beats_gemm(problem: ConvolutionProblem) -> bool:
    """Channels-first data must be transposed. That pays only against col2im, or short rows."""
    has_short_rows = 4 * problem.y.shape[-1] <= problem.y.shape[1]
    is_channels_last = problem.layout == Layout.CHANNELS_LAST
    return is_channels_last or has_short_rows or problem.kind == "backward_data"


class Depthwise:
    """Its operands are indexed as `Gemm`'s are. Its buffers have the channels innermost."""

    def __init__(self, problem: ConvolutionProblem) -> None:
        (channels, _, *window), counts = problem.w.shape, problem.y.shape[2:]
        dtype, self.accumulates = accumulator(problem.dtype), problem.accumulate
        positions = TILE_BYTES // (channels * dtype.itemsize)
        self.tiles = tiles = Tiles(problem.x.shape, problem.conv, tuple(window), counts, positions)
        # NumPy is fast only along a long axis. Without a stride, a row's channels form one.
        merges_rows = len(counts) > 1 and problem.conv.stride[-1] == 1
        self.repeats = counts[-1] if merges_rows and problem.kind != "backward_data" else 1
        self.filter_shape = *window, self.repeats, channels
        self.labels = "ijk"[: len(window)], "ndhw"[: 1 + len(window)]  # of taps and of positions
        self.buffers = Buffers(
            dtype,
            image=math.prod(tiles.image_shape),
            tile=channels * tiles.positions,
            filter=math.prod(self.filter_shape),
            term=math.prod(self.filter_shape) if problem.kind == "backward_filter" else 0,
            product=channels * tiles.positions if problem.kind == "backward_data" else 0,
        )

    def forward(self, scratch: Array, x: Array, w: Array, y: Array) -> None:
        (taps, places), filters = self.labels, self._filters(scratch, w)
        filters = filters.reshape(*self.tiles.window, -1)
        for tile, windows in self._windows(scratch, x):
            result = self.buffers.get(scratch, "tile", y[tile].shape, 0)
            rule = f"{taps}{places}c,{taps}c->{places}c"
            numpy.einsum(rule, windows, filters, out=self._in_runs(result))
            copy(y[tile], result)

    def backward_data(self, scratch: Array, dx: Array, w: Array, dy: Array) -> None:
        tiles, filters = self.tiles, self._filters(scratch, w)
        buffer = self.buffers.get(scratch, "image", tiles.image_shape, 0)
        for samples in tiles.sample_runs():
            image = buffer[:, : dx[:, samples].shape[1]]
            image.fill(0)
            for tile in tiles.within(samples):
                windows = self._in_runs(tiles.rows_of(tiles.windows_of(image), tile))
                part = self._read(scratch, dy[tile])
                product = self.buffers.get(scratch, "product", part.shape)
                for tap in numpy.ndindex(*tiles.window):
                    windows[tap] += numpy.multiply(part, filters[tap], out=product)
            copy(dx[:, samples], image[tiles.inside])

    def backward_filter(self, scratch: Array, x: Array, dw: Array, dy: Array) -> None:
        total, term = (self.buffers.get(scratch, n, self.filter_shape) for n in ("filter", "term"))
        (taps, places), in_runs = self.labels, term.reshape(*self.tiles.window, -1)
        total.fill(0)
        for tile, windows in self._windows(scratch, x):
            rule = f"{taps}{places}c,{places}c->{taps}c"
            numpy.einsum(rule, windows, self._read(scratch, dy[tile]), out=in_runs)
            total += term
        dw = numpy.moveaxis(dw[:, 0, 0], 0, -1)
        store(dw, total.sum(-2) + dw if self.accumulates else total.sum(-2))

    def _in_runs(self, buffer: Array) -> Array:
        """A view whose last axis is the channels, or a whole row of them."""
        moved = numpy.moveaxis(buffer, 0, -1)
        return moved.reshape((*moved.shape[:-2], -1, self.repeats * len(buffer)), copy=False)

    def _filters(self, scratch: Array, w: Array) -> Array:
        filters = self.buffers.get(scratch, "filter", self.filter_shape)
        filters[..., 0, :] = numpy.moveaxis(w[:, 0, 0], 0, -1)
        filters[..., 1:, :] = filters[..., :1, :].copy()
        return filters

    def _read(self, scratch: Array, image: Array) -> Array:
        buffer = self.buffers.get(scratch, "tile", image.shape, 0)
        copy(buffer, image)
        return self._in_runs(buffer)

    def _windows(self, scratch: Array, x: Array) -> Iterator[tuple[Tile, Array]]:
        buffer = self.buffers.get(scratch, "image", self.tiles.image_shape, 0)
        return ((tile, self._in_runs(windows)) for tile, windows in self.tiles.gather(x, buffer))
