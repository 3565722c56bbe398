"""Times `predict` beside a scikit-learn pipeline, file to file. docs/speed.md has the method."""

import argparse
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd


def train_peer(train, tasks, path):
    """One vectoriser for all tasks, on single words, which is the peer at its fastest."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import SGDClassifier

    table = pd.read_parquet(train)
    vectoriser = TfidfVectorizer(min_df=3, sublinear_tf=True, dtype=np.float32)
    features, heads = vectoriser.fit_transform(table["text"]), {}
    for task in tasks:
        known = table[task].notna().to_numpy()
        heads[task] = SGDClassifier("log_loss", max_iter=5, tol=None, random_state=0)
        heads[task].fit(features[known], table[task][known])
    path.write_bytes(pickle.dumps((vectoriser, heads)))


def run_peer(model, source, out):
    vectoriser, heads = pickle.loads(Path(model).read_bytes())  # which this script wrote
    table = pd.read_csv(source, usecols=["patient_id", "text"], dtype=str)
    features = vectoriser.transform(table.pop("text"))
    for task, head in heads.items():
        chances = head.predict_proba(features)
        table[task] = head.classes_[chances.argmax(axis=1)]
        table[f"{task}_confidence"] = chances.max(axis=1).round(4)
    table.to_csv(out, index=False)


def timed(action, *arguments):
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def compare(data, scratch, sizes, repeats):
    from epsilo.evaluation import load
    from epsilo.simulation import sweep

    from accuracy import open_set

    study, (train, test) = open_set(data, "tcga-coding", "tcga-reports")
    sweep(study, train, baselines=False, out=scratch / "sweep")
    (model,) = (scratch / "sweep" / "models").iterdir()
    train_peer(train, study.tasks, peer := scratch / "peer.pickle")
    reports, source, out = pd.read_parquet(test), scratch / "new.csv", scratch / "coded.csv"

    def command(*words):
        subprocess.run([sys.executable, *words], check=True, capture_output=True)

    ways = {
        "Python": (
            lambda: load(model).predict_file(source, out),
            lambda: run_peer(peer, source, out),
        ),
        "Command": (
            lambda: command(
                "-m", "epsilo.cli", "predict", model, source, "--out", out, "--overwrite"
            ),
            lambda: command(__file__, data, "--peer", peer, source, out),
        ),
    }
    print("| Reports | From | Epsilo, seconds | scikit-learn | Ratio |")
    for size in sizes:
        reports.iloc[np.arange(size) % len(reports)][["patient_id", "text"]].to_csv(
            source, index=False
        )
        for way, sides in ways.items():
            ours, theirs = np.median(
                [[timed(side) for side in sides] for _ in range(repeats)], axis=0
            )
            print(
                f"| {size:,} | {way} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data sets")
    parser.add_argument("--reports", type=int, nargs="+", default=[1000, 100_000])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        run_peer(*options.peer)
    else:
        with tempfile.TemporaryDirectory() as folder:
            compare(options.data.resolve(), Path(folder), options.reports, options.repeats)
