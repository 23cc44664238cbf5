"""The cached index of where a stream's documents start.

Its arrays:
    starts: the rising positions of the documents that are not empty, and then the stream's end.
    empty: for each empty document, how many that are not empty precede it.
    shards: `_SHARD` records, with which a later index copies the shards that have not changed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from hashlib import blake2b
from itertools import groupby, islice

import numpy as np

from shardfeed._errors import ConfigError
from shardfeed._progress import progress
from shardfeed.datasets.tokens.scanning import DocumentFinder
from shardfeed.datasets.tokens.shards import Stream
from shardfeed.formats.tokens.base import CHUNK, Note
from shardfeed.formats.tokens.runs import offsets
from shardfeed.storage.indexes import Index, IndexWriter, cached_index

# The last three count all that precedes the shard. A final record holds their totals.
_SHARD = np.dtype(
    [(name, "<i8") for name in ("key", "separators", "position", "documents", "empty")]
)
_FEWEST_WRITTEN = 1024  # starts at a time
_MOST_EARLIER = 32  # indexes that are searched for shards to copy


def stream_index(
    kind: str,
    stream: Stream,
    settings: object,
    build: Callable[[IndexWriter], None],
    series: object = None,
    reads_columns: bool = False,
) -> Index:
    """A cached index that depends on a stream's documents and on `settings`.

    It replaces one with the same settings over fewer shards. If `settings` depend on the shards,
    pass the part that does not as `series`.
    """
    separator = None if stream.records["indexed"].all() else stream.separator
    files = stream.index_files
    if reads_columns:  # they may lie in side files, which can change alone
        files = stream.catalog.files_of(stream.numbers, "file", "index_file", "columns_file")
    # The parts of a split may lie in the same files, and must not replace each other.
    cut_off = stream.records["num_tokens"][-1] - stream.starts[-1] - stream.lengths[-1]
    series = [separator, series or settings, int(stream.starts[0]), int(cut_off)]
    key = [stream.identity, separator, settings, *_bounds_rule(stream)]
    return cached_index(kind, files, key, build, series=series)


def document_index(stream: Stream) -> Index:
    index = stream_index(
        "documents-1", stream, None, lambda writer: _IndexBuilder(stream, writer).run()
    )
    if stream.separator and index.facts["separators"] == 0:
        whole = stream.whole
        if whole.num_tokens > stream.num_tokens:  # a part of a split may lie within one document
            require_separator(whole)
        else:
            name = "bos" if stream.eos is None else "eos"
            raise ConfigError(
                f"The separator {name}={stream.separator[0]} never occurs in {stream}. Give the id "
                "that its tokenizer put between documents, or if there is none, leave it out and "
                "read windows."
            )
    return index


def require_separator(stream: Stream) -> None:
    """Raise if the separator never occurs. Mostly the first few tokens show that it does."""
    scanned = np.flatnonzero(~stream.records["indexed"])
    if stream.separator and len(scanned):
        shard = stream.shard(int(scanned[0]))
        for count in (1 << 12, 1 << 20):
            ids = shard._stored.read(shard.start, shard.start + min(shard.num_tokens, count))
            if stream.separator[0] in ids:
                return
        document_index(stream)


def _bounds_rule(stream: Stream) -> list[str]:
    """Part of an index's key. Indexes were published without regard to `position_ids`."""
    return [Note.POSITIONS.value] if stream.catalog.noted(Note.POSITIONS) else []


class _IndexBuilder:
    """Writes a stream's index. A shard that an earlier index covers is copied, and not read."""

    def __init__(self, stream: Stream, writer: IndexWriter) -> None:
        self._stream, self._writer = stream, writer
        self._shards = np.zeros(len(stream.paths) + 1, _SHARD)
        self._shards["position"] = stream.edges
        self._shards["key"][:-1] = list(_keys(stream))

    def run(self) -> None:
        stream, writer = self._stream, self._writer
        copies = self._find_copies()
        unread = [number for number in range(len(stream.paths)) if number not in copies]
        writer.append("empty", [])
        with (
            progress("Indexing documents", int(stream.lengths[unread].sum()), "tokens") as advance,
            closing(DocumentFinder(stream, unread)) as finder,
        ):
            for origin, shards in groupby(range(len(stream.paths)), copies.get):
                numbers = list(shards)
                if origin:
                    self._copy(numbers[0], numbers[-1] + 1, *origin)
                else:
                    self._read(numbers, finder, advance)
        self._shards["separators"][:-1] += finder.separators
        writer.append("starts", [stream.num_tokens])
        writer.append("shards", self._shards.view(np.int64))
        scans = not stream.records["indexed"].all()
        writer.facts["separators"] = int(self._shards["separators"].sum()) if scans else None

    def _find_copies(self) -> dict[int, tuple[Index, int]]:
        """For each shard that an earlier index has: that index, and what to add to its number."""
        missing = dict(enumerate(self._shards["key"][:-1].tolist()))
        copies = {}
        for index in islice(self._writer.earlier(), _MOST_EARLIER):
            try:
                keys = index["shards"].view(_SHARD)["key"][:-1].tolist()
            except KeyError:  # a published index may lack them
                continue
            places = {key: place for place, key in enumerate(keys)}
            for number in [number for number, key in missing.items() if key in places]:
                copies[number] = index, places[missing.pop(number)] - number
            if not missing:
                break
        return copies

    def _copy(self, first: int, end: int, index: Index, shift: int) -> None:
        old = index["shards"].view(_SHARD)[first + shift : end + shift + 1]
        new = self._shards[first : end + 1]
        new["separators"][:-1] = old["separators"][:-1]
        for count in ("documents", "empty"):
            new[count] = old[count] - old[count][0] + new[count][0]
        for name, count, values in (
            ("starts", "documents", "position"),
            ("empty", "empty", "documents"),
        ):
            entries = index[name][old[count][0] : old[count][-1]]
            moved = new[values][0] - old[values][0]
            for begin in range(0, len(entries), CHUNK):
                self._writer.append(name, entries[begin : begin + CHUNK] + moved)

    def _read(
        self, numbers: Sequence[int], finder: DocumentFinder, advance: Callable[[int], None]
    ) -> None:
        """Index consecutive shards. Small ones are written together."""
        edges, done = self._stream.edges, numbers[0]
        documents, empty = self._shards[["documents", "empty"]][done].tolist()
        held: list[np.ndarray] = []
        count = 0  # of the starts that are held
        ends: list[int] = []  # for each shard that has ended among them, how many precede its end

        def write() -> None:
            """All but the last start: whether a document is empty shows only at the next."""
            nonlocal documents, empty, done, held, count, ends
            starts = np.concatenate(held)
            filled = starts[1:] > starts[:-1]
            before = offsets(filled)
            self._writer.append("starts", starts[:-1][filled])
            if before[-1] < len(filled):
                self._writer.append("empty", documents + before[1:][~filled])
            following = self._shards[done + 1 : done + 1 + len(ends)]
            following["documents"] = documents + before[ends]
            following["empty"] = empty + np.array(ends, np.int64) - before[ends]
            documents, empty = documents + before[-1], empty + len(filled) - before[-1]
            done, held, count, ends = done + len(ends), [starts[-1:]], 1, []
            advance(int(starts[-1] - starts[0]))

        for number in numbers:
            for chunk in finder.starts(number):
                held.append(chunk + edges[number])
                count += len(chunk)
                if count >= _FEWEST_WRITTEN:
                    write()
            ends.append(count)
        held.append(edges[numbers[-1] + 1, None])
        write()


def _keys(stream: Stream) -> Iterator[int]:
    """For each shard, a hash of all that its documents depend on. No file is touched."""
    states, rule = list(stream.catalog.files.states()), _bounds_rule(stream)
    names = ("file", "index_file", "indexed", "width", "signed", "fingerprint")
    columns = [stream.records[name] for name in names] + [stream.starts, stream.lengths]
    for own, index, indexed, *layout in zip(*(one.tolist() for one in columns), strict=True):
        versions = [states[i] for i in (own, index) if i >= 0]
        text = ascii([versions, layout, None if indexed else stream.separator, *rule])
        yield int.from_bytes(blake2b(text.encode(), digest_size=7).digest(), "little")
