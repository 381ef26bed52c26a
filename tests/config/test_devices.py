"""Which device each rank gets, and how a list of backends falls back."""

import functools

import pytest

import dnnbackend as dnn
from dnnbackend.config import launchers
from tests.conformance.queued_device import QueuedDevice

pytestmark = pytest.mark.filterwarnings("error")


def with_devices(count, priority=99):
    """Registers the backend "cards", which has so many devices."""

    @functools.cache
    def open_device(ordinal):
        if ordinal >= count:
            raise dnn.BackendUnavailableError(f"there is no card {ordinal}")
        device = QueuedDevice()
        device.ordinal = ordinal
        return device

    members = {"name": "cards", "priority": priority, "open_device": staticmethod(open_device)}
    return dnn.register_backend(type("Cards", (dnn.DnnSupport,), members))


@pytest.fixture(autouse=True)
def _every_gpu_is_visible(launcher, monkeypatch):
    for prefix in "CUDA", "HIP", "ROCR":
        monkeypatch.delenv(f"{prefix}_VISIBLE_DEVICES", raising=False)


def test_the_argument_overrides_the_configured_device(monkeypatch):
    with_devices(3)
    monkeypatch.setenv("DNNBACKEND_DEVICE", "1")
    assert dnn.get_backend("cards").device.ordinal == 1
    assert dnn.get_backend("cards", device=0).device.ordinal == 0
    assert dnn.get_backend("cards", device=2, config=dnn.Config(device=1)).config.device == 2
    with pytest.raises(dnn.ConfigError, match="device cannot be -1"):
        dnn.get_backend("cards", device=-1)


def test_devices_are_counted():
    backend = with_devices(3)
    assert (dnn.device_count("cards"), backend.device_count(), dnn.device_count()) == (3, 3, 3)
    with_devices(0)
    assert (dnn.device_count("cards"), dnn.device_count(["cards", "reference"])) == (0, 1)
    with pytest.raises(dnn.ConfigError, match="did you mean 'cards'"):
        dnn.device_count("card")


def test_each_backend_counts_the_devices_that_it_can_open(support):
    count = dnn.device_count(support.name)
    assert count == support.device_count() >= 1
    with pytest.raises(dnn.BackendUnavailableError, match=f"device.* {count}"):
        dnn.get_backend(support.name, device=count)


@pytest.mark.parametrize(
    ("variables", "ordinal"),
    [
        ({}, 0),
        ({"LOCAL_RANK": 2}, 2),
        ({"SLURM_LOCALID": 2}, 2),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": 2}, 2),
        ({"MPI_LOCALRANKID": 2}, 2),
        ({"SLURM_LOCALID": 0, "LOCAL_RANK": 1}, 1),  # torchrun under srun
        ({"SLURM_LOCALID": 0, "OMPI_COMM_WORLD_LOCAL_RANK": 1}, 1),  # mpirun in a batch script
        ({"SLURM_LOCALID": 2, "LOCAL_RANK": ""}, 2),
    ],
)
def test_local_rank_comes_from_the_innermost_launcher(file, launcher, variables, ordinal):
    backend = with_devices(3)
    file.write_text('device = "local_rank"')
    launcher(**variables)
    for support in dnn.get_backend("cards"), backend(dnn.Config(device="local_rank")):
        assert support.device.ordinal == support.config.device == ordinal
        assert support.with_config(deterministic=True).device is support.device


def test_a_bad_rank_names_its_variable(launcher):
    launcher(LOCAL_RANK="-1")
    with pytest.raises(dnn.ConfigError, match="LOCAL_RANK cannot be '-1'"):
        dnn.get_backend("reference", device="local_rank")
    launcher(RANK=4, WORLD_SIZE=4)
    with pytest.raises(dnn.ConfigError, match="RANK is 4, but WORLD_SIZE is 4"):
        launchers.place()


def test_every_rank_shares_the_host(launcher):
    launcher(LOCAL_RANK=3)
    assert dnn.get_backend("reference", device="local_rank").device.is_host


def test_a_rank_that_is_shown_one_gpu_takes_it(launcher, monkeypatch):
    with_devices(1)
    launcher(SLURM_LOCALID=3)
    with pytest.raises(dnn.BackendUnavailableError, match="no card 3"):
        dnn.get_backend("cards", device="local_rank")
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "3")
    assert dnn.get_backend("cards", device="local_rank").device.ordinal == 0


@pytest.mark.parametrize("device", [0, 1, "local_rank"])
@pytest.mark.parametrize(("first", "cause"), [("cards", "no card"), ("fft", "no such backend")])
def test_a_list_falls_back_on_every_rank(launcher, device, first, cause):
    with_devices(0)
    launcher(LOCAL_RANK=2)
    with pytest.warns(RuntimeWarning, match=f"reference backend, as {first} is unusable.*{cause}"):
        assert dnn.get_backend([first, "reference"], device=device).name == "reference"


def test_only_a_list_lets_the_host_stand_in_for_a_gpu_that_is_not_there():
    with_devices(2)
    with pytest.warns(RuntimeWarning, match="no card 2"):
        assert dnn.get_backend(["cards", "reference"], device=2).name == "reference"
    with pytest.raises(dnn.BackendUnavailableError, match="no card 2"):
        dnn.get_backend("auto", device=2)


def test_a_plug_in_that_is_not_needed_is_not_missed():
    assert dnn.get_backend(["reference", "fft"]).name == "reference"


@pytest.mark.parametrize("names", ["rcom,reference", "reference,cudnn", "fft", "fft,npu"])
def test_a_misspelt_name_or_only_unknown_ones_are_an_error(names):
    with pytest.raises(dnn.ConfigError, match="backend cannot be"):
        dnn.get_backend(names)


def test_backends_that_cannot_use_the_memory_are_skipped():
    with_devices(1)
    assert dnn.get_backend(["cuda", "rocm", "cards", "reference"], dlpack_type=1).device.is_host
    with pytest.raises(dnn.BackendUnavailableError, match="DLPack type 12"):
        dnn.get_backend(["cards", "reference"], dlpack_type=12)


SLURM = {"SLURM_JOB_ID": 7, "SLURM_PROCID": 0, "SLURM_NTASKS": 8}


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({}, (0, 1)),
        ({"RANK": 1}, (0, 1)),
        ({"RANK": 1, "WORLD_SIZE": 4}, (1, 4)),
        (SLURM, (0, 1)),  # a batch script, without srun
        (SLURM | {"SLURM_STEP_ID": 0, "SLURM_PROCID": 5}, (5, 8)),
        (SLURM | {"SLURM_STEP_ID": 0, "RANK": 9, "WORLD_SIZE": 64}, (9, 64)),
        (SLURM | {"OMPI_COMM_WORLD_RANK": 2, "OMPI_COMM_WORLD_SIZE": 3}, (2, 3)),
        (SLURM | {"PMI_RANK": 2, "PMI_SIZE": 3}, (2, 3)),
    ],
)
def test_a_process_knows_its_place_in_the_job(launcher, variables, place):
    launcher(**variables)
    assert launchers.place() == place
