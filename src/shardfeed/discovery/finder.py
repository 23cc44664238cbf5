"""The one search of the user's paths. Each file there is read, known to be no data, or refused."""

import functools
import heapq
import itertools
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from shardfeed._errors import ConfigError, DataError, some
from shardfeed.discovery import splits
from shardfeed.discovery.layouts import Folder, Kind, Source
from shardfeed.discovery.memory import Inputs, on_disk
from shardfeed.discovery.patterns import Found, Report, find, raising
from shardfeed.storage.files import File, Store, for_each
from shardfeed.storage.paths import Paths, StorageOptions, in_natural_order, natural

_NUMBERED = re.compile(r"(?P<stem>.*\D|)(?P<number>\d+)(?P<of>[-_]of[-_](?P<total>\d{1,6}))(?!\d)")
_UNFINISHED = re.compile(r"\.(part|partial|incomplete|unfinished|tmp|crdownload|download)$", re.I)
_PACKED = re.compile(r"\.(gz|zst|zstd|xz|bz2|lz4|zip|7z)$", re.IGNORECASE)


class Discovered(NamedTuple):
    """What some paths hold."""

    sources: Sequence[Source]  # of the split that is read, in order
    others: Sequence[Source]  # of the splits that are not
    # False if `split` was given, but is in no name. The sources are then tables, and the reader
    # raises `splits.missing_split` unless a column has it.
    is_chosen: bool
    inputs: Sequence[str]  # the user's paths, made whole and free of secrets

    @property
    def files(self) -> list[File]:
        return [source.files[0] for source in self.sources]

    def by_split(self) -> dict[str, list[Source]]:
        """The sources by the split that they are named for, and under "" those of none."""
        found: dict[str, list[Source]] = defaultdict(list)
        for source, label in zip(self.sources, splits.labels_of(self.sources), strict=True):
            found[source.declared_split or (label[0] if label else "")].append(source)
        return dict(sorted(found.items(), key=lambda item: item[0] != splits.TRAIN))


def discover(
    paths: Inputs,
    kind: Kind,
    split: str | None = None,
    options: StorageOptions | None = None,
    report: Report = raising,
) -> Discovered:
    """The sources of one split that `paths` hold.

    Without `split`, a folder that is wholly named by split gives its training split, and any
    other mixture with held-out data is refused. "all" takes everything. `report` is given each
    missing or unreadable file; if it returns, the search goes on without that file.
    """
    split = splits.checked_split(split)
    inputs = _inputs(on_disk(paths, split), kind, options, report)
    held = [_held(found, kind) for found in inputs]
    everything = [source for sources in held for source in sources]
    sources: Sequence[Source] = everything
    is_chosen = True
    if split is None:
        sources = [
            source
            for found, own in zip(inputs, held, strict=True)
            for source in (splits.training_part(own) if found.kind == "folder" else own)
        ]
    elif split != splits.ALL and everything:
        folders = [found.path for found in inputs if found.kind == "folder"]
        sources, is_chosen = splits.choose(everything, split, folders)
        if splits.split_name(split) not in splits.SPLITS:  # such as a language
            sources = splits.training_part(sources)

    for source in sources:
        if source.fault:
            report(source.path, source.fault)
    sources = [source for source in sources if not source.fault]
    if split is None or splits.split_name(split) not in (splits.ALL, *splits.SPLITS):
        splits.refuse_mixture(sources, split)
    _refuse_repeats(sources)
    taken = set(map(id, sources))
    for found, own in zip(inputs, held, strict=True):
        if found.kind == "folder" or found.folders:
            kind.check(found.path, [source for source in own if id(source) in taken])
    others = [one for one in everything if id(one) not in taken and not one.fault]
    return Discovered(sources, others, is_chosen, [found.path for found in inputs])


def first_source(paths: Paths, kind: Kind, options: StorageOptions | None = None) -> Source | None:
    """A source of any split, if the first path holds one. No more is searched than that takes."""
    found = _inputs(paths, kind, options)[0]
    return next((source for source in _search(found, kind) if not source.fault), None)


def _inputs(
    paths: Paths, kind: Kind, options: StorageOptions | None, report: Report = raising
) -> list[Found]:
    """Folders and patterns. Files that follow each other are one input, as a shell may have
    expanded them from a pattern."""
    inputs: list[Found] = []
    for found in find(paths, options, kind.prefix_of, report):
        if found.kind == "braces":
            inputs += [found._replace(kind="file", folders=[])] if found.files else []
            folders = found.folders
            if kind.sorts_braces:
                folders = sorted(folders, key=lambda folder: natural(folder + "/"))
            inputs += [Found(folder, "folder", [], [], found.store) for folder in folders]
        elif inputs and found.kind == inputs[-1].kind == "file" and found.store is inputs[-1].store:
            inputs[-1].files.extend(found.files)
        else:
            inputs.append(found)
    return inputs


def _held(found: Found, kind: Kind) -> list[Source]:
    """The sources and faults of all splits that one input holds."""
    everything = list(_search(found, kind))
    faults = [source for source in everything if source.fault]
    sources = kind.settle([source for source in everything if not source.fault]) + faults
    if not sources:
        raise DataError(f"{found.path} holds no {kind.described}.")
    return sources


def _search(found: Found, kind: Kind) -> Iterator[Source]:
    if found.kind == "folder":
        yield from _in_tree(found.store, found.path, found.path, kind)
        return
    files = {file.path: file for file in found.files}
    paths = [file.path for file in found.files]
    if len(files) < len(paths):
        raise _named_twice(paths)
    if found.folders:
        paths = in_natural_order([*paths, *found.folders])
    pattern = found.path.rpartition("/")[2] if found.kind == "pattern" else None
    for path, entries in itertools.groupby(paths, lambda one: one.rpartition("/")[0]):
        names = [entry[len(path) + 1 :] for entry in entries]
        known = {name: file for name in names if (file := files.get(f"{path}/{name}"))}
        yield from _in_folder(Folder(found.store, path, path, names, pattern, known), kind)


def _in_tree(store: Store, path: str, top: str, kind: Kind) -> Iterator[Source]:
    names = [n for n in store.listdir(path) or () if n[:1] != "." and n != "__MACOSX"]
    return _in_folder(Folder(store, path, top, in_natural_order(names)), kind)


def _in_folder(folder: Folder, kind: Kind) -> Iterator[Source]:
    entries = list(folder.names)
    groups: list[Iterable[Source]] = []
    declared: Sequence[str] = ()
    try:
        declared = _declared_splits(folder)
        for layout in kind.layouts:
            groups += filter(None, [layout(folder)])
        if not folder.is_named:
            sources = [source for group in groups for source in group]
            _refuse_gaps(folder, sources)
            _refuse_copies(folder, sources)
        below = _subfolders(folder, entries, kind)
    except DataError as fault:
        yield Source("", f"{folder.path}/", folder.store, fault=fault)
        return
    yield from folder.faults
    if below:
        groups.append(_below(folder, below, declared, kind))
    if kind.folders_last or len(groups) < 2:
        yield from itertools.chain(*groups)
        return
    places = {name: place for place, name in enumerate(entries)}
    start = len(folder.path) + 1
    yield from heapq.merge(
        *groups, key=lambda source: places.get(source.path[start:].partition("/")[0], -1)
    )


def _below(
    folder: Folder, names: Sequence[str], declared: Sequence[str], kind: Kind
) -> Iterator[Source]:
    for name in names:
        for source in _in_tree(folder.store, f"{folder.path}/{name}", folder.top, kind):
            if name in declared:
                source.declared_split = name
            yield source


def _declared_splits(folder: Folder) -> Sequence[str]:
    """The splits of a DatasetDict, which are folders of these names."""
    index = "dataset_dict.json"
    if index not in folder.names or not (file := folder.file(index)):
        return ()
    try:
        names = [str(name) for name in json.loads(file.read())["splits"]]
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise DataError(f"{file} does not list a DatasetDict's splits. Save it again.") from error
    for name in names:
        if name not in folder.names and folder.would_cover(name):
            message = f"{folder.path} lacks {name}, which its {index} lists. Copy it again."
            folder.refuse(f"{name}/", message)
            folder.faults[-1].declared_split = name
    folder.pass_over([index])
    return names


def _subfolders(folder: Folder, entries: Sequence[str], kind: Kind) -> list[str]:
    """The folders that no layout has claimed. Such files are refused, if they may be data."""
    names = list(folder.names)
    present = set(entries) if names else set()
    below = []
    for name, file in zip(names, for_each(folder.file, names), strict=True):
        path = f"{folder.path}/{name}"
        if file is None and folder.store.is_folder(path):
            below += [] if _leads_back(path) else [name]
        elif remedy := _why_unread(name, file, present, kind):
            folder.refuse(name, f"{path} {remedy}")
    return below


def _leads_back(folder: str) -> bool:
    """Whether a link leads to a folder that it lies in."""
    parent = os.path.dirname(folder)
    return os.path.islink(folder) and f"{os.path.realpath(parent)}/".startswith(
        f"{os.path.realpath(folder)}/"
    )


def _why_unread(name: str, file: File | None, present: set[str], kind: Kind) -> str | None:
    """What is wrong with an entry that no layout has claimed, unless it is harmless."""
    finished, unpacked = _UNFINISHED.sub("", name), _PACKED.sub("", name)
    if finished != name and kind.is_data(finished):
        return None if finished in present else "is unfinished. Download or write it again."
    if unpacked != name and kind.is_data(unpacked):
        return None if unpacked in present else "is compressed, and would be left out. Unpack it."
    if not kind.is_data(name):
        return None
    if file is None:
        return "is a broken link or not a regular file. Fix or remove it."
    return (
        "may hold data, but would be left out. Name the files to read with a pattern or a list of "
        "patterns, or move it away."
    )


def _refuse_gaps(folder: Folder, sources: Sequence[Source]) -> None:
    """Names such as `train-00001-of-00003` say how many shards there are."""
    series: dict[tuple[str, str], dict[int, re.Match[str]]] = defaultdict(dict)
    for source in sources:
        if "of" in source.path and (match := _NUMBERED.match(source.path[len(folder.path) + 1 :])):
            series[match["stem"], match["of"]][int(match["number"])] = match
    totals = Counter(stem for stem, _ in series)
    for (stem, of), shards in series.items():
        match = next(iter(shards.values()))
        total, first = int(match["total"]), int(int(match["total"]) in shards)
        names = [
            f"{stem}{number:0{len(match['number'])}}{of}{match.string[match.end() :]}"
            for number in range(first, first + total)
            if number not in shards and "/" not in stem
        ]
        if missing := [
            name for name in names if folder.would_cover(name) and not folder.file(name)
        ]:
            folder.refuse(
                missing[0],
                f"{folder.path} lacks {some(missing)}, of {total:,} shards. Copy it again. To "
                "read a part of it, name the shards in a list or a brace range.",
            )
        elif totals[stem] > 1 and folder.is_whole:
            folder.refuse(
                match.string,
                f"{folder.path} holds {stem}* shards of several series, so probably an older copy "
                f"too. Remove that, or choose one with a pattern such as {stem}*{of}*.",
            )


def _refuse_copies(folder: Folder, sources: Sequence[Source]) -> None:
    """`a.jsonl` beside `a.jsonl.gz` or `a.parquet` most likely holds the same rows."""
    stems: dict[str, Source] = {}
    for source in sources:
        if source.is_table or source.is_document:
            stem = _PACKED.sub("", source.path)
            other = stems.setdefault(os.path.splitext(stem)[0] if source.is_table else stem, source)
            if other is not source:
                folder.refuse(
                    source.path.rpartition("/")[2],
                    f"{other} and {source} may be copies of each other. Remove one, or name the "
                    "files to read in a list.",
                )


def _refuse_repeats(sources: Sequence[Source]) -> None:
    """Also where a link, such as `latest`, leads to a folder that is read anyway."""
    real = functools.cache(lambda folder: folder if "://" in folder else os.path.realpath(folder))
    places = [source.path.rsplit("/", 1) for source in sources if not source.names]
    places += [[source.path, name] for source in sources for name in source.names]
    paths = [f"{real(folder)}/{name}" for folder, name in places]
    if len(set(paths)) < len(paths):
        raise _named_twice(paths)


def _named_twice(paths: Sequence[str]) -> ConfigError:
    path = next(path for path, count in Counter(paths).items() if count > 1)
    return ConfigError(
        f"{path} is named twice, so it would be read twice. Name it once; to draw data more "
        "often, give it a weight in sf.mix."
    )
