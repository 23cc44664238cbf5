"""What a batch holds."""

import io
import threading
import warnings

import numpy as np
import pytest

import shardfeed as sf
from support.speech import (
    assert_close,
    byte_tokenizer,
    clips,
    reference,
    write_corpus,
    write_folder,
)

EVERYTHING = (
    "speech",
    "hf",
    "utterance_ids",
    "transcripts",
    "source_ids",
    "sample_ids",
    "num_targets",
)


@pytest.fixture
def some():
    return clips([33, 1, 70, 8, 41, 19, 64], languages=("en", "de"))


@pytest.fixture
def manifest(tmp_path, some):
    return write_corpus(tmp_path / "data", some, 3)


def whole(speech, **options):
    return sf.Loader(speech, len(speech), shuffle=False, **options).batch(0)


@pytest.mark.parametrize("normalize", [None, "nemo", "whisper", "none"])
@pytest.mark.parametrize(
    ("bands", "stored", "dtype"), [(128, "f2", "float16"), (80, "f4", "float32")]
)
def test_an_epoch_equals_the_reference(tmp_path, isa, normalize, bands, stored, dtype):
    some = clips([1, *range(3, 200, 7)], bands, ("en", "de"), dtype=stored)
    some[4].mel[:] = -10
    options = {"tokenizer": byte_tokenizer, "normalize": normalize, "mel_dtype": dtype}
    speech, seen = sf.utterances(write_corpus(tmp_path, some, 9), **options), []
    for batch in sf.Loader(speech, frame_budget=500, fields=EVERYTHING):  # into reused buffers
        own = [some[sample] for sample in batch["sample_ids"]]
        seen += batch["sample_ids"].tolist()
        lengths = [clip.mel.shape[1] for clip in own]
        texts = [list(clip.transcript.encode()) for clip in own]
        width, longest = max(lengths), max(map(len, texts))
        assert (batch["mel"].dtype, batch["labels"].dtype) == (dtype, "int64")
        assert_close(batch["mel"], [reference(c.mel, normalize or "per_bin", width) for c in own])
        assert np.array_equal(batch["input_features"], batch["mel"])
        assert batch["mel_lengths"].tolist() == lengths
        assert batch["attention_mask"].tolist() == [[1] * n + [0] * (width - n) for n in lengths]
        assert batch["labels"].tolist() == [t + [-100] * (longest - len(t)) for t in texts]
        assert batch["token_lengths"].tolist() == [*map(len, texts)]
        assert batch["num_targets"] == sum(map(len, texts))
        named = zip(batch["utterance_ids"], batch["languages"], batch["transcripts"], strict=True)
        assert [*named] == [(clip.id, clip.language, clip.transcript) for clip in own]
    assert sorted(seen) == list(range(len(some)))


def test_the_default_fields_depend_on_the_tokenizer(manifest):
    with_one = whole(sf.utterances(manifest, tokenizer=byte_tokenizer))
    assert [*with_one] == ["mel", "mel_lengths", "labels", "token_lengths", "languages", "scored"]
    assert [*whole(sf.utterances(manifest))] == [
        "mel",
        "mel_lengths",
        "transcripts",
        "languages",
        "scored",
    ]
    with pytest.raises(sf.ConfigError, match="'labels' needs a tokenizer"):
        whole(sf.utterances(manifest), fields=("mel", "labels"))
    with pytest.raises(sf.ConfigError, match="Unknown field 'packed'"):
        whole(sf.utterances(manifest), fields="packed")


def test_only_what_is_asked_for_is_computed(manifest, tmp_path):
    speech = sf.utterances(manifest, tokenizer=lambda text, language: 1 / 0)
    assert [*whole(speech, fields="mel")] == ["mel"]
    for tar in manifest.parent.glob("*.tar"):
        tar.unlink()
    assert whole(speech, fields="mel_lengths")["mel_lengths"].tolist() == [33, 1, 70, 8, 41, 19, 64]


def test_widths_follow_pad_to_and_pad_multiple(manifest, some):
    speech = sf.utterances(manifest, normalize="whisper")
    assert whole(speech, pad_multiple=32)["mel"].shape == (7, 8, 96)
    assert_close(whole(speech, pad_to=300)["mel"], [reference(c.mel, "whisper", 300) for c in some])
    with pytest.raises(sf.ConfigError, match=r"70 frames.*max_frames=64"):
        sf.Loader(speech, 2, pad_to=64)


def test_filler_rows_repeat_inputs_and_score_nothing(manifest):
    speech = sf.utterances(manifest, tokenizer=byte_tokenizer)
    *_, last = sf.Loader(speech, 3, shuffle=False, fields=EVERYTHING)
    assert last["sample_ids"].tolist() == [6, -1, -1]
    assert last["mel_lengths"].all()
    assert (last["labels"][1:] == -100).all()
    assert not last["token_lengths"][1:].any()
    assert not last["attention_mask"][1:].any()
    assert last["num_targets"] == len("en clip 6")


def test_a_transcript_past_max_tokens_is_unscored_counted_and_warned_of_once(manifest):
    speech = sf.utterances(manifest, tokenizer=byte_tokenizer, max_tokens=12)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batch, _ = whole(speech), whole(speech)
    assert ["'u000002' has more than max_tokens=12" in str(w.message) for w in caught] == [True]
    assert batch["token_lengths"].tolist() == [9, 12, 0, 9, 12, 0, 9]
    assert (batch["labels"][2] == -100).all()
    assert batch["mel_lengths"][2] == 70
    assert (speech.unscored, speech.by("language")["de"].unscored) == (2, 1)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_mel_that_is_not_finite_is_named_when_its_batch_is_due(tmp_path, some, value):
    some[5].mel[3, 7] = value
    loader = sf.Loader(sf.utterances(write_corpus(tmp_path, some, 3)), 2, shuffle=False)
    with pytest.raises(
        sf.DataError, match=r"shard_001\.tar: the spectrogram of 'u000005' holds NaN"
    ):
        list(loader)
    assert loader.position == 4


def test_different_sources_share_a_batch_each_with_its_own_settings(tmp_path, manifest, some):
    others = clips([9, 90, 5], seed=1, dtype="f4")
    a = sf.utterances(manifest, tokenizer=byte_tokenizer)
    loose = write_folder(tmp_path / "loose", others)
    b = sf.utterances(
        loose, tokenizer=lambda text, language: [7, *text.encode()], normalize="whisper"
    )
    loader = sf.Loader(sf.mix({"b": b, "a": a}), 10, fields=EVERYTHING)
    batch = next(iter(loader))
    for row, piece in enumerate(loader.explain(0)):
        source, sample = batch["source_ids"][row], batch["sample_ids"][row]
        clip = [others, some][source][sample]
        assert_close(batch["mel"][row], reference(clip.mel, ["whisper", "per_bin"][source], 90))
        assert batch["labels"][row, 0] == [7, ord(clip.language[0])][source]
        tar = manifest.with_name(f"shard_{sample // 3:03d}.tar")
        path = [loose / f"{clip.id}.mel.npy", tar][source]
        expected = (row, "ba"[source], sample, str(path), 0, clip.mel.shape[1], sample)
        assert tuple(vars(piece).values()) == expected


def test_sources_that_cannot_share_a_batch_are_refused(tmp_path, manifest):
    np.arange(99, dtype="u2").tofile(tmp_path / "a.bin")
    others = {
        "bands": sf.utterances(write_corpus(tmp_path / "b", clips([5], bands=4))),
        "mel_dtype": sf.utterances(manifest, mel_dtype="float32"),
        "tokenizer": sf.utterances(manifest, tokenizer=byte_tokenizer),
        "speech": sf.tokens(tmp_path / "a.bin").windows(7),
    }
    for cause, other in others.items():
        with pytest.raises(sf.ConfigError, match=cause):
            sf.Loader(sf.mix([sf.utterances(manifest), other]), 2)


def test_tensors_equal_the_arrays(manifest):
    torch = pytest.importorskip("torch")
    speech = sf.utterances(manifest, tokenizer=byte_tokenizer, mel_dtype=torch.float16)
    tensors = next(iter(sf.Loader(speech, 7, shuffle=False, fields=EVERYTHING, device="cpu")))
    for name, value in whole(speech, fields=EVERYTHING).items():
        assert torch.is_tensor(tensors[name]) == isinstance(value, np.ndarray)
        np.testing.assert_array_equal(np.asarray(tensors[name]), value)


def test_tokenizing_is_off_the_training_thread_and_told_the_language(manifest):
    threads = set()

    def tokenizer(text, language):
        threads.add(threading.current_thread())
        return np.array([ord(language[0]), len(text)])

    batch = next(iter(sf.Loader(sf.utterances(manifest, tokenizer=tokenizer), 2, shuffle=False)))
    assert batch["labels"].tolist() == [[ord("e"), 9], [ord("d"), 11]]
    assert threading.current_thread() not in threads


@pytest.mark.parametrize("output", ["text", [[1]], [0.5], None, {"input_ids": [1]}])
def test_a_tokenizer_that_gives_no_ids_is_refused(manifest, output):
    with pytest.raises(sf.ConfigError, match="flat list of token ids"):
        sf.utterances(manifest, tokenizer=lambda text, language: output)[0]


def test_a_tokenizers_failure_names_the_utterance(manifest):
    speech = sf.utterances(manifest, tokenizer=lambda text, language: {"en": [1]}[language])
    with pytest.raises(sf.DataError, match=r"'u000001'.*KeyError\('de'\)") as raised:
        whole(speech)
    assert isinstance(raised.value.__cause__, KeyError)


def real_tokenizer(kind, texts):
    if kind == "sentencepiece":
        spm, model = pytest.importorskip("sentencepiece"), io.BytesIO()
        spm.SentencePieceTrainer.train(
            sentence_iterator=iter(texts), model_writer=model, model_type="char", minloglevel=2
        )
        return spm.SentencePieceProcessor(model_proto=model.getvalue())
    if kind == "tiktoken":
        ranks = {bytes([byte]): 255 - byte for byte in range(256)}
        options = {"pat_str": r"\S+|\s+", "mergeable_ranks": ranks, "special_tokens": {}}
        return pytest.importorskip("tiktoken").Encoding("bytes", **options)
    tokenizers = pytest.importorskip("tokenizers")
    bare = tokenizers.Tokenizer(tokenizers.models.BPE())
    bare.train_from_iterator(
        texts, tokenizers.trainers.BpeTrainer(vocab_size=24, special_tokens=["</s>"])
    )
    bare.post_processor = tokenizers.processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", 0)]
    )
    if kind == "padding":
        bare.enable_padding()
    if kind in ("tokenizers", "padding"):
        return bare
    fast = pytest.importorskip("transformers").PreTrainedTokenizerFast

    class Own(fast):
        def encode(self, text):
            return [5, *super().encode(text)]

    return (Own if kind == "subclass" else fast)(tokenizer_object=bare)


@pytest.mark.parametrize(
    "kind", ["tokenizers", "padding", "transformers", "subclass", "sentencepiece", "tiktoken"]
)
def test_labels_are_exactly_what_encode_gives(manifest, some, kind):
    texts = [clip.transcript for clip in some]
    tokenizer = real_tokenizer(kind, texts)
    batch = whole(sf.utterances(manifest, tokenizer=tokenizer))
    expected = [getattr(ids, "ids", ids) for ids in map(tokenizer.encode, texts)]
    assert [row[row >= 0].tolist() for row in batch["labels"]] == expected
