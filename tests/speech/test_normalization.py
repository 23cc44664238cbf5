"""Global statistics, masks on stored mels, and features of the wrong recipe."""

import numpy as np
import pytest

import shardfeed as sf
from support.audio import write_audio_corpus
from support.speech import clips, write_corpus


@pytest.fixture
def some():
    return clips([133, 1, 70, 8, 241], bands=24)


@pytest.fixture
def manifest(tmp_path, some):
    return write_corpus(tmp_path, some)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("statistics", [(np.arange(24) - 9, np.linspace(1, 3, 24)), (-4.2, 4.5)])
def test_global_statistics(isa, manifest, some, statistics, dtype):
    speech = sf.utterances(manifest, normalize=statistics, mel_dtype=dtype)
    mean, deviation = (np.array(values, np.float32).reshape(-1, 1) for values in statistics)
    for found, clip in zip(sf.Loader(speech, 5, shuffle=False).batch(0)["mel"], some, strict=True):
        expected = np.pad((clip.mel - mean) / deviation, [(0, 0), (0, 241 - clip.mel.shape[1])])
        assert np.array_equal(found, expected.astype(dtype))


def test_statistics_that_overflow_float16_give_a_bad_sample(isa, manifest):
    with pytest.raises(sf.DataError, match="too large for mel_dtype"):
        sf.utterances(manifest, normalize=(0, 1e-6))[0]


@pytest.mark.parametrize(
    "statistics", [([0] * 23, [1] * 23), (0, 0), (np.nan, 1), (0, 1, 2), 5, ("a", "b")]
)
def test_unusable_statistics_are_refused(manifest, statistics):
    with pytest.raises(sf.ConfigError, match="normalize"):
        sf.utterances(manifest, normalize=statistics)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("normalize", ["per_bin", "none"])
def test_masks_cover_whole_frames_and_bands_of_a_rows_own_length(manifest, normalize, dtype):
    speech = sf.utterances(manifest, normalize=normalize, mel_dtype=dtype)
    masked = speech.augment(time_masks=2, time_mask_share=0.1, band_masks=1, band_mask_width=5)
    plain, widths = speech[0]["mel"], set()
    fill = plain.astype(np.float64).mean() if normalize == "none" else 0
    for seed in range(40):
        batch = sf.Loader(masked, 5, seed=seed, fields=("mel", "sample_ids")).batch(0)
        row = batch["mel"][batch["sample_ids"].tolist().index(0)]
        assert not row[:, 133:].any()
        filled = np.abs(row[:, :133] - fill) < 0.004
        frames, bands = filled.all(0), filled.all(1)
        assert 1 <= frames.sum() <= 26
        assert np.array_equal(row[~bands, :133][:, ~frames], plain[~bands][:, ~frames])
        widths.add(bands.sum())
    assert widths == {1, 2, 3, 4, 5}


def test_masks_leave_the_state_alone_and_speeds_need_audio(manifest):
    speech = sf.utterances(manifest)
    state = sf.Loader(speech, 2).state_dict()
    assert sf.Loader(speech.augment(time_masks=1), 2).state_dict() == state
    with pytest.raises(sf.ConfigError, match="need audio"):
        speech.augment(speeds=(0.9, 1))


@pytest.fixture
def prepared(tmp_path):
    recordings = write_audio_corpus(tmp_path / "audio", [0.5, 0.3]).manifest
    for features in ("whisper", "nemo"):
        sf.prepare.speech(recordings, features=features, out=tmp_path / features, workers=1)
    return recordings, tmp_path / "whisper", tmp_path / "nemo"


def test_features_of_different_recipes_are_refused(prepared):
    recordings, whisper, nemo = prepared
    with pytest.raises(sf.ConfigError, match=r"'whisper'.*'nemo'"):
        sf.Loader(sf.mix({"a": sf.utterances(whisper), "b": sf.utterances(nemo)}), 2)
    with pytest.raises(sf.ConfigError, match=r"'whisper'.*'nemo'|'nemo'.*'whisper'"):
        sf.utterances([whisper, nemo], normalize="per_bin")
    with pytest.raises(sf.ConfigError, match=r"normalize='nemo'.*'whisper'"):
        sf.utterances(whisper, normalize="nemo")
    with pytest.raises(sf.ConfigError, match=r"normalize='whisper'.*'kaldi'"):
        sf.utterances(recordings, features="kaldi", normalize="whisper")
    with pytest.raises(sf.ConfigError, match="cannot change stored mels"):
        sf.utterances(nemo, features="whisper")
    unknown = write_corpus(whisper.with_name("unknown"), clips([5], bands=80))
    with pytest.raises(sf.ConfigError, match="same normalize="):
        sf.Loader(sf.mix([sf.utterances(unknown), sf.utterances(whisper)]), 2)
    both = [sf.utterances(place, features="whisper") for place in (recordings, whisper)]
    batch = sf.Loader(sf.mix(both), 4, fields=("mel", "mel_lengths")).batch(0)
    assert sorted(batch["mel_lengths"]) == [30, 30, 50, 50]
    first, second = batch["mel"][batch["mel_lengths"] == 50]
    np.testing.assert_allclose(first, second, atol=0.003)
