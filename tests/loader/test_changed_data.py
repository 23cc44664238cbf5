"""What a resume notices of its data, what `changed=` accepts, and what the errors advise."""

import json

import numpy as np
import pytest

import shardfeed as sf
from support.containers import write_parquet
from support.loader import as_version_2, ranks, streamed
from support.prepare import audio_bytes, byte_level_tokenizer, loose_corpus, tone, write_texts
from support.speech import byte_tokenizer
from support.tokens import write_bin

pytestmark = pytest.mark.filterwarnings("ignore:.*documents as too long", "ignore:.*drops")


def saved(data):
    """A state, and the samples that follow it."""
    [loader] = ranks(data, 1, 2)
    streamed([loader], 1)
    return json.loads(json.dumps(loader.state_dict())), streamed([loader], 3)


def after(state, data, **options):
    [loader] = ranks(data, 1, 2)
    loader.load_state_dict(state, **options)
    return streamed([loader], 3)


def assert_needs_changed(stored, data, fact):
    state, expected = stored
    for remix in (False, True):
        with pytest.raises(sf.StateError, match=rf"{fact} was.*changed=\['default'\]"):
            after(state, data, remix=remix)
    assert after(state, data, changed=["default"]) == expected
    assert after(as_version_2(state), data) == expected  # which does not know


@pytest.fixture
def table(tmp_path):
    """Documents of 2 to 7 tokens, and one of 12, with two masks."""
    ids = [[10 + n] * (12 if n == 9 else 2 + n % 6) for n in range(60)]
    columns = {"input_ids": ids, "n": range(60)}
    columns["loss_mask"] = [[0, *[1] * (len(row) - 1)] for row in ids]
    columns["last"] = [[*[0] * (len(row) - 1), 1] for row in ids]
    write_parquet(tmp_path / "a.parquet", columns, rows=60)
    return lambda mask="loss_mask": sf.tokens(tmp_path / "a.parquet", mask=mask)


@pytest.mark.parametrize("mask", [False, "last"])
def test_another_mask(table, mask):
    assert_needs_changed(saved(table().rows(12)), table(mask).rows(12), "mask")


def test_another_mask_in_an_extension(table):
    old, new = (table().rows(12).extended(table(m).rows(12)) for m in ("loss_mask", "last"))
    assert_needs_changed(saved(old), new, "mask")


def test_another_separator(tmp_path):
    path = write_bin(tmp_path / "a.bin", np.arange(1025) % 50)
    old, new = (sf.tokens(path, dtype="uint16", eos=eos).windows(8) for eos in (3, 4))
    assert_needs_changed(saved(old), new, "separator")


def test_an_edit_that_only_the_checksums_of_prepare_show(tmp_path):
    byte_level_tokenizer().save(tokenizer := str(tmp_path / "tokenizer.json"))
    for word in ("cat", "dog"):
        texts = [f"{word if 100 < n < 110 else 'the'} number {n:04}" for n in range(1000)]
        write_texts(path := tmp_path / f"{word}.jsonl", texts)
        sf.prepare.text(path, tokenizer=tokenizer, out=tmp_path / word, workers=1)
    old, new = (sf.tokens(tmp_path / word).windows(64) for word in ("cat", "dog"))
    assert_needs_changed(saved(old), new, "checksums")


@pytest.mark.parametrize(
    ("settings", "fact"),
    [
        ({"tokenizer": lambda text, language: [*text.upper().encode()]}, "tokenizer"),
        ({"features": "nemo"}, "features"),
        ({"normalize": "none"}, "normalize"),
    ],
)
def test_other_settings_of_speech(tmp_path, settings, fact):
    first = {"tokenizer": byte_tokenizer, "features": "whisper"}
    state, expected = saved(sf.utterances(loose_corpus(tmp_path, 4), **first))
    other = sf.utterances(tmp_path, **first | settings)
    with pytest.raises(sf.StateError, match=rf"{fact} was.*changed="):
        after(state, other)
    assert after(state, other, changed=["default"]) == expected


def test_replaced_audio(tmp_path):
    stored = saved(sf.utterances(loose_corpus(tmp_path, 4)))
    for clip in tmp_path.glob("*.wav"):
        clip.write_bytes(audio_bytes(tone(999)))
    assert_needs_changed(stored, sf.utterances(tmp_path), "audio")


def test_what_one_side_does_not_know_is_no_mismatch(tmp_path):
    path = write_bin(tmp_path / "a.bin", np.arange(1025) % 50)
    views = [sf.tokens(path, dtype="uint16", eos=eos).windows(8) for eos in (3, None)]
    for old, new in (views, views[::-1]):
        state, expected = saved(old)
        assert after(state, new) == expected


@pytest.mark.parametrize("convert", [dict, as_version_2])
@pytest.mark.parametrize("view", ["pack", "rows"])
def test_changed_never_accepts_samples_of_other_documents(table, convert, view):
    old, new = (getattr(table().where(f"n != {n}"), view)(16) for n in (1, 55))
    assert len(old) == len(new)
    with pytest.raises(sf.StateError, match="changed= cannot accept"):
        after(convert(saved(old)[0]), new, changed=["default"])


def test_changed_accepts_other_ids_in_the_same_packing_and_no_other_lengths(tmp_path):
    def packed(name, lengths, token):
        write_parquet(tmp_path / name, {"input_ids": [[token] * n for n in lengths]}, rows=999)
        return sf.tokens(tmp_path / name).pack(8)

    lengths = [3, 5] * 200
    state, expected = saved(packed("old.parquet", lengths, 7))
    assert after(state, packed("ids.parquet", lengths, 9), changed=["default"]) == expected
    swapped = packed("swapped.parquet", [3, 3, 5, 5, *lengths[4:]], 7)
    with pytest.raises(sf.StateError, match=r"packing was.*changed= cannot accept"):
        after(state, swapped, changed=["default"])


@pytest.mark.parametrize(("view", "too_long"), [("pack", "split"), ("rows", "truncate")])
def test_an_older_state_is_told_how_to_go_on_now_that_its_mask_is_used(table, view, too_long):
    state, expected = saved(getattr(table(False), view)(8))
    state = as_version_2(state)
    with pytest.raises(sf.StateError, match=f'Pass too_long="{too_long}" to {view}.*CHANGELOG'):
        after(state, getattr(table(), view)(8))
    assert after(state, getattr(table(), view)(8, too_long=too_long)) == expected


def test_an_older_state_whose_data_now_has_other_samples_can_begin_it_again(table):
    state = as_version_2(saved(table().where("n < 40").rows(12))[0])
    with pytest.raises(sf.StateError, match=r"new name.*remix=True.*CHANGELOG"):
        after(state, table().rows(12))
    renamed = sf.mix({"corrected": table().rows(12)})
    assert after(state, renamed, remix=True) == streamed(ranks(renamed, 1, 2), 3)


def test_a_new_dataset_is_not_taken_for_a_renamed_one_by_its_length_alone():
    def mix(name, version):
        return sf.mix({name: sf.dataset([{"x": 1}] * 9, version=version)})

    for version in "", "2026":
        old, new = (sf.Loader(mix(name, version), 2) for name in ("old", "new"))
        old.skip(1)
        if version:
            with pytest.raises(sf.StateError, match="is the data of 'old'"):
                new.load_state_dict(old.state_dict(), remix=True)
        else:
            new.load_state_dict(old.state_dict(), remix=True)
            assert new.position == 2
