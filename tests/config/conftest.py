import shutil

import numpy as np
import pytest

import shardfeed as sf
from support.commands import write_tokenizer
from support.speech import clips, write_corpus
from support.tokens import joined, write_bin, write_megatron


def documents(count, salt):
    """From a formula, as golden digests depend on them. Each ends on 99."""
    lengths = (np.arange(count) * 37 + salt) % 41
    return [[*((np.arange(n) * 7 + i + salt) % 95 + 4), 99] for i, n in enumerate(lengths)]


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    for name in ("web", "books", "code"):
        (folder / name).mkdir(parents=True)
    for salt, name in enumerate(["val_0", "train_1", "train_2"]):
        write_bin(folder / f"web/web_{name}.bin", joined(documents(200, salt)))
    write_megatron(folder / "books/text_document", documents(500, 3))
    write_megatron(folder / "code/text_document", documents(500, 4))
    write_corpus(folder / "mel", clips(np.arange(90) * 13 % 80 + 5, 4, ("en", "no", "de")), 45)
    write_tokenizer(folder / "tokenizer.json", ["?", "clip", "en", "no", "de", "é"])
    return folder


@pytest.fixture
def data(original, tmp_path):
    return shutil.copytree(original, tmp_path / "data")


@pytest.fixture
def load(data):
    def load(text, /, **overrides):
        (data / "data.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return sf.load(data / "data.yaml", **overrides)

    return load
