"""The log-mel kernel, against float64 NumPy and kaldi-native-fbank."""

import numpy as np
import pytest

from shardfeed import _native, audio
from support.audio import reference_log_mel, speechlike

LENGTHS = [160, 399, 400, 559, 560, 1280, 1441, 3359, 50_000]
SOUND = speechlike(31)


@pytest.mark.parametrize(("features", "bands"), [("whisper", 80), ("whisper", 128), ("nemo", 80)])
@pytest.mark.parametrize("length", [*LENGTHS, 479_990, 480_000, 480_160])
def test_whisper_and_nemo(features, bands, length):
    found = audio.log_mel(SOUND[:length], features, bands)
    expected = reference_log_mel(SOUND[:length], features, bands)
    np.testing.assert_allclose(found, expected, atol=0.003)
    assert np.abs(found - expected).mean() < 1e-5


@pytest.mark.parametrize("bands", [23, 80])
@pytest.mark.parametrize("length", LENGTHS[2:])
def test_kaldi(bands, length):
    knf = pytest.importorskip("kaldi_native_fbank")
    options = knf.FbankOptions()
    options.frame_opts.dither, options.mel_opts.num_bins = 0, bands
    samples, fbank = SOUND[:length] + np.float32(0.05), knf.OnlineFbank(options)
    fbank.accept_waveform(16_000, samples * 32768)
    fbank.input_finished()
    expected = np.array([fbank.get_frame(n) for n in range(fbank.num_frames_ready)]).T
    np.testing.assert_allclose(audio.log_mel(samples, "kaldi", bands), expected, atol=0.005)


@pytest.mark.parametrize(
    ("features", "floor"), [("whisper", -10), ("nemo", np.log(2**-24)), ("kaldi", np.log(2**-23))]
)
def test_silence_gives_the_floor(features, floor):
    np.testing.assert_allclose(audio.log_mel(np.zeros(999, np.float32), features, 80), floor, 1e-6)


@pytest.mark.parametrize("features", audio.FEATURES)
def test_planned_frames_are_the_frames_made(features):
    for length in LENGTHS:
        planned = audio.planned_frames(np.array([length / 16_000]), features)[0]
        if planned:
            assert audio.log_mel(SOUND[:length], features, 8).shape == (8, planned)
        else:
            with pytest.raises(audio.AudioError, match="shorter than one frame"):
                audio.log_mel(SOUND[:length], features, 8)


@pytest.mark.parametrize("features", audio.FEATURES)
def test_every_instruction_set_gives_the_same_bits(features):
    found = set()
    for isa in reversed(_native.available_isas()):  # the best last, so that it stays in use
        _native.use_isa(isa)
        found.add(audio.log_mel(SOUND[:20_001], features, 80).tobytes())
    assert len(found) == 1
