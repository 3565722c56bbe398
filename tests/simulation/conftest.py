import itertools

import pytest

from epsilo.simulation import sweep


@pytest.fixture
def run(tmp_path):
    """Sweeps tables, in this process and with no baselines unless it is told otherwise."""
    numbers = itertools.count()

    def run(study, train, test=None, **options):
        paths = [tmp_path / f"{next(numbers)}.parquet" for _ in range(2)]
        for table, path in zip((train, train if test is None else test), paths, strict=True):
            table.write_parquet(path)
        return sweep(study, *paths, **{"baselines": False, "workers": 1} | options)

    return run
