"""How utterances become rows of a batch, and which sources can share one."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from shardfeed._errors import ConfigError
from shardfeed.datasets.batches import Fields, field_names
from shardfeed.datasets.speech.labels import Labeler
from shardfeed.datasets.speech.selection import Selection
from shardfeed.formats.speech.corpus import SpeechCorpus

NORMALIZATIONS = ("none", "per_bin", "nemo", "whisper")  # as the kernel numbers them
MEL_FIELDS = frozenset({"mel", "input_features"})
TOKENIZED_FIELDS = ("labels", "token_lengths", "num_targets")

_PRESETS = {
    "speech": ("mel", "mel_lengths", "labels", "token_lengths", "languages"),
    "hf": ("input_features", "attention_mask", "labels"),
}
_WITHOUT_TOKENIZER = _PRESETS | {"speech": ("mel", "mel_lengths", "transcripts", "languages")}
_OTHERS = ("utterance_ids", "transcripts", "source_ids", "sample_ids", *TOKENIZED_FIELDS)


@dataclass(frozen=True, eq=False)
class Recipe:
    """The settings of one call of `utterances`, which the dataset's parts share.

    Its methods take rows of the corpus, and give one value each.
    """

    corpus: SpeechCorpus
    max_frames: int
    normalize: str
    dtype: np.dtype
    labeler: Labeler | None

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        kept: np.ndarray = np.minimum(self.corpus.frames[rows].astype(np.int64), self.max_frames)
        return kept

    def ids(self, rows: np.ndarray) -> list[str]:
        return self.corpus.ids.take(rows)

    def transcripts(self, rows: np.ndarray) -> list[str]:
        return self.corpus.transcripts.take(rows)

    def languages(self, rows: np.ndarray) -> list[str]:
        return [self.corpus.languages[n] for n in self.corpus.language_numbers[rows].tolist()]

    def labels(self, rows: np.ndarray) -> list[bytes | None]:
        assert self.labeler is not None
        texts, languages = self.transcripts(rows), self.languages(rows)
        return self.labeler.encode(texts, languages, lambda place: self.corpus.ids[rows[place]])


Sources = Mapping[str, tuple[Recipe, Selection]]


def checked_fields(fields: Fields, sources: Sources) -> tuple[str, ...]:
    without = [name for name, (recipe, _) in sources.items() if recipe.labeler is None]
    presets = _WITHOUT_TOKENIZER if len(without) == len(sources) else _PRESETS
    names = field_names(fields, presets, _OTHERS)
    if without and (needy := [name for name in names if name in TOKENIZED_FIELDS]):
        raise ConfigError(
            f"The field {needy[0]!r} needs a tokenizer, and the source {without[0]!r} has none. "
            "Pass tokenizer= to sf.utterances, or choose other fields."
        )
    return names


def check_alike(sources: Sources, pad_to: int | None) -> None:
    first, (model, _) = next(iter(sources.items()))
    for name, (recipe, selection) in sources.items():
        for what, own, other in (
            ("bands", recipe.corpus.bands, model.corpus.bands),
            ("as mel_dtype", recipe.dtype, model.dtype),
        ):
            if own != other:
                raise ConfigError(
                    f"The source {name!r} has {own} {what} and {first!r} has {other}, so they "
                    "cannot share a batch. Make them alike, or give each its own loader."
                )
        if pad_to is not None and selection.longest > pad_to:
            raise ConfigError(
                f"The source {name!r} has an utterance of {selection.longest:,} frames, more than "
                f"pad_to={pad_to}. Pass max_frames={pad_to} to sf.utterances, or raise pad_to."
            )
