"""Audio -> mel tars and a manifest."""

import contextlib
import functools
import io
import itertools
import os
import pickle
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from shardfeed._checks import import_extra, integer, one_of
from shardfeed._errors import ConfigError
from shardfeed._progress import progress
from shardfeed.formats.mel_writer import MelWriter, write_manifest
from shardfeed.formats.metadata import Metadata
from shardfeed.prepare._clips import Clip, Listed, is_audio, stem
from shardfeed.prepare._corpora import find_corpora, list_clips
from shardfeed.prepare._features import RATE, RECIPES, decode, log_mel
from shardfeed.prepare._manifests import COLUMNS, Manifest
from shardfeed.prepare._pipeline import (
    Conversion,
    InputPart,
    OpenShard,
    Preparation,
    Result,
    Summary,
)
from shardfeed.storage.indexes import digest
from shardfeed.storage.paths import Path as PathLike
from shardfeed.storage.paths import Paths, StorageOptions

MANIFEST = "manifest.parquet"

_UNDETERMINED = "und"  # as in BCP 47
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
        features: the log-mel recipe: "whisper", "nemo" or "cohere".
        out: a new or empty folder.
        bands: by default 80, and 128 for "cohere". Whisper large-v3 needs 128.
        mel_dtype: "float32" takes twice the space, and keeps the noise of all but silent bands.
        language: of the clips for which neither the corpus nor `language_pattern` gives one.
        language_pattern: a regular expression whose group finds the language in an audio path.
        columns: a manifest's own names for "audio", "transcript", "language", "offset" and
            "duration".
        root: the folder that holds a manifest's audio, if it has moved.
        shard_utterances: how many utterances go into a tar.
        skip_bad: count bad records and list them in `skipped.log`, instead of stopping.
        workers: how many processes; by default one a core.
        ray: the address of a Ray cluster to work on, or "auto". Its nodes must see the audio.
        storage_options: for inputs in an object store.
    """
    run = Preparation(out, workers, ray, skip_bad)
    recipe = RECIPES[one_of("features", features, RECIPES)]
    bands = recipe.bands if bands is None else integer("bands", bands, 1, 128)
    mel_dtype = one_of("mel_dtype", mel_dtype, ("float16", "float32"))
    shard_utterances = integer("shard_utterances", shard_utterances)
    columns = {one_of("column", key, COLUMNS): name for key, name in (columns or {}).items()}
    label = _labeller(language, language_pattern)
    for module in ("soundfile", "soxr"):
        import_extra(module, "audio")

    manifest = functools.partial(Manifest, columns=columns, root=root, options=storage_options)
    corpora = find_corpora(inputs, storage_options)
    listed = map(label, list_clips(corpora, manifest, str(run.folder)))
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
        job = _SpeechJob(command, work, shard_utterances, spool)
        job.note(listed, run.reject)
        return run.complete(job, corpora)


def _labeller(language: str | None, pattern: str | None) -> Callable[[Listed], Listed]:
    """The function that gives a clip its language, if the corpus has not."""
    if language is not None and not (isinstance(language, str) and language):
        raise ConfigError(f'language must be a code such as "en", not {language!r}.')
    try:
        compiled = None if pattern is None else re.compile(pattern)
    except (re.error, TypeError) as error:
        raise ConfigError(f"language_pattern {pattern!r} cannot be compiled: {error}.") from None
    if compiled and compiled.groups != 1:
        raise ConfigError(f"language_pattern {pattern!r} needs one group, as in 'fleurs-(..)-'.")

    def label(clip: Listed) -> Listed:
        if isinstance(clip, str) or clip.language:
            return clip
        found = compiled and (compiled.search(clip.source) or compiled.search(clip.audio.file.path))
        if compiled and not (found and found[1]) and language is None:
            return f"{clip}: the path does not match {pattern!r}. Give --language for such clips."
        return clip._replace(language=(found and found[1]) or language or _UNDETERMINED)

    return label


class _Utterance(NamedTuple):
    name: str
    mel: np.ndarray
    transcript: str
    language: str
    samples: int
    source: str


@dataclass(frozen=True)
class _Extractor:
    """The workers' function."""

    features: str
    bands: int
    dtype: str

    def __call__(self, clips: list[Listed]) -> list[Result]:
        return [Result(None, [c]) if isinstance(c, str) else self._extract(c) for c in clips]

    def _extract(self, clip: Clip) -> Result:
        audio = clip.audio
        # A stretch of a long recording is sought; anything else is best read in one go.
        sought = clip.offset is not None and audio.member is None
        try:
            with audio.file.open(1 << 16) if sought else io.BytesIO(audio.read()) as stream:
                samples = decode(stream, clip.offset, clip.duration)
            with np.errstate(all="ignore"):
                mel = log_mel(samples, self.features, self.bands, self.dtype)
            if not np.isfinite(mel).all():
                raise ValueError("its samples lie far outside -1 to 1")
        except ValueError as error:
            return Result(None, [f"{clip}: {error}. Mend, convert or remove it."])
        finally:
            if sought:  # libsndfile hides the errors of a stream, and they are not the clip's fault
                audio.file.read(0, min(audio.size, 1))
        source = os.fsencode(clip.source).decode(errors="replace")
        name = re.split(r"[/\\]", source)[-1]
        # Readers pass over hidden members, and over the spaces around a manifest's ids.
        name = re.sub(r"^[\s.]+|\s+$", "", stem(name) if is_audio(name) else name) or "clip"
        if clip.offset:
            name += f"_{round(clip.offset * 1000)}"
        language = clip.language or _UNDETERMINED
        return Result(_Utterance(name, mel, clip.transcript, language, len(samples), source))


class _SpeechJob(Conversion):
    counted = ("utterances", "frames", "samples")
    unit = "clips"
    task_weight = 4 << 20

    def __init__(self, command: Metadata, work: _Extractor, limit: int, spool: IO[bytes]) -> None:
        self.command = command
        self.work = work
        self.marks: list[str] = []
        self.total = 0
        self._limit = limit
        self._spool = spool

    def note(self, listed: Iterator[Listed], reject: Callable[[str], None]) -> None:
        """List the corpus to disk, so that a missing file shows at once and memory stays flat."""
        with progress("Listing clips", None, "clips") as advance:
            while block := list(itertools.islice(listed, _BLOCK)):
                for message in block:
                    if isinstance(message, str):
                        reject(message)
                self._keep(block)
                self.marks.append(digest([self.marks[-1:], list(map(_version, block))]))
                self.total += len(block)
                advance(len(block))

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
        return _MelShard(MelWriter(stem), self._limit)

    def conclude(self, stems: Sequence[Path], scratch: Path) -> list[str]:
        write_manifest([stem.with_suffix(".parquet") for stem in stems], scratch / MANIFEST)
        return [MANIFEST]


def _version(clip: Listed) -> object:
    if isinstance(clip, str):
        return None
    stored = [clip.audio.start, clip.audio.size, clip.audio.file.version]
    return [stored, clip.source, clip.transcript, clip.language, clip.offset, clip.duration]


def _weight(clip: Listed) -> int:
    size = clip.audio.size if isinstance(clip, Clip) and clip.offset is None else 0
    return max(size, 1 << 17)


class _MelShard(OpenShard):
    def __init__(self, writer: MelWriter, limit: int) -> None:
        self.counts = Counter()
        self._writer = writer
        self._limit = limit

    def add(self, value: _Utterance) -> bool:
        name, mel, transcript, language, samples, source = value
        self._writer.write(name, mel, transcript, language, samples / RATE, source)
        self.counts.update(utterances=1, frames=mel.shape[1], samples=samples)
        return self.counts["utterances"] >= self._limit

    def close(self) -> list[str]:
        with open(self._writer.close(), "rb") as rows:
            os.fsync(rows.fileno())  # a rerun after a power cut builds the manifest from them
        return [self._writer.path.name]

    def abandon(self) -> None:
        with contextlib.suppress(OSError):
            self._writer.discard()
