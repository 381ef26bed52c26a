"""Convolution as matrix products: im2col and BLAS, or BLAS and col2im, a tile at a time.

A tile is some whole samples, or some rows of one sample's output, so that the buffers stay
bounded however large the batch. They all lie in the call's scratch.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy
from numpy.lib.stride_tricks import as_strided

from dnnbackend.ops.convolution import ConvolutionProblem, filter_reach
from dnnbackend.ops.problem import ALL_FEATURES
from dnnbackend.ops.window import interior, padded_sizes
from dnnbackend.planning.runner import Call, Runner
from dnnbackend.reference.formulas.windows import taps
from dnnbackend.runtime.dtypes import Array, accumulator, store
from dnnbackend.runtime.regions import Regions
from dnnbackend.runtime.spec import Shape

TILE_BYTES = 4 << 20


class _Tile(NamedTuple):
    samples: slice
    rows: slice  # of the output's first spatial axis


class _Gemm:
    """Buffers are `(channels, samples, *spatial)`, so one product for each group serves a tile."""

    def __init__(self, problem: ConvolutionProblem) -> None:
        self.problem, self.conv = problem, problem.conv
        self.dtype = accumulator(problem.y.dtype)
        batch, self.channels, *sizes = problem.x.shape
        self.window, self.counts = problem.w.shape[2:], problem.y.shape[2:]
        self.padded = padded_sizes(tuple(sizes), self.conv.padding)
        self.depth = self.channels * math.prod(self.window)

        filters, row = problem.w.shape[0], math.prod(self.counts[1:])
        row_bytes = (self.depth + filters) * row * self.dtype.itemsize
        image_bytes = self.channels * math.prod(self.padded) * self.dtype.itemsize
        self.rows = min(max(TILE_BYTES // row_bytes, 1), self.counts[0])
        self.samples = min(max(TILE_BYTES // (row_bytes * self.counts[0] + image_bytes), 1), batch)

        positions = self.samples * self.rows * row
        sizes_by_name = {
            "image": self.channels * self.samples * math.prod(self.padded),
            "columns": self.depth * positions,
            "product": filters * positions,
            "filter": problem.w.size,
            "partial": problem.w.size * (problem.kind == "backward_filter"),
        }
        regions, itemsize = Regions(), self.dtype.itemsize
        self.offsets = {name: regions.add(n * itemsize).offset for name, n in sizes_by_name.items()}
        self.scratch_bytes = regions.nbytes
        reach = filter_reach(self.window, self.conv.dilation)
        self.is_pointwise = max(reach) == 1 and self.padded == tuple(sizes)

    def buffer(self, scratch: Array, name: str, shape: Shape) -> Array:
        return numpy.ndarray(shape, self.dtype, scratch.data, self.offsets[name])

    def sample_runs(self) -> Iterator[slice]:
        batch = self.problem.x.shape[0]
        return (slice(at, min(at + self.samples, batch)) for at in range(0, batch, self.samples))

    def row_runs(self) -> Iterator[slice]:
        rows = self.counts[0]
        return (slice(at, min(at + self.rows, rows)) for at in range(0, rows, self.rows))

    def as_matrices(self, array: Array, row_axes: int = 1) -> Array:
        """One matrix for each group, from an array whose first axis is the channels."""
        return array.reshape(self.conv.groups, -1, math.prod(array.shape[row_axes:]))

    def staged(self, scratch: Array, name: str, array: Array) -> Array:
        """The array, packed and in the computing type: itself, or a copy in the named buffer."""
        if array.dtype == self.dtype and array.flags.c_contiguous:
            return array
        copy = self.buffer(scratch, name, array.shape)
        copy[...] = array
        return copy

    def oriented(self, w: Any) -> Array:
        array = numpy.asarray(w)
        return numpy.flip(array, tuple(range(2, array.ndim))) if self.conv.flip_filter else array

    def blank_image(self, scratch: Array, samples: int) -> tuple[Array, Array]:
        """A zeroed, padded image, and its part within the padding."""
        image = self.buffer(scratch, "image", (self.channels, samples, *self.padded))
        image.fill(0)
        return image, image[interior(self.problem.x.shape[2:], self.conv.padding)]

    def columns(self, scratch: Array, x: Array) -> Iterator[tuple[_Tile, Array]]:
        """im2col: each tile, with the matrices whose columns are its windows."""
        for samples in self.sample_runs():
            image = x[samples].swapaxes(0, 1)
            if not self.is_pointwise:
                padded, inside = self.blank_image(scratch, image.shape[1])
                inside[...], image = image, padded
            channel, sample, *steps = image.strides
            windows = as_strided(
                image,
                (self.channels, *self.window, image.shape[1], *self.counts),
                (
                    channel,
                    *(step * gap for step, gap in zip(steps, self.conv.dilation, strict=True)),
                    sample,
                    *(step * hop for step, hop in zip(steps, self.conv.stride, strict=True)),
                ),
            )
            row_axes = 1 + len(self.window)
            for rows in self.row_runs():
                part = windows[(*[slice(None)] * (row_axes + 1), rows)]
                matrices = self.as_matrices(self.staged(scratch, "columns", part), row_axes)
                yield _Tile(samples, rows), matrices

    def forward(self, call: Call) -> None:
        scratch, y = numpy.asarray(call.scratch), numpy.asarray(call.y)
        w = self.as_matrices(self.staged(scratch, "filter", self.oriented(call.w)))
        for tile, columns in self.columns(scratch, numpy.asarray(call.x)):
            target = y[tile.samples, :, tile.rows].swapaxes(0, 1)
            direct = target.dtype == self.dtype and target.flags.c_contiguous
            product = target if direct else self.buffer(scratch, "product", target.shape)
            numpy.matmul(w, columns, out=self.as_matrices(product))
            if not direct:
                store(target, product)

    def backward_data(self, call: Call) -> None:
        scratch, dy, dx = (numpy.asarray(each) for each in (call.scratch, call.dy, call.dx))
        w = self.as_matrices(self.staged(scratch, "filter", self.oriented(call.w)))
        for samples in self.sample_runs():
            image, inside = self.blank_image(scratch, samples.stop - samples.start)
            for rows in self.row_runs():
                part = self.staged(scratch, "product", dy[samples, :, rows].swapaxes(0, 1))
                shape = (self.channels, *self.window, *part.shape[1:])
                columns = self.buffer(scratch, "columns", shape)
                matrices = self.as_matrices(columns, 1 + len(self.window))
                numpy.matmul(w.swapaxes(1, 2), self.as_matrices(part), out=matrices)
                by_tap = numpy.moveaxis(columns, 0, len(self.window))
                below = image[:, :, rows.start * self.conv.stride[0] :]
                for tap, met in taps(
                    self.window, part.shape[2:], self.conv.stride, self.conv.dilation
                ):
                    below[met] += by_tap[tap]
            store(dx[samples].swapaxes(0, 1), inside)

    def backward_filter(self, call: Call) -> None:
        scratch, dy, dw = (
            numpy.asarray(call.scratch),
            numpy.asarray(call.dy),
            self.oriented(call.dw),
        )
        total, term = (self.buffer(scratch, name, dw.shape) for name in ("filter", "partial"))
        total[...] = dw if self.problem.accumulate else 0
        for tile, columns in self.columns(scratch, numpy.asarray(call.x)):
            part = self.staged(scratch, "product", dy[tile.samples, :, tile.rows].swapaxes(0, 1))
            numpy.matmul(self.as_matrices(part), columns.swapaxes(1, 2), out=self.as_matrices(term))
            total += term
        store(dw, total)


def gemm_runner(problem: ConvolutionProblem) -> Runner:
    gemm = _Gemm(problem)
    launch = numpy.errstate(all="ignore")(getattr(gemm, problem.kind))
    return Runner(
        "gemm", launch, scratch_bytes=gemm.scratch_bytes, handles=ALL_FEATURES, deterministic=True
    )
