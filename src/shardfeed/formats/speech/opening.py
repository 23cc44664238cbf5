"""From the user's paths to a corpus."""

from shardfeed.formats.speech.corpus import Reading, SpeechCorpus
from shardfeed.formats.speech.mels import open_mels
from shardfeed.formats.speech.sources import find_sources
from shardfeed.storage.paths import Paths


def open_corpus(paths: Paths, reading: Reading) -> SpeechCorpus:
    return open_mels(find_sources(paths, reading.options), reading)
