"""The data that a command is pointed at: its PATH, and the options that all such commands share."""

import functools
import inspect
import re
from collections.abc import Callable
from functools import cached_property
from itertools import chain
from typing import Annotated, Any

import typer

from shardfeed._errors import ConfigError, ShardfeedError
from shardfeed.config import building, keys, values
from shardfeed.config.settings import Config, Settings, Source, config_of, located, read_config
from shardfeed.config.values import Origin
from shardfeed.datasets.base import Dataset
from shardfeed.datasets.mix import Mix
from shardfeed.datasets.tokens.corpus import Corpus
from shardfeed.formats.speech.sources import MEL_SUFFIX
from shardfeed.formats.splits import SPLITS, splits_named
from shardfeed.formats.tokens import SUFFIXES
from shardfeed.loader.loader import Loader
from shardfeed.storage.files import Store
from shardfeed.storage.paths import find, resolver

_CONFIG = re.compile(r"\.ya?ml$", re.IGNORECASE)
_SPEECH = re.compile(r"\.(tar(\.\w{1,4})?|tgz|parquet|(jsonl?|csv|tsv)(\.gz|\.zst)?)$")
_PATH_HELP = (
    "A YAML config; or token shards, speech manifests or mel tars, as files, folders, patterns or "
    "URLs."
)
_OPTIONS = {
    "split": ("NAME", "The split to read, such as train or val."),
    "dtype": ("TYPE", "Of token files that record none. [default: uint16]"),
    "eos": ("ID", "The id that ends each document."),
    "bos": ("ID", "The id that begins each document."),
    "vocab_size": ("N", "Ids from this one up are errors."),
    "view": ("NAME", "How tokens become samples: windows (default), blocks, rows or pack."),
    "seq_len": ("N", "The tokens of a sample."),
    "batch_size": ("N", "The rows of one rank's batch."),
    "frame_budget": ("N", "For speech, the most padded frames in a batch."),
    "world_size": ("N", "The number of data-parallel ranks. [default: 1]"),
    "seed": ("N", "Decides the order. [default: 0]"),
    "root": ("DIR", "Where a speech manifest's shards are, if they have moved."),
}
_SET_HELP = "Any other key of a config, such as shuffle=local or columns.transcript=sentence."
_SEQ_LEN, _TOKEN_BATCH, _SPEECH_BATCH = 2048, {"batch_size": 32}, {"frame_budget": 120_000}


class Target:
    """Opens only as much as a command asks for: the config, then the data, then a loader."""

    def __init__(self, paths: list[str], overrides: Settings) -> None:
        self.paths = paths
        self.overrides = overrides
        self.apart = False  # whether its sources are the splits of one folder, and so no mix

    @property
    def storage_options(self) -> Settings:
        with located("storage_options"):
            return values.storage_options(self.overrides.get("storage_options") or {}, Origin())

    @cached_property
    def places(self) -> list[tuple[Store, str]]:
        return [*map(resolver(self.storage_options), self.paths)]

    @cached_property
    def config(self) -> Config:
        places = self.places
        if not any(_CONFIG.search(path) for _, path in places):
            if self.overrides.keys() & {"sources", *keys.KINDS}:
                raise ConfigError("PATH names the data already, so --set cannot name it too.")
            return config_of({_kind(*places[0]): self.paths, **self.overrides})
        if len(places) > 1:
            raise ConfigError("Give one config, or paths of data, and not both.")
        return read_config(self.paths[0], self.overrides)

    @property
    def name(self) -> str:
        """What to call it. It holds no secret of a URL."""
        more = f" and {len(self.paths) - 1:,} more" if len(self.paths) > 1 else ""
        return self.places[0][1] + more

    @property
    def is_speech(self) -> bool:
        return next(iter(self.config.sources.values())).kind == "utterances"

    @cached_property
    def parts(self) -> list[building.Part]:
        return building.open_parts(self.config)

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
        return building.blend(self.config, self.parts)

    def take_splits_apart(self) -> None:
        """If PATH is token files of several splits, make each split a source."""
        [source, *_] = self.config.sources.values()
        chosen = source.settings.keys() & {"split", "splits"}
        if self.config.path or self.config.named or self.is_speech or chosen:
            return
        found = find(self.paths, SUFFIXES, self.storage_options, prefix_of=".bin")
        names = {splits_named(file.name) for one in found for file in one.files}
        if len(names) > 1 and all(len(words) == 1 for words in names):
            splits = [word for word in SPLITS if (word,) in names]
            sources = {split: {"tokens": self.paths, "split": split} for split in splits}
            self.config, self.apart = config_of({"sources": sources, **self.overrides}), True

    def each_split(self) -> list["Target"]:
        """A target for each split that all sources define, unless one was asked for."""
        first, *others = (source.splits for source in self.config.sources.values())
        splits = [name for name in first if all(name in own for own in others)]
        if self._names_a_split or not splits:
            return [self]
        shares = {"splits": self.overrides["split"]} if self.overrides.get("split") else {}
        return [Target(self.paths, self.overrides | shares | {"split": name}) for name in splits]

    def whole_sources(self) -> list[Source]:
        """The sources with the paths of all their splits, unless one was asked for."""
        sources = list(self.config.sources.values())
        if self._names_a_split:
            return sources
        paths = (dict.fromkeys(chain(s.paths, *s.splits.values())) for s in sources)
        return [source._replace(paths=[*own]) for source, own in zip(sources, paths, strict=True)]

    @property
    def _names_a_split(self) -> bool:
        return bool(asked := self.overrides.get("split")) and not values.is_shares(asked)

    def require_batches(self, needed_by: str) -> None:
        if not self.has_batches:
            keys = "frame_budget or batch_size" if self.is_speech else "seq_len and batch_size"
            raise ConfigError(f"{needed_by} needs the run's {keys}.")

    def assume_sizes(self) -> None:
        """Choose usual sizes of samples and batches where none are given."""
        if not self.has_samples:
            corpora = [part.data for part in self.parts if isinstance(part.data, Corpus)]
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


def with_target(command: Callable[..., None]) -> Callable[..., None]:
    """Turn a command's first parameter, a `Target`, into PATH and the shared options.

    If that parameter has a default, PATH may be left out, and the command then gets None.
    """
    first, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def run(paths: list[str] | None, assignments: list[str] | None, **given: Any) -> None:
        overrides = {key: value for key in _OPTIONS if (value := given.pop(key)) is not None}
        for assignment in assignments or ():
            _assign(overrides, assignment)
        try:
            command(Target(paths, overrides) if paths else None, **given)
        except ShardfeedError as error:
            raise type(error)(f"{error}{_as_options(str(error))}") from error

    def parameter(name: str, kind: Any, info: Any, default: Any = None) -> inspect.Parameter:
        annotation = Annotated[kind, info]
        return inspect.Parameter(name, first.KEYWORD_ONLY, default=default, annotation=annotation)

    argument = typer.Argument(metavar="PATH", help=_PATH_HELP, show_default=False)
    parameters = [
        parameter("paths", list[str] | None, argument, first.default),
        *(one.replace(kind=first.KEYWORD_ONLY) for one in own),
        *(
            parameter(key, str | None, typer.Option(_flag(key), metavar=metavar, help=text))
            for key, (metavar, text) in _OPTIONS.items()
        ),
        parameter(
            "assignments",
            list[str] | None,
            typer.Option("--set", metavar="KEY=VALUE", help=_SET_HELP),
        ),
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {one.name: one.annotation for one in parameters}
    return run


def _assign(overrides: Settings, assignment: str) -> None:
    key, equals, value = assignment.partition("=")
    if not equals:
        raise ConfigError("--set takes KEY=VALUE, as in --set shuffle=local.")
    *outer, last = key.split(".")
    for name in outer:
        if not isinstance(overrides.setdefault(name, {}), dict):
            raise ConfigError(f"--set gives {name} both a value and keys. Keep one.")
        overrides = overrides[name]
    overrides[last] = None if value in ("", "null") else value


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def _as_options(message: str) -> str:
    """The library's advice names Python's keywords. This tells how they are typed here."""
    found = re.findall(r"\b(\w+)=|(seq_len|batch_size|frame_budget|dtype)", message)
    named = [key for key in dict.fromkeys(map("".join, found)) if key in keys.TOP]
    typed = [_flag(key) if key in _OPTIONS else f"--set {key}=..." for key in named]
    typed = [flag for flag in typed if flag.partition("=")[0] not in message]
    return f"\nOn the command line: {', '.join(typed)}" if typed else ""


def _kind(store: Store, path: str) -> str:
    """Whether a path names "tokens" or "utterances", by the names of its files."""
    if _SPEECH.search(path) or path.endswith(MEL_SUFFIX):
        return "utterances"
    if path.endswith((*SUFFIXES, ".idx")):
        return "tokens"
    fixed = re.sub(r"/[^/]*[*?[{].*", "", path) if store.listdir(path) is None else path
    return _kind_inside(store, fixed, 3) or "tokens"


def _kind_inside(store: Store, folder: str, depth: int) -> str | None:
    names = sorted(name for name in store.listdir(folder) or () if not name.startswith("."))
    if any(name.endswith(SUFFIXES) and not name.endswith(MEL_SUFFIX) for name in names):
        return "tokens"
    tables = [name for name in names if _SPEECH.search(name) and not name.endswith(".json")]
    if tables or any(name.endswith(MEL_SUFFIX) for name in names):
        return "utterances"
    below = (_kind_inside(store, f"{folder}/{name}", depth - 1) for name in names[:8] if depth)
    return next(filter(None, below), None)
