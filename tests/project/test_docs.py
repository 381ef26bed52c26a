"""The manual matches the code."""

import enum
import importlib
import inspect
import os
import re
import tomllib
from pathlib import Path

import pytest

import dnnbackend as dnn
from tests.project.manual import PAGES, ROOT, name_of
from tools import support_table


def read(name):
    return (ROOT / f"docs/{name}.md").read_text()


def public_modules():
    """Those with an `__all__`: the package, the packages in it, and the conformance suite's."""
    patterns = "__init__.py", "extend.py", "binding.py", "*/__init__.py", "conformance/**/*.py"
    files = {path for pattern in patterns for path in (ROOT / "dnnbackend").glob(pattern)}
    paths = (path.relative_to(ROOT) for path in files if "\n__all__ = " in path.read_text())
    names = {".".join(path.with_suffix("").parts).removesuffix(".__init__") for path in paths}
    return sorted(names - {"dnnbackend.support"})  # its one name is the package's too


def mentions(text):
    """Each name in backticks, with its parameters if it has a list of them."""
    return re.findall(r"`(\w+)(\(.*?\))?`", text)


def parameters_of(function):
    """As the manual writes them: no `self`, no annotations, and strings for enums."""
    parameters = [
        each.replace(
            annotation=each.empty,
            default=each.default.value if isinstance(each.default, enum.Enum) else each.default,
        )
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(parameters)).replace("'", '"')


def has_member(kind, name):
    """On the class, or given to its instances."""
    if hasattr(kind, name):
        return True
    ours = (base for base in kind.__mro__ if base.__module__.startswith("dnnbackend"))
    pattern = rf"^    {name}: |self\.{name}\b"
    return any(re.search(pattern, inspect.getsource(base), re.M) for base in ours)


def has_bfloat16_but_no_float16():
    flags = Path("/proc/cpuinfo").read_text().split()
    is_limited = os.environ.get("ONEDNN_MAX_CPU_ISA", "AVX512_CORE_BF16") != "AVX512_CORE_BF16"
    return "avx512_bf16" in flags and "avx512_fp16" not in flags and not is_limited


def test_the_support_table_is_current(support):
    page, section = support_table.PAGE.read_text(), support_table.section(support)
    if (
        support.name != "reference"
        and f"From {support.version} on {support.device.name}." not in page
    ):
        pytest.skip("the table is from another library or device")
    if support.name == "onednn" and not has_bfloat16_but_no_float16():
        pytest.skip("the table is from another kind of CPU")
    assert section in page, f"run tools/support_table.py {support.name}"


@pytest.mark.parametrize("name", dnn.DnnSupport.OPERATIONS)
def test_every_method_is_documented(name):
    table = read("operations").partition("## Methods")[2].partition("##")[0]
    written = re.sub(r"=[^,)]*", "", dict(mentions(table))[name])
    real = re.sub(r"=[^,)]*|, \*\*options", "", parameters_of(getattr(dnn.DnnSupport, name)))
    assert written == real
    assert f"`{name}`" in read("streamexecutor")


@pytest.mark.parametrize("name", public_modules())
def test_the_api_page_is_complete_and_true(name):
    if name == "dnnbackend.torch":
        pytest.importorskip("torch", reason="the adapter needs PyTorch")
    module = importlib.import_module(name)
    section = read("api").partition(f"\n## `{name}`\n")[2].partition("\n## ")[0]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("| `")]
    assert sorted(each for row in rows for each, _ in mentions(row[0])) == sorted(module.__all__)
    for first, _, *members in rows:
        for each, parameters in mentions(first):
            thing = getattr(module, each)
            assert not parameters or parameters == parameters_of(thing), each
            for member, parameters in mentions("".join(members)):
                assert has_member(thing, member), f"{each}.{member}"
                assert not parameters or parameters == parameters_of(getattr(thing, member))


def test_every_value_of_an_enum_is_documented():
    text = read("api") + read("operations") + read("writing-a-backend")
    kinds = [each for each in vars(dnn).values() if isinstance(each, enum.EnumType)]
    assert kinds
    assert [value for kind in kinds for value in kind if f"`{value}`" not in text] == []


def test_the_diagram_has_the_layers_that_ci_enforces():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    layers = settings["tool"]["importlinter"]["contracts"][0]["layers"]
    diagram = read("architecture").split("```")[1]
    lines = [
        diagram.count("\n", 0, re.search(rf"[|,] {name}[ ,]", diagram).start())
        for name in re.findall(r"\w+", " ".join(layers))
    ]
    assert lines == sorted(lines)


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    pages = (ROOT / "docs").glob("*.md")
    assert [page.name for page in pages if f"](docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_nothing_is_installed_from_pypi_by_our_name(page):
    assert not re.search(r"""pip install ["']?dnnbackend(?!\S* @ git\+)""", page.read_text())


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings
            ]
