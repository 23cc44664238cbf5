"""`Utterances.pack`: which clips share a sample, and its audio, labels and timestamps."""

import functools
import itertools
import pickle
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardfeed as sf
from support.audio import encoded, write_audio_corpus, write_rows
from support.loader import assert_same_batch, common_state, ranks
from support.speech import assert_close, byte_tokenizer, clips, reference, write_corpus

SECONDS = [0.5031, 0.81, 0.3007, 1.2, 0.45, 0.6619, 1.0, 0.25, 0.7]


@functools.cache
def whisper(kind="WhisperProcessor"):
    try:
        return getattr(pytest.importorskip("transformers"), kind).from_pretrained(
            "openai/whisper-tiny"
        )
    except OSError:
        pytest.skip("whisper-tiny cannot be downloaded")


@pytest.fixture
def corpus(tmp_path):
    return write_audio_corpus(tmp_path, SECONDS)


def unchanged(sample, rng):
    return sample


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(st.integers(1, 60), st.integers(1, 20), st.integers(0, 2)),
        min_size=1,
        max_size=30,
    ),
    st.sampled_from([None, "speaker"]),
    st.sampled_from([None, 25]),
)
def test_each_clip_is_in_one_sample_within_the_limits(tmp_path_factory, sizes, by, max_tokens):
    folder = tmp_path_factory.mktemp("packed")
    some = clips([frames for frames, _, _ in sizes], languages=["en", "en", "de"])
    rows = []
    for clip, (_, letters, speaker) in zip(some, sizes, strict=True):
        clip.transcript = "x" * letters
        rows.append(
            {"segment_id": clip.id, "transcript": clip.transcript, "language": clip.language}
        )
        rows[-1] |= {"speaker": speaker, "shard_path": "shard_000.tar"}
    write_corpus(folder, some)
    manifest = write_rows(folder / "rows.jsonl", rows)
    speech = sf.utterances(manifest, tokenizer=byte_tokenizer, max_tokens=max_tokens)
    items = list(speech.pack(0.6, by=by))
    numbers = [[int(name[1:]) for name in item["utterance_id"]] for item in items]
    assert sorted(itertools.chain(*numbers)) == [*range(len(some))]
    for item, own in zip(items, numbers, strict=True):
        mel = np.concatenate([some[n].mel for n in own], axis=1)
        assert mel.shape[1] <= 60
        assert_close(item["mel"], reference(mel, "per_bin"))
        assert bytes(item["labels"].tolist()).decode() == " ".join(some[n].transcript for n in own)
        assert len(item["labels"]) <= (max_tokens or 999)
        assert {some[n].language for n in own} == {item["language"]}
        if by:
            key = [(clip.language, size[2]) for clip, size in zip(some, sizes, strict=True)]
            assert own == [n for n in range(own[0], own[-1] + 1) if key[n] == key[own[0]]]


@pytest.mark.parametrize("most_in_memory", [2, 1000])
def test_the_plan_never_changes(tmp_path, monkeypatch, most_in_memory):
    monkeypatch.setattr("shardfeed.formats.speech.arrays._IN_MEMORY", most_in_memory)
    monkeypatch.setattr("shardfeed.datasets.speech.packing._AT_A_TIME", most_in_memory)
    speech = sf.utterances(write_corpus(tmp_path, clips([30, 45, 10, 25, 50, 5, 20, 35])))
    plans = [speech.pack(0.6), speech.pack(0.6, by="language")]
    found = [["".join(name[-1] for name in one["utterance_id"]) for one in plan] for plan in plans]
    assert found == [["035", "12", "4", "67"], ["0", "12", "3", "45", "67"]]


@pytest.mark.parametrize("mapped", [False, True])
def test_the_audio_is_the_clips_end_to_end(corpus, mapped, tmp_path):
    speech = sf.utterances(corpus.manifest)
    samples = {item["utterance_id"]: own for item, own in zip(speech, corpus.samples, strict=True)}
    mels = sf.utterances(corpus.manifest, features="whisper", mel_dtype="float32").pack(2)
    packed = speech.pack(2)
    if mapped:
        packed, mels = packed.map(unchanged), mels.map(unchanged)
    assert len(packed) <= 4
    for item, mel in zip(packed, mels, strict=True):
        joined = np.concatenate([samples[name] for name in item["utterance_id"]])
        np.testing.assert_array_equal(item["audio"], joined)
        path = tmp_path / f"joined{len(joined)}.wav"
        path.write_bytes(encoded(joined))
        rows = write_rows(path.with_suffix(".jsonl"), [{"audio_filepath": path.name, "text": "a"}])
        whole = sf.utterances(rows, features="whisper", mel_dtype="float32")[0]
        np.testing.assert_array_equal(mel["mel"], whole["mel"])


def steps(folder, seconds, stated=0.0):
    """Clip n is a constant of (n + 1) / 16, so that a sample's edges can be seen."""
    rows = []
    for n, length in enumerate(seconds):
        (folder / f"{n}.wav").write_bytes(encoded(np.full(round(16_000 * length), (n + 1) / 16)))
        rows.append({"audio_filepath": f"{n}.wav", "text": f"n{n}", "duration": length + stated})
    return write_rows(folder / "steps.jsonl", rows)


@pytest.mark.parametrize(("speeds", "stated"), [((1,), 0), ((0.8, 1.25), 0), ((0.9, 1.1), 0.1)])
@pytest.mark.parametrize("mapped", [False, True])
def test_timestamps_lie_at_the_clips_edges(tmp_path, speeds, stated, mapped):
    tokenizer = whisper().tokenizer
    speech = sf.utterances(steps(tmp_path, SECONDS, stated), tokenizer=tokenizer)
    packed = speech.pack(3, timestamps=1).augment(speeds=speeds)
    loader = sf.Loader(packed.map(unchanged) if mapped else packed, 1)
    totals = set()
    for batch in itertools.islice(loader.stream(), 4 * len(packed)):
        audio, text = (
            batch["audio"][0],
            tokenizer.decode(batch["labels"][0], decode_with_timestamps=True),
        )
        assert len(audio) <= 48_000
        assert "notimestamps" not in text
        found = re.findall(r"<\|([\d.]+)\|> n(\d)<\|([\d.]+)\|>", text)
        for start, n, end in found:
            inside = np.flatnonzero(np.abs(audio * 16 - int(n) - 1) < 1e-2) / 16_000
            inside = inside[np.abs(inside - np.median(inside)) < 0.8]
            edges = np.median(inside) + np.array([-1, 1]) * len(inside) / 32_000
            assert [float(start), float(end)] == pytest.approx(edges, abs=0.02)
        totals.add(round(len(audio) / 16_000 / sum(SECONDS[int(n)] for _, n, _ in found), 2))
    assert totals == {round(1 / speed, 2) for speed in speeds}


def test_clips_that_overrun_their_sample_are_refused_until_they_are_measured(tmp_path):
    manifest = steps(tmp_path, [0.5] * 4, stated=-0.1)
    with pytest.raises(sf.DataError, match=r'0\.40 s.*durations="measure"'):
        sf.utterances(manifest).pack(2)[0]
    [item] = sf.utterances(manifest, durations="measure").pack(2)
    [batch] = sf.Loader(sf.utterances(manifest).pack(2), 1, pad_to=200)  # whose padding is room
    assert len(item["audio"]) == 32_000
    np.testing.assert_array_equal(batch["audio"][0], item["audio"])


def test_a_bucket_gives_the_samples_that_a_disk_does(s3, corpus, tmp_path):
    url = f"{s3.upload(tmp_path)}/{corpus.manifest.name}"
    remote, local = sf.utterances(url, storage_options=s3.options()), sf.utterances(corpus.manifest)
    for got, expected in zip(*(sf.Loader(one.pack(2), 2) for one in (remote, local)), strict=True):
        assert_same_batch(got, expected)


def test_a_share_of_samples_has_timestamps_and_a_clips_own_are_moved(tmp_path):
    manifest = steps(tmp_path, [0.5, 0.5])
    options = {"tokenizer": whisper().tokenizer}
    loader = sf.Loader(
        sf.utterances(manifest, **options).pack(1, timestamps=0.25), 200, fields="transcripts"
    )
    texts = next(loader.stream())["transcripts"]
    assert {*texts} == {"n0 n1", "<|0.00|> n0<|0.50|><|0.50|> n1<|1.00|>"}
    assert 130 < texts.count("n0 n1") < 170
    manifest.write_text(manifest.read_text().replace("n1", "<|0.10|> n1<|0.40|>"))
    [item] = sf.utterances(manifest, **options).pack(1)
    assert item["transcript"] == "<|0.00|> n0<|0.50|><|0.60|> n1<|0.90|>"


def without_punctuation(sample, rng):
    return sample | {"transcript": re.sub(r"[^\w\s]", "", sample["transcript"])}


def without_timestamps(sample, rng):
    return sample | {"transcript": re.sub(r"<.*?>", "", sample["transcript"])}


def upper_between_timestamps(sample, rng):
    parts = re.split(r"(<\|.*?\|>)", sample["transcript"])
    parts[::2] = map(str.upper, parts[::2])
    return sample | {"transcript": "".join(parts)}


def test_a_map_cannot_spoil_timestamps(tmp_path):
    manifest, options = steps(tmp_path, [0.5, 0.5]), {"tokenizer": whisper().tokenizer}
    speech = sf.utterances(manifest, **options)
    timed = speech.pack(1, timestamps=1)
    [item] = timed.map(upper_between_timestamps)
    assert item["transcript"] == "<|0.00|> N0<|0.50|><|0.50|> N1<|1.00|>"
    assert speech.pack(1).map(without_punctuation)[0]["transcript"] == "n0 n1"
    manifest.write_text(manifest.read_text().replace("n0", "<|0.10|>n0<|0.40|>"))
    own = sf.utterances(manifest, **options)
    assert own.map(without_timestamps)[0]["transcript"] == "n0"
    for data in (
        *map(timed.map, [without_punctuation, without_timestamps]),
        own.map(without_punctuation),
    ):
        with pytest.raises(sf.ConfigError, match="lost timestamps"):
            data[0]


def test_packed_audio_without_transcripts_has_none(corpus):
    items = list(sf.utterances(corpus.manifest, transcripts=False).pack(2))
    assert len(items[0]["utterance_id"]) > 1
    assert {item["transcript"] for item in items} == {""}


def test_whisper_hears_the_clips_in_the_order_of_their_labels(real_data):
    torch, processor = pytest.importorskip("torch"), whisper()
    speech = sf.utterances(real_data / "speech/ljspeech", processor=processor, language="en")
    texts = {item["utterance_id"]: item["transcript"] for item in speech}
    batch = sf.Loader(speech.pack(30), 1, fields=("hf", "utterance_ids"), device="cpu").batch(0)
    [names] = batch.pop("utterance_ids")
    assert len(names) > 2

    def labels(order):
        ids = processor.tokenizer.encode(" ".join(texts[name] for name in order))[2:]
        return torch.tensor([batch["labels"][0, :3].tolist() + ids])

    assert torch.equal(batch["labels"], labels(names))
    model = whisper("WhisperForConditionalGeneration")
    with torch.no_grad():
        right = model(**batch)
        wrong = model(encoder_outputs=[right.encoder_last_hidden_state], labels=labels(names[::-1]))
    assert right.loss < 0.8 * wrong.loss


def test_a_run_resumes_on_other_ranks(corpus):
    speech = sf.utterances(corpus.manifest, features="kaldi", tokenizer=byte_tokenizer)
    data = speech.augment(speeds=(0.9, 1.1), noise=corpus.manifest, time_masks=1).pack(2)
    options = {"fields": ("mel", "mel_lengths", "token_lengths"), "pad_to": 200}
    [whole] = ranks(data, 1, 2, **options)
    next(whole.stream())
    halves = ranks(pickle.loads(pickle.dumps(data)), 2, 1, state=common_state([whole]), **options)
    for expected, *got in itertools.islice(
        zip(*(one.stream() for one in [whole, *halves]), strict=True), 4
    ):
        assert_same_batch(
            {key: np.concatenate([b[key] for b in got]) for key in expected}, expected
        )
    for other in speech, speech.pack(2), speech.pack(1.5):
        with pytest.raises(sf.ShardfeedError):
            ranks(other, 1, 2, state=whole.state_dict(), **options)


def test_explain_names_each_clip_and_one_bad_clip_spoils_its_sample(corpus):
    packed = sf.utterances(corpus.manifest, tokenizer=byte_tokenizer).pack(2)
    options = {"shuffle": False, "fields": ("speech", "utterance_ids")}
    loader = sf.Loader(packed, len(packed), **options)
    names, pieces = loader.batch(0)["utterance_ids"], loader.explain(0)
    assert [piece.row for piece in pieces] == [row for row, own in enumerate(names) for _ in own]
    assert len({piece.path for piece in pieces}) == len(SECONDS)
    broken = next(one for before, one in itertools.pairwise(pieces) if before.row == one.row)
    with open(broken.path, "r+b") as file:
        file.write(bytes(100))
    with pytest.raises(sf.DataError, match=re.escape(broken.path)):
        sf.Loader(packed, len(packed), **options).batch(0)
    with pytest.warns(UserWarning, match=re.escape(broken.path)):
        batch = sf.Loader(packed, len(packed), skip_bad=True, **options).batch(0)
    assert np.flatnonzero(~batch["scored"]).tolist() == [broken.row]
    assert not batch["audio"][broken.row].any()


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_tar_of_a_bad_spectrogram_is_named(tmp_path, dtype):
    some = clips([10, 20, 30], dtype=dtype)
    some[1].mel[5, 0] = np.nan
    with pytest.raises(sf.DataError, match=r"shard_001\.tar.*NaN"):
        sf.utterances(write_corpus(tmp_path, some, 1)).pack(1)[0]


def test_longer_clips_are_refused_or_counted(corpus):
    with pytest.raises(sf.ConfigError, match="too_long="):
        sf.utterances(corpus.manifest).pack(1)
    speech = sf.utterances(corpus.manifest, too_long="skip").where("duration > 0.3")
    with pytest.warns(UserWarning, match="longer than pack"):
        packed = speech.pack(1)
    assert packed.skipped == {"too_long": 1, "filtered": 1}
    assert sum(len(item["utterance_id"]) for item in packed) == 7


def test_parts_are_packed_and_mix_with_single_clips(tmp_path):
    speech = sf.utterances(write_corpus(tmp_path, clips([10] * 8, languages=["en", "zh"])))
    data = sf.mix(
        {"zh": speech.pack(0.2).by("language")["zh"], "single": speech}, {"zh": 1, "single": 1}
    )
    fields = ("utterance_ids", "transcripts", "duration_s", "mel_lengths")
    batch = sf.Loader(data, frame_budget=400, fields=fields).batch(0)
    assert {len(ids) for ids in batch["utterance_ids"]} == {1, 2}
    for durations, text, frames in zip(
        batch["duration_s"], batch["transcripts"], batch["mel_lengths"], strict=True
    ):
        assert durations == [0.1] * (frames // 10)
        assert " zh" not in text  # Chinese has no spaces between sentences


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"seconds": 0}, "seconds"),
        ({"seconds": "30"}, "seconds"),
        ({"seconds": 2, "by": "nobody"}, "nobody"),
        ({"seconds": 2, "timestamps": 2}, "timestamps"),
        ({"seconds": 2, "timestamps": 0.5}, "Whisper"),
    ],
)
def test_bad_arguments_are_named(corpus, arguments, named):
    with pytest.raises(sf.ConfigError, match=named):
        sf.utterances(corpus.manifest, tokenizer=byte_tokenizer).pack(**arguments)


def test_common_voice_fills_whispers_30_seconds(real_data):
    speech = sf.utterances(real_data / "speech/commonvoice_tw", features="whisper")
    assert speech.hours * 3600 > 0.98 * 30 * len(speech.pack(30))
