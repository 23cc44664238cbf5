"""The cached index of where a stream's documents start.

Its arrays:
    starts: each document's position, and then the stream's end. An empty one repeats a value.
    empty: the numbers of the empty documents.
    shards: `_SHARD` records, with which a later index copies the shards that have not changed.
"""

from collections.abc import Callable, Iterator
from functools import partial
from hashlib import blake2b
from itertools import islice
from typing import Any

import numpy as np

from shardfeed._errors import ConfigError
from shardfeed._progress import progress
from shardfeed._workers import run_parts
from shardfeed.datasets.tokens.migration import all_starts, old_documents
from shardfeed.datasets.tokens.scanning import DocumentFinder, ShardRange
from shardfeed.datasets.tokens.shards import Stream
from shardfeed.formats.tokens.base import CHUNK
from shardfeed.formats.tokens.runs import offsets
from shardfeed.storage.indexes import Index, IndexWriter, cached_index

# A shard's documents are those from `first` to before `end`.
_SHARD = np.dtype([(name, "<i8") for name in ("key", "separators", "first", "end")])
_FEWEST_WRITTEN = 1024  # starts at a time, as shards may be many and small
_MOST_EARLIER = 32  # indexes that are searched for shards to copy

# In tokens. A part is what one thread, or one task on Ray, reads at a time.
_USUAL_PART, _LARGEST_PART = 1 << 24, 1 << 27
_LARGEST_RECORD = 1 << 30  # a longer shard's record of its documents is not held in memory at once
_WORTH_A_SAMPLE = 1 << 30
_PROBE = 1 << 18

_PROBES = 64  # in a sample
_DOCUMENTS_IN_A_PART = 1 << 18
_MOST_STRETCHES = 256  # in a part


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
            raise _no_separator(stream, f"never occurs in {stream}")
    return index


def require_separator(stream: Stream) -> None:
    """Raise if the separator never occurs. Mostly the first few tokens show that it does."""
    if stream.separator and not stream.records["indexed"].all() and not _seems_separated(stream):
        document_index(stream)


def _seems_separated(stream: Stream) -> bool:
    """Whether a sample of the shards that need a separator has one."""
    scanned = np.flatnonzero(~stream.records["indexed"])
    looks = [(int(scanned[0]), 0, 1 << 12)]
    for number, begin, end in _sample(stream, scanned):
        length = int(stream.lengths[number])  # if a file is one document, only an edge has it
        looks += [(number, begin, end), (number, 0, 1), (number, length - 1, length)]
    # Small files count too, which those steps would pass over.
    looks += [(number, 0, _PROBE) for number in scanned[:: len(scanned) // _PROBES + 1].tolist()]
    for number, begin, end in dict.fromkeys(looks):
        shard = stream.shard(number)
        ids = shard._stored.read(shard.start + begin, shard.start + min(end, shard.num_tokens))
        if stream.separator and stream.separator[0] in ids:
            return True
    return False


def _no_separator(stream: Stream, finding: str) -> ConfigError:
    separator = f"bos={stream.bos}" if stream.eos is None else f"eos={stream.eos}"
    return ConfigError(
        f"The separator {separator} {finding}. Give the id that its tokenizer put between "
        "documents, or if there is none, leave it out and read windows."
    )


def _sample(stream: Stream, numbers: np.ndarray) -> Iterator[ShardRange]:
    """Stretches at even steps through these shards."""
    edges = offsets(stream.lengths[numbers])
    for position in range(0, edges[-1], max(edges[-1] // _PROBES + 1, _PROBE)):
        place = edges.searchsorted(position, "right") - 1
        begin, length = (int(one - edges[place]) for one in (position, edges[place + 1]))
        yield ShardRange(int(numbers[place]), begin, min(begin + _PROBE, length))


def _build(stream: Stream, writer: IndexWriter) -> None:
    shards = np.zeros(len(stream.paths), _SHARD)
    shards["key"] = list(_keys(stream))
    copies = _copies(shards, writer)
    if len(copies) < len(shards) and not writer.resumed and (old := old_documents(stream)):
        starts = _StartWriter(writer)
        for chunk in _converted(old, shards):
            starts.add(chunk)
        starts.flush()
    else:
        _Builder(stream, shards, copies, writer).run()
    writer.append("shards", shards.view(np.int64))


class _StartWriter:
    """Writes `starts`, and notes which documents are empty."""

    def __init__(self, writer: IndexWriter, count: int = 0, last: int = -1) -> None:
        self._writer, self._count, self.last = writer, count, last
        self._held, self._size = list[np.ndarray](), 0

    def add(self, starts: np.ndarray) -> None:
        self._held.append(starts)
        self._size += len(starts)
        if self._size >= _FEWEST_WRITTEN:
            self.flush()

    def flush(self) -> None:
        if self._size:
            starts = np.concatenate(self._held) if self._held[1:] else self._held[0]
            repeats = np.append(starts[0] == self.last, starts[1:] == starts[:-1])
            self._writer.append("starts", starts)
            self._writer.append("empty", self._count - 1 + np.flatnonzero(repeats))
            self._count, self.last = self._count + len(starts), int(starts[-1])
        self._held, self._size = [], 0


class _Builder:
    """Writes the starts in parts, from `copies` or else from the files. It completes `shards`."""

    def __init__(
        self, stream: Stream, shards: np.ndarray, copies: dict[int, np.ndarray], writer: IndexWriter
    ) -> None:
        self._stream, self._shards, self._copies, self._writer = stream, shards, copies, writer
        self._finder = DocumentFinder(stream)
        self._position = writer.resumed.get("position", 0)  # up to which all is written
        self._counts = np.zeros(len(shards), np.int64) + writer.resumed.get("counts", 0)
        self._starts = _StartWriter(writer, int(self._counts.sum()), writer.resumed.get("last", -1))
        separators = writer.resumed.get("separators", 0)
        shards["separators"] = np.maximum(shards["separators"], separators)
        # These shards are no part: the builder passes on their starts, chunk by chunk.
        self._passed = stream.records["indexed"] & (stream.lengths > _LARGEST_RECORD)
        for number in copies:
            if stream.edges[number] >= self._position:  # else it is begun, and its scan goes on
                self._passed[number] = True

    def run(self) -> None:
        stream, parts = self._stream, self._parts(self._survey())
        with progress("Indexing documents", stream.num_tokens, "tokens", self._position) as advance:
            for stretches, found in run_parts(self._finder.find, parts):
                self._pass_on(stretches[0].shard, advance)
                for stretch, (starts, separators) in zip(stretches, found, strict=True):
                    self._starts.add(starts)
                    self._counts[stretch.shard] += len(starts)
                    self._shards["separators"][stretch.shard] += separators
                self._reach(int(stream.edges[stretches[-1].shard]) + stretches[-1].end, advance)
            self._pass_on(len(self._shards), advance)
        self._starts.add(stream.edges[-1:])
        self._starts.flush()
        self._shards["end"] = np.cumsum(self._counts)
        self._shards["first"] = self._shards["end"] - self._counts

    @property
    def _shard(self) -> int:
        """The first that is not written in full."""
        return int(self._stream.edges.searchsorted(self._position, "right")) - 1

    def _survey(self) -> int:
        """Refuse early what would fail late. Gives the tokens of a part."""
        stream, size = self._stream, _USUAL_PART
        count = sum(map(len, self._copies.values()))
        unread = np.array([n for n in range(len(self._shards)) if n not in self._copies], np.int64)
        lengths, indexed = stream.lengths[unread], stream.records["indexed"][unread]
        if lengths[~indexed].sum() > _WORTH_A_SAMPLE and not _seems_separated(stream.whole):
            raise _no_separator(stream, f"never occurs in {_PROBES} samples from all over {stream}")
        if lengths.sum() > _WORTH_A_SAMPLE:
            probes = [
                one._replace(begin=0, end=0) if stream.records["indexed"][one.shard] else one
                for one in _sample(stream, unread)
            ]
            densities = dict(run_parts(self._density, dict.fromkeys(probes), _PROBES))
            rising = sorted(densities[probe] for probe in probes)
            # Without the densest, as one run of padding must not refuse a build that would fit.
            count += int(lengths.sum() * np.mean(rising[: max(len(rising) * 15 // 16, 1)]))
            size = int(_DOCUMENTS_IN_A_PART / max(rising[-1], _DOCUMENTS_IN_A_PART / _LARGEST_PART))
        self._writer.require_room(8 * count + self._shards.nbytes)
        return size

    def _density(self, probe: ShardRange) -> float:
        """Documents a token. A format's record is judged by its beginning."""
        if self._stream.records["indexed"][probe.shard]:
            starts = next(self._finder.recorded(probe.shard))
            span = np.ptp(starts) if len(starts) else 0
            return min((len(starts) - 1) / int(span), 1) if span else 0
        return len(self._finder.find([probe])[0].starts) / (probe.end - probe.begin)

    def _parts(self, size: int) -> Iterator[list[ShardRange]]:
        """Each has consecutive stretches, of about `size` tokens together."""
        stream, part, tokens = self._stream, list[ShardRange](), 0
        first, position = self._shard, self._position
        for number in (first + np.flatnonzero(~self._passed[first:])).tolist():
            length = int(stream.lengths[number])
            step = length if stream.records["indexed"][number] else size
            for begin in range(max(position - int(stream.edges[number]), 0), length, step):
                stretch = ShardRange(number, begin, min(begin + step, length))
                tokens += stretch.end - begin
                is_full = tokens > size or len(part) == _MOST_STRETCHES
                if part and (is_full or number > part[-1].shard + 1):
                    yield part
                    part, tokens = [], stretch.end - begin
                part.append(stretch)
        if part:
            yield part

    def _pass_on(self, end: int, advance: Callable[[int], None]) -> None:
        """Write the shards before `end`, none of which is in a part."""
        for number in range(self._shard, end):
            for chunk in self._passed_starts(number):
                self._counts[number] += len(chunk)
                self._starts.add(chunk)
            self._reach(int(self._stream.edges[number + 1]), advance)

    def _passed_starts(self, number: int) -> Iterator[np.ndarray]:
        if (starts := self._copies.get(number)) is None:
            return self._finder.recorded(number)
        shift = self._stream.edges[number] - starts[:1]
        return (starts[first : first + CHUNK] + shift for first in range(0, len(starts), CHUNK))

    def _reach(self, position: int, advance: Callable[[int], None]) -> None:
        advance(position - self._position)
        self._position = position
        self._writer.checkpoint(self._state)

    def _state(self) -> dict[str, Any]:
        self._starts.flush()
        return {
            "position": self._position,
            "last": self._starts.last,
            "counts": self._counts.tolist(),
            "separators": self._shards["separators"].tolist(),
        }


def _converted(old: Index, shards: np.ndarray) -> Iterator[np.ndarray]:
    """The starts in an index of the earlier layout. It completes `shards`."""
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


def _keys(stream: Stream) -> Iterator[int]:
    """For each shard, a hash of all that its documents depend on. No file is touched."""
    states = list(stream.catalog.files.states())
    names = ("file", "index_file", "indexed", "width", "signed", "fingerprint")
    columns = [stream.records[name] for name in names] + [stream.starts, stream.lengths]
    for own, index, indexed, *layout in zip(*(one.tolist() for one in columns), strict=True):
        versions = [states[i] for i in (own, index) if i >= 0]
        text = ascii([versions, layout, None if indexed else stream.separator])
        yield int.from_bytes(blake2b(text.encode(), digest_size=7).digest(), "little")
