"""The ctypes declarations against the miopen.h of the loaded install."""

import ctypes
import re
from enum import IntEnum
from pathlib import Path

import pytest

from dnnbackend.gpu.loading import loaded_path
from dnnbackend.rocm import api

pytestmark = pytest.mark.backend("rocm")

SCALARS = {
    "bool": ctypes.c_bool,
    "int": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "size_t": ctypes.c_size_t,
    "uint64_t": ctypes.c_uint64,
    "unsigned long long": ctypes.c_ulonglong,
    "void*": ctypes.c_void_p,
    "miopenAcceleratorQueue_t": ctypes.c_void_p,
    "void": None,
}


def declared(base):
    found = vars(api).values()
    return [c for c in found if isinstance(c, type) and issubclass(c, base) and c is not base]


class Header:
    def __init__(self, text):
        self.text = re.sub(r"/\*.*?\*/|//[^\n]*|^#[^\n]*", "", text, flags=re.S | re.M)
        self.types = SCALARS | {f"miopen{s.__name__}_t": s for s in declared(ctypes.Structure)}
        for name in re.findall(r"MIOPEN_DECLARE_OBJECT\((\w+)\)", self.text):
            self.types[f"{name}_t"] = ctypes.c_void_p
        for name in re.findall(r"typedef enum\s*{[^}]*}\s*(\w+);", self.text):
            self.types[name] = ctypes.c_int
        callbacks = re.findall(r"typedef (void\*?) \(\*(\w+)\)\(([^)]*)\);", self.text)
        for result, name, listed in callbacks:
            parameters = (self.variable(each)[1] for each in listed.split(","))
            self.types[name] = ctypes.CFUNCTYPE(self.types[result], *parameters)

    def body(self, kind, name):
        return re.search(rf"typedef {kind}\s*{{([^}}]*)}}\s*miopen{name}_t;", self.text)[1]

    def variable(self, declaration):
        """The name and ctypes type of a parameter or field."""
        words = declaration.replace("*", " * ").split()
        *spelling, name = (word for word in words if word != "const")
        return name, self.ctype(" ".join(spelling).replace(" *", "*"))

    def ctype(self, spelling):
        if spelling not in self.types and spelling.endswith("*"):
            return ctypes.POINTER(self.ctype(spelling[:-1]))
        return self.types[spelling]

    def parameters(self, function):
        listed = re.search(rf"miopenStatus_t\s+{function}\s*\(([^)]*)\)", self.text)[1]
        return tuple(self.variable(each)[1] for each in listed.split(","))


@pytest.fixture
def header(support):
    path = Path(support.handle.miopen.dll._name)
    path = path if path.is_absolute() else Path(loaded_path("libMIOpen.so"))
    for prefix in path.parents:
        if (file := prefix / "include/miopen/miopen.h").exists():
            return Header(file.read_text())
    pytest.skip(f"no miopen.h is installed with {path}")


def test_functions_are_exported_and_take_the_declared_types(support, header):
    assert {name: header.parameters(name) for name in api.SIGNATURES} == api.SIGNATURES
    assert [name for name in api.SIGNATURES if not support.handle.miopen.has(name)] == []


@pytest.mark.parametrize("enum", declared(IntEnum), ids=lambda enum: enum.__name__)
def test_enums_have_the_declared_values(header, enum):
    def plain(name):
        return name.replace("_", "").lower()

    constants = re.findall(r"(\w+)\s*=\s*(\d+)", header.body("enum", enum.__name__))
    for name, member in enum.__members__.items():
        # The shortest match tells RELU from LEAKYRELU.
        matches = [(len(c), int(v)) for c, v in constants if plain(c).endswith(plain(name))]
        assert min(matches)[1] == member, name


@pytest.mark.parametrize("struct", declared(ctypes.Structure), ids=lambda struct: struct.__name__)
def test_structs_have_the_declared_fields(header, struct):
    fields = header.body("struct", struct.__name__).split(";")[:-1]
    assert tuple(map(header.variable, fields)) == struct._fields_
