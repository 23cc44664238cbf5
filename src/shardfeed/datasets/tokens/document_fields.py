"""The fields with a value for each document: `document_numbers`, and stored columns."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardfeed._errors import ConfigError
from shardfeed.datasets.batches import Batch, groups_of
from shardfeed.datasets.tokens.columns import document_values
from shardfeed.datasets.tokens.documents import Documents
from shardfeed.datasets.tokens.fields import NUMBERS, BatchShape
from shardfeed.datasets.tokens.pieces import CHOSEN, Pieces, RowRules
from shardfeed.formats.tokens.runs import offsets


class LocatedValues(NamedTuple):
    """The values of the documents in some samples."""

    shape: BatchShape
    places: np.ndarray  # where each begins, if the samples lay end to end at `seq_len` tokens each
    values: Mapping[str, np.ndarray]

    def of_batch(self, batch: Batch, first_sample: int = 0) -> "LocatedValues":
        """One entry for each row, sequence or pair of a batch, which loses its `helper_keys`."""
        shape, scored = self.shape, batch.pop(" scored")
        if shape.unpacked:
            real = scored[: len(scored) // (1 + shape.halves)]
            places = np.arange(len(real)) * shape.seq_len
        else:
            bounds = batch.pop(" cu_seqlens").astype(np.int64)
            places, row_length = bounds[:-1], bounds[-1] // len(scored)
            real = (batch.pop(" seq_lengths") > 0) & scored[places // row_length]
            if shape.share_prompt:
                real &= batch.pop(" branch_ids").ravel()[places] == CHOSEN
                places, real = places[real], real[real]
        entries = self.places.searchsorted(places + first_sample * shape.seq_len, "right") - 1
        values = {name: column[entries] for name, column in self.values.items()}
        for name, column in values.items():
            column[~real] = -1 if name == NUMBERS else None if column.dtype == object else 0
        return LocatedValues(shape, places, values)

    def as_fields(self) -> Batch:
        """Numbers as arrays, and anything else as lists."""
        columns = self.values.items()
        return {name: one.tolist() if one.dtype == object else one for name, one in columns}


class DocumentFields:
    """Looks up the documents of pieces. `continues` are the sources that extend the one before."""

    def __init__(
        self,
        names: Sequence[str],
        shape: BatchShape,
        views: Mapping[str, RowRules],
        continues: Collection[str],
    ) -> None:
        self.names, self._shape, self._rules = names, shape, list(views.values())
        self._continues = [name in continues for name in views]
        self._known: dict[int, tuple[Documents, int]] = {}
        self._columns = [
            {name: document_values(rules.stream, name) for name in names if name != NUMBERS}
            for rules in self._rules
        ]
        for name in self._columns[0]:
            kinds = [_array(columns[name][np.zeros(0, np.int64)]) for columns in self._columns]
            if len({(one.dtype == object, one.shape) for one in kinds}) > 1:
                raise ConfigError(
                    f"The column {name!r} has another type or width in some of the sources "
                    f"{[*views]}. Store it alike in all, or leave it out of fields=."
                )
        for source in range(len(views)) if names else ():
            self._documents(source)

    @property
    def helper_keys(self) -> tuple[str, ...]:
        """What a kernel must write for `LocatedValues.of_batch`."""
        sequences = () if self._shape.unpacked else (" cu_seqlens", " seq_lengths")
        keys = (" scored", *sequences, *[" branch_ids"] * self._shape.share_prompt)
        return keys if self.names else ()

    def numbers(self, source: int, positions: np.ndarray) -> np.ndarray:
        """The documents that hold these tokens of a source. An extension's numbers go on."""
        documents, first = self._documents(source)
        return first + documents.containing(positions)

    def locate(self, sources: np.ndarray, pieces: Pieces, positions: np.ndarray) -> LocatedValues:
        """The values in these pieces, whose first tokens are at `positions` of their streams."""
        multiple = np.array([rules.document_multiple for rules in self._rules])[sources[pieces.row]]
        before = offsets(-(-pieces.placed // multiple) * multiple)[:-1]
        columns = before - before[pieces.row.searchsorted(pieces.row)]
        used = np.flatnonzero(columns == 0) if self._shape.unpacked else np.arange(len(columns))
        places, values = [], []
        for source, own in groups_of(sources[pieces.row[used]]):
            piece, (documents, first) = used[own], self._documents(source)
            numbers = documents.containing(positions[piece])
            if not self._rules[source].whole_documents:
                counts = documents.containing((positions + pieces.placed - 1)[piece]) + 1 - numbers
                numbers = np.arange(counts.sum()) + (numbers - offsets(counts)[:-1]).repeat(counts)
                piece = piece.repeat(counts)
            inside = np.maximum(documents.spans(numbers)[0] - positions[piece], 0)
            places.append(pieces.row[piece] * self._shape.seq_len + columns[piece] + inside)
            stored = documents.in_stream(numbers)
            found = {name: _array(column[stored]) for name, column in self._columns[source].items()}
            values.append(found | {NUMBERS: first + numbers})
        order = np.argsort(np.concatenate(places), kind="stable")
        joined = {name: np.concatenate([one[name] for one in values])[order] for name in self.names}
        return LocatedValues(self._shape, np.concatenate(places)[order], joined)

    def _documents(self, source: int) -> tuple[Documents, int]:
        """A source's documents, and the number of the first."""
        if source not in self._known:
            earlier = self._documents(source - 1) if self._continues[source] else None
            documents = self._rules[source].selection.documents("A field for each document")
            self._known[source] = documents, earlier[0].count + earlier[1] if earlier else 0
        return self._known[source]


def _array(values: Any) -> np.ndarray:
    return values if isinstance(values, np.ndarray) else np.fromiter(values, object, len(values))
