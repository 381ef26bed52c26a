import os

import pytest

from dnnbackend.support import catalogue


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    """The configuration file, not yet written, with no variable set and no backend registered."""
    for variable in [name for name in os.environ if name.startswith("DNNBACKEND_")]:
        monkeypatch.delenv(variable)
    monkeypatch.setattr(catalogue, "registered", {})
    monkeypatch.chdir(tmp_path)
    return tmp_path / "dnnbackend.toml"
