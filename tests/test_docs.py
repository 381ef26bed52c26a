"""The manual matches the code."""

import re
from pathlib import Path

import pytest

import dnnbackend as dnn
from tools import support_table

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_the_support_table_is_current(support):
    page, section = support_table.PAGE.read_text(), support_table.section(support)
    if (
        support.name != "reference"
        and f"From {support.version} on {support.device.name}." not in page
    ):
        pytest.skip("the table is from another library or device")
    assert section in page, f"run tools/support_table.py {support.name}"


def test_every_method_is_documented():
    page = (ROOT / "docs/operations.md").read_text()
    assert [name for name in dnn.DnnSupport.OPERATIONS if f"`{name}(" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings
            ]
