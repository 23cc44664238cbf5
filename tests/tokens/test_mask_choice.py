"""Which loss mask, padding and packed documents `sf.tokens` finds, and how it reads them."""

import gzip
from itertools import pairwise

import numpy as np
import pytest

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


def test_labels_come_first_and_any_column_may_be_named(stored):
    path = stored(labels=labels_of(MASK), completion_mask=OTHER, mine=labels_of(OTHER))
    assert learns(sf.tokens(path), MASK)
    assert learns(sf.tokens(path, mask=True), MASK)
    assert learns(sf.tokens(path, mask="completion_mask"), OTHER)
    assert learns(sf.tokens(path, mask="mine"), OTHER)
    assert learns(sf.tokens(path, mask=False), ALL)
    with pytest.raises(sf.ConfigError, match="no column 'lost'"):
        sf.tokens(path, mask="lost")


@pytest.mark.parametrize("name", ["completion_mask", "loss_mask"])
def test_a_mask_behind_labels_that_only_repeat_the_ids_warns(tmp_path, name, strict_warnings):
    columns = {"input_ids": DOCUMENTS, "labels": DOCUMENTS, name: MASK}
    path = write_arrow(tmp_path / "a.arrow", columns)
    with pytest.warns(UserWarning, match=f"'{name}' is not used.*mask=\"labels\" to ignore"):
        assert learns(sf.tokens(path), ALL)
    assert learns(sf.tokens(path, mask="labels"), ALL)
    sf.tokens(write_arrow(tmp_path / "b.arrow", {**columns, "labels": labels_of(MASK)}))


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


def test_loss_mask_must_be_named(stored):
    path = stored(loss_mask=MASK)
    with pytest.warns(UserWarning, match='mask="loss_mask" if its entry i is about token i'):
        assert learns(sf.tokens(path), ALL)
    with pytest.raises(sf.ConfigError, match="Name one with mask="):
        sf.tokens(path, mask=True)
    assert learns(sf.tokens(path, mask="loss_mask"), MASK)


def in_pairs(rows):
    return [a + b for a, b in zip(rows[::2], rows[1::2], strict=True)]


def test_trls_packed_rows_are_their_documents(stored):
    lengths = in_pairs([[len(one)] for one in DOCUMENTS])
    corpus = sf.tokens(
        stored(input_ids=in_pairs(DOCUMENTS), labels=in_pairs(labels_of(MASK)), seq_lengths=lengths)
    )
    assert documents_of(corpus) == DOCUMENTS
    assert learns(corpus, MASK)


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
    with pytest.warns(UserWarning, match='Pass mask="loss_mask", or'):
        sf.tokens(path)
    corpus = sf.tokens(path, mask="loss_mask")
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
        ({"attention_mask": [[2] * len(one) for one in DOCUMENTS]}, "other values than 0 and 1"),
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
    write_megatron(folder / "a", DOCUMENTS)
    return write_bin(folder / "a.mask", joined(masks), "uint8")


@pytest.mark.parametrize("write", [datatrove, open_instruct, unlisted])
def test_a_side_mask_is_used_if_asked_for_and_else_warned_of(tmp_path, write):
    write(tmp_path, ALL)
    assert learns(sf.tokens(tmp_path), ALL)
    side_file = write(tmp_path, MASK)
    with pytest.warns(UserWarning, match="mask=True"):
        assert learns(sf.tokens(tmp_path), ALL)
    for paths in (tmp_path, tmp_path / "*", sorted(tmp_path.iterdir())):
        assert learns(sf.tokens(paths, mask=True), MASK)
    assert learns(sf.tokens(tmp_path, mask=False), ALL)

    side_file.write_bytes(b"\1\0\1")
    with pytest.raises(sf.DataError, match=f"{side_file.name} is cut short"):
        sf.tokens(tmp_path, mask=True, dtype="uint8")
    side_file.unlink()
    with pytest.raises(sf.ConfigError, match="no loss mask"):
        sf.tokens(tmp_path, mask=True, dtype="uint8")


def test_open_instructs_mask_also_serves_ids_that_numpy_saved(tmp_path):
    np.save(tmp_path / "token_ids_part_0000.npy", np.array(joined(DOCUMENTS), np.uint8))
    write_bin(tmp_path / "labels_mask_part_0000.npy", joined(MASK), "uint8")
    with pytest.warns(UserWarning, match="mask=True"):
        assert learns(sf.tokens(tmp_path, eos=120), ALL)
    assert learns(sf.tokens(tmp_path, eos=120, mask=True), MASK)


def test_prepares_own_mask_is_used_by_default_and_must_be_there(tmp_path):
    side_file = unlisted(tmp_path, MASK)
    files = dict.fromkeys(["a.bin", "a.idx", "a.mask"], Checksum(0, ""))
    metadata = Metadata(kind="chat", finished=True, job="", masked=True, files=files)
    (tmp_path / NAME).write_bytes(metadata.encode())
    assert learns(sf.tokens(tmp_path), MASK)
    write_megatron(tmp_path / "b", DOCUMENTS)
    with pytest.warns(UserWarning, match=r"a\.bin has a loss mask, but .*b\.bin has none"):
        sf.tokens(tmp_path)
    side_file.unlink()
    with pytest.raises(sf.DataError, match=r"a\.mask is missing.*mask=False"):
        sf.tokens(tmp_path / "a")
    assert learns(sf.tokens(tmp_path / "a", mask=False), ALL)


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
