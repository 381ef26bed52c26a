"""The ctypes declarations against the miopen.h and rocblas.h of the loaded install."""

import ctypes
import os
import re
from enum import IntEnum
from pathlib import Path

import pytest

from dnnbackend.gpu.loading import loaded_path
from dnnbackend.rocm import api, install, rocblas_api

pytestmark = pytest.mark.backend("rocm")

SCALARS = {
    "bool": ctypes.c_bool,
    "int": ctypes.c_int,
    "int32_t": ctypes.c_int32,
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


def declared(base, module=api):
    found = vars(module).values()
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
        listed = re.search(
            rf"(?:miopenStatus_t|rocblas_status)\s+{function}\s*\(([^)]*)\)", self.text
        )[1]
        return tuple(self.variable(each)[1] for each in listed.split(","))


def included(pattern):
    """The text of these headers, from the loaded install."""
    library = Path(loaded_path("libMIOpen.so"))
    for prefix in Path(os.environ.get("ROCM_PATH", library)), *library.parents:
        if files := sorted(prefix.glob(f"include/{pattern}")):
            return "".join(file.read_text() for file in files)
    pytest.skip(f"no {pattern} is installed with {library}")


@pytest.fixture
def header(support):
    return Header(included("miopen/miopen.h"))


@pytest.fixture
def rocblas_header(support):
    header = Header(included("rocblas/internal/rocblas-*.h"))
    header.types |= {"char*": ctypes.c_char_p, "hipStream_t": ctypes.c_void_p}
    header.types |= {
        f"{name}_t": getattr(ctypes, f"c_{name}") for name in ("int32", "int64", "uint32")
    }
    # The last definition of rocblas_int is the one for the usual build, with 32-bit sizes.
    for spelling, name in re.findall(r"typedef (\w+) +(rocblas_\w+);", header.text):
        header.types[name] = header.types.get(spelling)
    for name in re.findall(r"typedef struct \w+\* (\w+);", header.text):
        header.types[name] = ctypes.c_void_p
    for name in re.findall(r"typedef enum (\w+)_\s*{", header.text):
        header.types[name] = ctypes.c_int
    return header


def test_rocblass_functions_take_the_declared_types(rocblas_header):
    signatures = rocblas_api.SIGNATURES
    assert {name: rocblas_header.parameters(name) for name in signatures} == signatures
    assert all(map(install.load().rocblas.has, signatures))


@pytest.mark.parametrize("enum", declared(IntEnum, rocblas_api), ids=lambda enum: enum.__name__)
def test_rocblass_enums_have_the_declared_values(rocblas_header, enum):
    kind = re.sub(r"(?<=.)(?=[A-Z])", "_", enum.__name__).lower()
    body = re.search(rf"typedef enum rocblas_{kind}_\s*{{([^}}]*)}}", rocblas_header.text)[1]
    for name, member in enum.__members__.items():
        value = re.search(rf"_{name.lower()}\s*=\s*(\w+)", body)[1]
        assert int(value, 0) == member, name


def test_functions_are_exported_and_take_the_declared_types(support, header):
    expected = dict(api.SIGNATURES)
    if install.load().miopen_version < (3, 5):
        del expected["miopenExecuteFusionPlan_v2"], expected["miopenLayerNormBackward"]
        del expected["miopenGetLayerNormBackwardWorkspaceSize"]
    assert {name: header.parameters(name) for name in expected} == expected
    assert [name for name in expected if not support.handle.miopen.has(name)] == []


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
