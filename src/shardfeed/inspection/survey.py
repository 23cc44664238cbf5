"""Measures a run for the report. All but the batches that are shown come from the order alone."""

from typing import Any, NamedTuple

import numpy as np

from shardfeed.datasets.mix import Mix
from shardfeed.inspection.contents import Contents, Entry
from shardfeed.inspection.summary import DataSummary
from shardfeed.inspection.target import Target

_COLOURS = 8  # in the style sheet; the last is for all sources that have none of their own
_MEASURED_STEPS = 120
_MEASURED_TOKENS = 1 << 25
_DOTS = 2500


class Scatter(NamedTuple):
    position: np.ndarray
    source: np.ndarray
    place: np.ndarray  # how far through its source each sample lies, from 0 to 1


class Survey:
    def __init__(self, target: Target, steps: int | None) -> None:
        self.target = target
        self.summary = DataSummary(target, steps=steps)
        self.facts = self.summary.facts
        self.loader = target.loader(fields="sample_ids")
        self.contents = Contents(target, self.loader)
        self.datasets: dict[str, Any] = self.loader._feed.sources
        self.samples: int = self.facts["run"]["samples"]

        drawn = self.loader._run.timeline.counts(self.samples)
        self.by_share = sorted(self.datasets, key=lambda name: -drawn.get(name, 0))
        own = self.by_share[: _COLOURS - (len(self.by_share) > _COLOURS)]
        self._colours = {name: f"c{number}" for number, name in enumerate(own)}
        self.padding, files = self._measure_batches()
        used, capacity = np.sum(self.padding, axis=0).tolist()
        self.facts["measured"] = {
            "steps": len(self.padding),
            "padding": 1 - used / capacity,
            "files_in_a_batch": float(np.mean(files)),
            "correlation_with_file_order": self._correlation(),
        }

    @property
    def is_mix(self) -> bool:
        return isinstance(self.target.data, Mix) and len(self.datasets) > 1

    def colour(self, name: str) -> str:
        return self._colours.get(name, "other")

    def legend(self) -> dict[str, str]:
        """What each colour stands for."""
        others = len(self.datasets) - len(self._colours)
        named = {colour: name for name, colour in self._colours.items()}
        return named | ({"other": f"{others:,} other sources"} if others else {})

    def entries(self, step: int) -> list[Entry]:
        """What rank 0's batch holds, without any padding that was stored with it."""
        entries = self.contents.entries(self.loader._rows(step, None))
        for entry in entries:
            pad = self.target.sources[entry["source"]].source.settings.get("stored_pad")
            if pad is not None:
                real = np.flatnonzero(np.array(self.contents.tokens(entry)) != pad)
                entry["length"] = int(real[-1]) + 1 if len(real) else 0
        return entries

    def width(self, lengths: np.ndarray) -> int:
        """Of a speech batch with these rows."""
        settings = self.target.config.loader
        multiple = settings.get("pad_multiple", 1)
        return int(settings.get("pad_to") or -(-lengths.max() // multiple) * multiple)

    def scatter(self, end: int) -> Scatter:
        """Some of the positions before `end`. An even stride would beat against the mix's own."""
        count, run = min(end, _DOTS), self.loader._run
        shifts = np.arange(count) * (5**0.5 - 1) / 2 % 1
        position = ((np.arange(count) + shifts) * (end / count)).astype(np.int64)
        source, drawn = run.timeline.draw(position)
        place = (run.shuffle.samples(source, drawn) + 0.5) / run.shuffle.sizes[source]
        return Scatter(position, source, place)

    def _correlation(self) -> float | None:
        """Between when a sample comes and where it is stored, over a pass of the main source."""
        shuffle, main = self.loader._run.shuffle, [*self.datasets].index(self.by_share[0])
        size = int(shuffle.sizes[main])
        if size < 200:  # chance would swamp it
            return None
        drawn = np.linspace(0, size - 1, min(size, 100_000)).astype(np.int64)
        return float(np.corrcoef(drawn, shuffle.samples(np.full_like(drawn, main), drawn))[0, 1])

    def _measure_batches(self) -> tuple[list[tuple[int, int]], list[int]]:
        """For rank 0's first steps: what each uses of its capacity, and how many files it reads."""
        steps, batcher = self.loader._steps(), self.loader._feed.batcher
        count = min(_MEASURED_STEPS, self.facts["run"]["steps"] or len(self.loader) or 1)
        seq_len = 0 if self.target.is_speech else next(iter(self.datasets.values())).seq_len
        count = min(
            count, max(1, _MEASURED_TOKENS // max(seq_len * (self.loader._feed.batch_size or 1), 1))
        )
        # Only reading shows how much of a row is padding that was stored with it.
        trims = any("stored_pad" in part.source.settings for part in self.target.sources.values())
        masks = self.target.loader(fields="attention_mask") if trims else None

        padding, files, mark = [], [], steps.at_step(0)
        for step in range(count):
            rows, [taken] = steps.chunk(mark, 1, endless=True)
            pieces, mark = batcher.explain(rows), taken.after
            lengths = np.array([piece.length for piece in pieces])
            used = masks.batch(step)["attention_mask"].sum() if masks else lengths.sum()
            padding.append((int(used), len(rows.sample) * (seq_len or self.width(lengths))))
            files.append(len({piece.path for piece in pieces}))
        return padding, files
