import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from shardfeed.order import packing
from support.token_reference import pack_plan


def rows_of(chunks, seq_len, **settings):
    """Rows, each a list of (position, stored length)."""
    lengths = [np.array(chunk, np.int64) for chunk in chunks]
    ends = np.cumsum([0, *(chunk.sum() for chunk in lengths)])
    spans = [(first + np.cumsum(one) - one, one) for first, one in zip(ends, lengths, strict=False)]
    packed = packing.pack(spans, seq_len, **settings)
    sizes, position, stored = (np.concatenate(column) for column in zip(*packed, strict=True))
    pieces = iter(zip(position.tolist(), stored.tolist(), strict=True))
    return [[next(pieces) for _ in range(size)] for size in sizes]


@settings(max_examples=200)
@given(
    chunks=st.lists(st.lists(st.integers(0, 40) | st.integers(0, 700), max_size=40), max_size=4),
    seq_len=st.integers(8, 50) | st.just(300),
    group=st.integers(1, 3000),
    too_long=st.sampled_from(["split", "truncate", "skip"]),
    multiple=st.sampled_from([1, 1, 3, 4]),
)
def test_the_plan_matches_the_reference_however_it_is_chunked(
    monkeypatch, chunks, seq_len, group, too_long, multiple
):
    seq_len -= seq_len % multiple
    monkeypatch.setattr(packing, "group_tokens", lambda seq_len: group)
    monkeypatch.setattr(packing, "_PIECES_AT_ONCE", 7)
    lengths = [length for chunk in chunks for length in chunk]
    ends = set(np.cumsum(lengths).tolist())
    expected = [
        [(first, length + (first + length not in ends)) for first, length in row]
        for row in pack_plan(lengths, seq_len, group, too_long, multiple)
    ]
    assert rows_of(chunks, seq_len, too_long=too_long, multiple=multiple) == expected


def test_a_row_draws_on_two_groups_at_most_and_little_is_padded():
    lengths = np.random.default_rng(0).lognormal(6, 1.1, 20_000).astype(np.int64) + 1
    rows = rows_of([lengths], 2048)
    assert max(row[-1][0] - row[0][0] for row in rows) < 2 * (packing.group_tokens(2048) + 2048)
    assert lengths.sum() / (len(rows) * 2048) > 0.999
