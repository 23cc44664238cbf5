"""`sf.utterances` and the dataset that it returns."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from shardfeed._checks import flag, one_of, optional_integer, share
from shardfeed._errors import ConfigError, warn
from shardfeed.audio.features import FRAMES_PER_SECOND, planned_frames
from shardfeed.datasets.base import Dataset, RaggedDataset, checked_index
from shardfeed.datasets.batches import BatchOptions, Rows
from shardfeed.datasets.selection import Selection
from shardfeed.datasets.speech.batcher import SpeechBatcher
from shardfeed.datasets.speech.fields import TEXT_FIELDS
from shardfeed.datasets.speech.labels import Labeler
from shardfeed.datasets.speech.packing import ClipPlan, Packing
from shardfeed.datasets.speech.planned import SpeechMaps
from shardfeed.datasets.speech.processors import Processor
from shardfeed.datasets.speech.rows import UtteranceSource
from shardfeed.datasets.speech.settings import Normalize, SpeechSettings
from shardfeed.datasets.speech.subsets import (
    LimitedCorpus,
    by_share,
    by_value,
    packable,
    rows_named,
    usable,
    where,
)
from shardfeed.datasets.speech.whisper import MOST_FRAMES
from shardfeed.discovery import Inputs
from shardfeed.formats.fingerprints import RecordedTokenizer, identify
from shardfeed.formats.speech.corpus import SpeechCorpus
from shardfeed.formats.speech.opening import open_corpus
from shardfeed.formats.speech.sources import Reading
from shardfeed.storage.arrays import chunks
from shardfeed.storage.cache import digest
from shardfeed.storage.paths import Path, Paths, StorageOptions

_FRAMES_AN_HOUR = 100 * 3600
_ANY_FRAMES = 2**31
_BLOCK_BYTES = 4 << 20  # part of the order under shuffle="local"


def utterances(
    manifest: Inputs,
    *,
    split: str | None = None,
    transcripts: bool = True,
    processor: Any = None,
    features: Literal["whisper", "nemo", "cohere", "kaldi"] | None = None,
    bands: int | None = None,
    sample_rate: int | None = None,
    tokenizer: Any = None,
    prompt: Literal["whisper"] | None = None,
    normalize: Normalize = None,
    max_frames: int | None = None,
    max_tokens: int | None = None,
    too_long: Literal["skip", "truncate"] | None = None,
    mel_dtype: DTypeLike | None = None,
    columns: Mapping[str, str] | None = None,
    root: Path | None = None,
    language: str | None = None,
    durations: Literal["check", "measure", "cut"] = "check",
    skip_missing: bool = False,
    storage_options: StorageOptions | None = None,
) -> "Utterances":
    """Open audio, or stored mel spectrograms, with transcripts. The first call builds an index.

    Args:
        manifest: a manifest (Parquet, JSON lines, CSV or TSV), a tar, a folder, a pattern, or a
            list of these. For audio also a Lhotse CutSet or Shar, a Kaldi directory, LibriSpeech,
            or Hugging Face's Parquet or Arrow files. Or the rows themselves: a `datasets.Dataset`
            or `DatasetDict`, an Arrow table or a list of dicts.
        split: which files, and which rows by a column called split, to read; "all" reads every
            one. By default, a folder that is wholly named by split gives its training split.
        transcripts: False opens audio alone, for `crop` or for labels that a map gives. Any text
            is ignored, and by default no recording is too long.
        processor: a processor of transformers, or its model's name. It sets the features, their
            layout and padding, the tokenizer and the prompt, so that the model takes fields="hf".
        features: for audio, "whisper", "nemo", "cohere" or "kaldi" gives log-mels, and None gives
            waveforms.
        bands: of those features, if not the recipe's usual number.
        sample_rate: of waveforms, by default 16000. Audio at another rate is resampled.
        tokenizer: an object with `encode(text)`, or a function of `(text, language)`. Labels are
            its output, plus Whisper's prompt. Without one, batches hold transcripts instead.
        prompt: "whisper" puts each row's language and task tokens before its labels.
        normalize: "per_bin", "nemo", "whisper", "none", or `(mean, std)` with a value for each
            band. By default that of `features`, or what `shardfeed prepare` recorded; else
            "per_bin" for mels and "none" for waveforms.
        max_frames: longer utterances are left out, and counted in `skipped`. By default 3500, or
            all that the processor's model takes.
        max_tokens: an utterance with more scored labels keeps its row, but is not scored. By
            default 448 for Whisper's labels, and no limit for others.
        too_long: "skip" accepts that those limits lose over 10% of the audio, which is otherwise
            an error. "truncate" cuts frames and labels to them instead.
        mel_dtype: "float16" (the default without a processor) or "float32", for batches.
        columns: the manifest's names for ours, as in `{"transcript": "sentence"}`.
        root: the folder that holds the audio or the shards, if the manifest's paths are stale.
        language: of the utterances for which the corpus gives none.
        durations: what a manifest's duration of a whole file means. "check" makes audio that is
            longer a bad sample, "measure" ignores it, and "cut" reads only that much.
        skip_missing: leave out, and count in `skipped`, the rows whose file or member is missing
            and those of broken tars, instead of raising an error.
        storage_options: settings for an object store.
    """
    if too_long is not None:
        one_of("too_long", too_long, ("skip", "truncate"))
    if not flag("transcripts", transcripts) and tokenizer is not None:
        raise ConfigError("With transcripts=False there is no text for tokenizer=. Leave one out.")
    model = None if processor is None else Processor(processor, transcripts)
    if model and tokenizer is None:
        tokenizer = model.tokenizer
    if prompt is not None and one_of("prompt", prompt, ["whisper"]) and tokenizer is None:
        raise ConfigError(f"prompt={prompt!r} needs a tokenizer. Pass Whisper's as tokenizer=.")
    max_tokens, labeler = optional_integer("max_tokens", max_tokens), None
    if tokenizer is not None:
        labeler = Labeler(tokenizer, bool(prompt), max_tokens, too_long, model)
    settings = SpeechSettings(
        features, bands, sample_rate, normalize, mel_dtype, max_frames, too_long, labeler, model
    )
    if not transcripts and max_frames is None:
        settings.max_frames = _ANY_FRAMES
    reading = Reading(
        transcripts=transcripts,
        columns={} if columns is None else columns,
        root=root,
        options=storage_options,
        skip_missing=flag("skip_missing", skip_missing),
        language=language,
        split=split,
        durations=durations,
        features=settings.features,
        sample_rate=settings.sample_rate,
    )
    corpus = open_corpus(manifest, reading)
    settings.complete(corpus.payload)
    return Utterances(usable(corpus, settings.max_frames, too_long), settings)


class Utterances(RaggedDataset):
    """A map-style dataset of utterances, in the manifest's order. Made by `sf.utterances`."""

    _excluded = np.zeros(0, np.int64)  # rows of the corpus, sorted

    def __init__(self, selection: Selection, settings: SpeechSettings) -> None:
        self._selection = selection
        self._settings = settings
        self._corpus: SpeechCorpus = selection.population.corpus

    def __repr__(self) -> str:
        form = f"of {self.bands} bands" if self.bands else f"at {self._settings.sample_rate:,} Hz"
        packed = f".pack({one.frames / 100:g})" if (one := self._settings.packing) else ""
        view = f".crop({self._settings.crop:g})" if self._settings.crop else packed
        return f"Utterances({len(self._selection.rows):,} {form}, {self.hours:,.2f} hours){view}"

    def __len__(self) -> int:
        return self._source.size

    def __getitem__(self, index: int) -> dict[str, Any]:
        """`mel` [bands, frames] or `audio`, any `labels`, the text's keys, and those of maps."""
        return self._item(Rows.single(checked_index(index, len(self))))

    def _item(self, row: Rows) -> dict[str, Any]:
        """The sample of one row, with that row's seed."""
        batch = self._single.read(row)
        del batch["scored"]
        signal = "mel" if self.bands else "audio"
        batch[signal] = batch[signal][..., : batch.pop(f"{signal}_lengths")[0]]
        if (counts := batch.pop("token_lengths", None)) is not None and batch["labels"].ndim > 1:
            batch["labels"] = batch["labels"][:, : counts[0]]
        texts = {key: batch.pop(name)[0] for key, name in TEXT_FIELDS.items()}
        return {name: values[0] for name, values in batch.items()} | texts

    @property
    def bands(self) -> int | None:
        """None for waveforms."""
        return self._settings.bands

    @property
    def hours(self) -> float:
        """The length of all utterances as batches hold them, at 100 frames a second."""
        return self._selection.total / _FRAMES_AN_HOUR

    @property
    def skipped(self) -> dict[str, int]:
        """How many rows are left out for each reason that occurs, such as "too_long"."""
        skipped, selection = Counter(self._selection.skipped), self._selection
        if packing := self._settings.packing:  # which leaves long rows out as a filter does
            lengths = selection.population.lengths(selection.left_out("filtered"))
            count = int(np.count_nonzero(lengths > packing.frames))
            skipped.update(too_long=count, filtered=-count)
        return dict(+skipped)

    @property
    def unscored(self) -> int:
        """How many of the utterances that this process has read have more than `max_tokens`."""
        labeler = self._settings.labeler
        seen = np.array([*labeler.unscored] if labeler else [], np.int64)
        rows = self._selection.rows
        return int(np.sum(np.searchsorted(rows, seen, "right") - np.searchsorted(rows, seen)))

    def by(self, column: str) -> dict[str, "Utterances"]:
        """One dataset for each value of a manifest's column, sorted by value.

        Values are text, and an empty one is "unknown". Those that differ only in letter case are
        one, named as most rows spell it. Those with only skipped rows are left out.
        """
        return {key: self._part(part) for key, part in by_value(self._selection, column).items()}

    def split(self, /, *, by: str | None = None, **shares: float) -> dict[str, "Utterances"]:
        """Disjoint parts, as in `split(train=98, val=2)`, of about those shares.

        A hash of its id places each utterance, so it stays in its part when data is added,
        removed or reordered. Rows with the same audio are in one part.
        A part whose share is 0 is empty. With `by="speaker"`, a hash of that column's value places
        it, so that each value is in one part only.
        """
        return self._split(shares | {"by": by}, may_be_empty=False)

    def _split(self, shares: dict[str, Any], may_be_empty: bool) -> dict[str, "Utterances"]:
        shares = dict(shares)
        column = shares.pop("by", None)
        parts = by_share(self._selection, shares, column, may_be_empty)
        return {name: self._part(part) for name, part in parts.items()}

    def where(self, condition: str) -> "Utterances":
        """The utterances that meet a condition, such as `"duration >= 1 and language == 'en'"`.

        It may use `duration` in seconds, `chars_per_second`, `tokens` (the number of labels),
        `language`, `transcript`, `utterance_id` and the manifest's columns. A row with no value
        there fails it. The others are counted in `skipped["filtered"]`.
        """
        kept = self._part(where(self._selection, condition, self._settings.labeler))
        if (count := len(self._selection.rows)) and not len(kept._selection.rows):
            warn(
                f"None of the {count:,} utterances of {self._corpus.table.name} meets "
                f"{condition!r}. Check it; a row that has no value in one of its columns fails it."
            )
        return kept

    def exclude(self, utterances: str | Iterable[str]) -> "Utterances":
        """These utterances, of which those with some ids or that meet a condition are unscored.

        Each keeps its place in the order as a row of zeros, and so does a packed sample that holds
        one. A state saved without this loads with it. An id that the corpus lacks is an error.
        """
        return self._excluding([self], utterances)[0]

    @staticmethod
    def _excluding(parts: Sequence["Utterances"], which: Any) -> list["Utterances"]:
        """`exclude` for datasets that extend each other."""
        if isinstance(which, str):
            try:
                found = [where(one._selection, which, one._settings.labeler).rows for one in parts]
            except ConfigError as error:
                raise ConfigError(f"{error} To exclude() one id, put it in a list.") from None
        else:
            found = rows_named([part._corpus.table for part in parts], which)
        parts = [*map(copy.copy, parts)]
        for part, rows in zip(parts, found, strict=True):
            part._excluded = np.union1d(part._excluded, rows)
        return parts

    def pack(self, seconds: float, *, by: str | None = None, timestamps: float = 0) -> "Utterances":
        """Samples that each join whole clips of one language, so that little of them is padding.

        A sample has at most `seconds` of audio at the slowest of `speeds`, and at most `max_tokens`
        labels. `utterance_ids` and columns hold a list for each row.

        Args:
            seconds: the most audio in a sample. Longer clips are left out, and counted in
                `skipped`.
            by: a column. A sample's clips then have one value of it, and follow each other in the
                manifest, as the segments of a recording do.
            timestamps: the share of samples whose labels mark each clip's start and end, with
                Whisper's tokens. It is drawn anew in each pass.
        """
        settings, labeler = self._settings, self._settings.labeler
        frames = math.floor(share("seconds", seconds) * FRAMES_PER_SECOND)
        packing = Packing(frames, by, float(share("timestamps", timestamps)))
        if settings.packing or settings.crop:
            raise ConfigError("These utterances are packed or cropped already. Leave pack() out.")
        if not 1 <= frames <= 8_640_000 or packing.timestamps > 1:
            raise ConfigError(
                f"pack({seconds}, timestamps={timestamps}) is out of range. Give from 0.01 "
                "to 86,400 seconds, and a share from 0 to 1."
            )
        if (model := settings.processor) and frames > (width := model.input.pad_to or frames):
            raise model.contradiction(f"pack({seconds})", f"at most {width / 100:g} seconds")
        can_time = labeler and labeler.is_whispers(self._corpus.table) and frames <= MOST_FRAMES
        if timestamps and not can_time:
            raise ConfigError(
                "timestamps are Whisper's tokens for 0 to 30 s. Pass its processor= or tokenizer= "
                "to sf.utterances and pack at most 30 seconds, or leave timestamps out."
            )
        kept = packable(self._selection, frames, by, accepted=settings.too_long is not None)
        return self._part(kept, packing=packing, max_frames=min(settings.max_frames, frames))

    def crop(self, seconds: float) -> "Utterances":
        """A random stretch of each recording, drawn anew in each pass. Only that is read.

        A shorter recording is taken whole. It needs audio and `transcripts=False`. Under `speeds`
        it is the result that has this length.
        """
        settings, frames = self._settings, math.floor(share("seconds", seconds) * FRAMES_PER_SECOND)
        if not settings.decodes:
            raise ConfigError(
                f"{self._corpus.table.name} holds stored mels, and crop() needs audio. Open the "
                "audio that they were made from, with transcripts=False and features=."
            )
        if self._corpus.has_transcripts:
            raise ConfigError(
                "A crop would keep its whole recording's transcript. Pass transcripts=False to "
                "sf.utterances to train on the audio alone, or list segments in the manifest."
            )
        if settings.packing:
            raise ConfigError("These utterances are packed. Leave pack() or crop() out.")
        crop = frames / FRAMES_PER_SECOND
        most = int(planned_frames(np.array(crop), settings.features, settings.sample_rate))
        if not 0 < most <= (limit := min(settings.max_frames, settings.input.pad_to or most)):
            raise ConfigError(
                f"crop({seconds}) gives {most:,} frames. It needs at least one, and no more than "
                f"max_frames or the processor allow{f', which is {limit:,}' if most else ''}."
            )
        cut = self._selection.over(LimitedCorpus(self._corpus, most, truncate=True))
        return self._part(cut, crop=crop, max_frames=most)

    def augment(
        self,
        *,
        speeds: Sequence[float] | None = None,
        noise: Paths | None = None,
        snr: tuple[float, float] = (10, 20),
        noise_share: float = 1.0,
        rir: Paths | None = None,
        rir_share: float = 1.0,
        gain: tuple[float, float] | None = None,
        time_masks: int = 0,
        time_mask_share: float = 0.05,
        band_masks: int = 0,
        band_mask_width: int | None = None,
        storage_options: StorageOptions | None = None,
    ) -> "Utterances":
        """These utterances, changed at random: anew in each pass, and alike at any world size.

        The order is speed, room, noise, gain, any maps, and masks. A second call adds to the first.

        Args:
            speeds: each row is played at one of these, which changes its pitch too. A speed that
                would make it longer than `max_frames` becomes 1. They are part of the order.
            noise: a folder or manifest of audio, from which a random stretch is added.
            snr: the range of the ratio of speech to noise, in dB.
            noise_share: the share of rows that get noise.
            rir: a folder or manifest of rooms' impulse responses, of which a random one is applied.
                The speech keeps its length, its timing and its loudness.
            rir_share: the share of rows that get a room.
            gain: the range of a change of volume, in dB. Nothing is clipped.
            time_masks: how many stretches of frames to mask, as SpecAugment does.
            time_mask_share: the most of a row's frames that one takes.
            band_masks: how many runs of bands to mask.
            band_mask_width: the most bands that one takes. By default a third, and at most 27.
            storage_options: settings for the object store of `noise` and `rir`.
        """
        settings = self._settings
        if not settings.decodes and any(one is not None for one in (speeds, noise, rir, gain)):
            raise ConfigError(
                f"{self._corpus.table.name} holds stored mels, but rir, gain, speeds and noise "
                "need audio. Open the audio with features=, or use only time_masks and band_masks."
            )
        augmentation = settings.augmentation.with_masks(
            time_masks, time_mask_share, band_masks, band_mask_width
        )
        if (time_masks or band_masks) and not settings.bands:
            raise ConfigError(
                "time_masks and band_masks need mels, and these utterances give waveforms. Pass "
                "features= to sf.utterances, or let the model mask its own features."
            )
        if speeds is not None:
            augmentation = augmentation.with_speeds(speeds)
        if noise is not None:
            augmentation = augmentation.with_noise(noise, snr, noise_share, storage_options)
        if rir is not None:
            augmentation = augmentation.with_rooms(rir, rir_share, storage_options)
        if gain is not None:
            augmentation = augmentation.with_gain(gain)
        return self._part(self._selection, augmentation=augmentation)

    def _part(self, selection: Selection, **settings: Any) -> "Utterances":
        """Other rows, with the same maps and, but for those given, settings."""
        part = copy.copy(self)
        part._selection = selection
        if settings:
            part._settings = copy.copy(self._settings)
            vars(part._settings).update(settings)
        return part

    def _amount(self, unit: str) -> float | None:
        return self.hours if unit == "hours" else None

    @cached_property
    def _single(self) -> SpeechBatcher:
        return self._batcher({"default": self}, BatchOptions(("speech", *TEXT_FIELDS.values())))

    @cached_property
    def _source(self) -> UtteranceSource:
        settings, selection = self._settings, self._selection
        plan = ClipPlan(selection, settings) if settings.packing else None
        has_maps = bool(self._maps)
        return UtteranceSource(self._corpus, settings, has_maps, selection, plan, self._excluded)

    def _identity(self) -> dict[str, Any]:
        speeds, packing = self._settings.augmentation.speeds, self._settings.packing
        packed = packing and {"pack_frames": packing.frames, "by": packing.by, "samples": len(self)}
        return {
            "kind": "utterances",
            "utterances": len(self._selection.rows),
            "frames": self._selection.total,
            "rows": self._selection.checksum,
            **self._corpus.identity,
            **({"speeds": [*speeds]} if speeds else {}),
            **({"crop": crop} if (crop := self._settings.crop) else {}),
            **(packed or {}),
        }

    def _facts(self) -> dict[str, Any]:
        settings, labeler = self._settings, self._settings.labeler
        statistics = [values.astype("<f4").tobytes().hex() for values in settings.statistics]
        extractor = settings.processor and settings.processor.extractor
        facts = {
            "tokenizer": labeler and labeler.fingerprint(self._corpus.table),
            "audio": self._corpus.payload.sample_digest[:16],
            "features": settings.features if settings.bands else "waveforms",
            "bands": settings.bands,
            "sample_rate": settings.sample_rate,
            "normalize": digest(statistics)[:16] if statistics else settings.normalize,
            "extractor": None if extractor is None else type(extractor).__name__,
            "packing": None if (plan := self._source.plan) is None else plan.checksum,
        }
        return {name: value for name, value in facts.items() if value is not None}

    @property
    def _tokenizer(self) -> RecordedTokenizer | None:
        """None if there is none, or only a function."""
        labeler = self._settings.labeler
        return identify(labeler.encoder.owner) if labeler else None

    @property
    def _block(self) -> int:
        frame_bytes = self._corpus.payload.mean_bytes_per_frame
        return max(1, _BLOCK_BYTES * len(self) // max(1, frame_bytes * self._selection.total))

    @classmethod
    def _batcher(cls, sources: Mapping[str, Dataset], options: BatchOptions) -> SpeechBatcher:
        parts = {}
        for name, source in sources.items():
            if not isinstance(source, Utterances):
                raise ConfigError(
                    f"The source {name!r} is not speech, so it cannot share a batch with "
                    "utterances. Give each kind its own loader."
                )
            parts[name] = source._source
        has_maps = any(part.has_maps for part in parts.values())
        return SpeechBatcher(parts, options, SpeechMaps(sources) if has_maps else None)

    def _lengths(self, samples: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        return self._source.frames(samples, seeds)

    def _label_lengths(self, samples: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        return self._label_bounds(samples)

    @cached_property
    def _label_bounds(self) -> Callable[[np.ndarray], np.ndarray]:
        return self._source.label_bounds()

    @cached_property
    def _longest_labels(self) -> int:
        bounds = (self._label_bounds(np.arange(one.start, one.stop)) for one in chunks(len(self)))
        return max((int(some.max()) for some in bounds), default=0)

    @property
    def _padding(self) -> tuple[int | None, int | None]:
        own = self._settings.input
        return own.pad_to, own.pad_multiple if own.pad_multiple > 1 else None

    @property
    def _longest(self) -> int:
        return self._source.longest

    @property
    def _total_length(self) -> int:
        return self._selection.total
