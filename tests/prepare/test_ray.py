"""A real cluster of two nodes on loopback."""

import contextlib
import importlib.util
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import shardfeed as sf
from shardfeed.storage import indexes
from support.chats import CHATML
from support.prepare import (
    command,
    contents,
    json_lines,
    loose_corpus,
    run,
    sentences,
    write_files,
    write_texts,
)

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")


CLUSTER = """
import sys
from ray.cluster_utils import Cluster

node = {"num_cpus": 1, "object_store_memory": 200_000_000, "node_ip_address": "127.0.0.1"}
cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
second = cluster.add_node(**node)
print("up", cluster.address, second.all_processes["raylet"][0].process.pid, flush=True)
sys.stdin.read()
"""

INDEX = """
from shardfeed import cli
from shardfeed.datasets.tokens import document_index, document_views, scanning
document_index._USUAL_PART, document_views._DOCUMENTS_AT_ONCE = 5000, 100
scanning.FileSet = document_views.read_tokens = None  # this process may read no tokens
cli.main()
"""


@contextlib.contextmanager
def deaf_address():
    """A port of ours on which nothing listens."""
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{deaf.getsockname()[1]}"


def kill_with_children(process):
    for one in [*process.children(recursive=True), process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            one.kill()


def is_busy(node):
    for child in node.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "ray::_answer" in " ".join(child.cmdline()):
                return True
    return False


@pytest.fixture
def cluster():
    """The address, the environment for a client, and the main process of the second node."""
    # A short path, as Ray's sockets live in it.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home, deaf_address() as deaf:
        # Without this file, Ray asks clouds' metadata services where it runs, statistics or not.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        env = os.environ | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://{deaf}/",  # it reports even that they are off
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps every node on loopback
            "RAY_health_check_initial_delay_ms": "0",
            "RAY_health_check_period_ms": "500",
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", CLUSTER], env=env, **pipes) as owner:
            try:
                _, address, pid = next(line for line in owner.stdout if line[:3] == "up ").split()
                yield address, env, psutil.Process(int(pid))
            finally:
                kill_with_children(psutil.Process(owner.pid))


def check_indexing(address, env, folder):
    ids = np.random.default_rng(0).integers(0, 40, 30_000, np.uint16)
    np.save(folder / "ids.npy", ids)
    view = ["--eos", "9", "--view", "pack", "--seq-len", "64", "--stored-pad", "9"]
    index = [sys.executable, "-c", INDEX, "index", folder / "ids.npy", *view, "--ray", address]
    subprocess.run(index, env=env, check=True)

    def cached():
        return {one.kind: Path(one.path, "arrays").read_bytes() for one in indexes.list_cached()}

    on_ray = cached()
    indexes.clear_cached()
    sf.tokens(folder / "ids.npy", eos=9).pack(64, stored_pad=9)
    assert cached() == on_ray


def test_a_cluster_writes_the_same_bytes(cluster, tmp_path, tokenizer_file):
    address, env, _ = cluster
    check_indexing(address, env, tmp_path)

    speech = ["speech", loose_corpus(tmp_path / "clips", 99), "--features", "cohere"]
    run(*speech, "--out", tmp_path / "mel", check=True)
    run(*speech, "--out", tmp_path / "ray-mel", "--ray", address, env=env, check=True)
    assert contents(tmp_path / "ray-mel") == contents(tmp_path / "mel")

    pairs = [{"prompt": text, "completion": text[::-1]} for text in sentences(50, 10)]
    chats = write_files(tmp_path / "chats", {"a.jsonl": json_lines(pairs)})
    chat = ["chat", chats, "--tokenizer", tokenizer_file, "--template", CHATML]
    run(*chat, "--out", tmp_path / "sft", check=True)
    run(*chat, "--out", tmp_path / "ray-sft", "--ray", address, env=env, check=True)
    assert contents(tmp_path / "ray-sft") == contents(tmp_path / "sft")


def test_a_cluster_that_loses_a_node_writes_the_same_bytes(cluster, tmp_path, tokenizer_file):
    address, env, second = cluster
    inputs, out = write_texts(tmp_path / "one.jsonl", sentences(20_000, 100)), tmp_path / "ray"
    text = ["text", inputs, "--tokenizer", tokenizer_file, "--shard-tokens", 100_000]
    run(*text, "--out", tmp_path / "local", check=True)
    with subprocess.Popen(command(*text, "--out", out, "--ray", address), env=env) as driver:
        try:
            while not ((out / "shard_00000.bin").exists() and is_busy(second)):
                assert driver.poll() is None
                time.sleep(0.005)
            kill_with_children(second)
            assert b'"finished": false' in (out / "shardfeed.json").read_bytes()
            assert driver.wait(180) == 0
        finally:
            driver.kill()
    assert contents(out) == contents(tmp_path / "local")


def test_a_wrong_address_is_refused_at_once(tmp_path):
    with deaf_address() as deaf:
        options = ["--out", tmp_path / "out", "--ray", deaf]
        done = run("speech", loose_corpus(tmp_path / "in", 1), "--features", "nemo", *options)
    assert done.stderr.startswith("error: Cannot reach a Ray cluster")
