import platform
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardfeed import _native
from shardfeed.audio.decoding import libraries
from shardfeed.audio.features import kernel
from support.audio import encoded, speechlike
from support.speech import assert_close, reference

NORMALIZATIONS = ("none", "per_bin", "nemo", "whisper")


def job(mel, normalize="none", dtype=np.float16, width=None, kept=None, layout=None, short=0):
    """The kernel alone, on bytes that are already in memory."""
    frame_major = not mel.flags.c_contiguous
    data = np.frombuffer(mel.tobytes("A"), np.uint8)
    zero, size = np.zeros(1, np.int64), np.array([len(data)])
    table = _native.FileTable(["mel"], [len(data)], [0])
    ranges = _native.Ranges(table, zero, zero, size, data, zero)
    bands, frames = mel.shape
    width = width or frames
    layout = layout or mel.itemsize + frame_major * _native.FRAME_MAJOR
    table = np.array([[layout, kept or min(frames, width), 0, 0, 0]])
    treatment = _native.Treatment(bands, None, NORMALIZATIONS.index(normalize), [], [], 0, 0, 0, 0)
    rows = _native.SpeechRows(ranges, table, np.arange(2), 1, (treatment,), None, None)
    out = np.full((bands, width), np.nan, dtype)
    memory = out.reshape(-1).view(np.uint8)[short:]
    return _native.SpeechJob(rows, 0, 1, bands, width, out.itemsize, b"clip", data[:0], memory), out


def run(mel, *args, **options):
    started, out = job(mel, *args, **options)
    started.wait()
    assert not started.bad_rows
    return out


def fault_of(mel, *args, **options):
    started, out = job(mel, *args, **options)
    started.wait()
    [(row, message)] = started.bad_rows
    assert (row, out.any()) == (0, False)
    return message


def noise(bands, frames, seed=0):
    return np.random.default_rng(seed).normal(-6, 3, (bands, frames))


@pytest.mark.parametrize("normalize", NORMALIZATIONS)
@given(
    frames=st.integers(1, 70) | st.integers(1, 3500),
    spare=st.integers(-40, 40),
    stored=st.sampled_from(["f2", "f2", "f4", "f8"]),
    order=st.sampled_from("CCF"),
    dtype=st.sampled_from(["f2", "f4"]),
)
def test_values_match_a_float64_reference(isa, normalize, frames, spare, stored, order, dtype):
    mel = noise(5, frames, frames).astype("f4").astype(stored, order=order)
    width = max(1, frames + spare)
    assert_close(run(mel, normalize, dtype, width), reference(mel, normalize, width))


@pytest.mark.parametrize("normalize", NORMALIZATIONS)
@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_every_instruction_set_gives_the_same_bits(isa, normalize, dtype):
    mels = [noise(3, frames).astype("f2") for frames in (*range(1, 45), 1001)]
    own = [run(mel, normalize, dtype, 1003).tobytes() for mel in mels]
    _native.use_isa("portable")
    assert own == [run(mel, normalize, dtype, 1003).tobytes() for mel in mels]


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-x86_64"
)
@pytest.mark.parametrize(("cpu", "best"), [("Haswell", "avx2"), ("Haswell,-f16c", "portable")])
def test_avx2_is_used_only_with_f16c(cpu, best):
    code = "from shardfeed import _native; print(_native.available_isas()[0])"
    command = ["qemu-x86_64", "-cpu", cpu, sys.executable, "-c", code]
    assert subprocess.check_output(command, text=True).split() == [best]


def test_every_float16_converts_exactly(isa):
    halves = np.arange(1 << 16).astype(np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)][None]
    assert run(halves, dtype="f4").tobytes() == halves.astype("f4").tobytes()
    assert run(halves).tobytes() == halves.tobytes()


def test_rounding_to_float16_is_numpys(isa):
    steps = np.arange(0x7C00).astype(np.uint16).view(np.float16).astype("f4")
    ties = (steps[:-1] + steps[1:]) / 2
    values = np.stack(
        [ties, -ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, steps[1:])]
    )
    assert run(values).tobytes() == values.astype("f2").tobytes()


@pytest.mark.parametrize("normalize", ["per_bin", "nemo"])
@pytest.mark.parametrize("stored", ["f2", "f4"])
@pytest.mark.parametrize("frames", [1, 2, 3001])
def test_silence_becomes_zeros(isa, normalize, stored, frames):
    assert not run(np.full((4, frames), -16.635532, stored), normalize).any()


def test_a_nearly_constant_band_keeps_its_precision(isa):
    mel = np.full((3, 3500), -16.64, "f2")
    mel[0, 17], mel[1, -1], mel[2, -1] = -16.62, -16.62, 5
    assert_close(run(mel, "per_bin"), reference(mel, "per_bin"))


def test_whisper_pads_a_silent_clip_with_silence(isa):
    assert (run(np.full((2, 5), -10, "f2"), "whisper", width=20) == -1.5).all()


@pytest.mark.parametrize("normalize", NORMALIZATIONS)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("stored", ["f2", "f4"])
def test_a_value_that_is_not_finite_is_found_wherever_it_lies(isa, normalize, value, stored):
    for frames in (1, 7, 43):
        for place in range(2 * frames):
            mel = noise(2, frames).astype(stored)
            mel.flat[place] = value
            assert "'clip' holds NaN, infinity" in fault_of(mel, normalize, width=5)


def test_a_value_past_float16s_range_is_refused_not_made_infinite(isa):
    mel = np.full((1, 9), 1e5, "f4")
    assert "too large for mel_dtype" in fault_of(mel)
    assert (run(mel, dtype="f4") == 1e5).all()


@pytest.mark.parametrize(
    "fault", [{"kept": 11, "width": 20}, {"kept": 9, "width": 8}, {"layout": 3}, {"short": 4}]
)
def test_the_binding_checks_its_arguments(fault):
    with pytest.raises(ValueError, match=r"frames|layout|too small"):
        job(noise(2, 10).astype("f2"), **fault)


def joined(payloads, layouts, kept, starts, treatment, shape):
    """A finished job over rows of several clips, and its float32 output."""
    sizes = np.array([*map(len, payloads)])
    data, offsets = np.frombuffer(b"".join(payloads), np.uint8), np.cumsum(sizes) - sizes
    table = _native.FileTable(["clips"], [len(data)], [0])
    ranges = _native.Ranges(table, 0 * sizes, offsets, sizes, data, offsets)
    clips = np.column_stack([layouts, kept, kept, 0 * sizes, 0 * sizes])
    audio = np.tile([0, -1, -1, np.inf, 16_000, 0, 1], (len(sizes), 1))
    rows = _native.SpeechRows(ranges, clips, np.array(starts), 1, (treatment,), libraries(), audio)
    out = np.full((len(starts) - 1, *shape), np.nan, "f4")
    memory = out.reshape(-1).view(np.uint8)
    started = _native.SpeechJob(rows, 0, len(out), *shape, 4, b"a\0b", data[:0], memory)
    started.wait()
    return started, out


def test_stored_clips_of_any_layouts_are_normalised_as_one():
    mels = [noise(5, 9).astype("f2"), noise(5, 30, 1).astype("f8", order="F"), noise(5, 3, 2)]
    mels += [noise(5, 4), np.full((5, 2), np.nan)]
    layouts = [mel.itemsize + _native.FRAME_MAJOR * (not mel.flags.c_contiguous) for mel in mels]
    frames, payloads = [mel.shape[1] for mel in mels], [mel.tobytes("A") for mel in mels]
    treatment = _native.Treatment(5, None, NORMALIZATIONS.index("nemo"), [], [], 0, 0, 0, 0)
    done, out = joined(payloads, layouts, frames, [0, 3, 5], treatment, (5, 50))
    assert_close(out[0], reference(np.concatenate(mels[:3], 1), "nemo", 50))
    assert (done.lengths, done.clip_lengths[:3], done.used) == ([42, 0], frames[:3], 42)
    assert ([row for row, _ in done.bad_rows], out[1].any()) == ([1], False)


def test_audio_clips_are_joined_whole_before_their_features():
    clips = [speechlike(seconds, seed=n) for n, seconds in enumerate((0.2513, 0.1077, 0.3))]
    payloads = [*(encoded(one, subtype="FLOAT") for one in clips), b"no audio"]
    treatment = _native.Treatment(8, kernel("whisper", 8), 0, [], [], 0, 0, 0, 0)
    done, out = joined(payloads, [0] * 4, [26, 11, 30, 5], [0, 2, 4], treatment, (8, 40))
    expected = kernel("whisper", 8)(np.concatenate(clips[:2])).reshape(8, -1)
    np.testing.assert_array_equal(out[0], np.pad(expected, [(0, 0), (0, 5)]))
    assert (done.lengths, done.clip_lengths) == ([35, 0], [*map(len, clips), 0])


@given(
    bands=st.integers(1, 20),
    frames=st.integers(1, 40),
    spare=st.integers(0, 20),
    dtype=st.sampled_from(["f2", "f4"]),
)
def test_frame_major_rows_are_the_transpose_with_masks_and_padding(bands, frames, spare, dtype):
    mel, settings = noise(bands, frames).astype("f4"), (bands, None, 1, [], [], 2, 0.2, 1, 3)
    plain, turned = np.ones((bands, frames + spare), dtype), np.ones((frames + spare, bands), dtype)
    _native.Treatment(*settings).write(mel, 7, frames, plain)
    _native.Treatment(*settings, frame_major=True, padding=-3).write(mel, 7, frames, turned)
    plain[:, frames:] = -3
    np.testing.assert_array_equal(turned, plain.T)
