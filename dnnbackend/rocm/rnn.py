"""MIOpen's recurrent networks, behind the adapter that both GPU backends share."""

import contextlib
import copy
import ctypes
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy

from dnnbackend.binding import Owned
from dnnbackend.errors import OutOfMemoryError, UnsupportedError
from dnnbackend.gpu.arguments import queried_size
from dnnbackend.gpu.rnn import Pointers, rnn_runner
from dnnbackend.ops.features import Feature
from dnnbackend.ops.problem import INDEX_LIMIT
from dnnbackend.ops.rnn import RnnProblem
from dnnbackend.ops.rnn_descriptor import RnnCell, RnnDescriptor, RnnParameter
from dnnbackend.planning.runner import Runner, Trait
from dnnbackend.rocm import api, variables
from dnnbackend.rocm.handle import Handle
from dnnbackend.rocm.tensors import DATA_TYPES, describe_array
from dnnbackend.runtime.dtypes import float32, uint8
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.stream import Stream

_HANDLES = frozenset({Feature.BIDIRECTIONAL, Feature.SKIP_INPUT})
# MIOpen's position for each of our gates.
_GATE_ORDER: dict[str, Sequence[int]] = {RnnCell.LSTM: (0, 1, 3, 2), RnnCell.GRU: (1, 0, 2)}
# These cells clear a value by multiplying it by 0, which turns an infinity into NaN.
_MAKE_NAN = (RnnCell.GRU, RnnCell.RELU)
_CACHED_BATCH_SIZES = 1024
# The kernel that adds biases has a block per row, in a grid dimension that may have only 16 bits.
_MAX_ROWS = 2**16
_WARM_UP_ROWS = 2**12
_STEPS_FOR_STREAMS = 32  # from here on, MIOpen spreads an LSTM over streams, with other kernels


def _max_batch(problem: RnnProblem) -> int:
    """The size of a batch slice. Slices are balanced, as each gets the memory of the largest."""
    steps, batch, _ = problem.x.shape
    slices = math.ceil(batch / max(_MAX_ROWS // steps, 1))
    return math.ceil(batch / slices)


class _Step(NamedTuple):
    """The descriptors for one batch size."""

    x: Owned
    y: Owned
    state: Owned


def _describe_step(handle: Handle, rnn: RnnDescriptor, batch: int) -> _Step:
    state = rnn.num_layers * rnn.directions, batch, rnn.hidden_size
    shapes = (batch, rnn.input_size), (batch, rnn.output_size), state
    return _Step(*(describe_array(handle, shape, float32) for shape in shapes))


def _describe_network(handle: Handle, rnn: RnnDescriptor) -> Owned:
    descriptor = handle.create("RNNDescriptor")
    handle.miopen.miopenSetRNNDescriptor(
        descriptor,
        rnn.hidden_size,
        rnn.num_layers,
        api.RNNInputMode(rnn.skip_input),
        api.RNNDirectionMode(rnn.bidirectional),
        api.RNNMode[rnn.cell.upper()],
        api.RNNBiasMode(rnn.bias),
        api.RNNAlgo.DEFAULT,
        DATA_TYPES[float32],
    )
    return descriptor


def _offsets(rnn: RnnDescriptor) -> dict[RnnParameter, int]:
    """All weights precede all biases. In a layer, both directions' input parts come first."""
    parts = sorted(
        rnn.parameters, key=lambda p: (len(p.shape) == 1, p.layer, "hh" in p.name, p.direction)
    )
    return dict(zip(parts, itertools.accumulate((p.size for p in parts), initial=0), strict=False))


class _Batch:
    """The descriptors of one call, which it keeps alive."""

    def __init__(self, steps: Sequence[_Step]) -> None:
        self._steps, array = steps, ctypes.c_void_p * len(steps)
        self.x: Any = array(*[step.x.address for step in steps])
        self.y: Any = array(*[step.y.address for step in steps])

    def states(self, *pointers: int) -> list[Owned | int]:
        return [each for pointer in pointers for each in (self._steps[0].state, pointer)]


class MIOpenRnn:
    """MIOpen's implementation of the `VendorRnn` protocol."""

    def __init__(self, handle: Handle, problem: RnnProblem, rnn: RnnDescriptor) -> None:
        self._handle, self._rnn, self._offsets = handle, rnn, _offsets(rnn)
        self._network = _describe_network(handle, rnn)
        self._params = describe_array(handle, (rnn.parameter_count,), float32)
        self._step = functools.lru_cache(_CACHED_BATCH_SIZES)(
            functools.partial(_describe_step, handle, rnn)
        )
        steps, batch = problem.x.shape[0], _max_batch(problem)
        if steps > _MAX_ROWS:
            raise UnsupportedError(f"MIOpen is not safe with more than {_MAX_ROWS:,} steps")
        handle.launches_made += 1
        self.parameter_count = rnn.parameter_count
        self._query_sizes(problem, [batch] * steps)
        state = rnn.num_layers * rnn.directions, batch, rnn.hidden_size
        self._zeros = None if problem.h0 else handle.device.to_device(numpy.zeros(state, float32))
        warm_up_steps = min(steps, max(2 + _WARM_UP_ROWS // batch, _STEPS_FOR_STREAMS))
        # On a copy, because the warm-up overwrites the workspace and reserve sizes.
        copy.copy(self)._warm_up(problem, [batch] * warm_up_steps)

    def _query_sizes(self, problem: RnnProblem, batch_sizes: Sequence[int]) -> None:
        miopen = self._handle.miopen
        self.workspace_bytes = self._size(
            "workspace", miopen.miopenGetRNNWorkspaceSize, batch_sizes
        )
        self.reserve_bytes = 0
        if problem.kind != "inference":
            query = miopen.miopenGetRNNTrainingReserveSize
            self.reserve_bytes = self._size("reserve", query, batch_sizes)

    def _h0(self, stream: Stream, pointers: Pointers) -> int:
        """The address of h0, or of zeros: without h0, MIOpen leaves b_hh out of the first step."""
        if self._zeros is None:
            return pointers.h0
        self._zeros.memory.before_read(stream)
        return self._zeros.pointer

    def _batch(self, batch_sizes: Sequence[int]) -> _Batch:
        return _Batch([self._step(size) for size in batch_sizes])

    def _size(self, name: str, query: Callable[..., None], batch_sizes: Sequence[int]) -> int:
        batch = self._batch(batch_sizes)
        with self._handle.planning():
            size = queried_size(query, self._handle, self._network, len(batch_sizes), batch.x)
        if (count := size // float32.itemsize) >= INDEX_LIMIT:
            raise UnsupportedError(
                f"its {name} has {count:,} elements, which MIOpen counts in 32 bits; "
                f"use a smaller batch"
            )
        return size

    def _warm_up(self, problem: RnnProblem, batch_sizes: Sequence[int]) -> None:
        """Runs once on dummy operands, so that MIOpen compiles its kernels now."""
        self._query_sizes(problem, batch_sizes)
        rnn, rows = self._rnn, sum(batch_sizes)
        state = rnn.num_layers * rnn.directions * batch_sizes[0] * rnn.hidden_size
        counts = {"x": rows * rnn.input_size, "y": rows * rnn.output_size}
        counts |= {"params": rnn.parameter_count, **dict.fromkeys(["h0", "c0", "h", "c"], state)}
        counts |= {f"d{name}": count for name, count in counts.items()}
        specs = {name: TensorSpec([counts[name]], float32) for name in problem.operands}
        for name, nbytes in ("workspace", self.workspace_bytes), ("reserve", self.reserve_bytes):
            specs[name] = TensorSpec([nbytes], uint8)
        with contextlib.suppress(OutOfMemoryError):  # then the first launch compiles instead
            spares = self._handle.spares(specs)
            pointers = Pointers(**{name: spare.pointer for name, spare in spares.items()})
            run = self.backward if problem.kind == "backward" else self.forward
            run(self._handle.device.default_stream, batch_sizes, pointers)

    def place(self, parameter: RnnParameter, gate: int) -> int:
        position = _GATE_ORDER.get(self._rnn.cell, (0,))[gate]
        return self._offsets[parameter] + position * parameter.size // self._rnn.gates

    def forward(self, stream: Stream, batch_sizes: Sequence[int], pointers: Pointers) -> None:
        handle, batch, p = self._handle, self._batch(batch_sizes), pointers
        h0 = self._h0(stream, pointers)
        arguments = (
            *(handle, self._network, len(batch_sizes)),
            *(batch.x, p.x, *batch.states(h0, p.c0), self._params, p.params),
            *(batch.y, p.y, *batch.states(p.h, p.c), p.workspace, self.workspace_bytes),
        )
        with handle.on_for_rocblas(stream):
            if self.reserve_bytes:
                handle.miopen.miopenRNNForwardTraining(*arguments, p.reserve, self.reserve_bytes)
            else:
                handle.miopen.miopenRNNForwardInference(*arguments)

    def backward(self, stream: Stream, batch_sizes: Sequence[int], pointers: Pointers) -> None:
        handle, batch, p = self._handle, self._batch(batch_sizes), pointers
        h0 = self._h0(stream, pointers)
        network = handle, self._network, len(batch_sizes)
        spaces = p.workspace, self.workspace_bytes, p.reserve, self.reserve_bytes
        with handle.on_for_rocblas(stream):
            handle.miopen.miopenRNNBackwardData(
                *(*network, batch.y, p.y, batch.y, p.dy, *batch.states(p.dh, p.dc)),
                *(self._params, p.params, *batch.states(h0, p.c0)),
                *(batch.x, p.dx, *batch.states(p.dh0, p.dc0), *spaces),
            )
            # This reads what the call above left in the workspace.
            handle.miopen.miopenRNNBackwardWeights(
                *(*network, batch.x, p.x, *batch.states(h0), batch.y, p.y),
                *(self._params, p.dparams, *spaces),
            )


def runners(handle: Handle, problem: RnnProblem) -> Iterator[Runner]:
    if variables.forbids_gemm():  # MIOpen would skip each matrix product, and only log it
        raise UnsupportedError("MIOPEN_GEMM_ENFORCE_BACKEND leaves MIOpen no GEMM library")
    # No float16: MIOpen would round the partial sums of gates and gradients to that type.
    if problem.dtype == float32:
        build = functools.partial(MIOpenRnn, handle, problem)
        yield rnn_runner(
            handle.device,
            problem,
            "miopen",
            build,
            _HANDLES,
            _max_batch(problem),
            deterministic=not handle.uses_atomics,
            traits=[Trait.NON_FINITE] if problem.rnn.cell in _MAKE_NAN else [],
        )
