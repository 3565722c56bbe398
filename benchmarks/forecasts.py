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


def forecast_from_a_quarter(study, files, scratch, **options):
    table = pl.read_parquet(files[0])
    names = table[study.data.patient]
    quarter = table.filter(pl.Series([zlib.crc32(name.encode()) % 4 == 0 for name in names]))
    quarter.write_parquet(path := scratch / "quarter.parquet")
    options |= {"registry_column": "registry", "baselines": False}
    pilot = sweep(study, path, files[1], pilot=True, **options)
    return forecast(pilot, patients=names.n_unique(), epsilons=EPSILONS).accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data sets")
    parser.add_argument("--part", choices=["tcga", "bare", "local", "medquad"], default="tcga")
    arguments = parser.parse_args()
    named = (
        ("medquad", "medquad") if arguments.part == "medquad" else ("tcga-coding", "tcga-reports")
    )
    study, files = open_set(arguments.data.resolve(), *named)
    if arguments.part == "bare":
        study = study.model_copy(update={"attachments": Attachments()})
    noises = ["local" if arguments.part == "local" else "shared"]
    with tempfile.TemporaryDirectory() as folder:
        expected = forecast_from_a_quarter(study, files, Path(folder), noises=noises)
    for column in "expected", "low", "high":
        show(column.capitalize(), expected[column])
    show("Measured", run(study, files, epsilons=EPSILONS, noises=noises).summary()["accuracy"])
