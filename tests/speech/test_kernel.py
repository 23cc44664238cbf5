import platform
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardfeed import _native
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
    rows = _native.SpeechRows(ranges, table, False, (treatment,), None, None)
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
