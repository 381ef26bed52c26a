"""The graph API's one kind of object: a descriptor with typed attributes."""

import ctypes
from functools import partial
from typing import Any

from dnnbackend.binding import Owned
from dnnbackend.cuda import enums
from dnnbackend.cuda.bindings import Cudnn
from dnnbackend.cuda.enums import Attribute, AttributeType, Kind
from dnnbackend.cuda.handle import Handle


class Knob(int):
    """Marks an integer as a knob type, including types that `enums.KnobType` does not name."""


class Descriptor(Owned):
    """A backend descriptor, finalized with `attributes`. Without any, it is left for cuDNN to fill.

    An attribute is a value or a sequence of values, whose Python type gives its C type.
    """

    __slots__ = ("_cudnn",)

    def __init__(self, cudnn: Cudnn, kind: Kind, /, **attributes: Any) -> None:
        create = partial(cudnn.cudnnBackendCreateDescriptor, kind)
        destroy = cudnn.cudnnBackendDestroyDescriptor
        # It may point into descriptors among its attributes, so keep those alive with it.
        super().__init__("cudnn descriptor", create, destroy, attributes)
        self._cudnn = cudnn
        for name, value in attributes.items():
            if values := value if isinstance(value, list | tuple) else [value]:
                code, c_type = _C_TYPES[type(values[0])]
                array = _array(c_type, values)
                cudnn.cudnnBackendSetAttribute(self, Attribute[name], code, len(array), array)
        if attributes:
            cudnn.cudnnBackendFinalize(self)

    def numbers(self, attribute: Attribute, of: type = int, limit: int = 1) -> list[int]:
        """Reads up to `limit` integers or enum values from an attribute."""
        code, c_type = _C_TYPES[of]
        array = (c_type * limit)()
        return list(array[: self._get(attribute, code, array)])

    def children(
        self, attribute: Attribute, kind: Kind, limit: int | None = None
    ) -> list["Descriptor"]:
        """Reads up to `limit` descriptors from an attribute, or by default all of them."""
        code = AttributeType.BACKEND_DESCRIPTOR
        count = self._get(attribute, code, None) if limit is None else limit
        return self.fill(attribute, [Descriptor(self._cudnn, kind) for _ in range(count)])

    def fill(self, attribute: Attribute, blanks: list["Descriptor"]) -> list["Descriptor"]:
        """Reads an attribute into blank descriptors, and returns those that cuDNN filled."""
        code = AttributeType.BACKEND_DESCRIPTOR
        return blanks and blanks[: self._get(attribute, code, _array(ctypes.c_void_p, blanks))]

    def _get(self, attribute: Attribute, code: AttributeType, array: Any) -> int:
        count, room = ctypes.c_int64(), 0 if array is None else len(array)
        self._cudnn.cudnnBackendGetAttribute(self, attribute, code, room, count, array)
        return count.value


def _array(c_type: Any, values: Any) -> Any:
    return (c_type * len(values))(*[getattr(value, "address", value) for value in values])


_C_TYPES: dict[type, tuple[AttributeType, Any]] = {
    bool: (AttributeType.BOOLEAN, ctypes.c_bool),
    int: (AttributeType.INT64, ctypes.c_int64),
    ctypes.c_float: (AttributeType.FLOAT, ctypes.c_float),
    ctypes.c_double: (AttributeType.DOUBLE, ctypes.c_double),
    ctypes.c_void_p: (AttributeType.VOID_PTR, ctypes.c_void_p),
    Handle: (AttributeType.HANDLE, ctypes.c_void_p),
    Descriptor: (AttributeType.BACKEND_DESCRIPTOR, ctypes.c_void_p),
    Knob: (AttributeType.KNOB_TYPE, ctypes.c_int),
    enums.BehaviorNote: (AttributeType.BEHAVIOR_NOTE, ctypes.c_int),
    enums.ConvolutionMode: (AttributeType.CONVOLUTION_MODE, ctypes.c_int),
    enums.DataType: (AttributeType.DATA_TYPE, ctypes.c_int),
    enums.HeuristicMode: (AttributeType.HEUR_MODE, ctypes.c_int),
    enums.NanPropagation: (AttributeType.NAN_PROPOGATION, ctypes.c_int),
    enums.NumericalNote: (AttributeType.NUMERICAL_NOTE, ctypes.c_int),
    enums.PointwiseMode: (AttributeType.POINTWISE_MODE, ctypes.c_int),
    enums.ReduceOperator: (AttributeType.REDUCTION_OPERATOR_TYPE, ctypes.c_int),
}
