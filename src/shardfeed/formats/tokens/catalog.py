"""A catalog: what opening has learnt of a corpus's files, as a few arrays.

It is what the cache and a listing store, so a later start looks at no shard and makes few objects.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shardfeed._errors import ConfigError, DataError
from shardfeed.formats.metadata import read_all_metadata
from shardfeed.formats.tokens import CONTAINERS, open_tokens
from shardfeed.formats.tokens.base import FIRST_KEPT, IDS, MASK, Note, TokenColumn, TokenFile
from shardfeed.formats.tokens.look import ReadOptions
from shardfeed.formats.tokens.rows import RowReader
from shardfeed.formats.tokens.runs import Runs, offsets
from shardfeed.storage.cache import digest
from shardfeed.storage.file_list import FileList
from shardfeed.storage.files import File

# One record a shard. Listings store it, so a change needs a new version of their format.
SHARD = np.dtype(
    [
        ("num_tokens", "<i8"),
        ("row_length", "<i8"),  # the length of all its documents, if they have one; else 0
        ("runs", "<i8"),  # how many it has in the table of runs
        ("groups", "<i8"),  # and in the table of groups
        ("file", "<i4"),  # a place in the catalog's files, as are the next three; those may be -1
        ("index_file", "<i4"),
        ("mask_file", "<i4"),
        ("columns_file", "<i4"),
        ("fingerprint", "S16"),
        ("encoding", "<u2"),  # a place in the catalog's encodings
        ("width", "u1"),  # of an id, in bytes
        ("signed", "?"),
        ("mask_width", "u1"),  # 0 if there is no mask
        ("mask_labels", "?"),  # as `TokenColumn.labels`
        ("indexed", "?"),  # whether the format records where documents start
        ("decoded", "?"),  # whether its runs point into its decoded form
    ]
)
_MASK_SAMPLE = 1 << 15  # tokens; a digest of their mask is part of stored states


def field(column: int, name: str) -> str:
    """What a column's "file" and "width" are called in a record, and its array of "offset"."""
    return {IDS: "", MASK: "mask_"}.get(column, f"column{column}_") + name


def record_dtype(columns: int) -> np.dtype:
    """`SHARD`, with the fields of any columns after the mask."""
    kept = [
        (field(n, name), "<i4") for n in range(FIRST_KEPT, columns) for name in ("file", "width")
    ]
    return np.dtype([*SHARD.descr, *kept]) if kept else SHARD


def array_dtypes(columns: int) -> dict[str, str]:
    """A catalog's arrays, which are all flat. `groups` has two entries a group; `Runs` follow."""
    runs = ["position", *(field(column, "offset") for column in range(columns))]
    return {"shards": "u1", "groups": "<i8", **dict.fromkeys(runs, "<i8")}


class Encoding(NamedTuple):
    """How a shard stores its tokens. Most of a corpus's shards share one."""

    format: str
    dtype: str
    column: str | None
    mask: str | None
    kept: Sequence[Any] = ()  # for each column after the mask: its dtype and shape, or None

    @classmethod
    def of(cls, stored: TokenFile) -> "Encoding":
        mask, *others = stored.token_columns[MASK:]
        kept = tuple([one and (one.dtype.base.str, one.dtype.shape) for one in others])
        return cls(
            stored.format, stored.dtype.str, stored.column, mask.name if mask else None, kept
        )

    def as_json(self) -> list[Any]:
        return list(self if self.kept else self[:-1])


class Catalog:
    """Token files that are not empty, in order."""

    def __init__(
        self,
        files: Sequence[File],
        options: ReadOptions,
        arrays: Mapping[str, np.ndarray],
        facts: Mapping[str, Any],
        reopen: "Callable[[], Catalog] | None" = None,
    ) -> None:
        """`facts` are as `surveying` leaves them. With `reopen`, a pickle holds that instead."""
        self.files = FileList.of(files)
        self.options, self.arrays, self.facts = options, arrays, facts
        self._reopen = reopen
        self.shards = arrays["shards"].view(record_dtype(options.column_count))
        self.encodings = [Encoding(*one) for one in facts["encodings"]]
        self.edges = offsets(self.shards["num_tokens"])
        places = (arrays[field(column, "offset")] for column in range(options.column_count))
        self.runs = Runs(arrays["position"], tuple(places))
        self.first_run = offsets(self.shards["runs"])
        self.opened: dict[int, TokenFile] = {}  # by number, the shards that have been looked at
        self._first_group = offsets(self.shards["groups"])
        self._token_files = self.files[self.shards["file"]]
        self.paths: list[str] = self._token_files.paths.tolist()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._reopen:
            return self._reopen, ()
        return Catalog, (self.files, self.options, self.arrays, self.facts)

    def encoding(self, number: int) -> Encoding:
        return self.encodings[int(self.shards["encoding"][number])]

    def noted(self, note: Note) -> list[int]:
        """The places in `files` of the shards that have this note."""
        return list(self.facts.get("notes", {}).get(note.value, ()))

    def token_file(self, number: int) -> TokenFile:
        """A shard in full. For a format that is no container, the first use takes a look at it."""
        if number not in self.opened:
            container = self.encoding(number).format in CONTAINERS
            self.opened[number] = self._restored(number) if container else self._reopened(number)
        return self.opened[number]

    def sources(self, numbers: slice) -> FileList:
        """For each of these shards, the file that its runs point into."""
        own, places = self._token_files[numbers], np.flatnonzero(self.shards["decoded"][numbers])
        decoded = [self.token_file(numbers.start + place).source for place in places.tolist()]
        return own.replacing(places, decoded) if decoded else own

    def files_of(self, numbers: slice, *fields: str) -> FileList:
        """The files that these fields of these shards' records name, field by field."""
        places = np.concatenate([self.shards[field][numbers] for field in fields])
        return self.files[places[places >= 0]]

    def side_files(self, numbers: slice, column: int) -> FileList:
        """The files in which these shards keep a column, for those that keep it apart."""
        if column < FIRST_KEPT:
            return self.files_of(numbers, field(column, "file"))
        places = numbers.start + np.flatnonzero(self.shards[field(column, "file")][numbers] >= 0)
        columns = (self.token_file(place).token_columns[column] for place in places.tolist())
        return FileList.of([one.side_file for one in columns if one and one.side_file])

    def kept_dtype(self, name: str) -> np.dtype:
        """Of an entry in a column of `options.keep`, which all shards must store alike."""
        place = self.options.keep.index(name)
        kept = [one.kept[place] for one in self.encodings]
        dtypes = [one and np.dtype((one[0], tuple(one[1]))) for one in kept]
        for number, dtype in enumerate(dtypes):
            path = self.paths[int((self.shards["encoding"] == number).argmax())]
            if dtype is None:
                raise ConfigError(
                    f"{path} has no column {name!r} with an entry for each token. Open only shards "
                    "that have it, or leave the field out."
                )
            if dtype != dtypes[0]:
                raise DataError(
                    f"The column {name!r} holds {dtypes[0]} in {self.paths[0]}, but {dtype} in "
                    f"{path}. Write it with one type and size."
                )
        return np.dtype(dtypes[0])

    def contents(self, numbers: slice) -> tuple[list[int], list[str], list[str]]:
        """What identifies each shard wherever it lies: its size, dtype and fingerprint."""
        shards = self.shards[numbers]
        dtypes = np.array([one.dtype for one in self.encodings], object)
        return (
            self._token_files.sizes[numbers].tolist(),
            list(dtypes[shards["encoding"]]),
            list(map(bytes.decode, shards["fingerprint"].tolist())),
        )

    @cached_property
    def dtype(self) -> np.dtype:
        """A type that holds the ids of all shards."""
        common = np.result_type(*{one.dtype for one in self.encodings})  # float, for uint64 and int
        return common if common.kind in "iu" else np.dtype(np.int64)

    @cached_property
    def state_facts(self) -> dict[str, Any]:
        """What a state knows of the loss mask and of `prepare`'s records. A listing stores it."""
        masked = np.flatnonzero(self.shards["mask_width"]).tolist()
        facts: dict[str, Any] = {} if masked else {"mask": None}
        if "content" in self.facts:  # a listing, whose shards are not to be touched
            return facts | dict(self.facts.get("state", {}))
        with suppress(DataError):  # a fault in the data is reported by the batch that meets it
            if masked:
                facts["mask"] = digest([*map(self._mask_sample, (masked[0], masked[-1]))])[:16]
        with suppress(DataError):
            facts |= self._prepared_facts()
        return facts

    def _mask_sample(self, number: int) -> str:
        stored = self.token_file(number)
        learnt = stored.read_mask(0, min(stored.num_tokens, _MASK_SAMPLE))
        return "" if learnt is None else np.packbits(learnt).tobytes().hex()

    def _prepared_facts(self) -> dict[str, Any]:
        files = self.files_of(slice(None), "file", "index_file", "mask_file")
        found = [*filter(None, read_all_metadata(files))]
        if len(found) < len(files):
            return {}
        checksums = [one.files[file.name].sha256 for one, file in zip(found, files, strict=True)]
        return {"checksums": digest(checksums)[:16]}

    def _columns(self, number: int) -> tuple[TokenColumn | None, ...]:
        shard, encoding = self.shards[number], self.encoding(number)
        mask = None
        if encoding.mask is not None:
            side_file = self.files[shard["mask_file"]] if shard["mask_file"] >= 0 else None
            dtype = np.dtype(f"<i{shard['mask_width']}")
            mask = TokenColumn(encoding.mask, dtype, side_file, bool(shard["mask_labels"]))
        kept = (
            one and TokenColumn(name, np.dtype((one[0], tuple(one[1]))))
            for name, one in zip(self.options.keep, encoding.kept, strict=True)
        )
        return TokenColumn(encoding.column, np.dtype(encoding.dtype)), mask, *kept

    def _runs(self, number: int) -> Runs:
        return self.runs.part(*self.first_run[number : number + 2])

    def _reopened(self, number: int) -> TokenFile:
        shard, file = self.shards[number], self._token_files[number]
        for side_file in self.files_of(slice(number, number + 1), "index_file", "columns_file"):
            side_file.store.actual(side_file)  # checks it against its listing
        stored = open_tokens(file, self.options._replace(mask=False))
        known = (int(shard["num_tokens"]), bool(shard["indexed"]))
        if (stored.num_tokens, stored.bounds is not None) != known:
            raise DataError(
                f"A side file of {file} was added or removed after the corpus was opened or "
                "listed. Restore it, or open and list the data again."
            )
        columns = self._columns(number)[:FIRST_KEPT] + stored.token_columns[FIRST_KEPT:]
        return stored._replace(token_columns=columns, runs=self._runs(number))

    def _restored(self, number: int) -> TokenFile:
        shard, file = self.shards[number], self._token_files[number]
        encoding, columns = self.encoding(number), self._columns(number)
        reader = RowReader(CONTAINERS[encoding.format], file, self.options, encoding.mask)
        first, last = self._first_group[number : number + 2]
        groups = self.arrays["groups"][2 * first : 2 * last].reshape(-1, 2)
        token_size = sum(one.dtype.itemsize for one in columns if one)
        return TokenFile(
            file,
            encoding.format,
            shard["fingerprint"].decode(),
            columns,
            self._runs(number),
            reader.decoded_file(groups, token_size) if shard["decoded"] else file,
            reader.bounds(groups, int(shard["row_length"])),
            reader.columns(groups),
            groups,
        )
