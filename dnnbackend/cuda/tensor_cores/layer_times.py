"""Models of our kernels' time for a layer, by which to choose a kernel and its tile.

The constants are microseconds, fitted on an H100 to chains of dependent launches.
"""

import math

from dnnbackend.cuda.device import CudaDevice
from dnnbackend.cuda.tensor_cores import direct
from dnnbackend.cuda.tensor_cores.layer import ITEM_BYTES, Layer, is_in_pieces
from dnnbackend.cuda.tensor_cores.schedule import Schedule, blocks_apart

# Of the whole GPU
_PER_MEMORY_BYTE = 2.9e-7
_PER_CACHE_BYTE = 7.6e-8
# Of a multiprocessor, in pipelined.cu
_START = 1.47
_PER_WARPGROUP = 0.033
_PER_BYTE = 2.9e-6
_RAGGED_ROWS = 1.92  # the factor for rows that straddle the cache's lines
_PER_CYCLE = 6.3e-4
_LONE_WARPGROUP = 1.04  # the factor where no other one fills its gaps
_PER_STEP = 0.1
_LOAD_LATENCY = 0.73
_PER_TURN = 0.15
_PER_SIDE_INPUT = 0.16
_PER_RESULT = 2.8e-5
_PER_SPECIAL_RESULT = 1.3e-4
_LONE_EPILOGUE = 1.76  # likewise
_PER_GATED = 2.0e-5
_PER_NORMALIZED = 3.0e-5
_SPLITTING = 0.33
_PER_SPLIT_SUM = 2.0e-4
_SHARING = 1.73  # the factor for two blocks on a multiprocessor
# Of a multiprocessor, in direct.cu
_DIRECT_START = 1.16
_PER_ROUND = 0.21
_PER_DIRECT_BYTE = 1.4e-5
_PER_DIRECT_WARP = 5.7e-3
_PER_THREADS_RESULT = 0.17
_GATHERING = 3.15  # the factor for bytes that are not loaded in pieces

CHEAP_ACTIVATIONS = "identity", "relu", "relu6", "clipped_relu", "leaky_relu", "hard_swish"


def _overlapped(*times: float) -> float:
    """A little more than the longest, as they never overlap perfectly."""
    return math.pow(sum(time**6 for time in times), 1 / 6)


def _of_memory(layer: Layer) -> float:
    items = sum(each.size for each in layer.problem.operands.values())
    return _PER_MEMORY_BYTE * ITEM_BYTES * items


def _loaded_bytes(schedule: Schedule) -> float:
    """In one step."""
    layer, step = schedule.layer, schedule.step
    x_bytes = step.x_bytes * min(1, layer.rows / schedule.tile.rows)
    nbytes = x_bytes + step.w_bytes / (schedule.turns if schedule.keeps_w else 1)
    return nbytes * (_RAGGED_ROWS if layer.channels % step.depth else 1)


def _of_step(schedule: Schedule, loaded_bytes: float) -> float:
    tile, step, prologue = schedule.tile, schedule.step, schedule.layer.prologue
    products = math.prod(step.window) * step.depth // 16 * tile.rows // 64
    # A narrow product waits for shared memory, not for the tensor cores.
    multiplying = _PER_CYCLE * products * max(tile.columns / 2, 16 + tile.columns / 4)
    per_element = _PER_NORMALIZED if prologue.has_norm else _PER_GATED if prologue.gate else 0
    preparing = per_element * tile.rows * step.depth
    if tile.members == 1:
        multiplying, preparing = multiplying * _LONE_WARPGROUP, preparing * _LONE_EPILOGUE
    is_refilled = schedule.stages < schedule.turns * schedule.steps_per_turn
    waiting = _LOAD_LATENCY / (schedule.stages - 1) if is_refilled else 0
    return _overlapped(multiplying + preparing, _PER_BYTE * loaded_bytes, _PER_STEP, waiting)


def of_pipelined(device: CudaDevice, schedule: Schedule) -> float:
    layer, tile, turns = schedule.layer, schedule.tile, schedule.turns
    loaded_bytes, results = _loaded_bytes(schedule), tile.rows * tile.columns
    loop = schedule.steps_per_turn * _of_step(schedule, loaded_bytes)
    is_cheap = layer.activation.mode in CHEAP_ACTIVATIONS
    finishing = results * (_PER_RESULT if is_cheap else _PER_SPECIAL_RESULT)
    if tile.splits > 1:
        busy = loop + _SPLITTING + _PER_SPLIT_SUM * results + finishing / tile.splits
        crowding = schedule.blocks / blocks_apart(device, tile.splits)
        busy *= max(_SHARING, math.ceil(crowding) * _SHARING / 2) if crowding > 1 else 1
    else:
        epilogue = _PER_TURN + finishing * (_LONE_EPILOGUE if tile.members == 1 else 1)
        epilogue += _PER_SIDE_INPUT if layer.side_input else 0
        # Between a team's turns, the others' loops may or may not hide its epilogue.
        laps, rest = divmod(turns - 1, tile.teams)
        between = max(loop, finishing)
        lap = _overlapped(tile.teams * loop, tile.teams * finishing, loop + epilogue)
        busy = loop + laps * lap + rest * between + epilogue
    of_cache = _PER_CACHE_BYTE * schedule.tiles * schedule.steps * loaded_bytes
    start = _START + _PER_WARPGROUP * tile.warpgroups
    return start + _overlapped(busy, of_cache, _of_memory(layer))


def of_direct(device: CudaDevice, layer: Layer, tile: direct.Tile) -> float:
    assert layer.x is not None
    blocks = -(-layer.rows // tile.rows) * -(-layer.columns // tile.columns)
    turns = -(-blocks // device.multiprocessors)
    nbytes = (min(tile.rows, layer.rows) + tile.columns) * layer.depth * ITEM_BYTES
    penalty = 1 if is_in_pieces(layer.x) and is_in_pieces(layer.w) else _GATHERING
    rounds = -(-layer.depth // (32 * tile.warps * tile.at_once))
    latency = _PER_ROUND * rounds + _PER_THREADS_RESULT * tile.rows * tile.columns / 32 / tile.warps
    work = _PER_DIRECT_BYTE * nbytes + _PER_DIRECT_WARP * tile.warps * tile.at_once
    return _DIRECT_START + _overlapped(latency + turns * work * penalty, _of_memory(layer))
