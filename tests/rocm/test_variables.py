"""Users' environment variables, each in a new process, since MIOpen reads them once."""

import pytest

from tests.rocm.helpers import needs_simulator, output_of

pytestmark = pytest.mark.backend("rocm")

PREAMBLE = """
import os, warnings
import dnnbackend as dnn
from tests.helpers import KINDS, convolution
from tests.rocm.helpers import *
warnings.showwarning = lambda message, *origin: print("warning:", message)
try:
    support = dnn.get_backend("rocm", config=dnn.Config())
except dnn.BackendUnavailableError as error:
    raise SystemExit(print(error))
x, w, conv = spec(1, 3, 48, 48), spec(4, 3, 3, 3), dnn.ConvolutionDescriptor()
plain = support.problem("convolve", x, w, conv)
"""


@pytest.fixture
def run(support, tmp_path):
    def run(code, **variables):
        return output_of(PREAMBLE + code, **{"MIOPEN_USER_DB_PATH": tmp_path, **variables})

    return run


@needs_simulator
@pytest.mark.parametrize("parameters", ["4", "4, 46, 46"])
@pytest.mark.parametrize("variable", ["MIOPEN_FIND_ENFORCE=3", "MIOPEN_FIND_MODE_FUSION=normal"])
def test_a_search_is_kept_from_a_convolution_with_batch_norm(run, variable, parameters):
    code = f"""
fused = support.problem("fused_convolve", x, w, conv, batch_norm=norm({parameters}))
plan = support.plan(fused)
print(plan.algorithm, plan.algorithm in right_runners(support, fused))
print(plan.passed_over["fused_convolution_runners"])
"""
    name, value = variable.split("=")
    chosen, reason = run(code, HIPSIM_ARCH="gfx1030", **{name: value}).splitlines()
    assert chosen == "unfused True"
    assert name in reason


@pytest.mark.parametrize("variable", ["TMPDIR", "TMP"])
@pytest.mark.parametrize("value", ["no-such-folder", "", "/dev/null"])
def test_a_missing_temporary_folder_is_replaced(run, variable, value):
    code = "print(set(solutions(support, plain)) <= right_runners(support, plain))"
    warning, is_right = run(code, **{"TMPDIR": None, variable: value}).splitlines()
    assert warning.startswith(f"warning: {variable} is {value!r}, which is not a writable folder")
    assert is_right == "True"


@pytest.mark.parametrize("variable", ["MIOPEN_DEBUG_COMPILE_ONLY", "MIOPEN_DEVICE_ARCH"])
def test_a_variable_that_stops_all_kernels_is_named(run, variable):
    assert f"with {variable} set, MIOpen runs no kernel" in run("", **{variable: 1})


def test_trial_runs_pass_miopens_own_check_of_its_operands(run):
    code = """
for problem, algorithm in miopen_problems(support):
    support.plan(problem, algorithm=algorithm)
print("planned")
"""
    abort_on_nan = 8
    assert run(code, MIOPEN_CHECK_NUMERICS=abort_on_nan) == "planned\n"


@pytest.mark.parametrize("switch", ["CONV_DIRECT", "CONV_DIRECT_NAIVE_CONV_FWD"])
def test_a_solver_that_is_switched_off_is_not_asked_for_by_id(run, switch):
    code = "print('direct_85' in solutions(support, plain))"
    assert run(code, **{f"MIOPEN_DEBUG_{switch}": "Off"}) == "False\n"


def test_without_a_gemm_library_no_answer_is_wrong(run):
    code = """
rnn = dnn.RnnDescriptor("lstm", 4, 3)
print(support.plan(plain).algorithm in right_runners(support, plain))
try:
    support.plan(support.problem("rnn_forward", spec(3, 2, 4), spec(rnn.parameter_count), rnn))
except dnn.UnsupportedError as error:
    print("MIOPEN_GEMM_ENFORCE_BACKEND" in str(error))
"""
    assert run(code, MIOPEN_GEMM_ENFORCE_BACKEND=3) == "True\nTrue\n"


def test_determinism_is_not_claimed_where_a_variable_overrides_it(run):
    code = """
strict = support.with_config(deterministic=True)
print(any(name.startswith("gemm") for name in names(strict, plain)))
"""
    assert run(code) == "True\n"
    assert run(code, MIOPEN_DEBUG_CONVOLUTION_DETERMINISTIC=0) == "False\n"


@needs_simulator
def test_float16_with_bfloat16s_precision_is_passed_over(run):
    code = """
plan = support.plan(convolution(support, "convolve", x.shape, w.shape, "float16"))
print(plan.algorithm, plan.passed_over["convolution_runners"])
"""
    variable = "MIOPEN_DEBUG_CONVOLUTION_ATTRIB_FP16_ALT_IMPL"
    assert run(code, HIPSIM_ARCH="gfx90a", **{variable: 1}).startswith(f"im2col {variable} rounds")


def test_tf32_is_declared_only_by_a_library_that_has_it(run):
    code = """
allowing = support.with_config(allow_tf32=True)
print(("tf32" in allowing.plan(plain).traits) == allowing.handle.has_tf32)
print("tf32" in support.plan(plain).traits, bool(right_runners(allowing, plain)))
"""
    assert run(code, MIOPEN_TF32_OVERRIDE=1) == "True\nFalse True\n"


@pytest.mark.parametrize("atomics", [None, "0", "1"])
@pytest.mark.parametrize("deterministic", [False, True])
def test_an_rnn_is_deterministic_only_without_atomics(run, atomics, deterministic):
    code = f"""
from tests.helpers import put, randn
support, rnn = support.with_config(deterministic={deterministic}), dnn.RnnDescriptor("lstm", 99, 9)
operands = put(support, randn(3, 2, 99)), put(support, randn(rnn.parameter_count) / 9)
try:
    plan = support.plan(support.problem("rnn_forward", *operands, rnn))
except dnn.UnsupportedError as error:
    raise SystemExit(print("refused", "is not deterministic" in str(error)))
results = {{plan(*operands).y.numpy().tobytes() for _ in range(10)}}
print(plan.deterministic, len(results) == 1)
"""
    said = run(code, ROCBLAS_DEFAULT_ATOMICS_MODE=atomics).split()
    if deterministic:
        assert said == ["refused" if atomics == "1" else "True", "True"]
    else:
        assert said != ["True", "False"]
        assert atomics is None or said[0] == str(atomics == "0")
