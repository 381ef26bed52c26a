"""Attention over short sequences, where cuDNN's large tiles are mostly padding, or too few."""

import math
from collections.abc import Iterator
from functools import partial

import attrs

from dnnbackend.cuda.device import AMPERE, CudaDevice
from dnnbackend.cuda.tensor_cores.operands import INSTRUCTIONS
from dnnbackend.gpu.kernels.axes import radix_fields, vector_width
from dnnbackend.gpu.kernels.source import VECTOR_BYTES, WARP, Kernel, common_macros
from dnnbackend.ops.attention import ATTENTION, AttentionProblem
from dnnbackend.ops.features import Feature
from dnnbackend.planning.runner import Launch, Runner
from dnnbackend.planning.shortcut import AddressLaunch
from dnnbackend.runtime.dtypes import HALVES, float16, float32
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.views import broadcast_strides

_HANDLES = {*ATTENTION.features, Feature.STRIDED, Feature.UNALIGNED, "bool"}
_SIDE = 16  # of one product
_PIECE = VECTOR_BYTES // float16.itemsize
_WIDEST = 128  # features
_VERY_SHORT, _SHORT, _LONGEST = 80, 256, 1024  # keys
_KEY_WARPS = 4
_CHUNKS = 64, 48, 32
_KEYS_PER_TURN = 8  # starting a chunk takes as long as so many keys
_FEW_SETS = 10  # of queries, for each multiprocessor


def _padded(width: int) -> int:
    return -(-width // _SIDE) * _SIDE


@attrs.frozen
class Block:
    """The names are those of attention.cu."""

    problem: AttentionProblem
    query_warps: int
    key_warps: int
    chunk: int

    @property
    def tiles(self) -> int:
        return -(-self.problem.q.shape[2] // (_SIDE * self.query_warps))

    @property
    def count(self) -> int:
        return math.prod(self.problem.q.shape[:2]) * self.tiles

    @property
    def buffers(self) -> int:
        return 1 if self.problem.k.shape[2] <= self.key_warps * self.chunk else 2

    @property
    def shared_bytes(self) -> int:
        features, values = _padded(self.problem.q.shape[3]), _padded(self.problem.v.shape[3])
        key_bytes = (features + values) * self.problem.dtype.itemsize + 2 * VECTOR_BYTES
        part_bytes = (values + 8) * float32.itemsize
        stages, parts = self.buffers * self.chunk * key_bytes, self.query_warps * _SIDE * part_bytes
        return self.key_warps * max(stages, parts)

    def prepare(self, device: CudaDevice) -> Launch:
        problem, mask = self.problem, self.problem.mask
        _, heads, queries, keys = problem.scores_shape
        macros = {
            **common_macros(problem.operands.values()),
            "REAL": float32,
            "NARROW_DATA": True,
            "T": problem.dtype,
            "SUM": float32,
            "MMA": f'"mma.sync.aligned.{INSTRUCTIONS[problem.dtype]}"',
            "FEATURES": problem.q.shape[3],
            "VALUES": problem.v.shape[3],
            "QUERY_WARPS": self.query_warps,
            "KEY_WARPS": self.key_warps,
            "CHUNK": self.chunk,
            "BUFFERS": self.buffers,
            "CAUSAL": problem.causal,
            "MASKED": mask is not None,
            "MASK": (mask or problem.q).dtype,
        }
        fields = [
            *(f for each in (self.tiles, heads, problem.heads_per_key) for f in radix_fields(each)),
            *(queries, keys),
            *(step for spec in _matrices(problem) for step in spec.strides[:3]),
            *(broadcast_strides(mask, problem.scores_shape) if mask else [0] * 4),
            problem.scale * math.log2(math.e),
        ]
        values, threads = f"{1 + len(problem.operands)}Q", WARP * self.query_warps * self.key_warps
        source, grid = ("instructions attention", "short_attention"), (self.count, threads)
        kernel = Kernel(
            device, *source, macros, fields, values, *grid, __package__, self.shared_bytes
        )
        return AddressLaunch(problem, lambda stream, addresses: kernel(stream, *addresses))


def _matrices(problem: AttentionProblem) -> tuple[TensorSpec, ...]:
    return problem.q, problem.k, problem.v, problem.y


def _query_sets(problem: AttentionProblem) -> int:
    return math.prod(problem.q.shape[:2]) * _padded(problem.q.shape[2]) // _SIDE


def _is_wide(problem: AttentionProblem) -> bool:
    return max(problem.q.shape[3], problem.v.shape[3]) > _WIDEST // 2


def choose_block(problem: AttentionProblem, processors: int) -> Block:
    """A small problem gives each multiprocessor one block, whose warps share the keys."""
    queries, keys = problem.scores_shape[2:]
    if (query_warps := -(-_query_sets(problem) // processors)) <= 2:
        chunk = _padded(-(-keys // _KEY_WARPS))
        fits = keys <= _SHORT // (2 if _is_wide(problem) else 1)
        return Block(problem, query_warps, _KEY_WARPS, chunk if fits else min(_CHUNKS))
    query_warps = _padded(queries) // _SIDE if queries <= 8 * _SIDE else 4
    if keys <= _VERY_SHORT:
        return Block(problem, query_warps, 1, _padded(keys))
    chunk = min(_CHUNKS, key=lambda chunk: -(-keys // chunk) * (chunk + _KEYS_PER_TURN))
    return Block(problem, query_warps, 1, chunk)


def beats_cudnn(device: CudaDevice, problem: AttentionProblem) -> bool:
    """On Hopper, cuDNN's products are faster, but its launch takes longer, and so does a mask."""
    queries, keys = problem.scores_shape[2:]
    return keys <= _SHORT and (
        _query_sets(problem) <= _FEW_SETS * device.multiprocessors
        or (not _is_wide(problem) and bool(max(queries, keys) <= _VERY_SHORT or problem.mask))
    )


def runners(device: CudaDevice, problem: AttentionProblem) -> Iterator[Runner]:
    suits = (
        device.capability >= AMPERE
        and problem.kind == "forward"
        and problem.dtype in HALVES
        and problem.k.shape[2] <= _LONGEST
        and vector_width(_matrices(problem), -1, _PIECE) == _PIECE
        and max(problem.q.shape[3], problem.v.shape[3]) <= _WIDEST
    )
    if suits:
        block = choose_block(problem, device.multiprocessors)
        if block.shared_bytes <= device.shared_bytes:
            prepare = partial(block.prepare, device)
            yield Runner("short_attention", prepare=prepare, handles=_HANDLES, deterministic=True)
