"""Convolution as matrix products, one tile of its output at a time.

For each group there are three matrices. `columns` has a row for each output position, which holds
the input's window there. `y` has the same rows, and `w` has a row for each filter. Then

    y = columns @ w.T        dcolumns = dy @ w        dw = dy.T @ columns

im2col copies the windows out of x, and col2im adds those of `dcolumns` into dx. Sums that span
several products are kept in float32 for 16-bit data.
"""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator

import attrs

from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.convolution import ConvolutionProblem, filter_reach
from dnnbackend.ops.features import Feature
from dnnbackend.planning.lowerings.recipe import Recipe
from dnnbackend.planning.lowerings.tiles import Tile, runs, tiles
from dnnbackend.planning.steps import Slot
from dnnbackend.runtime.dtypes import DType, accumulator, float64, int8
from dnnbackend.runtime.spec import Layout, TensorSpec, packed_strides

TILE_BYTES = 64 << 20
_SMALLEST_TILE_BYTES = 1 << 20  # below this, launches would cost more than the work
_MAX_STEPS = 1 << 15


class _TooManyStepsError(Exception):
    pass


class _OverLimitError(Exception):
    pass


def convolution_as_matmul(problem: ConvolutionProblem, recipe: Recipe) -> bool:
    try:
        getattr(_Builder(recipe, problem), problem.kind)()
    except _TooManyStepsError:
        return False
    except _OverLimitError:
        pass  # a temporary exceeds the limit by itself, so it will be refused for that
    return True


def _transposed(matrices: Slot) -> Slot:
    return matrices.permute((0, 2, 1))


def _part(image: Slot, tile: Tile) -> Slot:
    samples, *positions = (slice(each.start, each.stop) for each in tile)
    return image[(samples, slice(None), *positions)]


class _Builder:
    def __init__(self, recipe: Recipe, problem: ConvolutionProblem) -> None:
        self.recipe, self.problem, self.groups = recipe, problem, problem.conv.groups
        self.channels_last = problem.layout == Layout.CHANNELS_LAST
        self.window = problem.w.shape[2:]
        self.w = recipe["dw" if problem.kind == "backward_filter" else "w"]
        if problem.conv.flip_filter:
            self.w = self.w[(..., *[slice(None, None, -1)] * len(self.window))]
        # Sums of int8 products are exact in float64, as they are not in float32.
        self.dtype = float64 if problem.dtype == int8 else problem.dtype
        reach = filter_reach(self.window, problem.conv.dilation)
        overlaps = any(map(operator.gt, reach, problem.conv.stride))
        self.is_summed = problem.kind == "backward_data" and overlaps
        self.column_dtype = accumulator(self.dtype) if self.is_summed else self.dtype
        is_dense = problem.features.isdisjoint({Feature.PADDING, Feature.STRIDE})
        self.is_pointwise = is_dense and math.prod(self.window) == 1  # x is its own columns
        is_written = problem.kind == "backward_data"
        self._runs = functools.cache(functools.partial(runs, problem, disjoint=is_written))
        self._buffers: dict[str, Slot] = {}
        self.tiles = self._tiles()

    # The three directions, each named after its `kind`

    def forward(self) -> None:
        w = _transposed(self._read("w", self.w, self._filter_rows))
        for tile in self.tiles:
            columns = self._im2col(tile)
            with self._written("y", _part(self.recipe["y"], tile), self._position_rows) as y:
                self._multiply(columns, w, y)

    def backward_data(self) -> None:
        w = self._read("w", self.w, self._filter_rows)
        if self.is_pointwise:
            for tile in self.tiles:
                with self._written("x", _part(self.recipe["dx"], tile), self._position_rows) as dx:
                    self._multiply(self._dy(tile), w, dx)
            return
        # Tiles of one sample overlap in dx, so its sum is complete only after the last tile.
        for samples, its_tiles in itertools.groupby(self.tiles, operator.itemgetter(0)):
            dx = total = self.recipe["dx"][samples.start : samples.stop]
            if dx.dtype != self.column_dtype:
                total = self._buffer("total", self._packed(dx, self.column_dtype))
            if not self._covers_x_once():
                self.recipe.fill(total)
            for tile in its_tiles:
                self._multiply(self._dy(tile), w, columns := self._columns(tile))
                for windows, part in self._windows(total, columns, tile):
                    if self.is_summed:
                        self.recipe.elementwise("add", windows, part, windows)
                    else:
                        self.recipe.copy(part, windows)
            if total is not dx:
                self.recipe.copy(total, dx)

    def backward_filter(self) -> None:
        recipe, dw, accumulates = self.recipe, self.w, self.problem.accumulate

        def product(tile: Tile, result: Slot, accumulate: bool = False) -> None:
            self._multiply(_transposed(self._dy(tile)), self._im2col(tile), result, accumulate)

        if len(self.tiles) == 1 and not accumulates:
            with self._written("w", dw, self._filter_rows) as result:
                product(self.tiles[0], result)
            return
        total = recipe.temporary(self._packed(dw, accumulator(dw.dtype)))
        if accumulates:
            recipe.copy(dw, total)
        for index, tile in enumerate(self.tiles):
            product(tile, self._filter_rows(total), accumulates or index > 0)
        recipe.copy(total, dw)

    def _multiply(self, a: Slot, b: Slot, y: Slot, accumulate: bool = False) -> None:
        if self.groups == 1:
            a, b, y = a[0], b[0], y[0]
        self.recipe.matmul(a, b, y, accumulate)

    def _dy(self, tile: Tile) -> Slot:
        return self._read("y", _part(self.recipe["dy"], tile), self._position_rows)

    # Tiles, and the windows in them

    def _covers_x_once(self) -> bool:
        """Whether the windows partition x, as in a patch embedding."""
        problem = self.problem
        covered = tuple(map(operator.mul, self.window, problem.y.shape[2:]))
        is_inside = not self.is_summed and Feature.PADDING not in problem.features
        return is_inside and covered == problem.x.shape[2:]

    def _tiles(self) -> list[Tile]:
        x, (batch, filters, *sizes) = self.problem.x, self.problem.y.shape
        limit, positions = self.recipe.scratch_limit, math.prod(sizes)
        budget = TILE_BYTES
        if limit is not None:  # the other half is for the filter's copies, and the steps
            budget = min(max(limit // 2, _SMALLEST_TILE_BYTES), budget)
        per_position = x.shape[1] * math.prod(self.window) + filters
        if self.column_dtype != self.dtype:
            per_position += x.size // (batch * positions)
        most = max(budget // (per_position * self.column_dtype.itemsize), 1)
        if x.rank == 5 and self.groups > 1:  # with the samples, windows would have nine axes
            most = min(most, positions)
        whole = [self._runs(axis, range(size)) for axis, size in enumerate(sizes)]
        if math.ceil(batch * positions / most) * max(math.prod(map(len, whole)), 1) > _MAX_STEPS:
            raise _TooManyStepsError
        return list(tiles((batch, *sizes), most))

    def _columns(self, tile: Tile) -> Slot:
        """Laid out like x, so that copies between the two run along memory."""
        rows, depth = math.prod(map(len, tile)), math.prod(self.problem.w.shape[1:])
        shape = (self.groups, rows, depth) if self.channels_last else (self.groups, depth, rows)
        columns = self._buffer("columns", TensorSpec(shape, self.column_dtype))
        return columns if self.channels_last else _transposed(columns)

    def _im2col(self, tile: Tile) -> Slot:
        x = self.recipe["x"]
        if self.is_pointwise:
            return self._read("x", _part(x, tile), self._position_rows)
        columns = self._columns(tile)
        pairs = list(self._windows(x[tile[0].start : tile[0].stop], columns, tile))
        if sum(part.spec.size for _, part in pairs) < columns.spec.size:  # the rest is padding
            self.recipe.fill(columns.strided([columns.spec.size], [1]))
        for windows, part in pairs:
            self.recipe.copy(windows, part)
        return columns

    def _windows(self, image: Slot, columns: Slot, tile: Tile) -> Iterator[tuple[Slot, Slot]]:
        """Matching views of a tile's samples and of its columns, which cover all but the padding.

        Their axes are the group, the sample, the channel in the group, the outputs and the taps.
        """
        conv, channels, (samples, *outputs) = self.problem.conv, self.problem.w.shape[1], tile
        per_sample, per_channel, *per_pixel = image.strides
        in_image = [channels * per_channel, per_sample, per_channel]
        for steps in conv.stride, conv.dilation:
            in_image += map(operator.mul, steps, per_pixel)

        per_group, per_row, per_column = columns.strides
        sample_step, *output_steps = (per_row * n for n in packed_strides([*map(len, tile)]))
        _, *column_steps = packed_strides((1, channels, *self.window), self.problem.layout)
        channel_step, *tap_steps = (per_column * n for n in column_steps)
        in_columns = [per_group, sample_step, channel_step, *output_steps, *tap_steps]

        along_axes = [self._runs(axis, each) for axis, each in enumerate(outputs)]
        for box in itertools.product(*along_axes):
            sizes = [self.groups, len(samples), channels]
            sizes += [len(run.outputs) for run in box] + [len(run.taps) for run in box]
            image_start = sum(run.start * step for run, step in zip(box, per_pixel, strict=True))
            corner = [
                run.outputs.start - each.start for run, each in zip(box, outputs, strict=True)
            ]
            corner += [run.taps.start for run in box]
            columns_start = sum(map(operator.mul, corner, output_steps + tap_steps))
            yield (
                image.strided(sizes, in_image, image_start),
                columns.strided(sizes, in_columns, columns_start),
            )

    # Operands as a matrix for each group. Those that have no such view are copied.

    def _filter_rows(self, w: Slot) -> Slot:
        if self.channels_last:
            w = w.permute((0, *range(2, w.spec.rank), 1))
        return w.reshape((self.groups, w.shape[0] // self.groups, -1))

    def _position_rows(self, image: Slot) -> Slot:
        rows = image.permute((0, *range(2, image.spec.rank), 1))
        return rows.reshape((-1, self.groups, image.shape[1] // self.groups)).permute((1, 0, 2))

    def _read(self, name: str, operand: Slot, matrices: Callable[[Slot], Slot]) -> Slot:
        if (staged := self._staged(name, operand, matrices)) is not operand:
            self.recipe.copy(operand, staged)
        return matrices(staged)

    @contextlib.contextmanager
    def _written(
        self, name: str, operand: Slot, matrices: Callable[[Slot], Slot]
    ) -> Iterator[Slot]:
        staged = self._staged(name, operand, matrices)
        yield matrices(staged)
        if staged is not operand:
            self.recipe.copy(staged, operand)

    def _staged(self, name: str, operand: Slot, matrices: Callable[[Slot], Slot]) -> Slot:
        """The operand if it can be viewed as these matrices, or else a buffer for a copy."""
        with contextlib.suppress(InvalidArgumentError):
            if matrices(operand).dtype == self.dtype:
                return operand
        if name == "w" or self.channels_last:
            return self._buffer(name, self._packed(operand, self.dtype))
        # The samples go inside the channels, so that all positions lie along one axis.
        swap = (1, 0, *range(2, operand.spec.rank))
        return self._buffer(name, TensorSpec(operand.permute(swap).shape, self.dtype)).permute(swap)

    def _packed(self, like: Slot, dtype: DType) -> TensorSpec:
        return TensorSpec.packed(like.shape, dtype, self.problem.layout)

    def _buffer(self, name: str, spec: TensorSpec) -> Slot:
        """A temporary that each tile uses in turn."""
        if name not in self._buffers or self._buffers[name].nbytes < spec.nbytes:
            self._buffers[name] = self.recipe.temporary(spec)
        if (limit := self.recipe.scratch_limit) is not None and spec.nbytes > limit:
            raise _OverLimitError
        return attrs.evolve(self._buffers[name], spec=spec)
