"""Chooses the tile with the most reuse that still fills the GPU, and the blocks to run it in."""

import math
from collections.abc import Iterable, Iterator

import attrs

from dnnbackend.gpu.kernels.axes import power_of_two
from dnnbackend.gpu.kernels.depthwise.tiles import REGISTERS, Axis, Layer, Tile, Tiling, ceil_div
from dnnbackend.gpu.kernels.source import THREADS

_SECTOR_BYTES = 32  # the least that memory delivers
_LAUNCH_TURNS = 4  # a thread sums so many tiles in the time that a second launch costs


def _adjacent_outs(layer: Layer, most: int) -> int:
    """Up to `most` channels, which are whole groups or a part of one."""
    # In channels-first, a thread gains only from channels that share their inputs.
    spans_groups = not layer.has_adjacent_columns and most % layer.group_outs == 0
    return math.gcd(most, layer.result.shape[1] if spans_groups else layer.group_outs)


def _sides(axis: Axis, most: int) -> list[int]:
    """A tile's lengths along an axis, from `most` cells down to one."""
    most = min(most, power_of_two(axis.tiles(1)))
    sides = [most >> shift for shift in range(most.bit_length())]
    # Most networks' sizes are multiples of 7.
    return [7 if n == 8 and 7 * axis.tiles(7) <= 8 * axis.tiles(8) else n for n in sides]


def _shrinking(layer: Layer, outs: int, band: int) -> Iterator[Tile]:
    """The tiles that fit in registers, from the one with the most reuse down to a single cell."""
    _, rows, columns = layer.axes
    if layer.has_adjacent_columns:
        # A warp's accesses have no gaps if each thread has one vector. Only a long window, whose
        # loads dominate, is worth several.
        vector = max(layer.vector(layer.result, 1, 8 * columns.cell)[1] // columns.cell, 1)
        widest = min(vector * power_of_two(ceil_div(columns.window, 8)), 8 if outs == 1 else 4)
        if rows.size == 1:  # with no rows to share a thread's set-up, its columns must
            widest = max(widest, 4)
        is_light = layer.problem.w.size <= 9 * layer.result.shape[1]
        downs, most_results = _sides(rows, 8), 16 if is_light and not layer.sums_filter else 32
        acrosses = [widest >> shift for shift in range(widest.bit_length())]
    else:
        is_deep = rows.count_in(2) > rows.count_in(1) + 1
        downs, most_results = _sides(rows, 1 if layer.group_ins > 1 else 2 if is_deep else 4), 64
        acrosses = _sides(columns, 8 if rows.size > 1 else 16)
        half, whole = (Tile(layer, outs, down, acrosses[0], band) for down in (2, 4))
        if layer.group_ins == 1 and half.unrolls and not whole.unrolls:
            downs = _sides(rows, 2)  # unrolling gains more than twice the rows would
    if band < rows.window:  # its rows would share nothing
        downs = [1]
    shapes = [(down, acrosses[0]) for down in downs] + [(1, across) for across in acrosses[1:]]
    for down, across in shapes:
        tile = Tile(layer, outs, down, across, band)
        if tile.results <= most_results and tile.registers <= REGISTERS - 48 and tile.is_feasible:
            yield tile


def _first_to_fill(tiles: Iterable[Tile], threads: int, least_cells: int = 2) -> Tile | None:
    """The first that gives so many threads. Below a few cells, more threads no longer help."""
    chosen = None
    for chosen in tiles:
        if chosen.threads >= threads or chosen.rows * chosen.columns <= least_cells:
            break
    return chosen


def _data_tile(layer: Layer, processors: int) -> Tile | None:
    most = 2 if layer.group_ins == 1 else 8 if layer.has_adjacent_columns else 4
    window, full = layer.axes[1].window, processors * THREADS
    shares_loads = most == 2 and layer.axes[2].stride == 1 and not layer.has_adjacent_columns
    # A group's channels share their loads, but a small problem gains more from extra threads.
    for outs in 8, 4, 2:
        if outs <= most:
            tiles = _shrinking(layer, _adjacent_outs(layer, outs), window)
            tile = _first_to_fill(tiles, full, 4 if shares_loads else 2)
            if tile and 2 * tile.threads >= full:
                break
    return tile


def _filter_tile(layer: Layer, processors: int) -> Tile | None:
    """The whole window loads least. Bands of one row give more threads, with fewer sums each."""
    window, full = layer.axes[1].window, processors * THREADS
    if layer.group_ins == 1:
        whole = _shrinking(layer, _adjacent_outs(layer, 2), window)
        if layer.has_adjacent_columns:
            tile = _first_to_fill(whole, full // 4)
        else:  # adding up a block's sums pays only after several tiles
            tile = next((t for t in whole if t.threads >= 4 * full and t.columns > 4), None)
        if tile:
            return tile
    for outs in (8, 4) if layer.group_ins > 8 else (4,):  # a wide group is limited by its loads
        tile = next(_shrinking(layer, _adjacent_outs(layer, outs), 1), None)
        if tile and tile.threads >= full:
            return tile
    outs, columns = (2, 4) if layer.axes[2].window <= 16 else (1, 8)
    tiles = _shrinking(layer, _adjacent_outs(layer, outs), 1)
    return next((tile for tile in tiles if tile.columns <= columns), None)


def _block(tile: Tile, threads: int, most_lanes: int) -> tuple[int, int]:
    """Lanes and workers. What is adjacent in memory gets its threads first."""
    if tile.layer.has_adjacent_columns:
        workers = min(threads, tile.count)
        return min(threads // workers, tile.max_lanes, tile.lane_count), workers
    lanes = _evened(tile.lane_count, min(most_lanes, tile.max_lanes))
    return lanes, min(threads // lanes, tile.count)


def _evened(count: int, most: int) -> int:
    """The least part, up to `most`, that divides `count` into as few parts."""
    return ceil_div(count, ceil_div(count, most))


def _in_whole_sectors(tile: Tile, usual: int) -> int | None:
    """Lanes near the usual number, such that no two blocks share a sector of the result."""
    sector = max(_SECTOR_BYTES // (tile.outs * tile.layer.result.dtype.itemsize), 1)
    if tile.layer.has_adjacent_columns or tile.lane_count % sector or usual % sector:
        return None
    counts = [lanes for lanes in range(usual, 2 * usual, sector) if lanes <= tile.max_lanes]
    return min(counts, key=lambda lanes: -tile.lane_count % lanes, default=None)


def _data_tiling(tile: Tile) -> Tiling:
    threads, usual = THREADS // 2, 32 // tile.outs
    lanes, workers = _block(tile, threads, usual)
    if tile.lane_count > usual and (whole := _in_whole_sectors(tile, usual)):
        lanes, workers = whole, min(threads // whole, tile.count)
    return Tiling(tile, lanes, workers, ceil_div(tile.count, workers))


def _filter_tiling(tile: Tile, processors: int) -> Tiling:
    # In one launch, narrow blocks spread the lanes over the GPU.
    each = tile.lane_count * tile.bands // processors
    if tile.layer.has_adjacent_columns:
        threads = THREADS // 2 if each else THREADS
        workers = min(threads // min(power_of_two(each // 4 + 1), 4), tile.count)
        lanes = max(min(threads // workers, each), 1)
    else:
        lanes, workers = _block(tile, THREADS, min(max(power_of_two(each), 4), 16))
    alone = Tiling(tile, lanes, workers, 1)
    turns, full = ceil_div(tile.count, workers), processors * THREADS
    threads = alone.blocks * lanes * workers
    if turns <= _LAUNCH_TURNS or threads >= 2 * full or (turns <= 8 and 4 * threads >= 3 * full):
        return alone
    lanes = _evened(tile.lane_count, 4 if tile.layer.has_adjacent_columns else 16)
    shared = Tiling(tile, lanes, min(THREADS // 2 // lanes, tile.count), 1)
    wanted = processors * 2 * tile.resident_blocks // shared.blocks
    shares = _evened(ceil_div(tile.count, shared.workers), max(wanted, 1))
    return attrs.evolve(shared, shares=shares)


def choose_tiling(layer: Layer, processors: int) -> Tiling | None:
    """None if even the smallest tile is too large, as under a window hundreds of taps wide."""
    tile = (_filter_tile if layer.sums_filter else _data_tile)(layer, processors)
    tile = tile or Tile(layer, 1, 1, 1, 1 if layer.sums_filter else layer.axes[1].window)
    if not tile.is_feasible:
        return None
    return tiling_of(tile, processors)


def tiling_of(tile: Tile, processors: int) -> Tiling:
    return _filter_tiling(tile, processors) if tile.layer.sums_filter else _data_tiling(tile)
