"""The manual's cluster set-up, as MIOpen's own log sees it."""

import os
import re
import subprocess
import sys

import pytest

import dnnbackend as dnn
from tests.project.manual import ROOT, samples
from tests.rocm.helpers import spec

pytestmark = pytest.mark.backend("rocm")

# Three layers of ResNet-50, as fused calls, and then CTC.
MODEL = """
import sys
import numpy
import dnnbackend as dnn

support, reference = dnn.get_backend(), dnn.get_backend("reference", config=dnn.Config())

def check(label, method, arrays, *settings, **keywords):
    def run(backend, call):
        return call(*map(backend.device.to_device, arrays), *settings, **keywords)

    plan = support.plan(run(support, lambda *a, **k: support.problem(method, *a, **k)))
    print("BEGIN", label, plan.explain(), file=sys.stderr, flush=True)
    got = run(support, getattr(support, method))
    print("END", file=sys.stderr, flush=True)
    want = run(reference, getattr(reference, method))
    got, want = (each[1] if isinstance(each, tuple) else each for each in (got, want))
    assert (got.numpy() == want.numpy()).all() and want.numpy().any(), label

def integers(*shape):
    return numpy.random.default_rng(0).integers(-2, 3, shape).astype("float32")

for label, size, w in [
    ("pinned", 56, (64, 64, 1, 1)), ("denied", 7, (512, 512, 3, 3)), ("usual", 7, (512, 2048, 1, 1))
]:
    arrays = integers(1, w[1], size, size), integers(*w)
    check(label, "fused_convolve", arrays, dnn.ConvolutionDescriptor(w[2] // 2), activation="relu")
check("ctc", "ctc_loss", [integers(6, 2, 4)], [1, 2, 3], [2, 1], [6, 5])
"""

DEPLOYED = """
import dnnbackend as dnn

support = dnn.get_backend()
x, w = dnn.TensorSpec((2, 4, 6, 6), "float32"), dnn.TensorSpec((4, 4, 3, 3), "float32")
print(support.plan(support.problem("convolve", x, w, dnn.ConvolutionDescriptor(1))).explain())
"""


def run_logged(program, **variables):
    environment = {**os.environ, "MIOPEN_ENABLE_LOGGING": "1"}
    environment |= {name: str(value) for name, value in variables.items()}
    command = [sys.executable, "-W", "error", "-c", program]
    child = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert child.returncode == 0, child.stderr[-2000:]
    return child


def test_one_layer_is_pinned_one_avoids_miopen_and_ctc_runs_on_the_host(support, tmp_path):
    tables = (each.code for each in samples(ROOT / "docs/configuration.md", "toml"))
    [text] = (each for each in tables if each.startswith("# cluster.toml"))
    (path := tmp_path / "cluster.toml").write_text(text)
    log = run_logged(MODEL, DNNBACKEND_CONFIG=path, DNNBACKEND_TUNING_DIR=tmp_path).stderr
    said = dict(re.findall(r"BEGIN (\w+)(.*?)END\n", log, re.S))
    solvers = {label: re.findall(r"solution_id = (\d+)", text) for label, text in said.items()}

    [pinned] = re.findall(r"runs direct_(\d+) .*: rule 1 prefers it", said["pinned"])
    assert solvers["pinned"] == [pinned]
    assert "rule 2 applies" in said["denied"]
    assert "runs im2col" in said["denied"]
    assert "rule 3 sends it to reference" in said["ctc"]
    assert "rule" not in said["usual"]
    calls_miopen = [label for label, text in said.items() if "miopenStatus_t miopen" in text]
    assert calls_miopen == ["pinned", "usual"]


def test_a_container_with_only_an_export_takes_its_winner_and_times_nothing(support, tmp_path):
    tuning = support.with_config(tuning_dir=tmp_path / "made", algorithm_mode="find")
    x, w = spec(2, 4, 6, 6), spec(4, 4, 3, 3)
    problem = tuning.problem("convolve", x, w, dnn.ConvolutionDescriptor(1))
    winner = tuning.plan(problem).algorithm
    tuning.tuning_store.export_to(export := tmp_path / "tuned.json")
    (tmp_path / "db").mkdir()
    child = run_logged(
        DEPLOYED,
        DNNBACKEND_BACKEND="rocm",
        DNNBACKEND_ALGORITHM_MODE="find",
        DNNBACKEND_SHIPPED_TUNING=export,
        DNNBACKEND_TUNING_DIR="/proc/self/store",  # which not even root can create
        XDG_CACHE_HOME="/proc/self/cache",
        MIOPEN_USER_DB_PATH=tmp_path / "db",
    )
    assert re.search(f"runs {winner} .*: the fastest in {export}", child.stdout)
    assert "miopenFindSolutions" not in child.stderr
