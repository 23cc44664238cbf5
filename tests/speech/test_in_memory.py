"""Utterances from datasets, tables and lists, beside the same rows as files."""

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import shardfeed as sf
from support.audio_corpora import assert_gives, audio_table, encoded, noise
from support.prepare import write_files
from support.speech import assert_holds, clips, manifest_rows, write_tar

SOUNDS = {name: noise(0.1 + n / 10, n) for n, name in enumerate("abcd")}
FILES = {f"{name}.wav": encoded(samples) for name, samples in SOUNDS.items()}
TABLE = audio_table(FILES, [name.upper() for name in SOUNDS], speaker=[1, 2, 1, 2])


def expected(names="abcd"):
    return [(name, name.upper(), SOUNDS[name]) for name in names]


def rows(audio):
    return [{"audio": audio(name), "text": name.upper(), "id": name} for name in SOUNDS]


@pytest.mark.parametrize(
    "audio",
    [
        lambda name: f"{name}.wav",
        lambda name: {"path": f"{name}.wav"},
        lambda name: {"path": f"{name}.wav", "bytes": None},
        lambda name: {"path": None, "bytes": FILES[f"{name}.wav"]},
        lambda name: FILES[f"{name}.wav"],
        lambda name: {"array": SOUNDS[name], "sampling_rate": 16_000},
        lambda name: {"array": SOUNDS[name].tolist(), "sampling_rate": 16_000, "path": "gone.mp3"},
    ],
)
def test_a_list_of_dicts(tmp_path, monkeypatch, audio):
    monkeypatch.chdir(write_files(tmp_path / "work", FILES))
    assert_gives(sf.utterances(rows(audio)), expected())


@pytest.mark.parametrize(
    "audio",
    [
        lambda name: SOUNDS[name],
        lambda name: {"array": SOUNDS[name]},
        lambda name: {"array": [1, 2], "sampling_rate": 16_000},
        lambda name: {"array": [[0.1], [0.2]], "sampling_rate": 16_000},
    ],
)
def test_samples_of_an_unknown_rate_scale_or_layout_are_refused(audio):
    with pytest.raises(sf.DataError, match="sampling_rate"):
        sf.utterances(rows(audio))


def test_a_run_goes_on_between_a_table_and_its_file(tmp_path):
    parquet.write_table(TABLE, tmp_path / "a.parquet")
    loader = sf.Loader(sf.utterances(TABLE), 2, seed=1)
    batches = iter(loader)
    next(batches)
    resumed = sf.Loader(sf.utterances(tmp_path / "a.parquet"), 2, seed=1)
    resumed.load_state_dict(loader.state_dict())
    np.testing.assert_array_equal(next(iter(resumed))["audio"], next(batches)["audio"])


@pytest.mark.filterwarnings("ignore")
def test_datasets_with_an_audio_column(tmp_path):
    datasets = pytest.importorskip("datasets", "4")
    data = datasets.Dataset(TABLE).cast_column("audio", datasets.Audio(sampling_rate=8000))
    assert_gives(sf.utterances(data.select([3, 0, 2])), expected("dac"))
    datasets.DatasetDict(train=data.select([0, 1]), test=data.select([2])).save_to_disk(tmp_path)
    saved = datasets.load_from_disk(tmp_path)
    assert_gives(sf.utterances(saved), expected("ab"))
    assert_gives(sf.utterances(saved, split="test"), expected("c"))
    assert_gives(sf.utterances(saved, split="all").where("speaker == 1"), expected("ac"))

    paths = [str(write_files(tmp_path / "loose", FILES) / name) for name in FILES]
    named = datasets.Dataset(pa.table({"audio": paths, "sentence": TABLE["text"]}))
    assert_gives(sf.utterances(named.cast_column("audio", datasets.Audio())), expected())


def test_a_manifest_of_stored_mels(tmp_path):
    some = clips([5, 6, 7])
    assert_holds(manifest_rows(some, write_tar(tmp_path / "a.tar", some)), some)


def test_prepare_stores_the_features_of_rows_in_memory(tmp_path):
    sf.prepare.speech(TABLE, out=tmp_path / "out", features="whisper")
    live = sf.utterances(TABLE, features="whisper")
    for stored, item in zip(sf.utterances(tmp_path / "out"), live, strict=True):
        assert stored["transcript"] == item["transcript"]
        np.testing.assert_allclose(stored["mel"], item["mel"], atol=0.005)
