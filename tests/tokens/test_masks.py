"""Loss masks, in every view and from every kind of store, against the plain reference."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import shardfeed as sf
from support import token_reference as reference
from support.token_reference import IGNORED, Unlearnt, assert_same, read
from support.tokens import write_datatrove

KEYS = list(reference.batch([reference.Row([1], [1], [0])], 1))


def learnt(document):
    return [not isinstance(token, Unlearnt) for token in document]


def conversations(lengths, rng):
    """Documents in which stretches of prompt and answer take turns."""
    documents = []
    for length in lengths:
        hidden = np.cumsum(rng.random(length) < 0.3) % 2 == 0
        ids = rng.integers(4, 100, length).tolist()
        documents.append([Unlearnt(i) if hide else i for i, hide in zip(ids, hidden, strict=True)])
    return documents


def write_side_mask(folder, documents):
    path = write_datatrove(folder / "a.ds", documents)
    (folder / "a.ds.loss").write_bytes(bytes(flag for one in documents for flag in learnt(one)))
    return path


def write_arrow(path, rows_per_batch=2, **columns):
    table = pa.table(columns)
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, rows_per_batch)
    return path


def write_table(folder, documents, kind, padding=0):
    """With `padding`, rows are stored padded on both sides."""

    def column(rows, dtype, pad):
        padded = [[pad] * padding + [*map(int, row)] + [pad] * padding for row in rows]
        return pa.array(padded, pa.list_(pa.from_numpy_dtype(dtype)))

    columns = {"input_ids": column(documents, "int32", 0)}
    if kind == "labels":
        labels = [np.where(learnt(one), one, IGNORED) for one in documents]
        columns["labels"] = column(labels, "int64", IGNORED)
    else:
        columns["completion_mask"] = column(map(learnt, documents), kind, 0)
    if padding:
        columns["attention_mask"] = column([[1] * len(one) for one in documents], "int8", 0)
    return write_arrow(folder / "a.arrow", **columns)


def draw_view(draw, folder, seq_len):
    lengths = draw(st.lists(st.integers(1, 5) | st.integers(0, 150), min_size=1, max_size=7))
    lengths[0] += 1
    documents = conversations(lengths, np.random.default_rng(draw(st.integers(0, 999))))
    kind = draw(st.sampled_from(["side file", "labels", "int8", "int16", "int32", "int64", "none"]))
    bos = draw(st.sampled_from([None, 3]))
    if kind == "none":
        documents = [[*map(int, one)] for one in documents]
        corpus = sf.tokens(write_datatrove(folder / "a.ds", documents), bos=bos)
    elif kind == "side file":
        corpus = sf.tokens(write_side_mask(folder, documents), bos=bos, mask=True)
    else:
        corpus = sf.tokens(write_table(folder, documents, kind, draw(st.integers(0, 1))), bos=bos)

    shards, closing = [documents], bos or IGNORED
    name = draw(st.sampled_from(["windows", "blocks", "rows", "pack"]))
    if name == "rows":
        return corpus.rows(seq_len, too_long="truncate"), list(
            reference.rows(shards, seq_len, closing)
        )
    if name == "pack":
        too_long, multiple = draw(st.sampled_from(["split", "truncate"])), 2 - seq_len % 2
        view = corpus.pack(seq_len, too_long=too_long, document_multiple=multiple)
        return view, list(reference.pack(shards, seq_len, closing, 0, too_long, multiple))
    assume(corpus.num_tokens > seq_len)
    if name == "blocks":
        return corpus.blocks(seq_len, end_token=2), list(reference.blocks(shards, seq_len, 2))
    return corpus.windows(seq_len), list(reference.windows(shards, seq_len))


@pytest.mark.filterwarnings("ignore:.*mask")
@settings(max_examples=30)
@given(data=st.data())
def test_masked_and_plain_views_share_batches_that_match_the_reference(isa, tmp_path_factory, data):
    seq_len = data.draw(st.integers(1, 9) | st.integers(60, 100))
    count = data.draw(st.integers(1, 3))
    drawn = [draw_view(data.draw, tmp_path_factory.mktemp("c"), seq_len) for _ in range(count)]
    views, rows = map(list, zip(*drawn, strict=True))
    assert [len(view) for view in views] == [len(some) for some in rows]

    every = [(source, i) for source, some in enumerate(rows) for i in range(len(some))]
    chosen = np.random.default_rng(0).permutation(every)[:60]
    expected = reference.batch([rows[source][i] for source, i in chosen], seq_len)
    assert_same(read(views, KEYS, chosen[:, 1], chosen[:, 0]), expected)
    expected["num_targets"] = int((expected["labels"] != IGNORED).sum())
    assert_same(read(views, ("hf", "num_targets"), chosen[:, 1], chosen[:, 0]), expected)


@settings(max_examples=25)
@given(starts=st.sets(st.integers(0, 7), min_size=1, max_size=5), seed=st.integers(0, 99))
def test_each_segment_closes_as_its_last_token_is_learnt(tmp_path_factory, starts, seed):
    documents = conversations([64], np.random.default_rng(seed))
    corpus = sf.tokens(write_side_mask(tmp_path_factory.mktemp("c"), documents), mask=True)
    view = corpus.blocks(8, end_token=2, segments=sorted(starts))
    expected = reference.batch(list(reference.blocks([documents], 8, 2, sorted(starts))), 8)
    assert np.array_equal(read(view)["targets"], expected["targets"])


def test_masked_data_skips_long_documents_unless_told_otherwise(tmp_path):
    documents = conversations([3, 9, 4], np.random.default_rng(0))
    corpus = sf.tokens(write_side_mask(tmp_path, documents), mask=True)
    with pytest.warns(UserWarning, match=r"skips 1 of 3 documents .* 9 tokens \(56\.2%\)"):
        view = corpus.pack(8, too_long="skip")
    assert (len(view), view.dropped_tokens, view._amount("tokens")) == (1, 9, 7)
    assert corpus.pack(8, too_long="split").dropped_tokens == 0
    with pytest.raises(sf.ConfigError, match="all its documents are too long"):
        corpus.pack(2)


@pytest.mark.parametrize("place", [0, 1, 70, 99])
def test_a_label_that_is_not_its_token_is_a_bad_sample(isa, tmp_path, place):
    ids = np.arange(400 * 100).reshape(400, 100)
    labels = ids.copy()
    labels[333, place] += 1
    path = write_arrow(tmp_path / "a.arrow", 50, input_ids=[*ids], labels=[*labels])
    offset = 33300 + place
    with pytest.raises(sf.DataError, match=rf"a\.arrow.* {offset}.* {offset + 1}.*shifted"):
        sf.tokens(path).rows(100)[333]


def test_a_map_on_masked_data_sees_the_mask_and_must_return_targets(tmp_path):
    documents = conversations([8, 8], np.random.default_rng(0))
    view = sf.tokens(write_side_mask(tmp_path, documents), mask=True).pack(8)
    np.testing.assert_equal(read(view.map(lambda sample, rng: sample)), read(view))
    with pytest.raises(sf.ConfigError, match="has a loss mask"):
        view.map(lambda sample, rng: {"input_ids": sample["input_ids"]})[0]


def test_masked_windows_are_not_folded(tmp_path):
    documents = conversations([17], np.random.default_rng(0))
    view = sf.tokens(write_side_mask(tmp_path, documents), mask=True).windows(8)
    with pytest.raises(sf.ConfigError, match="has a loss mask"):
        read(view, fold_to=4)


@pytest.mark.parametrize("multiple", [1, 4])
def test_a_packed_batch_trains_as_its_conversations_do_one_by_one(tmp_path, multiple):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    documents = conversations([5, 17, 9, 2, 30, 11, 6, 13], np.random.default_rng(1))
    corpus = sf.tokens(write_side_mask(tmp_path, documents), mask=True)
    view = corpus.pack(40, document_multiple=multiple)
    batch = sf.Loader(view, len(view), fields=("hf", "num_targets"), device="cpu").batch(0)
    scored = batch.pop("num_targets")
    assert len(view) < len(documents) / 2
    assert scored == sum(sum(learnt(one)[1:]) for one in documents)

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        vocab_size=100, num_attention_heads=2, initializer_range=0.3, **sizes
    )
    model = transformers.LlamaForCausalLM(config)

    def summed_loss(document):
        logits = model(input_ids=torch.tensor([document])).logits[0, :-1]
        targets = torch.tensor(np.where(learnt(document), document, IGNORED)[1:])
        return torch.nn.functional.cross_entropy(logits, targets, reduction="sum")

    losses = model(**batch).loss, sum(map(summed_loss, documents)) / scored
    packed, apart = (torch.autograd.grad(loss, list(model.parameters())) for loss in losses)
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(packed, apart, rtol=1e-4, atol=1e-5)
