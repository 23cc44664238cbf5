"""Speeds, rooms, noise and gain, and that all augmentation is a function of the row's seed."""

import itertools
import pickle
from collections import Counter

import numpy as np
import pytest
import soundfile
import soxr
from scipy.signal import fftconvolve

import shardfeed as sf
from support.audio import write_audio_corpus

SPEEDS = (0.9, 1, 1.1)
LENGTHS = np.random.default_rng(0).uniform(0.1, 1, 24).round(4).tolist()


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_audio_corpus(tmp_path_factory.mktemp("speech"), LENGTHS)


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("noise"), np.random.default_rng(0)
    soundfile.write(folder / "long.wav", rng.uniform(-0.5, 0.5, 800_000), 16_000)
    soundfile.write(folder / "short.flac", rng.uniform(-0.01, 0.01, (1000, 2)), 8000)
    return folder


@pytest.fixture(scope="module")
def rooms(tmp_path_factory):
    """Responses that are shorter and longer than the clips, each with a delay before its peak."""
    folder, rng = tmp_path_factory.mktemp("rooms"), np.random.default_rng(1)
    for taps, rate, delay in ((700, 16_000, 40), (20_000, 16_000, 2500), (9000, 48_000, 300)):
        response = rng.normal(0, 0.05, (taps, 2)) * np.geomspace(1, 1e-2, taps)[:, None]
        response[delay, 0] = -0.9
        soundfile.write(folder / f"{taps}.wav", response, rate)
    return folder


def in_room(samples, path):
    response, rate = soundfile.read(path)
    response = response[:, 0] if rate == 16_000 else soxr.resample(response[:, 0], rate, 16_000)
    wet = fftconvolve(samples.astype(float), response)[abs(response).argmax() :][: len(samples)]
    return wet * np.linalg.norm(samples) / np.linalg.norm(wet)


def rows_of(loader):
    """Each real row's sample and own values, as the loader gives them."""
    for batch in loader:
        signal, lengths, *_ = batch.values()
        for row in np.flatnonzero(batch["sample_ids"] >= 0):
            yield int(batch["sample_ids"][row]), signal[row, ..., : lengths[row]]


def test_a_speed_is_a_resampling_drawn_anew_in_each_pass(corpus):
    speech = sf.utterances(corpus.manifest).augment(speeds=SPEEDS)
    loader = sf.Loader(speech, 8, fields=("speech", "sample_ids"))
    passes = [{}, {}]
    for drawn in passes:
        for sample, found in rows_of(loader):
            original = corpus.samples[sample]
            drawn[sample] = speed = round(len(original) / len(found), 1)
            expected = original if speed == 1 else soxr.resample(original, 16_000 * speed, 16_000)
            np.testing.assert_allclose(found, expected, atol=1e-4)
    assert {*passes[0].values()} == {*SPEEDS}
    assert passes[0] != passes[1]


def test_a_speed_that_would_pass_max_frames_becomes_1(corpus):
    speech = sf.utterances(corpus.manifest, max_frames=100).augment(speeds=[0.5])
    for sample, found in rows_of(sf.Loader(speech, 8, pad_to=100, fields=("speech", "sample_ids"))):
        assert len(found) == len(corpus.samples[sample]) * (2 if LENGTHS[sample] <= 0.5 else 1)
    with pytest.raises(sf.ConfigError, match=r"slowed down.*max_frames=100"):
        sf.Loader(sf.utterances(corpus.manifest).augment(speeds=[0.5]), 8, pad_to=100)


def test_speeds_are_part_of_the_order_and_noise_is_not(corpus, noise):
    speech = sf.utterances(corpus.manifest)
    state = sf.Loader(speech, 8).state_dict()
    sf.Loader(speech.augment(noise=noise), 8).load_state_dict(state)
    with pytest.raises(sf.StateError, match="speeds"):
        sf.Loader(speech.augment(speeds=SPEEDS), 8).load_state_dict(state)


@pytest.mark.parametrize(("snr", "share"), [((10, 20), 1), (5, 1), ((0, 0), 0.5)])
def test_noise_has_the_ratio_that_was_asked_for(corpus, noise, snr, share):
    speech = sf.utterances(corpus.manifest).augment(noise=noise, snr=snr, noise_share=share)
    ratios, kinds = [], Counter()
    batches = sf.Loader(speech, 8, fields=("speech", "sample_ids")).stream()
    for sample, found in rows_of(itertools.islice(batches, 12)):
        if (added := found - corpus.samples[sample]).any():
            ratios.append(10 * np.log10(np.sum(corpus.samples[sample] ** 2) / np.sum(added**2)))
            kinds[np.allclose(added[2000:], added[:-2000], atol=1e-6)] += 1  # the short one repeats
    low, high = np.broadcast_to(snr, 2)
    assert low - 0.01 < min(ratios) < low + 3
    assert high - 3 < max(ratios) < high + 0.01
    assert len(ratios) == pytest.approx(96 * share, abs=0 if share == 1 else 16)
    assert len(kinds) == 2


@pytest.mark.parametrize("share", [1, 0.5])
def test_a_room_is_a_convolution_that_keeps_timing_and_loudness(corpus, rooms, share):
    speech = sf.utterances(corpus.manifest).augment(rir=rooms, rir_share=share)
    batches, drawn = sf.Loader(speech, 8, fields=("speech", "sample_ids")).stream(), Counter()
    for sample, found in rows_of(itertools.islice(batches, 9)):
        dry = corpus.samples[sample]
        choices = {path.name: in_room(dry, path) for path in rooms.iterdir()} | {"none": dry}
        [name] = [name for name, one in choices.items() if np.allclose(found, one, 0, 1e-5)]
        drawn[name] += 1
    assert drawn.pop("none", 0) == pytest.approx(72 * (1 - share), abs=0 if share == 1 else 14)
    assert len(drawn) == 3


def test_gain_is_drawn_in_decibels(corpus):
    speech, gains = sf.utterances(corpus.manifest).augment(gain=(-12, 20)), []
    for sample, found in rows_of(sf.Loader(speech, 8, fields=("speech", "sample_ids"))):
        factor = np.linalg.norm(found) / np.linalg.norm(corpus.samples[sample])
        np.testing.assert_allclose(found, factor * corpus.samples[sample], 1e-5)
        gains.append(20 * np.log10(factor))
    assert -12 < min(gains) < -4 < 12 < max(gains) < 20


def test_noise_is_added_after_the_room_and_before_the_gain(corpus, noise, rooms):
    wet = sf.utterances(corpus.manifest).augment(rir=rooms)
    added = wet.augment(noise=noise, snr=20, gain=(-20, -20))[3]["audio"] * 10 - wet[3]["audio"]
    assert np.linalg.norm(added) == pytest.approx(np.linalg.norm(corpus.samples[3]) / 10, 1e-3)


@pytest.mark.parametrize("features", [None, "whisper", "kaldi"])
def test_a_run_resumed_at_another_world_size_gives_the_same_bits(corpus, noise, rooms, features):
    speech = sf.utterances(corpus.manifest, features=features).augment(speeds=SPEEDS, noise=noise)
    speech = speech.augment(rir=rooms, rir_share=0.7, gain=(-6, 6))
    speech = speech.augment(time_masks=2, band_masks=2) if features else speech

    def run(data, world_size, state=None, steps=None):
        found = {}
        for rank in range(world_size):
            options = {"rank": rank, "world_size": world_size, "drop_last": False}
            loader = sf.Loader(data, frame_budget=230, fields=("speech", "sample_ids"), **options)
            if state:
                loader.load_state_dict(state)
            for batch in itertools.islice(loader, steps):
                signal, lengths, *_ = batch.values()
                assert len(signal) * signal.shape[-1] <= 230 * (1 if features else 160)
                for row in np.flatnonzero(batch["sample_ids"] >= 0):
                    found[batch["sample_ids"][row]] = signal[row, ..., : lengths[row]].tobytes()
        return found, loader.state_dict()

    expected, _ = run(speech, 1)
    before, state = run(speech, 2, steps=1)
    after, _ = run(pickle.loads(pickle.dumps(speech)), 3, state)
    assert (len(expected), len(before) + len(after)) == (24, 24)
    assert before | after == expected
    assert run(speech.map(lambda sample, rng: sample), 1)[0] == expected


@pytest.mark.parametrize("name", ["noise", "rir"])
def test_a_bad_recording_is_named(corpus, tmp_path, name):
    soundfile.write(tmp_path / "nan.wav", np.full(999, np.nan), 16_000, "FLOAT")
    with pytest.raises(sf.DataError, match=rf"nan\.wav, drawn as {name}: .*NaN"):
        sf.utterances(corpus.manifest).augment(**{name: tmp_path})[0]


@pytest.mark.parametrize(
    "options",
    [
        {"speeds": 0.9},
        {"speeds": []},
        {"speeds": [90, 100]},
        {"speeds": ["1"]},
        {"snr": (20, 10), "noise": "."},
        {"noise_share": 2, "noise": "."},
        {"rir_share": -1, "rir": "."},
        {"gain": (6, -6)},
        {"gain": "loud"},
        {"time_masks": -1},
        {"time_masks": 2},  # on waveforms
    ],
)
def test_bad_arguments_are_named(corpus, options):
    with pytest.raises(sf.ConfigError, match=next(iter(options)).rstrip("s")):
        sf.utterances(corpus.manifest).augment(**options)


def test_a_map_is_told_the_speed(tmp_path):
    speech = sf.utterances(write_audio_corpus(tmp_path / "own", [1] * 12).manifest)

    def timed(sample, rng):
        return sample | {"seconds": len(sample["audio"]) * sample["speed"] / 16_000}

    batch = sf.Loader(speech.augment(speeds=(0.8, 1.25)).map(timed), 12).batch(0)
    assert {*batch["audio_lengths"]} == {12_800, 20_000}
    assert {*batch["seconds"], speech.map(timed)[0]["seconds"]} == {1}
