"""The shape of a recurrent network, and the one layout of its parameters."""

import math
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import Any, NamedTuple

import attrs
import numpy

from dnnbackend.arguments import as_choice, as_finite, as_flag, as_int, checked
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.locks import cached_property
from dnnbackend.runtime.dtypes import Array
from dnnbackend.runtime.spec import Shape
from dnnbackend.runtime.tensor import Tensor

MAX_LAYERS = 1 << 14  # planning goes through each layer's parameters


class RnnCell(StrEnum):
    RELU = "relu"
    TANH = "tanh"
    LSTM = "lstm"  # gates: input, forget, cell, output
    GRU = "gru"  # gates: reset, update, new


class RnnParameter(NamedTuple):
    """One array within the flat parameters. `offset` counts elements."""

    layer: int
    direction: int
    name: str  # w_ih, w_hh, b_ih, b_hh or w_hr
    shape: Shape
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def key(self) -> str:
        """Its name in a PyTorch module's `state_dict`."""
        kind = "weight" if self.name.startswith("w") else "bias"
        return f"{kind}{self.name[1:]}_l{self.layer}{'_reverse' * self.direction}"


@attrs.frozen(cache_hash=True, slots=False)
class RnnDescriptor:
    """PyTorch's formulas and gate order. `skip_input` adds x to every gate of the first layer."""

    cell: RnnCell | str = checked(as_choice, RnnCell)
    input_size: int = checked(as_int, 1)
    hidden_size: int = checked(as_int, 1)
    num_layers: int = checked(as_int, 1, default=1)
    bidirectional: bool = checked(as_flag, default=False)
    bias: bool = checked(as_flag, default=True)
    skip_input: bool = checked(as_flag, default=False)
    projection_size: int = checked(as_int, default=0)
    dropout: float = checked(as_finite, 0, 1, default=0.0)

    def __attrs_post_init__(self) -> None:
        if self.num_layers > MAX_LAYERS:
            raise InvalidArgumentError(
                f"num_layers must be at most {MAX_LAYERS:,}, not {self.num_layers:,}"
            )
        if self.skip_input and self.input_size != self.hidden_size:
            raise InvalidArgumentError(
                f"skip_input needs input_size ({self.input_size}) to equal hidden_size "
                f"({self.hidden_size})"
            )
        if self.projection_size and self.cell != RnnCell.LSTM:
            raise InvalidArgumentError(f"projection_size needs the lstm cell, not {self.cell}")
        if self.projection_size >= self.hidden_size:
            raise InvalidArgumentError(
                f"projection_size ({self.projection_size}) must be smaller than hidden_size "
                f"({self.hidden_size})"
            )

    @property
    def directions(self) -> int:
        return 1 + self.bidirectional

    @property
    def gates(self) -> int:
        return {"lstm": 4, "gru": 3}.get(self.cell, 1)

    @property
    def state_size(self) -> int:
        """The last axis of h. That of c is always `hidden_size`."""
        return self.projection_size or self.hidden_size

    @property
    def output_size(self) -> int:
        return self.directions * self.state_size

    @cached_property
    def parameters(self) -> tuple[RnnParameter, ...]:
        """The arrays in the flat tensor, in order: that of a PyTorch module's `parameters()`."""
        rows, found, offset = self.gates * self.hidden_size, [], 0
        for layer, direction in numpy.ndindex(self.num_layers, self.directions):
            inputs = self.output_size if layer else 0 if self.skip_input else self.input_size
            shapes = {
                "w_ih": (rows, inputs),
                "w_hh": (rows, self.state_size),
                "b_ih": (rows * self.bias,),
                "b_hh": (rows * self.bias,),
                "w_hr": (self.projection_size, self.hidden_size),
            }
            for name, shape in shapes.items():
                if 0 not in shape:
                    found.append(RnnParameter(layer, direction, name, shape, offset))
                    offset += math.prod(shape)
        return tuple(found)

    @property
    def parameter_count(self) -> int:
        return self.parameters[-1].offset + self.parameters[-1].size

    def pack(self, arrays: Iterable[Any]) -> Array:
        """One flat host array, from one for each of `parameters`: in order, or by their `key`."""
        if isinstance(arrays, Mapping):
            keys = [part.key for part in self.parameters]
            if arrays.keys() != set(keys):
                raise InvalidArgumentError(f"arrays must have the keys {keys}, not {list(arrays)}")
            arrays = [arrays[key] for key in keys]
        parts = [numpy.asarray(array) for array in arrays]
        if len(parts) != len(self.parameters):
            raise InvalidArgumentError(f"arrays must be {len(self.parameters)}, not {len(parts)}")
        for part, wanted in zip(parts, self.parameters, strict=True):
            if (part.shape, part.dtype) != (wanted.shape, parts[0].dtype):
                raise InvalidArgumentError(
                    f"arrays: {wanted.name} of layer {wanted.layer}, direction {wanted.direction} "
                    f"must be {wanted.shape} {parts[0].dtype}, not {part.shape} {part.dtype}"
                )
        return numpy.concatenate([part.ravel() for part in parts])

    def unpack(self, flat: Any) -> list[Any]:
        """A view for each of `parameters`, of a flat array or tensor."""
        flat = flat if isinstance(flat, Tensor) else numpy.asarray(flat)
        if flat.shape != (self.parameter_count,):
            raise InvalidArgumentError(
                f"flat must have shape ({self.parameter_count},), not {flat.shape}"
            )
        return [flat[p.offset : p.offset + p.size].reshape(p.shape) for p in self.parameters]
