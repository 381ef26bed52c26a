"""What users kept from commit 6a7fade, before matmul and the ranking of convolutions changed."""

from pathlib import Path

import pytest

import dnnbackend as dnn
from dnnbackend.driver import parse_command
from tests.rocm.helpers import needs_simulator, ones, spec

pytestmark = [pytest.mark.backend("rocm"), needs_simulator]

# That commit wrote it in find mode on the simulator, with both releases of MIOpen.
STORE = Path(__file__).parents[1] / "data/tuning-export-6a7fade-rocm.json"
LAYER, LAST = "-n 2 -c 8 -H 9 -W 9 -k 8", "-I NHWC -f NHWC -O NHWC"
# The winner that it stored, and the scratch of its plan without a store.
PROBLEMS = {
    f"conv {LAYER} -F 1": ("gemm_91", 14112),
    f"conv {LAYER} {LAST} -F 1": ("direct_85", 0),
    f"convfp16 {LAYER} -F 2": ("as_float32", 0),
    f"convbfp16 {LAYER} {LAST} -F 4": ("direct_87", 0),
    f"convfp16 {LAYER} -y 1 -x 1 {LAST} -F 2": ("direct_86", 0),
    "matmul": ("as_convolution", 0),
}


def problem_of(support, name):
    if name == "matmul":
        return support.problem("matmul", spec(30, 40), spec(40, 50))
    return parse_command(name).jobs[0].problem


def test_a_store_keeps_its_winners(support, tmp_path):
    dnn.TuningStore(tmp_path).import_from(STORE)
    tuned, problems = support.with_config(tuning_dir=tmp_path), PROBLEMS.keys()
    kept = [tuned.plan(problem_of(support, name)).algorithm for name in problems]
    assert kept == [winner for winner, _ in PROBLEMS.values()]
    untuned = [support.plan(problem_of(support, name)).algorithm for name in problems]
    assert sum(map(str.__ne__, kept, untuned)) == 5


@pytest.mark.filterwarnings("ignore:scratch has")
@pytest.mark.parametrize("name", PROBLEMS)
def test_a_scratch_buffer_still_serves(support, name):
    plan = support.plan(problem := problem_of(support, name))
    inputs, buffer = ones(support, problem)[:-1], support.device.empty([PROBLEMS[name][1]], "uint8")
    assert (plan(*inputs, scratch=buffer).numpy() == plan(*inputs).numpy()).all()
