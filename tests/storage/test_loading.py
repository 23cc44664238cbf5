"""The whole library over a bucket, held to what it does on a disk."""

import itertools
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardfeed as sf
from shardfeed.storage import indexes
from support import speech, tokens
from support.s3 import KEY_ID, SECRET

pytestmark = pytest.mark.filterwarnings("ignore:A full shuffle reads")


@pytest.fixture(scope="module")
def places(s3, tmp_path_factory):
    """One folder of data in every format, on a disk and in a bucket."""
    folder = tmp_path_factory.mktemp("data")
    for name in ("web", "formats", "big"):
        (folder / name).mkdir()
    documents = [tokens.random_documents(400, 200, seed=seed) for seed in range(7)]
    for number in range(3):
        tokens.write_bin(folder / f"web/{number}.bin", tokens.joined(documents[number]))
    tokens.write_megatron(folder / "formats/a", documents[3], "int32")
    tokens.write_datatrove(folder / "formats/b.ds", documents[4])
    tokens.write_dolma(folder / "formats/c.npy", documents[5])
    tokens.write_llmc(folder / "formats/d.bin", tokens.joined(documents[6]))
    tokens.write_counting(folder / "big", [1 << 20] * 4)
    clips = speech.clips(np.arange(90) * 7 % 200 + 5, bands=80, languages=("en", "de"))
    speech.write_corpus(folder / "mel", clips, per_shard=30)
    speech.write_folder(folder / "loose", clips[:12])
    return str(folder), s3.upload(folder)


def open_data(kind, root, options=None, other_root=None):
    def corpus(path, root=root):
        return sf.tokens(f"{root}/{path}", eos=tokens.EOS, storage_options=options)

    def utterances(path):
        tokenizer = speech.byte_tokenizer
        return sf.utterances(f"{root}/{path}", tokenizer=tokenizer, storage_options=options)

    return {
        "windows": lambda: corpus("formats").windows(64),
        "rows": lambda: corpus("formats").rows(64, too_long="truncate"),
        "pack": lambda: corpus("web").pack(128),
        "split": lambda: corpus("web").split(train=9, val=1)["val"].blocks(32),
        "mix": lambda: sf.mix(
            {"web": corpus("web").windows(64), "more": corpus("formats", other_root).pack(64)},
            {"web": 0.7, "more": 0.3},
        ),
        "speech": lambda: sf.mix(utterances("mel/manifest.parquet").by("language"), temperature=5),
        "tars": lambda: utterances("mel/*.tar"),
        "loose": lambda: utterances("loose"),
    }[kind]()


def assert_same(batches, expected):
    for batch, wanted in zip(batches, expected, strict=True):
        assert batch.keys() == wanted.keys()
        for key in batch:
            np.testing.assert_array_equal(batch[key], wanted[key])


def loaders(kind, places, options, **settings):
    """One over the disk and one over the bucket. A mix keeps one source on the disk."""
    is_speech = kind in ("speech", "tars", "loose")
    settings |= {"frame_budget": 600} if is_speech else {"batch_size": 16, "fields": "packed"}
    return [sf.Loader(open_data(kind, root, options, places[0]), **settings) for root in places]


@pytest.mark.parametrize("shuffle", [True, "local"])
@pytest.mark.parametrize(
    "kind", ["windows", "rows", "pack", "split", "mix", "speech", "tars", "loose"]
)
@pytest.mark.filterwarnings("ignore:rows.* truncates")
def test_batches_and_states_equal_those_from_disk(places, s3, kind, shuffle):
    disk, bucket = loaders(kind, places, s3.options(), shuffle=shuffle)
    with disk, bucket:
        for _ in range(2):
            assert_same(bucket, disk)
        assert_same([bucket.batch(1)], [disk.batch(1)])
        for saver, loader in ((disk, bucket), (bucket, disk)):
            list(itertools.islice(saver.stream(), 3))
            loader.load_state_dict(json.loads(json.dumps(saver.state_dict())))
            assert_same(itertools.islice(loader.stream(), 5), itertools.islice(saver.stream(), 5))
        assert bucket.state_dict() == disk.state_dict()


def test_real_files_read_alike(real_data, s3):
    url = s3.upload(real_data / "tokens" / "megatron_openwebtext")
    with (
        sf.Loader(sf.tokens(real_data / "tokens/megatron_openwebtext").pack(1024), 8) as disk,
        sf.Loader(sf.tokens(url, storage_options=s3.options()).pack(1024), 8) as bucket,
    ):
        assert_same(bucket, disk)


def test_a_web_server_gives_the_same_batches(places, web):
    for number in range(3):
        with open(f"{places[0]}/web/{number}.bin", "rb") as file:
            web.files[f"/{number}.bin"] = file.read()
    sources = [f"{web.url}/{{0..2}}.bin", f"{places[0]}/web"]
    assert_same(*(sf.Loader(sf.tokens(path).windows(64), 8, shuffle="local") for path in sources))


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_view_works_in_forked_dataloader_workers(places, s3):
    torch = pytest.importorskip("torch")
    disk, bucket = (open_data("split", root, s3.options()) for root in places)
    settings = {"batch_size": 8, "sampler": range(32)}
    forked = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
    make = torch.utils.data.DataLoader
    assert_same(make(bucket, **settings, **forked), make(disk, **settings))


@pytest.mark.parametrize("world_size", [1, 2, 8])
def test_ranks_with_separate_caches_fetch_only_their_shares(places, proxy, options, world_size):
    data = sf.tokens(f"{places[1]}/big", storage_options=options).windows(512)
    proxy.log.clear()
    for rank in range(world_size):
        indexes.clear_cached_data()
        with sf.Loader(data, 8, shuffle="local", rank=rank, world_size=world_size) as loader:
            assert sum(1 for _ in loader) == len(loader)
    assert 0.99 < proxy.bytes_read / (16 << 20) < 1.05
    assert len(proxy.reads) < 200


def test_a_late_resume_fetches_what_is_left(places, proxy, options):
    data = sf.tokens(f"{places[1]}/big", storage_options=options).windows(2048)
    with sf.Loader(data, 8, shuffle="local") as loader:
        loader.seek(len(loader) * 9 // 10)
        proxy.log.clear()
        left = sum(batch["input_ids"].size for batch in loader)
    assert proxy.bytes_read < 1.25 * 4 * left


def test_a_flaky_store_changes_no_batch(places, proxy, options):
    options["retry_config"] = {"backoff": {"init_backoff": 0.001}}
    faults = itertools.cycle([500, None, "cut", None, 503, None, "drop", None, None])
    proxy.fault = lambda seen: next(faults)
    disk, bucket = loaders("pack", places, options, shuffle="local")
    assert_same(bucket, disk)


def test_a_failed_read_leaves_the_position_and_can_be_tried_again(places, proxy, options):
    disk, bucket = loaders("split", places, options, shuffle="local")
    batches = iter(bucket)
    proxy.fail_reads(503)
    with pytest.raises(sf.DataError, match=r"2\.bin.*503"):
        next(batches)
    assert bucket.position == 0
    proxy.fail_reads(None)
    assert_same(batches, disk)


def test_an_object_replaced_during_a_run_stops_it(s3):
    url = s3.put({"a.bin": np.arange(9001, dtype="<u2").tobytes()})
    loader = sf.Loader(sf.tokens(url, storage_options=s3.options()).windows(30), 4, shuffle="local")
    list(loader)
    s3.put({"a.bin": np.arange(1, 9002, dtype="<u2").tobytes()}, url)
    with pytest.raises(sf.DataError, match=r"a\.bin was replaced"):
        list(loader)


@pytest.mark.filterwarnings("error")
def test_only_a_full_shuffle_warns(places, s3):
    data = open_data("split", places[1], s3.options())
    sf.Loader(data, 4, shuffle="local")
    with pytest.warns(UserWarning, match='requests an epoch.*shuffle="local"'):
        sf.Loader(data, 4)


@pytest.mark.parametrize(("kind", "folder"), [("pack", "web"), ("speech", "mel")])
def test_published_indexes_spare_other_nodes_the_scan(places, s3, monkeypatch, kind, folder):
    root = s3.upload(f"{places[0]}/{folder}", f"{places[1]}-{kind}/{folder}").rpartition("/")[0]
    with indexes.publishing() as published:
        open_data(kind, root, s3.options())
    assert len(published) >= 2
    indexes.clear_cached()
    with monkeypatch.context() as patch:
        patch.setattr(indexes, "IndexWriter", lambda *_: pytest.fail("it was built again"))
        data = open_data(kind, root, s3.options())
    assert_same(sf.Loader(data, 4), sf.Loader(open_data(kind, places[0]), 4))


@pytest.mark.parametrize("kind", ["pack", "tars"])
def test_no_secret_reaches_a_state_a_repr_or_the_cache(places, s3, cache, kind):
    root = places[1].replace("s3://", f"s3://{KEY_ID}:{SECRET}@")
    data = open_data(kind, root, s3.options(access_key_id="other", secret_access_key="wrong"))
    with sf.Loader(data, 4, shuffle="local") as loader:
        list(loader)
        shown = repr([data, loader, loader.state_dict(), loader.explain(0), *cache.rglob("*")])
    kept = b"".join(path.read_bytes() for path in cache.rglob("*") if path.is_file())
    assert not re.search(b"dummy", shown.encode() + kept)


def test_parquet_that_is_opened_again_is_read_with_the_new_options(s3, options, proxy, tmp_path):
    ids = np.arange(3_000_000, dtype=np.int32)  # enough to be read page by page
    rows = pa.ListArray.from_arrays(np.arange(0, len(ids) + 1, 1000, np.int32), ids)
    pq.write_table(pa.table({"input_ids": rows}), tmp_path / "a.parquet")
    url = s3.put({"a.parquet": tmp_path / "a.parquet"})
    sf.tokens(url, storage_options=options)
    proxy.fail_reads(403)  # as when those keys have expired
    sample = sf.tokens(url, storage_options=s3.options()).windows(100)[20_000]
    assert np.array_equal(sample["input_ids"], ids[2_000_000:2_000_100])
