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


def telephone(samples):
    """Nothing above 3,400 Hz, so that the upper bands hardly vary."""
    low = np.fft.rfft(noisy(samples)) * (np.fft.rfftfreq(samples, 1 / 16_000) < 3400)
    return (np.fft.irfft(low, samples) * np.hanning(samples)).astype(np.float32)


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


@pytest.mark.parametrize(("features", "bands", "dither"), [("cohere", 128, 1e-5), ("nemo", 80, 0)])
def test_cohere_and_nemo(clips, tmp_path, features, bands, dither):
    wide = batch_of(clips, tmp_path / "wide", features=features, mel_dtype="float32")["mel"]
    default = batch_of(clips, tmp_path / "default", features=features)["mel"]
    extractor = transformers.CohereAsrFeatureExtractor(feature_size=bands, dither=dither)
    for n, clip in enumerate(clips):
        frames = len(clip) // 160
        wanted = extractor(clip, sampling_rate=16_000, return_tensors="np")["input_features"]
        np.testing.assert_allclose(wide[n, :, :frames], wanted[0, :frames].T, atol=0.002)
    np.testing.assert_allclose(default, wide, atol=0.05)


@pytest.mark.parametrize("features", ["cohere", "nemo"])
def test_bands_that_hardly_vary_survive_storage(tmp_path, features):
    clips = [noisy(32_000), telephone(64_005)]
    stored = batch_of(clips, tmp_path, features=features)["mel"]
    live = sf.utterances(tmp_path / "in", features=features, mel_dtype="float32")
    np.testing.assert_allclose(stored, sf.Loader(live, 2, shuffle=False).batch(0)["mel"], atol=0.05)
    assert [one["mel"].dtype for one in utterances(tmp_path / "out")] == ["float16", "float32"]
    if features == "cohere":  # the empty bands hold only the dither, which must be the same
        wanted = transformers.CohereAsrFeatureExtractor()(clips[1], sampling_rate=16_000)
        np.testing.assert_allclose(stored[1], wanted["input_features"][0][:400].T, atol=0.01)
