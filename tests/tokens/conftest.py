import warnings

import pytest


@pytest.fixture(autouse=True)
def strict_warnings():
    """No warning goes unnoticed, but for those that tiny shards bring about."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.filterwarnings("default", module="torch|megatron|transformers")
        warnings.filterwarnings("ignore", r".* drops [\d,]+ tokens")
        warnings.filterwarnings("ignore", r".* documents as too long")
        yield
