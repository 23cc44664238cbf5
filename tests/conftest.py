import gc
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from shardfeed import _native
from support.s3 import s3_server

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or each of TRL's trainers would report its making
os.environ["OMP_NUM_THREADS"] = "1"  # the cores are taken, and torch's threads spin as they wait

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports torch and the trainers: a million objects, and next to no garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


def pytest_collection_modifyitems(items):
    """The folders with the longest tests go first, so that parallel workers end together."""
    slow = {"examples", "pretraining", "prepare", "trainers"}
    items.sort(key=lambda item: item.path.parent.name not in slow)


def pytest_runtest_logstart():
    """Hides what outlives a test from the collector, which trainers call at every turn."""
    gc.collect()
    gc.freeze()


def pytest_make_parametrize_id(val, argname):
    """Parallel workers must agree on names, and gzip's output, for one, holds the time."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(autouse=True, scope="session")
def session_cache(tmp_path_factory):
    """Keeps fixtures of any scope out of the user's cache."""
    folder = tmp_path_factory.mktemp("caches") / "session"
    folder.mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDFEED_CACHE", str(folder))
        yield folder


@pytest.fixture(autouse=True, scope="session")
def no_real_cloud():
    """A test that forgets its `storage_options` must reach neither AWS nor a metadata address."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
        patch.setenv("AWS_ACCESS_KEY_ID", "dummy")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield


@pytest.fixture(autouse=True, scope="session")
def no_waiting_for_the_disk():
    """Only a power cut would show the difference. Child processes still wait."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)  # which also refuses a closed file
        yield


@pytest.fixture(autouse=True)
def cache(session_cache, monkeypatch):
    """An empty cache folder, which child processes inherit."""
    # pytest's own mktemp lists all earlier folders to number the next.
    folder = Path(tempfile.mkdtemp(dir=session_cache.parent))
    monkeypatch.setenv("SHARDFEED_CACHE", str(folder))
    return folder


@pytest.fixture(scope="session")
def real_data():
    """Other people's files, which the repository does not hold."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("SHARDFEED_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip(f"no real sample data at {folder}; set SHARDFEED_TEST_DATA")
    return folder


@pytest.fixture(params=_native.available_isas())
def isa(request):
    """Runs the test once on each instruction set that the machine has."""
    _native.use_isa(request.param)
    yield request.param
    _native.use_isa(_native.available_isas()[0])


@pytest.fixture(scope="session")
def s3():
    """A real S3 server on loopback. Pass `s3.options()` as `storage_options`."""
    with s3_server() as server:
        yield server
