"""Assembles a kernel's source, and packs its arguments."""

import functools
import importlib.resources
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy

from dnnbackend.errors import UnsupportedError
from dnnbackend.gpu.device import GpuDevice
from dnnbackend.ops.activation import WITH_ANY_ACTIVATION
from dnnbackend.ops.problem import INDEX_LIMIT
from dnnbackend.planning.runner import Launch, Runner
from dnnbackend.runtime.dtypes import HALVES, accumulator, float32, int8
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.stream import Stream

THREADS = 256
VECTOR_BYTES = 16
WARP = 32
LONG_SUM = 4096  # a float32 sum of more terms loses too much accuracy
LARGEST_GRID = 1 << 22  # blocks; HIP launches fewer than 2**32 threads
_PRELUDE = "prelude", "activation"
_MAX_BLOCKS = 1 << 16  # kernels cover the rest with a grid-stride loop


def runner(
    prepare: Callable[[], Launch], scratch_bytes: int = 0, also_handles: Iterable[str] = ()
) -> Runner:
    """A runner for one of our kernels. They take any strides and sizes, and use no atomics."""
    return Runner(
        "kernel",
        prepare=prepare,
        scratch_bytes=scratch_bytes,
        handles=WITH_ANY_ACTIVATION.union(also_handles),
        deterministic=True,
    )


@functools.cache
def _text(stem: str, package: str = __package__) -> str:
    return importlib.resources.files(package).joinpath(f"{stem}.cu").read_text()


def common_macros(specs: Iterable[TensorSpec], *distances: int, items: int = 0) -> dict[str, Any]:
    """The prelude's macros. INDEX covers the operands or `items`, plus the sum of `distances`."""
    specs = list(specs)
    if max(spec.span for spec in specs) >= 2**59:
        raise UnsupportedError("an operand is too large for any memory")
    # 32-bit division is several times faster. Half the range leaves room to step past the end.
    small = max(items, *(spec.span for spec in specs)) + sum(distances) < INDEX_LIMIT // 2
    real = accumulator(*(spec.dtype for spec in specs))
    return {
        "REAL": real,
        "NARROW_DATA": real == float32 and any(spec.dtype in (*HALVES, int8) for spec in specs),
        "INDEX": "int" if small else "int64",
    }


def blocks_for(work_items: int, per_block: int = THREADS) -> int:
    return min(-(-work_items // per_block), _MAX_BLOCKS)


class Kernel:
    """The kernel `name`, compiled from a `#define` for each macro, the prelude and the .cu `files`.

    Its one argument is a struct of 8-byte fields. First come the `constants`, which are fixed with
    the plan. Then come each launch's values, packed by the `struct` format `launch_format`.
    """

    def __init__(
        self,
        device: GpuDevice,
        files: str,
        name: str,
        macros: Mapping[str, Any],
        constants: Sequence[int | float],
        launch_format: str,
        blocks: int,
        threads: int = THREADS,
        package: str = __package__,  # where the files are
        shared_bytes: int = 0,  # the size of its `extern __shared__` array
    ) -> None:
        defines = "".join(f"#define {key} {_macro_text(value)}\n" for key, value in macros.items())
        texts = [_text(stem, package) for stem in files.split()]
        self._launch = device.kernel("".join([defines, *map(_text, _PRELUDE), *texts]), name)
        letters = "".join("d" if isinstance(value, float) else "q" for value in constants)
        self._constants = struct.pack(letters, *constants)
        self._pack = struct.Struct(launch_format).pack
        self._blocks, self._threads, self._shared = blocks, threads, shared_bytes

    def __call__(self, stream: Stream, *values: float | bytes, blocks: int = 0) -> None:
        arguments = self._constants + self._pack(*values)
        self._launch(blocks or self._blocks, self._threads, arguments, stream.handle, self._shared)


def _macro_text(value: Any) -> str:
    """A value as C source. The prelude defines each element type under its NumPy name."""
    if isinstance(value, bool):
        return str(int(value))
    return value.name if isinstance(value, numpy.dtype) else str(value)
