"""What `pack` costs after one shard is added to 1 GiB of tokens, and what the cache keeps."""

import argparse
import os
import tempfile
import time
from pathlib import Path

from harness import evict, figure
from token_data import EOS, write_shards

import shardfeed as sf

SHARDS, SHARD_TOKENS = 32, 1 << 24


def read_from_disk() -> int:
    with open("/proc/self/io") as counters:
        return next(int(line.split()[1]) for line in counters if line.startswith("read_bytes"))


def pack(what: str, paths: list[Path], cache: Path) -> float:
    """Pack shards that are not in the page cache. Returns the MiB that came from the disk."""
    evict(paths)
    start, before = time.perf_counter(), read_from_disk()
    sf.tokens(paths, eos=EOS).pack(2048)
    seconds, read = time.perf_counter() - start, (read_from_disk() - before) / 2**20
    figure(f"{what}: time", seconds, "s")
    figure(f"{what}: read from the disk", read, "MiB")
    figure(f"{what}: indexes in the cache", len([*cache.glob("indexes/*/*/arrays")]))
    return read


def main(folder: Path) -> None:
    paths = write_shards(folder / "data", SHARDS + 1, SHARD_TOKENS)
    pack(f"{SHARDS} shards", paths[:-1], folder / "cache")
    read = pack("one more", paths, folder / "cache")
    figure("read / the new shard's size", read / (2 * SHARD_TOKENS / 2**20), "x", at_most=1.5)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SHARDFEED_CACHE"] = f"{scratch}/cache"
        main(Path(scratch))
