"""LibriSpeech: each line of `19-198.trans.txt` is an id, such as 19-198-0001, and its words."""

import re
from collections.abc import Iterator, Sequence

from shardfeed.discovery import Folder
from shardfeed.formats.speech.layouts.side_files import clips_and_sides
from shardfeed.formats.speech.paths import is_audio, stem
from shardfeed.formats.speech.rows import Row, RowBatch, batched
from shardfeed.formats.speech.sources import Reading, SpeechLayout, SpeechSource, is_searched
from shardfeed.storage.paths import in_natural_order
from shardfeed.tables import read_lines
from shardfeed.tables.text import Advance

TRANSCRIPTS = ".trans.txt"


class LibriSpeech(SpeechLayout):
    """The clips of a chapter."""

    name = "LibriSpeech folder"

    def claim(self, folder: Folder, reading: Reading) -> Sequence[SpeechSource]:
        if not (lists := [name for name in folder.names if name.endswith(TRANSCRIPTS)]):
            return ()
        clips, sides = clips_and_sides(folder.names)
        files = folder.take(lists)
        if is_searched(folder) and sides:  # then each clip has a transcript of its own
            return ()
        if not is_searched(folder):
            prefixes = tuple(name.removesuffix(TRANSCRIPTS) for name in lists)
            beside = in_natural_order(folder.store.listdir(folder.path) or ())
            clips = [name for name in beside if is_audio(name) and name.startswith(prefixes)]
        folder.pass_over(clips)
        place = self.name, folder.path, folder.store, files, clips
        return [SpeechSource(*place, reader=self, base=folder.top)]

    def rows(self, source: SpeechSource, reading: Reading, advance: Advance) -> Iterator[RowBatch]:
        return batched(_records(source))


def _records(source: SpeechSource) -> Iterator[Row]:
    paths = {stem(name): source.prefix + name for name in source.names}
    unlisted = dict(paths)
    for file in source.files:
        for line, text in read_lines(file):
            name, *words = text.strip().split(maxsplit=1)
            parts = re.fullmatch(r"([^-]+)-([^-]+)-[^-]+", name)
            others = {"speaker": parts[1], "chapter": parts[2]} if parts else {}
            cause = f"there is no audio file {name}.flac. Restore it, or remove the line."
            fault = None if name in paths else f"{file}, line {line}: {cause}"
            unlisted.pop(name, None)
            yield Row(paths.get(name, name), "".join(words), name, others=others, fault=fault)
    for path in unlisted.values():
        fault = f"{source.base}/{path} has no transcript. Add its line to {source.files[0].name}."
        yield Row(path, fault=fault)
