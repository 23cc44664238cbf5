"""Audio -> mel tars and a manifest."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from shardfeed import audio
from shardfeed._checks import import_extra, integer, one_of
from shardfeed.discovery import Inputs
from shardfeed.formats.mel_writer import MelWriter, write_manifest
from shardfeed.formats.metadata import MANIFEST, Metadata
from shardfeed.formats.speech.opening import Audio, corpus_of, find_speech
from shardfeed.formats.speech.payload import advised
from shardfeed.formats.speech.sources import Reading
from shardfeed.prepare._clips import Clip, ClipLister, Listed, compiled_pattern
from shardfeed.prepare._pipeline import (
    Conversion,
    InputPart,
    OpenShard,
    Preparation,
    Result,
    Summary,
)
from shardfeed.storage.cache import digest
from shardfeed.storage.paths import Path as PathLike
from shardfeed.storage.paths import StorageOptions

_REVISION = 2  # of the features, so that a rerun never mixes shards of two
_BLOCK = 64  # rows that count as one input


def speech(
    inputs: Inputs,
    *,
    features: str,
    out: PathLike,
    bands: int | None = None,
    mel_dtype: str = "float16",
    language: str | None = None,
    language_pattern: str | None = None,
    columns: Mapping[str, str] | None = None,
    root: PathLike | None = None,
    split: str | None = None,
    durations: Literal["check", "measure", "cut"] = "check",
    shard_utterances: int = 5000,
    skip_bad: bool = False,
    workers: int | None = None,
    ray: str | None = None,
    storage_options: StorageOptions | None = None,
) -> Summary:
    """Turn audio into mel tars and `manifest.parquet`, in input order. A rerun finishes the rest.

    Args:
        inputs: corpus folders, manifests, tars or audio files; patterns and URLs too. In Python,
            also data in memory.
        features: the log-mel recipe: "whisper", "nemo", "cohere", "kaldi" or "w2v-bert".
        out: a new or empty folder, on a disk or in a bucket.
        bands: by default 80, and 128 for "cohere". Whisper large-v3 needs 128.
        mel_dtype: "float16" is used for each utterance that it holds accurately. "float32" takes
            twice the space.
        language: of the clips for which neither the corpus nor `language_pattern` gives one.
        language_pattern: a regular expression whose group finds the language in an audio path.
        columns: a manifest's own names for "audio", "transcript", "language", "segment_id",
            "offset", "end", "duration" and "channel".
        root: the folder that holds a manifest's audio, if it has moved.
        split: the split to read, by the names of files or by a column `split`; or "all".
        durations: what the stated duration of a whole file means. With "check" a longer file is a
            bad record, "measure" ignores it, and "cut" reads only that much.
        shard_utterances: how many utterances go into a tar.
        skip_bad: count bad records and list them in `skipped.log`, instead of stopping.
        workers: how many processes; by default one a core.
        ray: the address of a Ray cluster to work on, or "auto". Its nodes must see the audio.
        storage_options: for inputs or an output in an object store.
    """
    run = Preparation(out, workers, ray, skip_bad, storage_options)
    recipe = audio.FEATURES[one_of("features", features, audio.FEATURES)]
    bands = recipe.bands if bands is None else integer("bands", bands, 1, 128)
    mel_dtype = one_of("mel_dtype", mel_dtype, ("float16", "float32"))
    shard_utterances = integer("shard_utterances", shard_utterances)
    pattern = compiled_pattern(language_pattern)
    reading = Reading(
        columns=columns or {},
        root=root,
        options=storage_options,
        language=language,
        split=split,
        durations=durations,
        skip_missing=True,
        single_pass=True,
    )
    import_extra("soxr", "audio")

    found = find_speech(inputs, reading, Audio(reading))
    corpus = corpus_of(found, replace(reading, language=None))  # the pattern comes before it
    settings = [features, bands, mel_dtype, language, language_pattern, shard_utterances, _REVISION]
    command = Metadata(
        kind="speech",
        finished=False,
        job=digest([settings, _BLOCK]),
        features=features,
        bands=bands,
        normalize=recipe.normalize,
    )
    lister, work = ClipLister(corpus, language, pattern), _Extractor(features, bands, mel_dtype)
    job = _SpeechConversion(command, work, lister, len(corpus), shard_utterances)
    job.look_through(run.reject)
    return run.complete(job, found.inputs)


@dataclass(frozen=True)
class _Extractor:
    """The workers' function."""

    features: str
    bands: int
    dtype: str

    def __call__(self, clips: list[Listed]) -> list[Result]:
        return [Result(None, [c]) if isinstance(c, str) else self._extract(c) for c in clips]

    def _extract(self, clip: Clip) -> Result:
        try:
            samples = clip.audio.decode(audio.RATE)
            mel = audio.log_mel(samples, self.features, self.bands, self.dtype)
            count = len(samples)
            if math.isfinite(planned := clip.audio.planned):  # as a batch would hold it
                mel = mel[:, : max(1, int(audio.planned_frames(np.array(planned), self.features)))]
                count = min(count, round(planned * audio.RATE))
        except audio.AudioError as error:
            return Result(None, [f"{clip}: {advised(error)}"])
        return Result((clip, np.ascontiguousarray(mel), count))


class _SpeechConversion(Conversion):
    """Clips to mel tars. A block of clips counts as one input."""

    counted = ("utterances", "frames", "samples")
    unit = "clips"
    task_weight = 4 << 20

    def __init__(
        self, command: Metadata, work: _Extractor, lister: ClipLister, total: int, limit: int
    ) -> None:
        self.command, self.work = command, work
        self.sizes = [min(_BLOCK, total - first) for first in range(0, total, _BLOCK)]
        self.marks: list[str] = []
        self._lister, self._limit = lister, limit

    def look_through(self, reject: Callable[[str], None]) -> None:
        """Find every clip first, so that a missing file shows at once."""
        for block in self._blocks(0):
            for message in block:
                if isinstance(message, str):
                    reject(message)
            self.marks.append(digest([self.marks[-1:], [*map(_version, block)]]))

    def parts(self, start: int) -> Iterator[Iterable[InputPart]]:
        return (
            [InputPart(clip, _weight(clip), 1) for clip in block] for block in self._blocks(start)
        )

    def open_shard(self, stem: Path) -> OpenShard:
        return _MelShard(MelWriter(stem, self._lister.kinds), self._limit)

    def conclude(self, stems: Sequence[Path], scratch: Path) -> list[str]:
        pieces = [stem.with_suffix(".parquet") for stem in stems]
        write_manifest(pieces, scratch / MANIFEST, self._lister.kinds)
        return [MANIFEST]

    def _blocks(self, start: int) -> Iterator[list[Listed]]:
        for number, size in enumerate(self.sizes[start:], start):
            yield self._lister.clips(number * _BLOCK + np.arange(size))


def _version(clip: Listed) -> object:
    """What a clip's members in a tar depend on."""
    if isinstance(clip, str):
        return None
    (file, offset, size), *part = clip.audio
    return [offset, size, file.version, file.change, *map(str, part), *clip[1:-1]]


def _weight(clip: Listed) -> int:
    size = clip.audio.encoded.size if isinstance(clip, Clip) and not clip.audio.duration else 0
    return max(size or 0, 1 << 17)


class _MelShard(OpenShard):
    """A tar of up to `limit` utterances."""

    def __init__(self, writer: MelWriter, limit: int) -> None:
        self.counts = Counter()
        self._writer = writer
        self._limit = limit

    def add(self, value: tuple[Clip, np.ndarray, int]) -> bool:
        clip, mel, samples = value
        seconds = samples / audio.RATE
        self._writer.write(
            clip.id, mel, clip.transcript, clip.language, seconds, clip.source, clip.others
        )
        self.counts.update(utterances=1, frames=mel.shape[1], samples=samples)
        return self.counts["utterances"] >= self._limit

    def close(self) -> list[str]:
        with open(self._writer.close(), "rb") as rows:
            os.fsync(rows.fileno())  # a rerun after a power cut builds the manifest from them
        return [self._writer.path.name]

    def abandon(self) -> None:
        self._writer.discard()
