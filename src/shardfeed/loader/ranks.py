"""Which part of each step a process takes."""

import os
import sys
from typing import NamedTuple

from shardfeed._checks import integer, optional_integer
from shardfeed._errors import ConfigError

MOST_RANKS = 1 << 24

# The variables in which launchers give a process its rank and their number. The first that is
# set counts, as torchrun may run under any of the others, and mpirun under Slurm. sbatch sets
# SLURM_NTASKS for a script that runs only once, so only srun's own count is read.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),  # MPICH and Intel MPI
    ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),  # jsrun
    ("FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("PMIX_RANK", "WORLD_SIZE"),  # these two give no number
    ("PALS_RANKID", "WORLD_SIZE"),
)


class Place(NamedTuple):
    """A process's data-parallel coordinates."""

    rank: int
    world_size: int


class Placement:
    """Finds a process's `Place`: as given, or as its launcher has it.

    Trainers often make the process group only after the loader. So when nothing was given, the
    answer follows `torch.distributed` from the moment that it is set up.
    """

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        rank = optional_integer("rank", rank, 0)
        world_size = optional_integer("world_size", world_size, 1, MOST_RANKS)
        self.follows = rank is None and world_size is None
        if rank is not None and world_size is not None:
            self._rank: int | None = rank
            self._world_size = world_size
        else:
            found_rank, found_size = _from_torch() or _from_environment()
            self._world_size = world_size or found_size
            if rank is None and world_size != 1 and self._world_size == found_size:
                rank = found_rank
            if rank is None and self._world_size == 1:
                rank = 0
            self._rank = rank
        if not self.follows:
            self.now()

    def settle(self, place: Place) -> None:
        """Take a trainer's coordinates, if none were given: it knows which ranks share a batch."""
        if self.follows:
            self.follows, (self._rank, self._world_size) = False, place

    def now(self) -> Place:
        if self.follows and (found := _from_torch()):
            self._rank, self._world_size = found
        if self._rank is None:
            raise ConfigError(
                f"There are {self._world_size} ranks, but nothing says which one this is. Pass "
                "rank= with world_size=, set RANK, or initialise torch.distributed first."
            )
        if self._rank >= self._world_size:
            raise ConfigError(
                f"rank is {self._rank}, but world_size is {self._world_size}. Ranks count from 0; "
                "pass both, as data-parallel coordinates, or set RANK and WORLD_SIZE."
            )
        return Place(self._rank, self._world_size)


def _from_torch() -> Place | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Place(distributed.get_rank(), distributed.get_world_size())
    return None


def _from_environment() -> tuple[int | None, int]:
    rank, world_size = _variable("RANK", 0), _variable("WORLD_SIZE", 1)
    uncounted = None  # a rank without a number, which `Placement.now` refuses unless it is 0
    for rank_name, size_name in _LAUNCHERS:
        if rank_name == "SLURM_PROCID" and "SLURM_PTY_PORT" in os.environ:
            continue  # srun --pty runs a shell, whatever the number of tasks
        own, size = _variable(rank_name, 0), _variable(size_name, 1)
        # A script may export only one of RANK and WORLD_SIZE, and leave the other to its launcher.
        if size and own is not None and rank in (None, own) and world_size in (None, size):
            return own, size
        uncounted = uncounted or own
    if rank and world_size is None:
        raise ConfigError(f"RANK is {rank}, but WORLD_SIZE is not set. Set both, or neither.")
    return (rank, world_size) if world_size else (uncounted, 1)


def _variable(name: str, low: int) -> int | None:
    if not (text := os.environ.get(name, "").strip()):
        return None
    return integer(f"The variable {name}", int(text) if text.isdecimal() else text, low, MOST_RANKS)
