"""The facts about some data that `inspect` prints and `report` draws, as JSON values."""

from typing import Any

from shardfeed.datasets.extended import parts_of
from shardfeed.datasets.mix import Mix
from shardfeed.datasets.speech.dataset import Utterances
from shardfeed.formats.speech.mels import StoredMels
from shardfeed.inspection.lengths import LengthCounts
from shardfeed.inspection.run_facts import run_facts
from shardfeed.inspection.source_facts import (
    Facts,
    added,
    distinct,
    joined_languages,
    speech_facts,
    token_facts,
)
from shardfeed.inspection.target import Target


class DataSummary:
    """The facts of each source, their totals, and those of the run and the mix."""

    def __init__(self, target: Target, *, scan: bool = True, steps: int | None = None) -> None:
        """Without `scan`, no index of documents is built for its own sake."""
        data = target.data if target.has_samples else None
        datasets: Facts = data.leaves if isinstance(data, Mix) else {"default": data}
        self.lengths: dict[str, LengthCounts] = {}
        sources = []
        for name, opened in target.sources.items():
            parts: list[Any] = opened.data
            if isinstance(parts[0], Utterances):
                facts, self.lengths[name] = speech_facts(parts)
            else:
                views: Any = parts_of(datasets[name]) if target.has_samples else ()
                facts, self.lengths[name] = token_facts(parts, views, scan)
            sources.append({"name": name, **facts})
        self.facts: Facts = {"path": target.name, **_totals(target, sources), "sources": sources}
        self.facts |= run_facts(target, steps) if target.has_samples else {"run": None, "mix": None}

    def all_lengths(self) -> LengthCounts:
        joined = LengthCounts()
        for lengths in self.lengths.values():
            joined.counts.update(lengths.counts)
        return joined


def _totals(target: Target, sources: list[Facts]) -> Facts:
    def total(key: str) -> Any:
        values = [source.get(key) for source in sources]
        return None if None in values else sum(values)

    facts = {key: distinct(one[key] for one in sources) for key in ("kind", "format", "dtype")}
    if not target.is_speech:
        summed = ("shards", "bytes", "num_tokens", "num_documents")
        return facts | {key: total(key) for key in summed}

    # Not the sum over `sources`: a value of `by` all of whose rows are left out is not among them.
    undivided = (data for opened in target.sources.values() for data in opened.undivided)
    wholes = {id(data): data for data in undivided if isinstance(data, Utterances)}.values()
    payloads = [speech._corpus.payload for speech in wholes]
    shards = (one.shards if isinstance(one, StoredMels) else one.archives for one in payloads)
    return facts | {
        "shards": len({shard for own in shards for shard in own} - {None}),
        **{key: total(key) for key in ("bytes", "utterances", "hours", "truncated")},
        "languages": joined_languages([source["languages"] for source in sources]),
        "skipped": added(speech.skipped for speech in wholes),
    }
