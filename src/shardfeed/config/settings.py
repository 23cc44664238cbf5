"""From a config and its overrides to the settings of each source, of the mix and of the loader."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from shardfeed._checks import one_of
from shardfeed._errors import ConfigError
from shardfeed.config import keys, values
from shardfeed.config.blends import read_blend
from shardfeed.config.document import read_document
from shardfeed.config.sources import Settings, SourceConfig, present, read_source, unsuitable
from shardfeed.config.values import ValueOrigin
from shardfeed.storage.paths import Path, resolve

_DATA_KEYS = {"sources", *keys.KINDS}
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
        raise ConfigError(f"{place}: {str(error).rstrip('.')}.") from error.__cause__


def _config(document: Settings, origin: ValueOrigin, path: str, given: Mapping[str, Any]) -> Config:
    overrides = _Reader().typed(given, keys.AT_TOP)
    replaced = set(overrides) | (_DATA_KEYS if overrides.keys() & _DATA_KEYS else set())
    top = present(_Reader(origin, path, replaced).typed(document, keys.AT_TOP) | overrides)
    with located(path):
        if len(top.keys() & _DATA_KEYS) != 1:
            raise ConfigError("Name the data with exactly one of tokens, utterances and sources.")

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
    if "max_passes" not in overrides and any(source.held_out for source in sources.values()):
        mix.arguments.pop("max_passes", None)  # held-out data could never fill the run's size
    loader = {key: value for key, value in top.items() if key in keys.LOADER}
    return Config(path, sources, "sources" in top, mix, loader)


class _Reader:
    """Reads the mappings of one config. Keys that an override has `replaced` are left unread."""

    def __init__(
        self, origin: ValueOrigin | None = None, path: str = "", replaced: set[str] | None = None
    ) -> None:
        self._origin = origin or ValueOrigin()
        self._path = path
        self._replaced = replaced or set()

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
            if key not in self._replaced:
                with located(", ".join(filter(None, [place, key]))):
                    typed[key] = None if value is None else known[key].read(value, self._origin)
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
                    source = read_source(prefix + name, settings, inherited | shared, where)
                members[name], suitable = source
            used |= suitable
        with located(place):
            for key in sorted(present(shared).keys() - used):
                raise unsuitable(key)
            if "extended" in shared and "sources" in own:
                raise ConfigError("extended adds data to one source. Move it into that source.")
            arguments = {
                key: value for key, value in present(own | unit).items() if key in keys.MIX
            }
            arguments |= _own_weights(listed, members, arguments)
        return MixConfig(prefix, members, arguments, place), used

    def _members(self, given: Any, place: str) -> dict[str, Settings]:
        with located(", ".join(filter(None, [place, "sources"]))):
            if given is not None and not isinstance(given, Mapping):
                given = read_blend(given)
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
        return ", ".join(filter(None, [self._path, part]))


def _known(key: str, known: keys.Keys) -> str:
    if key not in known:
        if key in keys.AT_TOP | keys.IN_SOURCE:
            elsewhere = "at the top" if key in keys.MIX | keys.LOADER else "in a source"
            hint = " Did you mean 'weights'?" if key == "weight" else ""
            raise ConfigError(f"The key {key!r} belongs {elsewhere}.{hint}")
        if key in keys.AUGMENT:
            raise ConfigError(f"The key {key!r} belongs in `augment: {{{key}: ...}}`.")
        if key in _USUAL_MISTAKES:
            raise ConfigError(f"Unknown key {key!r}. {_USUAL_MISTAKES[key]}")
        if (lowered := re.sub(r"[-\s]", "_", key.lower())) in known:
            raise ConfigError(f"Unknown key {key!r}. Did you mean {lowered!r}?")
    return one_of("key", key, known)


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
