import pytest

from tests.frameworks import NO_TORCH


@pytest.fixture(autouse=True)
def _fresh_inference():
    """Dynamo gives up on code that it has compiled eight times, so each test starts anew."""
    torch = pytest.importorskip("torch", reason=NO_TORCH)
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield
