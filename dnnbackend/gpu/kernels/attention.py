"""Attention by our own fused kernels, which never store the scores."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.axes import radix_fields
from dnnbackend.gpu.kernels.source import Kernel, blocks_for, common_macros, runner
from dnnbackend.ops.attention import ATTENTION, AttentionProblem
from dnnbackend.planning.candidates import place_of
from dnnbackend.planning.runner import Call, Launch, Runner
from dnnbackend.runtime.dtypes import accumulator, bool_, float64
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.views import broadcast_strides

_OPERANDS = "q", "k", "v", "y", "mask", "log_sum", "dy", "dq", "dk", "dv"  # as in attention.cu
_BY_KEY = "k", "v", "dk", "dv"
_MOST_FEATURES = 256  # a row's sums must fit in registers
_SHORTEST_SPLIT = 128  # keys
_BLOCKS_FOR_EACH_MULTIPROCESSOR = 4


class _Tiling(NamedTuple):
    """The macros of attention_tiles.cu, and how many blocks must fit in a multiprocessor."""

    down: int
    across: int
    depth: int
    side: int = 64
    resident: int = 1

    @property
    def rows(self) -> int:
        return self.down * self.depth

    def width(self, features: int) -> int:
        step = 4 * self.across
        return -(-features // step) * step


class _Pass:
    """One kernel: "forward", or the backward pass's "queries" or "keys".

    The query heads that share a key head count as one head, with all their queries.
    """

    def __init__(self, device: GpuDevice, problem: AttentionProblem, name: str) -> None:
        self.device, self.problem, self.name = device, problem, name
        batch, key_heads, self.keys, _ = problem.k.shape
        self.heads, self.queries = batch * key_heads, problem.heads_per_key * problem.q.shape[2]
        rows = self.keys if name == "keys" else self.queries
        self.tiling = self._tiling(rows)
        self.tiles = self.heads * -(-rows // self.tiling.rows)
        self.split_keys = self._split_keys()
        self.splits = -(-self.keys // self.split_keys)

    def _tiling(self, rows: int) -> _Tiling:
        features, is_forward = _widest(self.problem), self.name == "forward"
        has_few_rows = rows <= 16
        if self.problem.dtype == float64:
            return _Tiling(16, 8, 1 if has_few_rows else min(_MOST_FEATURES // features, 4), 32)
        if has_few_rows:
            return _Tiling(8, 16, 1, resident=6 if is_forward else 1)
        # The tiles of one block can fill an AMD compute unit, which needs four waves to be busy.
        if features > 128 or self.device.PLATFORM == "rocm":
            return _Tiling(16, 16, 4)
        return _Tiling(16, 8, 4, resident=3 if is_forward and features <= 64 else 1)

    def _split_keys(self) -> int:
        """A block's share of the keys. A few queries, as in decoding, would leave the GPU idle."""
        if self.name != "forward" or self.problem.causal or self.queries > _SHORTEST_SPLIT:
            return self.keys
        blocks = _BLOCKS_FOR_EACH_MULTIPROCESSOR * self.device.multiprocessors
        splits, side = max(blocks // self.tiles, 1), self.tiling.side
        return max(-(-self.keys // (splits * side)) * side, _SHORTEST_SPLIT)

    @property
    def scratch_bytes(self) -> int:
        """For `Arguments::partial` or `Arguments::mean`."""
        if self.splits > 1:
            each = self.splits * (self.tiling.width(self.problem.v.shape[3]) + 2)
        else:
            each = int(self.name != "forward")
        return self.heads * self.queries * each * accumulator(self.problem.dtype).itemsize

    def kernels(self) -> Iterator[Kernel]:
        problem, tiling, specs = self.problem, self.tiling, self.problem.operands
        features, values = problem.q.shape[3], problem.v.shape[3]
        fields: list[float] = [self.heads, problem.k.shape[1], *radix_fields(problem.heads_per_key)]
        fields += [self.queries, self.keys, features, values, int(problem.causal)]
        fields += [problem.mask.dtype.itemsize if problem.mask else 0]
        fields += [self.splits, self.split_keys, float(problem.scale)]
        fields += [step for name in _OPERANDS for step in _strides(problem, name)]
        matrices = [spec for name, spec in specs.items() if name not in ("mask", "log_sum")]
        macros = {
            **common_macros(specs.values(), items=(self.keys + 64) * problem.heads_per_key),
            **{name.upper(): value for name, value in tiling._asdict().items()},
            f"{self.name.upper()}_PASS": True,
            "T": problem.dtype,
            "VECTORS": all(map(_has_vectors, matrices)),
            "KEY_WIDTH": 0 if self.name == "forward" else tiling.width(features),
            "VALUE_WIDTH": 0 if self.name == "queries" else tiling.width(values),
        }
        kernel = partial(Kernel, self.device, "attention_tiles attention")
        common = macros, fields, f"{len(_OPERANDS) + 1}Q"
        blocks, threads = blocks_for(self.tiles * self.splits, 1), tiling.down * tiling.across
        yield kernel(f"attention_{self.name}", *common, blocks, threads)
        if self.splits > 1:
            yield kernel("attention_merge", *common, blocks_for(problem.y.size))


def _widest(problem: AttentionProblem) -> int:
    return max(problem.q.shape[3], problem.v.shape[3])


def _has_vectors(spec: TensorSpec) -> bool:
    *outer, inner = spec.strides
    return spec.aligned and inner == 1 and not any(n % 4 for n in (spec.shape[3], *outer))


def _strides(problem: AttentionProblem, name: str) -> tuple[int, ...]:
    """The fields of `Strides`. The mask's features are its keys."""
    if (spec := problem.operands.get(name)) is None:
        return (0,) * 5
    strides = broadcast_strides(spec, problem.scores_shape) if name == "mask" else spec.strides
    sample, head, position, feature = (*strides, 0)[:4]
    return sample, head * (1 if name in _BY_KEY else problem.heads_per_key), head, position, feature


def _prepare(passes: Sequence[_Pass]) -> Launch:
    kernels = [kernel for each in passes for kernel in each.kernels()]

    def launch(call: Call) -> None:
        tensors = map(vars(call).get, (*_OPERANDS, "scratch"))
        pointers = [0 if tensor is None else tensor.pointer for tensor in tensors]
        for kernel in kernels:
            kernel(call.stream, *pointers)

    return launch


def _fused(device: GpuDevice, problem: AttentionProblem) -> Iterator[Runner]:
    if problem.lacks_log_sum or _widest(problem) > _MOST_FEATURES:
        return
    names = ("queries", "keys") if problem.kind == "backward" else ("forward",)
    passes = [_Pass(device, problem, name) for name in names]
    features = *ATTENTION.features, str(bool_)
    yield runner(partial(_prepare, passes), passes[0].scratch_bytes, features)


def attention_runners(device: GpuDevice, problem: AttentionProblem) -> Sequence[Runner]:
    """The lowering gets a place, or it would rank after copies that it does not need.

    It is faster for long, wide heads, but to change to it by size would make the memory leap.
    """
    return *_fused(device, problem), place_of("query_blocks")
