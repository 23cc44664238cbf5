"""What the commands show of utterances."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, ClassVar

import numpy as np

from shardfeed._display import duration
from shardfeed._errors import ConfigError
from shardfeed._lazy import pa, pc
from shardfeed.audio.features import FRAMES_PER_SECOND
from shardfeed.datasets.base import locate, parts_of
from shardfeed.datasets.batches import Batch, Piece
from shardfeed.datasets.inspector import (
    Entry,
    Facts,
    Inspector,
    LengthCounts,
    RowTokens,
    Shown,
    Sign,
    Span,
    Units,
    added,
    by_reason,
    distinct,
)
from shardfeed.datasets.speech.dataset import Utterances
from shardfeed.datasets.speech.label_audit import audit_labels
from shardfeed.datasets.speech.verifying import check_files
from shardfeed.discovery import Discovered
from shardfeed.discovery.splits import ALL
from shardfeed.formats.speech.layouts.columns import USUAL_NAMES
from shardfeed.formats.speech.layouts.manifests import is_table
from shardfeed.formats.speech.mel_shards import MEL_SUFFIX
from shardfeed.formats.speech.opening import find_speech
from shardfeed.formats.speech.paths import TAR, is_audio
from shardfeed.formats.speech.payload import StoredMels
from shardfeed.formats.speech.sources import Reading
from shardfeed.storage.arrays import chunks
from shardfeed.tables import find_name

_FFT = 256  # samples


class SpeechInspector(Inspector):
    """Looks into utterances."""

    units = Units("frames", "utterance", "hours", "utterance", FRAMES_PER_SECOND)
    fields = ("transcripts",)
    usual_batch: ClassVar = {"frame_budget": 120_000}
    lenient_opening: ClassVar = {"too_long": "skip"}
    own_loader_keys = ("frame_budget", "pad_to", "pad_multiple")
    summed = ("bytes", "utterances", "hours", "truncated")
    has_labels = True
    audit_labels = staticmethod(audit_labels)
    check_files = staticmethod(check_files)
    _drawn: tuple[int, np.ndarray] | None = None  # the last sample, and its picture

    @staticmethod
    def sign(name: str, schema: Any) -> Sign:
        if schema is not None:
            if {"mel_path", "shard_path"} & set(schema.names):
                return Sign.CERTAIN
            structs = filter(pa.types.is_struct, schema.types)
            is_embedded = any(one.get_field_index("bytes") >= 0 for one in structs)
            if is_embedded or {"audio", "audio_filepath", "file_name", "wav"} & set(schema.names):
                return Sign.STRONG
            # A table of text has neither, and the error of tokens says how to prepare it.
            has_bytes = any(one in (pa.binary(), pa.large_binary()) for one in schema.types)
            has_names = find_name(schema.names, *USUAL_NAMES["audio"], "segment_id")
            return Sign.WEAK if has_bytes or has_names else Sign.NONE
        if name.endswith(MEL_SUFFIX):
            return Sign.CERTAIN
        if is_audio(name) or TAR.search(name) or name.endswith(".scp"):
            return Sign.STRONG
        return Sign.WEAK if is_table(name) else Sign.NONE

    @staticmethod
    def discover(paths: list[str], arguments: Mapping[str, Any]) -> Discovered:
        columns, options = arguments.get("columns", {}), arguments.get("storage_options")
        root, is_said = arguments.get("root"), arguments.get("transcripts", True)
        reading = Reading(
            columns=columns, root=root, options=options, split=ALL, transcripts=is_said
        )
        return find_speech(paths, reading)

    def facts(self, scan: bool, tokenizer: str | None) -> tuple[Facts, LengthCounts]:
        parts, lengths, totals, types = self.data, LengthCounts(), Counter[str](), set[str]()
        languages = [_measure(speech, lengths, totals, types) for speech in parts]
        return {
            "kind": "utterances",
            "format": distinct(speech._corpus.payload.format for speech in parts),
            "dtype": ", ".join(sorted(types)),
            **{key: totals[key] for key in ("shards", "bytes", "truncated")},
            "features": parts[0]._settings.features,
            "bands": parts[0].bands,
            "normalize": parts[0]._settings.normalize,
            "utterances": sum(map(len, parts)),
            "samples": len(self.dataset),
            "hours": sum(speech.hours for speech in parts),
            "languages": _joined(languages),
            "skipped": added(speech.skipped for speech in parts),
        }, lengths

    @classmethod
    def totals(cls, inspectors: Sequence[Any], facts: Sequence[Facts]) -> Facts:
        # Not sums over the sources, which lack a value of `by` all of whose rows are left out.
        wholes = {id(data): data for one in inspectors for data in one.undivided}.values()
        payloads = [speech._corpus.payload for speech in wholes]
        shards = (one.shards if isinstance(one, StoredMels) else one.archives for one in payloads)
        return super().totals(inspectors, facts) | {
            "shards": len({shard for own in shards for shard in own} - {None}),
            "languages": _joined([one["languages"] for one in facts]),
            "skipped": added(speech.skipped for speech in wholes),
        }

    @staticmethod
    def lines(facts: Facts) -> Shown:
        bands, languages = facts.get("bands"), facts["languages"]
        return {
            "features": facts.get("features"),
            "bands": bands and f"{bands}, normalize={facts['normalize']}",
            "languages": next(iter(languages)) if len(languages) == 1 else len(languages),
            **SpeechInspector.columns(facts),
            "truncated": facts["truncated"] or None,
        }

    @staticmethod
    def columns(facts: Facts) -> Shown:
        left_out = {"left out": by_reason(facts["skipped"])} if "skipped" in facts else {}
        audio = duration(facts["hours"] * 3600)
        return {"utterances": facts["utterances"], "audio": audio, **left_out}

    @staticmethod
    def breakdown(facts: Facts) -> list[Shown]:
        languages = facts["languages"]
        if len(languages) < 2 or languages.keys() == {s["name"] for s in facts.get("sources", ())}:
            return []
        return [{"language": name} | SpeechInspector.columns(languages[name]) for name in languages]

    def entries(self, piece: Piece, sample: int, documents: bool) -> list[Entry]:
        table, row = locate(self.dataset, sample)[0]._corpus.table, piece.document
        language = table.languages[table.language_numbers[row]]
        own = {"utterance_id": table.ids[row], "language": language, "text": table.transcripts[row]}
        return [asdict(piece) | own]

    @staticmethod
    def cells(entry: Entry) -> Shown:
        return {
            "offset": entry["offset"] or None,
            "frames": entry["length"],
            "id": entry["utterance_id"],
            "language": entry["language"],
        }

    def tokens_of(self, entry: Entry) -> RowTokens:
        return _characters(entry["text"])

    def tokens_in(self, batch: Batch, row: int) -> RowTokens:
        return _characters(batch["transcripts"][row])

    @staticmethod
    def spans(tokens: RowTokens, decoder: Any) -> list[Span]:
        return [{"text": "".join(map(chr, tokens.ids.tolist())), "scored": None}]

    def picture(self, entry: Entry) -> np.ndarray:
        """Its mels; or where batches hold waveforms, its log spectrum."""
        if self._drawn is None or self._drawn[0] != entry["sample"]:  # packed clips share one
            self._drawn = entry["sample"], self._spectrum(self.dataset[entry["sample"]])
        speech, sample = locate(self.dataset, entry["sample"])
        rows, whole = speech._source.clips(np.array([sample]))[0], self._drawn[1]
        ends = np.cumsum(speech._corpus.payload.frames(rows))
        clips = np.split(whole, ends[:-1] * whole.shape[1] // ends[-1], axis=1)
        return clips[rows.tolist().index(entry["document"])]

    @staticmethod
    def _spectrum(sample: Mapping[str, Any]) -> np.ndarray:
        if "mel" in sample:
            return np.asarray(sample["mel"])
        audio = np.pad(sample["audio"], (0, _FFT))
        frames = np.lib.stride_tricks.sliding_window_view(audio, _FFT)[:: _FFT // 2]
        return np.log(np.abs(np.fft.rfft(frames * np.hanning(_FFT))).T + 1e-3)

    def samples_of(self, document: str) -> tuple[str, list[int]]:
        samples, first = [], 0
        for speech in parts_of(self.dataset):
            equal = pc.equal(speech._corpus.table.ids.arrow(), document.encode(errors="replace"))
            rows, counts = speech._source.clips(np.arange(len(speech)))
            places = np.flatnonzero(equal.to_numpy(zero_copy_only=False)[rows])
            samples += (first + np.cumsum(counts).searchsorted(places, "right")).tolist()
            first += len(speech)
        if samples:
            return document, samples
        raise ConfigError(
            f"It has no utterance with the id {document!r}. That may be in another split or "
            "source, or be left out."
        )


def _characters(text: str) -> RowTokens:
    return RowTokens(np.frombuffer(text.encode("utf-32-le", "replace"), np.uint32))


def _joined(tables: Sequence[Facts]) -> Facts:
    """The sums of several tables of languages, with the most hours first."""
    names = dict.fromkeys(name for table in tables for name in table)
    sums = {name: added(table[name] for table in tables if name in table) for name in names}
    return dict(sorted(sums.items(), key=lambda pair: -pair[1]["hours"]))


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
    return {
        name: {"utterances": int(count), "hours": float(length) / FRAMES_PER_SECOND / 3600}
        for name, count, length in zip(table.languages, counts, frames, strict=True)
        if count
    }
