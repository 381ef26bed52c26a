"""MIOpen's own log of its calls shows what the pooling cache saves."""

import os
import re
import subprocess
import sys

import pytest

pytestmark = pytest.mark.backend("rocm")

PROGRAM = """
import sys
import numpy
import dnnbackend as dnn

support = dnn.get_backend("rocm", config=dnn.Config())
pooling = dnn.PoolingDescriptor("max", 17)
x = support.device.to_device(numpy.arange(289, dtype="float32").reshape(1, 1, 17, 17))

def backward(label, y):
    print("BEGIN", label, file=sys.stderr, flush=True)
    dx = support.pool_backward(x, y, y, pooling)
    print("END", file=sys.stderr, flush=True)
    assert numpy.flatnonzero(dx.numpy()).tolist() == [288]
    print(label, *support.pooling_cache.stats[:2])

for label in "planning", "planning", "hit":
    backward(label, y := support.pool(x, pooling))
support.pooling_cache.clear()
backward("miss", y)
"""


def test_a_hit_runs_no_second_forward_pass_and_a_miss_does(support):
    child = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        env={**os.environ, "MIOPEN_ENABLE_LOGGING": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert child.returncode == 0, child.stderr[-2000:]
    assert child.stdout.splitlines()[2:] == ["hit 2 1", "miss 2 2"]
    calls = {
        label: re.findall(r"miopenPooling(Forward|Backward)\(", log)
        for label, log in re.findall(r"BEGIN (\w+)(.*?)END\n", child.stderr, re.S)
    }
    assert calls["hit"] == ["Backward"]
    assert calls["miss"] == ["Forward", "Backward"]
