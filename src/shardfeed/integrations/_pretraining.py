"""What the adapters for pretraining frameworks share: a config's loader, in a trainer's sizes."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from shardfeed._errors import ConfigError
from shardfeed.config import building
from shardfeed.config.settings import Config, read_config
from shardfeed.loader.loader import Loader
from shardfeed.loader.ranks import Place
from shardfeed.storage.paths import Path


class TrainerData:
    """The data of a config file, which a trainer reads in rows of `seq_len` tokens.

    The trainer sets the ranks, the micro-batch size and the fields, since none of them changes what
    an update holds. The file may repeat the sizes that do, so that the commands know them.

    Args:
        path: The config file.
        overrides: Keys of the file, as for `sf.load`.
        seq_len: The trainer's.
        global_batch_size: The trainer's, in rows, if it is known.
    """

    def __init__(
        self,
        path: Path,
        overrides: Mapping[str, Any],
        seq_len: int,
        global_batch_size: int | None = None,
    ) -> None:
        written = read_config(path, overrides)
        for source in written.sources.values():
            if "seq_len" in source.settings:
                _check_equal(written, "seq_len", source.settings["seq_len"], seq_len)
        if global_batch_size and (own := written.loader.get("global_batch_size")):
            _check_equal(written, "global_batch_size", own, global_batch_size)
        if written.loader.keys() & {"token_budget", "fold_to"}:
            raise ConfigError(
                f"{written.path}: this trainer takes rows of exactly {seq_len:,} tokens. Remove "
                "token_budget and fold_to."
            )
        self.config = read_config(path, {**overrides, "seq_len": seq_len})
        self.data = building.blend(self.config, building.open_sources(self.config))

    def settings(self, key: str) -> dict[str, Any]:
        """Each source's value of a key, or None."""
        return {name: source.settings.get(key) for name, source in self.config.sources.items()}

    def loader(self, place: Place, batch_size: int, fields: Iterable[str], **sizes: Any) -> Loader:
        placed = {"rank": place.rank, "world_size": place.world_size, "device": "cpu"}
        return building.loader_of(
            self.config, self.data, batch_size=batch_size, fields=(*fields,), **placed | sizes
        )


def successor(old: Loader, new: Loader) -> Loader:
    """`new`, which has other sizes, in the place of `old`."""
    with old:
        new.load_state_dict(old.state_dict())
    return new


def document_lengths(batch: Mapping[str, Any]) -> torch.Tensor:
    """The lengths of each row's sequences, as int32 [rows, the most in a row], padded with 0."""
    numbers = batch["document_ids"]
    lengths = torch.zeros(len(numbers), int(numbers.max()) + 1, dtype=torch.int32)
    return lengths.scatter_add_(1, numbers, torch.ones_like(numbers, dtype=torch.int32))


def _check_equal(config: Config, key: str, written: object, trainers: int) -> None:
    if written != trainers:
        raise ConfigError(
            f"{config.path} has {key}={written}, but the trainer's is {trainers:,}. Give both "
            f"the same, or remove {key} from the file."
        )
