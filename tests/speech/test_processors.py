"""`processor=`: batches beside what the processors of transformers make of the same clips."""

import functools
import json
import pickle

import numpy as np
import pytest
import soundfile

import shardfeed as sf
from support.audio import write_audio_corpus, write_rows
from support.speech import clips, write_corpus

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
torch = pytest.importorskip("torch")

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
CONFORMER = SMALL | {"num_attention_heads": 2, "subsampling_conv_channels": 8}
PROMPT = "startofcontext startoftranscript emo:undefined en de pnc noitn notimestamp nodiarize"


@functools.cache
def pretrained(name, kind="AutoProcessor"):
    try:
        return getattr(transformers, kind).from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")


def letters(*added, template="$A", **named):
    """A tokenizer of single characters, whose ids 0 to 3 are <unk>, <s>, </s> and <pad>."""
    tokens = ["<unk>", "<s>", "</s>", "<pad>", *"▁ abcdefghijklmnopqrstuvwxyz0123456789", *added]
    model = tokenizers.models.BPE({token: n for n, token in enumerate(tokens)}, [])
    backend = tokenizers.Tokenizer(model)
    backend.add_special_tokens([*tokens[:4], *added])
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        template, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", **named
    )


def cohere():
    added = [f"<|{name}|>" for name in PROMPT.split()]
    tokenizer = letters(*added, template="<s> $A </s>", eos_token="</s>")
    return transformers.CohereAsrProcessor(transformers.CohereAsrFeatureExtractor(), tokenizer)


def padded(rows, value=-100):
    return torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, rows)], True, value)


def ids_of(processor, texts):
    return processor.tokenizer(texts, add_special_tokens=False).input_ids


def whisper_case(audio, texts):
    processor = pickle.loads(pickle.dumps(pretrained("openai/whisper-tiny")))
    model = pretrained("openai/whisper-tiny", "WhisperForConditionalGeneration")
    inputs = dict(processor(audio=audio, sampling_rate=16_000, return_tensors="pt"))
    processor.tokenizer.set_prefix_tokens("en", "transcribe")
    inputs["labels"] = padded([ids[1:] for ids in processor(text=texts).input_ids])
    return "openai/whisper-tiny", model, inputs


def wav2vec2_case(audio, texts):
    processor = pretrained("facebook/wav2vec2-base-960h")
    model = pretrained("facebook/wav2vec2-base-960h", "Wav2Vec2ForCTC")
    each = [processor(audio=one, sampling_rate=16_000).input_values[0] for one in audio]
    labels = padded(processor(text=texts).input_ids)
    return processor, model, {"input_values": padded(each, 0), "labels": labels}


def w2v_bert_case(audio, texts):
    extractor = transformers.SeamlessM4TFeatureExtractor(padding_value=1)
    processor = transformers.Wav2Vec2BertProcessor(extractor, letters())
    config = transformers.Wav2Vec2BertConfig(
        vocab_size=42, pad_token_id=3, num_attention_heads=2, output_hidden_size=32, **SMALL
    )
    inputs = dict(processor(audio=audio, sampling_rate=16_000, return_tensors="pt"))
    inputs["labels"] = padded(ids_of(processor, texts))
    return processor, transformers.Wav2Vec2BertForCTC(config), inputs


def moonshine_case(audio, texts):
    options = {"do_normalize": False, "return_attention_mask": True}
    extractor = transformers.Wav2Vec2FeatureExtractor(**options)
    processor = transformers.Wav2Vec2Processor(extractor, letters(template="<s> $A"))
    layers = {"encoder_num_hidden_layers": 1, "decoder_num_hidden_layers": 1}
    config = transformers.MoonshineConfig(
        vocab_size=42, hidden_size=64, intermediate_size=32, pad_token_id=2, **layers
    )
    inputs = dict(processor(audio=audio, sampling_rate=16_000, padding=True, return_tensors="pt"))
    inputs["labels"] = padded([[*ids, 2] for ids in ids_of(processor, texts)])
    return processor, transformers.MoonshineForConditionalGeneration(config), inputs


def parakeet_case(audio, texts):
    tokenizer = letters(template="<s> $A </s>")
    processor = transformers.ParakeetProcessor(transformers.ParakeetFeatureExtractor(), tokenizer)
    config = transformers.ParakeetCTCConfig(vocab_size=42, pad_token_id=3, encoder_config=CONFORMER)
    inputs = dict(processor(audio, text=texts, sampling_rate=16_000))
    del inputs["decoder_input_ids"]  # which are for transducers
    return processor, transformers.ParakeetForCTC(config), inputs


def transducer_case(audio, texts):
    extractor = transformers.ParakeetFeatureExtractor(128)
    processor = transformers.ParakeetProcessor(extractor, letters("<blank>"))
    ids = {"vocab_size": 43, "pad_token_id": 3, "blank_token_id": 42}
    encoder = CONFORMER | {"num_mel_bins": 128}
    config = transformers.ParakeetTDTConfig(encoder_config=encoder, decoder_hidden_size=16, **ids)
    inputs = dict(processor(audio, text=texts, sampling_rate=16_000))
    return processor, transformers.ParakeetForTDT(config), inputs


def cohere_case(audio, texts):
    processor = cohere()
    encoder = CONFORMER | {"num_mel_bins": 128}
    config = transformers.CohereAsrConfig(
        encoder_config=encoder, vocab_size=51, pad_token_id=3, num_attention_heads=2, **SMALL
    )
    inputs = dict(processor(audio, "en", sampling_rate=16_000))
    del inputs["audio_chunk_index"]
    prompt, said = inputs["decoder_input_ids"][0].tolist(), ids_of(processor, texts)
    inputs["decoder_input_ids"] = padded([prompt + ids for ids in said], 3)
    inputs["labels"] = padded([[-100] * (len(prompt) - 1) + ids + [2] for ids in said])
    return processor, transformers.CohereAsrForConditionalGeneration(config), inputs


def speech2text_case(audio, texts):
    """One whose extractor is called."""
    extractor = transformers.Speech2TextFeatureExtractor()
    processor = transformers.Speech2TextProcessor(extractor, letters(template="$A </s>"))
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "conv_channels": 16}
    config = transformers.Speech2TextConfig(vocab_size=42, pad_token_id=3, **sizes)
    inputs = dict(extractor(audio, sampling_rate=16_000, padding=True, return_tensors="pt"))
    inputs["labels"] = padded(processor.tokenizer(texts).input_ids)
    return processor, transformers.Speech2TextForConditionalGeneration(config), inputs


CASES = [value for name, value in [*globals().items()] if name.endswith("_case")]


@pytest.mark.parametrize("case", CASES)
def test_the_loss_is_that_of_the_processors_own_output(real_data, tmp_path, case):
    folder = real_data / "speech/nemo_an4"
    lines = (folder / "tests/data/asr/an4_train.json").read_text().splitlines()
    lines = sorted(lines, key=len)[-3:]
    rows = [
        row | {"audio_filepath": str(folder / row["audio_filepath"])}
        for row in map(json.loads, lines)
    ]
    for row in rows:
        row["text"] = row["text"].upper() if case is wav2vec2_case else row["text"]
    audio = [soundfile.read(row["audio_filepath"], dtype="float32")[0] for row in rows]
    transformers.set_seed(0)
    processor, model, inputs = case(audio, [row["text"] for row in rows])

    manifest = write_rows(tmp_path / "clips.jsonl", rows)
    speech = sf.utterances(manifest, processor=processor, language="en")
    batch = sf.Loader(speech, 3, shuffle=False, fields="hf", device="cpu").batch(0)
    assert batch.keys() == inputs.keys()
    # A small random model hardly hears its input, so that is compared too.
    signal = "input_values" if "input_values" in batch else "input_features"
    width = batch[signal].shape[1]
    assert width >= inputs[signal].shape[1] - 1  # NeMo's last frame is always masked
    for name in {signal, "attention_mask"} & batch.keys():
        theirs = inputs[name][:, :width].float()
        torch.testing.assert_close(batch[name].float(), theirs, atol=5e-3, rtol=0)
    with torch.no_grad():
        losses = [model.eval()(**one).loss.item() for one in (batch, inputs)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.fixture
def manifest(tmp_path):
    return write_audio_corpus(tmp_path / "audio", [0.5, 0.81, 0.3]).manifest


@pytest.mark.parametrize(
    "setting",
    [
        {"features": "kaldi"},
        {"bands": 128},
        {"sample_rate": 8000},
        {"normalize": "per_bin"},
        {"normalize": (0, 1)},
        {"mel_dtype": "float16"},
        {"max_frames": 3500},
        {"tokenizer": letters()},
    ],
)
def test_a_setting_that_contradicts_the_processor_is_refused(manifest, setting):
    with pytest.raises(sf.ConfigError, match=f"{next(iter(setting))}=.*WhisperProcessor"):
        sf.utterances(manifest, processor=pretrained("openai/whisper-tiny"), **setting)


def test_whisper_has_its_own_width_and_takes_settings_that_agree(manifest):
    processor = pretrained("openai/whisper-tiny")
    agreeing = {"features": "whisper", "bands": 80, "tokenizer": processor.tokenizer}
    speech = sf.utterances(manifest, processor=processor, **agreeing)
    loader = sf.Loader(speech, frame_budget=6000, fields="hf")
    assert sorted(batch["input_features"].shape for batch in loader) == [
        (1, 80, 3000),
        (2, 80, 3000),
    ]
    assert speech[0]["mel"].shape == (80, 50)
    with pytest.raises(sf.ConfigError, match="pad_to=100"):
        sf.Loader(speech, 2, pad_to=100)
    with pytest.raises(sf.ConfigError, match=r"pack\(31\)"):
        speech.pack(31)


def test_a_language_that_whisper_lacks_gets_the_tokenizers_own_prompt(tmp_path):
    processor = pretrained("openai/whisper-tiny")
    manifest = write_corpus(tmp_path, clips([5, 5], 80, ["tw", "de"]))
    twi, german = sf.utterances(manifest, processor=processor)
    assert twi["labels"].tolist() == processor.tokenizer.encode(twi["transcript"])[1:]
    assert processor.tokenizer.decode(german["labels"][:2]) == "<|de|><|transcribe|>"
    with pytest.raises(sf.ConfigError, match="'tw'"):
        sf.Loader(sf.utterances(manifest, processor=processor, prompt="whisper"), 2)


def test_a_function_may_spell_the_text_and_still_gets_the_prompt(manifest):
    def labels(processor, **options):
        return sf.utterances(manifest, processor=processor, language="de-AT", **options)[0][
            "labels"
        ]

    for processor in pretrained("openai/whisper-tiny"), cohere():
        encode = processor.tokenizer.encode
        spelt = labels(processor, tokenizer=lambda text, language, f=encode: f(text.lower()))
        assert spelt.tolist() == labels(processor).tolist()


def test_coheres_prompt_has_each_rows_language(tmp_path):
    processor, some = cohere(), clips([9, 20, 5], 128, ["en", "German", "sw"])
    some[1].transcript = "tag"
    speech = sf.utterances(write_corpus(tmp_path, some), processor=processor)
    with pytest.raises(sf.ConfigError, match=r"'sw'.*language="):
        sf.Loader(speech, 2, fields="hf")
    known = speech.where("language != 'sw'")
    [batch] = sf.Loader(known, 3, shuffle=False, fields=("hf", "mel"))
    for row, code in enumerate(["en", "de"]):
        assert batch["decoder_input_ids"][row, :10].tolist() == processor.get_decoder_prompt_ids(
            code
        )
    assert batch["input_features"].shape == (3, 20, 128)
    np.testing.assert_array_equal(batch["mel"][0, :, :9], known[0]["mel"])
    assert (batch["labels"][2] == -100).all()
    assert batch["attention_mask"][2].any()  # or the filler row's attention would be NaN


def test_stored_mels_take_only_the_processor_of_their_recipe(manifest, tmp_path):
    sf.prepare.speech(manifest, features="cohere", out=tmp_path / "mels", language="en", workers=1)
    stored, live = (
        sf.Loader(sf.utterances(path, processor=cohere(), language="en"), 3, fields="hf").batch(0)
        for path in (tmp_path / "mels", manifest)
    )
    np.testing.assert_allclose(stored["input_features"], live["input_features"], atol=0.03)
    others = [
        transformers.WhisperFeatureExtractor(128),
        transformers.ParakeetFeatureExtractor(128),
        transformers.Wav2Vec2FeatureExtractor(),
    ]
    for other in others:
        with pytest.raises(sf.ConfigError, match=f"{type(other).__name__}.*'cohere'"):
            sf.utterances(tmp_path / "mels", processor=other)


def test_sources_must_have_one_processor(manifest):
    extractor = transformers.ParakeetFeatureExtractor()
    sources = {
        "a": sf.utterances(manifest, processor=extractor),
        "b": sf.utterances(manifest, features="nemo", mel_dtype="float32"),
    }
    with pytest.raises(sf.ConfigError, match=r"no processor.*ParakeetFeatureExtractor"):
        sf.Loader(sf.mix(sources), 2)


class Picky(transformers.Wav2Vec2FeatureExtractor):
    def __call__(self, audio, padding=False, **options):
        if min(map(len, audio)) < 3000:
            raise ValueError("too short")
        return super().__call__([2 * one for one in audio], padding=padding, **options)


def test_a_subclass_is_called_and_its_error_is_one_bad_row(manifest):
    speech = sf.utterances(manifest, processor=Picky(sampling_rate=8000, do_normalize=False))
    options = {"shuffle": False, "fields": ("input_values", "audio", "scored")}
    with pytest.raises(sf.DataError, match=r"utterance.*Picky.*too short"):
        sf.Loader(speech, 3, **options).batch(0)
    with pytest.warns(UserWarning, match="too short"):
        batch = sf.Loader(speech, 3, skip_bad=True, **options).batch(0)
    assert batch["scored"].tolist() == [True, True, False]
    np.testing.assert_array_equal(batch["input_values"][:, :6480], 2 * batch["audio"])


@pytest.mark.parametrize("processor", [letters(), 3, "/no/such/folder"])
def test_what_is_no_processor_is_refused(manifest, processor):
    with pytest.raises(sf.ConfigError, match="processor"):
        sf.utterances(manifest, processor=processor)


def test_the_trainer_leaves_out_unscored_rows_whose_labels_are_pad_ids(manifest, tmp_path):
    from shardfeed.integrations.transformers import LoaderTrainer

    processor, model, _ = parakeet_case([np.ones(800, np.float32)], ["a"])
    speech = sf.utterances(manifest, processor=processor, tokenizer=lambda text, language: [7])
    arguments = transformers.TrainingArguments(tmp_path / "out", use_cpu=True, report_to="none")
    trainer = LoaderTrainer(model, arguments)
    kept, hidden = (
        trainer.evaluate(sf.Loader(data, 1, shuffle=False, fields="hf"))["eval_loss"]
        for data in (speech.where("duration < 0.8"), speech.exclude("duration >= 0.8"))
    )
    assert hidden == pytest.approx(kept)
