"""Arrow, Parquet, MDS and LitData, as their own libraries write them."""

import contextlib
import json
import pickle
import shutil
from itertools import chain

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardfeed as sf
from shardfeed.datasets.tokens import joined as joining
from shardfeed.datasets.tokens.opening import write_listing
from shardfeed.datasets.tokens.shards import Stream
from shardfeed.discovery import discover
from shardfeed.formats.tokens.layouts import TOKENS
from shardfeed.formats.tokens.look import ReadOptions
from shardfeed.formats.tokens.surveying import survey
from shardfeed.storage.local import LocalStore
from support.containers import arrays, write_arrow, write_litdata, write_mds, write_parquet
from support.token_reference import documents_of
from support.tokens import joined, random_documents, write_bin

DOCUMENTS = [one.tolist() for one in random_documents(14, 30, eos=120)]
LONG = [*DOCUMENTS, list(range(4, 104)) * 3, *DOCUMENTS[:2]]  # MDS's headers grow at 256
SCORES = [number / 4 for number in range(len(DOCUMENTS))]


def epoch(view, key="input_ids"):
    return np.concatenate([batch[key] for batch in sf.Loader(view, 1, shuffle=False)]).tolist()


def check(corpus, documents=DOCUMENTS):
    """Every way of reading gives the documents: Python's, and the kernel's across and by rows."""
    assert documents_of(corpus) == documents
    tokens, expected = joined(documents, "int64"), []
    for shard in corpus.shards:
        own, tokens = tokens[: shard.num_tokens], tokens[shard.num_tokens :]
        expected += [own[at + 1 : at + 8].tolist() for at in range(0, len(own) - 7, 7)]
    assert epoch(corpus.windows(7, drop_tails=True), "targets") == expected
    width = max(map(len, documents))
    assert epoch(corpus.rows(width)) == [one + [0] * (width - len(one)) for one in documents if one]


def good(corpus):
    """The documents that a filter on the columns keeps."""
    return [[id for id in row if id] for row in epoch(corpus.where("score >= 2").rows(32))]


@pytest.mark.parametrize("file", [False, True])
@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
def test_arrow_is_read_beside_columns_of_every_kind(tmp_path, file, compression):
    count = len(DOCUMENTS)
    columns = {
        "nothing": pa.nulls(count),
        "text": ["words"] * count,
        "kind": pa.array(["a", "b"] * (count // 2)).dictionary_encode(),
        "meta": [{"a": [1.5], "b": "c"}] * count,
        "input_ids": DOCUMENTS,
        "view": pa.array(["a long string that is not inlined"] * count, pa.string_view()),
        "score": SCORES,
    }
    corpus = sf.tokens(
        write_arrow(tmp_path / "a.arrow", columns, file=file, compression=compression)
    )
    check(corpus)
    assert good(corpus) == DOCUMENTS[8:]
    assert len(corpus.where("kind == 'b'").rows(32)) == count // 2
    assert corpus._stream.records["decoded"].all() == bool(compression)


@pytest.mark.parametrize("write", [write_arrow, write_parquet])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16", "uint32", "int64", "uint64"])
@pytest.mark.parametrize("list_of", [pa.list_, pa.large_list])
def test_lists_of_every_integer_type_are_read(tmp_path, write, dtype, list_of):
    documents = [[], *DOCUMENTS[:5], [], [], [], [], *DOCUMENTS[5:], []]
    corpus = sf.tokens(
        write(tmp_path / "a.bin", {"input_ids": documents}, list_of(pa.type_for_alias(dtype)))
    )
    assert corpus.dtype == dtype
    check(corpus, documents)


@pytest.mark.parametrize("write", [write_arrow, write_parquet])
def test_rows_of_a_fixed_size_and_null_rows_are_read(tmp_path, write):
    rows = np.arange(4, 84).reshape(10, 8).tolist()
    check(sf.tokens(write(tmp_path / "a.bin", {"input_ids": rows}, pa.list_(pa.int32(), 8))), rows)
    check(sf.tokens(write(tmp_path / "b.bin", {"input_ids": [None, *rows]})), [[], *rows])


@pytest.mark.parametrize(
    "options",
    [
        *({"compression": codec} for codec in ("none", "snappy", "gzip", "brotli", "lz4", "zstd")),
        {"use_dictionary": False, "data_page_version": "2.0", "write_page_checksum": True},
        {
            "use_dictionary": False,
            "column_encoding": {"input_ids.list.element": "DELTA_BINARY_PACKED"},
        },
        {"write_statistics": False},
        {"use_compliant_nested_type": False},
    ],
    ids=str,
)
def test_parquet_is_read_in_every_encoding(tmp_path, options):
    write_parquet(tmp_path / "a.parquet", {"score": SCORES, "input_ids": DOCUMENTS}, **options)
    corpus = sf.tokens(tmp_path)
    check(corpus)
    assert good(corpus) == DOCUMENTS[8:]


def test_what_datasets_saves_is_read(tmp_path):
    datasets = pytest.importorskip("datasets", "4")
    data = datasets.Dataset.from_dict({"input_ids": DOCUMENTS, "score": SCORES})
    data = data.map(lambda row: {"attention_mask": [1] * len(row["input_ids"])})
    data.save_to_disk(tmp_path / "one", num_shards=3)
    datasets.load_from_disk(tmp_path / "one").map(lambda row: {"more": 1})  # leaves a cache there
    data.to_parquet(tmp_path / "a.parquet", batch_size=4)
    for path in ("one", "a.parquet"):
        check(sf.tokens(tmp_path / path))
    assert documents_of(sf.tokens(tmp_path / "one/*.arrow")) == DOCUMENTS

    parts = {"train": data.select([5, 2]), "train_sft": data, "validation": data.select([0])}
    datasets.DatasetDict(parts).save_to_disk(tmp_path / "all")
    with pytest.raises(sf.ConfigError, match="no split 'test'"):
        sf.tokens(tmp_path / "all", split="test")
    assert documents_of(sf.tokens(tmp_path / "all", split="train")) == [DOCUMENTS[5], DOCUMENTS[2]]
    assert documents_of(sf.tokens(tmp_path / "all", split="val")) == DOCUMENTS[:1]
    datasets.DatasetDict({"only": data}).save_to_disk(tmp_path / "single")
    assert documents_of(sf.tokens(tmp_path / "single")) == DOCUMENTS

    (tmp_path / "one/data-00001-of-00003.arrow").unlink()
    with pytest.raises(sf.DataError, match="lacks data-00001"):
        sf.tokens(tmp_path / "one")


@pytest.mark.parametrize("compression", [None, "zstd", "gz", "bz2", "br:3", "snappy"])
@pytest.mark.parametrize("encoding", ["ndarray", "ndarray:uint16", "bytes", "json"])
def test_mds_is_read_in_every_encoding(tmp_path, encoding, compression):
    stored = {"bytes": np.ndarray.tobytes, "json": np.ndarray.tolist}.get(encoding, np.asarray)
    samples = [
        {"tokens": stored(ids), "score": float(ids.tolist() == LONG[1]) * 2, "name": "x" * len(ids)}
        for ids in arrays(LONG, "uint16")
    ]
    columns = {"tokens": encoding, "score": "float32", "name": "str"}
    write_mds(tmp_path / "a", samples, columns, compression=compression, size_limit=1600)
    corpus = sf.tokens(tmp_path / "a", dtype="uint16")
    assert len(corpus.shards) > 1
    check(corpus, LONG)
    assert good(corpus) == [LONG[1]] * 2


@pytest.mark.parametrize("encoding", ["ndarray:int32", "ndarray:int32:8", "ndarray:int32:1,8"])
def test_mds_rows_of_one_length_are_opened_from_their_offsets(tmp_path, encoding, reads):
    rows = np.arange(4, 8004, dtype="int32").reshape(1000, 8)
    shape = (1, 8) if "," in encoding else 8
    write_mds(
        tmp_path / "a", [{"tokens": row.reshape(shape)} for row in rows], {"tokens": encoding}
    )
    corpus = sf.tokens(tmp_path / "a")
    assert sum(reads) < rows.nbytes / 2
    assert epoch(corpus.rows(8)) == rows.tolist()


def test_mds_rows_of_one_size_but_not_of_one_dtype_are_refused(tmp_path):
    rows = [np.ones(8, "int32"), np.ones(16, "uint16"), np.ones(8, "int32")]
    write_mds(tmp_path / "a", [{"tokens": row} for row in rows], {"tokens": "ndarray"})
    with pytest.raises(sf.DataError, match=r"shard\.00000\.mds.*more than one dtype"):
        sf.tokens(tmp_path / "a")


def test_mds_in_folders_below_its_index_is_read_once_though_unpacked(tmp_path):
    for name, part in (("0", DOCUMENTS[:6]), ("1", DOCUMENTS[6:])):
        samples = [{"tokens": ids} for ids in arrays(part)]
        write_mds(tmp_path / name, samples, {"tokens": "ndarray"}, compression="gz")
    pytest.importorskip("streaming.base.util").merge_index(str(tmp_path))
    packed = tmp_path / "0/shard.00000.mds.gz"
    packed.with_suffix("").write_bytes(pa.input_stream(packed).read())
    check(sf.tokens(tmp_path))
    assert documents_of(sf.tokens(tmp_path / "0")) == DOCUMENTS[:6]


def test_mds_bytes_need_their_dtype(tmp_path):
    samples = [{"tokens": ids.tobytes()} for ids in arrays(DOCUMENTS, "int64")]
    write_mds(tmp_path / "a", samples, {"tokens": "bytes"})
    with pytest.raises(sf.ConfigError, match='dtype="int64"'):
        sf.tokens(tmp_path / "a")
    with pytest.raises(sf.ConfigError, match='dtype="int64"'):
        sf.tokens(tmp_path / "a", dtype="uint32")
    assert documents_of(sf.tokens(tmp_path / "a", dtype="int64")) == DOCUMENTS


@pytest.mark.parametrize(
    ("encoding", "value", "message"),
    [
        ("pkl", [1, 2], "holds pkl"),
        ("str", "words", "holds str"),
        ("ndarray:float32", np.ones(3, "f4"), "holds ndarray:float32"),
        ("ndarray", np.ones(3, "f2"), "holds ndarray"),
        ("ndarray:uint16", np.ones((1, 300), "u2"), "only flat lists"),
        ("json", ["a"], "holds json"),
    ],
)
def test_other_mds_encodings_are_refused_by_name(tmp_path, encoding, value, message):
    write_mds(tmp_path / "a", [{"tokens": value}], {"tokens": encoding})
    with pytest.raises(sf.DataError, match=rf"shard\.00000\.mds.*{message}"):
        sf.tokens(tmp_path / "a")


@pytest.mark.parametrize("compression", [{}, {"compression": "zstd", "compression_level": "chunk"}])
@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_litdatas_token_chunks_are_read(tmp_path, kind, compression):
    items = arrays(DOCUMENTS * 4, "uint16")
    if kind == "torch":
        items = [pytest.importorskip("torch").tensor(one) for one in DOCUMENTS * 4]
    corpus = sf.tokens(write_litdata(tmp_path, items, tokens=True, **compression))
    assert corpus.shards[0].format == "litdata"
    check(corpus, DOCUMENTS * 4)


@pytest.mark.parametrize("level", [None, "chunk", "batch", "sample"])
@pytest.mark.parametrize("kind", ["array", "dict", "lists"])
def test_litdatas_default_chunks_are_read(tmp_path, kind, level):
    items = arrays(DOCUMENTS)
    if kind != "array":
        items = [
            {"name": "x" * len(ids), "input_ids": ids, "score": score}
            for ids, score in zip(items if kind == "dict" else DOCUMENTS, SCORES, strict=True)
        ]
    options = {"compression": "zstd", "compression_level": level, "compression_batch_size": 2}
    corpus = sf.tokens(write_litdata(tmp_path, items, **options if level else {}))
    check(corpus)
    assert kind == "array" or good(corpus) == DOCUMENTS[8:]


def test_chunks_that_litdata_has_unpacked_are_read_once(tmp_path, strict_warnings):
    folder, options = tmp_path / "a", {"compression": "zstd", "compression_level": "chunk"}
    folder.mkdir()
    shutil.copytree(write_litdata(folder, arrays(DOCUMENTS), **options), tmp_path / "packed")
    for chunk in sorted(folder.glob("*.bin"))[1:]:  # as its reader leaves them
        data = pa.CompressedInputStream(str(chunk), "zstd").read()
        chunk.with_name(chunk.name.replace(".zstd", "")).write_bytes(data)
        chunk.unlink()
    assert documents_of(sf.tokens(folder)) == documents_of(sf.tokens(folder / "*")) == DOCUMENTS
    shutil.copytree(tmp_path / "packed", folder, dirs_exist_ok=True)
    assert documents_of(sf.tokens(folder)) == DOCUMENTS
    assert documents_of(sf.tokens(folder / "*.bin")) == DOCUMENTS


def test_fields_that_litdata_did_not_store_may_have_been_the_mask(tmp_path):
    items = [{"labels": ids, "input_ids": ids} for ids in arrays(DOCUMENTS)]
    with pytest.raises(sf.DataError, match=r"'labels', 'input_ids'.*mask=False"):
        sf.tokens(write_litdata(tmp_path, items, tokens=True))


def test_a_parquet_shard_with_no_rows_and_no_types_is_empty(tmp_path):
    write_parquet(tmp_path / "a.parquet", {"input_ids": DOCUMENTS})
    write_parquet(tmp_path / "b.parquet", {"input_ids": []})
    with pytest.warns(UserWarning, match=r"no tokens: .*b\.parquet"):
        assert documents_of(sf.tokens(tmp_path)) == DOCUMENTS


def test_what_litdata_writes_otherwise_is_refused_by_name(tmp_path):
    with pytest.raises(sf.DataError, match="holds numpy"):
        sf.tokens(write_litdata(tmp_path / "a", [np.ones((2, 2), "i4")]))
    index = write_litdata(tmp_path / "b", arrays(DOCUMENTS), tokens=True) / "index.json"
    values = json.loads(index.read_text())
    for key, value in {"item_loader": "NewLoader", "encryption": {"level": "chunk"}}.items():
        index.write_text(json.dumps({**values, "config": {**values["config"], key: value}}))
        with pytest.raises(sf.DataError, match=key.replace("_", " ")):
            sf.tokens(tmp_path / "b")
    index.unlink()
    with pytest.raises(sf.DataError, match=r"LitData chunk.*index\.json"):
        sf.tokens(tmp_path / "b", dtype="int32")


@pytest.mark.parametrize("write", [write_arrow, write_parquet])
@pytest.mark.parametrize(
    ("columns", "error", "message"),
    [
        ({"text": ["a"], "ids": [[1]]}, sf.ConfigError, "'text', 'ids'.*column="),
        ({"input_ids": [1, 2]}, sf.DataError, "holds int64"),
        ({"input_ids": [[1.5]]}, sf.DataError, "holds list.*double"),
        ({"input_ids": [[[1]]]}, sf.DataError, "holds list.*list"),
        ({"input_ids": [[True]]}, sf.DataError, "holds list.*bool"),
        ({"tokens": [["a"]]}, sf.DataError, "holds list.*string"),
        ({"input_ids": [[1, None]]}, sf.DataError, "holds a null"),
        ({"input_ids": pa.array([], pa.list_(pa.int32()))}, sf.DataError, "is empty"),
    ],
)
def test_columns_that_are_not_ids_are_refused(tmp_path, write, columns, error, message):
    with pytest.raises(error, match=rf"a\.bin.*{message}"):
        sf.tokens(write(tmp_path / "a.bin", columns)).document(0)


def test_the_column_is_part_of_what_a_state_knows(tmp_path):
    path = write_arrow(tmp_path / "a.arrow", {"tokens": DOCUMENTS, "other": DOCUMENTS[::-1]})
    first, other = sf.tokens(path), sf.tokens(path, column="other")
    assert documents_of(other) == DOCUMENTS[::-1]
    state = sf.Loader(first.windows(4), 1).state_dict()
    sf.Loader(sf.tokens(path, column="tokens").windows(4), 1).load_state_dict(state)
    with pytest.raises(sf.StateError):
        sf.Loader(other.windows(4), 1).load_state_dict(state)
    with pytest.raises(sf.ConfigError, match=r"no column 'ids'.*'tokens', 'other'"):
        sf.tokens(path, column="ids")


@pytest.mark.parametrize("name", ["a.arrow", "a.feather", "a.parquet", "a/shard.00000.mds"])
def test_a_container_that_is_cut_short_is_never_read_in_silence(tmp_path, name):
    columns = {"input_ids": DOCUMENTS}
    write_arrow(tmp_path / "a.arrow", columns)
    write_arrow(tmp_path / "a.feather", columns, file=True)
    write_parquet(tmp_path / "a.parquet", columns)
    write_mds(tmp_path / "a", [{"tokens": ids} for ids in arrays(DOCUMENTS)], {"tokens": "ndarray"})
    whole = (tmp_path / name).read_bytes()
    for size in range(len(whole) - 8, 0, -56):
        (tmp_path / name).write_bytes(whole[:size])
        with pytest.raises(sf.DataError, match=r"cut short|is empty"):
            sf.tokens(tmp_path / name)


def test_a_damaged_parquet_footer_is_refused_or_harmless(tmp_path):
    path = write_parquet(tmp_path / "a.bin", {"input_ids": DOCUMENTS[:3]}, store_schema=False)
    whole = path.read_bytes()
    for at in range(len(whole) - 8 - int.from_bytes(whole[-8:-4], "little"), len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 2]) + whole[at + 1 :])
        with contextlib.suppress(sf.ShardfeedError):  # PyArrow's own statistics would abort
            assert sf.tokens(path).num_tokens > 0


@pytest.fixture
def reads(monkeypatch):
    """The size of each range that Python reads from a disk."""
    sizes, read = [], LocalStore.read

    def counted(store, file, ranges):
        sizes.extend(size for _, size in ranges)
        return read(store, file, ranges)

    monkeypatch.setattr(LocalStore, "read", counted)
    return sizes


@pytest.mark.parametrize("write", [write_arrow, write_parquet])
def test_opening_reads_no_ids_and_a_second_start_nothing(tmp_path, write, reads):
    rows = list(np.random.default_rng(0).integers(0, 50_000, (400, 1000), "int32"))
    columns = {"input_ids": rows, "attention_mask": [[1] * 1000] * 400}
    if write is write_arrow:
        path = write(tmp_path / "a.arrow", {"input_ids": rows}, rows=100)
    else:  # its statistics show that nothing is padded
        path = write(tmp_path / "a.parquet", columns, rows=100)
    assert sf.tokens(path).num_tokens == 400_000
    assert 0 < sum(reads) < 100_000
    reads.clear()
    sf.tokens(path).windows(8)
    assert not reads


def test_a_pickled_corpus_outlives_the_cache(tmp_path, cache):
    pickled = pickle.dumps(
        sf.tokens(write_parquet(tmp_path / "a.parquet", {"input_ids": DOCUMENTS}))
    )
    shutil.rmtree(cache)
    check(pickle.loads(pickled))


def test_containers_are_read_from_a_bucket(tmp_path, s3):
    columns = {"input_ids": DOCUMENTS, "score": SCORES}
    (tmp_path / "arrow").mkdir(), (tmp_path / "parquet").mkdir()
    write_arrow(tmp_path / "arrow/a.arrow", columns)
    write_parquet(tmp_path / "parquet/a.parquet", columns)
    samples = [
        {"tokens": ids, "score": x} for ids, x in zip(arrays(DOCUMENTS), SCORES, strict=True)
    ]
    write_mds(tmp_path / "mds", samples, {"tokens": "ndarray", "score": "float64"})
    write_litdata(tmp_path / "litdata", samples, compression="zstd")
    url = s3.upload(tmp_path)
    for name in ("arrow", "parquet", "mds", "litdata"):
        corpus = sf.tokens(f"{url}/{name}", storage_options=s3.options())
        check(corpus)
        assert good(corpus) == DOCUMENTS[8:]


@settings(max_examples=15)
@given(st.data())
def test_a_mix_of_parts_of_containers_gives_each_sources_own_samples(tmp_path_factory, data):
    folder, views = tmp_path_factory.mktemp("mix"), {}
    for number, write in enumerate([write_arrow, write_parquet, write_arrow]):
        rows = data.draw(st.integers(1, 8))
        paths = [
            write(folder / f"{number}{n}.bin", {"input_ids": DOCUMENTS[n:]}, rows=rows)
            for n in range(3)
        ]
        part = sf.tokens(paths).split(a=data.draw(st.integers(1, 3)), b=2)[
            data.draw(st.sampled_from("ab"))
        ]
        views[str(number)] = part.windows(23, drop_tails=True)
    views["3"] = sf.tokens(write_bin(folder / "bare.bin", np.arange(99))).windows(23)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(joining, "_LARGEST_COPIED", data.draw(st.sampled_from([0, 6, 1000])))
        batch = sf.Loader(sf.mix(views), 16, fields=("lm", "source_ids", "sample_ids")).batch(0)
    for source, sample, targets in zip(
        batch["source_ids"], batch["sample_ids"], batch["targets"], strict=True
    ):
        assert targets.tolist() == views[str(source)][sample]["targets"].tolist()


def test_an_arrow_stream_that_ends_between_batches_is_cut_short(tmp_path):
    path = write_arrow(tmp_path / "a.arrow", {"input_ids": DOCUMENTS})
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(sf.DataError, match="cut short"):
        sf.tokens(path)


def test_running_out_of_memory_is_not_called_corruption(tmp_path, monkeypatch):
    def exhausted(*arguments, **options):
        raise pa.lib.ArrowMemoryError("malloc failed")

    path = write_parquet(tmp_path / "a.parquet", {"input_ids": DOCUMENTS})
    monkeypatch.setattr("pyarrow.parquet.ParquetFile.read_row_group", exhausted)
    with pytest.raises(sf.DataError, match=r"^Ran out of memory"):
        sf.tokens(path).document(0)


@pytest.mark.parametrize("write", [write_arrow, write_parquet])
def test_a_split_column_selects_rows(tmp_path, write):
    splits = ["train"] * 4 + ["test", "Train", None, "validation"] + ["test"] * 6
    columns = {"input_ids": DOCUMENTS, "labels": DOCUMENTS, "score": SCORES, "split": splits}
    folder = tmp_path / "data"  # tmp_path is named for the split "test"
    folder.mkdir()
    path = write(folder / ("a.arrow" if write is write_arrow else "a.parquet"), columns)
    with pytest.raises(sf.ConfigError, match="split="):
        sf.tokens(path)
    with pytest.raises(sf.ConfigError, match="split='dev'"):
        sf.tokens(path, split="dev")
    check(sf.tokens(path, split="all"))
    check(sf.tokens(path, split="train"), [*DOCUMENTS[:4], *DOCUMENTS[5:7]])
    held_out = sf.tokens(path, split="test")
    listed = sf.tokens(write_listing(held_out, tmp_path / "a.listing"), split="test")
    for corpus in (held_out, listed):
        check(corpus, [DOCUMENTS[4], *DOCUMENTS[8:]])
        assert good(corpus) == DOCUMENTS[8:]


def test_a_split_column_is_judged_across_files(tmp_path):
    for number, split in enumerate(["train", "test"]):
        columns = {"input_ids": [DOCUMENTS[number]], "split": [split]}
        write_parquet(tmp_path / f"{number}.parquet", columns)
    with pytest.raises(sf.ConfigError, match="split="):
        sf.tokens(tmp_path)
    assert documents_of(sf.tokens(tmp_path, split="test")) == [DOCUMENTS[1]]
    assert documents_of(sf.tokens(tmp_path / "1.parquet")) == [DOCUMENTS[1]]


@pytest.mark.parametrize("write", [write_arrow, write_parquet])
def test_columns_of_any_type_lie_where_the_catalog_says(tmp_path, write):
    weights = [np.float32(one) / 4 for one in DOCUMENTS]
    top = [[[id, -id, 7] for id in one] for one in DOCUMENTS]
    vectors = pa.array(top, pa.list_(pa.list_(pa.int16(), 3)))
    path = write(tmp_path / "a.bin", {"input_ids": DOCUMENTS, "w": weights, "top": vectors})
    catalog = survey(discover(path, TOKENS).files, ReadOptions(mask=False, keep=("w", "top")))
    assert catalog.shards["decoded"].all() == (write is write_parquet)
    catalog.opened.clear()
    assert catalog.token_file(0).entries(3, np.array([2]), 90).tolist() == [*chain(*top)][2:92]

    streams = joining.JoinedStreams([Stream(catalog, None, None, None)], [0, 2])
    extents, _ = streams.extents(*np.array([[0], [2], [90]]))
    ranges = zip(extents.file.tolist(), extents.offset.tolist(), extents.size.tolist(), strict=True)
    data = [streams.files[file].read(offset, size) for file, offset, size in ranges]
    assert b"".join(data[::2]) == joined(DOCUMENTS, "int64")[2:92].tobytes()
    assert b"".join(data[1::2]) == np.concatenate(weights)[2:92].tobytes()
