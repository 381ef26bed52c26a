"""Models of our kernels' time for a layer, by which to choose a kernel and its tile.

The constants are microseconds, fitted to chains of dependent launches on an H200, whose
multiprocessors are those of an H100. The speed of memory is an H100's.
"""

import math

from dnnbackend.cuda.device import CudaDevice
from dnnbackend.cuda.tensor_cores import direct
from dnnbackend.cuda.tensor_cores.layer import ITEM_BYTES, Layer, is_in_pieces
from dnnbackend.cuda.tensor_cores.schedule import Schedule, blocks_apart

# Of the whole GPU
_PER_MEMORY_BYTE = 3.5e-7
_PER_CACHE_BYTE = 5.9e-8
# Of a multiprocessor, in pipelined.cu
_START = 1.72
_PER_WARPGROUP = 0.023
_RAGGED_ROWS = 1.98  # the factor for rows that straddle the cache's lines
_PER_COLUMN = 2.8e-4  # of a product of 64 rows, 16 deep
_PER_SHARED_BYTE = 3.2e-6
_PER_ROW = 6.2e-4
_LONE_WARPGROUP = 1.03  # the factor where no other one fills its gaps
_PER_STEP = 0.1
_LOAD_LATENCY = 0.55
_PER_TURN = 0.2
_PER_SIDE_INPUT = 0.041
_PER_RESULT = 1.1e-5
_PER_SPECIAL_RESULT = 8.4e-5
_LONE_EPILOGUE = 1.53  # likewise, for its arithmetic
_PER_GATED = 1.4e-5
_PER_NORMALIZED = 3.3e-5
_SPLITTING = 0.28
_PER_SPLIT_SUM = 1.6e-4
_SHARING = 1.9  # the factor for two blocks on a multiprocessor
# Of a multiprocessor, in direct.cu
_DIRECT_START = 1.32
_PER_ROUND = 0.23
_PER_DIRECT_BYTE = 9.4e-6
_PER_DIRECT_WARP = 6.2e-3
_PER_DIRECT_BLOCK = 0.02
_PER_THREADS_RESULT = 0.16
_GATHERING = 2.82  # the factor for bytes that are not loaded in pieces

CHEAP_ACTIVATIONS = "identity", "relu", "relu6", "clipped_relu", "leaky_relu", "hard_swish"


def _overlapped(*times: float) -> float:
    """A little more than the longest, as they never overlap perfectly."""
    return math.pow(sum(time**4 for time in times), 1 / 4)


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
    of_shared = _PER_SHARED_BYTE * (32 * products * (64 + tile.columns) + loaded_bytes)
    multiplying = _overlapped(_PER_COLUMN * products * tile.columns, of_shared)
    per_element = _PER_NORMALIZED if prologue.has_norm else _PER_GATED if prologue.gate else 0
    preparing = per_element * tile.rows * step.depth
    if tile.members == 1:
        multiplying, preparing = multiplying * _LONE_WARPGROUP, preparing * _LONE_EPILOGUE
    is_refilled = schedule.stages < schedule.turns * schedule.steps_per_turn
    waiting = _LOAD_LATENCY / (schedule.stages - 1) if is_refilled else 0
    loading = _PER_ROW * loaded_bytes / (step.depth * ITEM_BYTES)
    return _overlapped(multiplying + preparing, loading, _PER_STEP, waiting)


def of_pipelined(device: CudaDevice, schedule: Schedule) -> float:
    layer, tile, turns = schedule.layer, schedule.tile, schedule.turns
    loaded_bytes, results = _loaded_bytes(schedule), tile.rows * tile.columns
    loop = schedule.steps_per_turn * _of_step(schedule, loaded_bytes)
    is_cheap = layer.activation.mode in CHEAP_ACTIVATIONS and is_in_pieces(layer.y)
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
    work = penalty * (_PER_DIRECT_BYTE * nbytes + _PER_DIRECT_WARP * tile.warps * tile.at_once)
    work += _PER_DIRECT_BLOCK
    return _DIRECT_START + _overlapped(latency + turns * work, _of_memory(layer))
