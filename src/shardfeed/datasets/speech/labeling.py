"""The labels of a plan's rows, each from its own source's tokenizer."""

from collections.abc import Mapping, Sequence

from shardfeed.datasets.batches import BadRow
from shardfeed.datasets.speech.fields import SpeechFields
from shardfeed.datasets.speech.rows import UtteranceRows
from shardfeed.datasets.user_code import Failure


class RowLabels:
    """Each row's labels as int64 bytes, or None if it has too many or its tokenizer failed.

    Rows are named by their places in the plan.
    """

    def __init__(self, utterances: UtteranceRows, fields: SpeechFields) -> None:
        self._utterances = utterances
        self._wanted = fields.has_labels
        self.labels: list[bytes | None] = [b""] * len(utterances)
        self.failures: dict[int, Failure] = {}

    def encode(self, texts: Mapping[str, list]) -> None:
        """Tokenize all rows but those with maps, whose transcripts are not final yet."""
        for group in self._utterances.groups:
            if not group.family.has_maps:
                self.encode_some(texts, group.places.tolist())

    def encode_some(self, texts: Mapping[str, list], places: Sequence[int]) -> None:
        """Tokenize some rows of one family."""
        settings = self._utterances[places[0]][0].settings
        if settings.labeler is None or not self._wanted:
            return
        transcripts, languages = (
            [texts[name][place] for place in places] for name in ("transcripts", "languages")
        )
        labels, failures = settings.labeler.encode(
            transcripts,
            languages,
            lambda number: texts["utterance_ids"][places[number]],
            fast=not settings.decodes,  # beside decoding, any tokenizer is fast enough
        )
        for place, ids in zip(places, labels, strict=True):
            self.labels[place] = ids
        self.failures.update({places[number]: failure for number, failure in failures.items()})

    def of(self, places: slice) -> list[bytes | None] | None:
        return self.labels[places] if self._wanted else None

    def bad_rows(self, places: slice) -> list[BadRow]:
        if not self.failures:
            return []
        failed = filter(self.failures.__contains__, range(places.start, places.stop))
        return [self.failures[place].bad_row(place - places.start) for place in failed]

    def count_unscored(self, places: slice) -> None:
        """Count the rows with too many labels, as their batch is handed over."""
        if None not in self.labels[places]:
            return
        for place in range(places.start, places.stop):
            real = self._utterances.rows.sample_ids[place] >= 0
            if real and self.labels[place] is None and place not in self.failures:
                (corpus, settings, _), row = self._utterances[place]
                assert settings.labeler is not None
                settings.labeler.count_unscored(row, corpus.table.ids[row])
