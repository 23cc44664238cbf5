"""The facts about one source, with any additions to it, as JSON values."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from shardfeed.datasets.speech.dataset import Utterances
from shardfeed.datasets.tokens.corpus import Corpus
from shardfeed.datasets.tokens.views import TokenView
from shardfeed.formats.speech.arrays import chunks
from shardfeed.formats.speech.mels import StoredMels
from shardfeed.inspection.lengths import FRAMES_A_SECOND, LengthCounts

Facts = dict[str, Any]


def token_facts(
    corpora: Sequence[Corpus], views: Sequence[TokenView], scan: bool
) -> tuple[Facts, LengthCounts]:
    """Without `scan`, no index of documents is built for its own sake."""
    streams = [corpus._stream for corpus in corpora]
    known = scan and all(stream.has_documents for stream in streams)
    encodings = [encoding for stream in streams for encoding in stream.catalog.encodings]
    lengths = LengthCounts(n for corpus in corpora if known for n in corpus._documents.lengths())
    facts = {
        "kind": "tokens",
        "format": distinct(encoding.format for encoding in encodings),
        "dtype": distinct(corpus.dtype.name for corpus in corpora),
        "shards": sum(len(stream.paths) for stream in streams),
        "bytes": sum(
            int(stream.lengths @ stream.records["width"].astype(np.int64)) for stream in streams
        ),
        "num_tokens": sum(corpus.num_tokens for corpus in corpora),
        "num_documents": sum(corpus.num_documents for corpus in corpora) if known else None,
        "empty_documents": sum(len(one._documents.empty) for one in corpora) if known else None,
        "boundaries": _boundaries(corpora[0]),
        "column": distinct(encoding.column or "" for encoding in encodings) or None,
        "mask": distinct(encoding.mask or "" for encoding in encodings) or None,
        "left_out": added(corpus.left_out for corpus in corpora),
        "tokenizer": streams[0].tokenizer and streams[0].tokenizer.name,
        "vocab_size": streams[0].vocab_size,
        "lengths": lengths.summary("tokens"),
    }
    return facts | _view_facts(views), lengths


def speech_facts(parts: Sequence[Utterances]) -> tuple[Facts, LengthCounts]:
    lengths, languages = LengthCounts(), []
    totals: Counter[str] = Counter()
    types: set[str] = set()
    for speech in parts:
        languages.append(_measure(speech, lengths, totals, types))
    payloads = [speech._corpus.payload for speech in parts]
    return {
        "kind": "utterances",
        "format": distinct(payload.format for payload in payloads),
        "dtype": ", ".join(sorted(types)),
        "shards": totals["shards"],
        "bytes": totals["bytes"],
        "features": parts[0]._settings.features,
        "bands": parts[0].bands,
        "normalize": parts[0]._settings.normalize,
        "utterances": sum(map(len, parts)),
        "samples": sum(map(len, parts)),
        "hours": sum(speech.hours for speech in parts),
        "languages": joined_languages(languages),
        "skipped": added(speech.skipped for speech in parts),
        "truncated": totals["truncated"],
        "lengths": lengths.summary("frames"),
    }, lengths


def distinct(names: Iterable[str]) -> str:
    """Each name once. Some may be lists of names already."""
    return ", ".join(dict.fromkeys(one for name in names for one in name.split(", ") if one))


def added(counts: Iterable[dict[str, Any]]) -> dict[str, Any]:
    return dict(sum(map(Counter, counts), Counter[str]()))


def joined_languages(tables: Sequence[Facts]) -> Facts:
    """The sums of several tables of languages, with the most hours first."""
    names = dict.fromkeys(name for table in tables for name in table)
    sums = {name: added(table[name] for table in tables if name in table) for name in names}
    return dict(sorted(sums.items(), key=lambda pair: -pair[1]["hours"]))


def _view_facts(views: Sequence[TokenView]) -> Facts:
    if not views:
        return dict.fromkeys(["view", "seq_len", "samples", "dropped_tokens", "padding"])
    samples, seq_len = sum(map(len, views)), views[0].seq_len
    filled = sum(view._amount("tokens") or 0 for view in views)
    return {
        "view": views[0]._name,
        "seq_len": seq_len,
        "samples": samples,
        "dropped_tokens": sum(view.dropped_tokens for view in views),
        "dropped_documents": sum(getattr(view, "_dropped_documents", 0) for view in views),
        "padding": 1 - filled / (samples * seq_len),
    }


def _boundaries(corpus: Corpus) -> str | None:
    stream = corpus._stream
    if stream.records["indexed"].all():
        return "index"
    if stream.separator is None:
        return None
    return f"{'bos' if stream.eos is None else 'eos'}={stream.separator[0]}"


def _measure(
    speech: Utterances, lengths: LengthCounts, totals: Counter[str], types: set[str]
) -> Facts:
    """Add some utterances to `lengths`, `totals` and `types`, and return their languages."""
    table, payload, rows = speech._corpus.table, speech._corpus.payload, speech._selection.rows
    counts, frames = np.zeros((2, len(table.languages)))
    shards: set[int] = set()
    for own in (rows[chunk] for chunk in chunks(len(rows))):
        stored = payload.frames(own)
        kept = np.minimum(stored, speech._settings.max_frames)
        lengths.add(kept)
        counts += np.bincount(table.language_numbers[own], minlength=len(counts))
        frames += np.bincount(table.language_numbers[own], kept, len(counts))
        totals["truncated"] += int(np.count_nonzero(stored > kept))
        if isinstance(payload, StoredMels):
            sizes = payload.sizes(own)
            types.update(f"float{8 * w}" for w in np.unique(sizes // stored // payload.bands))
            shards.update(np.unique(payload.shard_numbers(own)).tolist())
            totals["bytes"] += int(sizes.sum())
        else:  # loose files are too many to look at
            totals["bytes"] += round(int(stored.sum()) * payload.mean_bytes_per_frame)
    totals["shards"] += len(shards) if isinstance(payload, StoredMels) else len(payload.archives)
    languages = [
        {name: {"utterances": int(count), "hours": float(length) / FRAMES_A_SECOND / 3600}}
        for name, count, length in zip(table.languages, counts, frames, strict=True)
        if count
    ]
    return joined_languages(languages)
