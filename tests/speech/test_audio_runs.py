"""What a run over audio tells of itself, and audio together with the loader's other features."""

import itertools
import pickle
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import shardfeed as sf
from support.audio import encoded, of_unknown_length, speechlike, write_audio_corpus, write_rows
from support.speech import clips, write_corpus


def test_explain_gives_the_start_of_a_segment(tmp_path):
    (tmp_path / "a.wav").write_bytes(encoded(speechlike(3)))
    rows = [{"audio_filepath": "a.wav", "text": "x", **times} for times in ({}, {"offset": 1.23})]
    speech = sf.utterances(write_rows(tmp_path / "m.jsonl", rows))
    pieces = sf.Loader(speech, 2, shuffle=False).explain(0)
    assert [(piece.offset, piece.length) for piece in pieces] == [(0, 300), (123, 177)]


@pytest.mark.filterwarnings("ignore:.*'u0*1'")
@pytest.mark.parametrize("form", ["stored", "whisper", None])
def test_stats_count_no_frames_of_bad_and_filler_rows(tmp_path, form):
    if form == "stored":
        some = clips([10, 20, 30])
        some[1].mel[0, 0] = np.nan
        speech = sf.utterances(write_corpus(tmp_path, some))
    else:
        corpus = write_audio_corpus(tmp_path, [0.1, 0.2, 0.3], durations=True)
        (tmp_path / "u1.flac").write_bytes(b"junk")
        speech = sf.utterances(corpus.manifest, features=form)
    options = {"shuffle": False, "skip_bad": True, "world_size": 2}
    loaders = [sf.Loader(speech, 2, rank=rank, **options) for rank in range(2)]
    rows = sum(len(batch["languages"]) for loader in loaders for batch in loader)
    assert (rows, sum(loader.stats()["frames"] for loader in loaders)) == (4, 40)


def test_a_manifest_s_own_names_are_fields_and_a_map_sees_the_path(tmp_path):
    speech = sf.utterances(write_audio_corpus(tmp_path, [0.1, 0.2]).manifest)
    named = speech.map(lambda sample, rng: sample | {"kind": sample["audio_filepath"][-4:]})
    assert sf.Loader(named, 2, shuffle=False, fields=("audio_filepath", "text", "lang")).batch(
        0
    ) == {
        "audio_filepath": ["u0.flac", "u1.flac"],
        "text": ["clip 0", "clip 1"],
        "lang": ["en", "en"],
        "kind": ["flac", "flac"],
    }


def test_a_condition_spells_a_column_with_spaces_by_underscores(tmp_path):
    write_audio_corpus(tmp_path, [0.1, 0.2])
    (tmp_path / "m.csv").write_text("audio,text,Up Votes\nu0.flac,a,1\nu1.flac,b,3\n")
    [kept] = sf.utterances(tmp_path / "m.csv").where("up_votes > 2")
    assert kept["transcript"] == "b"


def test_an_empty_cell_has_no_value(tmp_path):
    write_audio_corpus(tmp_path, [0.1])
    (tmp_path / "m.csv").write_text("audio,text,who\nu0.flac,a,x\nu0.flac,b,\nu0.flac,c,y\n")
    speech = sf.utterances(tmp_path / "m.csv", columns={"offset": ""})
    for condition, kept in {"who != 'x'": ["c"], "who is None": ["b"]}.items():
        assert [item["transcript"] for item in speech.where(condition)] == kept


def test_a_clip_that_its_encoder_lengthened_is_still_known_as_cut_already(tmp_path):
    write_audio_corpus(tmp_path, [0.6])
    (tmp_path / "m.csv").write_text("audio,text,start,end\nu0.flac,a,100,100.5\n")
    assert len(sf.utterances(tmp_path / "m.csv")[0]["audio"]) == 9600


def test_a_table_of_decoded_samples_is_read(tmp_path):
    table = pa.table({"audio": [{"array": [0.1] * 800, "sampling_rate": 16_000}], "text": ["a"]})
    parquet.write_table(table, tmp_path / "a.parquet")
    np.testing.assert_allclose(sf.utterances(tmp_path / "a.parquet")[0]["audio"], [0.1] * 800, 1e-6)


def test_a_file_that_cannot_be_measured_is_not_called_too_long(tmp_path):
    corpus = write_audio_corpus(tmp_path, [4])
    path = tmp_path / "u0.flac"
    path.write_bytes(of_unknown_length(path.read_bytes())[:50_000])
    with pytest.warns(UserWarning, match="cannot be decoded"):
        speech = sf.utterances(corpus.manifest)
    with pytest.raises(sf.DataError, match=r"cannot be decoded|cut short"):
        speech[0]


def test_dates_are_no_segment(tmp_path):
    write_audio_corpus(tmp_path, [0.1])
    (tmp_path / "m.csv").write_text("audio,text,start,duration\nu0.flac,a,2021-03-04 10:00,0.1\n")
    assert len(sf.utterances(tmp_path / "m.csv")[0]["audio"]) == 1600


def test_a_language_that_only_later_records_give_is_read(tmp_path):
    write_audio_corpus(tmp_path, [0.1])
    row = {"audio_filepath": "u0.flac", "text": "x", "duration": 0.1}
    rows = [row] * 100 + [row | {"lang": "de"}, row | {"language": "fr"}]
    parts = sf.utterances(write_rows(tmp_path / "m.jsonl", rows), language="en").by("language")
    assert {name: len(part) for name, part in parts.items()} == {"de": 1, "en": 100, "fr": 1}


def test_noise_is_drawn_from_within_a_file_whose_duration_is_overstated(tmp_path):
    speech = sf.utterances(write_audio_corpus(tmp_path / "speech", [0.1] * 16).manifest)
    noise = write_audio_corpus(tmp_path / "noise", [0.5])
    listed = write_rows(tmp_path / "noise/m.jsonl", [noise.rows[0] | {"duration": 1.5}])
    stated, true = (
        sf.Loader(speech.augment(noise=m), 16).batch(0) for m in (listed, noise.manifest)
    )
    assert np.array_equal(stated["audio"], true["audio"])


def test_held_out_noise_is_not_trained_on(tmp_path):
    speech = sf.utterances(write_audio_corpus(tmp_path / "speech", [0.1]).manifest)
    street, test = (
        write_audio_corpus(tmp_path / "noise" / name, [0.5]) for name in ("street", "test")
    )
    with pytest.raises(sf.ConfigError, match="give noise="):
        speech.augment(noise=[street.manifest, test.manifest])
    assert len(speech.augment(noise=street.manifest)[0]["audio"]) == 1600


def test_a_filtered_and_augmented_run_takes_in_new_audio_at_any_world_size(tmp_path):
    lengths = np.random.default_rng(0).uniform(0.1, 0.6, 40).round(3).tolist()
    old, new = (
        sf.utterances(write_audio_corpus(tmp_path / name, some).manifest, features="whisper")
        for name, some in (("old", lengths[:30]), ("new", lengths[30:]))
    )

    def treated(data):
        return data.where("duration >= 0.2").augment(speeds=(0.9, 1.1), time_masks=1)

    def loader(data, state=None, **options):
        made = sf.Loader(data, frame_budget=150, fields=("speech", "sample_ids"), **options)
        if state:
            made.load_state_dict(state)
        return made

    first = loader(treated(old))
    before = list(itertools.islice(first, 3))
    state, both = first.state_dict(), treated(old.extended(new))
    alone = list(loader(both, state))
    drawn = Counter(int(i) for batch in before + alone for i in batch["sample_ids"])
    assert drawn == Counter(range(sum(seconds >= 0.2 for seconds in lengths)))
    assert all(batch["mel"][:, 0].size <= 150 for batch in alone)

    apart = pickle.loads(pickle.dumps(treated(old).extended(treated(new))))
    ranks = [loader(apart, state, rank=rank, world_size=2) for rank in range(2)]
    shared = [batch for step in zip(*ranks, strict=True) for batch in step]
    for one, other in zip(alone[:-1], shared, strict=False):
        assert np.array_equal(one["mel"], other["mel"])
    assert len(shared) >= len(alone) - 1 > 3
