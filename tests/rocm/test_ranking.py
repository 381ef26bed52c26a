"""What comes before MIOpen's naive solver, and how solvers that it does not list are reached."""

import json
import os
import re
import subprocess
import sys
import warnings

import pytest

import dnnbackend as dnn
from dnnbackend.conformance.deviations import algorithms
from tests.helpers import KINDS, convolution
from tests.hipsim import control
from tests.hipsim.install.targets import ARCHITECTURES
from tests.rocm.helpers import NAIVE, names, needs_simulator, output_of, right_runners

pytestmark = pytest.mark.backend("rocm")

lists_assembly = pytest.mark.skipif(
    control.release() != "7.2", reason="the simulator lists assembly solvers only as ROCm 7.2"
)

ASSEMBLY_ON = {"MIOPEN_DEBUG_GCN_ASM_KERNELS": None}
PREAMBLE = """
import dnnbackend as dnn
from tests.helpers import KINDS, convolution
from tests.rocm.helpers import right_runners
support = dnn.get_backend("rocm", config=dnn.Config())
"""


@lists_assembly
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_no_layer_of_real_networks_gets_the_naive_solver_first(architecture):
    listed = subprocess.run(
        [sys.executable, "-m", "tests.rocm.listing"],
        env=os.environ | {"HIPSIM_ARCH": architecture},
        capture_output=True,
        text=True,
    )
    assert (listed.returncode, listed.stderr) == (0, "")
    choices = json.loads(listed.stdout)
    assert len(choices) > 1300
    assert {problem: chain for problem, chain in choices.items() if chain[-1] in NAIVE} == {}
    grouped = [chain for problem, chain in choices.items() if "groups=1," not in problem]
    assert len(grouped) > 350
    assert all(chain == ["depthwise"] for chain in grouped)
    families = {chain[-1].rpartition("_")[0] or chain[-1] for chain in choices.values()}
    assembly = "implicit_gemm" if architecture.startswith("gfx9") else "winograd"
    assert {"gemm", "im2col", assembly} <= families


@needs_simulator
def test_real_solvers_then_another_layout_then_im2col_then_the_naive_one(support):
    def order(layout):
        problem = convolution(support, "convolve", (2, 8, 7, 7), (8, 8, 3, 3), layout=layout)
        return names(support, problem)

    assert order("channels_first") == ["gemm_91", "im2col", "direct_85", "other_layout"]
    assert order("channels_last") == ["other_layout", "im2col", "direct_85"]


@needs_simulator
@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize("layout", dnn.Layout)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_gradients_go_through_im2col_without_widened_factors(support, kind, layout, dtype):
    problem = convolution(support, kind, (5, 8, 7, 7), (8, 8, 3, 3), dtype, layout)
    plan = support.plan(problem)
    assert set(algorithms(plan)) <= {"im2col", "rocblas", "kernel"}
    assert "im2col" in right_runners(support, problem)


def test_a_large_problem_on_the_naive_solver_warns_once(support, monkeypatch):
    monkeypatch.setattr("dnnbackend.planning.planner._warnings_given", given := set())
    frugal = support.with_config(denied_algorithms=["*gemm*", "winograd*", "im2col", "fusion*"])

    def problem(batch):
        shapes = (batch, 64, 56, 56), (64, 64, 3, 3)
        return convolution(frugal, "convolve", *shapes, "bfloat16", "channels_last")

    with warnings.catch_warnings(action="error"):
        frugal.plan(convolution(frugal, "convolve", (1, 2, 5, 5), (2, 2, 3, 3)))
        frugal.plan(problem(1), algorithm="direct_85")
    assert not given
    large = problem(2)
    with pytest.warns(RuntimeWarning, match="naive kernel.*first for fused_convolve") as caught:
        frugal.plan(
            frugal.problem("fused_convolve", large.x, large.w, large.conv, activation="elu")
        )
    with warnings.catch_warnings(action="error"):
        assert frugal.plan(problem(3)).algorithm == "direct_85"
    assert len(caught) == 1


@lists_assembly
def test_matrix_core_solvers_are_asked_for_by_id_and_declare_their_sums():
    code = """
for kind in KINDS:
    for dtype in "float16", "float32":
        shapes = (37, 64, 30, 30), (64, 64, 3, 3)
        first = support.runners(convolution(support, kind, *shapes, dtype, "channels_last"))[0]
        print(first.name, *first.traits)
strict = support.with_config(allow_deviations=False)
print(strict.runners(convolution(strict, KINDS[0], *shapes, "float16", "channels_last"))[0].name)
"""
    variables = {**ASSEMBLY_ON, "HIPSIM_ARCH": "gfx90a"}
    assert output_of(PREAMBLE + code, **variables).splitlines() == [
        *(f"implicit_gemm_{n}{trait}" for n in (107, 108, 110) for trait in (" narrow_sums", "")),
        "other_layout",
    ]
    assert "implicit" not in output_of(
        PREAMBLE + code, **variables, MIOPEN_DEBUG_CONV_IMPLICIT_GEMM=0
    )


@needs_simulator
@pytest.mark.parametrize("architecture", ["gfx1030", "gfx1100", "gfx1201"])
def test_without_scratch_a_radeon_still_has_bfloat16_backward_data(architecture):
    code = """
frugal = support.with_config(scratch_limit=0)
problem = convolution(frugal, KINDS[1], (2, 8, 7, 7), (8, 8, 3, 3), "bfloat16")
print(frugal.plan(problem).algorithm, *right_runners(frugal, problem))
"""
    assert output_of(PREAMBLE + code, HIPSIM_ARCH=architecture) == "direct_86 direct_86\n"


# With its estimates off, MIOpen lists nothing. Its GEMM solver then stands in for the matrix-core
# ones, which the simulator cannot run.
BY_ID = """
from dnnbackend.rocm import api, convolution as module, solvers
gemm = api.ConvSolution(solution_id={solver}, algorithm=api.ConvAlgorithm.GEMM)
solvers.unlisted_candidates = lambda problem, architecture: [gemm]
module.is_correct = lambda problem, solution: True
{fault}
plan = support.plan(convolution(support, "{kind}", (3, 8, 9, 9), (4, 8, 3, 3), "{dtype}"))
print(plan.algorithm, plan.passed_over.get("gemm_{solver}"))
"""
NO_LIST = {"MIOPEN_DEBUG_CONV_IMMED_FALLBACK": 0}


@needs_simulator
@pytest.mark.parametrize(("kind", "solver"), list(zip(KINDS, (91, 97, 102), strict=True)))
def test_an_unlisted_solver_serves_once_it_has_matched_im2col(kind, solver):
    declare = "solvers.NARROW_SUMS = {97, 102}"
    code = BY_ID.format(kind=kind, solver=solver, dtype="bfloat16", fault=declare)
    assert output_of(PREAMBLE + code, **NO_LIST) == f"gemm_{solver} None\n"


@needs_simulator
def test_an_unlisted_solver_with_another_answer_is_passed_over():
    # MIOpen is told another padding and dilation, and so solves another problem of the same shapes.
    fault = """
import attrs
describe = module.describe_convolution
module.describe_convolution = lambda handle, problem: describe(handle, attrs.evolve(
    problem, conv=attrs.evolve(problem.conv, padding=((1, 1),) * 2, dilation=(2, 2))
))
"""
    code = BY_ID.format(kind="convolve", solver=91, dtype="float32", fault=fault)
    chosen = output_of(PREAMBLE + code, **NO_LIST)
    assert re.fullmatch(r"im2col \d+ of its 588 results differ from im2col's\n", chosen)


@needs_simulator
def test_the_check_shows_sums_in_16_bits_that_were_not_declared():
    code = BY_ID.format(kind=KINDS[2], solver=102, dtype="float16", fault="")
    assert "results differ from im2col's" in output_of(PREAMBLE + code, **NO_LIST)


@needs_simulator
def test_find_stores_nothing_when_a_solver_could_not_be_checked_for_memory(tmp_path):
    fault = f"""
from dnnbackend.gpu import cross_check
def short_of_memory(*arguments):
    raise dnn.OutOfMemoryError(1)
cross_check._wrong_results = short_of_memory
support = support.with_config(algorithm_mode="find", tuning_dir={str(tmp_path)!r})
support.search = lambda *arguments: None
"""
    code = BY_ID.format(kind="convolve", solver=91, dtype="float16", fault=fault)
    code += "print(sum(r.key['problem'].get('x', '').startswith('float16[3, 8, 9, 9]') "
    code += "and r.key['operation'] == 'convolve' for r in support.tuning_store.records()))"
    assert output_of(PREAMBLE + code, **NO_LIST).splitlines()[-1] == "0"


@needs_simulator
def test_the_check_does_not_run_what_is_denied():
    code = """
support = support.with_config(denied_algorithms=["rocblas", "gemm_*", "im2col"])
problem = convolution(support, KINDS[1], (2, 8, 7, 7), (8, 8, 3, 3), "bfloat16")
print(support.plan(problem).algorithm)
from dnnbackend.binding import live_objects
print(live_objects["rocblas_handle"])
"""
    assert output_of(PREAMBLE + code, HIPSIM_ARCH="gfx1100") == "direct_86\n0\n"


@needs_simulator
def test_asking_for_solvers_that_do_not_apply_prints_nothing(support, capfd):
    for kind in KINDS:
        problem = convolution(support, kind, (2, 8, 7, 6), (8, 8, 3, 3), layout="channels_last")
        assert not [name for name in names(support, problem) if name.startswith("implicit")]
    assert capfd.readouterr() == ("", "")


def test_when_miopen_cannot_list_its_algorithms_the_error_has_its_reason(support, tmp_path):
    then = """
import os
os.environ["TMPDIR"] = "/no/such/folder"  # too late for the backend to replace it
def refusal(problem):
    try:
        support.with_config(denied_algorithms=["im2col"]).plan(problem)
    except dnn.UnsupportedError as error:
        return str(error)
"""
    code = PREAMBLE + then + "print(refusal(convolution(support, KINDS[0], (1, 2, 5), (2, 2, 3))))"
    message = output_of(code, MIOPEN_USER_DB_PATH=tmp_path)
    assert "MIOpen could not list its algorithms" in message, message
    assert "temp_directory_path" in message


def test_a_sample_beyond_32_bits_runs_in_tiles_or_is_refused_for_its_size(support):
    shapes = (1, 1, 3200, 3200), (640, 1, 1, 1)
    problem = convolution(support, "convolve", *shapes, "float16")
    assert names(support, problem) == ["im2col"]
    with pytest.raises(dnn.UnsupportedError, match="y spans 6,553,600,000 elements"):
        support.with_config(denied_algorithms=["im2col"]).plan(problem)
