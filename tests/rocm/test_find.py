"""When MIOpen's Find runs, by its own log, and what is on offer afterwards."""

import json
import re
import shutil

import pytest

from tests.rocm import jobs
from tests.rocm.helpers import need_opencl_convolutions, needs_simulator

pytestmark = pytest.mark.backend("rocm")

OFFERED = "result = [[r.name for r in support.convolution_runners(p)] for p in problems]"


@pytest.fixture(autouse=True)
def _miopen(support):
    """Skips every test here where there is no MIOpen."""


def test_immediate_mode_runs_no_find_and_compiles_only_its_pick(tmp_path):
    job = jobs.logged(tmp_path)
    assert job.finds == 0
    compiled = re.findall(r"CompileSolution\(.*?solution_id = (\d+)", job.log, re.S)
    assert compiled == [name.rpartition("_")[2] for name in job.result]
    assert not [path for path in tmp_path.glob("*/*") if path.is_file()]


def test_find_mode_runs_one_find_for_each_problem_and_a_second_process_none(tmp_path):
    first = jobs.logged(tmp_path, algorithm_mode="find")
    assert first.finds == 3
    assert first.find_option("exhaustive search") == ["false"] * 3
    records = jobs.find_database(tmp_path).read_text()
    assert sorted(re.findall(r"-([FBW])=", records)) == ["B", "F", "W"]

    second = jobs.logged(tmp_path, algorithm_mode="find")
    assert (second.finds, second.result) == (0, first.result)
    shutil.rmtree(tmp_path / "database")
    assert jobs.logged(tmp_path, algorithm_mode="find").finds == 0


def test_a_lowered_fusion_gets_one_find_for_its_convolution(tmp_path):
    then = """
x = ones(1, 4, 6, 6)
for _ in range(2):  # MIOpen has no fusion with groups
    y = support.fused_convolve(x, w, dnn.ConvolutionDescriptor(groups=2), activation="relu")
result = y.numpy().mean().item()
"""
    job = jobs.logged(tmp_path, algorithm_mode="find", denied_algorithms=["depthwise*"], then=then)
    assert (job.finds, job.result) == (3 + 1, 18)


def test_an_exhaustive_search_runs_although_miopen_has_a_record(tmp_path):
    # In this layout the simulator has no kernel with hundreds of variants to compile.
    options = {"algorithm_mode": "find", "layout": "channels_last"}
    options["denied_algorithms"] = ["other_layout"]
    jobs.run(tmp_path, **options)
    job = jobs.logged(tmp_path, exhaustive_search=True, **options)
    assert job.find_option("exhaustive search") == ["true"] * 3
    assert job.log.count("Find-db regenerating") == job.finds
    assert jobs.logged(tmp_path, exhaustive_search=True, **options).finds == 0


def test_a_stored_id_that_is_no_longer_offered_is_ignored(tmp_path):
    winners = jobs.run(tmp_path, algorithm_mode="find").result
    for file in (tmp_path / "store").glob("*.json"):
        record = json.loads(file.read_text())
        record["results"].insert(0, {"algorithm": "direct_9999", "time": 1e-9, "scratch_bytes": 0})
        record["candidates"].append("direct_9999")
        file.write_text(json.dumps(record))
    job = jobs.logged(tmp_path, algorithm_mode="find")
    assert (job.finds, job.result, job.warnings) == (0, winners, [])


def test_a_record_of_one_winner_hides_no_other_solution(tmp_path):
    before = jobs.run(tmp_path, then=OFFERED).result
    after = jobs.run(tmp_path, algorithm_mode="find", then=OFFERED).result
    # What Find writes when it tries only one family, as it does where Winograd is fast.
    database = jobs.find_database(tmp_path)
    database.write_text(re.sub(r";.*", "", database.read_text()))
    later = jobs.run(tmp_path, then=OFFERED).result
    for earlier, *others in zip(before, after, later, strict=True):
        assert len(earlier) > 1
        assert all(set(earlier) <= set(names) for names in others)


@needs_simulator
def test_an_unsound_solution_stays_out_after_find_has_recorded_it(tmp_path):
    then = """
x, dy = (dnn.TensorSpec(each.shape, "float16") for each in (x, dy))
problem = support.problem("convolve_backward_filter", x, dy, conv, w.shape)
result = [each.algorithm for each in support.find(problem)]
"""
    timed = jobs.run(tmp_path, then=then).result
    assert re.search(r"FP16-W=.*Gemm", jobs.find_database(tmp_path).read_text())
    assert "direct_87" in timed
    assert not [name for name in timed if name.startswith("gemm")]


@needs_simulator
@pytest.mark.parametrize(
    ("kind", "direction"), [("convolve", "FWD"), ("convolve_backward_filter", "WRW")]
)
def test_the_opencl_solutions_serve_only_float32(support, tmp_path, kind, direction):
    need_opencl_convolutions(support)
    then = f"""
from tests.helpers import convolution
from tests.rocm.helpers import right_runners
result = []
for dtype in "float32", "float16":
    problem = convolution(support, "{kind}", (1, 8, 9, 9), (4, 8, 3, 3), dtype, padding=1)
    support.find(problem)
    result.append(any(name.startswith("direct") for name in right_runners(support, problem)))
"""
    # Without the naive solver, they are all that is left of their family.
    env = {"MIOPEN_FIND_MODE": "NORMAL", f"MIOPEN_DEBUG_CONV_DIRECT_NAIVE_CONV_{direction}": 0}
    assert jobs.run(tmp_path, then=then, env=env).result == [True, False]
    assert re.search("FP16-.=.*ConvOcl", jobs.find_database(tmp_path).read_text())


def test_find_is_left_out_where_a_solution_would_overrun_its_memory(tmp_path):
    then = """
x, w = dnn.TensorSpec((1, 4, 8, 70), "float32"), dnn.TensorSpec((2, 4, 1, 64), "float32")
result = len(support.find(support.problem("convolve", x, w, conv)))
"""
    job = jobs.logged(tmp_path, then=then)
    assert job.finds == 0
    assert job.result > 1


# Finds with an allocator that notes, and then treats, each request made during the search.
WITH_ALLOCATOR = """
class Noting(dnn.CachingAllocator):
    def allocate(self, nbytes, stream):
        frames = [frame.f_code.co_name for frame, _ in traceback.walk_stack(None)]
        if "search" in frames:
            asked.append(nbytes)
            {treatment}
        return super().allocate(nbytes, stream)

import traceback
asked, allocator, error = [], Noting(support.device), None
other = dnn.get_backend("rocm", config=support.config, allocator=allocator)
try:
    other.find(other.problem("convolve", x[:1], w, conv))
except KeyError as caught:
    error = repr(caught)
other.close()
result = dict(asked=asked, error=error, kept=allocator.current_bytes)
"""
IM2COL_BYTES = 2 * 9 * 49 * 4


@needs_simulator
def test_miopen_takes_its_workspace_from_the_supports_allocator(tmp_path):
    job = jobs.run(tmp_path, then=WITH_ALLOCATOR.format(treatment=""))
    assert job.result == {"asked": [IM2COL_BYTES], "error": None, "kept": 0}
    assert job.log == ""


@needs_simulator
def test_the_workspace_stays_within_the_scratch_limit(tmp_path):
    job = jobs.run(tmp_path, scratch_limit=3000, then=WITH_ALLOCATOR.format(treatment=""))
    assert job.result == {"asked": [3000], "error": None, "kept": 0}


@needs_simulator
def test_find_runs_without_a_workspace_that_is_refused(tmp_path):
    then = WITH_ALLOCATOR.format(treatment="raise dnn.OutOfMemoryError(nbytes)")
    job = jobs.logged(tmp_path, then=then)
    assert (job.result["error"], job.result["kept"]) == (None, 0)
    assert job.find_option("workspace limit")[1:] == ["0"]
    assert "Selected: ConvDirectNaiveConvFwd" in job.log
    assert not list(tmp_path.glob("database/*.ufdb.txt"))  # such a winner must not last


@needs_simulator
def test_an_allocators_own_exception_reaches_the_caller(tmp_path):
    job = jobs.run(tmp_path, then=WITH_ALLOCATOR.format(treatment="raise KeyError(1)"))
    assert job.result == {"asked": [IM2COL_BYTES], "error": "KeyError(1)", "kept": 0}
    assert "Traceback" not in job.log
