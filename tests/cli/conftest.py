import json
from typing import NamedTuple

import pytest

from dnnbackend.cli import main


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs the command in an empty folder. The first argument is split at spaces."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DNNBACKEND_BACKEND", "reference")
    monkeypatch.setenv("DNNBACKEND_TUNING_DIR", str(tmp_path / "store"))

    def run(words, *more):
        return Ran(main([*words.split(), *map(str, more)]), *capsys.readouterr())

    return run
