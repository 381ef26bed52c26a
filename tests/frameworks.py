"""What the tests of exchange with frameworks share."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest

from tests.hipsim import control

ROOT = Path(__file__).parents[1]
NO_TORCH = "needs PyTorch: install the torch extra"
# Python's arguments for torchrun, on a free port of the loopback interface.
TORCHRUN = "-m torch.distributed.run --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
TORCHRUN += " --local-addr 127.0.0.1"


class Foreign:
    """Hides a tensor behind DLPack, as another library's would be, and notes the streams."""

    def __init__(self, tensor):
        self.tensor, self.streams = tensor, []

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()

    def __dlpack__(self, *, stream=None, max_version=None):
        self.streams.append(stream)
        return self.tensor.__dlpack__(stream=stream, max_version=max_version)


def run_python(*arguments, **options):
    """Runs a child, which must end well."""
    command = [sys.executable, *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@contextlib.contextmanager
def framework_capture(device, handle, graphs):
    """Captures as a framework would: in the strictest mode, and without telling the library."""
    strictest = getattr(device.runtime, f"{device.PREFIX}StreamCaptureMode")(0)
    device.call("StreamBeginCapture", handle, strictest)
    try:
        yield
    finally:
        graphs.append(device.call("StreamEndCapture", handle))


def replay_framework_graph(device, graph, handle):
    executable = device.call("GraphInstantiateWithFlags", graph, 0)
    device.call("GraphLaunch", executable, handle)
    device.synchronize()
    device.call("GraphExecDestroy", executable)
    device.call("GraphDestroy", graph)


@pytest.fixture(autouse=True)
def no_simulated_fault():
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
