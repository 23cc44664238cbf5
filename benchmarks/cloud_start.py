"""The processor time until one rank of a large job has its first batch from a server.

python benchmarks/cloud_start.py    (a few seconds)

The server, in another process, makes up 256 shards of 8 GiB as they are asked for.
"""

import multiprocessing
import os
import re
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import figure

import shardfeed as sf

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.web import Handler, Server

SHARDS, SHARD = 256, 8 << 30
PATTERN = np.random.default_rng(0).integers(0, 50_000, 8 << 20, np.uint16).tobytes()


class MadeUp(Handler):
    def do_GET(self):
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        body = (
            memoryview(PATTERN)[first % (4 << 20) :][: last + 1 - first]
            if self.path.endswith(".bin")
            else b""
        )
        self.send_response_only(206 if body else 404)
        self.send_header("Content-Range", f"bytes {first}-{last}/{SHARD}")
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", '"1"')
        self.end_headers()
        self.wfile.write(body)


def serve(line):
    with Server(MadeUp) as server:
        line.send(server.port)
        signal.pause()


def main():
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=serve, args=[theirs], daemon=True).start()
    paths = f"http://127.0.0.1:{ours.recv()}/{{0..{SHARDS - 1}}}.bin"
    data = sf.tokens(paths, dtype="uint16").windows(2048)
    for ranks in (8, 512, 4096):
        began = time.process_time()
        with sf.Loader(data, 32, shuffle="local", rank=3, world_size=ranks) as loader:
            next(loader.stream())
            seconds = time.process_time() - began
        figure(f"first batch at {ranks:,} ranks", seconds, "s of CPU", at_most=1)
        time.sleep(1)  # for the requests that were in flight


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SHARDFEED_CACHE"] = scratch
        main()
