"""The cache serves no stale data, and shows nobody what the data's own permissions hide."""

import os
import stat

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardfeed as sf
from shardfeed.storage import indexes
from shardfeed.storage.cache import private_folder


def rewrite_keeping_size_and_time(path, write, in_place):
    before, written = path.stat(), path if in_place else path.with_name("new")
    write(written)
    written.replace(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def with_separators(*more):
    """400 documents, and one for each of `more`: a change that no sampled fingerprint shows."""
    ids = np.random.default_rng(0).integers(5, 900, 400_000).astype("<u2")
    ids[[*range(999, len(ids), 1000), *more]] = 2
    return ids


def table_of(first):
    table = pa.table({"input_ids": [list(range(first, first + 9))] * 4})
    return lambda path: pq.write_table(table, path, compression="none")


@pytest.mark.parametrize("in_place", [True, False])
def test_an_index_is_built_again_after_a_rewrite(tmp_path, cache, in_place):
    path = tmp_path / "a.bin"
    with_separators().tofile(path)
    assert sf.tokens(path, eos=2).num_documents == 400
    rewrite_keeping_size_and_time(path, with_separators(123_456).tofile, in_place)
    assert sf.tokens(path, eos=2).num_documents == 401


@pytest.mark.parametrize("in_place", [True, False])
def test_a_published_index_is_not_used_after_a_rewrite_and_can_be_replaced(tmp_path, in_place):
    path = tmp_path / "a.bin"
    with_separators().tofile(path)
    with indexes.publishing():
        assert sf.tokens(path, eos=2).num_documents == 400
    rewrite_keeping_size_and_time(path, with_separators(123_456).tofile, in_place)
    with pytest.warns(UserWarning, match="Publish it again"), indexes.publishing():
        assert sf.tokens(path, eos=2).num_documents == 401
    indexes.clear_cached()
    assert sf.tokens(path, eos=2).num_documents == 401


def test_decoded_data_is_decoded_again_after_a_rewrite(tmp_path):
    def first_id():
        with sf.Loader(sf.tokens(path).pack(9), 1, shuffle=False) as loader:
            return loader.batch(0)["input_ids"][0, 0]

    table_of(10)(path := tmp_path / "a.parquet")
    assert first_id() == 10
    rewrite_keeping_size_and_time(path, table_of(30), in_place=True)
    assert first_id() == 30


def test_nothing_in_the_cache_is_open_to_other_users(tmp_path, cache):
    (cache / "indexes").mkdir(0o755)
    table_of(10)(tmp_path / "a.parquet")
    with sf.Loader(sf.tokens(tmp_path / "a.parquet").pack(9), 1) as loader:
        loader.batch(0)
    modes = {folder.name: stat.S_IMODE(folder.stat().st_mode) for folder in cache.iterdir()}
    assert {"indexes", "data"} <= modes.keys()
    assert set(modes.values()) == {0o700}


def test_users_who_share_a_cache_have_folders_of_their_own(cache, monkeypatch):
    (cache / "indexes").mkdir(0o777)
    monkeypatch.setattr(os, "getuid", lambda: 4321)
    assert private_folder("indexes") == cache / "indexes-4321"
