"""Which loss mask, padding and packed documents `sf.tokens` finds, and how it reads them."""

import gzip
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import chain, pairwise
from threading import Thread

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardfeed as sf
from shardfeed.formats.metadata import NAME, Checksum, Metadata
from support.containers import write_arrow, write_litdata, write_mds, write_parquet
from support.token_reference import documents_of
from support.tokens import joined, random_documents, write_bin, write_datatrove, write_megatron

DOCUMENTS = [[7, 8, *one.tolist()] for one in random_documents(8, 12, eos=120)]
WIDTH = max(map(len, DOCUMENTS))


def flags(seed):
    rng = np.random.default_rng(seed)
    return [rng.integers(0, 2, len(one)).tolist() for one in DOCUMENTS]


def labels_of(masks):
    return [np.where(mask, one, -100).tolist() for one, mask in zip(DOCUMENTS, masks, strict=True)]


MASK, OTHER = flags(0), flags(1)
ALL = [[1] * len(one) for one in DOCUMENTS]


def learns(corpus, masks):
    """Whether the kernel's targets are those of the documents under these masks."""
    batch = sf.Loader(corpus.rows(WIDTH), len(DOCUMENTS), shuffle=False).batch(0)
    expected = [row[1:] + [-100] * (WIDTH + 1 - len(row)) for row in labels_of(masks)]
    return batch["targets"].tolist() == expected


@pytest.fixture(params=["arrow", "parquet", "mds", "litdata"])
def stored(request, tmp_path):
    """Writes columns in one of the containers, and returns the path."""

    def write(**columns):
        columns = {"input_ids": DOCUMENTS, **columns}
        if request.param in ("arrow", "parquet"):
            write = write_arrow if request.param == "arrow" else write_parquet
            return write(tmp_path / f"a.{request.param}", columns)
        rows = [
            dict(zip(columns, map(np.array, row), strict=True))
            for row in zip(*columns.values(), strict=True)
        ]
        if request.param == "mds":
            return write_mds(tmp_path / "a", rows, dict.fromkeys(columns, "ndarray"))
        return write_litdata(tmp_path / "a", rows)

    return write


def test_any_column_may_be_named(stored):
    path = stored(labels=labels_of(MASK), mine=labels_of(OTHER))
    assert learns(sf.tokens(path, mask=True), MASK)
    assert learns(sf.tokens(path, mask="mine"), OTHER)
    assert learns(sf.tokens(path, mask=False), ALL)
    with pytest.raises(sf.ConfigError, match='mask="mine"'):
        sf.tokens(path)
    with pytest.raises(sf.ConfigError, match="no column 'lost'"):
        sf.tokens(path, mask="lost")


@pytest.mark.parametrize("labelled", [ALL, MASK, OTHER], ids=["copied", "alike", "other"])
def test_trls_flags_count_beside_labels(tmp_path, labelled):
    columns = {"input_ids": DOCUMENTS, "Labels": labels_of(labelled), "completion_mask": MASK}
    both = [np.logical_and(a, b) for a, b in zip(MASK, labelled, strict=True)]
    assert learns(sf.tokens(write_arrow(tmp_path / "a.arrow", columns)), both)


@pytest.mark.parametrize("write", [write_arrow, write_parquet])
@pytest.mark.parametrize("beside", [{}, {"labels": DOCUMENTS}])
@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("loss_mask", MASK),
        ("train", [[*map(bool, row)] for row in MASK]),
        ("weights", [[*map(float, row)] for row in MASK]),
        ("y", labels_of(MASK)),
    ],
)
def test_a_column_that_looks_like_a_mask_must_be_named(tmp_path, write, name, column, beside):
    path = write(tmp_path / "a.bin", {"input_ids": DOCUMENTS, name: column, **beside})
    with pytest.raises(sf.ConfigError, match=f'mask="{name}"'):
        sf.tokens(path)
    assert learns(sf.tokens(path, mask=name), MASK)


def test_a_column_named_like_a_mask_is_refused_though_its_first_rows_are_ones(tmp_path):
    path = write_arrow(
        tmp_path / "a.arrow", {"input_ids": DOCUMENTS, "loss_mask": ALL[:7] + MASK[7:]}
    )
    with pytest.raises(sf.ConfigError, match='mask="loss_mask"'):
        sf.tokens(path)


def test_columns_that_are_no_masks_are_harmless(stored):
    zeros, tags = ([[value] * len(one) for one in DOCUMENTS] for value in (0, 7))
    columns = {"token_type_ids": MASK, "special_tokens_mask": OTHER, "segment": zeros, "tags": tags}
    assert learns(sf.tokens(stored(**columns, copy=DOCUMENTS, topics=[[0, 1]] * 8)), ALL)


def test_two_columns_of_flags_must_both_say_learnt(stored):
    both = [np.logical_and(a, b) for a, b in zip(MASK, OTHER, strict=True)]
    assert learns(sf.tokens(stored(assistant_masks=MASK, completion_mask=OTHER)), both)


def test_flags_may_be_booleans(tmp_path):
    mask = [list(map(bool, row)) for row in MASK]
    path = write_arrow(tmp_path / "a.arrow", {"input_ids": DOCUMENTS, "completion_mask": mask})
    assert learns(sf.tokens(path), MASK)


@pytest.mark.parametrize(
    ("labels", "message"),
    [([[*one[1:], -100] for one in DOCUMENTS], "shifted"), ([[1]] * 8, "not as long")],
)
def test_labels_that_are_not_the_tokens_are_refused(stored, labels, message):
    path = stored(labels=labels)
    with pytest.raises(sf.DataError, match=f"{message}.*mask=False"):
        sf.tokens(path)
    assert learns(sf.tokens(path, mask=False), ALL)


@pytest.mark.parametrize("write", [write_arrow, write_parquet])
def test_a_shifted_label_far_into_a_file_is_refused_when_it_is_read(tmp_path, write):
    labels = [*DOCUMENTS[:-1], [*DOCUMENTS[-1][1:], -100]]
    corpus = sf.tokens(write(tmp_path / "a.bin", {"input_ids": DOCUMENTS, "labels": labels}))
    with pytest.raises(sf.DataError, match="shifted"):
        learns(corpus, ALL)


def test_a_class_label_is_no_mask(tmp_path):
    path = write_arrow(tmp_path / "a.arrow", {"input_ids": DOCUMENTS, "labels": range(8)})
    with pytest.raises(sf.DataError, match=r"one value a row.*mask=False"):
        sf.tokens(path)
    assert learns(sf.tokens(path, mask=False), ALL)


def in_pairs(rows):
    return [a + b for a, b in zip(rows[::2], rows[1::2], strict=True)]


def test_trls_packed_rows_are_their_documents(stored):
    lengths = in_pairs([[len(one)] for one in DOCUMENTS])
    corpus = sf.tokens(
        stored(input_ids=in_pairs(DOCUMENTS), labels=in_pairs(labels_of(MASK)), seq_lengths=lengths)
    )
    assert documents_of(corpus) == DOCUMENTS
    assert learns(corpus, MASK)


@pytest.mark.parametrize("first", [0, 2])
def test_position_ids_that_start_again_give_the_documents(stored, first):
    positions = in_pairs([[*range(first, first + len(one))] for one in DOCUMENTS])
    corpus = sf.tokens(stored(input_ids=in_pairs(DOCUMENTS), position_ids=positions))
    assert documents_of(corpus) == DOCUMENTS


@given(st.lists(st.lists(st.integers(1, 4), max_size=4), min_size=1, max_size=7), st.data())
@settings(max_examples=25)
def test_packed_rows_are_divided_however_their_writer_marks_it(tmp_path_factory, rows, data):
    rows = [[1], *rows]
    ids = iter(range(5, 999))
    documents = [[[next(ids) for _ in range(size)] for size in row] for row in rows]
    numbers = [[n + 1 for n, size in enumerate(row) for _ in range(size)] for row in rows]
    columns = {"input_ids": [[*chain(*row)] for row in documents], "attention_mask": numbers}
    if data.draw(st.booleans()):
        columns["attention_mask"] = [[1] * len(row) for row in numbers]
        columns["position_ids"] = [[n for size in row for n in range(size)] for row in rows]
    left, right = [0] * data.draw(st.integers(0, 2)), [0] * data.draw(st.integers(0, 2))
    columns = {name: [left + row + right for row in values] for name, values in columns.items()}
    write = data.draw(st.sampled_from([write_arrow, write_parquet]))
    path = write(
        tmp_path_factory.mktemp("rows") / "a.bin", {**columns, "row": range(len(rows))}, rows=9
    )
    corpus = sf.tokens(path)
    assert documents_of(corpus) == [one for row in documents for one in row or [[]]]
    last = max(number for number, row in enumerate(rows) if row)
    assert documents_of(corpus.where(f"row == {last}")) == documents[last]


def test_a_packed_rows_columns_stand_for_each_of_its_documents(tmp_path):
    lengths = in_pairs([[len(one)] for one in DOCUMENTS])
    columns = {"input_ids": in_pairs(DOCUMENTS), "seq_lengths": lengths, "row": range(4)}
    view = sf.tokens(write_arrow(tmp_path / "a.arrow", columns)).where("row == 3").rows(3)
    assert [one["input_ids"].tolist() for one in (view[0], view[1])] == [
        d[:3] for d in DOCUMENTS[6:]
    ]
    assert len(view) == 2


def test_megatron_bridges_mask_is_shifted_back(stored):
    shifted = [[*mask[1:], 1] for mask in MASK]
    starts = [[0, len(one)] for one in DOCUMENTS[::2]]
    path = stored(input_ids=in_pairs(DOCUMENTS), loss_mask=in_pairs(shifted), seq_start_id=starts)
    corpus = sf.tokens(path)
    assert documents_of(corpus) == DOCUMENTS
    assert learns(corpus, MASK)


@pytest.mark.parametrize("at", [0, 1, WIDTH], ids=["left", "inside", "right"])
def test_stored_padding_is_no_part_of_the_corpus(stored, at):
    def padded(rows, value):
        return [row[:at] + [value] * (WIDTH - len(row)) + row[at:] for row in rows]

    path = stored(
        input_ids=padded(DOCUMENTS, 3),
        attention_mask=padded(ALL, 0),
        labels=padded(labels_of(MASK), 3),
    )
    corpus = sf.tokens(path)
    assert corpus.num_tokens == len(joined(DOCUMENTS))
    assert documents_of(corpus) == DOCUMENTS
    assert learns(corpus, MASK)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"attention_mask": [[-1] * len(one) for one in DOCUMENTS]}, "negative"),
        ({"seq_lengths": [[1, 1]] * 8}, "does not divide"),
        ({"seq_start_id": [[1]] * 8}, "does not divide"),
    ],
)
def test_columns_that_contradict_the_ids_are_refused(stored, columns, message):
    with pytest.raises(sf.DataError, match=message):
        sf.tokens(stored(**columns)).document(0)


def test_a_named_column_takes_only_its_own_companions(tmp_path):
    columns = {"input_ids": ALL, "labels": ALL, "ids": DOCUMENTS}
    columns |= {"chosen_input_ids": DOCUMENTS, "chosen_labels": labels_of(MASK)}
    path = write_arrow(tmp_path / "a.arrow", columns)
    assert learns(sf.tokens(path, column="chosen_input_ids"), MASK)
    assert learns(sf.tokens(path, column="ids"), ALL)


def datatrove(folder, masks):
    write_datatrove(folder / "a.ds", DOCUMENTS)
    return write_bin(folder / "a.ds.loss", joined(masks), "uint8")


def open_instruct(folder, masks):
    write_bin(folder / "token_ids_part_0000.npy", joined(DOCUMENTS), "uint8")
    edges = np.cumsum([0, *map(len, DOCUMENTS)])
    spans = "".join(f"{start},{end}\n" for start, end in pairwise(edges))
    (folder / "token_ids_part_0000.csv.gz").write_bytes(gzip.compress(spans.encode()))
    return write_bin(folder / "labels_mask_part_0000.npy", joined(masks), "uint8")


def unlisted(folder, masks):
    write_megatron(folder / "shard_00000", DOCUMENTS)
    return write_bin(folder / "shard_00000.mask", joined(masks), "uint8")


def neox(folder, masks, labels="a_label_document"):
    write_megatron(folder / "a_text_document", DOCUMENTS, "int32")
    return write_megatron(folder / labels, labels_of(masks), "int32").with_suffix(".bin")


def neox_chats(folder, masks):
    return neox(folder, masks, "a_text_label_document")


@pytest.mark.parametrize("write", [datatrove, open_instruct, unlisted, neox, neox_chats])
def test_the_side_mask_of_a_known_writer_is_used(tmp_path, write):
    side_file = write(tmp_path, MASK)
    (shard,) = sf.tokens(tmp_path).shards
    for paths in (tmp_path, tmp_path / "*", sorted(tmp_path.iterdir()), shard.path):
        assert documents_of(sf.tokens(paths)) == DOCUMENTS
        assert learns(sf.tokens(paths), MASK)
    assert learns(sf.tokens(tmp_path, mask=False), ALL)
    with pytest.raises(sf.DataError, match="loss mask"):
        sf.tokens(side_file)

    side_file.write_bytes(b"\1\0\1")
    with pytest.raises(sf.DataError, match=f"{side_file.name} is cut short"):
        sf.tokens(tmp_path, dtype="uint8")
    side_file.unlink()
    with pytest.raises(sf.ConfigError, match="no loss mask"):
        sf.tokens(shard.path, mask=True, dtype="uint8")


def test_a_mask_whose_shard_is_gone_is_an_error(tmp_path):
    datatrove(tmp_path, MASK)
    write_bin(tmp_path / "b.ds.loss", joined(MASK), "uint8")
    with pytest.raises(sf.DataError, match=r"b\.ds is missing"):
        sf.tokens(tmp_path)


def test_a_mask_of_all_ones_leaves_text_unmasked_and_joins_masked_shards(tmp_path):
    datatrove(tmp_path, ALL)
    assert sf.tokens(tmp_path).pack(4).dropped_tokens == 0  # masked data would be skipped
    write_datatrove(tmp_path / "b.ds", DOCUMENTS)
    write_bin(tmp_path / "b.ds.loss", joined(MASK), "uint8")
    assert learns(sf.tokens(tmp_path).split(by="shard", a=1, b=1)["b"], MASK)


def test_a_partly_masked_corpus_needs_mask(tmp_path):
    write_parquet(tmp_path / "0.parquet", {"input_ids": DOCUMENTS, "labels": labels_of(MASK)})
    write_parquet(tmp_path / "1.parquet", {"input_ids": DOCUMENTS})
    with pytest.raises(sf.ConfigError, match=r"1\.parquet has none.*mask=True"):
        sf.tokens(tmp_path)
    first, second = sf.tokens(tmp_path, mask=True).split(by="shard", a=1, b=1).values()
    assert learns(first, MASK)
    assert learns(second, ALL)


@pytest.mark.parametrize(
    "save", [np.save, lambda path, array: array.tofile(path)], ids=["npy", "raw"]
)
@pytest.mark.parametrize(
    ("ids", "mask", "values"),
    [
        ("input_ids.npy", "label_mask.npy", joined(MASK, bool)),
        ("a.npy", "a.trainable", joined(MASK, bool)),
        ("train_0.npy", "train_0_Mask.npy", joined(MASK, "float32")),
        ("train.npy", "train.npy.loss_mask", joined(MASK, "int16")),
        ("token_ids_0.npy", "labels_0.npy", joined(labels_of(MASK), "int64")),
    ],
)
def test_a_side_file_that_looks_like_a_mask_needs_mask(tmp_path, save, ids, mask, values):
    save(tmp_path / ids, joined(DOCUMENTS))
    with open(tmp_path / mask, "wb") as file:
        save(file, values)
    (tmp_path / ids).with_suffix(".old").write_bytes(joined(DOCUMENTS).tobytes())
    (tmp_path / "loss.txt").write_text("3.28")
    for paths in (tmp_path, tmp_path / ids):
        with pytest.raises(sf.ConfigError, match=f"{mask}.*mask=True"):
            sf.tokens(paths)
        assert learns(sf.tokens(paths, eos=120, mask=True), MASK)
        assert learns(sf.tokens(paths, eos=120, mask=mask), MASK)
        assert documents_of(sf.tokens(paths, eos=120, mask=False)) == DOCUMENTS


@pytest.mark.parametrize(
    "values", [np.arange(999) % 40 // 30, np.append([-100] * 9, range(99)), [5, -100, 7]]
)
def test_a_mask_of_any_name_is_no_shard(tmp_path, values):
    np.save(tmp_path / "a.npy", values)
    with pytest.raises(sf.DataError, match=r"loss mask.*dtype="):
        sf.tokens(tmp_path)
    assert sf.tokens(tmp_path, dtype="int64").num_tokens == len(values)


@pytest.mark.parametrize("denied", [(".mask",), (".json",), (".idx", ".mask", ".json")])
def test_a_mask_behind_a_403_is_not_taken_for_absent(tmp_path, denied):
    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            path = tmp_path / self.path[1:]
            if self.path.endswith(denied) or not path.exists():
                return self.send_error(403)
            data = path.read_bytes()
            first, last = (self.headers["Range"] or f"bytes=0-{len(data) - 1}")[6:].split("-")
            self.send_response(206 if self.headers["Range"] else 200)
            self.send_header("Content-Range", f"bytes {first}-{last}/{len(data)}")
            self.send_header("Content-Length", int(last) + 1 - int(first))
            self.send_header("ETag", '"1"')
            self.end_headers()
            self.wfile.write(data[int(first) : int(last) + 1] * (self.command == "GET"))

        do_HEAD = do_GET

    unlisted(tmp_path, MASK)
    write_bin(tmp_path / "plain.bin", joined(DOCUMENTS))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            assert learns(sf.tokens(f"{url}/plain.bin", eos=120), ALL)
            if ".mask" in denied:
                with pytest.raises(sf.DataError, match=r"403.*mask=False"):
                    sf.tokens(f"{url}/shard_00000.bin")
            else:
                assert learns(sf.tokens(f"{url}/shard_00000.bin"), MASK)
        finally:
            server.shutdown()


def test_prepares_own_mask_is_used_by_default_and_must_be_there(tmp_path):
    side_file = unlisted(tmp_path, MASK)
    files = dict.fromkeys([f"shard_00000.{end}" for end in ("bin", "idx", "mask")], Checksum(0, ""))
    metadata = Metadata(kind="chat", finished=True, job="", masked=True, files=files)
    (tmp_path / NAME).write_bytes(metadata.encode())
    assert learns(sf.tokens(tmp_path), MASK)
    side_file.unlink()
    with pytest.raises(sf.DataError, match=r"\.mask is missing.*mask=False"):
        sf.tokens(tmp_path / "shard_00000")
    assert learns(sf.tokens(tmp_path / "shard_00000", mask=False), ALL)


@pytest.mark.parametrize("write", [write_arrow, write_parquet])
def test_a_mask_of_floats_must_be_zeros_and_ones(tmp_path, write):
    columns = {"input_ids": [[5, 6, 7]], "flags": [[0.0, 0.0, 1.0]], "weights": [[0.0, 0.5, 1.0]]}
    path = write(tmp_path / "a.table", columns)
    assert sf.tokens(path, mask="flags").rows(3)[0]["targets"].tolist() == [-100, 7, -100]
    with pytest.raises(sf.DataError, match="'weights' holds other values than 0 and 1"):
        sf.tokens(path, mask="weights")


def test_labels_may_be_unsigned(tmp_path):
    ids = [np.array([1, 40_000, 3], np.uint16)]
    corpus = sf.tokens(write_arrow(tmp_path / "a.arrow", {"input_ids": ids, "labels": ids}))
    assert corpus.rows(3)[0]["targets"].tolist() == [40_000, 3, -100]
