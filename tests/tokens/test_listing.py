"""Listings, and the cached catalog that spares a second start its looks."""

import os
import pickle
import shutil
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import shardfeed as sf
from shardfeed.datasets.tokens.opening import write_listing
from shardfeed.formats.tokens import listing, surveying
from shardfeed.storage import indexes
from shardfeed.storage.local import LocalStore
from support.containers import write_arrow, write_parquet
from support.token_reference import documents_of
from support.tokens import joined, random_documents, write_bin, write_datatrove, write_megatron

GOLDEN = Path(__file__).parents[1] / "golden" / "listing"
DOCUMENTS = [one.tolist() for one in random_documents(9, 12, eos=120)]


def write_every_kind(folder):
    (folder / "more").mkdir(parents=True)
    masks = [np.arange(len(one)) % 3 > 0 for one in DOCUMENTS]
    columns = {"input_ids": DOCUMENTS, "completion_mask": [m.astype("i1") for m in masks]}
    write_bin(folder / "b.ds.loss", joined(masks), "uint8")
    return [
        write_megatron(folder / "a", DOCUMENTS),
        write_datatrove(folder / "b.ds", DOCUMENTS),
        write_bin(folder / "c.bin", joined(DOCUMENTS)),
        write_arrow(folder / "more/d.arrow", columns),
        write_parquet(folder / "more/e.parquet", columns),
    ]


def run(corpus):
    """All that a run shows: its batches in each view, and its states."""
    loaders = [
        sf.Loader(view(8, **accepted), 1, fields="packed", shuffle="local")
        for view, accepted in (
            (corpus.windows, {"drop_tails": True}),
            (corpus.pack, {"too_long": "skip"}),
        )
    ]
    return [
        ([batch["targets"].tolist() for batch in loader], loader.state_dict()) for loader in loaders
    ]


@pytest.fixture
def listed(tmp_path):
    """A corpus, and its listing."""
    corpus = sf.tokens(write_every_kind(tmp_path / "data"), eos=120, mask=True)
    return corpus, Path(write_listing(corpus, tmp_path / "data/corpus.listing"))


@pytest.fixture
def calls(monkeypatch):
    """How often Python asks a disk about each file, by (method, name)."""
    counts = Counter()

    def count(method):
        call = getattr(LocalStore, method)

        def counted(store, target, *rest):
            counts[method, os.path.basename(str(target))] += 1
            return call(store, target, *rest)

        monkeypatch.setattr(LocalStore, method, counted)

    count("stat"), count("read")
    return counts


@pytest.mark.parametrize("in_memory", [0, 1 << 20])
def test_a_listing_gives_the_same_run_wherever_it_is_copied(
    tmp_path, listed, monkeypatch, in_memory
):
    monkeypatch.setattr(listing, "_LARGEST_IN_MEMORY", in_memory)
    expected = run(listed[0])
    shutil.copytree(tmp_path / "data", tmp_path / "copy", copy_function=shutil.copyfile)
    shutil.rmtree(tmp_path / "data")
    corpus = pickle.loads(pickle.dumps(sf.tokens(tmp_path / "copy/corpus.listing")))
    assert run(corpus) == expected
    assert documents_of(corpus) == DOCUMENTS * 5


def test_a_listing_serves_from_a_bucket(tmp_path, listed, s3):
    url, options = s3.upload(tmp_path / "data"), s3.options()
    corpus = sf.tokens(f"{url}/corpus.listing", storage_options=options)
    write_listing(corpus, f"{url}/lists/again.listing", options)
    assert run(sf.tokens(f"{url}/lists/again.listing", storage_options=options)) == run(listed[0])
    write_listing(corpus, tmp_path / "far.listing")
    assert run(sf.tokens(tmp_path / "far.listing", storage_options=options)) == run(listed[0])
    with pytest.raises(sf.ConfigError, match="beside the data"):
        write_listing(listed[0], f"{url}/local.listing", options)


def test_no_shard_is_touched_until_it_is_read(listed, calls):
    loader = sf.Loader(sf.tokens(listed[1]).windows(4, drop_tails=True), 1, shuffle=False)
    loader.state_dict()
    assert {name for _, name in calls} == {"corpus.listing"}
    loader.batch(0)
    assert {name for _, name in calls} == {"corpus.listing", "a.bin"}


def test_a_listing_uses_the_indexes_of_its_files(listed, calls):
    corpus, path = listed
    with indexes.publishing():
        samples = len(corpus.pack(8, too_long="skip"))
    for _ in ("cached", "published"):
        calls.clear()
        assert len(sf.tokens(path).pack(8, too_long="skip")) == samples
        assert all(name.endswith((".listing", ".index")) for _, name in calls)
        assert ("read", "b.ds.index") not in calls
        indexes.clear_cached()


@pytest.mark.parametrize("name", ["a.bin", "a.idx", "b.ds.loss", "more/d.arrow", "more/e.parquet"])
def test_a_file_that_changed_or_went_is_an_error_on_first_use(listed, name):
    path = listed[1].parent / name
    content = path.read_bytes()
    path.write_bytes(content[:20] + bytes([content[20] ^ 1]) + content[21:])
    corpus = sf.tokens(listed[1])
    with pytest.raises(sf.DataError, match=rf"{name} has changed since .*corpus\.listing"):
        run(corpus)
    path.unlink()
    with pytest.raises(sf.DataError, match=rf"{name}, which .* does not exist"):
        run(corpus)
    path.write_bytes(content)
    assert documents_of(sf.tokens(listed[1])) == DOCUMENTS * 5


@pytest.mark.parametrize("name", ["train_2.bin", "extra.npy", "train_1.mask"])
def test_a_shard_or_a_mask_that_was_added_after_the_listing_is_an_error(tmp_path, name, calls):
    for old in ("train_0.bin", "train_1.bin", "train_9.bin"):
        write_bin(tmp_path / old, [5, 6, 7])
    path = write_listing(sf.tokens(tmp_path / "train_{0..1}.bin"), tmp_path / "a.listing")
    for harmless in ("val_0.bin", "README.md", ".hidden.bin"):
        write_bin(tmp_path / harmless, [5, 6, 7])
    calls.clear()
    assert len(sf.tokens(path).shards) == 2
    assert {name for _, name in calls} == {"a.listing"}
    write_bin(tmp_path / name, [5, 6, 7])
    with pytest.raises(sf.DataError, match=f"{name}.*write the listing again"):
        sf.tokens(path)


def test_a_flipped_bit_in_a_listing_is_refused_or_harmless(listed):
    corpus, path = listed
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    expected = sf.Loader(corpus.windows(8, drop_tails=True), 32).batch(0)["targets"].tolist()
    for at in rng.integers(0, len(whole), 100):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << rng.integers(8)]) + whole[at + 1 :])
        try:
            damaged = sf.tokens(path)
        except sf.DataError:
            continue
        assert (
            sf.Loader(damaged.windows(8, drop_tails=True), 32).batch(0)["targets"].tolist()
            == expected
        )


def test_arguments_that_contradict_a_listing_are_refused(tmp_path, listed):
    corpus, path = listed
    assert sf.tokens(path, mask=True, bos=9)._stream.separator == (9, 0)
    for arguments in ({"dtype": "uint32"}, {"mask": False}, {"column": "ids"}, {"split": "val"}):
        with pytest.raises(sf.ConfigError, match=r"[Ww]rite (the|a) listing"):
            sf.tokens(path, **arguments)
    with pytest.raises(sf.ConfigError, match="Open it alone"):
        sf.tokens([path, tmp_path / "data/c.bin"])
    with pytest.raises(sf.ConfigError, match="whole corpus"):
        write_listing(corpus.split(a=1, b=1)["a"], tmp_path / "a.listing")
    with pytest.raises(sf.ConfigError, match="is no listing"):
        write_listing(corpus, tmp_path / "data/c.bin")
    assert sf.tokens(path.rename(path.with_name("any name"))).num_tokens == corpus.num_tokens


def test_a_pattern_means_a_listing_only_if_it_matches_nothing_else(tmp_path, listed):
    assert sf.tokens(tmp_path / "data/*.listing").num_tokens == listed[0].num_tokens
    assert [Path(one.path).name for one in sf.tokens(tmp_path / "data/c*").shards] == ["c.bin"]
    shutil.copy(listed[1], tmp_path / "data/other.listing")
    with pytest.raises(sf.ConfigError, match="Open it alone"):
        sf.tokens(tmp_path / "data/*.listing")


def test_a_link_to_a_listing_finds_the_files_beside_either(tmp_path, listed):
    (tmp_path / "latest.listing").symlink_to(listed[1])
    listed[1].with_name("link.listing").symlink_to(shutil.copy(listed[1], tmp_path / "blob"))
    for link in ("latest.listing", "data/link.listing"):
        assert documents_of(sf.tokens(tmp_path / link)) == DOCUMENTS * 5


def test_a_link_to_a_listings_folder_finds_the_files_beside_that_folder(tmp_path):
    (tmp_path / "real/lists").mkdir(parents=True)
    corpus = sf.tokens(write_bin(tmp_path / "real/a.bin", [5, 6, 7]))
    write_listing(corpus, tmp_path / "real/lists/a.listing")
    (tmp_path / "lists").symlink_to(tmp_path / "real/lists")
    assert sf.tokens(tmp_path / "lists/a.listing", eos=7).document(0).tolist() == [5, 6, 7]


def test_a_doubt_that_a_listing_recorded_is_settled_as_for_its_files(tmp_path):
    zeros = write_bin(tmp_path / "a.bin", np.zeros(5000))
    new = Path(write_listing(sf.tokens(zeros, dtype="uint16"), tmp_path / "new.listing"))
    with zipfile.ZipFile(new) as source, zipfile.ZipFile(tmp_path / "old.listing", "w") as old:
        for name in source.namelist():
            content = source.read(name).replace(b'"options": ["<u2"', b'"options": [null')
            old.writestr(name, content.replace(b'"doubts": {}', b'"doubts": {"Zeros.": [0]}'))
    with pytest.warns(UserWarning, match="again"), pytest.raises(sf.DataError, match="dtype="):
        sf.tokens(old.filename)
    with pytest.warns(UserWarning, match="Write the listing again"):
        corpus = sf.tokens(old.filename, dtype="uint16")
    assert corpus._stream.identity == sf.tokens(new)._stream.identity


def test_a_folder_that_has_not_changed_since_its_listing_is_not_listed(tmp_path, monkeypatch):
    (folder := tmp_path / "data").mkdir()
    monkeypatch.setattr(listing, "_SETTLED", 0)
    corpus = sf.tokens(write_bin(folder / "a.bin", [5, 6, 7]))
    path, changed = write_listing(corpus, tmp_path / "a.listing"), folder.stat().st_ctime_ns
    with monkeypatch.context() as patch:
        patch.setattr(listing, "_unlisted", None)
        assert sf.tokens(path).num_tokens == 3
    while folder.stat().st_ctime_ns == changed:  # the clock's tick may be coarse
        write_bin(folder / "new", [5, 6, 7]).rename(folder / "b.bin")
    with pytest.raises(sf.DataError, match=r"b\.bin was added"):
        sf.tokens(path)


def test_a_later_version_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.listing", "w") as archive:
        archive.writestr("listing.json", '{"version": 2}')
    with pytest.raises(sf.DataError, match="upgrade"):
        sf.tokens(tmp_path / "a.listing")


def test_the_golden_listing_opens_as_its_files_do():
    names = ["a.bin", "b.ds", "c.bin", "more/d.arrow", "more/e.parquet"]
    corpus = sf.tokens(GOLDEN / "corpus.listing")
    assert documents_of(corpus)[0] == documents_of(corpus)[36]
    assert corpus._stream.identity["content"] == "86c6b46f49e348aca643c0bf71091919"
    files = sf.tokens([GOLDEN / name for name in names], eos=120, mask=True)
    assert [batches for batches, _ in run(corpus)] == [batches for batches, _ in run(files)]
    state = sf.Loader(files.blocks(1), 1).state_dict()
    sf.Loader(corpus.blocks(1), 1).load_state_dict(state)


@pytest.fixture
def many(tmp_path, monkeypatch):
    monkeypatch.setattr(surveying, "_WORTH_CACHING", 3)
    monkeypatch.setattr(surveying, "_FILES_AT_ONCE", 2)
    for number in range(5):
        write_datatrove(tmp_path / f"{number}.ds", DOCUMENTS[number:])
    return tmp_path


def test_a_second_start_takes_one_stat_a_file_at_most_and_no_look(many, calls):
    expected = run(sf.tokens(many))
    calls.clear()
    corpus = sf.tokens(many)
    sf.Loader(corpus.windows(8, drop_tails=True), 4).state_dict()
    own = {call: count for call, count in calls.items() if ".ds" in call[1]}
    assert {method for method, _ in own} == {"stat"}
    assert set(own.values()) == {1}
    assert run(corpus) == expected


def test_a_second_start_sees_new_side_files(many):
    tokens = sf.tokens(many).shards[2].num_tokens
    write_bin(many / "2.ds.loss", np.zeros(tokens), "uint8")
    for _ in range(2):
        with pytest.raises(sf.ConfigError, match=r"2\.ds has a loss mask"):
            sf.tokens(many)


def test_windows_need_no_cache(many, monkeypatch):
    monkeypatch.setenv("SHARDFEED_CACHE", str(many / "0.ds" / "below a file"))
    assert (
        sf.tokens(many).windows(4, drop_tails=True)[0]["input_ids"].tolist()
        == joined(DOCUMENTS)[:4].tolist()
    )
