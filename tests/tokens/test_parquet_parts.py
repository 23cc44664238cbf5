"""A large row group is decoded in parts, from its pages, and gives what PyArrow gives."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardfeed as sf
from shardfeed.datasets.tokens.opening import write_listing
from shardfeed.formats.tokens import parquet
from shardfeed.formats.tokens.base import FIRST_KEPT
from support.token_reference import documents_of

SMALL_PAGES = {"data_page_size": 64, "write_batch_size": 13, "dictionary_pagesize_limit": 256}


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    for name, size in (("_PART_SIZE", 50), ("_LARGEST_WHOLE", 100), ("_BATCH_SIZE", 70)):
        monkeypatch.setattr(parquet, name, size)


def is_in_parts(stream):
    return (stream.shard(0)._stored.groups[:, 0] >= parquet.PART).any()


@settings(max_examples=12)
@given(
    seed=st.integers(0, 2**32),
    dtype=st.sampled_from(["uint8", "int16", "uint32", "int64"]),
    options=st.fixed_dictionaries(
        {
            "compression": st.sampled_from(["none", "snappy", "gzip", "brotli", "zstd", "lz4"]),
            "data_page_version": st.sampled_from(["1.0", "2.0"]),
            **dict.fromkeys(
                ["use_dictionary", "write_statistics", "write_page_checksum", "write_page_index"],
                st.booleans(),
            ),
        }
    ),
    empty=st.booleans(),
    padded=st.booleans(),
    nullable=st.booleans(),
)
def test_parts_hold_what_was_written(
    tmp_path_factory, seed, dtype, options, empty, padded, nullable
):
    rng, path = np.random.default_rng(seed), tmp_path_factory.mktemp("parts") / "a.parquet"
    sizes = rng.integers(4, 40, 60) * (rng.random(60) > 0.2 * empty)
    ids = [rng.integers(min(np.iinfo(dtype).max, 2**40), size=size, dtype=dtype) for size in sizes]
    real = [np.arange(size) < size - padded * rng.integers(4) for size in sizes]
    learnt = [rng.random(size) > 0.5 for size in sizes]
    top = [rng.normal(size=(size, 2)).astype("f4") for size in sizes]
    table = pa.table({"input_ids": ids, "attention_mask": real, "completion_mask": learnt})
    table = table.append_column("top", pa.array([list(one) for one in top]))
    table = table.append_column("row", pa.array(range(60)))
    table = table.cast(pa.schema([one.with_nullable(nullable) for one in table.schema]))
    pq.write_table(table, path, row_group_size=28, **SMALL_PAGES, **options)

    corpus, kept = sf.tokens(path), np.concatenate(real)
    assert is_in_parts(corpus._stream)
    rows = [one[own].tolist() for one, own in zip(ids, real, strict=True)]
    assert documents_of(corpus) == rows
    assert documents_of(corpus.where("row >= 30")) == rows[30:]
    stored = corpus._stream.keeping(["top"]).shard(0)._stored
    assert np.array_equal(stored.read_mask(0, kept.sum()), np.concatenate(learnt)[kept])
    vectors = stored.entries(FIRST_KEPT, np.array([0]), kept.sum())
    assert np.array_equal(vectors, np.concatenate(top)[kept])


ROWS = np.arange(600).reshape(30, 20).tolist()


def test_a_part_is_decoded_alone_and_a_listing_keeps_the_parts(tmp_path, monkeypatch):
    pq.write_table(pa.table({"input_ids": ROWS}), tmp_path / "a.parquet", **SMALL_PAGES)
    corpus = sf.tokens(write_listing(sf.tokens(tmp_path), tmp_path / "a.listing"))
    monkeypatch.setenv("SHARDFEED_CACHE", str(tmp_path / "another node"))
    read, stretches = parquet.ColumnChunk.read, []
    monkeypatch.setattr(
        parquet.ColumnChunk, "read", lambda *given: stretches.append(given[1:3]) or read(*given)
    )
    assert corpus.windows(10)[31]["input_ids"].tolist() == list(range(310, 320))
    assert stretches == [(300, 350)]


@pytest.mark.parametrize(
    ("more", "options", "expected"),
    [
        ({}, {"use_dictionary": False, "column_encoding": "DELTA_BINARY_PACKED"}, ROWS),
        ({"split": ["train", "test"] * 15}, {}, ROWS[::2]),
    ],
)
def test_what_cannot_be_divided_is_decoded_whole(tmp_path, more, options, expected):
    pq.write_table(pa.table({"input_ids": ROWS, **more}), tmp_path / "a.parquet", **options)
    corpus = sf.tokens(tmp_path, split="train" if more else None)
    assert not is_in_parts(corpus._stream)
    assert documents_of(corpus) == expected


def test_the_documents_of_packed_rows_cross_parts(tmp_path):
    table = pa.table({"input_ids": ROWS, "seq_lengths": [[5, 15]] * 30, "row": range(30)})
    pq.write_table(table, tmp_path / "a.parquet")
    corpus = sf.tokens(tmp_path).where("row > 1")
    assert is_in_parts(corpus._stream)
    assert documents_of(corpus) == [one for row in ROWS[2:] for one in (row[:5], row[5:])]


@pytest.mark.parametrize(
    "columns",
    [
        {"input_ids": [*ROWS, [None]]},
        {"input_ids": [*ROWS, [1, 2], [3]], "labels": [*ROWS, [1], [2, 3]]},
    ],
    ids=["a null", "rows of other lengths"],
)
def test_a_fault_in_a_late_part_is_an_error(tmp_path, columns):
    columns = {name: rows[:1] + ROWS[:1] + rows[1:] for name, rows in columns.items()}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    with pytest.raises(sf.DataError, match=r"a\.parquet.*(null|not as long)"):
        sf.tokens(tmp_path).windows(8)[75]


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_damage_gives_our_error_or_some_ids_and_a_checksum_finds_it(tmp_path, version):
    path, rng = tmp_path / "a.parquet", np.random.default_rng(0)
    options = {"compression": "none", "data_page_version": version, **SMALL_PAGES}
    for checksum in (False, True):
        pq.write_table(pa.table({"input_ids": ROWS}), path, write_page_checksum=checksum, **options)
        whole = path.read_bytes()
        for at in rng.integers(4, len(whole) // 2, 25):
            path.write_bytes(
                whole[:at] + bytes([whole[at] ^ 1 << rng.integers(8)]) + whole[at + 1 :]
            )
            try:
                ids = sf.tokens(path).blocks(600)[0]["input_ids"]
            except sf.DataError:
                continue
            assert not checksum or ids.tolist() == list(range(600))
