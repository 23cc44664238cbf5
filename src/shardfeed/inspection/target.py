"""The data that a command is pointed at, with the settings that override its config."""

import re
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from functools import cached_property
from typing import Any, Literal

from shardfeed._checks import one_of
from shardfeed._errors import ConfigError, DataError, ShardfeedError, some, warn
from shardfeed.config import building, keys, values
from shardfeed.config.building import OpenedSource
from shardfeed.config.settings import (
    Config,
    Settings,
    SourceConfig,
    config_of,
    located,
    read_config,
)
from shardfeed.config.values import ValueOrigin
from shardfeed.datasets.base import Dataset
from shardfeed.datasets.inspector import Inspector
from shardfeed.datasets.mix import Mix
from shardfeed.datasets.speech.inspecting import SpeechInspector
from shardfeed.datasets.tokens.inspecting import TokenInspector
from shardfeed.discovery.splits import MissingSplit, is_held_out
from shardfeed.inspection.recognition import kind_of
from shardfeed.loader.loader import Loader
from shardfeed.storage.paths import resolver

SIZES = ("batch_size", "global_batch_size", "frame_budget", "token_budget")

_CONFIG = re.compile(r"\.ya?ml$", re.IGNORECASE)
_INSPECTORS: dict[str, type[Inspector]] = {"tokens": TokenInspector, "utterances": SpeechInspector}


class Target:
    """Opens only as much as a command asks for: the config, then the data, then a loader.

    Args:
        kind: What PATH is, if its files do not tell.
        apply_map: Import and run the functions that the config's map names.
    """

    def __init__(
        self,
        paths: list[str],
        overrides: Settings,
        kind: Literal["config", "tokens", "utterances"] | None = None,
        apply_map: bool = False,
    ) -> None:
        self.paths, self.overrides, self.apply_map = paths, overrides, apply_map
        self._given_kind: Any = kind and one_of("--kind", kind, ["config", *keys.KINDS])
        self.splits_apart = False  # whether its sources are the splits of one folder, and no mix

    @property
    def storage_options(self) -> Settings:
        with located("storage_options"):
            given = self.overrides.get("storage_options") or {}
            return values.storage_options(given, ValueOrigin())

    @cached_property
    def config(self) -> Config:
        is_yaml = any(map(_CONFIG.search, self._shown_paths))
        if self._given_kind != "config" and (self._given_kind or not is_yaml):
            return self._with_maps_decided(config_of(self._settings_for_paths()))
        if len(self.paths) > 1:
            raise ConfigError("Give one config, or paths of data, and not both.")
        return self._with_maps_decided(read_config(self.paths[0], self.overrides))

    @property
    def name(self) -> str:
        """What to call it. It holds no secret of a URL."""
        more = f" and {len(self.paths) - 1:,} more" if len(self.paths) > 1 else ""
        return self._shown_paths[0] + more

    @cached_property
    def kind(self) -> type[Inspector]:
        first, *others = self.config.sources.values()
        if other := next((source for source in others if source.kind != first.kind), None):
            raise ConfigError(
                f"{first.name!r} is {first.kind} and {other.name!r} is {other.kind}, which cannot "
                "share a batch. Give each kind a config of its own."
            )
        return _INSPECTORS[first.kind]

    @property
    def seq_len(self) -> int | None:
        """None if samples differ in length. The sources of a loader all have the same."""
        return next(iter(self.config.sources.values())).settings.get("seq_len")

    @property
    def is_mapped(self) -> bool:
        return any(source.settings.get("map") for source in self.config.sources.values())

    @cached_property
    def sources(self) -> dict[str, OpenedSource]:
        """The sources that have data, under the names that a loader gives them."""
        opened = self._open_splits() if self.splits_apart else building.open_sources(self.config)
        if not self.config.path:
            self._accept_losses(opened)
        return {one.name: one for one in opened}

    @cached_property
    def inspectors(self) -> dict[str, Inspector]:
        data = self.data if self.has_samples else None
        datasets = data.leaves if isinstance(data, Mix) else {"default": data}
        return {
            name: self.kind(opened.data, opened.undivided, datasets.get(name))
            for name, opened in self.sources.items()
        }

    @property
    def has_samples(self) -> bool:
        """Whether it is known what a sample is."""
        sources = self.config.sources.values()
        return all("seq_len" in s.settings for s in sources if "seq_len" in keys.OF_KIND[s.kind])

    @property
    def has_batches(self) -> bool:
        return self.has_samples and bool(self.config.loader.keys() & SIZES)

    @property
    def budget(self) -> int | None:
        """The most frames or tokens in a batch, if that sets its size."""
        return self.config.loader.get("frame_budget") or self.config.loader.get("token_budget")

    @cached_property
    def data(self) -> Dataset | Mix:
        return building.blend(self.config, [*self.sources.values()])

    def splits_at(self, source: SourceConfig, paths: list[str]) -> list[str]:
        """The splits that files are named for, and "" if some are of none."""
        try:
            return [*self.kind.discover(paths, source.opening).by_split()]
        except ShardfeedError:  # opening says so, if it is a fault of the split that is read
            return [""]

    def take_splits_apart(self) -> None:
        """If the paths are wholly named by split, make each split a source."""
        [source, *_] = self.config.sources.values()
        chosen = source.settings.keys() & {"split", "splits"}
        if self.config.path or self.config.mix.arguments or chosen:
            return
        if len(splits := self.splits_at(source, self.paths)) > 1 and "" not in splits:
            sources = {split: {source.kind: self.paths, "split": split} for split in splits}
            shared = {**self.kind.lenient_opening, **self.overrides}
            shared |= {} if self.apply_map else {"map": None}
            self.config, self.splits_apart = config_of({"sources": sources, **shared}), True

    def each_split(self) -> list["Target"]:
        """A target for each split that can be loaded, unless one was asked for."""
        defined = [source.splits for source in self.config.sources.values()]
        if self._names_a_split or not any(defined):
            return [self]
        names = dict.fromkeys(name for splits in defined for name in splits)
        shares = {"splits": self.overrides["split"]} if self.overrides.get("split") else {}
        overrides = self.overrides | shares | {"map": None}
        loadable = [n for n in names if is_held_out(n) or all(n in own for own in defined)]
        others = [
            Target(self.paths, overrides | {"split": name}, self._given_kind) for name in loadable
        ]
        return others if "train" in loadable else [self, *others]

    def all_paths(self) -> Iterator[tuple[SourceConfig, list[str]]]:
        """Each source's own paths, each addition's, and each other split's unless one is named."""
        for source in self.config.sources.values():
            others = () if self._names_a_split else source.splits.values()
            for paths in dict.fromkeys(map(tuple, [source.paths, *source.additions, *others])):
                with suppress(MissingSplit) if source.held_out else nullcontext():
                    yield from [building.as_stored(source, [*paths])] if paths else ()

    def require_batches(self, needed_by: str) -> None:
        if not self.has_batches:
            needed = " and ".join(["seq_len"] * (not self.has_samples) + [*self.kind.usual_batch])
            raise ConfigError(f"{needed_by} needs the run's {needed}.")

    def assume_sizes(self) -> None:
        """Choose usual sizes of samples and batches where none are given."""
        if not self.has_samples:
            usual = (self.kind.usual_seq_len(one.data) for one in self.sources.values())
            self._accept_losses(self.sources.values(), seq_len=min(filter(None, usual)))
        if not self.has_batches:
            self.config.loader.update(self.kind.usual_batch)

    def loader(self, **overrides: Any) -> Loader:
        """A loader of NumPy arrays. Its ranks are the config's, and never the environment's."""
        placed = {"rank": 0, "world_size": self.config.loader.get("world_size", 1), "device": None}
        if self.config.loader.keys() & SIZES == {"global_batch_size"}:  # a trainer sets the rest
            placed["batch_size"] = 1
        return building.loader_of(self.config, self.data, **placed | overrides)

    @cached_property
    def _shown_paths(self) -> list[str]:
        return [path for _, path in map(resolver(self.storage_options), self.paths)]

    @property
    def _names_a_split(self) -> bool:
        return bool(asked := self.overrides.get("split")) and not values.is_shares(asked)

    def _settings_for_paths(self) -> Settings:
        if self.overrides.keys() & {"sources", *keys.KINDS}:
            raise ConfigError("PATH names the data already, so --set cannot name it too.")
        kind = self._given_kind or kind_of(
            self.paths[0], _INSPECTORS, self.overrides, self.storage_options
        )
        return {kind: self.paths, **_INSPECTORS[kind].lenient_opening, **self.overrides}

    def _open_splits(self) -> list[OpenedSource]:
        """Only the first must open. Another may be a header alone, as Common Voice's can be."""
        opened: list[OpenedSource] = []
        for name, source in self.config.sources.items():
            try:
                opened += building.open_sources(self.config._replace(sources={name: source}))
            except DataError as error:
                if not opened:
                    raise
                warn(f"Leaving out the split {name!r}. {error}")
        return opened

    def _accept_losses(self, opened: Iterable[OpenedSource], **more: Any) -> None:
        """What other sizes than a config's own would lose is shown, and not refused."""
        for one in opened:
            settings = one.source.settings
            lenient = self.kind.lenient_view(one.data, settings.get("view"))
            settings.update(lenient | more | settings)

    def _with_maps_decided(self, config: Config) -> Config:
        """Reading someone's config must not run their code, unless the user says so."""
        sources = config.sources.values()
        functions = dict.fromkeys(f for source in sources for f in source.settings.get("map", ()))
        if self.apply_map:
            for function in functions:
                building.imported(function)
        elif functions:
            for source in sources:
                source.settings.pop("map", None)
            warn(
                f"The map {some([function.name for function in functions])} was not applied, so "
                "this is about the samples as they are stored. To import and run it, add "
                "--apply-map."
            )
        return config
