import pytest

from support import trainers


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return trainers.write_data(tmp_path_factory.mktemp("data"))
