"""The part of a kernel's macros, arguments and launch that operands.cu defines."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from dnnbackend.cuda.device import CudaDevice
from dnnbackend.cuda.tensor_cores.grid import GATHER_PENALTY, Grid
from dnnbackend.gpu.kernels.source import Kernel, common_macros
from dnnbackend.ops.activation import IDENTITY, WITH_ANY_ACTIVATION
from dnnbackend.ops.convolution import ConvolutionBase
from dnnbackend.ops.features import Feature
from dnnbackend.ops.fused_convolution import FusedConvolutionProblem
from dnnbackend.ops.problem import INDEX_LIMIT
from dnnbackend.ops.window import padded_sizes
from dnnbackend.planning.runner import Call, Launch
from dnnbackend.planning.shortcut import Addresses, AddressLaunch
from dnnbackend.runtime.dtypes import bfloat16, float16, float32, int8, int32
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.stream import Stream

HANDLES = WITH_ANY_ACTIVATION - {
    Feature.BATCH_NORM,
    Feature.PER_ACTIVATION,
    Feature.LARGE,
}
PIECE_BYTES = 16

_AMPERE = 80
_SMALL_W_BYTES = 32 << 10
_ROLES = {  # the operands that are the kernels' x, w and y
    "forward": ("x", "w", "y"),
    "backward_data": ("dy", "w", "dx"),
    "backward_filter": ("x", "dw", "dy"),
}
INSTRUCTIONS = {
    float16: "m16n8k16.row.col.f32.f16.f16.f32",
    bfloat16: "m16n8k16.row.col.f32.bf16.bf16.f32",
    int8: "m16n8k32.row.col.s32.s8.s8.s32",
}


def can_run(device: CudaDevice, problem: ConvolutionBase, *wholes: TensorSpec) -> bool:
    """Whether the tensor cores take its type, and 32-bit integers every position in it.

    `wholes` are any larger tensors that its operands are parts of.
    """
    conv, side = problem.conv, problem.operands.get("side_input", problem.y)
    padded = padded_sizes(problem.x.shape[2:], conv.padding)
    specs = *problem.operands.values(), *wholes
    counts = [count for spec in specs for count in (spec.span, spec.size)]
    counts += *conv.stride, *conv.dilation, problem.x.shape[0] * max(padded)
    return (
        device.capability >= _AMPERE
        and problem.dtype in INSTRUCTIONS
        and problem.features <= HANDLES
        and max(counts) < INDEX_LIMIT // 2
        and side.strides == problem.y.strides
    )


def tile_sums_bytes(pixels: int, filters: int, shares: int = 1) -> int:
    """The size of `TileSums`."""
    return 4 * (shares * pixels * (filters | 8) + filters + pixels)


def longest_run(spec: TensorSpec, channels: int, most: int) -> int:
    """How many of each `channels` one aligned access can move, or 0 if they do not adjoin."""
    if spec.strides[1] != 1:
        return 0
    others = [step for axis, step in enumerate(spec.strides) if axis != 1 and spec.shape[axis] > 1]
    return math.gcd(most, channels, *others) if spec.aligned else 1


@attrs.frozen
class Operands:
    """A problem as the kernels see it: in backward data, `x` and `y` change places."""

    problem: ConvolutionBase

    @property
    def is_backward_data(self) -> bool:
        return self.problem.kind == "backward_data"

    @property
    def x(self) -> TensorSpec:
        return self.problem.y if self.is_backward_data else self.problem.x

    @property
    def y(self) -> TensorSpec:
        return self.problem.x if self.is_backward_data else self.problem.y

    @property
    def channels(self) -> int:
        """One group's channels of `x`."""
        return self.x.shape[1] // self.problem.conv.groups

    @property
    def filters(self) -> int:
        """One group's channels of `y`."""
        return self.y.shape[1] // self.problem.conv.groups

    @property
    def piece(self) -> int:
        """The elements in a piece."""
        return PIECE_BYTES // self.problem.dtype.itemsize

    @property
    def x_run(self) -> int:
        return longest_run(self.x, self.channels, self.piece)

    @property
    def w_run(self) -> int:
        return longest_run(self.problem.w, self.problem.w.shape[1], self.piece)

    @property
    def y_run(self) -> int:
        side = self.problem.operands.get("side_input", self.y)
        return min(longest_run(each, self.filters, 8) for each in (self.y, side))

    @property
    def shortest_load(self) -> int:
        """In bytes, or 0 if the channels of `x` or `w` do not adjoin."""
        return min(self.x_run, self.w_run) * self.problem.dtype.itemsize

    def loaded_bytes(self, x_pieces: int, w_pieces: int) -> int:
        """For a `Grid`."""
        x_pieces *= 1 if self.x_run == self.piece else GATHER_PENALTY
        w_pieces *= 1 if self.w_run == self.piece else GATHER_PENALTY
        return (x_pieces + w_pieces) * PIECE_BYTES

    def _macros(self) -> dict[str, Any]:
        problem = self.problem
        return {
            **common_macros(problem.operands.values()),
            "REAL": float32,
            "T": problem.dtype,
            "SUM": int32 if problem.dtype == int8 else float32,
            "MMA": f'"mma.sync.aligned.{INSTRUCTIONS[problem.dtype]}"',
            "RESULT": self.y.dtype,
            "BIAS_TYPE": problem.operands.get("bias", self.y).dtype,
            "X_RUN": self.x_run,
            "W_RUN": self.w_run,
            "Y_RUN": self.y_run,
            "SMALL_W": self.w_run == self.piece and problem.w.nbytes <= _SMALL_W_BYTES,
            "FUSED": isinstance(problem, FusedConvolutionProblem),
            "BIAS": Feature.BIAS in problem.features,
            "SIDE_INPUT": Feature.SIDE_INPUT in problem.features,
            "ACTIVATION": getattr(problem, "activation", IDENTITY).mode.name,
        }

    def _fields(self) -> list[int | float]:
        problem, w = self.problem, self.problem.w
        w_strides, w_start, unused = w.strides, 0, (0,) * (5 - w.rank)
        if problem.conv.flip_filter != self.is_backward_data:
            taps = list(zip(w.shape[2:], w.strides[2:], strict=True))
            w_start = sum((size - 1) * step for size, step in taps)
            w_strides = (*w.strides[:2], *(-step for _, step in taps))
        activation = getattr(problem, "activation", IDENTITY)
        return [
            *(*self.x.strides, *unused, *w_strides, *unused, *self.y.strides, *unused),
            w_start,
            problem.operands.get("bias", w).strides[0],
            *(activation.alpha, activation.beta, activation.gamma),
        ]

    def launch(
        self,
        device: CudaDevice,
        files: str,
        macros: Mapping[str, Any],
        fields: Sequence[int],
        grid: Grid,
    ) -> Launch:
        """Compiles the kernel of the last file, which takes `fields` and then `Operands`."""
        kernel = Kernel(
            device,
            f"instructions operands {files}",
            files.split()[-1],
            {**self._macros(), **macros, "THREADS": grid.threads},
            [*fields, *self._fields()],
            "5Q2d",
            grid.blocks,
            grid.threads,
            __package__,
            grid.shared_bytes,
        )
        names = ["scratch", *self.problem.operands]
        roles = _ROLES[self.problem.kind]
        places = [names.index(n) if n in names else 0 for n in (*roles, "bias", "side_input")]

        def enqueue(stream: Stream, addresses: Addresses) -> None:
            kernel(stream, *[addresses[at] for at in places], 1.0, 1.0)

        def scaled(call: Call) -> None:
            pointers = [getattr(call, names[at]).pointer for at in places]
            kernel(call.stream, *pointers, call.conv_scale, call.side_scale)

        return scaled if self.problem.scaled else AddressLaunch(self.problem, enqueue)
