"""From a config and its overrides to the settings of each source, of the mix and of the loader."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from shardfeed._checks import one_of
from shardfeed._errors import ConfigError
from shardfeed.config import keys, values
from shardfeed.config.document import read_document
from shardfeed.config.values import Origin
from shardfeed.formats.splits import VALIDATION
from shardfeed.storage.paths import Path, resolve

Settings = dict[str, Any]

_USUAL_MISTAKES = {
    "path": "Name the data with `tokens: PATH` or `utterances: PATH`.",
    "paths": "Name the data with `tokens: PATH` or `utterances: PATH`.",
    "manifest": "Name it with `utterances: PATH`.",
    "loader": "The loader's keys, such as batch_size, stand at the top.",
    "mix": "The mix's keys, such as sources and temperature, stand at the top.",
}


class Source(NamedTuple):
    kind: str  # "tokens" or "utterances"
    paths: list[str]
    settings: Settings  # `split` stays only if it picks among `splits`, or among files by name
    splits: dict[str, list[str]]  # the paths of each that has a share or paths of its own
    place: str  # for messages

    def arguments(self, names: Mapping[str, object]) -> Settings:
        return {key: value for key, value in self.settings.items() if key in names}


class Config(NamedTuple):
    """Settings whose keys are known to fit. No data has been looked at."""

    path: str  # safe to show; empty if there is no file
    sources: dict[str, Source]
    named: bool  # whether the sources have names of their own, and so always make a mix
    mix: Settings
    loader: Settings


def read_config(path: Path, overrides: Mapping[str, Any]) -> Config:
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"Expected the path of a YAML file, not a {type(path).__name__}.")
    options = _typed(overrides, keys.TOP, Origin(), "").get("storage_options")
    store, whole = resolve(path, options)
    file = store.stat(whole)
    if file is None:
        raise ConfigError(f"There is no file {whole}. Give the path of a YAML config.")
    # A URL as it was typed: its login serves for the data beside it too.
    typed = os.fspath(path)
    origin = Origin(typed if "://" in whole and "://" in typed else whole)
    return _config(read_document(file), origin, whole, overrides)


def config_of(settings: Mapping[str, Any]) -> Config:
    """A config with no file behind it."""
    return _config({}, Origin(), "", settings)


@contextmanager
def located(place: str) -> Iterator[None]:
    """Say in which config, and where in it, a `ConfigError` arose."""
    try:
        yield
    except ConfigError as error:
        if not place:
            raise
        raise ConfigError(f"{place}: {str(error).rstrip('.')}.") from error.__cause__


def _config(document: Settings, origin: Origin, path: str, given: Mapping[str, Any]) -> Config:
    overrides = _typed(given, keys.TOP, Origin(), "")
    replaced = set(overrides)
    if replaced & {"sources", *keys.KINDS}:
        replaced |= {"sources", *keys.KINDS}
    if "weights" in replaced:
        replaced.add("weight")
    top = _present(_typed(document, keys.TOP, origin, path, replaced) | overrides)

    with located(path):
        if len(top.keys() & {"sources", *keys.KINDS}) != 1:
            raise ConfigError("Name the data with exactly one of tokens, utterances and sources.")
    listed: dict[str, Settings] = {"default": {}}
    if "sources" in overrides:
        listed = _sources(top["sources"], Origin(), "", set(overrides) - {"weights"})
    elif "sources" in top:
        listed = _sources(top["sources"], origin, path, replaced - {"sources", *keys.KINDS})

    shared = {key: value for key, value in top.items() if key in keys.SOURCE}
    sources, unused = {}, set(shared)
    for name, own in listed.items():
        place = _place(path, f"source {name!r}" if "sources" in top else "")
        with located(place):
            sources[name], suitable = _source(own, shared, place)
        unused -= suitable
    with located(path):
        for key in sorted(unused):
            raise _unsuitable(key)
        mix = {key: value for key, value in top.items() if key in keys.MIX}
        mix |= _own_weights(sources, mix)
    loader = {key: value for key, value in top.items() if key in keys.LOADER}
    return Config(path, sources, "sources" in top, mix, loader)


def _typed(
    given: Mapping[str, Any],
    known: keys.Keys,
    origin: Origin,
    path: str,
    replaced: set[str] | frozenset[str] = frozenset(),
) -> Settings:
    """Each value as its key reads it. Those that are `replaced` are left out unread."""
    typed = {}
    for written, value in given.items():
        place = _place(path, f"line {written.line}" if hasattr(written, "line") else "")
        with located(place):
            key = _known(str(written), known)
            if key == "split" and values.is_shares(value):
                key = "splits"
            if key in typed:
                raise ConfigError("The shares are given twice, by split and by splits. Keep one.")
        if key not in replaced:
            with located(_place(place, key)):
                typed[key] = None if value is None else known[key](value, origin)
    return typed


def _known(key: str, known: keys.Keys) -> str:
    if key not in known:
        elsewhere = "at the top" if key in keys.TOP else "in a source"
        if key in keys.TOP | keys.SOURCE:
            hint = " Did you mean 'weights'?" if key == "weight" else ""
            raise ConfigError(f"The key {key!r} belongs {elsewhere}.{hint}")
        if key in _USUAL_MISTAKES:
            raise ConfigError(f"Unknown key {key!r}. {_USUAL_MISTAKES[key]}")
        if (lowered := re.sub(r"[-\s]", "_", key.lower())) in known:
            raise ConfigError(f"Unknown key {key!r}. Did you mean {lowered!r}?")
    return one_of("key", key, known)


def _sources(given: Any, origin: Origin, path: str, replaced: set[str]) -> dict[str, Settings]:
    with located(_place(path, "sources")):
        if not isinstance(given, Mapping):
            given = _blend(given)
        if not given:
            raise ConfigError("there are none")
    return {
        str(name): _typed(
            own if isinstance(own, Mapping) else {"tokens": own},
            keys.SOURCE,
            origin,
            path,
            replaced,
        )
        for name, own in given.items()
    }


def _blend(given: Any) -> dict[str, Settings]:
    """Megatron's `30 a 70 b`, or its `a b`, as one string or a list."""
    try:
        items = shlex.split(given) if isinstance(given, str) else given
    except ValueError:
        raise ConfigError("a quote is not closed") from None
    if not isinstance(items, list | tuple) or any(isinstance(i, dict | list | None) for i in items):
        raise ConfigError(
            "expected sources by name, such as {web: {tokens: web/}}, or a blend such as "
            "`30 web 70 code`"
        )
    weights: list[Any] = [None] * len(items)
    if any(map(values.is_number, items)):
        weights, items = list(items[::2]), items[1::2]
        if len(weights) != len(items) or not all(map(values.is_number, weights)):
            raise ConfigError("a blend has a weight before every path, as in `30 web 70 code`")
    paths = [os.fspath(item) if isinstance(item, os.PathLike) else str(item) for item in items]
    rows = zip(_names(paths), paths, weights, strict=True)
    return {name: {"tokens": path, "weight": weight} for name, path, weight in rows}


def _names(paths: list[str]) -> list[str]:
    """The shortest end of each path that no other has, so that names outlast a move of the data.

    A source's order hangs on its name, so this never changes.
    """
    bare = [re.sub(r"^\w+://(.*@)?|\?[\w-]+=.*", "", path) for path in paths]  # without secrets
    bare = [re.sub(r"\.(bin|idx)$", "", path) for path in bare]
    parts = [[part for part in path.split("/") if part not in ("", ".")] or ["."] for path in bare]
    ends = [["/".join(own[-n:]) for n in range(1, len(own) + 1)] for own in parts]
    counts = Counter(end for own in ends for end in own)
    names = [next((end for end in own if counts[end] == 1), own[-1]) for own in ends]
    for name, count in Counter(names).items():
        if count > 1:
            raise ConfigError(f"{name} is listed twice. List it once, with both weights added")
    return names


def _source(own: Settings, shared: Settings, place: str) -> tuple[Source, set[str]]:
    """A source with the shared settings that suit it, and the keys that do."""
    settings = _present(shared | own)
    kinds = [kind for kind in keys.KINDS if kind in settings]
    if len(kinds) != 1:
        raise ConfigError("Name its data with either `tokens: PATH` or `utterances: PATH`.")
    kind = kinds[0]
    suitable = {kind, *keys.OF_KIND[kind]}
    if kind == "tokens":
        settings["view"] = one_of("view", settings.get("view", "windows"), keys.VIEWS)
        suitable |= keys.VIEWS[settings["view"]].keys()
    if "splits" not in settings:
        suitable.discard("split_by")
    for key in sorted(_present(own).keys() - suitable):
        raise _unsuitable(key)
    settings = {key: value for key, value in settings.items() if key in suitable}

    paths = settings.pop(kind)
    splits = {name: paths for name, share in settings.get("splits", {}).items() if share}
    if isinstance(paths, dict):
        splits, paths = paths, paths[_split(settings.pop("split", "train"), paths)]
        if settings.pop("splits", None) and "splits" in own:
            raise ConfigError("It has a path for each split, so it takes no shares. Remove splits.")
    elif "splits" in settings:
        settings["split"] = _split(settings.get("split", "train"), settings["splits"])
    elif "split" in settings and kind == "utterances":
        raise ConfigError(
            f"There is no split {settings['split']!r}. Divide the utterances with `splits: 98,2`, "
            "or name a manifest for each, as in `utterances: {train: a.parquet, val: b.parquet}`."
        )
    return Source(kind, paths, settings, splits, place), suitable


def _split(asked: object, known: Mapping[str, object]) -> str:
    if asked in VALIDATION and asked not in known:
        asked = next((name for name in VALIDATION if name in known), asked)
    return one_of("split", asked, known)


def _unsuitable(key: str) -> ConfigError:
    if key == "split_by":
        return ConfigError("split_by needs shares of tokens to cut by, such as `splits: 98,2`.")
    if views := [view for view, own in keys.VIEWS.items() if key in own]:
        return ConfigError(f"{key} is for the view {' or '.join(views)}. Set view, or remove it.")
    kind = next(kind for kind, own in keys.OF_KIND.items() if key in own)
    return ConfigError(f"{key} is for {kind} only. Remove it.")


def _own_weights(sources: Mapping[str, Source], mix: Settings) -> Settings:
    weights = {name: source.settings.get("weight") for name, source in sources.items()}
    if not _present(weights):
        return {}
    if "weights" in mix:
        raise ConfigError("Give either a weight in each source or weights at the top, not both.")
    for name, source in sources.items():
        if "by" in source.settings:
            raise ConfigError(f"by divides {name!r}, so weigh its parts with weights at the top.")
        if weights[name] is None:
            raise ConfigError(f"The source {name!r} has no weight. Give one to all, or to none.")
    return {"weights": weights}


def _present(settings: Mapping[str, Any]) -> Settings:
    return {key: value for key, value in settings.items() if value is not None}


def _place(*parts: str) -> str:
    return ", ".join(filter(None, parts))
