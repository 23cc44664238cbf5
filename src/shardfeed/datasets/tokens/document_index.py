"""The cached index of where a stream's documents start.

Its arrays:
    starts: each document's position, and then the stream's end. An empty one repeats a value.
    empty: the numbers of the empty documents.
    shards: `_SHARD` records, with which a later index copies the shards that have not changed.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from hashlib import blake2b
from itertools import islice

import numpy as np

from shardfeed._errors import ConfigError
from shardfeed._progress import progress
from shardfeed.datasets.tokens.migration import all_starts, old_documents
from shardfeed.datasets.tokens.scanning import DocumentFinder
from shardfeed.datasets.tokens.shards import Stream
from shardfeed.formats.tokens.base import CHUNK
from shardfeed.storage.indexes import Index, IndexWriter, cached_index

# A shard's documents are those from `first` to before `end`.
_SHARD = np.dtype([(name, "<i8") for name in ("key", "separators", "first", "end")])
_FEWEST_WRITTEN = 1024  # starts at a time, as shards may be many and small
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
    key = [stream.identity, separator, settings]
    return cached_index(kind, files, key, build, series=series)


def document_index(stream: Stream) -> Index:
    index = stream_index("documents-2", stream, None, partial(_build, stream))
    scans = stream.separator and not stream.records["indexed"].all()
    if stream.separator and scans and not index["shards"].view(_SHARD)["separators"].any():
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


def _build(stream: Stream, writer: IndexWriter) -> None:
    shards = np.zeros(len(stream.paths), _SHARD)
    shards["key"] = list(_keys(stream))
    copies = _copies(shards, writer)
    old = old_documents(stream) if len(copies) < len(shards) else None
    held, written = [np.array([-1])], 0  # the last start that was written, and then those since

    def write() -> None:
        nonlocal held, written
        starts = np.concatenate(held)
        writer.append("starts", starts[1:])
        writer.append("empty", written - 1 + np.flatnonzero(starts[1:] == starts[:-1]))
        advance(int(starts[-1] - max(starts[0], 0)))
        held, written = [starts[-1:]], written + len(starts) - 1

    with progress("Indexing documents", stream.num_tokens, "tokens") as advance:
        count = 0
        for chunk in _converted(old, shards) if old else _found(stream, shards, copies):
            held.append(chunk)
            count += len(chunk)
            if count >= written + _FEWEST_WRITTEN:
                write()
        write()
    writer.append("shards", shards.view(np.int64))


def _found(
    stream: Stream, shards: np.ndarray, copies: dict[int, np.ndarray]
) -> Iterator[np.ndarray]:
    """The index's starts, from `copies` or else from the files. It completes `shards`."""
    unread = [number for number in range(len(shards)) if number not in copies]
    count, ends = 0, []
    with closing(DocumentFinder(stream, unread)) as finder:
        for number, position in enumerate(stream.edges[:-1].tolist()):
            for chunk in _copied(copies[number]) if number in copies else finder.starts(number):
                yield chunk + position
                count += len(chunk)
            ends.append(count)
    shards["first"][1:], shards["end"] = ends[:-1], ends
    shards["separators"] += finder.separators
    yield stream.edges[-1:]


def _converted(old: Index, shards: np.ndarray) -> Iterator[np.ndarray]:
    """As `_found`, from an index of the earlier layout."""
    if "shards" in old.arrays:
        _, separators, _, filled, empty = old["shards"].reshape(-1, 5).T
        shards["first"], shards["end"] = (filled + empty)[:-1], (filled + empty)[1:]
        shards["separators"] = separators[:-1]
    else:  # so no later index can copy from this one
        shards["key"], shards["separators"] = -1, bool(old.facts["separators"])
    return all_starts(old)


def _copies(shards: np.ndarray, writer: IndexWriter) -> dict[int, np.ndarray]:
    """The starts of each shard that an earlier index has. It also sets their "separators"."""
    missing, copies = dict(enumerate(shards["key"].tolist())), {}
    for index in islice(writer.earlier(), _MOST_EARLIER):
        known = {record[0]: record[1:] for record in index["shards"].view(_SHARD).tolist()}
        for number in [number for number, key in missing.items() if key in known]:
            shards["separators"][number], first, end = known[missing.pop(number)]
            copies[number] = index["starts"][first:end]
        if not missing:
            break
    return copies


def _copied(starts: np.ndarray) -> Iterator[np.ndarray]:
    return (starts[first : first + CHUNK] - starts[0] for first in range(0, len(starts), CHUNK))


def _keys(stream: Stream) -> Iterator[int]:
    """For each shard, a hash of all that its documents depend on. No file is touched."""
    states = list(stream.catalog.files.states())
    names = ("file", "index_file", "indexed", "width", "signed", "fingerprint")
    columns = [stream.records[name] for name in names] + [stream.starts, stream.lengths]
    for own, index, indexed, *layout in zip(*(one.tolist() for one in columns), strict=True):
        versions = [states[i] for i in (own, index) if i >= 0]
        text = ascii([versions, layout, None if indexed else stream.separator])
        yield int.from_bytes(blake2b(text.encode(), digest_size=7).digest(), "little")
