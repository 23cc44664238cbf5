"""A key gives the batches of the call that it stands for."""

import json
from itertools import islice

import numpy as np
import pytest

import shardfeed as sf
from support.chats import CHATML, turn
from support.prepare import byte_level_tokenizer, json_lines, loose_corpus, sentences

BOOKS = "tokens: books/text_document\nview: pack\nseq_len: 64\nbatch_size: 2\n"


def assert_same(loaded, written):
    assert loaded.state_dict() == written.state_dict()
    for one, other in zip(islice(loaded, 300), islice(written, 300), strict=True):
        assert one.keys() == other.keys()
        assert all(np.array_equal(one[name], other[name]) for name in one)


@pytest.fixture
def books(data):
    return sf.tokens(data / "books/text_document")


@pytest.fixture
def tokenizer(data):
    byte_level_tokenizer().save(str(data / "bytes.json"))
    return data / "bytes.json"


def test_budgets_and_updates(load, books):
    text = "tokens: books/text_document\nview: rows\nseq_len: 64\n"
    loaded = load(text + "token_budget: 1e3\npad_multiple: 8\npad_side: Left")
    written = sf.Loader(books.rows(64), token_budget=1000, pad_multiple=8, pad_side="left")
    assert_same(loaded, written)
    text = BOOKS + "max_documents: 3\nglobal_batch_size: {0: 4, 16: 8}\nbalance: no"
    view = books.pack(64, max_documents=3)
    assert_same(load(text), sf.Loader(view, 2, global_batch_size={0: 4, 16: 8}, balance=False))


@pytest.mark.parametrize("written", ["[3, 7, 250]", "bad.npy", "bad.txt"])
def test_exclude_takes_numbers(load, data, books, written):
    np.save(data / "bad.npy", [3, 7, 250])
    (data / "bad.txt").write_text("3\r\n7\r\n250\r\n\r\n")
    hidden = books.exclude([3, 7, 250]).pack(64)
    assert_same(load(f"{BOOKS}exclude: {written}"), sf.Loader(hidden, 2))


def test_excluded_numbers_run_on_through_additions(load, data, books):
    code = sf.tokens(data / "code/text_document")
    both = books.exclude([3]).pack(64).extended(code.exclude([1]).pack(64))
    assert_same(load(BOOKS + "extended: code/\nexclude: [3, 501]"), sf.Loader(both, 2))
    with pytest.raises(sf.ConfigError, match="document 9,000"):
        load(BOOKS + "extended: code/\nexclude: [3, 9000]")


def test_sources_share_an_excluded_condition_but_no_numbers(load):
    text = "sources: {a: books/text_document, b: code/}\nview: pack\nseq_len: 64\nbatch_size: 2\n"
    assert not next(iter(load(text + "exclude: length > 0", fields="num_targets")))["num_targets"]
    with pytest.raises(sf.ConfigError, match="both 'a' and 'b'"):
        load(text + "exclude: [3]")


def test_a_held_out_split_is_read_without_the_keys_of_training(load, books):
    text = BOOKS + "splits: 90,10\nglobal_batch_size: 8\nexclude: length > 30"
    train, val = books.split(train=90, val=10).values()
    assert_same(
        load(text), sf.Loader(train.exclude("length > 30").pack(64), 2, global_batch_size=8)
    )
    assert_same(load(text, split="val"), sf.Loader(val.pack(64), 2, shuffle=False, drop_last=False))


@pytest.mark.parametrize("written", ["[a]", "[1.5]", "lost.npy", "{a: 1}", "[500]"])
def test_a_wrong_exclusion_is_refused(load, written):
    with pytest.raises(sf.ConfigError, match="exclude"):
        load(f"{BOOKS}exclude: {written}")


def test_by_divides_tokens(load, data, tokenizer):
    rows = [{"text": text, "lang": "no" if n % 3 else "de"} for n, text in enumerate(sentences(60))]
    (data / "web.jsonl").write_bytes(json_lines(rows))
    text = "text: web.jsonl\ntokenizer: bytes.json\nkeep: lang\nby: lang\n"
    text += "seq_len: 256\nbatch_size: 2"
    parts = sf.text(rows, tokenizer=tokenizer, keep="lang").by("lang")
    assert_same(load(text), sf.Loader(sf.mix({n: one.pack(256) for n, one in parts.items()}), 2))
    with pytest.raises(sf.ConfigError, match="condition"):
        load(text, exclude=[1])
    parts["no"] = parts["no"].exclude([1, 30])
    excluded = load(text + "\nexclude: {no: [1, 30]}")
    assert_same(excluded, sf.Loader(sf.mix({n: one.pack(256) for n, one in parts.items()}), 2))
    assert excluded.stats()["excluded"] == sum(len(parts["no"].document(n)) for n in (1, 30))
    with pytest.raises(sf.ConfigError, match="exclude: 'sv'"):
        load(text, exclude={"sv": [1]})


def test_pairs_raw_prepared_and_tokenized(load, data, tokenizer):
    answers = {"chosen": [turn("assistant", "river")], "rejected": [turn("assistant", "stone")]}
    rows = [{"prompt": [turn("user", text)], **answers} for text in sentences(20, 5)]
    (data / "pairs.jsonl").write_bytes(json_lines(rows))
    sf.prepare.pairs(rows, tokenizer=tokenizer, template=CHATML, out=data / "pairs")
    view = "seq_len: 512\nshare_prompt: true\nbatch_size: 1\n"
    for source in [
        f"pairs: pairs.jsonl\ntokenizer: bytes.json\ntemplate: {json.dumps(CHATML)}",
        "pairs: pairs/\ntokenizer: bytes.json",
        "pairs: pairs/",
    ]:
        written = sf.Loader(sf.tokens(data / "pairs").pack(512, share_prompt=True), 1)
        assert_same(load(view + source), written)
    tokenized = [{"prompt_ids": [1, 2], "chosen_ids": [3, 9], "rejected_ids": [4, 9]}]
    assert sf.pairs(tokenized).rows(4)[0]["input_ids"].tolist() == [[1, 2, 3, 9], [1, 2, 4, 9]]
    for inputs, options, advice in [
        (rows, {}, "tokenizer="),
        (data / "books", {}, "no pairs"),
        (data / "pairs", {"template": "none"}, "no effect"),
        (data / "pairs", {"tokenizer": data / "tokenizer.json"}, "prepared with"),
    ]:
        with pytest.raises(sf.ShardfeedError, match=advice):
            sf.pairs(inputs, **options)


@pytest.fixture
def clips(data):
    loose_corpus(data / "rooms", 2, 0.05)
    return loose_corpus(data / "clips", 9)


def test_speech_is_packed_excluded_and_augmented(load, data, clips):
    text = "utterances: clips/\nfeatures: nemo\nexclude: [clip3]\nbatch_size: 2\n"
    text += "augment: {rir: rooms/, rir_share: 0.5, gain: [-6, 6]}\n"
    speech = sf.utterances(clips, features="nemo").exclude(["clip3"])
    speech = speech.augment(rir=data / "rooms", rir_share=0.5, gain=(-6, 6)).pack(1)
    for written in ("1", "{seconds: 1}"):
        assert_same(load(f"{text}pack: {written}"), sf.Loader(speech, 2))
    with pytest.raises(sf.ConfigError, match="seconds"):
        load(text + "pack: {by: speaker}")


def test_speech_is_cropped(load, clips):
    speech = sf.utterances(clips, transcripts=False).crop(0.1)
    text = "utterances: clips/\ntranscripts: false\ncrop: 0.1\nbatch_size: 2"
    assert_same(load(text), sf.Loader(speech, 2))


def test_speech_has_two_budgets_and_two_multiples(load, data):
    def labels(text, language):
        return list(text.encode())

    text = "utterances: mel/\nframe_budget: 400\ntoken_budget: 64\npad_multiple: [16, 4]"
    speech = sf.utterances(data / "mel", tokenizer=labels)
    written = sf.Loader(speech, frame_budget=400, token_budget=64, pad_multiple=(16, 4))
    assert_same(load(text, tokenizer=labels), written)
