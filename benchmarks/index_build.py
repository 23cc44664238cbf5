"""Building the index of documents and the plan of `pack`: on one core, on all, and after a kill.

The shards are links to one of 64 MiB, which stays in the page cache. Documents have log-normal
lengths, 110 tokens on average, and rows have 256: a tenth of web text, so that there are many.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from harness import figure, memory_mib, warm

import shardfeed as sf

EOS = 50_256
STEPS = ("index of documents", "plan")


def write(folder: Path, documents: float, mean: float) -> None:
    rng, tokens = np.random.default_rng(0), 1 << 25
    ids = rng.integers(0, EOS, tokens, np.uint16)
    ends = np.cumsum(rng.lognormal(np.log(mean) - 0.405, 0.9, tokens // 8).astype(np.int64) + 1)
    ids[ends := ends[ends < tokens]] = EOS
    ids.tofile(folder / "0.bin")
    for number in range(1, round(documents / len(ends))):
        os.link(folder / "0.bin", folder / f"{number}.bin")


def work(folder: str, step: str, seq_len: int, cores: int) -> None:
    """One step, in a process of its own. It prints a line as it begins, and then its figures."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    corpus, memory = sf.tokens(folder, eos=EOS), [memory_mib()]

    def watch() -> None:
        while not time.sleep(0.05):
            memory.append(memory_mib())

    threading.Thread(target=watch, daemon=True).start()
    print(flush=True)
    began = time.perf_counter()
    _ = corpus.pack(seq_len) if step == "plan" else corpus.num_documents
    print(json.dumps([time.perf_counter() - began, max(memory) - memory[0]]))


def run(folder: Path, step: str, seq_len: int, cores: int, kill_at: float = 0) -> list[float]:
    command = [sys.executable, __file__, "--work", json.dumps([str(folder), step, seq_len, cores])]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        if kill_at:
            time.sleep(kill_at)
            process.kill()
        return [] if kill_at else json.loads(process.stdout.read())


def measure(folder: Path, millions: float, given: argparse.Namespace) -> None:
    def forget(step: str) -> None:
        kind = "pack" if step == "plan" else "documents"
        for path in Path(os.environ["SHARDFEED_CACHE"]).glob(f"indexes/{kind}-*/"):
            shutil.rmtree(path)
        warm([folder / "0.bin"])

    write(folder, millions * 1e6, given.mean)
    for step in STEPS:
        times = []
        for cores in given.cores:
            forget(step)
            seconds, memory = run(folder, step, given.seq_len, cores)
            times.append(seconds)
            figure(f"{millions:g} M documents, {step}, on {cores} of the cores", seconds, "s")
            figure("  more private memory, at its peak", memory, "MiB")
        if len(times) > 1:
            figure("  the speed-up", times[0] / times[-1], "x", at_least=1.7)
        if given.kill:
            forget(step)
            run(folder, step, given.seq_len, cores, kill_at=0.75 * seconds)
            rest, _ = run(folder, step, given.seq_len, cores)
            figure("  to finish after a kill at three quarters", rest, "s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=float, nargs="+", default=[30, 300], help="of documents")
    parser.add_argument("--cores", type=int, nargs="+", default=[1, len(os.sched_getaffinity(0))])
    parser.add_argument("--mean", type=float, default=110, help="tokens in a document")
    parser.add_argument("--seq-len", type=int, default=256)
    parser.add_argument("--no-kill", dest="kill", action="store_false")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--work", type=json.loads, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.work:
        work(*given.work)
        sys.exit()
    for millions in [2] if given.quick else given.millions:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["SHARDFEED_CACHE"] = f"{scratch}/cache"
            Path(scratch, "data").mkdir()
            measure(Path(scratch, "data"), millions, given)
