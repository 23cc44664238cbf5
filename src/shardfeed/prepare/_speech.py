"""Audio -> mel tars and a manifest."""

import contextlib
import itertools
import os
import pickle
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from shardfeed import audio
from shardfeed._checks import import_extra, integer, one_of
from shardfeed._errors import ConfigError, warn
from shardfeed.formats.mel_writer import Kinds, MelWriter, write_manifest
from shardfeed.formats.metadata import NAME, Metadata, parse_metadata
from shardfeed.formats.speech.audio.discovery import find_audio
from shardfeed.formats.speech.corpus import AUDIO_COLUMNS, Reading
from shardfeed.formats.speech.opening import find_paths
from shardfeed.prepare._clips import Clip, ClipLister, Listed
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
from shardfeed.storage.paths import Paths, StorageOptions, resolve

MANIFEST = "manifest.parquet"

_CLEARLY_LONGER = 0.5  # seconds by which a file outlasts its duration before it is cut to that
_BLOCK = 64  # clips that count as one input


def speech(
    inputs: Paths,
    *,
    features: str,
    out: PathLike,
    bands: int | None = None,
    mel_dtype: str = "float16",
    language: str | None = None,
    language_pattern: str | None = None,
    columns: Mapping[str, str] | None = None,
    root: PathLike | None = None,
    shard_utterances: int = 5000,
    skip_bad: bool = False,
    workers: int | None = None,
    ray: str | None = None,
    storage_options: StorageOptions | None = None,
) -> Summary:
    """Turn audio into mel tars and `manifest.parquet`, in input order. A rerun finishes the rest.

    Args:
        inputs: corpus folders, manifests, tars or audio files; patterns and URLs too.
        features: the log-mel recipe: "whisper", "nemo", "cohere" or "kaldi".
        out: a new or empty folder, on a disk or in a bucket.
        bands: by default 80, and 128 for "cohere". Whisper large-v3 needs 128.
        mel_dtype: "float32" takes twice the space, and keeps the noise of all but silent bands.
        language: of the clips for which neither the corpus nor `language_pattern` gives one.
        language_pattern: a regular expression whose group finds the language in an audio path.
        columns: a manifest's own names for "audio", "transcript", "language", "segment_id",
            "offset", "end", "duration" and "channel".
        root: the folder that holds a manifest's audio, if it has moved.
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
    columns = {one_of("column", key, AUDIO_COLUMNS): name for key, name in (columns or {}).items()}
    reading = Reading(columns=columns, root=root, options=storage_options, language=language)
    lister = ClipLister(reading, language_pattern)
    for module in ("soundfile", "soxr"):
        import_extra(module, "audio")

    corpora = find_paths(inputs, storage_options)
    sources = find_audio(corpora, reading, str(run.folder))
    settings = [features, bands, mel_dtype, language, language_pattern, columns, shard_utterances]
    command = Metadata(
        kind="speech",
        finished=False,
        job=digest([settings, _BLOCK]),
        features=features,
        bands=bands,
        normalize=recipe.normalize,
    )
    # Unbuffered, so that a full disk shows once, where it can be explained.
    with tempfile.TemporaryFile(buffering=0) as spool:
        work = _Extractor(features, bands, mel_dtype)
        job = _SpeechConversion(command, work, shard_utterances, spool)
        job.note(lister.clips(sources), run.reject)
        job.kinds = lister.kinds.common()
        job.accept_first_release(_finished_job(str(run.folder), storage_options))
        return run.complete(job, corpora)


def _finished_job(folder: str, options: StorageOptions | None) -> str | None:
    """The hash of the inputs and settings from which `folder` was made, if it is finished."""
    store, path = resolve(folder, options)
    file = store.stat(f"{path}/{NAME}")
    metadata = parse_metadata(file) if file else None
    return metadata.job if metadata and metadata.finished else None


class _Extracted(NamedTuple):
    """A clip's features."""

    clip: Clip
    mel: np.ndarray
    samples: int
    was_cut: bool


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
            was_cut = len(samples) / audio.RATE > (clip.limit or np.inf) + _CLEARLY_LONGER
            if was_cut:
                samples = clip.audio._replace(duration=clip.limit).decode(audio.RATE)
            mel = audio.log_mel(samples, self.features, self.bands, self.dtype)
        except audio.AudioError as error:
            return Result(None, [f"{clip}: {error}. Fix, convert or remove it."])
        return Result(_Extracted(clip, mel, len(samples), was_cut))


class _SpeechConversion(Conversion):
    """Clips to mel tars. A block of clips counts as one input."""

    counted = ("utterances", "frames", "samples")
    unit = "clips"
    task_weight = 4 << 20

    def __init__(self, command: Metadata, work: _Extractor, limit: int, spool: IO[bytes]) -> None:
        self.command = command
        self.work = work
        self.marks: list[str] = []
        self.total = 0
        self.kinds: Kinds = {}
        self._limit = limit
        self._spool = spool
        self._first_release_mark: list[str] = []
        self._has_warned_of_cut = False

    def note(self, listed: Iterator[Listed], reject: Callable[[str], None]) -> None:
        """List the corpus to disk, so that a missing file shows at once and memory stays flat."""
        while block := list(itertools.islice(listed, _BLOCK)):
            for message in block:
                if isinstance(message, str):
                    reject(message)
            self._keep(block)
            versions = list(map(_version, block))
            kept = [None if isinstance(c, str) else [c.id, c.others] for c in block]
            self.marks.append(digest([self.marks[-1:], versions, kept]))
            self._first_release_mark = [digest([self._first_release_mark, versions])]
            self.total += len(block)

    def accept_first_release(self, finished_job: str | None) -> None:
        """Know a folder that release 0.1 finished, whose marks cover no ids or other columns."""
        if finished_job == digest([self.command.job, self._first_release_mark]):
            self.marks[-1:] = self._first_release_mark

    def _keep(self, block: list[Listed]) -> None:
        try:
            rest = pickle.dumps(block)
            while rest:
                rest = rest[self._spool.write(rest) :]
        except OSError as error:
            raise ConfigError(
                f"Cannot write the list of clips to {tempfile.gettempdir()}: {error.strerror}. "
                "Make room or set TMPDIR, and run the same command again."
            ) from error

    def done_before(self, start: int) -> int:
        return start * _BLOCK

    def parts(self, start: int) -> Iterator[Iterable[InputPart]]:
        self._spool.seek(0)
        for number in range(len(self.marks)):
            block = pickle.load(self._spool)
            if number >= start:
                yield [InputPart(clip, _weight(clip), 1) for clip in block]

    def open_shard(self, stem: Path) -> OpenShard:
        return _MelShard(MelWriter(stem, self.kinds), self._limit, self._note_cut)

    def conclude(self, stems: Sequence[Path], scratch: Path) -> list[str]:
        pieces = [stem.with_suffix(".parquet") for stem in stems]
        write_manifest(pieces, scratch / MANIFEST, self.kinds)
        return [MANIFEST]

    def _note_cut(self, clip: Clip) -> None:
        if not self._has_warned_of_cut:
            warn(
                f"{clip}: it is clearly longer than its duration of {clip.limit} s, and is cut to "
                "that as NeMo would cut it, like any others of its kind. If the transcripts cover "
                "the whole files, correct or remove the durations, and prepare a new folder."
            )
        self._has_warned_of_cut = True


def _version(clip: Listed) -> object:
    """What a clip's features depend on. Finished folders keep a hash of it, so it never changes."""
    if isinstance(clip, str):
        return None
    file, offset, size = clip.audio.encoded
    times = [clip.audio.start if clip.is_segment else None, clip.audio.duration or clip.limit]
    channel = [] if clip.audio.channel is None else [clip.audio.channel]
    described = [clip.source, clip.transcript, clip.language]
    return [[offset, size, file.version], *described, *times, *channel]


def _weight(clip: Listed) -> int:
    size = clip.audio.encoded.size if isinstance(clip, Clip) and not clip.is_segment else 0
    return max(size or 0, 1 << 17)


class _MelShard(OpenShard):
    """A tar of up to `limit` utterances."""

    def __init__(self, writer: MelWriter, limit: int, note_cut: Callable[[Clip], None]) -> None:
        self.counts = Counter()
        self._writer = writer
        self._limit = limit
        self._note_cut = note_cut

    def add(self, value: _Extracted) -> bool:
        clip, mel, samples, was_cut = value
        if was_cut:
            self._note_cut(clip)
        source = os.fsencode(clip.source).decode(errors="replace")
        seconds = samples / audio.RATE
        self._writer.write(
            clip.id, mel, clip.transcript, clip.language, seconds, source, clip.others
        )
        self.counts.update(utterances=1, frames=mel.shape[1], samples=samples)
        return self.counts["utterances"] >= self._limit

    def close(self) -> list[str]:
        with open(self._writer.close(), "rb") as rows:
            os.fsync(rows.fileno())  # a rerun after a power cut builds the manifest from them
        return [self._writer.path.name]

    def abandon(self) -> None:
        with contextlib.suppress(OSError):
            self._writer.discard()
