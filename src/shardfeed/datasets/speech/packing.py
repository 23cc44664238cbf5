"""Which clips share a sample of `Utterances.pack`, and their joined transcript.

The plan is part of the order, so it never changes.
"""

import hashlib
import re
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from shardfeed.audio import planned_frames
from shardfeed.datasets.batches import groups_of
from shardfeed.datasets.selection import Selection
from shardfeed.datasets.speech.label_counts import joined_counts
from shardfeed.datasets.speech.whisper import space_of, timed
from shardfeed.storage.indexes import IndexWriter

if TYPE_CHECKING:
    from shardfeed.datasets.speech.settings import SpeechSettings

_CHOICES = 64  # clips that a sample may choose from, beyond those that would fill it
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
        rows, room = self._selection.rows, self._packing.frames
        frames, cost = self._sizes(rows)
        plans = [(np.zeros(0, np.int64),) * 2]
        for places, values in self._groups(rows):
            if values is None:
                order, sizes = _closest_fit(cost[places], room)
                plans.append((places[order], sizes))
            else:
                plans.append((places, _next_fit(cost[places], values, room)))
        order, sizes = map(np.concatenate, zip(*plans, strict=True))
        starts = np.concatenate([[0], np.cumsum(sizes)])
        writer.append("rows", rows[order])
        writer.append("starts", starts)
        filled = np.diff(np.concatenate([[0], np.cumsum(frames[order])])[starts])
        writer.facts["longest"] = int(filled.max(initial=0))
        content = np.concatenate([rows[order], starts]).astype("<i8")
        writer.facts["checksum"] = hashlib.sha256(content.data).hexdigest()[:16]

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

    def _groups(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """The places of the rows of each language and task. With `by`, in order of its values."""
        table, by = self._corpus.table, self._packing.by
        languages = table.groups("language")[0][rows].astype(np.int64)
        for _, places in groups_of(languages << 32 | table.numbers["task"][rows]):
            if by is None:
                yield places, None
            else:
                values = table.groups(by)[0][rows[places]]
                order = np.argsort(values, kind="stable")
                yield places[order], values[order]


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
    return space.join(texts)


def _closest_fit(costs: np.ndarray, room: int) -> tuple[np.ndarray, np.ndarray]:
    """The clips in the order of their samples, and the size of each sample.

    A sample takes the first clip that is left, and those of the next few that fill it best. Sorting
    by length, as for tokens, would pad more, and give the clips of a sample all one length.
    """
    cost, order, sizes = costs.data, array("q"), array("q")
    waiting: deque[int] = deque()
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
        order.extend([first, *reversed(taken)])
        sizes.append(1 + len(taken))
    return np.array(order, np.int64), np.array(sizes, np.int64)


def _next_fit(costs: np.ndarray, values: np.ndarray, room: int) -> np.ndarray:
    """The sizes of samples that take clips in order, while they fit and have the same value."""
    ends = np.cumsum(costs)
    reach = np.minimum(
        ends.searchsorted(ends - costs + room, "right"), values.searchsorted(values, "right")
    )
    starts = [0]
    while starts[-1] < len(costs):
        starts.append(int(reach[starts[-1]]))
    return np.diff(starts)
