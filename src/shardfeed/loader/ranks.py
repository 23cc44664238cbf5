"""Which part of each step a process takes."""

import os
import sys
from typing import NamedTuple

from shardfeed._checks import integer, optional_integer
from shardfeed._errors import ConfigError

MOST_RANKS = 1 << 24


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
        self._follows = rank is None and world_size is None
        if rank is not None and world_size is not None:
            self._rank: int | None = rank
            self._world_size = world_size
        else:
            found_rank, found_size = _from_torch() or _from_environment()
            self._world_size = world_size or found_size
            if rank is None and self._world_size in (1, found_size):
                rank = 0 if self._world_size == 1 else found_rank
            self._rank = rank
        if not self._follows:
            self.now()

    def settle(self, place: Place) -> None:
        """Take a trainer's coordinates, if none were given: it knows which ranks share a batch."""
        if self._follows:
            self._follows, (self._rank, self._world_size) = False, place

    def now(self) -> Place:
        if self._follows and (found := _from_torch()):
            self._rank, self._world_size = found
        if self._rank is None:
            raise ConfigError(
                f"There are {self._world_size} ranks, but nothing says which one this is. Pass "
                "rank= with world_size=, set RANK, or initialise torch.distributed first."
            )
        if self._rank >= self._world_size:
            raise ConfigError(
                f"rank is {self._rank}, but world_size is {self._world_size}. Ranks count from 0; "
                "pass both, as data-parallel coordinates."
            )
        return Place(self._rank, self._world_size)


def _from_torch() -> Place | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Place(distributed.get_rank(), distributed.get_world_size())
    return None


def _from_environment() -> tuple[int | None, int]:
    def number(name: str, low: int) -> int | None:
        text = os.environ.get(name, "").strip()
        if not text:
            return None
        value = int(text) if text.isdecimal() else text
        return integer(f"The variable {name}", value, low, MOST_RANKS)

    rank, world_size = number("RANK", 0), number("WORLD_SIZE", 1)
    if rank and world_size is None:
        raise ConfigError(f"RANK is {rank}, but WORLD_SIZE is not set. Set both, or neither.")
    return rank, world_size or 1
