import functools
import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import dnnbackend as dnn
from dnnbackend.conformance.registry import checked_operations
from dnnbackend.planning import tuning_store
from tests import economy, skip_summary
from tests.backends import CLOCK

BACKENDS = ("reference", "rocm", "cuda")
ON_REQUEST = ("onednn",)  # it inherits much of the reference, whose tests take long enough once


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        choices=BACKENDS + ON_REQUEST,
        help="run only this backend's tests, and fail instead of skipping if it is unusable",
    )
    parser.addoption("--examples", type=int, default=50, help="cases for each property test")


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    """The whole suite runs in several processes, unless `-n` or `--pdb` says otherwise."""
    option = config.option
    is_whole = not (option.file_or_dir or option.keyword or option.backend or option.usepdb)
    if (
        is_whole
        and getattr(option, "numprocesses", 0) is None
        and not hasattr(config, "workerinput")
    ):
        option.numprocesses = min(len(os.sched_getaffinity(0)), 4)
        for variable in "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS":  # the cores go to the processes
            os.environ.setdefault(variable, "1")
    return (yield)


def pytest_configure(config):
    config.pluginmanager.register(economy)
    config.pluginmanager.register(skip_summary)
    config.addinivalue_line("markers", "backend(name): the test is about this backend alone")
    config.addinivalue_line("markers", "slow: it runs only with SLOW_SAMPLES=1")
    settings.register_profile(
        "seeded",
        max_examples=config.getoption("examples"),
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


def pytest_generate_tests(metafunc):
    """A test that takes `support` runs on every backend, or on the one that its marker names."""
    if "support" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("backend")
        requested = [name for name in ON_REQUEST if name in (metafunc.config.option.backend or ())]
        names = marker.args if marker else [*BACKENDS, *requested]
        metafunc.parametrize("support", names, indirect=True)


def pytest_collection_modifyitems(config, items):
    def backend_of(item):
        return skip_summary.backend_of(item) or "reference"

    if chosen := config.getoption("backend"):
        config.hook.pytest_deselected(items=[i for i in items if backend_of(i) not in chosen])
        items[:] = [item for item in items if backend_of(item) in chosen]


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not os.environ.get("SLOW_SAMPLES"):
        pytest.skip("it is slow; SLOW_SAMPLES=1 runs it, as .ci/run does")


@pytest.fixture(scope="session", autouse=True)
def _private_tuning_folder(tmp_path_factory):
    """Tests neither read nor fill the user's own store, in child processes either."""
    folder = tmp_path_factory.mktemp("tuning")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning_store, "default_folder", lambda: folder)
        patch.setenv("DNNBACKEND_TUNING_DIR", str(folder))
        yield


@pytest.fixture(scope="session", autouse=True)
def _private_kernel_cache(request, tmp_path_factory):
    """A run's workers and their children share one kernel cache, which is not the user's.

    This moves the default, because a plain `Config()` reads no DNNBACKEND_ variable.
    """
    own = tmp_path_factory.getbasetemp()
    whole_run = own.parent if hasattr(request.config, "workerinput") else own
    users = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(whole_run / "cache"))
        patch.delenv("DNNBACKEND_KERNEL_CACHE_DIR", raising=False)
        patch.setenv(
            "HF_HOME", os.environ.get("HF_HOME", f"{users}/huggingface")
        )  # large downloads
        yield


@pytest.fixture
def launcher(monkeypatch):
    """Sets the variables of a cluster's launcher, after it has removed any that there are."""
    prefixes = "SLURM_", "OMPI_", "PMI_", "MPI_", "RANK", "LOCAL_RANK", "WORLD_SIZE"

    def set_variables(**variables):
        for name in [name for name in os.environ if name.startswith(prefixes)]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    set_variables()
    return set_variables


@functools.cache
def _open(name):
    try:
        return dnn.get_backend(name, config=dnn.Config())
    except dnn.BackendUnavailableError as error:
        return error


@pytest.fixture
def support(request):
    opened = _open(request.param)
    if isinstance(opened, dnn.BackendUnavailableError):
        if request.config.getoption("backend"):
            raise opened
        pytest.skip(" ".join(str(opened).split()))
    return opened


@pytest.fixture
def reference():
    return dnn.get_backend("reference", config=dnn.Config())


@pytest.fixture
def scripted_time(monkeypatch):
    """Time passes only as the runners of `tests.backends.Scripted` say."""
    for module in "runtime.host", "planning.tuner", "planning.profiling":
        monkeypatch.setattr(f"dnnbackend.{module}.time", CLOCK)


@pytest.fixture
def own_registries(monkeypatch):
    """What the test registers is gone after it. It can import the example operation."""
    checked_operations()  # the built-in checks load only once, so not into a copy
    for module, names in {
        "ops.operation": ["_by_name", "_by_problem", "_features"],
        "planning.lowerings": ["_registered"],
        "support.backend": ["_offers"],
        "reference.formulas.registry": ["_formulas"],
        "conformance.registry": ["_checks"],
    }.items():
        owner = sys.modules[f"dnnbackend.{module}"]
        for name in names:
            monkeypatch.setattr(owner, name, getattr(owner, name).copy())
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples/cumsum_operation")
    yield
    for name in "dnnbackend_cumsum", "dnnbackend_cumsum_checks":
        sys.modules.pop(name, None)
