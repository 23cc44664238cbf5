"""The decoder of whole FLAC files, against libsndfile on the output of two encoders."""

import io

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from shardfeed import audio
from support.audio import encoded, read_by_soundfile, speechlike

SOUND = speechlike(1.5)
NOISE = np.random.default_rng(0).uniform(-1, 1, len(SOUND))
# Each calls for another kind of subframe, or another coding of two channels.
SIGNALS = {
    "speech": SOUND,
    "silence": 0 * SOUND,
    "noise": NOISE,
    "ramp": np.linspace(-1, 0.99, len(SOUND)),
    "coarse": np.round(SOUND * 64) / 64,
    "clicks": np.where(NOISE > 0.99, 0.9, NOISE / 30_000),
    "echo": SOUND + NOISE / 200,
    "quiet": SOUND / 5,
}
CHANNELS = st.lists(st.sampled_from([*SIGNALS]), min_size=1, max_size=3)


def assert_decodes(content):
    expected = read_by_soundfile(content, always_2d=True)
    rate = soundfile.info(io.BytesIO(content)).samplerate
    for channel, samples in enumerate(expected.T):
        np.testing.assert_array_equal(audio.decode(content, rate, channel=channel), samples)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    names=CHANNELS,
    length=st.sampled_from([1, 17, 192, 4097, len(SOUND)]),
    subtype=st.sampled_from(["PCM_S8", "PCM_16", "PCM_24"]),
    rate=st.sampled_from([16_000, 11_025, 50_000, 100_010]),
    level=st.sampled_from([0, 0.6, 1]),
)
def test_what_libflac_writes(names, length, subtype, rate, level):
    samples = np.column_stack([SIGNALS[name][:length] for name in names])
    assert_decodes(encoded(samples, "FLAC", rate, subtype=subtype, compression_level=level))


@pytest.mark.parametrize("order", [3, 13, 32])
@pytest.mark.parametrize("coding", ["indep", "left_side", "right_side", "mid_side"])
def test_what_ffmpeg_writes(tmp_path, coding, order):
    av = pytest.importorskip("av")
    options = {"min_prediction_order": order, "max_prediction_order": order, "ch_mode": coding}
    samples = np.column_stack([SOUND, SIGNALS["clicks"]]).reshape(1, -1) * 32767
    with av.open(str(tmp_path / "a.flac"), "w") as container:
        options = {name: str(value) for name, value in (options | {"frame_size": 100}).items()}
        stream = container.add_stream("flac", 16_000, options, layout="stereo")
        frame = av.AudioFrame.from_ndarray(samples.astype(np.int16), layout="stereo")
        frame.sample_rate = 16_000
        container.mux([*stream.encode(frame), *stream.encode()])
    assert_decodes((tmp_path / "a.flac").read_bytes())


@settings(max_examples=200, deadline=None, derandomize=True)
@given(place=st.integers(100, 20_000), bit=st.integers(0, 7))
def test_damage_never_gives_other_samples(place, bit):
    content = bytearray(encoded(SOUND, "FLAC"))
    content[place] ^= 1 << bit
    with pytest.raises(audio.AudioError):
        audio.decode(bytes(content))
