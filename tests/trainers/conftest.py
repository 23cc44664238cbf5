import pytest

from support import fine_tuning, trainers


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    fine_tuning.write_data(folder)
    return trainers.write_data(folder)
