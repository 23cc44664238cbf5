import sys
from types import SimpleNamespace

import pytest

import shardfeed as sf
from support.loader import counting, pairs

SRUN = {"SLURM_PROCID": "1", "SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2"}


@pytest.fixture
def make(tmp_path, monkeypatch):
    view = counting(tmp_path, 24)
    monkeypatch.delitem(sys.modules, "torch.distributed", raising=False)

    def make(environment, **given):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        return sf.Loader(view, 2, shuffle=False, fields=("source_ids", "sample_ids"), **given)

    return make


def join_group(monkeypatch, rank, world_size):
    group = SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        get_rank=lambda: rank,
        get_world_size=lambda: world_size,
    )
    monkeypatch.setitem(sys.modules, "torch.distributed", group)


@pytest.mark.parametrize(
    ("environment", "given", "place"),
    [
        ({}, {}, (0, 1)),
        ({"RANK": "2", "WORLD_SIZE": "3"}, {}, (2, 3)),
        ({"RANK": "2", "WORLD_SIZE": "3"}, {"world_size": 1}, (0, 1)),
        ({"RANK": "2", "WORLD_SIZE": "3"}, {"world_size": 3}, (2, 3)),
        ({"RANK": "2", "WORLD_SIZE": "3"}, {"rank": 1}, (1, 3)),
        (SRUN, {}, (1, 2)),
        (SRUN | {"WORLD_SIZE": "2"}, {}, (1, 2)),
        (SRUN | {"RANK": "1"}, {}, (1, 2)),
        (SRUN, {"world_size": 1}, (0, 1)),
        (SRUN | {"RANK": "5", "WORLD_SIZE": "8"}, {}, (5, 8)),  # torchrun on each node
        (SRUN | {"RANK": "0", "WORLD_SIZE": "1"}, {}, (0, 1)),
        (SRUN | {"SLURM_PROCID": "0", "SLURM_PTY_PORT": "4000"}, {}, (0, 1)),  # a shell
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, {}, (0, 1)),  # sbatch without srun
        (SRUN | {"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4"}, {}, (3, 4)),
        (SRUN | {"HOROVOD_RANK": "2", "HOROVOD_SIZE": "3"}, {}, (2, 3)),
        ({"PMI_RANK": "2", "PMI_SIZE": "3"}, {}, (2, 3)),
        ({"PMIX_RANK": "2"}, {"world_size": 1}, (0, 1)),
        ({"RANK": "x", "WORLD_SIZE": "8"}, {"rank": 1, "world_size": 2}, (1, 2)),
    ],
)
def test_the_environment_fills_in_what_is_not_given(make, environment, given, place):
    loader = make(environment, **given)
    assert (loader.rank, loader.world_size) == place


@pytest.mark.parametrize(
    ("environment", "given", "message"),
    [
        ({"RANK": "two", "WORLD_SIZE": "3"}, {}, "RANK must be an integer"),
        ({"RANK": "1"}, {}, "WORLD_SIZE is not set"),
        ({"RANK": "3", "WORLD_SIZE": "3"}, {}, "count from 0"),
        ({"PMIX_RANK": "2"}, {}, "set RANK and WORLD_SIZE"),
        (SRUN | {"WORLD_SIZE": "8"}, {}, "which one this is"),
        ({"WORLD_SIZE": "2"}, {}, "which one this is"),
        ({"RANK": "1", "WORLD_SIZE": "8"}, {"world_size": 2}, "which one this is"),
    ],
)
def test_a_rank_is_never_guessed(make, environment, given, message):
    with pytest.raises(sf.ConfigError, match=message):
        iter(make(environment, **given))


def test_a_process_group_made_after_the_loader_is_followed(make, monkeypatch):
    follower, fixed = make({}), make({}, rank=0, world_size=1)
    next(iter(follower))
    join_group(monkeypatch, 1, 3)
    assert pairs(next(iter(follower))) == [(0, 2), (0, 3)]
    assert (len(follower), len(fixed)) == (4, 12)
