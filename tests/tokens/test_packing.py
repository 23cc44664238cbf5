import json

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from shardfeed._workers import run_parts
from shardfeed.order import packing
from support.token_reference import pack_plan


def rows_of(chunks, seq_len, restarts=False, **settings):
    """Rows, each a list of (position, stored length)."""
    packer, parts, packed, end = packing.Packer(seq_len, **settings), [], [], 0
    for number, chunk in enumerate(chunks, 1):
        lengths = np.array(chunk, np.int64)
        positions, end = end + np.cumsum(lengths) - lengths, end + lengths.sum()
        added = packer.add(positions, lengths, last=number == len(chunks))
        if restarts and number < len(chunks) and (part := next(added, None)):
            packed.append(part.pack())
            packer = packing.Packer(seq_len, **settings, state=json.loads(json.dumps(part.state())))
        parts += added if not restarts or number == len(chunks) else []
    packed += [rows for _, rows in run_parts(packing.PackingPart.pack, parts)]
    sizes, position, stored = (np.concatenate(column) for column in zip(*packed, strict=True))
    pieces = iter(zip(position.tolist(), stored.tolist(), strict=True))
    return [[next(pieces) for _ in range(size)] for size in sizes]


@settings(max_examples=200)
@given(
    chunks=st.lists(
        st.lists(st.integers(0, 40) | st.integers(0, 700), max_size=40), min_size=1, max_size=4
    ),
    part=st.integers(1, 200),
    restarts=st.booleans(),
    seq_len=st.integers(8, 50) | st.just(300),
    group=st.integers(1, 3000),
    too_long=st.sampled_from(["split", "truncate", "skip"]),
    multiple=st.sampled_from([1, 1, 3, 4]),
)
def test_the_plan_matches_the_reference_however_it_is_chunked_or_resumed(
    monkeypatch, chunks, part, restarts, seq_len, group, too_long, multiple
):
    seq_len -= seq_len % multiple
    monkeypatch.setattr(packing, "group_tokens", lambda seq_len: group)
    monkeypatch.setattr(packing, "_PIECES_AT_ONCE", part)
    lengths = [length for chunk in chunks for length in chunk]
    ends = set(np.cumsum(lengths).tolist())
    expected = [
        [(first, length + (first + length not in ends)) for first, length in row]
        for row in pack_plan(lengths, seq_len, group, too_long, multiple)
    ]
    assert rows_of(chunks, seq_len, restarts, too_long=too_long, multiple=multiple) == expected


def test_a_row_draws_on_two_groups_at_most_and_little_is_padded():
    lengths = np.random.default_rng(0).lognormal(6, 1.1, 20_000).astype(np.int64) + 1
    rows = rows_of([lengths], 2048)
    assert max(row[-1][0] - row[0][0] for row in rows) < 2 * (packing.group_tokens(2048) + 2048)
    assert lengths.sum() / (len(rows) * 2048) > 0.999
