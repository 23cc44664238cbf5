"""Token views and batches in plain Python and NumPy, for the product to be held to."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardfeed.datasets.batches import BatchOptions, Rows

IGNORED = -100


class Row(NamedTuple):
    inputs: list  # without padding
    targets: list
    starts: list  # the columns where documents start
    pad_id: int = 0


def windows(shards, seq_len):
    """`shards` is a list of lists of documents."""
    for tokens, starts in map(_flat, shards):
        for first in range(0, len(tokens) - seq_len, seq_len):
            end = first + seq_len
            yield Row(tokens[first:end], tokens[first + 1 : end + 1], _inside(starts, first, end))


def blocks(shards, seq_len, end_token=IGNORED, segments=(0,)):
    for tokens, starts in map(_flat, shards):
        for first in range(0, len(tokens) - seq_len + 1, seq_len):
            record, targets = tokens[first : first + seq_len], [IGNORED] * segments[0]
            for start, end in pairwise([*segments, seq_len]):
                targets += [*record[start + 1 : end], end_token]
            yield Row(record, targets, _inside(starts, first, first + seq_len))


def rows(shards, seq_len, closing=IGNORED, pad_id=0, stored_pad=None):
    for document in (list(one) for shard in shards for one in shard if len(one)):
        while document and document[-1] == stored_pad:
            document.pop()
        targets = [*document[1:], closing][: len(document)]
        yield Row(document[:seq_len], targets[:seq_len], [0], pad_id)


def pack(shards, seq_len, closing=IGNORED, pad_id=0):
    """For a corpus that fits in one window."""
    documents = [list(one) for shard in shards for one in shard]
    tokens = [token for one in documents for token in one]
    following = [token for one in documents if one for token in [*one[1:], closing]]
    for pieces in pack_plan(map(len, documents), seq_len, len(tokens)):
        places = [place for first, length in pieces for place in range(first, first + length)]
        starts = np.cumsum([0] + [length for _, length in pieces])[:-1].tolist()
        yield Row([tokens[i] for i in places], [following[i] for i in places], starts, pad_id)


def pack_plan(lengths, seq_len, window):
    """Rows, each a list of (position, length)."""
    plan, pieces, carried, position, window_start = [], [], [], 0, 0
    for length in lengths:
        for first in range(0, length, seq_len):
            if position - window_start >= window:
                packed = _best_fit(pieces, seq_len)
                poor = [
                    row
                    for row in sorted(packed, key=_load)
                    if (seq_len - _load(row)) * 256 > seq_len and not set(row) & set(carried)
                ][: -(-len(packed) // 8)]
                plan += sorted(sorted(row) for row in packed if row not in poor)
                carried = [piece for row in poor for piece in row]
                pieces, window_start = list(carried), position
            pieces.append((position, min(length - first, seq_len)))
            position += pieces[-1][1]
    return plan + sorted(sorted(row) for row in _best_fit(pieces, seq_len))


def batch(chosen, seq_len, real=None):
    """Every field that follows from the rows themselves."""
    shape = (len(chosen), seq_len)
    inputs, positions, documents, mask = (np.zeros(shape, np.int64) for _ in range(4))
    targets, ends = np.full(shape, IGNORED), [0]
    for i, row in enumerate(chosen):
        used = len(row.inputs)
        inputs[i] = row.inputs + [row.pad_id] * (seq_len - used)
        if real is None or real[i]:
            targets[i, :used], mask[i, :used] = row.targets, 1
        for number, (start, end) in enumerate(pairwise(sorted({0, *row.starts, used, seq_len}))):
            positions[i, start:end], documents[i, start:end] = range(end - start), number
            ends.append(i * seq_len + end)
    cu_seqlens, longest = np.array(ends, np.int32), int(np.diff(ends).max())
    return {
        "input_ids": inputs,
        "targets": targets,
        "labels": np.hstack([np.full((len(chosen), 1), IGNORED), targets[:, :-1]]),
        "position_ids": positions,
        "document_ids": documents,
        "attention_mask": mask,
        "num_targets": int((targets != IGNORED).sum()),
        **dict.fromkeys(["cu_seqlens", "cu_seq_lens_q", "cu_seq_lens_k"], cu_seqlens),
        **dict.fromkeys(["max_seqlen", "max_length_q", "max_length_k"], longest),
        "use_cache": False,
    }


def read(views, fields=None, samples=None, sources=None, real=None):
    """The product's batch of the given samples of one view, or of several; by default of all."""
    views = views if isinstance(views, list) else [views]
    samples = np.arange(len(views[0])) if samples is None else np.array(samples, np.int64)
    sources = np.zeros_like(samples) if sources is None else np.array(sources, np.int64)
    real = np.ones(len(samples), bool) if real is None else np.array(real)
    batcher = views[0]._batcher({f"s{i}": one for i, one in enumerate(views)}, BatchOptions(fields))
    return batcher.read(
        Rows.of(sources, samples, samples.astype(np.uint64), real, (0, len(samples)))
    )


def documents_of(corpus):
    return [corpus.document(i).tolist() for i in range(corpus.num_documents)]


def _flat(documents):
    starts = np.cumsum([0, *map(len, documents)]).tolist()
    return [int(token) for one in documents for token in one], starts


def _inside(starts, first, end):
    return [start - first for start in starts if first <= start < end]


def _load(row):
    return sum(length for _, length in row)


def _best_fit(pieces, seq_len):
    packed = []
    for piece in sorted(pieces, key=lambda piece: (-piece[1], piece[0])):
        roomy = [row for row in packed if _load(row) + piece[1] <= seq_len]
        if roomy:
            max(roomy, key=_load).append(piece)
        else:
            packed.append([piece])
    return packed
