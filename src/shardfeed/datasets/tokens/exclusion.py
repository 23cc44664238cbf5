"""`Corpus.exclude`: the stretches of tokens that the gather kernel turns into padding.

They are kept in the index cache, so that a node's ranks share them. Its arrays:
    edges: where each stretch begins and ends, counted through the whole catalog.
    directory: how many edges are at most each multiple of 2^shift, so that a search is short.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from shardfeed._errors import ConfigError
from shardfeed.datasets.tokens.document_index import stream_index
from shardfeed.datasets.tokens.filtering import DocumentSelection, Exclusion
from shardfeed.datasets.tokens.shards import Stream
from shardfeed.storage.indexes import Index, IndexWriter

_EDGES_PER_ENTRY = 2  # of the directory: on average, from this to twice as many


def checked_numbers(documents: Any, selection: DocumentSelection, count: int) -> np.ndarray:
    """A copy of the numbers that a user has given, as int64."""
    is_listed = isinstance(documents, Iterable) and not hasattr(documents, "__array__")
    try:
        numbers = np.asarray([*documents] if is_listed else documents).ravel()
    except (TypeError, ValueError, RuntimeError):
        numbers = np.array([None])
    if len(numbers) and (numbers.dtype.kind not in "iu" or isinstance(documents, bytes)):
        raise ConfigError(
            f'exclude() takes the numbers of documents, or a condition such as "score < 2", not '
            f"{repr(documents)[:80]}. For an array of flags, pass np.flatnonzero(flags)."
        )
    for number in numbers[(numbers < 0) | (numbers >= count)][:1]:
        raise ConfigError(
            f"exclude() was given the document {number:,}, but {selection} has only 0 to "
            f"{count - 1:,}. Documents are numbered after where() and split(), as explain lists "
            "them; -1 in document_numbers is padding."
        )
    return numbers.astype(np.int64)


def origin_of(stream: Stream) -> int:
    """The place of a stream's first token in its catalog."""
    return int(stream.catalog.edges[stream.numbers.start] + stream.starts[0])


def excluded_stretches(exclusions: Sequence[Exclusion]) -> Index:
    settings = [
        [origin_of(one.among.stream), one.among.stream.num_tokens, one.among.texts, one.checksum]
        for one in exclusions
    ]
    widest = exclusions[0].among.stream  # a later one is of the same stream, or of a part of it
    build = partial(_build, exclusions)
    return stream_index("excluded-1", widest, settings, build, reads_columns=True)


def _build(exclusions: Sequence[Exclusion], writer: IndexWriter) -> None:
    begins, ends = [], []
    for among, numbers, _ in exclusions:
        documents = among.documents("exclude()")
        chosen = np.arange(documents.count) if numbers is None else np.sort(numbers)
        positions, lengths = documents.spans(chosen)
        begins.append(positions[lengths > 0] + origin_of(among.stream))
        ends.append(begins[-1] + lengths[lengths > 0])
    # Sorted apart, they still show the gaps: where a stretch begins after the one before has ended.
    begin, end = (np.sort(np.concatenate(one), kind="stable") for one in (begins, ends))
    apart = np.ones(len(begin) + 1, bool)
    apart[1:-1] = begin[1:] > end[:-1]
    edges = np.column_stack([begin[apart[:-1]], end[apart[1:]]]).ravel()
    last = int(edges.max(initial=0))
    shift = writer.facts["shift"] = (last * _EDGES_PER_ENTRY // max(len(edges), 1)).bit_length()
    writer.append("edges", edges)
    marks = np.arange((last >> shift) + 2) << shift
    writer.append("directory", np.searchsorted(edges, marks, "right"))
