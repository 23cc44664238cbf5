import warnings

import pytest


@pytest.fixture(autouse=True)
def strict_warnings():
    """No warning goes unnoticed, but for the dropped tails that tiny shards always have."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.filterwarnings("ignore", r".* drops [\d,]+ tokens")
        yield
