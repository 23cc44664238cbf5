"""The data that a command is pointed at, with the settings that override its config."""

import re
from functools import cached_property
from itertools import chain
from typing import Any

from shardfeed._checks import one_of
from shardfeed._errors import ConfigError, some, warn
from shardfeed.config import building, keys, maps, values
from shardfeed.config.building import OpenedSource
from shardfeed.config.settings import Config, config_of, located, read_config
from shardfeed.config.sources import Settings, SourceConfig, is_held_out
from shardfeed.config.values import ValueOrigin
from shardfeed.datasets.base import Dataset
from shardfeed.datasets.mix import Mix
from shardfeed.datasets.tokens.corpus import Corpus
from shardfeed.inspection.recognition import kind_of, token_splits
from shardfeed.loader.loader import Loader
from shardfeed.storage.files import Store
from shardfeed.storage.paths import resolver

_CONFIG = re.compile(r"\.ya?ml$", re.IGNORECASE)
_SEQ_LEN, _TOKEN_BATCH, _SPEECH_BATCH = 2048, {"batch_size": 32}, {"frame_budget": 120_000}


class Target:
    """Opens only as much as a command asks for: the config, then the data, then a loader."""

    def __init__(
        self,
        paths: list[str],
        overrides: Settings,
        kind: str | None = None,
        apply_map: bool = False,
    ) -> None:
        """`kind` says what the paths hold. By default their files tell."""
        self.paths = paths
        self.overrides = overrides
        self.kind = kind and one_of("--kind", kind, ["config", *keys.KINDS])
        self.apply_map = apply_map
        self.splits_apart = False  # whether its sources are the splits of one folder, and no mix

    @property
    def storage_options(self) -> Settings:
        with located("storage_options"):
            given = self.overrides.get("storage_options") or {}
            return values.storage_options(given, ValueOrigin())

    @cached_property
    def config(self) -> Config:
        is_yaml = any(_CONFIG.search(path) for _, path in self._places)
        if self.kind != "config" and (self.kind or not is_yaml):
            return self._with_maps_decided(config_of(self._settings_for_paths()))
        if len(self.paths) > 1:
            raise ConfigError("Give one config, or paths of data, and not both.")
        return self._with_maps_decided(read_config(self.paths[0], self.overrides))

    @property
    def name(self) -> str:
        """What to call it. It holds no secret of a URL."""
        more = f" and {len(self.paths) - 1:,} more" if len(self.paths) > 1 else ""
        return self._places[0][1] + more

    @property
    def is_speech(self) -> bool:
        return next(iter(self.config.sources.values())).kind == "utterances"

    @property
    def unit(self) -> str:
        """What lengths count."""
        return "frames" if self.is_speech else "tokens"

    @property
    def seq_len(self) -> int:
        """Of tokens, once `has_samples`. The sources of a loader all have the same."""
        return next(iter(self.config.sources.values())).settings["seq_len"]

    @property
    def is_mapped(self) -> bool:
        return any(source.settings.get("map") for source in self.config.sources.values())

    @cached_property
    def sources(self) -> dict[str, OpenedSource]:
        """The sources that have data, under the names that a loader gives them."""
        return {opened.name: opened for opened in self._opened if opened.data}

    @property
    def has_samples(self) -> bool:
        """Whether it is known what a sample is."""
        sources = self.config.sources.values()
        return all(s.kind == "utterances" or "seq_len" in s.settings for s in sources)

    @property
    def has_batches(self) -> bool:
        return self.has_samples and bool(self.config.loader.keys() & {"batch_size", "frame_budget"})

    @cached_property
    def data(self) -> Dataset | Mix:
        return building.blend(self.config, self._opened)

    def take_splits_apart(self) -> None:
        """If the paths are token files of several splits, make each split a source."""
        [source, *_] = self.config.sources.values()
        chosen = source.settings.keys() & {"split", "splits"}
        if self.config.path or self.config.named or self.is_speech or chosen:
            return
        if splits := token_splits(self.paths, self.storage_options):
            sources = {split: {"tokens": self.paths, "split": split} for split in splits}
            overrides = self.overrides | ({} if self.apply_map else {"map": None})
            self.config, self.splits_apart = config_of({"sources": sources, **overrides}), True

    def each_split(self) -> list["Target"]:
        """A target for each split that can be loaded, unless one was asked for."""
        defined = [source.splits for source in self.config.sources.values()]
        if self._names_a_split or not any(defined):
            return [self]
        names = dict.fromkeys(name for splits in defined for name in splits)
        shares = {"splits": self.overrides["split"]} if self.overrides.get("split") else {}
        overrides = self.overrides | shares | {"map": None}
        loadable = [n for n in names if is_held_out(n) or all(n in own for own in defined)]
        others = [Target(self.paths, overrides | {"split": name}, self.kind) for name in loadable]
        return others if "train" in loadable else [self, *others]

    def whole_sources(self) -> list[SourceConfig]:
        """The sources with their additions' paths, and all their splits' unless one is named."""
        whole = []
        for source in self.config.sources.values():
            others = () if self._names_a_split else source.splits.values()
            paths = dict.fromkeys(chain(source.paths, *source.additions, *others))
            whole.append(source._replace(paths=[*paths], additions=[]))
        return whole

    def require_batches(self, needed_by: str) -> None:
        if not self.has_batches:
            needed = "frame_budget or batch_size" if self.is_speech else "seq_len and batch_size"
            raise ConfigError(f"{needed_by} needs the run's {needed}.")

    def assume_sizes(self) -> None:
        """Choose usual sizes of samples and batches where none are given."""
        if not self.has_samples:
            all_data = [data for opened in self.sources.values() for data in opened.data]
            corpora = [data for data in all_data if isinstance(data, Corpus)]
            longest = min(int(corpus._stream.lengths.max()) for corpus in corpora)
            seq_len = min(_SEQ_LEN, 1 << max(longest.bit_length() - 4, 0))  # some fit in a shard
            for source in self.config.sources.values():
                source.settings.setdefault("seq_len", seq_len)
        if not self.has_batches:
            self.config.loader.update(_SPEECH_BATCH if self.is_speech else _TOKEN_BATCH)

    def loader(self, **overrides: Any) -> Loader:
        """A loader of NumPy arrays. Its ranks are the config's, and never the environment's."""
        placed = {"rank": 0, "world_size": self.config.loader.get("world_size", 1), "device": None}
        return building.loader_of(self.config, self.data, **placed | overrides)

    @cached_property
    def _places(self) -> list[tuple[Store, str]]:
        return [*map(resolver(self.storage_options), self.paths)]

    @cached_property
    def _opened(self) -> list[OpenedSource]:
        return building.open_sources(self.config)

    @property
    def _names_a_split(self) -> bool:
        return bool(asked := self.overrides.get("split")) and not values.is_shares(asked)

    def _settings_for_paths(self) -> Settings:
        if self.overrides.keys() & {"sources", *keys.KINDS}:
            raise ConfigError("PATH names the data already, so --set cannot name it too.")
        kind = self.kind or kind_of(self.paths, self.overrides, self.storage_options)
        return {kind: self.paths, **self.overrides}

    def _with_maps_decided(self, config: Config) -> Config:
        """Reading someone's config must not run their code, unless the user says so."""
        sources = config.sources.values()
        functions = dict.fromkeys(f for source in sources for f in source.settings.get("map", ()))
        if self.apply_map:
            for function in functions:
                maps.imported(function)
        elif functions:
            for source in sources:
                source.settings.pop("map", None)
            warn(
                f"The map {some([function.name for function in functions])} was not applied, so "
                "this is about the samples as they are stored. To import and run it, add "
                "--apply-map."
            )
        return config
