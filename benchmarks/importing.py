"""Time and memory to import generated reports, beside pandas. docs/formats.md has the method.

Each measurement is a process of its own, and is timed once its libraries are loaded.
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from pathlib import Path

TASKS = ["site", "subsite", "histology", "laterality"]


def generate(folder, reports):
    import polars as pl

    from epsilo.simulation.synthetic import write_study
    from epsilo.simulation.synthetic.reports import generate_batches

    write_study(folder / "study.toml")
    left = reports
    with (folder / "reports.csv").open("wb") as file:
        for batch in generate_batches(reports, registries=6, seed=0):
            # Real reports have something to mask, and generated ones do not.
            heading = pl.format("Received {}. Case S24-{}.\n", "date", pl.col("age") * 7919)
            batch = batch.head(left).with_columns(text=heading + pl.col("text"))
            batch.write_csv(file, include_header=left == reports)
            if not (left := left - len(batch)):
                return


def with_epsilo(folder):
    """What `epsilo registry add` does, and then what a study does before it counts anything."""
    from epsilo.client.enrolment import establish
    from epsilo.client.store import add_records, read_snapshot
    from epsilo.records.words import bag_words, hash_words
    from epsilo.study.loading import load_study

    study = load_study(folder / "study.toml")
    os.environ["EPSILO_WITNESSES"] = str(folder)
    home = establish(Path(tempfile.mkdtemp(dir=folder)), "registry", max_epsilon=8)
    yield
    add_records(home, folder / "reports.csv", dataset="pathology")
    yield "stored"
    patients = read_snapshot(home, study, 1).patients
    yield "read back, with the texts on disk"
    bags = bag_words(hash_words(patients.texts))
    yield f"{len(patients.grouping):,} patients, {bags.mentions.shape[0]:,} reports hashed"


def with_pandas(folder):
    """The same job, less what pandas has no quick way to do.

    It masks nothing, weighs no word by its place, keeps no cohorts, and hashes each chunk as it
    is read, where Epsilo reads its store again.
    """
    import numpy as np
    import pandas as pd
    from sklearn.feature_extraction.text import HashingVectorizer

    hasher = HashingVectorizer(n_features=2**18, alternate_sign=False, norm=None, dtype=np.float32)
    options = {"dtype": str, "keep_default_na": False, "chunksize": 50_000}
    words, rest = [], []
    yield
    for number, chunk in enumerate(pd.read_csv(folder / "reports.csv", **options)):
        chunk["patient_id"] = chunk["patient_id"].str.strip().str.lower()
        chunk = chunk[(chunk["patient_id"] != "") & (chunk["text"] != "")]
        chunk.to_parquet(folder / f"{number}.parquet")
        words.append(hasher.transform(chunk["text"]))
        rest.append(chunk[["patient_id", "record", *TASKS]])
    table = pd.concat(rest).drop_duplicates(["patient_id", "record"], keep="last")
    table = table.sort_values("patient_id", kind="stable").astype(dict.fromkeys(TASKS, "category"))
    hashed = sum(matrix.shape[0] for matrix in words)
    yield f"{table['patient_id'].nunique():,} patients, {hashed:,} reports hashed"


def measure(job, folder, reports):
    steps = job(folder)
    next(steps)
    start, used = time.perf_counter(), time.process_time()
    for step in steps:
        seconds = f"{time.perf_counter() - start:.1f} | {time.process_time() - used:.1f}"
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # Linux counts KiB
        print(f"| {reports:,} | {job.__name__} | {step} | {seconds} | {peak:.2f} |", flush=True)


def apart(function, *arguments):
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(f"{function.__name__} failed.")


if __name__ == "__main__":
    jobs = {"epsilo": with_epsilo, "pandas": with_pandas}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reports", type=int, nargs="+", default=[100_000, 300_000, 1_000_000])
    parser.add_argument("--jobs", choices=jobs, nargs="+", default=list(jobs))
    parser.add_argument("--repeats", type=int, default=1, help="the jobs take turns")
    arguments = parser.parse_args()
    print("| Reports | Job | So far | Seconds | CPU seconds | Peak GB |")
    for reports in arguments.reports:
        with tempfile.TemporaryDirectory() as folder:
            apart(generate, Path(folder), reports)
            for name in arguments.jobs * arguments.repeats:
                apart(measure, jobs[name], Path(folder), reports)
