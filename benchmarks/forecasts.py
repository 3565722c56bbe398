"""Forecasts from a quarter of the training patients, beside the accuracy on all of them."""

import argparse
import tempfile
import zlib
from pathlib import Path

import polars as pl

from epsilo.simulation import forecast, sweep
from epsilo.study.coders import Attachments

from accuracy import open_set, run, show

EPSILONS = [1, 3, 8]


def forecast_from_a_quarter(study, files, scratch, *, registries=None, **options):
    table = pl.read_parquet(files[0])
    names = table[study.data.patient]
    quarter = table.filter(pl.Series([zlib.crc32(name.encode()) % 4 == 0 for name in names]))
    quarter.write_parquet(path := scratch / "quarter.parquet")
    options |= {"registry_column": "registry", "baselines": False}
    pilot = sweep(study, path, files[1], pilot=True, **options)
    size = {"patients": names.n_unique(), "registries": registries}
    return forecast(pilot, epsilons=EPSILONS, **size).accuracy


def compare(data, part, scratch):
    names = ("medquad", "medquad") if part == "medquad" else ("tcga-coding", "tcga-reports")
    study, files = open_set(data, *names)
    if part == "bare":
        study = study.model_copy(update={"attachments": Attachments()})
    options = {"noises": ["local" if part in ("local", "more") else "shared"]}
    options |= {"registries": 24} if part == "more" else {}
    expected = forecast_from_a_quarter(study, files, scratch, **options)
    for column in "expected", "low", "high":
        show(column.capitalize(), expected[column])
    options |= {"split": "even"} if part == "more" else {}
    show("Measured", run(study, files, epsilons=EPSILONS, **options).summary()["accuracy"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data sets")
    parts = "tcga", "bare", "local", "more", "medquad"
    parser.add_argument("--part", choices=parts, default="tcga")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        compare(arguments.data.resolve(), arguments.part, Path(folder))
