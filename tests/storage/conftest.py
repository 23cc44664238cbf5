import os

import pytest

from support.proxy import Proxy
from support.storage import QUICK_RETRIES
from support.web import Web


@pytest.fixture
def proxy(s3):
    with Proxy(s3.port) as server:
        yield server


@pytest.fixture
def options(s3, proxy):
    """`storage_options` that lead through the proxy."""
    return s3.options(proxy.port, retry_config=QUICK_RETRIES)


@pytest.fixture
def web():
    with Web() as server:
        yield server


@pytest.fixture(autouse=True)
def no_cloud_settings(monkeypatch):
    """Keeps the developer's own accounts and limits out of the tests."""
    for name in list(os.environ):
        if name.startswith(
            (
                "AWS_",
                "GOOGLE_",
                "AZURE_",
                "HF_TOKEN",
                "HF_ENDPOINT",
                "SHARDFEED_CACHE_",
                "LOCAL_WORLD_SIZE",
            )
        ):
            monkeypatch.delenv(name)
