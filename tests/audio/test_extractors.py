"""The kernel's recipes, against the feature extractors of transformers."""

import numpy as np
import pytest

from shardfeed import _native
from shardfeed.audio.features import FEATURES, NORMALIZATIONS, kernel
from support.audio import speechlike

transformers = pytest.importorskip("transformers")
SOUND = speechlike(30)


def written(samples, shape, features=None, bands=1, normalize=None, **layout):
    """The row that the kernel makes, and its length."""
    kind = NORMALIZATIONS.index(normalize or FEATURES[features].normalize)
    recipe = features and kernel(features, bands)
    treatment = _native.Treatment(bands, recipe, kind, [], [], 0, 0, 0, 0, **layout)
    out = np.full(shape, np.nan, "f4")
    return out, treatment.write(samples, 0, out.size // bands, out)


@pytest.mark.parametrize("length", [161, 16_000, 16_119, 16_121, 479_700, 479_990, 480_000])
def test_whisper_with_the_frames_that_hear_the_end(length):
    samples = SOUND[:length].copy()
    samples[-5:] = 0.9  # the peak of the spectrogram may then lie in those frames
    made = transformers.WhisperFeatureExtractor()(samples, sampling_rate=16_000)
    found, frames = written(samples, (80, 3000), "whisper", 80, zero_tail=True)
    np.testing.assert_allclose(found, made["input_features"][0], atol=1e-3)
    assert frames == length // 160


@pytest.mark.parametrize(
    ("name", "features", "bands"), [("CohereAsr", "cohere", 128), ("Parakeet", "nemo", 80)]
)
@pytest.mark.parametrize("length", [1600, 20_001])
def test_cohere_and_parakeet(name, features, bands, length):
    extractor = getattr(transformers, f"{name}FeatureExtractor")()
    made = extractor(SOUND[:length], sampling_rate=16_000, return_tensors="pt")
    expected = made["input_features"][0].numpy()
    found, frames = written(SOUND[:length], expected.shape, features, bands, frame_major=True)
    np.testing.assert_allclose(found, expected, atol=2e-3)
    assert frames == made["attention_mask"].sum()


@pytest.mark.parametrize("length", [16_000, 16_160])
def test_w2v_bert(length):
    extractor = transformers.SeamlessM4TFeatureExtractor(padding_value=1)
    made = extractor(SOUND[:length], sampling_rate=16_000)
    expected = made["input_features"][0].reshape(-1, 80)
    found, frames = written(
        SOUND[:length], expected.shape, "w2v-bert", 80, frame_major=True, padding=1
    )
    np.testing.assert_allclose(found, expected, atol=2e-3)
    assert frames // 2 == made["attention_mask"].sum()


@pytest.mark.parametrize("loudness", [1, 1e-3, 0])
def test_wav2vec2(loudness):
    samples = (SOUND + np.float32(0.1)) * np.float32(loudness)
    made = transformers.Wav2Vec2FeatureExtractor()(samples, sampling_rate=16_000)
    found, _ = written(samples, (1, len(samples)), normalize="wav2vec2")
    np.testing.assert_allclose(found, made["input_values"], atol=1e-4)
