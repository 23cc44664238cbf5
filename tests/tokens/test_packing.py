import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from shardfeed.order import packing
from support.token_reference import pack_plan


def rows_of(chunks, seq_len):
    """Rows, each a list of (position, stored length)."""
    packed = packing.pack([np.array(chunk, np.int64) for chunk in chunks], seq_len)
    sizes, position, stored = (np.concatenate(column) for column in zip(*packed, strict=True))
    pieces = iter(zip(position.tolist(), stored.tolist(), strict=True))
    return [[next(pieces) for _ in range(size)] for size in sizes]


@settings(max_examples=200)
@given(
    chunks=st.lists(st.lists(st.integers(0, 40) | st.integers(0, 700), max_size=40), max_size=4),
    seq_len=st.integers(8, 50) | st.just(300),
    window=st.integers(1, 3000),
)
def test_the_plan_matches_the_reference_however_it_is_chunked(monkeypatch, chunks, seq_len, window):
    monkeypatch.setattr(packing, "window_tokens", lambda seq_len: window)
    monkeypatch.setattr(packing, "_PIECES_AT_ONCE", 7)
    lengths = [length for chunk in chunks for length in chunk]
    ends = set(np.cumsum(lengths).tolist())
    expected = [
        [(first, length + (first + length not in ends)) for first, length in row]
        for row in pack_plan(lengths, seq_len, window)
    ]
    assert rows_of(chunks, seq_len) == expected


def test_a_row_draws_on_two_windows_at_most_and_little_is_padded():
    lengths = np.random.default_rng(0).lognormal(6, 1.1, 20_000).astype(np.int64) + 1
    rows = rows_of([lengths], 2048)
    assert max(row[-1][0] - row[0][0] for row in rows) < 2 * (packing.window_tokens(2048) + 2048)
    assert lengths.sum() / (len(rows) * 2048) > 0.999
