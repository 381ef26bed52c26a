"""Skips these tests outside the simulator, and keeps a fault from reaching the next test."""

import pytest

from . import control


@pytest.fixture(autouse=True)
def _simulator():
    if not control.is_active():
        pytest.skip(control.SKIP_REASON)
    yield
    assert control.clear_fault() is None
