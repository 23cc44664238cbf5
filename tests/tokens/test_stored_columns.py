"""The columns beside the ids are found in every container, with their stored types."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardfeed as sf
from shardfeed.datasets.tokens import columns
from shardfeed.datasets.tokens.joined import JoinedStreams
from shardfeed.datasets.tokens.opening import write_listing
from shardfeed.formats.tokens.base import FIRST_KEPT
from shardfeed.storage.reading import FileSet
from support.containers import arrays, write_arrow, write_litdata, write_mds, write_parquet
from support.token_reference import documents_of
from support.tokens import random_documents, write_megatron

RNG = np.random.default_rng(0)
IDS = [one.tolist() for one in random_documents(7, 12)]
WEIGHTS = [RNG.random(len(one), np.float32) for one in IDS]
TOP = [RNG.normal(size=(len(one), 3)).astype("f2") for one in IDS]
SCORES = np.arange(7, dtype=np.int16)


def table(vectors=-1):
    top = pa.list_(pa.list_(pa.float16(), vectors))
    return pa.table(
        {
            "input_ids": IDS,
            "weights": WEIGHTS,
            "top": pa.array([[list(row) for row in one] for one in TOP], top),
            "score": SCORES,
        }
    )


def in_arrow(folder, vectors=-1, **options):
    options = pa.ipc.IpcWriteOptions(**options)
    with pa.ipc.new_stream(folder / "a.arrow", table(vectors).schema, options=options) as writer:
        writer.write_table(table(vectors), 3)


def in_mds(folder):
    types = {
        "input_ids": "ndarray",
        "weights": "ndarray:float32",
        "top": "ndarray",
        "score": "int16",
    }
    rows = zip(arrays(IDS), WEIGHTS, TOP, SCORES, strict=True)
    write_mds(folder, [dict(zip(types, row, strict=True)) for row in rows], types)


def in_prepared(folder):
    write_megatron(folder / "shard_00000", IDS)
    kept = table().drop_columns("input_ids")
    pq.write_table(kept, folder / "shard_00000.columns.parquet", row_group_size=3)
    files = {one.name: {"size": one.stat().st_size, "sha256": ""} for one in folder.iterdir()}
    metadata = {"version": 1, "kind": "chat", "finished": True, "job": "", "counts": {}}
    metadata |= {"files": files, "columns": kept.column_names}
    (folder / "shardfeed.json").write_text(json.dumps(metadata))


WRITERS = {
    "arrow": in_arrow,
    "arrow of fixed vectors": lambda folder: in_arrow(folder, 3),
    "compressed arrow": lambda folder: in_arrow(folder, compression="zstd"),
    "parquet": lambda folder: pq.write_table(table(), folder / "a.parquet", row_group_size=3),
    "mds": in_mds,
    "prepared": in_prepared,
}


def entries(stream, name):
    """A column, from the ranges that the kernel would be given."""
    kept = pickle.loads(pickle.dumps(stream.keeping([name])))
    joined = JoinedStreams([kept], [FIRST_KEPT])
    extents, _ = joined.extents(np.arange(len(kept.paths)), kept.starts, kept.lengths)
    ranges = FileSet(joined.files).stage(extents)
    data = b"".join(map(ranges.read, range(len(ranges))))
    return np.frombuffer(data, kept.catalog.kept_dtype(name))


@pytest.mark.parametrize("writer", WRITERS)
def test_columns_are_found_in_the_files_their_listing_and_their_parts(tmp_path, writer):
    (folder := tmp_path / "data").mkdir()
    WRITERS[writer](folder)
    corpus = sf.tokens(folder)
    listed = sf.tokens(write_listing(corpus, tmp_path / "a.listing"))
    for part in (corpus, listed, corpus.split(a=1, b=1)["b"]):
        stream, first = part._stream, 7 - part.num_documents
        assert sorted(columns.token_columns(stream)) == ["top", "weights"]
        assert columns.document_columns(stream) == ("score",)
        for name, stored in (("weights", WEIGHTS), ("top", TOP)):
            expected = np.concatenate(stored[first:])
            np.testing.assert_array_equal(entries(stream, name), expected, strict=True)
        scores = columns.document_values(stream, "score")[np.arange(7 - first)]
        np.testing.assert_array_equal(scores, SCORES[first:], strict=True)
    kept = corpus._stream.keeping(["top"])
    assert kept.identity == corpus._stream.identity
    assert kept.records["decoded"].any() == (writer in ("compressed arrow", "parquet"))


def test_litdata_has_columns_of_floats(tmp_path):
    rows = zip(arrays(IDS), WEIGHTS, strict=True)
    write_litdata(tmp_path, [{"input_ids": ids, "weights": weights} for ids, weights in rows])
    assert np.array_equal(entries(sf.tokens(tmp_path)._stream, "weights"), np.concatenate(WEIGHTS))


@pytest.mark.parametrize("write", [write_arrow, write_parquet])
def test_a_column_loses_its_padding_with_the_ids(tmp_path, write):
    stored = {"input_ids": [[0, 5, 6], [7, 8, 0]], "attention_mask": [[0, 1, 1], [1, 1, 0]]}
    path = write(tmp_path / "a", stored | {"codes": [[9, 2, 3], [4, 5, 9]]})
    assert entries(sf.tokens(path)._stream, "codes").tolist() == [2, 3, 4, 5]


def test_a_document_has_a_text_a_number_or_a_vector(tmp_path):
    stored = {"input_ids": [[5], [], [6, 7]], "seq_lengths": [[1], [0], [1, 1]]}
    stored |= {"url": ["é", None, ""], "reward": [0.5, None, 2], "count": [1, None, 3]}
    stored |= {"vector": [[1, 2, 3]] * 3, "ragged": [[1, 2], [3], [4]]}
    stream = sf.tokens(write_parquet(tmp_path / "a.parquet", stored, rows=2))._stream

    def values(name, *numbers):
        return columns.document_values(stream, name)[np.array(numbers)]

    assert values("url", 3, 1, 0) == ["", None, "é"]
    np.testing.assert_equal(values("reward", 1, 2, 3), [np.nan, 2, 2])
    assert values("vector", 0, 3).tolist() == [[1, 2, 3]] * 2
    assert values("count", 3, 0).tolist() == [3, 1]
    with pytest.raises(sf.DataError, match=r"Document 1 .* 'count'"):
        values("count", 0, 1)
    with pytest.raises(sf.DataError, match="'ragged'"):
        values("ragged", 0)


@pytest.mark.parametrize("save", ["save_to_disk", "to_parquet"])
def test_a_class_label_gives_its_name(tmp_path, save):
    datasets = pytest.importorskip("datasets", "4")
    rows = datasets.Dataset.from_dict({"input_ids": [[5], [6]], "label": [1, 0]})
    getattr(rows.cast_column("label", datasets.ClassLabel(names=["no", "yes"])), save)(
        tmp_path / "a"
    )
    assert documents_of(sf.tokens(tmp_path / "a").where("label == 'no'")) == [[6]]


def test_shards_must_agree_on_a_column(tmp_path):
    write_parquet(tmp_path / "a.parquet", {"input_ids": [[5]], "w": [[2]], "x": [[2]], "n": [1]})
    write_parquet(tmp_path / "b.parquet", {"input_ids": [[5]], "w": [[0.5]], "n": ["one"]})
    stream = sf.tokens(tmp_path)._stream
    with pytest.raises(sf.DataError, match=r"'w' holds int64 .* float64 in .*b\.parquet"):
        stream.keeping(["w"])
    with pytest.raises(sf.ConfigError, match=r"b\.parquet has no column 'x'"):
        stream.keeping(["x"])
    with pytest.raises(sf.DataError, match=r"b\.parquet: the column 'n'"):
        columns.document_values(stream, "n")


def test_weights_are_refused_only_if_they_leave_out_tokens_and_the_advice_keeps_them(tmp_path):
    stored = {"input_ids": [[5, 6]] * 4, "loss_weights": [[0.5, 2.0]] * 4}
    assert sf.tokens(write_parquet(tmp_path / "a.parquet", stored)).num_tokens == 8
    path = write_parquet(tmp_path / "b.parquet", stored | {"loss_weights": [[0, 0.5]] * 4})
    with pytest.raises(sf.ConfigError, match="the field 'loss_weights', pass mask=False"):
        sf.tokens(path)
    assert entries(sf.tokens(path, mask=False)._stream, "loss_weights").tolist() == [0, 0.5] * 4


PAIRS = {
    "prompt": [[1, 2], [], [3]],
    "chosen": [[4], [5, 6], [7]],
    "rejected": [[8, 9], [5, 7], [9]],
}


@pytest.mark.parametrize("suffix", ["_ids", "_input_ids"])
@pytest.mark.parametrize("roles", [PAIRS, ["chosen", "rejected"]])
@pytest.mark.parametrize("write", [write_arrow, write_parquet])
def test_tokenized_pairs_are_one_document_each(tmp_path, write, roles, suffix):
    stored = {role + suffix: PAIRS[role] for role in roles} | {"margin": [0.5, 1, 2]}
    corpus = sf.tokens(write(tmp_path / "a", stored, rows=2))
    listed = sf.tokens(write_listing(corpus, tmp_path / "a.listing"))
    joined = [[id for role in roles for id in PAIRS[role][row]] for row in range(3)]
    for one in (corpus, listed):
        assert one._stream.paired
        assert documents_of(one) == joined
        assert [
            columns.document_values(one._stream, name)[np.arange(3)].tolist()
            for name in ("prompt_length", "chosen_length", "margin")
        ] == [[2, 0, 1] if "prompt" in roles else [0] * 3, [1, 2, 1], [0.5, 1, 2]]
    assert not sf.tokens(tmp_path / "a", column=f"chosen{suffix}")._stream.paired


@pytest.mark.parametrize(("chosen", "rejected"), [([4], [4]), ([4], []), (None, [4]), ([], [])])
@pytest.mark.parametrize("write", [write_arrow, write_parquet])
def test_a_pair_without_two_answers_stops_the_run_or_is_skipped(tmp_path, write, chosen, rejected):
    suffix = write.__name__.removeprefix("write_")
    good, bad = ([1], [3], [5]), ([2], chosen, rejected)
    for name, rows in {"a": [good], "b": [bad, bad, ([6], [7], [8]), bad]}.items():
        stored = dict(zip(PAIRS, map(list, zip(*rows, strict=True)), strict=True))
        stored = {f"{role}_ids": cells for role, cells in stored.items()}
        write(tmp_path / f"{name}.{suffix}", stored | {"n": [*range(len(rows))]}, rows=2)
    with pytest.raises(sf.DataError, match=rf"3 of 5 pairs.* 1, in .*b\.{suffix}.*skip_bad"):
        sf.pairs(tmp_path)
    with pytest.warns(UserWarning, match="3 of 5 pairs"):
        corpus = sf.pairs(tmp_path, skip_bad=True)
    batch = sf.Loader(corpus.rows(2), 2, shuffle=False, fields=("dpo", "n")).batch(0)
    assert batch["input_ids"].tolist() == [[1, 3], [6, 7], [1, 5], [6, 8]]
    assert batch["n"].tolist() == [0, 2]
    packed = [sample["input_ids"].tolist() for sample in corpus.pack(4)]
    assert sorted(packed) == [[1, 3, 1, 5], [6, 7, 6, 8]]


def test_pairs_and_documents_are_not_one_corpus(tmp_path):
    write_arrow(tmp_path / "a.arrow", {"chosen_ids": [[3]], "rejected_ids": [[5]]})
    write_arrow(tmp_path / "b.arrow", {"input_ids": [[3]]})
    with pytest.raises(sf.ConfigError, match=r"a\.arrow holds pairs"):
        sf.tokens(tmp_path)
