import pytest

from dnnbackend.cuda.handle import Handle
from dnnbackend.cuda.loader import load_cudnn


@pytest.fixture
def handle(support):
    """For the tests that show what cuDNN does when nothing is routed around."""
    return Handle(load_cudnn(), support.device)
