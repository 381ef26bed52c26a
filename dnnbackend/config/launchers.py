"""This process's place in a job, from the variables that a cluster's launcher sets."""

import os
from typing import NamedTuple

from dnnbackend.arguments import abridged
from dnnbackend.config import values
from dnnbackend.errors import ConfigError


class _Launcher(NamedTuple):
    rank: str
    size: str
    local_rank: str


_SLURM = _Launcher("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID")
# The innermost first: torchrun and mpirun often run inside a Slurm job, and pass its variables on.
_LAUNCHERS = (
    _Launcher("RANK", "WORLD_SIZE", "LOCAL_RANK"),  # torchrun
    _Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),  # the mpirun of MPICH and Intel MPI
    _SLURM,
)
_VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"


class Place(NamedTuple):
    rank: int
    size: int


def _number(variable: str) -> int | None:
    if not (text := os.environ.get(variable, "").strip()):
        return None
    try:
        return values.count(text)
    except ValueError as error:
        raise ConfigError(f"the variable {variable} cannot be {abridged(text)}: {error}") from None


def local_rank() -> int:
    """The process's number on its node. Without a launcher, it is 0."""
    numbers = (_number(launcher.local_rank) for launcher in _LAUNCHERS)
    return next((number for number in numbers if number is not None), 0)


def place() -> Place:
    """The process's number in its job, and the job's size. Without a launcher, it is 0 of 1."""
    # A batch script is one process, though it has the variables of the job's first task.
    is_batch_script = "SLURM_JOB_ID" in os.environ and "SLURM_STEP_ID" not in os.environ
    for launcher in _LAUNCHERS:
        rank, size = _number(launcher.rank), _number(launcher.size)
        if rank is None or size is None or (launcher is _SLURM and is_batch_script):
            continue
        if rank >= size:
            raise ConfigError(
                f"the variable {launcher.rank} is {rank}, but {launcher.size} is {size}"
            )
        return Place(rank, size)
    return Place(0, 1)


def hides_devices() -> bool:
    """Whether the GPUs that this process sees were chosen for it, as by `srun --gpus-per-task`."""
    return any(os.environ.get(variable) for variable in _VISIBLE_DEVICES)
