import sys

import pytest

from tests.frameworks import no_simulated_fault, place  # noqa: F401
from tests.skip_summary import backend_of


@pytest.fixture(autouse=True)
def _the_named_cpu_backend(request, monkeypatch):
    """Where oneDNN is installed, `auto` would give it the tests that name the reference too."""
    name, bridge = (
        backend_of(request.node) or "reference",
        sys.modules.get("dnnbackend.torch.bridge"),
    )
    if name in ("reference", "onednn"):
        monkeypatch.setenv("DNNBACKEND_BACKEND", name)
        if bridge and bridge.backend_for("cpu").name != name:
            bridge._open.cache_clear()
