"""The ctypes declarations against NVIDIA's own headers. These need the wheels, but no GPU."""

import ctypes
import re
from enum import IntEnum
from pathlib import Path

import pytest

from dnnbackend.cuda import cublas, enums
from dnnbackend.cuda.bindings import QUERIES, SIGNATURES, Cudnn, is_refusal
from dnnbackend.cuda.descriptor import Descriptor
from dnnbackend.cuda.loader import wheel_path
from dnnbackend.errors import LibraryError

pytestmark = pytest.mark.backend("cuda")

MODULES = enums.__name__, cublas.__name__
ENUMS = [each for each in IntEnum.__subclasses__() if each.__module__ in MODULES]
FUNCTIONS = {
    name: (ctypes.c_int, types) for name, types in (SIGNATURES | cublas.SIGNATURES).items()
}
FUNCTIONS |= QUERIES
PLAIN_TYPES = {
    "void": None,
    "int": ctypes.c_int,
    "unsigned": ctypes.c_uint,
    "int32_t": ctypes.c_int32,
    "uint32_t": ctypes.c_uint32,
    "uint64_t": ctypes.c_ulonglong,
    "int64_t": ctypes.c_int64,
    "size_t": ctypes.c_size_t,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "cudaDataType": ctypes.c_int,
    "cudaDataType_t": ctypes.c_int,
}
STRUCTS = "cublasLtMatmulAlgo_t", "cublasLtMatmulHeuristicResult_t"


@pytest.fixture(scope="module")
def library():
    try:
        return Path(wheel_path())
    except OSError as error:
        pytest.skip(f"needs the nvidia-cudnn-cu13 wheel: {error}")


@pytest.fixture(scope="module")
def header(library):
    folder = library.parents[1] / "include"
    paths = [*sorted(folder.glob("cudnn*.h")), *library.parents[2].glob("cu13/include/cublas*.h")]
    text = "".join(path.read_text() for path in paths)
    text = re.sub(r"/\*.*?\*/|//[^\n]*", "", text, flags=re.DOTALL)
    return re.sub(r"\b(CUDNN_DEPRECATED\w*|\w+WINAPI|const)\b", "", text)


def c_type(declaration, header):
    """The ctypes type of a parameter or result, such as `int dimA[]`."""
    name = declaration.replace("unsigned long long", "uint64_t").replace("*", " ").split()[0]
    if "**" in declaration:
        return ctypes.POINTER(ctypes.c_void_p)
    is_pointer = "*" in declaration or "[" in declaration
    if is_pointer and name in ("void", "char"):
        return ctypes.c_void_p if name == "void" else ctypes.c_char_p
    if is_pointer and name in STRUCTS:
        return ctypes.c_void_p
    if name in PLAIN_TYPES:
        base = PLAIN_TYPES[name]
    elif re.search(rf"typedef enum\s*{{[^}}]*}}\s*{name}\b", header):
        base = ctypes.c_int
    else:
        assert name == "cudaStream_t" or re.search(rf"typedef [\w ]+\*\s*{name}\b", header), name
        base = ctypes.c_void_p
    return ctypes.POINTER(base) if is_pointer else base


@pytest.mark.parametrize("name", FUNCTIONS)
def test_signature_matches_the_header(header, name):
    result, parameters = re.search(
        rf"^ *(\w+[ *]*)\s+{name}\((.*?)\);", header, re.M | re.S
    ).groups()
    declared = [c_type(each, header) for each in parameters.split(",") if each != "void"]
    assert FUNCTIONS[name] == (c_type(result, header), declared)


@pytest.mark.parametrize("enum", ENUMS, ids=lambda enum: enum.__name__)
def test_enum_matches_the_header(header, enum):
    values = {
        name: int(value, 0) for name, value in re.findall(r"(CU\w+)\s*=\s*(\d[\dx]*)", header)
    }
    for name, member in enum.__members__.items():
        assert values[enum.__doc__.replace("*", name)] == member


def test_a_proposal_has_the_headers_fields(header):
    [body] = re.findall(r"{([^{}]*)} cublasLtMatmulHeuristicResult_t", header)
    assert re.findall(r"(\w+)(?:\[\d\])?;", body) == [name for name, _ in cublas.Proposal._fields_]
    assert re.search(r"uint64_t data\[8\];\s*} cublasLtMatmulAlgo_t", header)


def test_an_error_names_the_function_and_cudnns_status(library):
    cudnn = Cudnn(ctypes.CDLL(str(library)))
    with pytest.raises(
        LibraryError, match=r"cudnnBackend\w+ failed .*CUDNN_STATUS_BAD_PARAM"
    ) as got:
        Descriptor(cudnn, enums.Kind.TENSOR, TENSOR_UNIQUE_ID=1)
    assert not is_refusal(got.value)
