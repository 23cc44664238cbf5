"""Finds all splits of a speech source, where `sf.utterances` would read only the one named."""

from shardfeed.config.settings import located
from shardfeed.config.sources import SourceConfig
from shardfeed.discovery import Source
from shardfeed.discovery.patterns import find
from shardfeed.discovery.splits import splits_named, splits_of
from shardfeed.formats.speech.opening import find_speech
from shardfeed.formats.speech.sources import Reading


def speech_sources(source: SourceConfig, path: str) -> list[Source]:
    """The manifests, tars and folders of all splits at a path."""
    return [*find_speech(path, _reading(source)).sources]


def named_splits(source: SourceConfig, paths: list[str]) -> dict[str, list[str]]:
    """Paths by the split in their names, as in train.tsv. It looks into folders."""
    paths = [part for path in paths for part in _parts(source, path)]
    splits: dict[str, list[str]] = {}
    for path, words in zip(paths, splits_of(paths), strict=True):
        splits.setdefault("/".join(words) or "others", []).append(path)
    return splits


def _parts(source: SourceConfig, path: str) -> list[str]:
    """What a folder of audio holds for each split; or the path itself, if it is not so divided."""
    found, *others = find(path, source.settings.get("storage_options"))
    parts: dict[str, None] = {}
    for one in speech_sources(source, path) if found.kind == "folder" and not others else ():
        names = one.path[len(found.path) :].split("/")
        depth = next((n for n, name in enumerate(names) if splits_named(name)), None)
        if depth is None:
            return [path]
        parts["/".join(names[: depth + 1])] = None
    address, mark, query = path.partition("?") if "://" in path else (path, "", "")
    return [address.rstrip("/") + part + mark + query for part in parts] or [path]


def _reading(source: SourceConfig) -> Reading:
    settings = source.settings
    with located(source.place):
        return Reading(
            columns=settings.get("columns", {}),
            root=settings.get("root"),
            options=settings.get("storage_options"),
            split="all",
        )
