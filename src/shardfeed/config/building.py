"""From settings to datasets and a loader, by the calls that a user would write."""

from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple

from shardfeed._errors import ConfigError, some, warn
from shardfeed.config import keys, maps
from shardfeed.config.settings import Config, MixConfig, located
from shardfeed.config.sources import Settings, SourceConfig
from shardfeed.datasets.base import Dataset
from shardfeed.datasets.extended import extended, split_addition
from shardfeed.datasets.mix import Mix, mix
from shardfeed.datasets.speech.dataset import Utterances, utterances
from shardfeed.datasets.tokens.corpus import Corpus
from shardfeed.datasets.tokens.opening import tokens
from shardfeed.formats.splits import MissingSplit
from shardfeed.loader.loader import Loader

Data = Corpus | Utterances


class OpenedSource(NamedTuple):
    """A source of the mix, with its data open. `by` makes several from one in the config."""

    name: str
    source: SourceConfig
    data: list[Data]  # its own, and then each addition's; empty if it lacks the held-out split
    undivided: list[Data]  # the same before `by`


def build_loader(config: Config) -> Loader:
    return loader_of(config, blend(config, open_sources(config)))


def open_sources(config: Config) -> list[OpenedSource]:
    """Open all data. Sources without the held-out split that was asked for are named, and empty."""
    tokenizers: dict[str, Any] = {}
    opened, errors = [], []
    for source in config.sources.values():
        with located(source.place):
            try:
                opened += _open_source(config, source, tokenizers)
            except MissingSplit as error:
                if not source.held_out:
                    raise
                opened.append(OpenedSource(source.name, source, [], []))
                errors.append(error)
    if len(errors) == len(config.sources):
        with located(opened[0].source.place):
            raise errors[0]
    if absent := [one for one in opened if not one.data]:
        names = ", ".join(repr(one.name) for one in absent)
        warn(f"Leaving out the sources that have no split {absent[0].source.held_out!r}: {names}.")
    return opened


def blend(config: Config, opened: list[OpenedSource]) -> Dataset | Mix:
    held_out = [one for one in opened if one.data and one.source.held_out]
    if augmented := [one for one in held_out if "augment" in one.source.settings]:
        warn(
            f"The split {augmented[0].source.held_out!r} of {some([o.name for o in augmented])} is "
            "augmented. To evaluate on it as it is, pass augment=None."
        )
    if not (config.named or config.mix.arguments or "by" in opened[0].source.settings):
        return samples_of(opened[0])
    by_source: dict[str, list[OpenedSource]] = {}
    for one in opened:
        by_source.setdefault(one.source.name, []).append(one)
    absent = {one.name for one in opened if not one.data}
    whole = _mix(config.mix, by_source, absent)
    assert whole is not None
    return whole


def loader_of(config: Config, data: Dataset | Mix, **overrides: Any) -> Loader:
    with located(config.path):
        return Loader(data, **config.loader | overrides)


def samples_of(opened: OpenedSource) -> Dataset:
    """The dataset that a loader reads: each addition's, one after the other."""
    datasets: list[Any] = [view_of(opened.source, data) for data in opened.data]
    with located(opened.source.place):
        for function in map(maps.imported, opened.source.settings.get("map", ())):
            datasets = [dataset.map(function) for dataset in datasets]
        return reduce(extended, datasets)


def view_of(source: SourceConfig, data: Data) -> Dataset:
    settings = source.settings
    with located(source.place):
        if isinstance(data, Utterances):
            if "augment" not in settings:
                return data
            return data.augment(**source.arguments({"storage_options"}) | settings["augment"])
        if "seq_len" not in settings:
            raise ConfigError("The length of a sample is not set. Give seq_len, such as 2048.")
        arguments = source.arguments(keys.VIEWS[settings["view"]])
        return getattr(data, settings["view"])(settings["seq_len"], **arguments)


def load_tokenizer(name: str) -> Any:
    from shardfeed.prepare import _tokenizer  # only a config with a tokenizer needs it

    return _tokenizer.load_tokenizer(name)


def open_whole(source: SourceConfig, paths: list[str], tokenizers: dict[str, Any]) -> Data:
    """Some of a source's paths, filtered but not yet divided by `splits`."""
    settings, arguments = source.settings, source.arguments(keys.OPENING[source.kind])
    if "splits" in settings:
        arguments.pop("split", None)
    data: Data
    if source.kind == "tokens":
        data = tokens(paths, **arguments)
    else:
        if isinstance(name := arguments.get("tokenizer"), str):
            arguments["tokenizer"] = tokenizers[name] = tokenizers.get(name) or load_tokenizer(name)
        data = utterances(paths, **arguments)
    return data.where(settings["where"]) if "where" in settings else data


def split_shares(source: SourceConfig, data: Data) -> Mapping[str, Data]:
    """All the parts that the source's `splits` make of some data."""
    return data.split(**_split_arguments(source, data))


def _split_arguments(source: SourceConfig, data: Data) -> Settings:
    shares = source.settings["splits"]
    by = {"by": source.settings["split_by"]} if "split_by" in source.settings else {}
    if "by" in shares and (by or isinstance(data, Corpus)):
        raise ConfigError("A split cannot be called 'by'. To cut between files, set split_by.")
    return {**by, **shares}


def _open_source(
    config: Config, source: SourceConfig, tokenizers: dict[str, Any]
) -> list[OpenedSource]:
    if source.missing:
        raise source.missing
    wholes = [open_whole(source, source.paths, tokenizers)]
    for paths in source.additions:
        try:
            wholes.append(open_whole(source, paths, tokenizers))
        except MissingSplit:  # new shards seldom come with held-out ones
            if not source.held_out:
                raise
    data = wholes
    if "splits" in source.settings:
        divided = [split_shares(source, wholes[0])]  # refuses empty shares, which name no split
        split = source.settings["split"]
        divided += (_split_addition(source, whole) for whole in wholes[1:])
        data = [parts[split] for parts in divided if split in parts]
    if "by" not in source.settings:
        return [OpenedSource(source.name, source, data, data)]

    # A value that the weights name may have no utterance in a small held-out split.
    is_weighed = config.named or config.mix.arguments.keys() & {"weights", "schedule", "max_passes"}
    values = _by(source, wholes) if source.held_out and is_weighed else {}
    prefix = f"{source.name}/" if config.named else ""
    found = _by(source, data)
    parts = {value: found.get(value, []) for value in values or found}
    return [OpenedSource(prefix + value, source, own, data) for value, own in parts.items()]


def _split_addition(source: SourceConfig, data: Data) -> Mapping[str, Data]:
    """As `split_shares`, for added data, which may be too little to give each part some."""
    if isinstance(data, Utterances):
        return split_addition(data, _split_arguments(source, data))
    try:
        return split_shares(source, data)
    except ConfigError:  # the shares suited the source's own data, so a part is empty
        largest = max(source.settings["splits"], key=source.settings["splits"].get)
        warn(f"{data!r} is too small to split, so all of it extends the split {largest!r}.")
        return {largest: data}


def _by(source: SourceConfig, datasets: list[Any]) -> dict[str, list[Data]]:
    parts: dict[str, list[Data]] = {}
    for speech in datasets:
        for value, part in speech.by(source.settings["by"]).items():
            parts.setdefault(value, []).append(part)
    return parts


def _mix(
    config: MixConfig, opened: Mapping[str, list[OpenedSource]], absent: set[str]
) -> Mix | None:
    """None if all its sources are `absent`. The group's name is then added to them."""
    members: list[tuple[str, Dataset | Mix | None]] = []
    for name, member in config.members.items():
        if isinstance(member, MixConfig):
            members.append((name, _mix(member, opened, absent)))
            continue
        for one in opened[member.name]:
            own_name = one.name.removeprefix(config.prefix)
            members.append((own_name, samples_of(one) if one.data else None))
    datasets = {name: dataset for name, dataset in members if dataset is not None}
    if not datasets:
        absent.add(config.prefix[:-1])
        return None
    with located(config.place):
        if len(dict(members)) < len(members):
            raise ConfigError("Two sources have one name once by has divided them. Rename one.")
        names = [name for name, _ in members]
        arguments = _without(absent, config, names, set(datasets)) if absent else config.arguments
        return mix(datasets, **arguments)


def _without(absent: set[str], config: MixConfig, names: list[str], kept: set[str]) -> Settings:
    """A mix's arguments, less all that they say of the sources that are left out."""

    def is_absent(name: str) -> bool:
        full = config.prefix + name
        return name not in kept and any(full == one or full.startswith(f"{one}/") for one in absent)

    def pruned(given: Any) -> Any:
        if isinstance(given, list | tuple) and len(given) == len(names):
            given = dict(zip(names, given, strict=True))
        if isinstance(given, Mapping):
            return {name: value for name, value in given.items() if not is_absent(name)}
        return given

    arguments = dict(config.arguments)
    for key in arguments.keys() & {"weights", "max_passes"}:
        arguments[key] = pruned(arguments[key])
    if "schedule" in arguments:
        changes = {at: pruned(given) for at, given in arguments["schedule"].items()}
        arguments["schedule"] = {
            at: weights
            for at, weights in changes.items()
            if not isinstance(weights, dict) or any(weights.values())
        }
    return arguments
