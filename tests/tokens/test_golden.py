"""What users' saved states rely on. A difference here breaks their checkpoints: mend the code."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import shardfeed as sf
from support.token_reference import read
from support.tokens import joined, write_bin, write_llmc, write_megatron

GOLDEN = Path(__file__).parents[1] / "golden" / "tokens.json"


def numbers(label, count):
    """Arbitrary uint16s that no library's version can change."""
    return np.frombuffer(hashlib.shake_128(label.encode()).digest(2 * count), "<u2").astype(
        np.int64
    )


def documents(label, count):
    lengths = numbers(label, count) % 700 * (1 + numbers(label + "long", count) % 9 // 8 * 9) + 1
    tokens = numbers(label + "ids", int(lengths.sum())) % 50000 + 1
    tokens[np.cumsum(lengths) - 1] = 0
    return np.split(tokens, np.cumsum(lengths)[:-1])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("golden")
    write_bin(folder / "0.bin", joined(documents("a", 2000)))
    write_megatron(folder / "1", documents("b", 2000), "int32", sequence_length=300)
    write_llmc(folder / "2.bin", joined(documents("c", 3)))
    return folder


def describe(view):
    inputs = read(view, "input_ids")["input_ids"].astype("<i8")
    return {
        "identity": view._identity(),
        "length": len(view),
        "block": view._block,
        "inputs": hashlib.sha256(inputs.tobytes()).hexdigest()[:32],
    }


def observe(folder):
    corpus = sf.tokens(folder, eos=0)
    parts = corpus.split(train=0.4, val=0.59, test=0.01)
    return {
        "windows": describe(corpus.windows(2048)),
        "blocks": describe(corpus.blocks(2048)),
        "rows": describe(corpus.rows(512, too_long="truncate")),
        "pack": describe(corpus.pack(2048)),
        "pack, long rows": describe(corpus.pack(20000)),
        "pack of a part": describe(parts["val"].pack(1000)),
        "blocks of a part": describe(parts["val"].blocks(1000)),
        "cuts": [part.num_tokens for part in parts.values()],
        "cuts by shard": [part.num_tokens for part in corpus.split(a=4, b=6, by="shard").values()],
    }


def test_identities_pack_plans_and_cuts_never_change(folder):
    assert observe(folder) == json.loads(GOLDEN.read_text())


def test_identity_holds_no_path_or_time(folder, tmp_path):
    moved = shutil.copytree(folder, tmp_path / "moved", copy_function=shutil.copy)
    identity = sf.tokens(moved, eos=0, vocab_size=60000).pack(2048, pad_id=7)._identity()
    assert identity == json.loads(GOLDEN.read_text())["pack"]["identity"]
