"""The facts about some data that `inspect` prints and `report` draws, as JSON values."""

from collections import Counter
from typing import Any

import numpy as np

from shardfeed.config.building import OpenedSource
from shardfeed.datasets.mix import Mix
from shardfeed.datasets.speech.dataset import Utterances
from shardfeed.datasets.tokens.corpus import Corpus
from shardfeed.datasets.tokens.views import TokenView
from shardfeed.formats.metadata import read_metadata
from shardfeed.formats.speech.arrays import chunks
from shardfeed.inspection.lengths import FRAMES_A_SECOND, LengthCounts
from shardfeed.inspection.target import Target
from shardfeed.order.weights import shares
from shardfeed.storage.files import File

Facts = dict[str, Any]


class DataSummary:
    """The facts of each source, their totals, and those of the run and the mix."""

    def __init__(self, target: Target, *, scan: bool = True, steps: int | None = None) -> None:
        """Without `scan`, no index of documents is built for its own sake."""
        self._scan = scan
        self.lengths: dict[str, LengthCounts] = {}
        data = target.data if target.has_samples else None
        views: Facts = data.sources if isinstance(data, Mix) else {"default": data}
        sources = [
            self._speech(part.name, part.data[0])
            if isinstance(part.data[0], Utterances)
            else self._tokens(part, part.data[0], views.get(part.name))
            for part in target.sources.values()
        ]
        self.facts: Facts = {"path": target.name, **_totals(target, sources), "sources": sources}
        self.facts["run"] = None if data is None else _run(target, len(data), steps)
        blended = isinstance(data, Mix) and not target.splits_apart
        self.facts["mix"] = _mix(data, self.facts["run"]["samples"]) if blended else None

    def _tokens(self, part: OpenedSource, corpus: Corpus, view: TokenView | None) -> Facts:
        stream = corpus._stream
        known = self._scan and stream.has_documents
        lengths = self.lengths[part.name] = LengthCounts(
            corpus._documents.lengths() if known else ()
        )
        recorded = read_metadata(corpus.shards[0]._stored.file)
        facts = {
            "name": part.name,
            "kind": "tokens",
            "format": ", ".join(dict.fromkeys(shard.format for shard in corpus.shards)),
            "dtype": corpus.dtype.name,
            "shards": len(corpus.shards),
            "bytes": sum(shard.num_tokens * shard.dtype.itemsize for shard in corpus.shards),
            "num_tokens": corpus.num_tokens,
            "num_documents": corpus.num_documents if known else None,
            "empty_documents": len(corpus._documents.empty) if known else None,
            "boundaries": _boundaries(corpus),
            "tokenizer": recorded and recorded.tokenizer,
            "vocab_size": stream.vocab_size,
            "lengths": lengths.summary("tokens"),
        }
        if view is None:
            return facts | dict.fromkeys(
                ["view", "seq_len", "samples", "dropped_tokens", "padding"]
            )
        dropped = view.dropped_tokens
        filled = (corpus.num_tokens - dropped) / (len(view) * view.seq_len)
        return facts | {
            "view": view._name,
            "seq_len": view.seq_len,
            "samples": len(view),
            "dropped_tokens": dropped,
            "padding": 1 - filled if view._rules.whole_documents else 0.0,
        }

    def _speech(self, name: str, speech: Utterances) -> Facts:
        corpus, rows = speech._corpus, speech._selection.rows
        lengths = self.lengths[name] = LengthCounts()
        counts, frames = np.zeros((2, len(corpus.languages)))
        used, widths, size, cut = np.zeros(len(corpus.shards), bool), set(), 0, 0
        for chunk in chunks(len(rows)):
            own, kept = rows[chunk], speech._recipe.lengths(rows[chunk])
            lengths.add(kept)
            counts += np.bincount(corpus.language_numbers[own], minlength=len(counts))
            frames += np.bincount(corpus.language_numbers[own], kept, len(counts))
            used[corpus.shard_numbers[own]] = True
            sizes = corpus.sizes(own)
            widths.update(np.unique(sizes // corpus.frames[own] // corpus.bands).tolist())
            size += int(sizes.sum())
            cut += int(np.count_nonzero(corpus.frames[own] > kept))
        shards = [corpus.shards[number] for number in np.flatnonzero(used)]
        forms = ("mel tars" if isinstance(shard, File) else "mel folders" for shard in shards)
        return {
            "name": name,
            "kind": "utterances",
            "format": ", ".join(dict.fromkeys(forms)),
            "dtype": ", ".join(f"float{8 * width}" for width in sorted(widths)),
            "shards": len(set(shards)),
            "bytes": size,
            "bands": speech.bands,
            "normalize": speech._recipe.normalize,
            "utterances": len(speech),
            "samples": len(speech),
            "hours": speech.hours,
            "languages": {
                corpus.languages[i]: {"utterances": int(counts[i]), "hours": _hours(frames[i])}
                for i in np.argsort(-frames, kind="stable")
                if counts[i]
            },
            "skipped": speech.skipped,
            "truncated": cut,
            "lengths": lengths.summary("frames"),
        }

    def all_lengths(self) -> LengthCounts:
        joined = LengthCounts()
        for lengths in self.lengths.values():
            joined.counts.update(lengths.counts)
        return joined


def _boundaries(corpus: Corpus) -> str | None:
    stream = corpus._stream
    if all(shard._stored.bounds for shard in stream.shards):
        return "index"
    if stream.separator is None:
        return None
    return f"{'bos' if stream.eos is None else 'eos'}={stream.separator[0]}"


def _hours(frames: float) -> float:
    return float(frames) / FRAMES_A_SECOND / 3600


def _totals(target: Target, sources: list[Facts]) -> Facts:
    def total(key: str) -> Any:
        values = [source.get(key) for source in sources]
        return None if None in values else sum(values)

    def kinds(key: str) -> str:
        return ", ".join(dict.fromkeys(one for s in sources for one in s[key].split(", ") if one))

    corpora = {
        id(p.data[0]._corpus): p.data[0]
        for p in target.sources.values()
        if isinstance(p.data[0], Utterances)
    }
    facts = {"kind": kinds("kind"), "format": kinds("format"), "dtype": kinds("dtype")}
    if not corpora:
        return facts | {
            key: total(key) for key in ("shards", "bytes", "num_tokens", "num_documents")
        }

    languages: Facts = {}
    for source in sources:
        for language, own in source.get("languages", {}).items():
            sums = languages.setdefault(language, dict.fromkeys(own, 0))
            sums.update({key: sums[key] + value for key, value in own.items()})
    # Not the parts' sum: a value of `by` all of whose rows are left out has no part.
    wholes = {id(part.undivided[0]): part.undivided[0] for part in target.sources.values()}.values()
    skipped = sum((Counter(getattr(whole, "skipped", {})) for whole in wholes), Counter[str]())
    return facts | {
        "shards": len({shard for data in corpora.values() for shard in data._corpus.shards}),
        **{key: total(key) for key in ("bytes", "utterances", "hours", "truncated")},
        "languages": dict(sorted(languages.items(), key=lambda pair: -pair[1]["hours"])),
        "skipped": dict(skipped),
    }


def _run(target: Target, epoch: int, steps: int | None) -> Facts:
    """The length of an epoch, and of the run that the mix is tallied over."""
    facts: Facts = {"epoch_samples": epoch, "samples": epoch, "steps": steps}
    if steps is not None:
        target.require_batches("--steps")
    if target.has_batches and not target.splits_apart:
        loader = target.loader(fields="sample_ids")
        facts |= {
            "world_size": loader.world_size,
            "batch_size": target.config.loader.get("batch_size"),
            "frame_budget": target.config.loader.get("frame_budget"),
            "seed": loader._run.shuffle.seed,
            "shuffle": loader._run.shuffle.kind,
            "epoch_steps": len(loader),
        }
        if steps is not None:
            facts["samples"] = loader._steps().at_step(steps).position
    return facts


def _mix(mix: Any, samples: int) -> Facts:
    counts = mix._timeline.counts(samples)
    drawn = [(name, counts.get(name, 0), len(data)) for name, data in mix.sources.items()]
    return {
        "sources": [
            {"name": name, "share": count / samples, "drawn": count, "passes": count / max(size, 1)}
            for name, count, size in drawn
        ],
        "phases": [
            {"start": phase.start, "shares": shares(phase.weights)}
            for phase in mix._timeline.phases
        ],
    }
