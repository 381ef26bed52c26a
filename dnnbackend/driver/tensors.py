"""Shapes and layouts as the driver writes them."""

from collections.abc import Sequence

from dnnbackend.driver.flags import Given, Values, choice
from dnnbackend.runtime.dtypes import DType
from dnnbackend.runtime.spec import Layout, Shape, TensorSpec

_NAMES = {
    (Layout.CHANNELS_FIRST, 4): "NCHW",
    (Layout.CHANNELS_LAST, 4): "NHWC",
    (Layout.CHANNELS_FIRST, 5): "NCDHW",
    (Layout.CHANNELS_LAST, 5): "NDHWC",
}
LAYOUTS = {name: key for key, name in _NAMES.items()}


def joined(numbers: Shape) -> str:
    return "x".join(map(str, numbers))


def layout_name(text: str) -> str:
    return text and str(choice(*LAYOUTS)(text))


def read_tensor(given: Given, flag: str, shape: Sequence[int], dtype: DType) -> TensorSpec:
    """A packed tensor in the layout that `flag` names."""
    layout, rank = LAYOUTS.get(given[flag], (Layout.CHANNELS_FIRST, len(shape)))
    if rank != len(shape):
        raise given.error(flag, f"{given[flag]} does not suit a {len(shape) - 2}-D problem")
    return TensorSpec.packed(shape, dtype, layout)


def write_layout(spec: TensorSpec) -> str:
    return "" if spec.layout == Layout.CHANNELS_FIRST else _NAMES[spec.layout, max(spec.rank, 4)]


def read_axes(given: Given, stem: str, axes: str) -> Shape:
    """The values of the flags `{stem}_d`, `{stem}_h` and `{stem}_w`, for the letters in `axes`."""
    return tuple(given[f"{stem}_{axis}"] for axis in axes)


def at_least_2d(values: Sequence[int], filler: int = 1) -> Shape:
    """Pads `values` at the front to two spatial axes, because the driver has no 1-D problems."""
    return (*[filler] * (2 - len(values)), *values)


def write_axes(stem: str, values: Sequence[int], filler: int = 1) -> Values:
    both = zip("whd", reversed(at_least_2d(values, filler)), strict=False)
    return {f"{stem}_{axis}": value for axis, value in both}


def read_image(given: Given, axes: str = "hw") -> Shape:
    return given["batchsize"], given["in_channels"], *read_axes(given, "in", axes)


def write_image(shape: Shape) -> Values:
    return {"batchsize": shape[0], "in_channels": shape[1], **write_axes("in", shape[2:])}


def write_padding(pads: Sequence[tuple[int, int]]) -> Values:
    """The padding flags. A command can express asymmetric padding only as the mode "same"."""
    if any(before != after for before, after in pads):
        return {"pad_mode": "same"}
    return write_axes("pad", [before for before, _ in pads], 0)
