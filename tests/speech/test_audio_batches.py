"""Batches that are decoded as training runs: waveforms, features, and audio that is bad."""

import pickle

import numpy as np
import pytest
import soundfile
import soxr

import shardfeed as sf
from shardfeed import audio
from support.audio import (
    encoded,
    encoded_by_ffmpeg,
    read_by_soundfile,
    speechlike,
    without_xing_frame,
    write_audio_corpus,
    write_rows,
)
from support.speech import assert_close, byte_tokenizer, reference

LENGTHS = [0.5, 1.2345, 0.0301, 2.0, 0.777]


@pytest.fixture
def corpus(tmp_path):
    return write_audio_corpus(tmp_path / "audio", LENGTHS)


def whole(data, **options):
    return sf.Loader(data, len(data), shuffle=False, **options).batch(0)


def unchanged(sample, rng):
    return sample


def padded(rows, width):
    return np.array([np.pad(row, (0, width - len(row))) for row in rows])


@pytest.mark.parametrize("durations", [False, True])
def test_waveforms_are_soundfiles(tmp_path, durations):
    corpus = write_audio_corpus(tmp_path, LENGTHS, durations=durations)
    speech, seen = sf.utterances(corpus.manifest, tokenizer=byte_tokenizer), []
    assert [*whole(speech)] == [
        "audio",
        "audio_lengths",
        "labels",
        "token_lengths",
        "languages",
        "scored",
    ]
    for batch in sf.Loader(speech, frame_budget=260, fields=("speech", "hf", "sample_ids")):
        seen += batch["sample_ids"].tolist()
        own = [corpus.samples[sample] for sample in batch["sample_ids"]]
        width = max(map(len, own))
        assert (batch["audio"].dtype, batch["audio"].size <= 260 * 160) == (np.float32, True)
        assert np.array_equal(batch["audio"], padded(own, width))
        assert np.array_equal(batch["input_values"], batch["audio"])
        assert batch["audio_lengths"].tolist() == [*map(len, own)]
        assert np.array_equal(batch["attention_mask"], padded(map(np.ones_like, own), width))
    assert sorted(seen) == [*range(5)]
    assert np.array_equal(pickle.loads(pickle.dumps(speech))[1]["audio"], corpus.samples[1])


@pytest.mark.parametrize(("stored", "wanted"), [(44_100, 16_000), (8000, 16_000), (16_000, 22_050)])
def test_audio_is_resampled_as_soxr_does(tmp_path, stored, wanted):
    corpus = write_audio_corpus(tmp_path, LENGTHS, rate=stored)
    speech = sf.utterances(corpus.manifest, sample_rate=wanted)
    expected = [soxr.resample(samples, stored, wanted) for samples in corpus.samples]
    for data in (speech, speech.map(unchanged)):
        assert np.array_equal(whole(data)["audio"], padded(expected, 2 * wanted))


def test_widths_count_frames_of_10_ms(corpus):
    with pytest.warns(UserWarning, match="left out"):
        speech = sf.utterances(corpus.manifest, max_frames=199, too_long="skip")
    assert whole(speech, pad_multiple=50)["audio"].shape == (4, 150 * 160)
    assert whole(speech, pad_to=300)["audio"].shape == (4, 300 * 160)
    with pytest.warns(UserWarning, match="are cut"):
        cut = sf.utterances(corpus.manifest, max_frames=100, too_long="truncate")
    assert np.array_equal(cut[3]["audio"], corpus.samples[3][:16_000])


def test_waveforms_can_be_standardised_as_wav2vec_wants(corpus):
    found = sf.utterances(corpus.manifest, normalize="per_bin")[3]["audio"]
    samples = corpus.samples[3].astype(np.float64)
    np.testing.assert_allclose(found, (samples - samples.mean()) / samples.std(), atol=1e-4)


@pytest.mark.parametrize("features", audio.FEATURES)
def test_audio_gives_the_batches_of_its_prepared_mels(corpus, tmp_path, features):
    options = {"features": features, "mel_dtype": "float32"}
    sf.prepare.speech(corpus.manifest, out=tmp_path / "mels", workers=1, **options)
    loaders = [
        sf.Loader(data, frame_budget=260, fields=("speech", "hf", "utterance_ids"))
        for data in (
            sf.utterances(tmp_path / "mels", tokenizer=byte_tokenizer, mel_dtype="float32"),
            sf.utterances(corpus.manifest, tokenizer=byte_tokenizer, **options),
            sf.utterances(corpus.manifest, tokenizer=byte_tokenizer, **options).map(unchanged),
        )
    ]
    for stored, *others in zip(*loaders, strict=True):
        for name in stored:
            assert all(np.array_equal(stored[name], other[name]) for other in others), name


def test_a_map_gets_the_audio_and_features_follow_from_it(corpus):
    def first_half_reversed(sample, rng):
        assert sample.keys() >= {"audio", "transcript", "language", "utterance_id", "speaker"}
        return sample | {"audio": sample["audio"][len(sample["audio"]) // 2 :: -1].astype(float)}

    speech = sf.utterances(corpus.manifest, features="nemo", bands=16)
    halves = [samples[len(samples) // 2 :: -1].copy() for samples in corpus.samples]
    expected = [reference(audio.log_mel(half, "nemo", 16), "nemo", 100) for half in halves]
    assert_close(whole(speech.map(first_half_reversed))["mel"], expected)
    with pytest.raises(sf.ConfigError, match="not grow"):
        whole(speech.map(lambda sample, rng: sample | {"audio": np.r_[sample["audio"], 0.0]}))
    with pytest.raises(sf.DataError, match="once mapped, it is shorter than one frame"):
        whole(speech.map(lambda sample, rng: sample | {"audio": sample["audio"][:100]}))


@pytest.mark.parametrize("features", [None, "whisper"])
def test_shorter_audio_reports_its_true_length(corpus, features):
    rows = [
        row | {"duration": length + 0.9} for row, length in zip(corpus.rows, LENGTHS, strict=True)
    ]
    overstated = write_rows(corpus.manifest.with_name("long.jsonl"), rows)
    found, expected = (
        whole(sf.utterances(manifest, features=features), fields=("attention_mask", "speech"))
        for manifest in (overstated, corpus.manifest)
    )
    for name in expected:
        assert np.array_equal(found[name], expected[name])


def test_rounding_may_cost_a_few_samples(corpus):
    rows = [corpus.rows[1] | {"duration": 1.2}]
    speech = sf.utterances(write_rows(corpus.manifest.with_name("rounded.jsonl"), rows))
    assert np.array_equal(speech[0]["audio"], corpus.samples[1][:19_200])


def test_segments_and_channels_of_long_recordings(tmp_path):
    both = np.c_[speechlike(40), speechlike(40, seed=1)[::-1]]
    rows = []
    for name in ("a.wav", "a.flac"):
        soundfile.write(tmp_path / name, both, 16_000)
        rows += [
            {"audio_filepath": name, "text": "x", "offset": start, "duration": 1.5, "channel": side}
            for start, side in ((0, 0), (38.5, 1), (17.25, 0))
        ]
    speech = sf.utterances(write_rows(tmp_path / "m.jsonl", rows))
    expected = [
        soundfile.read(tmp_path / row["audio_filepath"], 24_000, int(row["offset"] * 16_000))[0]
        for row in rows
    ]
    expected = [both[:, row["channel"]] for both, row in zip(expected, rows, strict=True)]
    for data in (speech, speech.map(unchanged)):
        assert np.array_equal(whole(data)["audio"], expected)


def test_what_libsndfile_cannot_read_shares_a_batch_with_the_rest(corpus):
    folder, sound = corpus.manifest.parent, speechlike(2)
    encoded_by_ffmpeg(sound, folder / "b.m4a", "alac")
    quiet = np.r_[np.random.default_rng(0).normal(0, 0.2, 8000), np.zeros(40_000)]
    mp3 = encoded(quiet, "MP3", bitrate_mode="VARIABLE", compression_level=0.2)
    (folder / "c.mp3").write_bytes(without_xing_frame(mp3))
    rows = [corpus.rows[0], *({"audio_filepath": n, "text": "x"} for n in ("b.m4a", "c.mp3"))]
    batch = whole(sf.utterances(write_rows(folder / "mixed.jsonl", rows)))
    assert np.array_equal(batch["audio"][0, :8000], corpus.samples[0])
    np.testing.assert_allclose(batch["audio"][1, :32_000], sound, atol=2**-15)
    assert 48_000 <= batch["audio_lengths"][2] <= 50_400


@pytest.mark.parametrize("features", [None, "kaldi"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"<html>", "cannot be decoded"),
        (b"", "cannot be decoded"),
        (encoded(speechlike(2), "FLAC")[:20_000], "cannot be decoded|cut short"),
        (encoded(speechlike(2.5), "FLAC"), "longer than its stated duration"),
        (encoded(np.full(32_000, np.nan), subtype="FLOAT"), "NaN"),
        (None, "u3.flac"),
    ],
    ids=["junk", "empty", "cut", "too long", "NaN", "missing"],
)
def test_bad_audio_raises_at_its_step_or_becomes_an_unscored_row(
    tmp_path, features, content, cause
):
    corpus = write_audio_corpus(tmp_path, LENGTHS, durations=True)
    (tmp_path / "u3.flac").unlink()
    if content is not None:
        (tmp_path / "u3.flac").write_bytes(content)
    speech = sf.utterances(corpus.manifest, features=features, tokenizer=byte_tokenizer)
    loader = sf.Loader(speech, 1, shuffle=False)
    with pytest.raises(sf.DataError, match=rf"u3\.flac.*({cause}).*skip_bad"):
        list(loader)
    assert loader.position == 3
    with pytest.warns(UserWarning, match=r"u3\.flac"):
        batch = whole(speech, skip_bad=True, fields=("speech", "scored"))
    signal, lengths, labels = [*batch.values()][:3]
    assert batch["scored"].tolist() == [True, True, True, False, True]
    assert [row.any() for row in signal] == batch["scored"].tolist()
    assert lengths[3] > 0
    assert (labels[3] == -100).all()


def test_a_ctc_loss_over_scored_rows_sees_each_utterance_once(corpus):
    speech = sf.utterances(corpus.manifest, tokenizer=byte_tokenizer)
    batches = list(sf.Loader(speech, 3, shuffle=False, fields=("hf", "scored", "utterance_ids")))
    assert batches[1]["scored"].tolist() == [True, True, False]
    assert batches[1]["attention_mask"].any(1).all()  # wav2vec 2.0 fails on a length of 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bands": 80}, "features="),
        ({"normalize": "whisper"}, "features="),
        ({"features": "whisper", "sample_rate": 8000}, "16000 Hz"),
        ({"features": "fbank"}, "Unknown features"),
    ],
)
def test_settings_that_do_not_suit_each_other(corpus, options, message):
    with pytest.raises(sf.ConfigError, match=message):
        sf.utterances(corpus.manifest, **options)


@pytest.mark.parametrize("options", [{"features": "whisper"}, {"sample_rate": 8000}])
def test_sources_of_different_forms_cannot_share_a_batch(corpus, options):
    both = [sf.utterances(corpus.manifest), sf.utterances(corpus.manifest, **options)]
    with pytest.raises(sf.ConfigError, match="cannot share a batch"):
        sf.Loader(sf.mix(both), 2)


def test_real_corpora_give_soundfiles_waveforms(real_data):
    for name, rate, pattern in (
        ("fleurs", 16_000, "{}.ogg"),
        ("ljspeech", 22_050, "wavs/{}.wav"),
        ("commonvoice_tw/test.tsv", 32_000, "../clips/{}.mp3"),
    ):
        path = real_data / "speech" / name
        speech = sf.utterances(path, sample_rate=rate, max_frames=5000)
        for item in (speech[n] for n in range(0, len(speech), 7)):
            file = (path / pattern.format(item["utterance_id"])).resolve()
            expected = read_by_soundfile(file.read_bytes())
            np.testing.assert_allclose(item["audio"], expected, atol=1e-6)
