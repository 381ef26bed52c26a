"""oneDNN's descriptors of memory and of primitives, as values."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from dnnbackend import TensorSpec, UnsupportedError
from dnnbackend.binding import Owned
from dnnbackend.extend import Slot
from dnnbackend.onednn.api import Dims, OneDnn
from dnnbackend.onednn.enums import Algorithm, Arg, DataType, Query, Setting

_TYPES = {
    "float16": DataType.F16,
    "bfloat16": DataType.BF16,
    "float32": DataType.F32,
    "int32": DataType.S32,
    "int8": DataType.S8,
    "uint8": DataType.U8,
}
_LARGEST_SETTING = 1 << 20  # oneDNN multiplies strides, pads and dilations in 32 bits


def _type_of(spec: TensorSpec) -> DataType:
    if spec.dtype.name not in _TYPES:
        raise UnsupportedError(f"oneDNN has no {spec.dtype} on the CPU")
    return _TYPES[spec.dtype.name]


def _is_long_column(spec: TensorSpec) -> bool:
    """Whether its elements are evenly spaced by a multiple of 4, and could fill the L1 cache."""
    step, remainder = divmod(spec.span - 1, max(spec.size - 1, 1))
    is_even = not remainder and step in spec.strides
    return is_even and step % 4 == 0 and spec.size > 1024


class Format:
    """A memory descriptor: a shape and a type, with strides or one of oneDNN's blocked layouts."""

    def __init__(self, library: OneDnn, handle: Owned) -> None:
        self._library, self._as_parameter_ = library, handle
        self.nbytes: int = library.dnnl_memory_desc_get_size(handle)

    @classmethod
    def of(cls, library: OneDnn, spec: TensorSpec) -> Self:
        axes = list(zip(spec.shape, spec.strides, strict=True)) or [(1, 1)]
        if not spec.size or any(size > 1 and step <= 0 for size, step in axes):
            raise UnsupportedError("oneDNN takes no empty, broadcast or reversed axis")
        if _is_long_column(spec):
            raise UnsupportedError("oneDNN 3.2 would reorder only the first element of a column")
        shape, strides = Dims(*(n for n, _ in axes)), Dims(*(s or spec.span for _, s in axes))
        arguments = len(axes), shape, _type_of(spec), strides
        return cls(library, library.new("memory_desc", "create_with_strides", *arguments))

    @classmethod
    def channels_last(cls, library: OneDnn, spec: TensorSpec) -> Self:
        """Packed. oneDNN 3.2 tells a layout by the strides of axes of size 1 too."""
        channels, *sizes = spec.shape[1:]
        outer, *steps = (channels * math.prod(sizes[axis:]) for axis in range(len(sizes) + 1))
        arguments = spec.rank, Dims(*spec.shape), _type_of(spec), Dims(outer, 1, *steps)
        return cls(library, library.new("memory_desc", "create_with_strides", *arguments))

    @classmethod
    def any(cls, library: OneDnn, spec: TensorSpec) -> Self:
        """Leaves the layout to the primitive."""
        arguments = spec.rank, Dims(*spec.shape), _type_of(spec), Setting.FORMAT_TAG_ANY
        return cls(library, library.new("memory_desc", "create_with_tag", *arguments))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Format) and bool(self._library.dnnl_memory_desc_equal(self, other))

    def __hash__(self) -> int:
        return self.nbytes


class Eltwise(NamedTuple):
    """A function of each element, as a primitive or a post-operation."""

    algorithm: Algorithm
    alpha: float = 0.0
    beta: float = 0.0


class Binary(NamedTuple):
    """A post-operation with a second operand, whose axes of size 1 are broadcast."""

    algorithm: Algorithm
    operand: Slot


class Sum(NamedTuple):
    """The post-operation that adds what the result's memory held before."""


PostOp = Eltwise | Binary | Sum


def _attributes(library: OneDnn, post_ops: Sequence[PostOp]) -> Owned:
    chain = library.new("post_ops", "create")
    for each in post_ops:
        if isinstance(each, Eltwise):
            library.dnnl_post_ops_append_eltwise(chain, *each)
        elif isinstance(each, Binary):
            operand = Format.of(library, each.operand.spec)
            library.dnnl_post_ops_append_binary(chain, each.algorithm, operand)
        else:
            library.dnnl_post_ops_append_sum(chain, 1.0, 0, 0)
    attributes = library.new("primitive_attr", "create")
    library.dnnl_primitive_attr_set_post_ops(attributes, chain)
    library.dnnl_primitive_attr_set_scratchpad_mode(attributes, Setting.SCRATCHPAD_MODE_USER)
    # Otherwise ONEDNN_DEFAULT_FPMATH_MODE could round float32 to 16 bits.
    library.dnnl_primitive_attr_set_fpmath_mode(attributes, Setting.FPMATH_MODE_STRICT)
    return attributes


def _for_c(library: OneDnn, argument: Any) -> Any:
    if isinstance(argument, Slot):
        return Format.of(library, argument.spec)
    if isinstance(argument, tuple | list):
        if max(map(abs, argument), default=0) > _LARGEST_SETTING:
            raise UnsupportedError(f"oneDNN could overflow on {argument}")
        return Dims(*argument)
    return argument


class Description:
    """A primitive descriptor: the implementation that oneDNN chose, before it is compiled.

    The arguments are those of `dnnl_KIND_primitive_desc_create`, between the engine and the
    attributes. A slot stands for its format, and a sequence for one setting of each axis.
    """

    def __init__(
        self, library: OneDnn, kind: str, *arguments: Any, post_ops: Sequence[PostOp] = ()
    ) -> None:
        engine, given = library.engine, [_for_c(library, each) for each in arguments]
        given = [given[0], engine, given[1], engine] if kind == "reorder" else [engine, *given]
        given.append(_attributes(library, post_ops))
        self._library = library
        self._as_parameter_ = library.new("primitive_desc", "create", *given, prefix=f"{kind}_")
        name = ctypes.c_char_p()
        library.dnnl_primitive_desc_query(self, Query.IMPL_INFO_STR, 0, ctypes.byref(name))
        self.implementation = (name.value or b"").decode()
        self.post_operands = {
            Arg.ATTR_MULTIPLE_POST_OP_BASE * number | Arg.SRC_1: each.operand
            for number, each in enumerate(post_ops, 1)
            if isinstance(each, Binary)
        }

    @property
    def is_slow(self) -> bool:
        """Whether it is one of oneDNN's scalar loops, which are much slower than NumPy."""
        return self.implementation.partition(":")[0].startswith("ref")

    def format_of(self, role: int) -> Format:
        """How the primitive wants that operand. It has 0 bytes if there is none."""
        borrowed = self._library.dnnl_primitive_desc_query_md(self, Query.EXEC_ARG_MD, role)
        return Format(self._library, self._library.new("memory_desc", "clone", borrowed))
