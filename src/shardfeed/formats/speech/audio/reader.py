"""The one reader of audio corpora: the rows of any sources, in order."""

from collections.abc import Callable, Iterator, Sequence

from shardfeed import _native
from shardfeed._errors import DataError
from shardfeed._progress import progress
from shardfeed.formats.speech.audio import lhotse, unlisted
from shardfeed.formats.speech.audio.discovery import AudioSource
from shardfeed.formats.speech.audio.embedded import EmbeddedAudio, is_columnar, is_parquet
from shardfeed.formats.speech.audio.ids import UniqueIds, complete_ids
from shardfeed.formats.speech.audio.kaldi import kaldi_rows
from shardfeed.formats.speech.audio.manifests import AudioManifest
from shardfeed.formats.speech.audio.rows import AudioRecord, AudioRows, batched
from shardfeed.formats.speech.corpus import Reading
from shardfeed.storage.files import File

_Advance = Callable[[int], None]


def read_audio(sources: Sequence[AudioSource], reading: Reading) -> Iterator[tuple[int, AudioRows]]:
    """Batches of rows, each with the number of its source. Every row has an id."""
    unique = UniqueIds()
    sizes = [sum(file.size for file in source.files) + len(source.names) for source in sources]
    with progress("Listing utterances", sum(sizes)) as advance:
        for number, source in enumerate(sources):
            for rows in _rows_of(source, reading, advance):
                rows.ids = complete_ids(rows, unique)
                yield number, rows
            if source.layout != "audio manifest":
                advance(sizes[number])


def lists_audio(file: File, reading: Reading) -> bool:
    """Whether a table has columns of audio and of transcripts."""
    try:
        table = _opened(AudioSource.of_file("audio manifest", file), reading)
        return table is None or table.lists_audio()
    except DataError:
        return False


def _rows_of(source: AudioSource, reading: Reading, advance: _Advance) -> Iterator[AudioRows]:
    if source.layout == "Kaldi directory":
        return kaldi_rows(source.files, reading.transcripts)
    if source.layout == "LibriSpeech folder":
        return batched(unlisted.librispeech_records(source))
    if source.layout == "audio files":
        return batched(unlisted.loose_records(source, reading))
    if source.layout == "audio tar":
        try:
            return batched(unlisted.tar_records(source.files[0], reading))
        except _native.BrokenTar as error:
            if not reading.skip_missing:
                raise
            return batched([AudioRecord(source.files[0].name, fault=str(error))])
    if table := _opened(source, reading):
        return table.rows(advance)
    return batched(lhotse.cut_records(source.files[0], reading.columns, advance))


def _opened(source: AudioSource, reading: Reading) -> AudioManifest | EmbeddedAudio | None:
    """The reader of a table, or None if it is a Lhotse CutSet."""
    file = source.files[0]
    if is_columnar(file):
        embedded = EmbeddedAudio(file, reading)
        if embedded.column or not is_parquet(file):
            return embedded
    manifest = AudioManifest(file, reading, source.finder(reading))
    is_cut_set = manifest.table.format == "jsonl" and lhotse.is_cut_set(manifest.table.names)
    return None if is_cut_set else manifest
