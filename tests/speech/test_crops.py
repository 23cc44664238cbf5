"""Audio without transcripts, its crops, and numbers as labels."""

import itertools
import json
import pickle
import re

import numpy as np
import pytest
import soxr

import shardfeed as sf
from support.audio_corpora import encoded, json_lines, noise
from support.prepare import write_files
from support.speech import clips, tar_bytes, write_corpus
from support.web import Web

SOUNDS = [noise(seconds, n) for n, seconds in enumerate((70, 3.333, 1, 0.4, 40, 1.01))]
FILES = {f"r{n}.flac": encoded(samples, "FLAC") for n, samples in enumerate(SOUNDS)}
FIELDS = ("speech", "sample_ids")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("recordings"), FILES)


@pytest.fixture
def recordings(folder):
    return sf.utterances(folder, transcripts=False)


def crops(loader, steps):
    """Each row's sample, the frame at which `explain` says that it begins, and its values."""
    for step in range(steps):
        signal, lengths, *_, samples = loader.batch(step).values()
        for piece in loader.explain(step):
            yield samples[piece.row], piece.offset, signal[piece.row, ..., : lengths[piece.row]]


def test_audio_alone_is_refused_with_the_remedy(folder, recordings):
    with pytest.raises(sf.DataError, match="transcripts=False"):
        sf.utterances(folder)
    for item, samples in zip(recordings, SOUNDS, strict=True):
        np.testing.assert_array_equal(item["audio"], samples)
    assert [*sf.Loader(recordings, 2).batch(0)] == ["audio", "audio_lengths", "languages", "scored"]
    assert [*sf.Loader(recordings, 2, fields="hf").batch(0)] == ["input_values", "attention_mask"]


@pytest.mark.parametrize(
    "files",
    [
        {"m.csv": "audio\nr2.flac\nr3.flac\n"},
        {"m.json": json_lines({"audio_filepath": f"r{n}.flac", "text": ""} for n in (2, 3))},
        {"wav.scp": "r2 r2.flac\nr3 r3.flac\n"},
        {"r2.txt": "one"},
    ],
    ids=" ".join,
)
def test_layouts_need_no_text(tmp_path, files):
    write_files(tmp_path, files | {name: FILES[name] for name in ("r2.flac", "r3.flac")})
    speech = sf.utterances(tmp_path, transcripts=False)
    assert [(one["utterance_id"], one["transcript"]) for one in speech] == [("r2", ""), ("r3", "")]


def test_nameless_clips_without_text_still_split():
    speech = sf.utterances([{"audio": FILES["r3.flac"]}] * 30, transcripts=False)
    assert min(map(len, speech.split(train=1, val=1).values())) > 5


def test_a_crop_is_the_stretch_that_explain_names_and_is_fresh_in_each_pass(recordings):
    cropped, starts = recordings.crop(1), [set() for _ in SOUNDS]
    assert cropped.hours * 3600 == pytest.approx(5.4)
    for sample, start, found in crops(sf.Loader(cropped, 6, fields=FIELDS), 20):
        np.testing.assert_array_equal(found, SOUNDS[sample][160 * start :][:16_000])
        assert len(found) == min(16_000, len(SOUNDS[sample]))
        starts[sample].add(start)
    assert (starts[2], starts[3], starts[5]) == ({0}, {0}, {0, 1})
    assert min(starts[0]) < 2000 < 5000 < max(starts[0])


def test_a_crop_of_a_segment_stays_inside_it(folder):
    rows = [{"audio": str(folder / "r0.flac"), "start": 20, "end": 21.5}]
    loader = sf.Loader(sf.utterances(rows, transcripts=False).crop(1), 1, fields=FIELDS)
    for _, start, found in crops(loader, 8):
        assert 2000 <= start <= 2050
        np.testing.assert_array_equal(found, SOUNDS[0][160 * start :][:16_000])


@pytest.mark.parametrize("features", ["whisper", "kaldi"])
def test_features_are_those_of_the_crop_alone(folder, features):
    options = {"transcripts": False, "features": features}
    loader = sf.Loader(sf.utterances(folder, **options).crop(2), 6, fields=FIELDS)
    for sample, start, found in crops(loader, 1):
        alone = [{"audio": encoded(SOUNDS[sample][160 * start :][:32_000])}]
        np.testing.assert_array_equal(found, sf.utterances(alone, **options)[0]["mel"])


@pytest.mark.parametrize("speed", [0.9, 1.13])
def test_a_crop_has_its_length_at_any_speed(recordings, speed):
    loader = sf.Loader(recordings.crop(1).augment(speeds=[speed]), 6, fields=FIELDS)
    for sample, start, found in crops(loader, 2):
        expected = soxr.resample(SOUNDS[sample][160 * start :][:20_000], 16_000 * speed, 16_000)
        assert len(found) == min(16_000, len(expected))
        np.testing.assert_allclose(found[:-500], expected[: len(found) - 500], atol=1e-4)


def test_parts_are_the_same_before_and_after_cropping(recordings):
    before = recordings.where("duration > 1").split(a=1, b=1)["a"].crop(1)
    after = recordings.crop(1).where("duration > 1").split(a=1, b=1)["a"]
    sf.Loader(after, 1).load_state_dict(sf.Loader(before, 1).state_dict())
    with pytest.raises(sf.StateError, match="crop"):
        sf.Loader(recordings.crop(2), 1).load_state_dict(
            sf.Loader(recordings.crop(1), 1).state_dict()
        )


def test_a_run_resumed_at_another_world_size_gives_the_same_crops(recordings):
    def run(data, world_size, steps, state=None):
        found = []
        for rank in range(world_size):
            loader = sf.Loader(data, 1, rank=rank, world_size=world_size)
            if state:
                loader.load_state_dict(state)
            found += [
                batch["audio"].tobytes() for batch in itertools.islice(loader.stream(), steps)
            ]
        return found, loader.state_dict()

    cropped = recordings.crop(0.3)
    before, state = run(cropped, 2, 3)
    after, _ = run(pickle.loads(pickle.dumps(cropped)), 3, 2, state)
    assert sorted(before + after) == sorted(run(cropped.map(lambda one, rng: one), 1, 12)[0])


@pytest.mark.parametrize("name", ["r0.flac", "all.tar"])
def test_a_server_sends_little_more_than_the_crop(name):
    pytest.importorskip("obstore")
    sound = np.tile(SOUNDS[0], 5)
    content = encoded(sound, "FLAC")
    with Web() as web:
        web.files = {"/r0.flac": content, "/all.tar": tar_bytes({"r0.flac": content})}
        cropped = sf.utterances(f"{web.url}/{name}", transcripts=False).crop(5)
        loader = sf.Loader(cropped, 1, fields=FIELDS, prefetch=0)
        web.log.clear()
        [(_, start, found)] = crops(loader, 1)
        asked = [re.findall(r"\d+", headers.get("Range", "0 0")) for _, headers in web.log]
    np.testing.assert_array_equal(found, sound[160 * start :][:80_000])
    assert 100_000 < sum(int(last) - int(first) for first, last in asked) < len(content) / 10


def test_short_crops_of_long_remote_recordings_are_not_told_to_shuffle_locally():
    pytest.importorskip("obstore")
    with Web() as web:
        web.files = {"/all.tar": tar_bytes({"r0.flac": encoded(np.tile(SOUNDS[0], 5), "FLAC")})}
        cropped = sf.utterances(f"{web.url}/all.tar", transcripts=False).crop(1)
        assert sf.Loader(cropped, 1, prefetch=0).batch(0)["audio"].shape == (1, 16_000)


def test_stored_mels_without_transcripts_are_refused_as_such(tmp_path):
    for path in write_corpus(tmp_path, clips([10, 20])), tmp_path:
        with pytest.raises(sf.DataError, match="seem to be stored mels"):
            sf.utterances(path, transcripts=False)


def test_what_cannot_be_cropped_is_refused(tmp_path, folder, recordings):
    said = sf.utterances(write_files(tmp_path, {"a.flac": FILES["r2.flac"], "a.txt": "one"}))
    alone = tmp_path / "a.flac"
    (tmp_path / "mels").mkdir()
    stored = sf.utterances(write_corpus(tmp_path / "mels", clips([200])))
    for cause, attempt in {
        "stored mels": lambda: stored.crop(1),
        "transcripts=False": lambda: said.crop(1),
        "tokenizer": lambda: sf.utterances(folder, transcripts=False, tokenizer=lambda t, _: [1]),
        "at least one": lambda: recordings.crop(0.001),
        "which is 100": lambda: sf.utterances(alone, transcripts=False, max_frames=100).crop(2),
        "pack": lambda: recordings.crop(1).pack(30),
        "packed": lambda: recordings.pack(80).crop(1),
    }.items():
        with pytest.raises(sf.ConfigError, match=cause):
            attempt()


@pytest.mark.parametrize(("kind", "dtype"), [(int, "i8"), (np.int32, "i8"), (float, "f4")])
def test_a_map_may_return_a_number_as_labels(tmp_path, kind, dtype):
    sides = {f"r{n}.json": json.dumps({"label": n // 3}) for n in range(6)}
    speech = sf.utterances(write_files(tmp_path, FILES | sides), transcripts=False).crop(0.2)
    labelled = speech.map(lambda one, rng: one | {"labels": kind(one["label"])})
    options = {"shuffle": False, "drop_last": False, "fields": "hf"}
    ranks = [sf.Loader(labelled, 1, rank=rank, world_size=4, **options) for rank in range(4)]
    labels = np.concatenate(
        [batch["labels"] for step in zip(*ranks, strict=True) for batch in step]
    )
    assert (labels.tolist(), labels.dtype) == ([0, 0, 0, 1, 1, 1, -100, -100], dtype)
    assert (labelled[0]["labels"], labelled[5]["labels"]) == (0, 1)


@pytest.mark.parametrize("labels", [lambda short: 1 if short else [1], lambda short: np.nan])
def test_labels_that_are_no_numbers_for_all_are_refused(recordings, labels):
    cropped = recordings.crop(1)
    mapped = cropped.map(lambda one, rng: one | {"labels": labels(len(one["audio"]) < 9000)})
    with pytest.raises(sf.ConfigError, match="'labels'"):
        sf.Loader(mapped, 6).batch(0)


@pytest.mark.parametrize("name", ["Whisper", "Wav2Vec2", "SeamlessM4T"])
def test_crops_take_a_feature_extractor(folder, name):
    extractor = getattr(pytest.importorskip("transformers"), f"{name}FeatureExtractor")()
    cropped = sf.utterances(folder / "r0.flac", transcripts=False, processor=extractor).crop(2)
    loader = sf.Loader(cropped, 1, fields="hf")
    crop = SOUNDS[0][160 * loader.explain(0)[0].offset :][:32_000]
    expected, batch = extractor(crop, sampling_rate=16_000), loader.batch(0)
    assert batch.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_allclose(batch[key], values, atol=2e-3)
