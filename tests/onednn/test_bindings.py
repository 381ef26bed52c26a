"""The ctypes declarations against oneDNN's own headers, and that it needs only public names."""

import ast
import ctypes
import importlib
import importlib.metadata
import re
from enum import IntEnum, IntFlag

import pytest

import dnnbackend as dnn
from dnnbackend.onednn import api, enums
from tests.project.manual import ROOT

pytestmark = pytest.mark.backend("onednn")

FUNCTIONS = {name: (ctypes.c_int, types) for name, types in api.SIGNATURES.items()} | api.QUERIES
ENUMS = [
    each
    for each in vars(enums).values()
    if isinstance(each, type) and issubclass(each, IntEnum | IntFlag) and each.__members__
]
PREFIXES = {enums.Arg: "DNNL_ARG_", enums.Runtime: "DNNL_RUNTIME_", enums.Query: "dnnl_query_"}
PLAIN_TYPES = {
    "int": ctypes.c_int,
    "unsigned": ctypes.c_uint,
    "int32_t": ctypes.c_int32,
    "size_t": ctypes.c_size_t,
    "float": ctypes.c_float,
    "dnnl_dim_t": ctypes.c_int64,
    "dnnl_dims_t": ctypes.POINTER(ctypes.c_int64),
    "dnnl_exec_arg_t": api.ExecArg,
    "dnnl_version_t": api.Version,
}


@pytest.fixture(scope="module")
def header():
    try:
        files = importlib.metadata.files("onednn-devel-cpu-gomp")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs the onednn-devel-cpu-gomp wheel")
    paths = [each for each in files if each.match("oneapi/dnnl/*.h") and "graph" not in each.name]
    text = "".join(path.read_text() for path in paths)
    return re.sub(r"/\*.*?\*/|//[^\n]*|\bconst\b", "", text, flags=re.DOTALL)


def c_type(declaration, header):
    name, is_pointer = declaration.replace("*", " ").split()[0], "*" in declaration
    if name in ("void", "char"):
        return ctypes.c_void_p if name == "void" else ctypes.c_char_p
    is_enum = re.search(rf"typedef enum {{[^}}]*}} {name};", header)
    base = PLAIN_TYPES.get(name) or (ctypes.c_int if is_enum else ctypes.c_void_p)
    return ctypes.POINTER(base) if is_pointer else base


def test_every_function_is_declared_as_in_the_header(header):
    for name, ours in FUNCTIONS.items():
        result, parameters = re.search(
            rf"(\w+)\s+DNNL_API\s+(?:\*)?{name}\((.*?)\)", header, re.S
        ).groups()
        pointer = "*" if f"*{name}(" in header else ""
        listed = [c_type(each, header) for each in parameters.split(",") if each != "void"]
        assert ours == (c_type(result + pointer, header), listed), name


@pytest.mark.parametrize("name", ["dnnl_exec_arg_t", "dnnl_version_t"])
def test_a_structure_is_laid_out_as_in_the_header(header, name):
    fields = re.search(rf"typedef struct {{([^}}]*)}} {name};", header)[1].split(";")[:-1]
    theirs = [(re.findall(r"\w+", each)[-1], c_type(each, header)) for each in fields]
    assert list(PLAIN_TYPES[name]._fields_) == theirs


def constants(header):
    values = {}

    def number(text):
        return values.get(text) or int(text.rstrip("uUL"), 0)

    for body in re.findall(r"typedef enum {([^}]*)}", re.sub(r"#(ifdef|endif).*", "", header)):
        value = -1
        for name, given in re.findall(r"(\w+)(?:\s*=\s*(\w+))?\s*(?:,|$)", body):
            values[name] = value = (
                values[given] if given in values else number(given) if given else value + 1
            )
    for name, given in re.findall(
        r"#define (DNNL_(?:ARG|RUNTIME)_\w+) (\d+u?|DNNL_ARG\w+)\s*$", header, re.M
    ):
        values[name] = number(given)
    return values


@pytest.mark.parametrize("enum", ENUMS, ids=lambda each: each.__name__)
def test_every_constant_has_the_headers_value(header, enum):
    theirs, prefix = constants(header), PREFIXES.get(enum, "dnnl_")
    for name, member in enum.__members__.items():
        assert theirs[prefix + (name if prefix.isupper() else name.lower())] == member, name


@pytest.mark.parametrize(
    "path", sorted((ROOT / "dnnbackend/onednn").rglob("*.py")), ids=lambda path: path.name
)
def test_the_backend_imports_only_what_an_outsider_may(path):
    for node in ast.walk(ast.parse(path.read_text())):
        module = getattr(node, "module", "") if isinstance(node, ast.ImportFrom) else ""
        if module.startswith("dnnbackend") and not module.startswith("dnnbackend.onednn"):
            owner = importlib.import_module(module)
            for name in (each.name for each in node.names):
                is_public = name in getattr(owner, "__all__", ())
                assert is_public or issubclass(getattr(owner, name), dnn.Problem), name
