"""Convolution as matrix products: im2col and BLAS, or BLAS and col2im.

An operand that BLAS can read in place is not copied, so a 1 x 1 convolution is just a product.
"""

import math
from collections.abc import Iterator

import numpy

from dnnbackend.ops.convolution import ConvolutionProblem, filter_reach
from dnnbackend.reference.fast.buffers import Buffers, as_matrices, copy
from dnnbackend.reference.fast.tiles import Tile, Tiles
from dnnbackend.runtime.dtypes import Array, accumulator
from dnnbackend.runtime.spec import Layout, Shape

CACHED_TILE_BYTES = 2 << 20  # about the size of the per-core caches
LARGE_TILE_BYTES = 16 << 20

_POSITIONS_PER_FILTER = 4  # enough to amortise BLAS's repacking of the filters for each tile
_LONG_ROW = 32
_WIDE_PLANE = 512  # with this many positions, each sample is worth a product of its own


class Gemm:
    """Images are indexed `(channels, samples, *spatial)`, and filters `(groups, K, C, *window)`."""

    def __init__(self, problem: ConvolutionProblem, tile_bytes: int) -> None:
        conv, window, counts = problem.conv, problem.w.shape[2:], problem.y.shape[2:]
        self.dtype, self.groups = accumulator(problem.y.dtype), conv.groups
        self.accumulates = problem.accumulate
        self.is_pointwise = max(*window, *conv.stride) == 1 and counts == problem.x.shape[2:]
        reach = filter_reach(window, conv.dilation)
        self.overlaps = any(n > step for n, step in zip(reach, conv.stride, strict=True))
        self.channels_last = problem.layout == Layout.CHANNELS_LAST and conv.groups == 1
        if problem.kind == "backward_data" and self.overlaps:  # col2im adds along the last axis
            self.channels_last &= problem.x.shape[1] >= min(counts[-1], _LONG_ROW)

        filters, depth = problem.w.shape[0], problem.x.shape[1] * math.prod(window)
        column_bytes, plane = (depth + filters) * self.dtype.itemsize, math.prod(counts)
        positions = LARGE_TILE_BYTES // column_bytes
        if not self.is_pointwise:
            fewest = _POSITIONS_PER_FILTER * filters // conv.groups
            positions = min(positions, max(tile_bytes // column_bytes, fewest))
        elif plane >= _WIDE_PLANE and not self.channels_last:  # several samples would need a copy
            positions = min(positions, plane)
        self.tiles = tiles = Tiles(problem.x.shape, conv, window, counts, positions)

        # Windows overlap, so it is cheaper to convert x before it is gathered than after.
        x_is_channels_last = problem.x.layout == Layout.CHANNELS_LAST
        is_ready = problem.x.dtype == self.dtype and self.channels_last == x_is_channels_last
        self.copies_image = not self.is_pointwise and (tiles.is_padded or not is_ready)
        self.buffers = Buffers(
            self.dtype,
            image=math.prod(tiles.image_shape) if self.copies_image else 0,
            columns=depth * tiles.positions,
            product=filters * tiles.positions,
            filter=problem.w.size,
            term=problem.w.size if problem.kind == "backward_filter" else 0,
        )

    def forward(self, scratch: Array, x: Array, w: Array, y: Array) -> None:
        filters = self._filters(scratch, w)
        for tile, columns in self._columns(scratch, x):
            self._multiply(scratch, "product", filters, columns, y[tile])

    def backward_data(self, scratch: Array, dx: Array, w: Array, dy: Array) -> None:
        tiles, filters = self.tiles, self._filters(scratch, w).swapaxes(1, 2)
        if self.is_pointwise:
            for tile in tiles:
                part = self._read(scratch, "product", dy[tile])
                self._multiply(scratch, "columns", filters, part, dx[tile])
            return
        for samples in tiles.sample_runs():
            image = target = dx[:, samples]
            if self.copies_image:
                image = self._image(scratch, "image", tiles.image_shape)[:, : target.shape[1]]
            image.fill(0)
            windows = tiles.windows_of(image)
            for tile in tiles.within(samples):
                part = self._read(scratch, "product", dy[tile])
                tile_windows = tiles.rows_of(windows, tile)
                matrices, columns = self._columns_buffer(scratch, tile_windows.shape)
                numpy.matmul(filters, part, out=matrices)
                if self.overlaps:
                    for tap in numpy.ndindex(*tiles.window):
                        into = tile_windows[:, *tap]
                        numpy.add(into, columns[:, *tap], out=into)
                else:
                    copy(tile_windows, columns)
            if image is not target:
                copy(target, image[tiles.inside])

    def backward_filter(self, scratch: Array, x: Array, dw: Array, dy: Array) -> None:
        dw = self._in_depth_order(dw)
        total, buffer = as_matrices(dw, self.dtype, self.groups, 2), None
        if total is None:
            buffer = self.buffers.get(scratch, "filter", dw.shape)
            total = buffer.reshape(*dw.shape[:2], -1)
            if self.accumulates:
                copy(buffer, dw)
        term = self.buffers.get(scratch, "term", total.shape)
        for index, (tile, columns) in enumerate(self._columns(scratch, x)):
            part = self._read(scratch, "product", dy[tile])
            if index or self.accumulates:
                total += numpy.matmul(part, columns.swapaxes(1, 2), out=term)
            else:
                numpy.matmul(part, columns.swapaxes(1, 2), out=total)
        if buffer is not None:
            copy(dw, buffer)

    def _image(self, scratch: Array, name: str, shape: Shape) -> Array:
        return self.buffers.get(scratch, name, shape, 0 if self.channels_last else -1)

    def _grouped(self, packed: Array) -> Array:
        return packed.reshape(self.groups, len(packed) // self.groups, -1)

    def _read(self, scratch: Array, name: str, image: Array) -> Array:
        """An image as matrices: a view if possible, or else a copy in the named buffer."""
        if (matrices := as_matrices(image, self.dtype, self.groups, 1)) is not None:
            return matrices
        buffer = self._image(scratch, name, image.shape)
        copy(buffer, image)
        return self._grouped(buffer)

    def _multiply(self, scratch: Array, name: str, a: Array, b: Array, image: Array) -> None:
        """Writes a product to an image: directly, or through the named buffer."""
        if (matrices := as_matrices(image, self.dtype, self.groups, 1)) is not None:
            numpy.matmul(a, b, out=matrices)
        else:
            buffer = self._image(scratch, name, image.shape)
            numpy.matmul(a, b, out=self._grouped(buffer))
            copy(image, buffer)

    def _in_depth_order(self, w: Array) -> Array:
        """Orders the filter's axes like an im2col column, which may have its channels last."""
        return numpy.moveaxis(w, 2, -1) if self.channels_last else w

    def _filters(self, scratch: Array, w: Array) -> Array:
        w = self._in_depth_order(w)
        if (matrices := as_matrices(w, self.dtype, self.groups, 2)) is not None:
            return matrices
        buffer = self.buffers.get(scratch, "filter", w.shape)
        copy(buffer, w)
        return buffer.reshape(*w.shape[:2], -1)

    def _columns_buffer(self, scratch: Array, shape: Shape) -> tuple[Array, Array]:
        """Two views of the im2col buffer: as matrices, and in the shape of a tile's windows."""
        window, places = self.tiles.window, shape[1 + len(self.tiles.window) :]
        buffer = self._image(scratch, "columns", (shape[0] * math.prod(window), *places))
        if not self.channels_last:
            return self._grouped(buffer), buffer.reshape(shape)
        by_tap = buffer.reshape(*window, shape[0], *places)
        return self._grouped(buffer), numpy.moveaxis(by_tap, len(window), 0)

    def _columns(self, scratch: Array, x: Array) -> Iterator[tuple[Tile, Array]]:
        """im2col: each tile, with the matrices whose columns are its windows."""
        tiles = self.tiles
        if self.is_pointwise:
            yield from ((tile, self._read(scratch, "columns", x[tile])) for tile in tiles)
            return
        buffer = self._image(scratch, "image", tiles.image_shape) if self.copies_image else None
        for tile, windows in tiles.gather(x, buffer):
            matrices, columns = self._columns_buffer(scratch, windows.shape)
            copy(columns, windows)
            yield tile, matrices
