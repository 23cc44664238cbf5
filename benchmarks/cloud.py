"""What reading from an object store fetches, keeps and achieves, counted at the server.

    python benchmarks/cloud.py [ranks] [views] [resume] [cache] [rate] [link] [disk] [shuffles]

It starts SeaweedFS on loopback (`weed` must be on the PATH), behind a proxy in another process.
"""

import contextlib
import functools
import itertools
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np
from harness import evict, figure
from obstore.store import S3Store

import shardfeed as sf

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import speech
from support.proxy import Proxy
from support.s3 import BUCKET, s3_server
from support.tokens import EOS, write_sparse

MIB = 1 << 20
SHARD = 128 * MIB
SEQ_LEN, BATCH = 2048, 32
WINDOW = 64 * 4 * 256  # samples that the local shuffle has open at a time


def serve_proxy(port, line):
    with Proxy(port) as proxy:
        line.send(proxy.port)
        while True:
            proxy.delay, proxy.bandwidth = line.recv()
            line.send([(seen.path, seen.start, seen.sent) for seen in proxy.reads])
            proxy.log.clear()


class Bench:
    def __init__(self, s3, scratch):
        self.s3, self.scratch, self.shards = s3, scratch, 0
        self.url = f"s3://{BUCKET}/web"
        context = multiprocessing.get_context("spawn")
        self._line, theirs = context.Pipe()
        context.Process(target=serve_proxy, args=(s3.port, theirs), daemon=True).start()
        self.options = s3.options(self._line.recv())
        os.environ["SHARDFEED_CACHE"] = str(scratch / "cache")

    def reads(self, then_delay=0.0, then_bandwidth=None):
        """The path, offset and bytes sent of each read since the last call."""
        self._line.send((then_delay, then_bandwidth))
        return self._line.recv()

    def new_node(self):
        shutil.rmtree(self.scratch / "cache" / "data", ignore_errors=True)

    def corpus(self, shards, first=0):
        """Random ids in documents of log-normal length, 1,100 tokens on average."""
        for number in range(self.shards, first + shards):
            random = np.random.default_rng(number)
            ids = random.integers(0, EOS, SHARD // 2, np.uint16)
            ends = np.cumsum(random.lognormal(6.5, 1, len(ids) // 500).astype(np.int64) + 1)
            ids[ends[ends < len(ids)]] = EOS
            self.s3.put({f"{number}.bin": ids.tobytes()}, self.url)
            self.shards = number + 1
        paths = f"{self.url}/{{{first}..{first + shards - 1}}}.bin"
        return sf.tokens(paths, eos=EOS, storage_options=self.options)

    def epoch(self, data, world_size, **settings):
        """The bytes and requests of ranks that each have a cache of their own."""
        self.reads()
        for rank in range(world_size):
            self.new_node()
            with local_loader(data, rank=rank, world_size=world_size, **settings) as loader:
                drain(loader)
        reads = self.reads()
        return sum(sent for _, _, sent in reads), len(reads)


def local_loader(data, batch_size=BATCH, **settings):
    return sf.Loader(data, batch_size, shuffle="local", **settings)


def drain(batches):
    for _ in batches:
        pass


def report(what, size, fetched, requests, **target):
    unit = f"{fetched / requests / 1024:,.0f} KiB a request"
    figure(f"{what}: fetched over used ({unit})", fetched / size, "x", **target)


def ranks(bench):
    data = bench.corpus(8).windows(SEQ_LEN)
    for world_size in (1, 2, 4, 8):
        report(
            f"windows, {world_size} ranks", 8 * SHARD, *bench.epoch(data, world_size), at_most=1.3
        )


def views(bench):
    corpus = bench.corpus(8)
    report("windows, 3 ranks", 8 * SHARD, *bench.epoch(corpus.windows(SEQ_LEN), 3))
    parts = {"a": bench.corpus(5), "b": bench.corpus(2, 5), "c": bench.corpus(1, 7)}
    mix = sf.mix({name: part.windows(SEQ_LEN) for name, part in parts.items()})
    report("mix of three, 8 ranks", 8 * SHARD, *bench.epoch(mix, 8))
    for world_size in (1, 8):
        report(
            f"pack, {world_size} ranks", 8 * SHARD, *bench.epoch(corpus.pack(SEQ_LEN), world_size)
        )

    lengths = np.random.default_rng(0).integers(100, 1600, 2000)
    speech.write_corpus(bench.scratch / "mel", speech.clips(lengths, bands=80), per_shard=250)
    url = bench.s3.upload(bench.scratch / "mel")
    data = sf.utterances(f"{url}/manifest.parquet", storage_options=bench.options)
    for world_size in (1, 8):
        counts = bench.epoch(
            data, world_size, batch_size=None, frame_budget=20_000, drop_last=False
        )
        report(f"speech, {world_size} ranks", 160 * int(lengths.sum()), *counts)


def resume(bench):
    """Samples that came before the resume, and were fetched all the same."""
    data, per_shard = bench.corpus(16).windows(SEQ_LEN), (SHARD // 2 - 1) // SEQ_LEN
    with local_loader(data, fields=("lm", "sample_ids")) as loader:
        order = np.concatenate([batch["sample_ids"].copy() for batch in loader])
    for part in (0.3, 0.9):
        bench.new_node()
        bench.reads()
        with local_loader(data) as loader:
            loader.seek(int(part * len(loader)))
            position = loader.position
            drain(loader)
        reads, fetched = bench.reads(), np.zeros((16, per_shard + 1), bool)
        later, needless = np.zeros_like(fetched), 0
        later[np.divmod(order[position:], per_shard)] = True
        for path, start, sent in reads:
            samples = int(Path(path).stem), slice(start // 4096, -(-(start + sent) // 4096))
            fetched[samples[0], start // 4096 : (start + sent) // 4096] = True
            needless += not later[samples].any()
        wasted = fetched[np.divmod(order[:position], per_shard)] * 4096 / MIB
        earlier, open_window = np.split(wasted, [position - position % WINDOW])
        what = f"resume at {part:.0%}"
        figure(f"{what}: requests for earlier data alone", needless, at_most=0)
        figure(f"{what}: gaps fetched, from earlier windows", earlier.sum(), "MiB")
        figure(f"{what}: gaps fetched, from the open window", open_window.sum(), "MiB")
        left = 4096 * (len(order) - position)
        report(what, left, sum(sent for _, _, sent in reads), len(reads))


def disk_used(folder):
    used = 0
    for parent, folders, files in os.walk(folder):
        for name in folders + files:
            with contextlib.suppress(FileNotFoundError):
                used += os.stat(f"{parent}/{name}").st_blocks * 512
    return used


def cache(bench):
    data, limit = bench.corpus(40).windows(SEQ_LEN), 4 * SHARD
    bench.new_node()
    most = 0
    with patch.dict(os.environ, SHARDFEED_CACHE_LIMIT=str(limit)), ThreadPoolExecutor(1) as pool:
        epoch = pool.submit(bench.epoch, data, 1)
        while not wait([epoch], timeout=0.05).done:
            most = max(most, disk_used(bench.scratch / "cache" / "data"))
    figure("corpus of ten caches: most disk used, over the limit", most / limit, at_most=1)
    report("corpus of ten caches", 40 * SHARD, *epoch.result())


def download(bench, shards, part, threads):
    """Ranged requests from a pool of threads into files, as the usual copying tools make them."""
    store = S3Store(BUCKET, **bench.options, client_options={"allow_http": True})
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(threads) as pool:
        files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(shards)]

        def copy(place):
            number, start = place
            data = store.get_range(f"web/{number}.bin", start=start, length=part)
            os.pwrite(files[number].fileno(), data, start)

        drain(pool.map(copy, itertools.product(range(shards), range(0, SHARD, part))))


def link(bench):
    """As `rate`, where the network is the limit and not the processor."""
    race(bench, "50 ms, 1 Gbit/s", 125e6, rounds=1)


def rate(bench):
    for shards in (4, 16):
        race(bench, f"50 ms, {shards * SHARD // MIB:,} MiB", shards=shards)


def race(bench, title, bandwidth=None, shards=16, rounds=3):
    data = bench.corpus(shards).windows(SEQ_LEN)

    def load():
        with local_loader(data) as loader:
            drain(loader)

    contenders = {"loader": load} | {
        f"download, {threads} x {part} MiB": functools.partial(
            download, bench, shards, part * MIB, threads
        )
        for threads, part in [(16, 8), (64, 4)]
    }
    measured, busy = ({name: [] for name in contenders} for _ in range(2))
    for _, (name, work) in itertools.product(range(rounds), contenders.items()):
        bench.new_node()
        bench.reads(then_delay=0.05, then_bandwidth=bandwidth)
        start, began = time.perf_counter(), time.process_time()
        work()
        busy[name].append((time.process_time() - began) * 2**30 / (shards * SHARD))
        measured[name].append(shards * SHARD / MIB / (time.perf_counter() - start))
    rates = {name: median(values) for name, values in measured.items()}
    for name, value in rates.items():
        figure(f"{title}: {name}", value, "MiB/s")
        figure("  its processor time", median(busy[name]), "s/GiB")
    share = 100 * rates.pop("loader") / max(rates.values())
    figure(f"{title}: loader over the best download", share, "%", at_least=70)


def disk(bench, shards=8):
    """Half an epoch from a cold local disk."""
    paths = [bench.scratch / f"cold_{number}.bin" for number in range(shards)]
    for number, path in enumerate(paths):
        np.random.default_rng(number).integers(0, EOS, SHARD // 2, np.uint16).tofile(path)
    data = sf.tokens(paths).windows(SEQ_LEN)
    for shuffle in (True, "local"):
        evict(paths)
        with sf.Loader(data, BATCH, shuffle=shuffle) as loader:
            start = time.perf_counter()
            drain(itertools.islice(loader, len(loader) // 2))
        rate = shards * SHARD / 2 / MIB / (time.perf_counter() - start)
        figure(f"cold local disk, shuffle={shuffle}", rate, "MiB/s")


def shuffles(bench):
    """On 1,024 sparse shards of 100 million tokens; the order does not hang on where they are."""
    folder = bench.scratch / "sparse"
    folder.mkdir()
    for number in range(1024):
        write_sparse(folder / f"{number}.bin", 200_000_000)
    data = sf.tokens(folder, dtype="uint16").windows(SEQ_LEN)
    per_shard = len(data) // 1024

    def samples(loader, step):
        return [piece.sample for piece in loader.explain(step)]

    for shuffle in (True, "local", False):
        whole = sf.Loader(data, 256, shuffle=shuffle)
        one = sf.Loader(data, 32, shuffle=shuffle, rank=0, world_size=8)
        steps = np.linspace(0, len(whole) - 2, 500).astype(int).tolist()
        spread = np.array([samples(whole, step) for step in steps])
        run = np.array([samples(whole, step) for step in range(1000)])
        own = np.array([samples(one, step) for step in steps])
        for what, rows in [("a step of 256", spread), ("a rank's 32", own), ("1,000 steps", [run])]:
            count = np.mean([len(np.unique(row // per_shard)) for row in rows])
            figure(f"shuffle={shuffle}: distinct shards in {what}", count)
        correlation = np.corrcoef(np.repeat(steps, 256), spread.ravel())[0, 1]
        figure(f"shuffle={shuffle}: correlation with file order", correlation)


if __name__ == "__main__":
    parts = {
        part.__name__: part for part in (ranks, views, resume, cache, rate, link, disk, shuffles)
    }
    if not shutil.which("weed"):
        sys.exit('This needs SeaweedFS: PATH="$PATH:$(.ci/install-seaweedfs)"')
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # leave no gigabytes behind
    with s3_server() as server, tempfile.TemporaryDirectory() as scratch:
        shared = Bench(server, Path(scratch))
        for name in sys.argv[1:] or parts:
            parts[name](shared)
