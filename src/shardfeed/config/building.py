"""From settings to datasets and a loader, by the calls that a user would write."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from shardfeed._errors import ConfigError
from shardfeed.config import keys
from shardfeed.config.settings import Config, Source, located
from shardfeed.datasets.base import Dataset
from shardfeed.datasets.mix import Mix, mix
from shardfeed.datasets.speech.dataset import Utterances, utterances
from shardfeed.datasets.tokens.corpus import Corpus
from shardfeed.datasets.tokens.opening import tokens
from shardfeed.loader.loader import Loader


class Part(NamedTuple):
    """A source of the mix. `by` makes several of one in the config."""

    name: str
    source: Source
    data: Corpus | Utterances
    whole: Corpus | Utterances  # before `by` divided it


def build_loader(config: Config) -> Loader:
    return loader_of(config, blend(config, open_parts(config)))


def open_parts(config: Config) -> list[Part]:
    return list(_parts(config))


def blend(config: Config, parts: list[Part]) -> Dataset | Mix:
    datasets = {part.name: samples_of(part) for part in parts}
    if not (config.named or config.mix or "by" in parts[0].source.settings):
        return datasets["default"]
    with located(config.path):
        if len(datasets) < len(parts):
            raise ConfigError("Two sources have one name once by has divided them. Rename one.")
        return mix(datasets, **config.mix)


def loader_of(config: Config, data: Dataset | Mix, **overrides: Any) -> Loader:
    with located(config.path):
        return Loader(data, **config.loader | overrides)


def samples_of(part: Part) -> Dataset:
    if isinstance(part.data, Utterances):
        return part.data
    source = part.source
    with located(source.place):
        if "seq_len" not in source.settings:
            raise ConfigError("The length of a sample is not set. Give seq_len, such as 2048.")
        view = source.settings["view"]
        arguments = source.arguments(keys.VIEWS[view])
        return getattr(part.data, view)(source.settings["seq_len"], **arguments)


def load_tokenizer(name: str) -> Any:
    from shardfeed.prepare import _tokenizer  # it imports PyArrow

    return _tokenizer.load_tokenizer(name)


def _parts(config: Config) -> Iterator[Part]:
    tokenizers: dict[str, Any] = {}
    for name, source in config.sources.items():
        with located(source.place):
            data = _opened(source, tokenizers)
            if isinstance(data, Utterances) and "by" in source.settings:
                prefix = f"{name}/" if config.named else ""
                groups = data.by(source.settings["by"])
                yield from (
                    Part(prefix + value, source, own, data) for value, own in groups.items()
                )
            else:
                yield Part(name, source, data, data)


def _opened(source: Source, tokenizers: dict[str, Any]) -> Corpus | Utterances:
    arguments = source.arguments(keys.OPENING[source.kind])
    split, shares = source.settings.get("split"), source.settings.get("splits")
    if shares and not shares[split]:
        raise ConfigError(f"The split {split!r} has a share of 0. Raise it, or choose another.")
    if source.kind == "tokens":
        corpus = tokens(source.paths, split=None if shares else split, **arguments)
        if shares and "by" in shares:
            raise ConfigError("A split cannot be called 'by'. To cut between files, set split_by.")
        by = source.settings.get("split_by", "document")
        return corpus.split(by=by, **shares)[str(split)] if shares else corpus

    if isinstance(name := arguments.get("tokenizer"), str):
        arguments["tokenizer"] = tokenizers[name] = tokenizers.get(name) or load_tokenizer(name)
    speech = utterances(source.paths, **arguments)
    return speech.split(**shares)[str(split)] if shares else speech
