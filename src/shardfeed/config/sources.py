"""The settings of one source: which keys suit it, and which of its paths the split picks."""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from shardfeed._checks import one_of
from shardfeed._errors import ConfigError
from shardfeed.config import keys
from shardfeed.formats.splits import SPLITS, VALIDATION, MissingSplit

Settings = dict[str, Any]


class SourceConfig(NamedTuple):
    """A source as the config describes it. None of its data has been looked at."""

    name: str  # with its groups, as in "code/py"
    kind: str  # "tokens" or "utterances"
    paths: list[str]
    additions: list[list[str]]  # the paths of each entry of `extended`
    settings: Settings  # `split` stays only if it picks among `splits`, or among files by name
    splits: dict[str, list[str]]  # the paths of each split that has a share or paths of its own
    held_out: str | None  # the held-out split that is asked of all sources, such as "val"
    missing: MissingSplit | None  # set if the config itself shows that it lacks that split
    place: str  # for messages

    def arguments(self, names: Container[str]) -> Settings:
        return {key: value for key, value in self.settings.items() if key in names}

    def without(self, key: str) -> "SourceConfig":
        return self._replace(settings={k: v for k, v in self.settings.items() if k != key})


def read_source(
    name: str, own: Settings, shared: Settings, place: str
) -> tuple[SourceConfig, set[str]]:
    """A source with the shared settings that suit it, and the keys that suit it."""
    settings = present(shared | own)
    kinds = [kind for kind in keys.KINDS if kind in settings]
    if len(kinds) != 1:
        raise ConfigError("Name its data with either `tokens: PATH` or `utterances: PATH`.")
    kind = kinds[0]
    suitable = _suitable_keys(kind, settings)
    for key in sorted(present(own).keys() - suitable):
        raise unsuitable(key)
    settings = {key: value for key, value in settings.items() if key in suitable}
    _move_by_out_of_shares(settings)

    paths, additions = settings.pop(kind), settings.pop("extended", [])
    if isinstance(paths, dict) and settings.pop("splits", None) and "splits" in own:
        raise ConfigError("It has a path for each split, so it takes no shares. Remove splits.")
    splits = {name: paths for name, share in settings.get("splits", {}).items() if share}
    splits = paths if isinstance(paths, dict) else splits
    asked = settings.get("split")
    held_out = asked if "split" not in own and is_held_out(asked) else None
    try:
        paths, additions = _paths_of_split(kind, settings, paths, additions)
    except MissingSplit as error:
        if not held_out:
            raise
        return SourceConfig(name, kind, [], [], settings, splits, held_out, error, place), suitable
    source = SourceConfig(name, kind, paths, additions, settings, splits, held_out, None, place)
    return source, suitable


def is_held_out(split: object) -> bool:
    return split != "train" and split in (*SPLITS, *VALIDATION)


def unsuitable(key: str) -> ConfigError:
    if key == "split_by":
        return ConfigError("split_by needs shares to cut by, such as `splits: 98,2`.")
    if views := [view for view, own in keys.VIEWS.items() if key in own]:
        return ConfigError(f"{key} is for the view {' or '.join(views)}. Set view, or remove it.")
    kind = next(kind for kind, own in keys.OF_KIND.items() if key in own)
    return ConfigError(f"{key} is for {kind} only. Remove it.")


def present(settings: Mapping[str, Any]) -> Settings:
    return {key: value for key, value in settings.items() if value is not None}


def _suitable_keys(kind: str, settings: Settings) -> set[str]:
    suitable = {kind, *keys.OF_KIND[kind]}
    if kind == "tokens":
        settings["view"] = one_of("view", settings.get("view", "windows"), keys.VIEWS)
        suitable |= keys.VIEWS[settings["view"]].keys()
    return suitable if "splits" in settings else suitable - {"split_by"}


def _move_by_out_of_shares(settings: Settings) -> None:
    """`splits: {by: speaker, train: 98, val: 2}` is how the call reads in Python."""
    shares = settings.get("splits", {})
    if isinstance(by := shares.get("by"), str):
        if settings.setdefault("split_by", by) != by:
            raise ConfigError("Both split_by and the `by` in splits are given. Keep one.")
        settings["splits"] = {name: share for name, share in shares.items() if name != "by"}


def _paths_of_split(
    kind: str, settings: Settings, paths: Any, additions: list[Any]
) -> tuple[list[str], list[list[str]]]:
    """The paths and additions to open. `settings` keeps `split` only if opening must apply it."""
    if any(isinstance(more, dict) != isinstance(paths, dict) for more in additions):
        raise ConfigError(
            f"Either {kind} and every entry of extended have a path for each split, as in "
            "`extended: [{train: new/}]`, or none has."
        )
    if isinstance(paths, dict):
        split = _known_split(settings.pop("split", "train"), paths)
        for name in {name for more in additions for name in more}:
            one_of("split in extended:", name, paths)
        return paths[split], [more[split] for more in additions if split in more]
    if shares := settings.get("splits"):
        split = settings["split"] = _known_split(settings.get("split", "train"), shares)
        if not shares[split]:
            raise MissingSplit(
                f"The split {split!r} has a share of 0. Raise it, or choose another."
            )
    elif "split" in settings and kind == "utterances":
        raise MissingSplit(
            f"There is no split {settings['split']!r}. Divide the utterances with `splits: 98,2`, "
            "or name a manifest for each, as in `utterances: {train: a.parquet, val: b.parquet}`."
        )
    return paths, additions


def _known_split(asked: object, known: Mapping[str, object]) -> str:
    if asked in VALIDATION and asked not in known:
        asked = next((name for name in VALIDATION if name in known), asked)
    try:
        return one_of("split", asked, known)
    except ConfigError as error:
        raise MissingSplit(str(error)) from None
