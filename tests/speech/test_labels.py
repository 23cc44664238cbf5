"""How a tokenizer is called and checked, Whisper's prompt, and the fast engine."""

import functools
import pickle

import pytest

import shardfeed as sf
from support.audio import encoded, speechlike, write_rows
from support.speech import Clip, byte_tokenizer, clips, write_corpus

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


@functools.cache
def _pretrained(name):
    try:
        return pickle.dumps(pytest.importorskip("transformers").AutoTokenizer.from_pretrained(name))
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")


def whisper(**prefix):
    tokenizer = pickle.loads(_pretrained("openai/whisper-tiny"))
    tokenizer.set_prefix_tokens(**prefix)
    return tokenizer


def wav2vec2():
    return pickle.loads(_pretrained("facebook/wav2vec2-base-960h"))


def spoken(folder, *rows):
    """A manifest in which each row, or bare transcript, has a tenth of a second of audio."""
    rows = [{"text": row} if isinstance(row, str) else row for row in rows]
    for n in range(len(rows)):
        (folder / f"{n}.wav").write_bytes(encoded(speechlike(0.1)))
    listed = [{"audio_filepath": f"{n}.wav"} | row for n, row in enumerate(rows)]
    return write_rows(folder / "manifest.jsonl", listed)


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
    assert item["labels"].tolist() == tokenizer.encode(item["transcript"]).ids[1:]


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
    tokenizer = whisper()
    some = clips([5, 5], languages=["de", "Yoruba"])
    manifest = write_corpus(tmp_path, some)
    for n, clip in enumerate(some):  # the second is read with the tokenizer set to the first's
        item = sf.utterances(manifest, tokenizer=tokenizer, prompt="whisper")[n]
        tokenizer.set_prefix_tokens(clip.language.lower(), "transcribe")
        assert item["labels"].tolist() == tokenizer.encode(clip.transcript)[1:]


GERMAN = {"language": "de", "task": "transcribe"}
TRANSLATED = {"source_lang": "de", "target_lang": "en"}
TIMED = {"text": "<|0.00|> Tag<|0.10|>", "lang": "de"}


@pytest.mark.parametrize(
    ("row", "prefix", "prompt", "expected"),
    [
        ({}, {}, None, "notimestamps"),
        ({}, GERMAN, None, "de transcribe notimestamps"),
        ({}, GERMAN, "whisper", "de transcribe notimestamps"),
        ({"lang": "fr"}, GERMAN, None, "fr transcribe notimestamps"),
        ({"lang": "tlh"}, GERMAN, None, "de transcribe notimestamps"),
        ({"lang": "fr"}, {"task": "translate"}, "whisper", "fr translate notimestamps"),
        ({"lang": "en"}, GERMAN | {"task": "translate"}, None, "de translate notimestamps"),
        (TRANSLATED, {}, "whisper", "de translate notimestamps"),
        (TRANSLATED, GERMAN, None, "de translate notimestamps"),
        (TIMED, {}, "whisper", "de transcribe"),
        (TIMED, GERMAN, None, "de transcribe"),
        ({"lang": "de"}, {"predict_timestamps": True}, "whisper", "de transcribe notimestamps"),
    ],
)
def test_whispers_prompt_follows_the_row_and_the_tokenizer(tmp_path, row, prefix, prompt, expected):
    tokenizer, row = whisper(**prefix), {"text": "Tag"} | row
    labels = sf.utterances(spoken(tmp_path, row), tokenizer=tokenizer, prompt=prompt)[0]["labels"]
    whole = "".join(f"<|{name}|>" for name in expected.split()) + row["text"] + "<|endoftext|>"
    assert labels.tolist() == tokenizer.encode(whole, add_special_tokens=False)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "Tag", "source_lang": "en", "target_lang": "de"}, "only into English"),
        ({"text": "<|0.01|> Tag<|31.00|>", "lang": "de"}, "timestamp"),
    ],
)
def test_what_whisper_cannot_say_is_a_bad_sample(tmp_path, row, cause):
    with pytest.raises(sf.DataError, match=cause):
        sf.utterances(spoken(tmp_path, row), tokenizer=whisper(), prompt="whisper")[0]


def test_timestamps_follow_the_speed(tmp_path):
    speech = sf.utterances(spoken(tmp_path, TIMED), tokenizer=whisper(), prompt="whisper")
    item = speech.augment(speeds=[0.5])[0]
    assert (len(item["audio"]), item["transcript"]) == (3200, "<|0.00|> Tag<|0.20|>")
    assert item["labels"][-2] == whisper().convert_tokens_to_ids("<|0.20|>")


@pytest.mark.filterwarnings("ignore:.*max_tokens=448")
def test_whispers_labels_are_known_behind_a_function_too(tmp_path):
    tokenizer, manifest = whisper(**GERMAN), spoken(tmp_path, "Tag", "a b " * 300)
    for given in tokenizer, tokenizer.encode, lambda text, language: tokenizer.encode(text):
        batch = sf.Loader(sf.utterances(manifest, tokenizer=given), 2, shuffle=False).batch(0)
        assert labels_of(batch) == [tokenizer.encode("Tag")[1:], []]
        assert batch["scored"].tolist() == [True, False]
    mapped = sf.utterances(manifest).map(lambda s, rng: s | {"labels": tokenizer.encode("Tag")})
    assert mapped[0]["labels"].tolist() == tokenizer.encode("Tag")[1:]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (TIMED, "<|de|><|transcribe|><|0.00|> Tag<|0.10|><|endoftext|>"),
        ({"text": "Day"} | TRANSLATED, "<|de|><|translate|><|notimestamps|>Day<|endoftext|>"),
    ],
)
@pytest.mark.parametrize("first", [0, 1])
def test_the_prompt_follows_the_row_behind_a_function(tmp_path, row, expected, first):
    tokenizer = whisper(**GERMAN)
    speech = sf.utterances(
        spoken(tmp_path, row), tokenizer=lambda text, language: tokenizer.encode(text)[first:]
    )
    assert speech[0]["labels"].tolist() == tokenizer.encode(expected, add_special_tokens=False)


def test_only_whispers_start_token_is_taken_off(tmp_path):
    def labels(ids):
        speech = sf.utterances(spoken(tmp_path, "Tag"))
        return speech.map(lambda s, rng: s | {"labels": ids})[0]["labels"].tolist()

    ids, gpt2_with_added_tokens = whisper(**GERMAN).encode("Tag"), [50257, 50258, 9, 50256]
    for whole in ids[:-1], [*ids, -100]:
        assert labels(whole) == whole[1:]
    assert labels(gpt2_with_added_tokens) == gpt2_with_added_tokens


def test_other_labels_have_no_limit_by_default(tmp_path):
    item = sf.utterances(spoken(tmp_path, "AB " * 300 + "C"), tokenizer=wav2vec2())[0]
    assert len(item["labels"]) == 901


def test_max_tokens_counts_only_scored_labels(tmp_path):
    def labels(**limit):
        speech = sf.utterances(spoken(tmp_path, "a"), tokenizer=byte_tokenizer, **limit)
        return speech.map(lambda s, rng: s | {"labels": [-100] * 9 + [1, 2, 3]})[0]["labels"]

    assert labels(max_tokens=3).tolist() == [-100] * 9 + [1, 2, 3]
    assert labels(max_tokens=2, too_long="truncate").tolist() == [-100] * 9 + [1, 2]
    masking = {"tokenizer": lambda text, language: [-100] * 9 + [1], "max_tokens": 3}
    assert (
        sf.Loader(sf.utterances(spoken(tmp_path, *"abcdef"), **masking), 6).batch(0)["scored"].all()
    )


def test_many_transcripts_over_max_tokens_are_refused_until_too_long_is_given(tmp_path):
    manifest = spoken(tmp_path, *["short", "rather long"] * 6)
    options = {"tokenizer": byte_tokenizer, "max_tokens": 8}
    speech = sf.utterances(manifest, **options)
    for data in speech, speech.map(lambda sample, rng: sample):
        with pytest.raises(sf.ConfigError, match=r"max_tokens=8.*too_long="):
            sf.Loader(data, 2)
    with pytest.warns(UserWarning, match="max_tokens=8"):
        batch = sf.Loader(sf.utterances(manifest, too_long="skip", **options), 12).batch(0)
    assert batch["scored"].sum() == 6


@pytest.mark.parametrize("text", ["good day", "Good day"])
def test_a_vocabulary_that_lacks_the_transcripts_letters_is_refused(tmp_path, text):
    tokenizer, manifest = wav2vec2(), spoken(tmp_path, text)
    for given in tokenizer, functools.partial(tokenizer.encode, add_special_tokens=False):
        with pytest.raises(sf.ConfigError, match=r"unknown token.*tokenizer="):
            sf.Loader(sf.utterances(manifest, tokenizer=given), 1, skip_bad=True)
    speech = sf.utterances(manifest, tokenizer=tokenizer)
    upper = speech.map(lambda sample, rng: sample | {"transcript": sample["transcript"].upper()})
    assert upper[0]["labels"].tolist() == tokenizer.encode("GOOD DAY")
    with pytest.raises(sf.DataError, match="unknown token"):
        speech.map(lambda sample, rng: sample)[0]
    with pytest.raises(sf.DataError, match="unknown token"):
        sf.utterances(manifest, tokenizer=lambda text, language: tokenizer.encode(text))[0]


@pytest.mark.parametrize("tokenizer", [byte_tokenizer, lambda text, language: [5] * len(text)])
def test_a_run_of_one_id_need_not_be_unknown(tmp_path, tokenizer):
    assert len(sf.utterances(spoken(tmp_path, "aaaaah"), tokenizer=tokenizer)[0]["labels"]) == 6


def test_one_transcript_of_unknown_tokens_is_a_bad_sample(tmp_path):
    texts = ["A GOOD DAY TO YOU, SIR."] * 4 + ["<unk>", "42"]
    speech = sf.utterances(spoken(tmp_path, *texts), tokenizer=wav2vec2())
    assert all(len(speech[n]["labels"]) for n in range(5))
    with pytest.raises(sf.DataError, match=r"'42'.*unknown token"):
        speech[5]


def test_sources_must_agree_on_what_an_id_means(tmp_path):
    manifest = spoken(tmp_path, "GOOD DAY", "Guten Tag")

    def mixed(*both):
        data = sf.mix([sf.utterances(manifest, tokenizer=one) for one in both])
        return sf.Loader(data, 2).batch(0)

    mixed(whisper(**GERMAN), whisper(language="en"))
    mixed(byte_tokenizer, lambda text, language: [300, *text.upper().encode()])
    for other in whisper_like(), byte_tokenizer:
        with pytest.raises(sf.ConfigError, match=r"different tokenizers.*tokenizer="):
            mixed(whisper(), other)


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
        assert labels_of(loader.batch(0)) == [tokenizer.encode(c.transcript).ids[1:] for c in some]
    assert speech._settings.labeler.encoder._engine
    change(tokenizer)
    start, plain = (
        tokenizer.token_to_id("<|startoftranscript|>"),
        [tokenizer.encode(c.transcript).ids for c in some],
    )
    assert labels_of(loader.batch(0)) == [ids[ids[0] == start :] for ids in plain]
