"""What each view promises, in small examples."""

import pickle

import numpy as np
import pytest

import shardfeed as sf
from shardfeed.datasets.batches import BatchOptions
from support.token_reference import read
from support.tokens import write_bin, write_counting, write_megatron, write_sparse


def lists(view):
    return [(sample["input_ids"].tolist(), sample["targets"].tolist()) for sample in view]


@pytest.fixture
def corpus(tmp_path):
    return sf.tokens(write_bin(tmp_path / "a.bin", [1, 2, 9, 3, 4, 5, 6, 7, 9, 8, 9]), eos=9)


def test_windows_stay_inside_a_shard_and_report_the_tails(tmp_path):
    corpus = sf.tokens(write_counting(tmp_path, [7, 3, 6]))
    with pytest.warns(UserWarning, match=r"drops 5 tokens .*31\.2%"):
        view = corpus.windows(3, drop_tails=True)
    assert lists(view) == [
        ([0, 1, 2], [1, 2, 3]),
        ([3, 4, 5], [4, 5, 6]),
        ([10, 11, 12], [11, 12, 13]),
    ]
    assert view.dropped_tokens == 5
    assert view[-1]["input_ids"].tolist() == [10, 11, 12]


def test_small_tails_are_counted_without_a_warning(tmp_path, recwarn):
    assert sf.tokens(write_counting(tmp_path, [1000])).windows(10).dropped_tokens == 9
    assert not recwarn


def test_blocks_are_self_contained(corpus):
    assert lists(corpus.blocks(5)) == [
        ([1, 2, 9, 3, 4], [2, 9, 3, 4, -100]),
        ([5, 6, 7, 9, 8], [6, 7, 9, 8, -100]),
    ]
    view = corpus.blocks(6, end_token=0, segments=(2, 4))
    assert lists(view) == [([1, 2, 9, 3, 4, 5], [-100, -100, 3, 0, 5, 0])]
    assert [part.tolist() for part in read(view)["segment_targets"]] == [[[3, 0]], [[5, 0]]]
    assert "segment_targets" not in read(view, "hf")


def test_rows_are_cut_or_padded(corpus):
    view = corpus.rows(4, pad_id=77, too_long="truncate")
    assert lists(view) == [
        ([1, 2, 9, 77], [2, 9, -100, -100]),
        ([3, 4, 5, 6], [4, 5, 6, 7]),
        ([8, 9, 77, 77], [9, -100, -100, -100]),
    ]
    assert view.dropped_tokens == 2


def test_only_a_trailing_run_of_stored_pad_is_padding(tmp_path):
    np.save(tmp_path / "a.npy", np.array([[0, 5, 0, 0, 0], [5, 6, 0, 0, 7], [0] * 5], np.uint16))
    assert lists(sf.tokens(tmp_path).rows(3, pad_id=1, too_long="truncate", stored_pad=0)) == [
        ([0, 5, 1], [5, -100, -100]),
        ([5, 6, 0], [6, 0, 0]),
        ([1, 1, 1], [-100, -100, -100]),
    ]


def test_2d_shards_give_every_row_once_and_need_no_index(tmp_path, cache):
    rows = np.arange(44, dtype=np.int32).reshape(11, 4)
    for number, first in enumerate(range(0, 11, 4)):
        np.save(tmp_path / f"shard_{number}.npy", rows[first : first + 4])
    assert np.array_equal(read(sf.tokens(tmp_path).rows(4), "packed")["input_ids"], rows)
    assert not list(cache.iterdir())


@pytest.mark.parametrize(
    ("too_long", "rows", "dropped"),
    [
        ("split", [[1, 2, 9, 0], [3, 4, 5, 6], [7, 9, 8, 9]], 0),
        ("truncate", [[1, 2, 9, 0], [3, 4, 5, 6], [8, 9, 0, 0]], 2),
        ("skip", [[1, 2, 9, 0], [8, 9, 0, 0]], 6),
    ],
)
def test_a_long_document_is_split_truncated_or_skipped(corpus, too_long, rows, dropped):
    view = corpus.pack(4, too_long=too_long)
    assert (read(view)["input_ids"].tolist(), view.dropped_tokens) == (rows, dropped)
    assert (view._identity() == corpus.pack(4)._identity()) == (too_long == "split")


def test_a_documents_own_padding_is_unscored_and_in_its_sequence(corpus):
    view = corpus.pack(16, pad_id=77, document_multiple=4)
    batch = read(view, ("packed", "seq_lengths"))
    assert batch["input_ids"].tolist() == [[1, 2, 9, 77, 3, 4, 5, 6, 7, 9, 77, 77, 8, 9, 77, 77]]
    assert batch["targets"][0, :5].tolist() == [2, 9, -100, -100, 4]
    assert batch["cu_seqlens"].tolist() == [0, 4, 12, 16]
    assert batch["seq_lengths"].tolist() == [3, 6, 2]
    assert view._identity() != corpus.pack(16)._identity()


def test_a_packed_document_ends_on_bos_where_that_is_set(tmp_path):
    corpus = sf.tokens(write_bin(tmp_path / "a.bin", [1, 9, 2, 3, 4, 5, 9, 6]), bos=9)
    assert lists(corpus.pack(4)) == [([1, 5, 9, 6], [9, 9, 6, 9]), ([9, 2, 3, 4], [2, 3, 4, 5])]


@pytest.mark.parametrize(("mark", "ends"), [("eos", [0, 1, 3, 4, 6]), ("bos", [0, 2, 3, 5, 6])])
def test_separators_first_last_and_in_a_row_leave_cu_seqlens_rising(tmp_path, mark, ends):
    corpus = sf.tokens(write_bin(tmp_path / "a.bin", [9, 1, 9, 9, 2, 9, 3]), **{mark: 9})
    assert read(corpus.windows(6), "packed")["cu_seqlens"].tolist() == ends


def test_an_indexed_document_with_the_end_id_inside_is_one_document(tmp_path):
    corpus = sf.tokens(write_megatron(tmp_path / "a", [[1, 9, 2, 9], [3, 9]]), eos=9)
    assert corpus.num_documents == 2
    assert read(corpus.windows(5), "packed")["position_ids"].tolist() == [[0, 1, 2, 3, 0]]


def test_the_presets_name_shifted_and_unshifted_targets_apart(corpus):
    view = corpus.windows(5)
    assert list(read(view)) == ["input_ids", "targets"]
    assert list(read(view, "packed")) == [
        "input_ids",
        "targets",
        "position_ids",
        "cu_seqlens",
        "max_seqlen",
    ]
    assert set(read(view, "hf")) == {
        *("input_ids", "labels", "position_ids", "use_cache"),
        *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
    }


def test_a_model_that_shifts_gives_the_loss_of_a_direct_calculation(corpus):
    torch = pytest.importorskip("torch")
    losses = pytest.importorskip("transformers.loss.loss_utils")
    batch = read(corpus.pack(8), ("targets", "labels"))
    logits = torch.randn(*batch["targets"].shape, 10, generator=torch.Generator().manual_seed(0))
    targets, labels = torch.from_numpy(batch["targets"]), torch.from_numpy(batch["labels"])
    direct = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
    assert losses.ForCausalLMLoss(logits, labels, vocab_size=10) == pytest.approx(direct)


def test_offsets_past_2_to_the_32_are_right(tmp_path):
    far = 2**32 + 4096
    write_sparse(tmp_path / "a.bin", 2 * (far + 4096), {far: [1, 2, 9, 4, 5]})
    write_bin(tmp_path / "b.bin", [6, 7, 9, 8, 8])
    corpus = sf.tokens(tmp_path, eos=9, dtype="uint16")
    batch = read(corpus.windows(4), "packed", [far // 4, len(corpus.windows(4)) - 1])
    assert batch["targets"].tolist() == [[2, 9, 4, 5], [7, 9, 8, 8]]
    assert batch["cu_seqlens"].tolist() == [0, 3, 4, 7, 8]
    tail = corpus.split(head=far, tail=4101)["tail"]
    assert (tail.shards[0].start, tail.document(0)[:3].tolist()) == (far + 3, [4, 5, 0])
    assert tail.pack(4096)[0]["input_ids"][:3].tolist() == [4, 5, 0]


@pytest.mark.parametrize("name", ["windows", "blocks", "rows", "pack"])
def test_a_view_pickles_small_and_finds_its_index_again(tmp_path, monkeypatch, name):
    corpus = sf.tokens(write_megatron(tmp_path / "a", [[i, i + 1] for i in range(3000)]))
    view = getattr(corpus, name)(4)
    expected = read(view, "packed"), view[7], corpus.num_documents
    pickled = pickle.dumps((corpus, view))
    assert len(pickled) < 3000
    monkeypatch.setenv("SHARDFEED_CACHE", str(tmp_path / "another machine's"))
    corpus, view = pickle.loads(pickled)
    np.testing.assert_equal((read(view, "packed"), view[7], corpus.num_documents), expected)


def test_a_view_works_in_a_dataloader_with_workers(corpus):
    torch = pytest.importorskip("torch")
    view = corpus.pack(4)
    batches = list(torch.utils.data.DataLoader(view, batch_size=2, num_workers=1))
    assert np.array_equal(torch.cat([one["targets"] for one in batches]), read(view)["targets"])


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda c: c.rows(4), r"rows\(\) needs to know where documents start.*a\.bin.*eos="),
        (lambda c: c.pack(4), r"pack\(\) needs to know"),
        (lambda c: c.pack(4, too_long="cut"), "'split', 'truncate', 'skip'"),
        (lambda c: c.pack(4, document_multiple=3), "document_multiple=3 must divide"),
        (lambda c: read(c.windows(4), "seq_lengths"), "seq_lengths needs to know"),
        (lambda c: c.num_documents, "needs to know"),
        (lambda c: read(c.windows(4), "packed"), "position_ids needs to know"),
        (lambda c: read(c.blocks(4), "max_length_q"), "max_length_q needs to know"),
        (lambda c: read(c.windows(4), "position_id"), "Did you mean 'position_ids'"),
        (lambda c: read(c.windows(4), "segment_targets"), r"blocks\(segments"),
        (lambda c: read([c.windows(4), c.windows(5)]), "same seq_len.*'s1' has 5"),
        (lambda c: read([c.blocks(4), c.blocks(4, segments=[1])]), "same segments"),
        (lambda c: read([c.windows(4), [1, 2]]), "'s1' is no token view"),
        (lambda c: c.windows(4)._batcher({}, BatchOptions(pad_to=8)), "is for speech"),
        (lambda c: c.windows(12), "has no sample.*longest has 12"),
        (lambda c: c.windows(0), "seq_len must be at least 1"),
        (lambda c: c.windows(4.0), "seq_len must be an integer"),
        (lambda c: c.blocks(4, align=3), "must divide seq_len"),
        (lambda c: c.blocks(4, segments=(2, 1)), "rising"),
        (lambda c: c.blocks(4, segments=2), "rising"),
        (lambda c: c.blocks(4, segments=(4,)), "at most 3"),
    ],
)
def test_what_cannot_work_is_a_config_error(tmp_path, use, message):
    with pytest.raises(sf.ConfigError, match=message):
        use(sf.tokens(write_bin(tmp_path / "a.bin", range(12))))


def test_stored_pad_must_be_storable(corpus):
    with pytest.raises(sf.ConfigError, match="stored_pad=-1 cannot occur"):
        corpus.rows(4, stored_pad=-1)


def test_align_must_divide_each_file(corpus):
    with pytest.raises(sf.DataError, match=r"a\.bin has 11 tokens, which align=2"):
        corpus.blocks(4, align=2)


def test_a_batch_too_large_for_cu_seqlens_is_refused(corpus):
    with pytest.raises(sf.ConfigError, match="Lower batch_size"):
        read(corpus.rows(2**30), samples=[0, 1])
