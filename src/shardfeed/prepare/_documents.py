"""Finds the files that hold text or chats, and tells their formats."""

import json
import re
from collections.abc import Iterator, Sequence

from shardfeed._errors import DataError, some, warn
from shardfeed.formats.folders import files_named, listing, subfolders, training_split
from shardfeed.formats.splits import relative_paths, splits_of
from shardfeed.prepare._container_rows import listed_shards
from shardfeed.storage.files import File, Store
from shardfeed.storage.paths import Found
from shardfeed.tables import Table, open_table, suffix_of

_KINDS: dict[str, str] = {
    ".jsonl": "json",
    ".json": "json",
    ".ndjson": "json",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".csv": "csv",
    ".tsv": "csv",
    ".txt": "text",
}
# What the hub's tools leave beside the data.
_NOT_DATA = re.compile(
    r"(dataset_infos?|dataset_dict|state)\.json|(readme|licen[sc]e)(\..*)?", re.I
)
_CONTAINER = re.compile(r".*\.mds(\.\w+)?|chunk-[-\d]+(\.\w+)?\.bin")
_CACHED_MAP = re.compile(r"cache-[0-9a-f]+(_\d+_of_\d+)?\.arrow")  # the rows again, after a `map`


def text_files(inputs: Sequence[Found], out: str) -> list[File]:
    files, named = [], []
    for found in inputs:
        if found.kind != "folder":
            files += found.files
            named += [file.path for file in found.files]
            continue
        store, folder = found.store, found.path
        others: list[str] = []
        inside = list(_walk(store, folder, listing(store, folder) or [], out, others))
        if not inside:
            raise DataError(
                f"{folder} holds no {', '.join(_KINDS)} file, plain or compressed. Name other "
                "text files by a pattern, such as '**/*.md'."
            )
        if others:
            warn(
                f"Passing over {len(others):,} files of other kinds in {folder}, such as "
                f"{others[0]}. Name them by a pattern to read them as text."
            )
        files += training_split(folder, inside, str)
        named.append(folder)
    _warn_of_held_out(named)
    return files


def _warn_of_held_out(paths: Sequence[str]) -> None:
    """The shell may have expanded a pattern, so a list of paths is checked as a pattern is."""
    splits = splits_of(paths)
    named = zip(relative_paths(paths), splits, strict=True)
    held_out = [path for path, words in named if words not in ((), ("train",))]
    if held_out and len(set(splits)) > 1:
        warn(
            f"The input holds several splits, and all are prepared together: {some(held_out)} "
            "too. To hold a split out, name only the others."
        )


def _walk(
    store: Store, folder: str, names: list[str], out: str, others: list[str]
) -> Iterator[File]:
    files = {file.name: file for file in files_named(store, folder, names)}
    listed = _saved_dataset(files["state.json"]) if "state.json" in files else None
    if listed := listed or (listed_shards(store, folder) if "index.json" in files else None):
        found = {name: files.get(name) or store.stat(f"{folder}/{name}") for name in listed}
        if missing := [name for name, file in found.items() if file is None]:
            raise DataError(
                f"{folder} lacks {some(missing)}, which its index lists. Copy it again."
            )
        yield from filter(None, found.values())
        return
    for name in names:
        if name not in files:
            for path, inside in subfolders(store, folder, [name], out):
                yield from _walk(store, path, inside, out, others)
        elif not _NOT_DATA.fullmatch(name):
            if suffix_of(name) in _KINDS and not _CACHED_MAP.fullmatch(name):
                yield files[name]
            else:
                others.append(name)


def _saved_dataset(state: File) -> list[str] | None:
    """The files of a folder that `save_to_disk` wrote, in their order."""
    try:
        return [str(entry["filename"]) for entry in json.loads(state.read())["_data_files"]]
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def kind_of(file: File, has_columns: bool) -> Table:
    return open_table(file, ["messages", "conversations", "prompt", "instruction"], plain=True)
