"""Resizing by the nearest element, or by linear interpolation."""

import math
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any, ClassVar, NamedTuple, Unpack

import attrs
import numpy

from dnnbackend.arguments import as_choice, as_flag, as_ints, hashable
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.methods import Methods, Operand, Options
from dnnbackend.ops.operation import Operation, register_operation
from dnnbackend.ops.problem import check_image, required
from dnnbackend.ops.resampling import (
    ResamplingProblem,
    Taps,
    resampled_shape,
)
from dnnbackend.ops.window import PerAxis
from dnnbackend.runtime.dtypes import FLOAT32_INTEGERS
from dnnbackend.runtime.spec import Shape, TensorSpec
from dnnbackend.runtime.tensor import Tensor

LINEAR_RESIZE, ALIGN_CORNERS = "linear_resize", "align_corners"
LONGEST_PLANNED_AXIS = 2**22  # planning may visit every position of one so long


class ResizeMode(StrEnum):
    """How `resize` finds a value between the elements of `x`."""

    NEAREST = "nearest"
    LINEAR = "linear"  # bilinear or trilinear, for two or three spatial axes


class Grid(NamedTuple):
    """In linear mode, position `p` of `y` lies at `(start + p * step) / unit` in `x`."""

    start: int
    step: int
    unit: int


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class ResizeProblem(ResamplingProblem):
    """In both directions, `x` and `y` describe those tensors or their gradients."""

    FAMILY = "resize"
    FIELDS: ClassVar[dict[str, str]] = {"dx": "x", "dy": "y"}

    mode: ResizeMode
    align_corners: bool = False

    def own_features(self) -> Mapping[str, bool]:
        return {LINEAR_RESIZE: self.mode == ResizeMode.LINEAR, ALIGN_CORNERS: self.align_corners}

    def nearest_step(self, old: int, new: int) -> numpy.floating[Any]:
        """Position `p` of `y` copies position `floor(p * step)` of `x`, or else the last one.

        As in PyTorch, that is float32 arithmetic, unless float32 cannot count the positions.
        """
        is_short = max(*self.x.shape[2:], *self.y.shape[2:]) <= FLOAT32_INTEGERS
        return numpy.float32(old) / numpy.float32(new) if is_short else numpy.float64(old / new)

    def is_exact(self, old: int, new: int) -> bool:
        """Whether "nearest" is known to copy position `p * old // new` along an axis."""
        if old in (1, new) or new > LONGEST_PLANNED_AXIS:
            return old in (1, new)
        targets, sources, _ = self.taps(old, new)
        return numpy.array_equal(sources, targets * old // new)

    def grid(self, old: int, new: int) -> Grid:
        if not self.align_corners or old == 1:
            terms = old - new, 2 * old, 2 * new
        else:
            terms = (0, old - 1, new - 1) if new > 1 else (0, 1, 1)
        return Grid(*(term // math.gcd(*terms) for term in terms))

    def taps(self, old: int, new: int) -> Taps:
        """The forward pass along an axis with these sizes. No weight is zero."""
        targets = numpy.arange(new)
        if self.mode == ResizeMode.NEAREST:
            ratio = self.nearest_step(old, new)
            sources = (targets.astype(ratio.dtype) * ratio).astype(targets.dtype)
            return Taps(targets, numpy.minimum(sources, old - 1), numpy.ones(new))
        start, step, unit = self.grid(old, new)
        below, beyond = divmod(numpy.clip(start + targets * step, 0, (old - 1) * unit), unit)
        between = beyond > 0
        return Taps(
            numpy.concatenate([targets, targets[between]]),
            numpy.concatenate([below, below[between] + 1]),
            numpy.concatenate([unit - beyond, beyond[between]]) / unit,
        )


def _problem(kind: str, x: TensorSpec, y: TensorSpec, mode: str, align: bool) -> ResizeProblem:
    mode, align = as_choice("mode", mode, ResizeMode), as_flag("align_corners", align)
    if align and mode != ResizeMode.LINEAR:
        raise InvalidArgumentError(f"align_corners needs the mode 'linear', not '{mode}'")
    return ResizeProblem(kind=kind, x=x, y=y, mode=mode, align_corners=align)


def resize(
    x: TensorSpec | None, size: PerAxis, mode: ResizeMode | str, align_corners: bool
) -> ResizeProblem:
    x = required("x", x)
    y = x.like(resampled_shape("x", x.shape, "size", size))
    return _problem("forward", x, y, mode, align_corners)


def resize_backward(
    dy: TensorSpec | None, x_shape: Shape, mode: ResizeMode | str, align_corners: bool
) -> ResizeProblem:
    dy, x_shape = required("dy", dy), as_ints("x_shape", x_shape)
    check_image("dy", dy.shape)
    if len(x_shape) != dy.rank or x_shape[:2] != dy.shape[:2]:
        raise InvalidArgumentError(
            f"x_shape {x_shape} may differ from dy {dy.shape} only in its spatial sizes"
        )
    resampled_shape("x_shape", x_shape, "dy", dy.shape[2:])
    return _problem("backward", dy.like(x_shape), dy, mode, align_corners)


class ResizeMethods(Methods):
    def resize(
        self,
        x: Operand,
        size: PerAxis,
        mode: ResizeMode | str = "nearest",
        *,
        align_corners: bool = False,
        **options: Unpack[Options],
    ) -> Tensor:
        """Stretches or shrinks the spatial axes, as PyTorch's `interpolate` does with a `size`.

        Args:
            x: The input, `(N, C, *spatial)`, with 1 to 3 spatial axes.
            size: The new size: an int, or one for each spatial axis.
            mode: "nearest" or "linear". Neither smooths an image that it shrinks.
            align_corners: For "linear": whether the centres of the corner elements stay in place,
                rather than their outer edges.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y`, `(N, C, *size)`, in the type and layout of `x`.

        Raises:
            InvalidArgumentError: `size` does not fit `x`, or "nearest" has `align_corners`.
            UnsupportedError: This backend cannot run the call.
        """
        settings = hashable("size", size), mode, align_corners
        return self.run_operation(RESIZE, (x,), settings, None, options)

    def resize_backward(
        self,
        dy: Operand,
        x_shape: Sequence[int],
        mode: ResizeMode | str = "nearest",
        *,
        align_corners: bool = False,
        **options: Unpack[Options],
    ) -> Tensor:
        """The gradient of `resize`.

        Args:
            dy: The gradient of its result.
            x_shape: The shape of the forward pass's input.
            mode: The forward pass's.
            align_corners: Likewise.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `dx`, in the type and layout of `dy`.

        Raises:
            InvalidArgumentError: `x_shape` does not fit `dy`, or "nearest" has `align_corners`.
            UnsupportedError: This backend cannot run the call.
        """
        settings = hashable("x_shape", x_shape, 0), mode, align_corners
        return self.run_operation(RESIZE_BACKWARD, (dy,), settings, None, options)


RESIZE = register_operation(
    Operation(
        "resize",
        ResizeProblem,
        resize,
        ResizeMethods.resize,
        inputs="x",
        outputs="y",
        features=(LINEAR_RESIZE, ALIGN_CORNERS),
    )
)
RESIZE_BACKWARD = register_operation(
    Operation(
        "resize_backward",
        ResizeProblem,
        resize_backward,
        ResizeMethods.resize_backward,
        inputs="dy",
        outputs="dx",
        kinds="backward",
        features=RESIZE.features,
    )
)
