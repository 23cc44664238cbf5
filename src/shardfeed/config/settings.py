"""From a config and its overrides to the settings of each source, of the mix and of the loader."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from shardfeed._checks import flag, one_of
from shardfeed._errors import ConfigError
from shardfeed.config import keys, values
from shardfeed.config.document import read_document
from shardfeed.config.values import ValueOrigin
from shardfeed.discovery.splits import MissingSplit, is_held_out, split_name
from shardfeed.storage.paths import Path, resolve

Settings = dict[str, Any]

# The keys that a held-out split is read without.
_OF_TRAINING = (*keys.MIX, "augment", "exclude", "pack", "global_batch_size")
_OF_SHARES = {"split_by", "split_from"}
_DATA_KEYS = {"sources", *keys.OPENERS}
_NAMING = ", ".join(keys.OPENERS)
_USUAL_MISTAKES = {
    "path": "Name the data with `tokens: PATH` or `utterances: PATH`.",
    "paths": "Name the data with `tokens: PATH` or `utterances: PATH`.",
    "manifest": "Name it with `utterances: PATH`.",
    "loader": "The loader's keys, such as batch_size, stand at the top.",
    "mix": "The mix's keys, such as sources and temperature, stand at the top.",
    "groups": "A group is a source that has `sources` of its own.",
    "filter": "Write the condition as `where: score >= 3`.",
    "num_workers": "Did you mean 'workers'? Only a config with a map needs any.",
}


class SourceConfig(NamedTuple):
    """A source as the config describes it. None of its data has been looked at."""

    name: str  # with its groups, as in "code/py"
    opener: str  # the key that names its data, such as "tokens" or "chats"
    paths: list[str]
    additions: list[list[str]]  # the paths of each entry of `extended`
    settings: Settings
    splits: dict[str, list[str]]  # the paths of each split that has a share or paths of its own
    held_out: str | None  # the held-out split that is asked of all sources, such as "val"
    missing: MissingSplit | None  # set if the config itself shows that it lacks its split
    place: str  # for messages

    @property
    def kind(self) -> str:
        """What its data is, once it is open: "tokens" or "utterances"."""
        return self.opener if self.opener in keys.KINDS else "tokens"

    @property
    def opening(self) -> Settings:
        """The opener's arguments. Where the config defines splits, `split` names one of those."""
        arguments = self.arguments(keys.OPENING[self.opener])
        if self.splits:
            arguments["split"] = self.settings.get("split_from")
        return present(arguments)

    @property
    def shares(self) -> Settings:
        """The arguments of the method `split`."""
        by = {"by": self.settings["split_by"]} if "split_by" in self.settings else {}
        return by | self.settings["splits"]

    def arguments(self, names: Container[str]) -> Settings:
        return {key: value for key, value in self.settings.items() if key in names}

    def in_split(self, split: str) -> "SourceConfig":
        return self._replace(settings=self.settings | {"split": split})


class MixConfig(NamedTuple):
    """The config's mix, or one of its groups."""

    prefix: str  # of its members' full names: "" at the top, or "code/"
    members: dict[str, Any]  # a `SourceConfig` or a `MixConfig` by name
    arguments: Settings  # of `sf.mix`
    place: str  # for messages

    def sources(self) -> Iterator[SourceConfig]:
        for member in self.members.values():
            yield from member.sources() if isinstance(member, MixConfig) else [member]


class Config(NamedTuple):
    """Settings whose keys are known to fit. No data has been looked at."""

    path: str  # safe to show; empty if there is no file
    sources: dict[str, SourceConfig]  # those of groups too, by full name
    named: bool  # whether the sources have names of their own, and so always make a mix
    mix: MixConfig
    loader: Settings
    evaluate: bool | None  # as it was given


def read_config(path: Path, overrides: Mapping[str, Any]) -> Config:
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"Expected the path of a YAML file, not a {type(path).__name__}.")
    options = _Reader().typed(overrides, keys.AT_TOP).get("storage_options")
    store, shown = resolve(path, options)
    file = store.stat(shown)
    if file is None:
        raise ConfigError(f"There is no file {shown}. Give the path of a YAML config.")
    # A URL as it was typed: its login serves for the data beside it too.
    typed = os.fspath(path)
    origin = ValueOrigin(typed if "://" in shown and "://" in typed else shown)
    return _config(read_document(file), origin, shown, overrides)


def config_of(settings: Mapping[str, Any]) -> Config:
    """A config with no file behind it."""
    return _config({}, ValueOrigin(), "", settings)


@contextmanager
def located(place: str) -> Iterator[None]:
    """Say in which config, and where in it, a `ConfigError` arose."""
    try:
        yield
    except ConfigError as error:
        if not place:
            raise
        raise type(error)(f"{place}: {str(error).rstrip('.')}.") from error.__cause__


def unsuitable(key: str) -> ConfigError:
    if key in _OF_SHARES:
        return ConfigError(f"{key} needs shares to cut by, such as `splits: 98,2`.")
    if views := [view for view, own in keys.VIEWS.items() if key in own]:
        return ConfigError(f"{key} is for the view {' or '.join(views)}. Set view, or remove it.")
    kinds = [kind for kind in keys.OPENERS if key in keys.OF_KIND[kind]]
    return ConfigError(f"{key} is for {' or '.join(kinds)} only. Remove it.")


def present(settings: Mapping[str, Any]) -> Settings:
    return {key: value for key, value in settings.items() if value is not None}


def _config(document: Settings, origin: ValueOrigin, path: str, given: Mapping[str, Any]) -> Config:
    """A held-out split is read whole, in order and as it is, unless a keyword says otherwise."""
    config = _as_written(document, origin, path, given)
    sources = config.sources.values()
    if config.mix.arguments.get("method") == "megatron":
        for source in sources:
            with located(source.place):
                _check_megatron_cut(source)
    evaluate = config.evaluate
    if evaluate is None:
        evaluate = all(is_held_out(str(source.settings.get("split"))) for source in sources)
    if not flag("evaluate", evaluate):
        return config
    plain = dict.fromkeys(_OF_TRAINING) | {"shuffle": False, "drop_last": False}
    if isinstance(ramp := config.loader.get("batch_size"), Mapping) and ramp:
        plain["batch_size"] = max(ramp.values())
    return _as_written(document, origin, path, plain | dict(given))


def _check_megatron_cut(source: SourceConfig) -> None:
    if source.kind == "tokens" and source.settings.keys() & {"splits", "split_by"} == {"splits"}:
        raise ConfigError(
            "Megatron's --split counts sequences and splits counts tokens, so they hold out "
            'different documents. Pass split_by="megatron" for the first, or split_by="document" '
            "for the second, which runs that began under shardfeed 0.1 have."
        )


def _as_written(
    document: Settings, origin: ValueOrigin, path: str, given: Mapping[str, Any]
) -> Config:
    overrides = _Reader().typed(given, keys.AT_TOP)
    replaced = set(overrides) | (_DATA_KEYS if overrides.keys() & _DATA_KEYS else set())
    top = present(_Reader(origin, path, replaced).typed(document, keys.AT_TOP) | overrides)
    with located(path):
        if len(top.keys() & _DATA_KEYS) != 1:
            raise ConfigError(f"Name the data with exactly one of {_NAMING} and sources.")

    # Weights replace only the top's, as a group weighs other sources. None removes all.
    replaced = (
        overrides.keys() - _DATA_KEYS - (present(overrides).keys() & {"weights", "temperature"})
    )
    if "sources" in overrides:
        reader = _Reader(ValueOrigin(), path, replaced - {"weights"})
    else:
        reader = _Reader(origin, path, replaced | ({"weight"} if "weights" in replaced else set()))
    weighed = "weights" in overrides and "sources" not in overrides
    mix, _ = reader.mix("", top, {}, ignore_own_weights=weighed)

    sources = {source.name: source for source in mix.sources()}
    with located(path):
        if len(sources) < len(list(mix.sources())):
            raise ConfigError("A source has the name group/source of another. Rename one.")
    loader = {key: value for key, value in top.items() if key in keys.LOADER}
    return Config(path, sources, "sources" in top, mix, loader, top.get("evaluate"))


class _Reader(NamedTuple):
    """Reads the mappings of one config. Keys that an override has `replaced` are left unread."""

    origin: ValueOrigin = ValueOrigin()
    path: str = ""
    replaced: Container[str] = ()

    def typed(self, given: Mapping[str, Any], known: keys.Keys) -> Settings:
        """Each value as its key reads it."""
        typed = {}
        for written, value in given.items():
            place = self._place(f"line {written.line}" if hasattr(written, "line") else "")
            with located(place):
                key = _known(str(written), known)
                if key == "split" and values.is_shares(value):
                    key = "splits"
                if key in typed:
                    raise ConfigError("The shares are given twice, by split and splits. Keep one.")
            if key not in self.replaced:
                with located(", ".join(filter(None, [place, key]))):
                    typed[key] = None if value is None else known[key].read(value, self.origin)
        return typed

    def mix(
        self, prefix: str, own: Settings, inherited: Settings, ignore_own_weights: bool = False
    ) -> tuple[MixConfig, set[str]]:
        """The top or a group, and the keys that suit some source in it."""
        place = self._place(f"group {prefix[:-1]!r}" if prefix else "")
        shared = {k: value for k, value in own.items() if k in keys.IN_SOURCE and k != "weight"}
        listed = self._members(own["sources"], place) if "sources" in own else {"default": {}}
        unit = {"unit": own.get("unit", inherited.get("unit"))}  # a group inherits it too
        members: dict[str, Any] = {}
        used: set[str] = set()
        for name, settings in listed.items():
            if ignore_own_weights:
                settings.pop("weight", None)
            if "sources" in settings:
                members[name], suitable = self.mix(
                    f"{prefix}{name}/", settings, inherited | shared | unit
                )
            else:
                where = self._place(f"source {prefix + name!r}" if "sources" in own else "")
                with located(where):
                    source = _source(prefix + name, settings, inherited | shared, where)
                members[name], suitable = source
            used |= suitable
        with located(place):
            for key in sorted(
                present(shared).keys() - used - (set() if prefix else {*keys.LOADER})
            ):
                raise unsuitable(key)
            if "extended" in shared and "sources" in own:
                raise ConfigError("extended adds data to one source. Move it into that source.")
            _check_shared_exclusion(shared.get("exclude"), MixConfig(prefix, members, {}, place))
            arguments = {
                key: value for key, value in present(own | unit).items() if key in keys.MIX
            }
            arguments |= _own_weights(listed, members, arguments)
        return MixConfig(prefix, members, arguments, place), used

    def _members(self, given: Any, place: str) -> dict[str, Settings]:
        with located(", ".join(filter(None, [place, "sources"]))):
            if given is not None and not isinstance(given, Mapping):
                given = _blend(given)
            if not given:
                raise ConfigError("there are none")
        listed = {
            str(n): own if isinstance(own, Mapping) else {"tokens": own} for n, own in given.items()
        }
        return {
            name: self.typed(own, keys.IN_GROUP if "sources" in own else keys.IN_SOURCE)
            for name, own in listed.items()
        }

    def _place(self, part: str) -> str:
        return ", ".join(filter(None, [self.path, part]))


def _known(key: str, known: keys.Keys) -> str:
    if key not in known:
        if key in keys.AT_TOP | keys.IN_SOURCE:
            elsewhere = "at the top" if key not in keys.IN_SOURCE else "in a source"
            hint = " Did you mean 'weights'?" if key == "weight" else ""
            raise ConfigError(f"The key {key!r} belongs {elsewhere}.{hint}")
        if key in keys.AUGMENT:
            raise ConfigError(f"The key {key!r} belongs in `augment: {{{key}: ...}}`.")
        if key in _USUAL_MISTAKES:
            raise ConfigError(f"Unknown key {key!r}. {_USUAL_MISTAKES[key]}")
        if (lowered := re.sub(r"[-\s]", "_", key.lower())) in known:
            raise ConfigError(f"Unknown key {key!r}. Did you mean {lowered!r}?")
    return one_of("key", key, known)


def _check_shared_exclusion(which: Any, mix: MixConfig) -> None:
    """A condition or an utterance's id means the same in every source. A number does not."""
    if which is None or isinstance(which, str):
        return
    tokens = (source for source in mix.sources() if source.kind == "tokens")
    names = [source.name for source in tokens if source.settings.get("exclude") is which]
    if len(names) > 1:
        raise ConfigError(
            f"exclude would hide the documents with these numbers in both {names[0]!r} and "
            f"{names[1]!r}, which each number their own. Move it into the source that is meant."
        )


def _own_weights(
    listed: Mapping[str, Settings], members: Mapping[str, Any], arguments: Settings
) -> Settings:
    """The `weights` that the members' own `weight` keys make, if they have any."""
    weights = {name: settings.get("weight") for name, settings in listed.items()}
    if not present(weights):
        return {}
    if "weights" in arguments:
        raise ConfigError(
            "Give either a weight in each source or weights beside sources, not both."
        )
    for name, member in members.items():
        if isinstance(member, SourceConfig) and "by" in member.settings:
            raise ConfigError(
                f"by divides {name!r}, so weigh its parts with weights beside sources."
            )
        if weights[name] is None:
            raise ConfigError(f"The source {name!r} has no weight. Give one to all, or to none.")
    return {"weights": weights}


def _source(
    name: str, own: Settings, shared: Settings, place: str
) -> tuple[SourceConfig, set[str]]:
    """A source with the shared settings that suit it, and the keys that suit it."""
    settings = present(shared | own)
    kinds = [kind for kind in keys.OPENERS if kind in settings]
    if len(kinds) != 1:
        raise ConfigError(f"Name its data with one of {_NAMING}, as in `tokens: PATH`.")
    kind = kinds[0]
    suitable = {kind, *keys.OF_KIND[kind]} - (set() if "splits" in settings else _OF_SHARES)
    if "view" in suitable:
        view = settings.get("view")
        for one in ("windows", "pack") if view is None else [one_of("view", view, keys.VIEWS)]:
            suitable |= keys.VIEWS[one].keys()
    for key in sorted(present(own).keys() - suitable):
        raise unsuitable(key)
    settings = {key: value for key, value in settings.items() if key in suitable}
    if "by" in settings.get("splits", ()):  # as the call reads in Python
        shares = settings["splits"] = dict(settings["splits"])
        if settings.setdefault("split_by", shares["by"]) != shares.pop("by"):
            raise ConfigError("Both split_by and the `by` in splits are given. Keep one.")

    paths, additions = settings.pop(kind), settings.pop("extended", [])
    if isinstance(paths, dict) and settings.pop("splits", None) and "splits" in own:
        raise ConfigError("It has a path for each split, so it takes no shares. Remove splits.")
    splits = {name: paths for name, share in settings.get("splits", {}).items() if share}
    splits = paths if isinstance(paths, dict) else splits
    asked, missing = settings.get("split"), None
    held_out = asked if "split" not in own and is_held_out(str(asked)) else None
    try:
        paths, additions = _paths_of_split(kind, settings, paths, additions)
    except MissingSplit as error:
        paths, additions, missing = [], [], error
    source = SourceConfig(name, kind, paths, additions, settings, splits, held_out, missing, place)
    return source, suitable


def _paths_of_split(
    kind: str, settings: Settings, paths: Any, additions: list[Any]
) -> tuple[list[str], list[list[str]]]:
    """The paths and additions to open. If the config defines splits, `split` is set to one."""
    if any(isinstance(more, dict) != isinstance(paths, dict) for more in additions):
        raise ConfigError(
            f"Either {kind} and every entry of extended have a path for each split, as in "
            "`extended: [{train: new/}]`, or none has."
        )
    if isinstance(paths, dict):
        split = settings["split"] = _known_split(settings.get("split", "train"), paths)
        for name in {name for more in additions for name in more}:
            one_of("split in extended:", name, paths)
        return paths[split], [more[split] for more in additions if split in more]
    if shares := settings.get("splits"):
        split = settings["split"] = _known_split(settings.get("split", "train"), shares)
        if not shares[split]:
            raise MissingSplit(
                f"The split {split!r} has a share of 0. Raise it, or choose another."
            )
    return paths, additions


def _known_split(asked: object, known: Mapping[str, object]) -> str:
    if asked not in known:
        asked = next((name for name in known if split_name(name) == split_name(str(asked))), asked)
    try:
        return one_of("split", asked, known)
    except ConfigError as error:
        raise MissingSplit(str(error)) from None


def _blend(given: Any) -> dict[str, dict[str, Any]]:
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
    rows = zip(_blend_names(paths), paths, weights, strict=True)
    return {name: {"tokens": path, "weight": weight} for name, path, weight in rows}


def _blend_names(paths: list[str]) -> list[str]:
    """The shortest end of each path that no other has, so that names outlast a move of the data.

    A source's order depends on its name, so this never changes.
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
