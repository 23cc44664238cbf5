import pickle

import pytest

from shardfeed.prepare import _pipeline, _workers
from support.prepare import byte_level_tokenizer


@pytest.fixture(scope="session")
def tokenizer():
    """Its end token is 0."""
    return byte_level_tokenizer()


@pytest.fixture(scope="session")
def tokenizer_file(tokenizer, tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    tokenizer.save(str(path))
    return path


class InProcess(_workers.Workers):
    def __init__(self, work, count, ray):
        self._work = pickle.loads(pickle.dumps(work))

    def _submit(self, task):
        return lambda: self._work(pickle.loads(pickle.dumps(task)))

    def _window(self):
        return 4

    def close(self):
        pass


@pytest.fixture
def in_process(monkeypatch):
    """Saves the start of worker processes, in tests that are not about them."""
    monkeypatch.setattr(_pipeline, "start_workers", InProcess)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
