"""Winograd's F(4 x 4, 3 x 3): 36 products for 16 outputs, where the plain sum has 144.

Correlation is the transpose of multiplying polynomials, and that can be done by evaluating both
at six points, multiplying the values and interpolating. Each of those steps is a small matrix.
"""

import functools
import math
from collections.abc import Iterator

import attrs
import numpy

from dnnbackend.ops.convolution import ConvolutionProblem
from dnnbackend.reference.fast.buffers import Buffers, copy
from dnnbackend.reference.fast.tiles import Tile, Tiles
from dnnbackend.runtime.dtypes import FLOATS, Array, DType, accumulator
from dnnbackend.runtime.spec import Layout, Shape

TILE_BYTES = 4 << 20
# The fewest terms per result. The transforms' rounding exceeds the error allowed for a shorter sum,
# or for one that is mostly padding, as in an image smaller than a patch.
SHORTEST_SUM = 144

_POINTS = 0, 1, -1, 0.5, -2  # and infinity; reciprocals round less than the usual 2 and -2
_OUTPUTS, _TAPS, _INPUTS = 4, 3, 6  # along each axis of a patch
_PRODUCTS = _INPUTS**2


def _evaluation(coefficients: int) -> Array:
    """The matrix that evaluates a polynomial at each point. Infinity gives its last coefficient."""
    finite = numpy.vander(_POINTS, coefficients, increasing=True)
    return numpy.vstack([finite, numpy.eye(coefficients)[-1]])


@functools.cache
def _transforms(dtype: DType) -> list[Array]:
    """The input, filter and output transforms, each as one matrix over both axes."""
    # Each of Lagrange's polynomials vanishes at all other points. Their coefficients are exact
    # in binary so long as their divisors go to the filter's transform.
    roots = [[point for point in _POINTS if point != own] for own in (*_POINTS, math.inf)]
    lagrange = numpy.array([[*numpy.poly(each)[::-1], 0][:_INPUTS] for each in roots])
    divisors = (lagrange * _evaluation(_INPUTS)).sum(1, keepdims=True)
    one_axis = lagrange, _evaluation(_TAPS) / divisors, _evaluation(_OUTPUTS)
    return [numpy.kron(each, each).astype(dtype) for each in one_axis]


def applies(problem: ConvolutionProblem) -> bool:
    conv = problem.conv
    is_plain = max(*conv.stride, *conv.dilation, conv.groups) == 1 and not problem.accumulate
    result = problem.w if problem.kind == "backward_filter" else problem.y
    fills_a_patch = min(*problem.x.shape[2:], *problem.y.shape[2:]) >= _OUTPUTS
    is_long = fills_a_patch and problem.flops // (2 * result.size) >= SHORTEST_SUM
    return (
        is_plain and is_long and problem.dtype in FLOATS and problem.w.shape[2:] == (_TAPS, _TAPS)
    )


class Winograd:
    """Operands are indexed as in `Gemm`. Each position of a tile is one 4 x 4 patch of outputs."""

    def __init__(self, problem: ConvolutionProblem) -> None:
        self.dtype = dtype = accumulator(problem.y.dtype)
        self.channels_last = problem.layout == Layout.CHANNELS_LAST
        self.taps = numpy.s_[..., ::-1, ::-1] if problem.conv.flip_filter else numpy.s_[...]
        self.input_transform, self.filter_transform, self.output_transform = _transforms(dtype)

        (filters, channels, *_), sizes = problem.w.shape, problem.y.shape[2:]
        # More padding rounds the output up to whole patches.
        pads = zip(problem.conv.padding, sizes, strict=True)
        padding = tuple((before, after + -size % _OUTPUTS) for (before, after), size in pads)
        stride = _OUTPUTS, _OUTPUTS
        conv = attrs.evolve(problem.conv, padding=padding, stride=stride, flip_filter=False)
        counts, widest = tuple(math.ceil(n / _OUTPUTS) for n in sizes), max(filters, channels)
        positions = max(TILE_BYTES // (_PRODUCTS * widest * dtype.itemsize), min(filters, channels))
        self.tiles = tiles = Tiles(problem.x.shape, conv, (_INPUTS, _INPUTS), counts, positions)
        self.buffers = Buffers(
            dtype,
            image=math.prod(tiles.image_shape),
            values=_PRODUCTS * widest * tiles.positions,
            spare=_PRODUCTS * widest * tiles.positions,
            outputs=_OUTPUTS**2 * filters * tiles.positions,
            taps=problem.w.size,
            filter=_PRODUCTS * filters * channels,
            term=_PRODUCTS * filters * channels if problem.kind == "backward_filter" else 0,
        )

    def forward(self, scratch: Array, x: Array, w: Array, y: Array) -> None:
        taps = self._taps(scratch, w)
        copy(taps, w[0][self.taps])
        filters = self.buffers.get(scratch, "filter", (_PRODUCTS, *w.shape[1:3]))
        numpy.matmul(
            self.filter_transform, taps.reshape(-1, _TAPS**2).T, out=filters.reshape(_PRODUCTS, -1)
        )
        for tile, places, inputs in self._inputs(scratch, x):
            products, matrices = self._buffer(scratch, "spare", len(y), places)
            numpy.matmul(filters, inputs, out=matrices)
            flat, patches = self._patches(scratch, len(y), places)
            numpy.matmul(self.output_transform.T, products, out=flat)
            for part, patch in self._pieces(y, tile, patches):
                copy(part, patch)

    def backward_filter(self, scratch: Array, x: Array, dw: Array, dy: Array) -> None:
        shape = _PRODUCTS, *dw.shape[1:3]
        total, term = (self.buffers.get(scratch, name, shape) for name in ("filter", "term"))
        total.fill(0)
        for tile, places, inputs in self._inputs(scratch, x):
            flat, patches = self._patches(scratch, len(dy), places)
            flat.fill(0)
            for part, patch in self._pieces(dy, tile, patches):
                copy(patch, part)
            products, matrices = self._buffer(scratch, "spare", len(dy), places)
            numpy.matmul(self.output_transform, flat, out=products)
            total += numpy.matmul(matrices, inputs.swapaxes(1, 2), out=term)
        taps = self._taps(scratch, dw)
        numpy.matmul(
            total.reshape(_PRODUCTS, -1).T, self.filter_transform, out=taps.reshape(-1, _TAPS**2)
        )
        copy(dw[0][self.taps], taps)

    def _taps(self, scratch: Array, w: Array) -> Array:
        return self.buffers.get(scratch, "taps", w.shape[1:])

    def _buffer(
        self, scratch: Array, name: str, channels: int, places: Shape, rows: int = _PRODUCTS
    ) -> tuple[Array, Array]:
        """Two views of a buffer: one row per point, and one (channels, places) matrix per point."""
        count = math.prod(places)
        matrices = self.buffers.get(
            scratch, name, (rows, channels, count), 1 if self.channels_last else 2
        )
        return self.buffers.get(scratch, name, (rows, channels * count)), matrices

    def _patches(self, scratch: Array, filters: int, places: Shape) -> tuple[Array, Array]:
        flat, matrices = self._buffer(scratch, "outputs", filters, places, _OUTPUTS**2)
        return flat, matrices.reshape(_OUTPUTS, _OUTPUTS, filters, *places)

    def _pieces(self, y: Array, tile: Tile, patches: Array) -> Iterator[tuple[Array, Array]]:
        """For each offset within a patch, matching views of y and of `patches`, cropped to y."""
        y = y[:, tile[1], tile[2].start * _OUTPUTS : tile[2].stop * _OUTPUTS]
        for row, column in numpy.ndindex(_OUTPUTS, _OUTPUTS):
            if (part := y[..., row::_OUTPUTS, column::_OUTPUTS]).size:
                yield part, patches[row, column, ..., : part.shape[2], : part.shape[3]]

    def _inputs(self, scratch: Array, x: Array) -> Iterator[tuple[Tile, Shape, Array]]:
        """Each tile, the shape of its grid of patches, and their transforms as matrices."""
        image = self.buffers.get(
            scratch, "image", self.tiles.image_shape, 0 if self.channels_last else -1
        )
        for tile, windows in self.tiles.gather(x, image):
            places = windows.shape[3:]
            flat, matrices = self._buffer(scratch, "spare", len(x), places)
            copy(matrices.reshape(_INPUTS, _INPUTS, len(x), *places), numpy.moveaxis(windows, 0, 2))
            values, matrices = self._buffer(scratch, "values", len(x), places)
            numpy.matmul(self.input_transform, flat, out=values)
            yield tile, places, matrices
