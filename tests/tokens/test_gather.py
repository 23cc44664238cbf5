"""The gather kernel, on each instruction set, against the plain reference."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import shardfeed as sf
from shardfeed import _native
from shardfeed._buffers import aligned_bytes
from shardfeed.datasets.batches import BatchOptions, Rows
from support import token_reference as reference
from support.token_reference import IGNORED, assert_same, read
from support.tokens import joined, write_bin, write_datatrove, write_dolma, write_megatron

DTYPES = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]
KEYS = [*reference.batch([reference.Row([1], [1], [0])], 1), "source_ids", "sample_ids"]
SEPARATOR = 3


def write_corpus(draw, folder):
    """Some shards of one drawn kind. Returns the corpus, its documents by shard, and its `bos`."""
    kind = draw(st.sampled_from(["eos", "bos", "megatron", "datatrove", "dolma", "rows"]))
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    shards = []
    for number in range(draw(st.integers(1, 3))):
        dtype = draw(st.sampled_from(DTYPES[2:5:2] if kind in ("datatrove", "dolma") else DTYPES))
        lengths = draw(st.lists(st.integers(0, 4) | st.integers(0, 200), min_size=1, max_size=6))
        lengths[0] += 1
        if kind == "rows":
            lengths = lengths[:1] * len(lengths)
        top = min(np.iinfo(dtype).max, 2**62)
        documents = [rng.choice([4, 5, 5, top - 1, top], length).tolist() for length in lengths]
        path = folder / str(number)
        if kind == "eos":  # the last document runs into the shard's edge
            documents = [[*one, SEPARATOR] for one in documents[:-1]] + documents[-1:]
        elif kind == "bos":
            documents = documents[:1] + [[SEPARATOR, *one] for one in documents[1:]]
        if kind == "megatron":
            write_megatron(path, documents, dtype, sequence_length=draw(st.sampled_from([None, 7])))
        elif kind == "datatrove":
            write_datatrove(path.with_suffix(".ds"), documents, dtype)
        elif kind == "dolma":
            write_dolma(path.with_suffix(".npy"), documents, dtype)
        else:
            np.save(
                path, np.array(documents, dtype) if kind == "rows" else joined(documents, dtype)
            )
        shards.append(documents)
    assume(kind not in ("eos", "bos") or max(map(len, shards)) > 1)  # the separator must occur
    bos = SEPARATOR if kind == "bos" or draw(st.booleans()) else None
    return sf.tokens(folder, eos=SEPARATOR if kind == "eos" else None, bos=bos), shards, bos


def draw_view(draw, folder, seq_len):
    corpus, shards, bos = write_corpus(draw, folder)
    closing, pad_id = IGNORED if bos is None else bos, draw(st.integers(0, 2))
    name = draw(st.sampled_from(["windows", "blocks", "rows", "pack"]))
    accepted = {"drop_tails": True, "stored_pad": False}
    if name == "rows":
        stored_pad = draw(st.sampled_from([False, 5]))
        view = corpus.rows(seq_len, pad_id=pad_id, too_long="truncate", stored_pad=stored_pad)
        return view, list(reference.rows(shards, seq_len, closing, pad_id, stored_pad or None))
    if name == "pack":
        too_long = draw(st.sampled_from(["split", "truncate", "skip"]))
        multiple = draw(st.sampled_from([n for n in (1, 2, 3, 5, 8) if seq_len % n == 0]))
        rows = list(reference.pack(shards, seq_len, closing, pad_id, too_long, multiple))
        assume(rows)
        view = corpus.pack(
            seq_len, pad_id=pad_id, too_long=too_long, document_multiple=multiple, stored_pad=False
        )
        return view, rows
    assume(max(shard.num_tokens for shard in corpus.shards) > seq_len)
    if name == "blocks":
        return corpus.blocks(seq_len, end_token=pad_id, **accepted), list(
            reference.blocks(shards, seq_len, pad_id)
        )
    return corpus.windows(seq_len, **accepted), list(reference.windows(shards, seq_len))


@settings(max_examples=150)
@given(data=st.data())
def test_any_fields_of_any_views_of_any_formats_match_the_reference(isa, tmp_path_factory, data):
    seq_len = data.draw(st.integers(1, 9) | st.integers(60, 140))
    count = data.draw(st.integers(1, 3))
    drawn = [draw_view(data.draw, tmp_path_factory.mktemp("c"), seq_len) for _ in range(count)]
    views, rows = map(list, zip(*drawn, strict=True))
    assert [len(view) for view in views] == [len(some) for some in rows]

    rng = np.random.default_rng(0)
    every = [(source, i) for source, some in enumerate(rows) for i in range(len(some))]
    chosen = rng.permutation(every)[:100]
    real = rng.random(len(chosen)) < 0.9
    expected = reference.batch([rows[source][i] for source, i in chosen], seq_len, real)
    expected["source_ids"], expected["sample_ids"] = chosen[:, 0], np.where(real, chosen[:, 1], -1)
    assert_same(read(views, KEYS, chosen[:, 1], chosen[:, 0], real), expected)

    keys = data.draw(st.lists(st.sampled_from(KEYS), min_size=1, max_size=4, unique=True))
    if "labels" in keys and "targets" not in keys:
        expected["num_targets"] = int((expected["labels"] != IGNORED).sum())
    batch = read(views, keys, chosen[:, 1], chosen[:, 0], real)
    assert list(batch) == keys
    assert_same(batch, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seq_len", [2048, 2049, 2057, 5003])
def test_long_rows_are_widened_whole(isa, tmp_path, dtype, seq_len):
    limits = np.iinfo(dtype)
    rng = np.random.default_rng(0)
    tokens = rng.integers(limits.min, min(limits.max, 2**62), 2 * seq_len + 1).astype(dtype)
    np.save(tmp_path / "a.npy", tokens)
    batch = read(sf.tokens(tmp_path / "a.npy").windows(seq_len))
    assert batch["input_ids"].ravel().tolist() == tokens[:-1].tolist()
    assert batch["targets"].ravel().tolist() == tokens[1:].tolist()


@given(starts=st.sets(st.integers(0, 39), min_size=1, max_size=4), end=st.none() | st.just(999))
def test_segments_match_the_reference(isa, tmp_path, starts, end):
    segments, tokens = sorted(starts), list(range(130))
    view = sf.tokens(write_bin(tmp_path / "a.bin", tokens)).blocks(
        40, end_token=end, segments=segments
    )
    real = [True, False, True]
    rows = list(reference.blocks([[tokens]], 40, end or IGNORED, segments))
    expected = reference.batch(rows, 40, real)
    parts = [expected["targets"][:, a:b].tolist() for a, b in pairwise([*segments, 40])]

    for fields in [("lm", "labels", "num_targets"), "segment_targets"]:
        batch = read(view, fields, real=real)
        found = batch.pop("segment_targets")
        assert [part.tolist() for part in found] == parts
        assert all(part.flags.c_contiguous for part in found)
        assert_same(batch, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("place", [0, 63, 64, 199, 200])
def test_an_id_out_of_range_is_named_with_its_file_and_offset(isa, tmp_path, dtype, place):
    for bad in [100, np.iinfo(dtype).min or 127]:
        tokens = np.full(401, 99, dtype)
        tokens[200 + place] = bad
        np.save(tmp_path / "a.npy", np.append(tokens, 1).astype(dtype))
        corpus = sf.tokens(tmp_path / "a.npy", vocab_size=100, eos=1)
        message = (
            rf"a\.npy: the token at offset {200 + place} has the id {bad}, but vocab_size is 100"
        )
        with pytest.raises(sf.DataError, match=message):
            corpus.windows(200)[1]
        with pytest.raises(sf.DataError, match=message):
            corpus.document(0)


def test_negative_ids_are_out_of_any_range_but_stored_padding_is_not(isa, tmp_path):
    np.save(tmp_path / "a.npy", np.array([[5, 6, -1, -1]], np.int8))
    corpus = sf.tokens(tmp_path, vocab_size=50000)
    assert corpus.rows(4, stored_pad=-1)[0]["input_ids"].tolist() == [5, 6, 0, 0]
    with pytest.raises(sf.DataError, match="offset 2 has the id -1"):
        corpus.rows(4)[0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_scan_finds_what_numpy_finds(isa, tmp_path, dtype):
    rng = np.random.default_rng(0)
    tokens = np.where(rng.random(5000) < np.linspace(0, 1, 5000) ** 8, 7, 8).astype(dtype)
    status = write_bin(tmp_path / "a.bin", tokens, dtype).stat()
    table = _native.FileTable([str(tmp_path / "a.bin")], [status.st_size], [status.st_mtime_ns])
    edges = np.array([0, 1, 64, 64, 1001, 5000]) * tokens.itemsize
    ranges = _native.Ranges(table, np.zeros(5, np.int64), edges[:-1], np.diff(edges))
    for wanted in [7, 9, 7 + 2**32]:
        job = _native.ScanJob(ranges, tokens.itemsize, tokens.dtype.kind == "i", wanted)
        job.wait()
        assert np.array_equal(job.places(), np.flatnonzero(tokens.astype(np.int64) == wanted))


def test_a_plan_gives_each_step_from_one_buffer_and_counts_its_padding(tmp_path):
    documents = [[1, 2, 3], [4], [5, 6], [7, 8, 9, 10, 11]]
    view = sf.tokens(write_megatron(tmp_path / "a", documents)).rows(4)
    batcher = view._batcher({"a": view}, BatchOptions(("packed", "sample_ids")))
    rows = Rows.of(
        np.zeros(5, np.int64),
        np.array([3, 0, 1, 2, 2]),
        np.zeros(5, np.uint64),
        np.arange(5) < 4,
        (0, 3, 5),
    )
    located = batcher.locate(rows)
    plan, buffers = located.plan(batcher.files.stage(located.extents)), []

    def allocate(size):
        buffers.append(aligned_bytes(size))
        buffers[-1].fill(0xAB)
        return buffers[-1]

    for step, used, samples in [(1, 2, [2, -1]), (0, 8, [3, 0, 1])]:
        started = plan.start(step, allocate)
        job = started.job
        job.wait()
        batch = started.finish()
        assert (job.used, job.capacity) == (used, 4 * len(samples))
        assert batch["sample_ids"].tolist() == samples
        arrays = [value for value in batch.values() if isinstance(value, np.ndarray)]
        assert all(np.shares_memory(array, buffers[-1]) for array in arrays)
    assert len(buffers) == 2
    assert batch["input_ids"].tolist() == [[7, 8, 9, 10], [1, 2, 3, 0], [4, 0, 0, 0]]
    pieces = [(p.row, p.source, p.sample, p.offset, p.length) for p in batcher.explain(rows)]
    assert pieces[::4] == [(0, "a", 3, 6, 4), (4, "a", -1, 4, 2)]
