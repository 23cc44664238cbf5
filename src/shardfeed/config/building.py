"""From settings to datasets and a loader, by the calls that a user would write."""

import importlib
import os
import sys
from collections.abc import Callable, Mapping
from functools import reduce
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from shardfeed._checks import one_of
from shardfeed._errors import ConfigError, DataError, warn
from shardfeed.config import keys
from shardfeed.config.settings import Config, MixConfig, SourceConfig, located, unsuitable
from shardfeed.config.values import FunctionName, ListFile
from shardfeed.datasets.base import Dataset, split_addition
from shardfeed.datasets.mix import Mix, mix
from shardfeed.datasets.speech.dataset import Utterances
from shardfeed.datasets.tokens.corpus import Corpus
from shardfeed.discovery.splits import MissingSplit
from shardfeed.formats.tokenizers import load_tokenizer
from shardfeed.loader.loader import Loader
from shardfeed.prepare._cached import are_raw_pairs
from shardfeed.storage.paths import StorageOptions, resolve
from shardfeed.tables import read_lines

Data = Corpus | Utterances


class OpenedSource(NamedTuple):
    """A source of the mix, with its data open. `by` makes several from one in the config."""

    name: str
    source: SourceConfig
    data: list[Data]  # its own, and then each addition's
    undivided: list[Data]  # the same before `by`


def open_sources(config: Config) -> list[OpenedSource]:
    """Open all data. Sources that lack a held-out split which is asked of all are left out."""
    tokenizers: dict[str, Any] = {}
    opened, lacking = [], {}
    for source in config.sources.values():
        with located(source.place):
            try:
                opened += _divided(config, source, _open_source(source, tokenizers))
            except MissingSplit as error:
                if not source.held_out:
                    raise
                lacking[source.name] = source, error
    if lacking:
        source, cause = next(iter(lacking.values()))
        if not opened:
            with located(source.place):
                raise cause
        names = ", ".join(map(repr, lacking))
        warn(f"Leaving out the sources that have no split {source.held_out!r}: {names}.")
    else:
        _check_view_keys(config)
    return opened


def blend(config: Config, opened: list[OpenedSource]) -> Dataset | Mix:
    if not (config.named or config.mix.arguments or "by" in opened[0].source.settings):
        return samples_of(opened[0])
    by_source: dict[str, list[OpenedSource]] = {}
    for one in opened:
        by_source.setdefault(one.source.name, []).append(one)
    return _mix(config.mix, by_source)


def loader_of(config: Config, data: Dataset | Mix, **overrides: Any) -> Loader:
    with located(config.path):
        return Loader(data, **config.loader | overrides)


def samples_of(opened: OpenedSource) -> Dataset:
    """The dataset that a loader reads: each addition's, one after the other."""
    with located(opened.source.place):
        datasets: list[Any] = [_view_of(opened.source, data) for data in opened.data]
        for function in map(imported, opened.source.settings.get("map", ())):
            datasets = [dataset.map(function) for dataset in datasets]
        return reduce(Dataset.extended, datasets)


def open_whole(source: SourceConfig, paths: list[str], tokenizers: dict[str, Any]) -> Data:
    """Some of a source's paths, filtered but not yet divided by `splits`."""
    opener, arguments = keys.OPENERS[source.opener], source.opening
    if source.opener == "chats" and "tokenizer" not in arguments:
        raise ConfigError("Chats need a tokenizer. Name one with `tokenizer: NAME`.")
    if source.kind == "utterances" and isinstance(name := arguments.get("tokenizer"), str):
        arguments["tokenizer"] = tokenizers[name] = tokenizers.get(name) or load_tokenizer(name)
    if source.splits and "splits" not in source.settings:
        data = _open_split_paths(opener, paths, source.settings["split"], arguments)
    elif source.splits:
        try:
            data = opener(paths, **arguments)
        except ConfigError as error:  # `split` is taken, as it names one of the shares
            raise ConfigError(str(error).replace("split=", "split_from=")) from error.__cause__
    else:
        data = opener(paths, **arguments)
    return data.where(source.settings["where"]) if "where" in source.settings else data


def as_stored(source: SourceConfig, paths: list[str]) -> tuple[SourceConfig, list[str]]:
    """For the commands that look at files. Those of raw data are its shards, in the cache."""
    if source.opener == source.kind:
        return source, paths
    tokenizer, options = map(source.settings.get, ("tokenizer", "storage_options"))
    if source.opener == "pairs" and not are_raw_pairs(paths, tokenizer, options):
        return source._replace(opener=source.kind), paths
    split = next((name for name, own in source.splits.items() if own == paths), None)
    data: Any = open_whole(source.in_split(split) if split else source, paths, {})
    shards = source._replace(opener=source.kind, settings={}, splits={})
    return shards, [data._stream.catalog.files[0].folder]


def imported(function: FunctionName | Callable[..., Any]) -> Callable[..., Any]:
    """The function that an entry of `map` names."""
    if not isinstance(function, FunctionName):
        return function
    module_name, _, attribute = function.name.partition(":")
    try:
        _make_importable(module_name.partition(".")[0], function.folder)
        module = importlib.import_module(module_name)
    except ImportError as error:
        raise ConfigError(
            f"The map {function.name} cannot be imported ({error}). Install its package, or put "
            "the module beside the config."
        ) from error
    found: Any = module
    for name in attribute.split("."):
        found = getattr(found, name, None)
    if not callable(found):
        where = getattr(module, "__file__", None) or module_name
        raise ConfigError(f"{where} has no function {attribute!r}. Check the name in map.")
    return found


def _make_importable(package: str, config_folder: str) -> None:
    """The folder stays on `sys.path`, because worker processes import the function again."""
    if package in sys.modules or find_spec(package):
        return
    importlib.invalidate_caches()
    for folder in filter(None, [config_folder, os.getcwd()]):
        if PathFinder.find_spec(package, [folder]):
            sys.path.append(folder)
            return


def _open_split_paths(
    opener: Callable[..., Data], paths: list[str], split: str, arguments: dict[str, Any]
) -> Data:
    """Files that are listed for a split are of it, whatever they are called.

    One folder, pattern or table may hold several splits, and then gives the one that it is for.
    """
    if len(paths) > 1:
        places = (resolve(path, arguments.get("storage_options")) for path in paths)
        are_files = all(store.stat(path) for store, path in places)
        return opener(paths, **arguments, **{"split": "all"} if are_files else {})
    try:
        return opener(paths, split=split, **arguments)
    except MissingSplit:
        return opener(paths, **arguments)


def _open_source(source: SourceConfig, tokenizers: dict[str, Any]) -> list[Data]:
    """The chosen split of the source's own data, and of each addition that has any of it."""
    if source.missing:
        raise source.missing
    wholes = [open_whole(source, source.paths, tokenizers)]
    for paths in source.additions:
        try:
            wholes.append(open_whole(source, paths, tokenizers))
        except MissingSplit:  # new shards seldom come with held-out ones
            if not source.held_out:
                raise
    if isinstance(first := wholes[0], Corpus):
        # Windows would part answers from their prompts, and cannot choose among documents.
        needs_documents = first._stream.masked or first._stream.paired or "by" in source.settings
        source.settings.setdefault("view", "pack" if needs_documents else "windows")
    if "splits" not in source.settings:
        return wholes
    divided = [first.split(**source.shares), *(_split_addition(source, one) for one in wholes[1:])]
    split = source.settings["split"]
    return [parts[split] for parts in divided if split in parts]


def _split_addition(source: SourceConfig, data: Data) -> Mapping[str, Data]:
    """The splits of added data, which may be too little to give each some."""
    if isinstance(data, Utterances):
        return split_addition(data, source.shares)
    try:
        return data.split(**source.shares)
    except ConfigError:  # the shares suited the source's own data, so a part is empty
        shares = source.settings["splits"]
        return {max(shares, key=shares.get): data}


def _excluded(source: SourceConfig, parts: list[Any], which: Any) -> list[Data]:
    """Some data and its additions, without what an `exclude` names in any of them."""
    if which is None:
        return parts
    if isinstance(which, ListFile):
        which = _read_list(which.path, source.settings.get("storage_options"))
    if isinstance(parts[0], Utterances):
        return [*Utterances._excluding(parts, which)]
    if isinstance(which, str):
        return [part.exclude(which) for part in parts]
    if "by" in source.settings and not isinstance(source.settings["exclude"], dict):
        raise ConfigError(
            "Each part of by numbers its own documents. Name the part, as in "
            "`exclude: {en: [714]}`, or exclude a condition."
        )
    try:
        numbers = np.asarray([*map(int, which)] if _is_text(which) else which).ravel()
    except (ValueError, TypeError) as error:
        raise ConfigError(f"exclude takes the numbers of documents ({error}).") from None
    excluded, given = [], numbers
    for part in parts[:-1] if numbers.dtype.kind in "iu" else ():  # their numbers run on
        is_own = numbers < part.num_documents
        excluded.append(part.exclude(numbers[is_own]))
        numbers = numbers[~is_own] - part.num_documents
    if excluded and (numbers >= parts[-1].num_documents).any():
        raise ConfigError(
            f"exclude has the document {given.max():,}, but the source and its additions have only "
            f"0 to {sum(part.num_documents for part in parts) - 1:,}. Give explain's numbers."
        )
    return [*excluded, *(part.exclude(numbers) for part in parts[len(excluded) :])]


def _is_text(values: Any) -> bool:
    return isinstance(values, list) and all(isinstance(one, str) for one in values)


def _read_list(path: str, options: StorageOptions | None) -> Any:
    store, whole = resolve(path, options)
    if (file := store.stat(whole)) is None:
        raise ConfigError(f"There is no file {whole}. Check the path in exclude.")
    if not whole.lower().endswith(".npy"):
        return [line.strip() for _, line in read_lines(file)]
    try:
        return np.lib.format.read_array(file.open())
    except (ValueError, MemoryError) as error:
        raise DataError(f"{file} is no array of numbers or ids ({error}). Save it again.") from None


def _divided(config: Config, source: SourceConfig, data: list[Any]) -> list[OpenedSource]:
    """The source, or its parts by `by`. A mapping in `exclude` has an entry for some parts."""
    which = source.settings.get("exclude")
    by_part, which = (which, None) if isinstance(which, dict) else ({}, which)
    data = _excluded(source, data, which)
    if "by" not in source.settings:
        if by_part:
            raise ConfigError("exclude takes a mapping only beside by. Give a list or a condition.")
        return [OpenedSource(source.name, source, data, data)]
    parts: dict[str, list[Data]] = {}
    for whole in data:
        for value, part in whole.by(source.settings["by"]).items():
            parts.setdefault(value, []).append(part)
    for value, which in by_part.items():
        parts[value] = _excluded(source, parts[one_of("part in exclude:", value, parts)], which)
    prefix = f"{source.name}/" if config.named else ""
    return [OpenedSource(prefix + value, source, own, data) for value, own in parts.items()]


def _check_view_keys(config: Config) -> None:
    """Only opening settles a default view, and so whether a key of `pack` or `windows` is used."""
    given, used = set[str](), set[str]()
    for source in config.sources.values():
        given |= source.settings.keys()
        used |= {*keys.OF_KIND[source.opener], *keys.VIEWS.get(source.settings.get("view", ""), ())}
    with located(config.path):
        for key in sorted(given - used):
            raise unsuitable(key)


def _view_of(source: SourceConfig, data: Data) -> Dataset:
    settings = source.settings
    if isinstance(data, Utterances):
        if "crop" in settings:
            data = data.crop(settings["crop"])
        if "augment" in settings:
            data = data.augment(**source.arguments({"storage_options"}) | settings["augment"])
        return data.pack(**settings["pack"]) if "pack" in settings else data
    if "seq_len" not in settings:
        raise ConfigError("The length of a sample is not set. Give seq_len, such as 2048.")
    arguments = source.arguments(keys.VIEWS[settings["view"]])
    return getattr(data, settings["view"])(settings["seq_len"], **arguments)


def _mix(config: MixConfig, opened: Mapping[str, list[OpenedSource]]) -> Mix:
    members: list[tuple[str, Dataset | Mix]] = []
    for name, member in config.members.items():
        if not isinstance(member, MixConfig):
            own = opened.get(member.name, ())
            members += [(one.name.removeprefix(config.prefix), samples_of(one)) for one in own]
        elif any(source.name in opened for source in member.sources()):
            members.append((name, _mix(member, opened)))
    with located(config.place):
        if len(dict(members)) < len(members):
            raise ConfigError("Two sources have one name once by has divided them. Rename one.")
        return mix(dict(members), **config.arguments)
