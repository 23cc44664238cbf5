"""What a layout of files is given, what it gives back, and the kinds of data that layouts form."""

import fnmatch
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from shardfeed._errors import DataError, some
from shardfeed.storage.files import File, Store, for_each


@dataclass(slots=True)
class Source:
    """A shard, a manifest or a folder of loose files: the least that `split` takes or leaves."""

    layout: str
    path: str
    store: Store = field(compare=False, repr=False)
    files: Sequence[File] = ()  # the first is the shard or the manifest; a folder may have none
    names: Sequence[str] = ()  # a folder's loose files
    is_table: bool = False  # then it may have a `split` column
    is_document: bool = False  # then its name is a title, which names no split
    declared_split: str = ""  # by a DatasetDict
    fault: DataError | None = None  # raised if the source belongs to the split that is read

    def __str__(self) -> str:
        return self.path


class Folder:
    """The entries of one folder that a path covers, for layouts to claim in turn.

    A pattern or a list covers only some entries. It is offered in the same way, so that all
    spellings of the same files give the same sources.

    Attributes:
        top: the folder that the user named, at or above `path`.
        names: the entries, files and folders alike, that no layout has claimed yet, in order.
        is_whole: whether the path covers all of the folder.
        is_named: whether the user named each entry, in a list or in braces.
    """

    def __init__(
        self,
        store: Store,
        path: str,
        top: str,
        names: Iterable[str],
        pattern: str | None = "*",
        files: Mapping[str, File] | None = None,
    ) -> None:
        self.store, self.path, self.top = store, path, top
        self.names = dict.fromkeys(names)
        self.is_whole = files is None
        self.is_named = pattern is None
        self.faults: list[Source] = []
        self._pattern = pattern
        self._files = files or {}

    def file(self, name: str) -> File | None:
        """The file of this name, whether or not the path covers it. It is not claimed."""
        return self._files.get(name) or self.store.stat(f"{self.path}/{name}")

    def take(self, names: Iterable[str]) -> list[File]:
        """Claim those of `names` that are files."""
        names = list(names)
        files = for_each(self.file, names)
        self.pass_over(name for name, file in zip(names, files, strict=True) if file)
        return [file for file in files if file]

    def sources(self, layout: str, names: Iterable[str], is_table: bool = False) -> list[Source]:
        """Claim files, as a source each."""
        return [Source(layout, f.path, f.store, (f,), (), is_table) for f in self.take(names)]

    def pass_over(self, names: Iterable[str]) -> None:
        """Account for entries that are no sources. A folder among them is not searched."""
        for name in list(names):
            self.names.pop(name, None)

    def refuse(self, name: str, message: str) -> None:
        """Stop the run, unless `name` belongs to a split that is not read."""
        self.names.pop(name, None)
        self.faults.append(Source("", f"{self.path}/{name}", self.store, fault=DataError(message)))

    def would_cover(self, name: str) -> bool:
        """Whether the user's path would cover an entry of this name, if there were one."""
        return self._pattern is not None and fnmatch.fnmatchcase(name, self._pattern)

    def listed(
        self, index: str, names: Sequence[str], is_shard: Callable[[str], bool]
    ) -> list[str]:
        """The shards to read, where the file `index` lists `names`.

        A whole folder must hold just those, and gives them in the index's order. A pattern must
        find each one that it matches.
        """
        if outside := [name for name in names if name[:1] == "/" or ".." in name.split("/")]:
            raise DataError(
                f"{self.path}/{index} lists {outside[0][:200]!r}, which lies outside its folder. "
                "Restore the file."
            )
        absent = [name for name in names if name not in self.names and self.would_cover(name)]
        files = for_each(self.file, absent)
        if missing := [name for name, file in zip(absent, files, strict=True) if file is None]:
            self.refuse(
                missing[0],
                f"{self.path} lacks {some(missing)}, which its {index} lists. Copy the folder "
                "again. To read a part of it, name the shards in a list or a brace range.",
            )
        present = list(filter(is_shard, self.names))
        if not self.is_whole:
            return present
        known = set(names)
        if new := [name for name in present if name not in known]:
            self.pass_over(new)
            self.refuse(
                new[0],
                f"{self.path} holds {some(new)}, which its {index} does not list. Move such files "
                "away, or name the shards to read with a pattern.",
            )
        self.pass_over(name.partition("/")[0] for name in names if "/" in name)
        return list(names)


# Claims the entries of a folder that are in one layout, and gives their sources in order.
Layout = Callable[[Folder], Sequence[Source]]


class Kind:
    """Data that one opener reads, such as tokens or audio: its layouts, and rules across them."""

    described: str  # completes "... holds no"
    layouts: Sequence[Layout]  # in the order in which they may claim a folder's entries
    prefix_of: str | None = None  # a path that names nothing may lack this suffix

    # Both are part of the order of samples.
    folders_last = False  # a folder's own sources come before its subfolders', whatever the names
    sorts_braces = False  # folders in braces are read in natural order, and not as written

    def is_data(self, name: str) -> bool:
        """Whether a file of this name must be read, if a layout does not account for it."""
        return False

    def settle(self, sources: list[Source]) -> list[Source]:
        """One path's sources of all splits, without those that only serve the others."""
        return sources

    def check(self, folder: str, sources: Sequence[Source]) -> None:
        """Refuse what was found in a folder and below, if it cannot be read as one dataset."""
