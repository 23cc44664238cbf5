"""Token views and batches in plain Python and NumPy, for the product to be held to."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardfeed.datasets.batches import BatchOptions, Rows

IGNORED = -100


class Unlearnt(int):
    """A token that its shard's loss mask leaves out."""


class Row(NamedTuple):
    inputs: list  # None for a document's own padding; without the row's
    targets: list
    starts: list  # the columns where documents start
    pad_id: int = 0


def windows(shards, seq_len):
    """`shards` is a list of lists of documents."""
    for tokens, starts in map(_flat, shards):
        for first in range(0, len(tokens) - seq_len, seq_len):
            end = first + seq_len
            targets = _targets(tokens[first : end + 1], None)[:-1]
            yield Row(tokens[first:end], targets, _inside(starts, first, end))


def blocks(shards, seq_len, end_token=IGNORED, segments=(0,)):
    for tokens, starts in map(_flat, shards):
        for first in range(0, len(tokens) - seq_len + 1, seq_len):
            record, targets = tokens[first : first + seq_len], [IGNORED] * segments[0]
            for start, end in pairwise([*segments, seq_len]):
                targets += _targets(record[start:end], end_token)
            yield Row(record, targets, _inside(starts, first, first + seq_len))


def rows(shards, seq_len, closing=IGNORED, pad_id=0, stored_pad=None):
    for document in (list(one) for shard in shards for one in shard if len(one)):
        while document and document[-1] == stored_pad:
            document.pop()
        yield Row(document[:seq_len], _targets(document, closing)[:seq_len], [0], pad_id)


def pack(shards, seq_len, closing=IGNORED, pad_id=0, too_long="split", multiple=1):
    """For a corpus that fits in one packing group."""
    documents = [list(one) for shard in shards for one in shard]
    tokens = [token for one in documents for token in one]
    targets = [target for one in documents for target in _targets(one, closing)]
    for pieces in pack_plan(map(len, documents), seq_len, np.inf, too_long, multiple):
        row = Row([], [], [], pad_id)
        for first, length in pieces:
            row.starts.append(len(row.inputs))
            row.inputs.extend(tokens[first : first + length] + [None] * (-length % multiple))
            row.targets.extend(targets[first : first + length] + [IGNORED] * (-length % multiple))
        yield row


def pack_plan(lengths, seq_len, group, too_long="split", multiple=1):
    """Rows, each a list of (position, length)."""
    plan, pieces, carried, position, added = [], [], [], 0, 0
    for length in lengths:
        firsts = range(0, length, seq_len)
        if len(firsts) > 1:
            firsts = {"split": firsts, "truncate": [0], "skip": []}[too_long]
        for first in firsts:
            if added >= group:
                packed = _best_fit(pieces, seq_len)
                poor = [
                    row
                    for row in sorted(packed, key=_load)
                    if (seq_len - _load(row)) * 256 > seq_len and not set(row) & set(carried)
                ][: -(-len(packed) // 8)]
                plan += sorted(sorted(row) for row in packed if row not in poor)
                carried = [piece for row in poor for piece in row]
                pieces, added = list(carried), 0
            size = min(length - first, seq_len)
            pieces.append((position + first, size + -size % multiple, size))
            added += pieces[-1][1]
        position += length
    plan += sorted(sorted(row) for row in _best_fit(pieces, seq_len))
    return [[(first, size) for first, _, size in row] for row in plan]


def folded(chosen, width):
    """Each full row, cut into rows of `width`."""
    return [
        Row(
            row.inputs[i : i + width], row.targets[i : i + width], _inside(row.starts, i, i + width)
        )
        for row in chosen
        for i in range(0, len(row.inputs), width)
    ]


def batch(chosen, seq_len, real=None):
    """Every field that follows from the rows themselves."""
    shape = (len(chosen), seq_len)
    real = np.ones(len(chosen), bool) if real is None else np.array(real)
    inputs, positions, documents, mask = (np.zeros(shape, np.int64) for _ in range(4))
    targets, ends = np.full(shape, IGNORED), [0]
    for i, row in enumerate(chosen):
        used = len(row.inputs)
        padded = row.inputs + [None] * (seq_len - used)
        inputs[i] = [row.pad_id if token is None else token for token in padded]
        if real[i]:
            targets[i, :used], mask[i] = row.targets, [token is not None for token in padded]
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
        "seq_lengths": np.add.reduceat(mask.ravel(), ends[:-1]).astype(np.int32),
        "scored": real,
        "num_targets": int((targets != IGNORED).sum()),
        **dict.fromkeys(["cu_seqlens", "cu_seq_lens_q", "cu_seq_lens_k"], cu_seqlens),
        **dict.fromkeys(["max_seqlen", "max_length_q", "max_length_k"], longest),
        "use_cache": False,
    }


def assert_same(found, expected):
    """Each field that was found has the expected type and value."""
    for key, value in found.items():
        assert type(value) is type(expected[key]), key
        assert np.array_equal(value, expected[key]), key
        if isinstance(value, np.ndarray):
            assert value.dtype == expected[key].dtype
            assert value.flags.c_contiguous


def read(views, fields=None, samples=None, sources=None, real=None, fold_to=None):
    """The product's batch of the given samples of one view, or of several; by default of all."""
    views = views if isinstance(views, list) else [views]
    samples = np.arange(len(views[0])) if samples is None else np.array(samples, np.int64)
    sources = np.zeros_like(samples) if sources is None else np.array(sources, np.int64)
    real = np.ones(len(samples), bool) if real is None else np.array(real)
    named = {f"s{i}": one for i, one in enumerate(views)}
    batcher = views[0]._batcher(named, BatchOptions(fields, fold_to=fold_to))
    return batcher.read(
        Rows.of(sources, samples, samples.astype(np.uint64), real, (0, len(samples)))
    )


def documents_of(corpus):
    return [corpus.document(i).tolist() for i in range(corpus.num_documents)]


def _flat(documents):
    starts = np.cumsum([0, *map(len, documents)]).tolist()
    return [token for one in documents for token in one], starts


def _targets(tokens, closing):
    """Each token's next one if that is learnt; for the last, `closing` if it is learnt itself."""
    following = [IGNORED if isinstance(token, Unlearnt) else token for token in tokens[1:]]
    return following + [IGNORED if isinstance(last, Unlearnt) else closing for last in tokens[-1:]]


def _inside(starts, first, end):
    return [start - first for start in starts if first <= start < end]


def _load(row):
    return sum(piece[1] for piece in row)


def _best_fit(pieces, seq_len):
    packed = []
    for piece in sorted(pieces, key=lambda piece: (-piece[1], piece[0])):
        roomy = [row for row in packed if _load(row) + piece[1] <= seq_len]
        if roomy:
            max(roomy, key=_load).append(piece)
        else:
            packed.append([piece])
    return packed
