import functools
import pickle
from concurrent.futures import Future

import pytest

import shardfeed as sf
from shardfeed import _workers
from shardfeed.formats import engines
from shardfeed.prepare import _pipeline
from support.prepare import byte_level_tokenizer, documents, write_files


@pytest.fixture(scope="session")
def tokenizer():
    """Its end token is 0."""
    return byte_level_tokenizer()


@pytest.fixture(scope="session")
def tokenizer_file(tokenizer, tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    tokenizer.save(str(path))
    return path


@pytest.fixture
def prepare(tmp_path, tokenizer):
    """Writes the files, prepares them, and returns the documents and the counts."""

    def run(files, **options):
        write_files(tmp_path / "in", files)
        inputs = tmp_path / "in" / (next(iter(files)) if len(files) == 1 else "")
        options = {"tokenizer": tokenizer, "out": tmp_path / "out", "shard_tokens": 900} | options
        summary = sf.prepare.text(inputs, **options)
        return documents(sf.tokens(summary.folder)), summary.counts

    return run


class InProcess(_workers.WorkerGroup):
    def __init__(self, count, ray):
        self.count = count or 2

    def set_work(self, work):
        self._work = pickle.loads(pickle.dumps(work))

    def submit(self, task):
        task, answer = pickle.loads(pickle.dumps(task)), Future()
        try:
            answer.set_result((task() if callable(task) else self._work(task), None))
        except Exception as error:
            answer.set_result((None, error))
        return _workers.Pending(task, answer)

    def close(self):
        pass


load_once = functools.lru_cache(maxsize=6)(engines._load)


@pytest.fixture
def in_process(monkeypatch):
    """Saves the start of worker processes and of their engines, in tests not about them."""
    monkeypatch.setattr(engines, "_load", load_once)
    monkeypatch.setattr(_pipeline, "start_workers", InProcess)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
