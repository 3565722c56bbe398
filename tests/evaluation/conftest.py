import pytest

from builders import make_reports, train_model


@pytest.fixture(scope="session")
def model():
    return train_model()


@pytest.fixture(scope="session")
def blind():
    return make_reports(2000, seed=1)


@pytest.fixture
def save(tmp_path):
    def save(reports, name="reports"):
        reports.write_parquet(path := tmp_path / f"{name}.parquet")
        return path

    return save
