"""Which clips share a sample of `Utterances.pack`, and their joined transcript.

The plan is part of the order, so it never changes.
"""

import hashlib
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from shardfeed._progress import progress
from shardfeed.audio import planned_frames
from shardfeed.datasets.selection import Selection
from shardfeed.datasets.speech.label_counts import joined_counts
from shardfeed.datasets.speech.whisper import space_of, timed
from shardfeed.formats.speech.arrays import gathered
from shardfeed.storage.arrays import chunks, group_by
from shardfeed.storage.indexes import IndexWriter

if TYPE_CHECKING:
    from shardfeed.datasets.speech.settings import SpeechSettings

_CHOICES = 64  # clips that a sample may choose from, beyond those that would fill it
_AT_A_TIME = 1 << 14  # samples
_HAS_TIMESTAMP = re.compile(r"<\|\d")


class Packing(NamedTuple):
    """The arguments of `Utterances.pack`."""

    frames: int
    by: str | None
    timestamps: float


class ClipPlan:
    """The clips of each packed sample. It pickles as its arguments."""

    def __init__(self, selection: Selection, settings: "SpeechSettings") -> None:
        assert settings.packing is not None
        self._selection, self._settings, self._packing = selection, settings, settings.packing
        self._corpus, labeler = selection.population.corpus, settings.labeler
        self._slowest = min((*settings.augmentation.speeds, 1))
        self._most_labels = labeler and labeler.limit(self._corpus.table)
        tokenizer = labeler and self._most_labels and labeler.fingerprint(self._corpus.table)
        sizes = [self._packing[:2], self._slowest, settings.max_frames, self._most_labels]
        key = [selection.key, sizes, tokenizer]
        self._index = selection.population.derived_index("speech-packs-2", key, self._build)
        self.longest: int = self._index.facts["longest"]  # in frames, at the slowest speed
        self.checksum: str = self._index.facts["checksum"]

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return ClipPlan, (self._selection, self._settings)

    def __len__(self) -> int:
        return len(self._index["starts"]) - 1

    def clips(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The corpus's rows of these samples, end to end, and how many each sample has."""
        first = self._index["starts"][samples]
        counts = self._index["starts"][samples + 1] - first
        return self._index["rows"][ranges(first, counts)], counts

    def _build(self, writer: IndexWriter) -> None:
        checksum, longest = hashlib.sha256(), 0

        def starts() -> Iterator[np.ndarray]:
            """Writes the rows as it goes."""
            nonlocal longest
            yield (ends := np.zeros(1, np.int64))
            for rows, sizes in self._samples(writer):
                writer.append("rows", rows)
                checksum.update(rows.astype("<i8").data)
                filled = np.add.reduceat(self._sizes(rows)[0], np.cumsum(sizes) - sizes)
                longest = max(longest, int(filled.max()))
                yield (ends := ends[-1] + np.cumsum(sizes))

        writer.append("rows", [])
        writer.append("starts", all_starts := gathered(starts(), np.int64))
        checksum.update(all_starts.astype("<i8", copy=False).data)
        writer.facts.update(longest=longest, checksum=checksum.hexdigest()[:16])

    def _samples(self, writer: IndexWriter) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Some samples at a time: their rows end to end, and how many each has."""
        table, (room, by, _), rows = self._corpus.table, self._packing, self._selection.rows
        if by is not None:
            values, names = table.groups(by)
            rows, _ = _grouped(writer, rows, values.__getitem__, len(names))
        (codes, languages), tasks = table.groups("language"), len(table.index.facts["tasks"])
        rows, bounds = _grouped(
            writer,
            rows,
            lambda some: codes[some] * tasks + table.numbers["task"][some],
            len(languages) * tasks,
        )
        with progress("Packing clips", len(rows), "clips") as advance:
            for own in np.split(rows, bounds[1:-1]):
                costs = _looked_up(lambda some: self._sizes(some)[1], own)
                if by is None:
                    samples = _closest_fit(costs, room)
                else:
                    samples = _next_fit(costs, _looked_up(values.__getitem__, own), room)
                while planned := list(islice(samples, _AT_A_TIME)):
                    places = [place for sample in planned for place in sample]
                    yield own[places], np.array([*map(len, planned)])
                    advance(len(places))

    def _sizes(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The most frames that each clip takes, and its cost in a sample of `room` frames.

        That is the larger of its shares of the frames and of the labels, so that both fit.
        """
        settings, payload, room = self._settings, self._corpus.payload, self._packing.frames
        if settings.decodes:
            seconds = payload.seconds(rows) / self._slowest
            frames = planned_frames(seconds, None, settings.sample_rate)
        else:
            frames = payload.frames(rows)
        # A clip that is cut, or cannot take its sample's speed, is alone.
        cost = np.where(frames > settings.max_frames, room, frames)
        if settings.labeler and self._most_labels:
            added, frame = joined_counts(self._corpus.table, settings.labeler)
            shares = -(-added[rows].astype(np.int64) * room // max(1, self._most_labels - frame))
            cost = np.clip(shares, cost, room)
        return np.minimum(frames, settings.max_frames), cost


def _looked_up(look: Callable[[np.ndarray], np.ndarray], rows: np.ndarray) -> np.ndarray:
    return gathered((look(rows[one]).astype(np.int64) for one in chunks(len(rows))), np.int64)


def _grouped(
    writer: IndexWriter, rows: np.ndarray, label: Callable[[np.ndarray], np.ndarray], count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The rows in order of their labels, which are below `count`; and the bounds of each label."""
    order, bounds = group_by(writer, _looked_up(label, rows), count)
    return _looked_up(rows.__getitem__, order), bounds


def ranges(first: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`counts[i]` numbers from each `first[i]` on, end to end."""
    ends = np.cumsum(counts)
    numbers: np.ndarray = np.arange(counts.sum()) + np.repeat(first - (ends - counts), counts)
    return numbers


def joined(texts: Sequence[str], language: str, edges: Sequence[float], marked: bool) -> str:
    """The transcript of clips that lie between `edges`, in seconds.

    It has timestamps if it is `marked`, or if one of the clips has its own.
    """
    space, texts = space_of(language), [text.strip() for text in texts]
    if marked or any(map(_HAS_TIMESTAMP.search, texts)):
        return timed(texts, space, edges)
    return space.join(filter(None, texts))


def _closest_fit(costs: np.ndarray, room: int) -> Iterator[Sequence[int]]:
    """The clips of each sample.

    A sample takes the first clip that is left, and those of the next few that fill it best. Sorting
    by length, as for tokens, would pad more, and give the clips of a sample all one length.
    """
    cost, waiting = costs.data, deque[int]()
    upcoming = iter(range(len(cost)))
    while (first := waiting.popleft() if waiting else next(upcoming, None)) is not None:
        free, seen, total, spare = room - cost[first], [], 0, _CHOICES
        # Bit n of sums[i] is set if some of the first i clips seen add up to n.
        sums, within = [1], (2 << free) - 1
        while spare and not sums[-1] >> free:
            if (clip := waiting.popleft() if waiting else next(upcoming, None)) is None:
                break
            seen.append(clip)
            sums.append((sums[-1] | sums[-1] << cost[clip]) & within)
            total += cost[clip]
            spare -= total > free
        left, taken = sums.pop().bit_length() - 1, []
        for clip in reversed(seen):
            if sums.pop() >> left & 1:  # earlier clips can do without it
                waiting.appendleft(clip)
            else:
                taken.append(clip)
                left -= cost[clip]
        yield [first, *reversed(taken)]


def _next_fit(costs: np.ndarray, values: np.ndarray, room: int) -> Iterator[Sequence[int]]:
    """Samples that take clips in order, while they fit and have the same value."""
    first = used = last = 0
    for clip, (cost, value) in enumerate(zip(costs.data, values.data, strict=True)):
        if clip and (used + cost > room or value != last):
            yield range(first, clip)
            first, used = clip, 0
        used, last = used + cost, value
    if len(costs):
        yield range(first, len(costs))
