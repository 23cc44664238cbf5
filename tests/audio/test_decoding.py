"""Decoding, against soundfile's own reading and the samples that were encoded."""

import contextlib
import sys
from dataclasses import replace

import numpy as np
import pytest
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st

import shardfeed as sf
from shardfeed import audio
from shardfeed.storage.local import LOCAL, LocalStore
from support.audio import (
    encoded,
    encoded_by_ffmpeg,
    of_unknown_length,
    read_by_soundfile,
    speechlike,
    without_xing_frame,
)

SOUND = speechlike(3)
FORMATS = {
    **{name: {"format": name} for name in "WAV RF64 W64 AIFF AU CAF NIST FLAC OGG MP3".split()},  # noqa: SIM905
    "RIFX": {"format": "WAV", "endian": "BIG"},
    "float": {"format": "WAV", "subtype": "FLOAT"},
    "ulaw": {"format": "NIST", "subtype": "ULAW"},
    "opus": {"format": "OGG", "subtype": "OPUS"},
}
FILES = {name: encoded(SOUND, **options) for name, options in FORMATS.items()}


def variable_mp3(seconds):
    """Loud noise comes first, so that the first frame's bit rate suggests a short file."""
    samples = np.sin(np.arange(seconds * 16_000) / 9) / 3
    samples[:8000] += np.random.default_rng(0).normal(0, 0.2, 8000)
    return encoded(samples, "MP3", bitrate_mode="VARIABLE", compression_level=0.2)


def with_stated_frames(mp3, count):
    at = mp3.index(b"Xing") + 8
    return mp3[:at] + count.to_bytes(4, "big") + mp3[at + 4 :]


class CountingStore(LocalStore):
    def __init__(self, most=None):
        self.bytes, self.most = 0, most

    def read(self, file, ranges):
        self.bytes += sum(size for _, size in ranges)
        if self.most is not None and self.bytes > self.most:
            raise sf.DataError("the disk is gone")
        return super().read(file, ranges)


def stored(path, content, store=LOCAL):
    path.write_bytes(content)
    return replace(LOCAL.stat(str(path)), store=store)


@pytest.mark.parametrize("name", FILES)
def test_samples_and_length_are_soundfiles(name):
    expected = read_by_soundfile(FILES[name])
    np.testing.assert_allclose(audio.decode(FILES[name]), expected, atol=1e-6 * (name == "MP3"))
    assert audio.probe(FILES[name]) == (16_000, 1, len(expected))


@pytest.mark.parametrize("name", FILES)
def test_a_segment_is_that_stretch_of_the_whole(name):
    segment = audio.decode(FILES[name], start=1.25, duration=0.5)
    lossy = name in ("MP3", "opus")
    np.testing.assert_allclose(segment, audio.decode(FILES[name])[20_000:28_000], atol=0.02 * lossy)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("kept", [0.55, 0.97])
def test_a_cut_file_is_refused(name, kept):
    with pytest.raises(audio.AudioError, match=r"cut short|cannot be decoded"):
        audio.decode(FILES[name][: int(len(FILES[name]) * kept)])


def test_channels_are_picked_or_averaged_and_then_resampled():
    both = np.c_[speechlike(1, 44_100), speechlike(1, 44_100, seed=1)[::-1]]
    content = encoded(both, rate=44_100, subtype="FLOAT")
    for channel, expected in ((0, both[:, 0]), (1, both[:, 1]), (None, both.sum(1) / 2)):
        found = audio.decode(content, channel=channel)
        assert np.array_equal(found, soxr.resample(expected, 44_100, 16_000))
    with pytest.raises(audio.AudioError, match="no channel 2, only 2"):
        audio.decode(content, channel=2)


def test_a_subset_of_channels_is_averaged_without_the_others():
    four = np.stack([speechlike(1, seed=n) * (n + 1) / 4 for n in range(4)], 1)
    content = encoded(four, subtype="FLOAT")
    for chosen in ([0, 1], [3, 1], [2], [0, 2, 3], [0, 1, 2, 3]):
        found = audio.decode(content, channel=audio.channel_code(chosen))
        np.testing.assert_allclose(found, four[:, chosen].mean(1), atol=1e-7)
    with pytest.raises(audio.AudioError, match="no channel 4"):
        audio.decode(content, channel=audio.channel_code([0, 4]))
    for chosen in ([], [-1], [0, 53]):
        with pytest.raises(audio.AudioError, match="channels"):
            audio.channel_code(chosen)


@pytest.mark.parametrize(("gain", "offset"), [(-1, 0), (-0.6, 0), (-0.9, 0.4)])
def test_channels_that_cancel_give_the_loudest(tmp_path, gain, offset):
    both = np.c_[gain * SOUND, SOUND] + np.float32(offset)
    for content in encoded(both), encoded_by_ffmpeg(both, tmp_path / "a.m4a", "alac"):
        found = audio.decode(content)[: len(SOUND)]
        np.testing.assert_allclose(np.abs(found - offset), np.abs(SOUND), atol=1e-4)


def test_two_speakers_on_a_channel_each_are_both_heard():
    both = np.c_[SOUND, SOUND[::-1]]
    assert np.array_equal(audio.decode(encoded(both, subtype="FLOAT")), both.sum(1) / 2)


def test_a_length_that_no_file_of_its_size_has_is_not_believed():
    content = bytearray(encoded(SOUND, "FLAC"))
    content[21] |= 15
    content[22:26] = b"\xff" * 4  # 2^36 - 1 samples
    assert audio.probe(bytes(content)).samples == len(SOUND)
    with pytest.raises(audio.AudioError, match="cut short"):
        audio.decode(bytes(content))
    assert audio.probe(encoded(np.zeros(999_999), "FLAC")).samples == 999_999


@pytest.mark.parametrize(
    ("damage", "copies"),
    [
        (without_xing_frame, 1),
        (lambda mp3: b"ID3\4\0\0\0\0\1\0" + b"\xff\xf3" * 64 + without_xing_frame(mp3), 1),
        (lambda mp3: without_xing_frame(mp3) + b"TAG" + bytes(125), 1),
        (lambda mp3: with_stated_frames(mp3, 30), 1),
        (lambda mp3: with_stated_frames(mp3, 0), 1),
        (lambda mp3: with_stated_frames(mp3, 9000), 1),
        (lambda mp3: mp3 * 2, 2),
        (lambda mp3: (b"ID3\4\0\0\0\0\0\x20" + bytes(32) + mp3 + b"TAG" + bytes(125)) * 2, 2),
    ],
)
def test_an_mp3_is_decoded_whole_whatever_its_header_says(damage, copies):
    content = damage(variable_mp3(6))
    samples = audio.decode(content)
    assert 6 * copies <= len(samples) / 16_000 <= 6.15 * copies
    assert 0 <= audio.probe(content).samples - len(samples) <= 1152
    assert samples[-4000:-2000].std() > 0.2
    late = audio.decode(content, start=5, duration=0.5)
    # Where a header is right up to the segment, the encoder's delay is trimmed.
    assert min(np.abs(late - samples[at : at + 8000]).max() for at in (80_000, 81_105)) < 0.001


def test_mp3_inside_a_wav_file(tmp_path):
    content = encoded_by_ffmpeg(SOUND, tmp_path / "a.wav", "libmp3lame")
    expected = read_by_soundfile(content)
    np.testing.assert_allclose(audio.decode(content), expected, atol=1e-6)
    assert audio.probe(content).samples == len(expected)
    segment = audio.decode(content, start=1.25, duration=0.5)
    np.testing.assert_allclose(segment, expected[20_000:28_000], atol=1e-5)
    with pytest.raises(audio.AudioError, match="cut short"):
        audio.decode(content[: len(content) // 2])


def test_a_flac_of_unknown_length():
    content, expected = of_unknown_length(FILES["FLAC"]), read_by_soundfile(FILES["FLAC"])
    assert audio.probe(content).samples == 48_000
    assert np.array_equal(audio.decode(content), expected)
    assert np.array_equal(audio.decode(content, start=2, duration=0.5), expected[32_000:40_000])
    with pytest.raises(audio.AudioError, match="past its end"):
        audio.decode(content, start=4)


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_a_wav_that_was_written_to_a_pipe(size):
    content = FILES["WAV"][:40] + size.to_bytes(4, "little") + FILES["WAV"][44:]
    assert np.array_equal(audio.decode(content), read_by_soundfile(FILES["WAV"]))


@pytest.mark.parametrize("subtype", ["VORBIS", "OPUS"])
def test_chained_ogg_streams_are_all_decoded(subtype):
    content = b"".join(encoded(SOUND, "OGG", subtype=subtype) for _ in range(2))
    assert len(audio.decode(content)) / 16_000 == pytest.approx(6, abs=0.1)


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.m4a", "aac"), ("a.aac", "aac"), ("a.webm", "libopus"), ("b.m4a", "alac")],
)
def test_formats_that_libsndfile_lacks(tmp_path, name, codec):
    content = encoded_by_ffmpeg(np.c_[SOUND, 0 * SOUND], tmp_path / name, codec)
    left, right = (audio.decode(content, channel=channel) for channel in (0, 1))
    delay = 1024 if name == "a.aac" else 0  # a bare stream does not record it
    assert np.corrcoef(left[delay : delay + 47_000], SOUND[:47_000])[0, 1] > 0.98
    assert right.std() < 0.01
    assert 3 <= audio.probe(content).seconds == pytest.approx(len(left) / 16_000, abs=0.001)
    segment = audio.decode(content, start=2, duration=0.5, channel=0)
    if name != "a.webm":  # its times are rounded to milliseconds
        assert np.corrcoef(segment, left[32_000:40_000])[0, 1] > 0.99
    assert len(segment) == 8000


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [("a.m4a", "aac", {}), ("a.m4a", "aac", {"movflags": "faststart"}), ("a.webm", "libopus", {})],
)
def test_cut_files_of_those_formats_are_refused(tmp_path, name, codec, options):
    content = encoded_by_ffmpeg(SOUND, tmp_path / name, codec, **options)
    with pytest.raises(audio.AudioError, match=r"cut short|cannot be decoded"):
        audio.decode(content[: len(content) * 2 // 3])


@pytest.mark.parametrize("name", ["a.m4a", "a.mka"])
def test_a_gap_between_packets_is_silence_in_a_segment(tmp_path, name):
    content = encoded_by_ffmpeg(SOUND, tmp_path / name, "alac", gap=(1, 1.5))
    expected = SOUND.copy()
    expected[4 * 4096 : 6 * 4096] = 0
    for start in (0.5, 1.25, 2):  # before the gap, inside it and after it
        segment = audio.decode(content, start=start, duration=1)
        np.testing.assert_allclose(segment, expected[int(start * 16_000) :][:16_000], atol=1e-3)
    np.testing.assert_allclose(audio.decode(content, start=2), SOUND[32_000:], atol=1e-3)
    with pytest.raises(audio.AudioError, match="has gaps"):  # damage would look the same
        audio.decode(content)


def test_wma(tmp_path):
    content = encoded_by_ffmpeg(SOUND, tmp_path / "a.wma", "wmav2")
    assert audio.probe(content).samples == len(audio.decode(content))
    assert audio.probe(content).seconds == pytest.approx(3, abs=0.1)


def test_without_pyav_the_error_says_what_to_install(tmp_path, monkeypatch):
    content = encoded_by_ffmpeg(SOUND, tmp_path / "a.m4a", "aac")
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(audio.AudioError, match=r"shardfeed\[audio\]"):
        audio.decode(content)


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile a.wav\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\nfile://{}/a.wav\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_is_not_followed(tmp_path, monkeypatch, playlist):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.wav").write_bytes(FILES["WAV"])
    with pytest.raises(audio.AudioError, match="cannot be decoded"):
        audio.decode(playlist.format(tmp_path).encode())


@pytest.mark.parametrize(
    ("start", "duration"), [(2.5, 8), (2.5, 1.01), (3, 0.1), (9, None), (0, 5)]
)
@pytest.mark.parametrize("name", ["WAV", "MP3", "FLAC"])
def test_a_segment_past_the_end_is_refused(name, start, duration):
    with pytest.raises(audio.AudioError, match="past its end"):
        audio.decode(FILES[name], start=start, duration=duration)


def test_a_segment_may_overshoot_a_little():
    assert len(audio.decode(FILES["WAV"], start=2.5, duration=1)) == 8000
    assert len(audio.decode(FILES["WAV"], duration=4)) == 48_000


def test_audio_that_is_too_long_is_refused_not_cut():
    assert len(audio.decode(FILES["FLAC"], longest=3)) == 48_000
    with pytest.raises(audio.AudioError, match="longer than"):
        audio.decode(FILES["FLAC"], longest=2.99)


def test_a_segment_is_read_without_the_rest_of_its_recording(tmp_path):
    store, samples = CountingStore(), np.tile(speechlike(20), 15)
    file = stored(tmp_path / "a.tar", bytes(512) + encoded(samples, "FLAC") + b"more", store)
    found = audio.decode(audio.AudioFile(file, 512, file.size - 516), start=295, duration=2)
    np.testing.assert_allclose(found, samples[295 * 16_000 : 297 * 16_000], atol=2**-15)
    assert store.bytes < file.size / 10


@pytest.mark.parametrize("name", ["a.flac", "a.m4a"])
def test_a_failure_of_storage_is_not_blamed_on_the_audio(tmp_path, name):
    content = encoded_by_ffmpeg(
        speechlike(40), tmp_path / name, "flac" if "flac" in name else "alac"
    )
    file = stored(tmp_path / name, content, CountingStore(most=len(content) // 2))
    with pytest.raises(sf.DataError, match="the disk is gone"):
        audio.decode(audio.AudioFile(file), duration=40)


@pytest.mark.parametrize("rate", [500, 800_000_000])
def test_an_absurd_sample_rate_is_refused(rate):
    content = bytearray(FILES["AU"])
    content[16:20] = rate.to_bytes(4, "big")
    with pytest.raises(audio.AudioError, match=f"sample rate of {rate} Hz"):
        audio.decode(bytes(content))


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.sampled_from(sorted(FILES)), st.dictionaries(st.integers(0, 200), st.integers(0, 255)))
def test_a_damaged_header_gives_samples_or_an_audio_error(name, changes):
    content = bytearray(FILES[name])
    for at, value in changes.items():
        content[at] = value
    with contextlib.suppress(audio.AudioError):
        assert np.isfinite(audio.decode(bytes(content), longest=60)).all()
