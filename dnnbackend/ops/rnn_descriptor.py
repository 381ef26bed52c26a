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

MAX_LAYERS = 1 << 14  # planning takes time for each layer


class RnnCell(StrEnum):
    """The kind of recurrent cell."""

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
        return f"{kind}{self.name[1:]}_l{self.layer}{'_reverse' if self.direction else ''}"


@attrs.frozen(cache_hash=True, slots=False)
class RnnDescriptor:
    """A recurrent network, with PyTorch's formulas and gate order.

    Args:
        cell: "relu", "tanh", "lstm" or "gru".
        input_size: The features of `x`.
        hidden_size: The features of each layer's state.
        num_layers: How many layers are stacked.
        bidirectional: Whether each layer also runs from the end to the start.
        bias: Whether the layers have biases.
        skip_input: Whether the first layer adds `x` to every gate, without input weights.
        projection_size: For an LSTM, the smaller size that `h` is projected to; 0 for none.
        dropout: The rate between layers, in training.

    Raises:
        InvalidArgumentError: A setting is out of range, or does not fit another.
    """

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
        """2 if bidirectional, else 1."""
        return 2 if self.bidirectional else 1

    @property
    def gates(self) -> int:
        return {"lstm": 4, "gru": 3}.get(self.cell, 1)

    @property
    def state_size(self) -> int:
        """The last axis of h. That of c is always `hidden_size`."""
        return self.projection_size or self.hidden_size

    @property
    def output_size(self) -> int:
        """The last axis of y."""
        return self.directions * self.state_size

    @cached_property
    def parameters(self) -> tuple[RnnParameter, ...]:
        """The arrays in the flat tensor, in order: that of a PyTorch module's `parameters()`."""
        rows, found, offset = self.gates * self.hidden_size, [], 0
        first_inputs = 0 if self.skip_input else self.input_size
        biases = rows if self.bias else 0
        for layer, direction in numpy.ndindex(self.num_layers, self.directions):
            inputs = self.output_size if layer else first_inputs
            shapes = {
                "w_ih": (rows, inputs),
                "w_hh": (rows, self.state_size),
                "b_ih": (biases,),
                "b_hh": (biases,),
                "w_hr": (self.projection_size, self.hidden_size),
            }
            for name, shape in shapes.items():
                if 0 not in shape:
                    found.append(RnnParameter(layer, direction, name, shape, offset))
                    offset += math.prod(shape)
        return tuple(found)

    @property
    def parameter_count(self) -> int:
        """The length of the flat tensor."""
        return self.parameters[-1].offset + self.parameters[-1].size

    def pack(self, arrays: Iterable[Any]) -> Array:
        """Joins the network's parameters into one flat host array.

        Args:
            arrays: One for each of `parameters`, in that order, or a mapping by PyTorch's names.

        Raises:
            InvalidArgumentError: An array is missing, or has the wrong shape or type.
        """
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
        """Splits a flat array or tensor into a view for each of `parameters`.

        Raises:
            InvalidArgumentError: `flat` does not have `parameter_count` elements.
        """
        flat = flat if isinstance(flat, Tensor) else numpy.asarray(flat)
        if flat.shape != (self.parameter_count,):
            raise InvalidArgumentError(
                f"flat must have shape ({self.parameter_count},), not {flat.shape}"
            )
        return [flat[p.offset : p.offset + p.size].reshape(p.shape) for p in self.parameters]
