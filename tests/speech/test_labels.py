"""How a tokenizer is called, Whisper's prompt, and the fast engine."""

import functools

import pytest

import shardfeed as sf
from support.speech import Clip, clips, write_corpus

tokenizers = pytest.importorskip("tokenizers")

SPECIALS = ["endoftext", "startoftranscript", "en", "de", "no", "transcribe", "notimestamps"]


def whisper_like(add_prefix_space=False):
    """Byte-level BPE with Whisper's special tokens, which it adds as Whisper's tokenizer does."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=add_prefix_space)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=280, initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(["en clip de clip é"] * 9, trainer)
    tokenizer.add_special_tokens([f"<|{name}|>" for name in SPECIALS])
    used = [f"<|{name}|>" for name in ("startoftranscript", "notimestamps", "endoftext")]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "{} {} $A {}".format(*used), special_tokens=[(t, tokenizer.token_to_id(t)) for t in used]
    )
    return tokenizer


def labels_of(batch):
    return [row[row >= 0].tolist() for row in batch["labels"]]


class Pairs:
    """Takes a second text, as the tokenizers of transformers do."""

    def encode(self, text, text_pair=None, add_special_tokens=True):
        return list((text + (text_pair or "")).encode())

    __call__ = encode

    def to_ids(self, text, *options):
        return self.encode(text, *options)


class Multilingual:
    def encode(self, text, language):
        return list((text + language).encode())


@pytest.mark.parametrize(
    ("tokenizer", "suffix"),
    [
        (Pairs().encode, ""),
        (Pairs().to_ids, ""),
        (functools.partial(Pairs().encode, add_special_tokens=False), ""),
        (functools.lru_cache(Pairs().encode), ""),
        (lambda text, text_pair=None: Pairs().encode(text, text_pair), ""),
        (lambda text, upper=False: Pairs().encode(text.upper() if upper else text), ""),
        (Multilingual().encode, "de"),
        (lambda text, lang="en": Pairs().encode(text, lang), "de"),
        (lambda *both: Pairs().encode(*both), "de"),
    ],
)
def test_the_language_is_never_taken_for_a_second_text(tmp_path, tokenizer, suffix):
    item = sf.utterances(write_corpus(tmp_path, clips([5], languages=["de"])), tokenizer=tokenizer)[
        0
    ]
    assert bytes(item["labels"].tolist()).decode() == item["transcript"] + suffix


def test_a_bound_encode_of_tokenizers(tmp_path):
    tokenizer = whisper_like()
    item = sf.utterances(write_corpus(tmp_path, clips([5])), tokenizer=tokenizer.encode)[0]
    assert item["labels"].tolist() == tokenizer.encode(item["transcript"]).ids


def test_whispers_prompt_has_each_rows_language(tmp_path):
    tokenizer, some = whisper_like(), clips([5] * 4, languages=["en", "de-AT", "EN_us", "nb"])
    speech = sf.utterances(write_corpus(tmp_path, some), tokenizer=tokenizer, prompt="whisper")
    texts = [
        f"<|{code}|><|transcribe|><|notimestamps|>{clip.transcript}<|endoftext|>"
        for code, clip in zip(["en", "de", "en", "no"], some, strict=True)
    ]
    expected = [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
    assert labels_of(sf.Loader(speech, 4, shuffle=False).batch(0)) == expected


def test_whispers_prompt_is_what_transformers_makes(tmp_path):
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer = transformers.WhisperTokenizer.from_pretrained("openai/whisper-tiny")
    except OSError:
        pytest.skip("openai/whisper-tiny cannot be downloaded")
    some = clips([5, 5], languages=["de", "Yoruba"])
    manifest = write_corpus(tmp_path, some)
    for n, clip in enumerate(some):  # the second is read with the tokenizer set to the first's
        item = sf.utterances(manifest, tokenizer=tokenizer, prompt="whisper")[n]
        tokenizer.set_prefix_tokens(clip.language.lower(), "transcribe")
        assert item["labels"].tolist() == tokenizer.encode(clip.transcript)[1:]


def test_a_language_that_whisper_lacks_is_refused_at_the_start(tmp_path):
    manifest = write_corpus(tmp_path, clips([5] * 4, languages=["en", "", "tlh"]))
    options = {"tokenizer": whisper_like(), "prompt": "whisper"}
    with pytest.raises(sf.ConfigError, match=r"'unknown'.*language="):
        sf.Loader(sf.utterances(manifest, **options), 2)
    speech = sf.utterances(manifest, language="de", **options)
    with pytest.raises(sf.ConfigError, match=r"'tlh'.*where\(\)"):
        sf.Loader(speech, 2)
    assert len(sf.Loader(speech.where("language != 'tlh'"), 3).batch(0)["labels"]) == 3
    renamed = speech.map(lambda sample, rng: sample | {"language": "de"})
    assert len(sf.Loader(renamed, 4).batch(0)["labels"]) == 4


@pytest.mark.parametrize("tokenizer", [None, Pairs(), lambda text, language: [1]])
def test_the_prompt_needs_whispers_tokenizer(tokenizer):
    with pytest.raises(sf.ConfigError, match=r"prompt=.whisper. needs"):
        sf.utterances("nowhere", tokenizer=tokenizer, prompt="whisper")


@pytest.mark.parametrize(
    "change",
    [
        lambda tokenizer: tokenizer.add_tokens(["ß7"]),
        lambda tokenizer: tokenizer.enable_truncation(9),
        lambda tokenizer: setattr(tokenizer, "post_processor", tokenizers.processors.ByteLevel()),
    ],
)
def test_the_fast_engine_gives_the_same_labels_and_yields_to_a_change(tmp_path, change):
    pytest.importorskip("gigatoken")
    mel, tokenizer = clips([1])[0].mel, whisper_like(add_prefix_space=True)
    some = [Clip(f"u{n}", mel, f"clip {'é <|de|> ß7' * (n % 3)}{n}") for n in range(300)]
    speech = sf.utterances(write_corpus(tmp_path, some, 300), tokenizer=tokenizer)
    loader = sf.Loader(speech, 300, shuffle=False, prefetch=0)
    for _ in range(8):
        assert labels_of(loader.batch(0)) == [tokenizer.encode(c.transcript).ids for c in some]
    assert speech._settings.labeler._encoder._engine
    change(tokenizer)
    assert labels_of(loader.batch(0)) == [tokenizer.encode(c.transcript).ids for c in some]
