import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

import shardfeed as sf
from shardfeed.formats.fingerprints import identify
from shardfeed.formats.tokenizers import open_tokenizer
from shardfeed.prepare._worker_tokenizer import WorkerTokenizer
from support.prepare import END, byte_level_tokenizer, from_hub, ids_of, sentences, word_tokenizer


@pytest.fixture
def folder(tmp_path):
    word_tokenizer({"?": 0, "</s>": 1, END: 2, "stop": 3}).save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def end_id(given, eos=None):
    loaded = open_tokenizer(given)
    return loaded.id_of("eos", loaded.end_token() if eos is None else eos)


def load_encoder(given):
    return WorkerTokenizer.of(open_tokenizer(given), fast=True)


@pytest.mark.parametrize("name", ["tokenizer_config.json", "special_tokens_map.json"])
@pytest.mark.parametrize("token", ["stop", {"content": "stop"}])
def test_the_end_token_comes_from_the_tokenizer_s_config(folder, name, token):
    (folder / name).write_text(json.dumps({"eos_token": token}))
    assert end_id(folder) == 3
    assert end_id(folder / "tokenizer.json") == 3
    assert end_id(folder, "</s>") == 1


@pytest.mark.parametrize(
    ("name", "eos", "message"),
    [
        ("", None, "--eos.*'<.endoftext.>', '</s>'"),
        ("", "go", "'go' is not one token"),
        ("", -1, "at least 0"),
        ("missing.json", 1, "does not exist"),
        ("config.json", 1, "not a tokenizer.json"),
    ],
)
def test_refusals_name_the_cause(folder, name, eos, message):
    (folder / "config.json").write_text("{}")
    with pytest.raises(sf.ConfigError, match=message):
        end_id(folder / name, eos)


def encoded(encoder, pieces, size):
    passages = list(encoder.passages(pieces, size))
    return [n for one in passages for n in encoder.encode_passage(one).tolist()] + [0], len(
        passages
    )


@pytest.mark.usefixtures("in_process")
def test_settings_for_fine_tuning_do_not_reach_the_shards(tokenizer):
    tuned = Tokenizer.from_str(tokenizer.to_str())
    tuned.enable_truncation(3)
    tuned.enable_padding(length=999)
    tuned.model.dropout = 0.9
    tuned.post_processor = processors.TemplateProcessing(f"$A {END}", special_tokens=[(END, 0)])
    text = " ".join(sentences(5))
    assert [encoded(load_encoder(tuned), [text], 10**6)[0]] == ids_of(tokenizer, [text])


def trained(model, trainer, pre_tokenizer=None, normalizer=None):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer, tokenizer.normalizer = pre_tokenizer, normalizer
    options = {"vocab_size": 90, "special_tokens": [END, "?"], "show_progress": False}
    options |= {"unk_token": "?"} if trainer is trainers.UnigramTrainer else {}
    tokenizer.train_from_iterator(sentences(100), trainer(**options))
    return tokenizer


KINDS = {
    "gpt2": byte_level_tokenizer,
    "llama2": lambda: trained(
        models.BPE(unk_token="?"),
        trainers.BpeTrainer,
        normalizer=normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
    ),
    "t5": lambda: trained(models.Unigram(), trainers.UnigramTrainer, pre_tokenizers.Metaspace()),
    "bert": lambda: trained(
        models.WordPiece(unk_token="?"),
        trainers.WordPieceTrainer,
        pre_tokenizers.BertPreTokenizer(),
        normalizers.BertNormalizer(),
    ),
}


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("kind", KINDS)
def test_a_document_in_passages_has_the_tokens_of_the_whole(kind):
    tokenizer = KINDS[kind]()
    encoder = load_encoder(tokenizer)

    @settings(max_examples=8)
    @given(
        st.integers(0, 999), st.integers(200, 3000), st.sampled_from(["", " " * 1500, "a" * 4000])
    )
    def check(seed, size, odd):
        text = (END + "\n").join([" ".join(sentences(60, seed=seed + n)) + odd for n in range(3)])
        pieces = [text[n : n + 777] for n in range(0, len(text), 777)]
        found, passages = encoded(encoder, pieces, size)
        assert [found] == ids_of(tokenizer, [text])
        assert passages > 2

    check()


def edited(tokenizer, edit):
    definition = json.loads(tokenizer.to_str())
    edit(definition)
    return Tokenizer.from_str(json.dumps(definition))


def swap(definition):
    ids = definition["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (swap, "different tokens"),
        (lambda one: one["model"]["merges"].pop(), "split text differently"),
        (lambda one: one.update(normalizer={"type": "Lowercase"}), "split text differently"),
        (lambda one: one.update(normalizer={"type": "NFC"}), "split text differently"),
        (lambda one: one["pre_tokenizer"].update(add_prefix_space=True), "split text differently"),
    ],
)
def test_tokenizers_that_give_other_ids_differ(tokenizer, edit, cause):
    one, other = identify(tokenizer), identify(edited(tokenizer, edit))
    assert cause in one.differs(other)
    assert bool(one._replace(fingerprint=None).differs(other)) == (edit is swap)


@pytest.mark.parametrize("pad", ["[PAD]", "!"])
def test_a_tokenizer_set_up_for_batches_is_the_same(tokenizer, pad):
    other = Tokenizer.from_str(tokenizer.to_str())
    other.add_special_tokens([pad])
    other.enable_padding(length=99, pad_token=pad)
    other.enable_truncation(3)
    other.model.dropout = 0.5
    assert identify(tokenizer).differs(identify(other)) is None


def test_a_record_with_no_hash_is_compared_by_its_size(tokenizer):
    new = identify(tokenizer)
    old = new._replace(name="other", vocabulary=None, fingerprint=None)
    assert old.differs(new._replace(vocab_size=new.vocab_size + 1)) is None
    assert old.differs(new._replace(vocab_size=50_257))


def test_stored_fingerprints_hold():
    found = identify(word_tokenizer({"?": 0, "</s>": 1, "a": 2}))
    assert (found.vocabulary, found.fingerprint) == ("aa57984b80534924", "12705f7e837e7716")


@pytest.mark.usefixtures("in_process")
def test_a_name_gives_the_ids_of_transformers(prepare, tmp_path):
    name, text = "HuggingFaceTB/SmolLM2-135M-Instruct", "x = [\n    10,\n    20]"
    folder = from_hub(name, "special_tokens_map.json", "tokenizer_config.json", "tokenizer.json")
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
    assert prepare({"a.txt": text}, tokenizer=name)[0] == [[*theirs.encode(text), 2]]
    recorded = json.loads((tmp_path / "out/shardfeed.json").read_bytes())
    assert recorded["fingerprint"] == identify(theirs).fingerprint


@pytest.mark.usefixtures("in_process")
def test_a_model_s_folder_is_loaded_again_when_it_changes(prepare, folder):
    pytest.importorskip("transformers")
    for n, (token, number) in enumerate([("stop", 3), ("stop", 3), ("</s>", 1)]):
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": token}
        if n != 1:
            (folder / "tokenizer_config.json").write_text(json.dumps(config))
        assert prepare({"a.txt": "a"}, tokenizer=folder, out=folder / str(n))[0] == [[0, number]]


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(("bos", "begins"), [(None, [3]), (False, []), ("?", [0])])
def test_text_begins_as_the_tokenizer_begins_it(prepare, bos, begins):
    words = word_tokenizer({"?": 0, "</s>": 1, "a": 2, "<s>": 3})
    framing = [("<s>", 3), ("</s>", 1)]
    words.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=framing)
    assert prepare({"a.txt": "a a"}, tokenizer=words, bos=bos)[0] == [[*begins, 2, 2, 1]]


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("format", ["llmc", "npy"])
def test_a_spelt_end_token_does_not_divide_a_document(prepare, tmp_path, tokenizer, format):
    [ids], _ = prepare({"a.txt": f"{END}a{END}b"}, format=format)
    assert "".join(map(tokenizer.id_to_token, ids[:-1])) == f"{END}a{END}b"
    with pytest.raises(sf.DataError, match='format="megatron"'):
        prepare({"a.txt": "a b"}, format=format, eos="a", out=tmp_path / "other")


def test_version_1_of_tokenizers_is_refused(folder, monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    with pytest.raises(sf.ConfigError, match="tokenizers<1"):
        sf.text([{"text": "a"}], tokenizer=folder)
