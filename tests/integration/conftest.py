import pytest

from tests.hipsim import control


@pytest.fixture(autouse=True)
def _no_simulated_fault():
    yield
    assert not control.is_active() or control.clear_fault() is None


@pytest.fixture
def place(support):
    """PyTorch's name for the backend's device."""
    import torch

    if support.device.is_host:
        return "cpu"
    if not torch.cuda.is_available() or bool(torch.version.hip) != (support.name == "rocm"):
        pytest.skip(f"this PyTorch is not built for {support.name}")
    torch.backends.cudnn.allow_tf32 = False
    return "cuda"
