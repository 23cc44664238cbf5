"""Batches that went through `prepare` and the loader, against transformers' extractors."""

import numpy as np
import pytest
import soundfile

import shardfeed as sf
from support.prepare import audio_bytes, tone, utterances, write_files

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("in_process")


def noisy(samples):
    noise = np.random.default_rng(samples).normal(0, 0.05, samples)
    swell = 1.1 + np.sin(np.arange(samples) / 700)
    return ((noise + tone(300, samples / 16_000)) * swell / 2).astype(np.float32)


@pytest.fixture(params=["made", "real"])
def clips(request):
    if request.param == "made":  # lengths on and around a frame's edge, and Whisper's 30 s
        return [noisy(n) for n in (3200, 3201, 3359, 50_000, 479_990, 480_000)]
    paths = sorted((request.getfixturevalue("real_data") / "speech/fleurs").glob("*-000.ogg"))
    read = [soundfile.read(path, dtype="float32") for path in paths]
    assert {rate for _, rate in read} == {16_000}
    return [samples[:480_000] for samples, _ in read]


def batch_of(clips, folder, pad_to=None, **options):
    for n, clip in enumerate(clips):
        write_files(
            folder / "in", {f"{n}.wav": audio_bytes(clip, subtype="FLOAT"), f"{n}.txt": "x"}
        )
    sf.prepare.speech(folder / "in", out=folder / "out", **options)
    data = sf.utterances(folder / "out/manifest.parquet", mel_dtype="float32")
    with sf.Loader(data, len(clips), pad_to=pad_to, shuffle=False) as loader:
        batch = loader.batch(0)
    assert batch["mel_lengths"].tolist() == [len(clip) // 160 for clip in clips]
    return batch


@pytest.mark.parametrize("bands", [80, 128])
def test_whisper(clips, tmp_path, bands):
    batch = batch_of(clips, tmp_path, 3000, features="whisper", bands=bands)
    extractor = transformers.WhisperFeatureExtractor(feature_size=bands)
    expected = extractor(clips, sampling_rate=16_000, return_tensors="np")["input_features"]
    for found, wanted, frames in zip(batch["mel"], expected, batch["mel_lengths"], strict=True):
        # The three frames after a clip's last still overlap its end, and are not stored.
        kept = np.r_[:frames, frames + 3 : 3000]
        np.testing.assert_allclose(found[:, kept], wanted[:, kept], atol=0.002)


@pytest.mark.parametrize(("features", "bands"), [("cohere", 128), ("nemo", 80)])
def test_cohere_and_nemo(clips, tmp_path, features, bands):
    wide = batch_of(clips, tmp_path / "wide", features=features, mel_dtype="float32")["mel"]
    narrow = batch_of(clips, tmp_path / "narrow", features=features)["mel"]
    extractor = transformers.CohereAsrFeatureExtractor(feature_size=bands, dither=0.0)
    for n, stored in enumerate(utterances(tmp_path / "wide/out")):
        frames = stored["n_mel_frames"]
        wanted = extractor(clips[n], sampling_rate=16_000, return_tensors="np")["input_features"]
        wanted = wanted[0, :frames].T
        np.testing.assert_allclose(wide[n, :, :frames], wanted, atol=0.002)
        # Normalising magnifies float16's step in the bands that hardly vary.
        step = 2.0**-6 / stored["mel"].std(axis=1, keepdims=True)
        error = np.abs(narrow[n, :, :frames] - wanted)
        assert (error < 0.002 + step * np.maximum(1, np.abs(wanted) / 2)).all()
        assert np.median(error) < 0.01
