"""Times a sweep beside Flower's Ray simulation with Opacus. docs/scaling.md has the method."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import flower_simulation
import numpy as np
import torch
from joblib import cpu_count
from steps import KEEP_MEMORY

from epsilo.models.corpus import Corpus
from epsilo.models.saved import load_model
from epsilo.records.reading import read_records
from epsilo.simulation import load_results
from epsilo.simulation.dealing import deal_by_name
from epsilo.simulation.virtual import split_alike

from plain_models import make_plain, pad_tokens
from stock_flower import ISOLATED, is_isolated
from usual_recipe import MISSING

STUDY = """
name = "timing"
data.dataset = "pathology"
tasks.site.codes = "icd-o-3-site"
tasks.histology.codes = "icd-o-3-histology"
privacy = {{epsilon = 3, delta = 1e-5, noise = "local"}}
model = {{kind = "mtcnn", max_tokens = {max_tokens}}}
[training]
strategy = "fedavg"
learning_rate = 10
rounds = {rounds}
sampling_rate = {sampling_rate}
"""


def time_epsilo(options, train, test, out):
    """Time the whole command, from starting Python to writing the report."""
    (study := out.with_name("study.toml")).write_text(STUDY.format(**vars(options)))
    command = [sys.executable, "-m", "epsilo.cli", "simulate", study, "--out", out]
    command += ["--train", train, "--test", test, "--registry-column", "registry"]
    command += ["--epsilon", "1,3,8", "--repeats", str(options.repeats), "--no-baselines"]
    start = time.perf_counter()
    subprocess.run([*command, "--device", "cpu"], check=True)
    return time.perf_counter() - start


def hand_over(folder, train, test):
    """Save what the peer needs to take the same steps with the same words and codes."""
    saved = load_model(folder, device="cpu")
    study, training = saved.study, saved.study.training

    def encode(patients):
        records = np.arange(len(patients.texts))
        labels = np.full_like(patients.labels, MISSING)
        for task, kept in enumerate(saved.blueprint.locate_codes(study)):
            known = np.isin(own := patients.labels[:, task], kept)
            labels[known, task] = np.searchsorted(kept, own[known])
        return pad_tokens(saved.coder, Corpus(study, patients.texts), records), torch.tensor(labels)

    reading = read_records(train, study, others=["registry"])
    grouping, (tokens, labels) = reading.patients.grouping, encode(reading.patients)
    trained_on = grouping.records_of(split_alike(grouping, training.held_back)["training"])
    dealt = [np.intersect1d(own, trained_on) for own in deal_by_name(reading.others[:, 0]).values()]
    (release,) = (own for own in saved.provenance.releases if own.statistic == "gradients")
    model = make_plain(saved.coder)
    with torch.no_grad():
        model.embedding.weight.div_(model.embedding.embedding_dim**0.5)  # as Epsilo starts it
    run = {
        "model": model,
        "sizes": saved.coder.sizes,
        "registries": [(tokens[own], labels[own]) for own in dealt],
        "test": encode(read_records(test, study).patients),
        "step": training.learning_rate * len(dealt) / (len(trained_on) * training.sampling_rate),
        "noise_multiplier": release.noise_multiplier,
    }
    torch.save(run | training.model_dump(), path := f"{folder}.pt")
    return path


def main(options, scratch):
    train, test = (options.data / "tcga-reports" / f"{part}.parquet" for part in ("train", "test"))
    ours = time_epsilo(options, train, test, out := scratch / "sweep")
    runs = load_results(out).runs
    names = runs["model_folder"].unique(maintain_order=True).to_list()
    timed = np.roll(names, -1)[: options.peer_runs]  # from epsilon 3, whose model is the middle one
    paths = [hand_over(out / "models" / name, train, test) for name in timed]
    way = flower_simulation.choose_way(paths[0])
    start, peer = flower_simulation.simulate(paths, way, cpu_count())
    seconds, accuracy = np.mean(peer, axis=0)
    theirs = start + seconds * len(names)
    own_accuracy = runs.filter(runs["model_folder"].is_in(timed.tolist()))["accuracy"].mean()
    print(f"{len(names)} runs on {cpu_count()} cores")
    print(f"Epsilo: {ours:.0f} s")
    print(f"Flower and Opacus ({way[0]}, {way[1]} at once): {theirs:.0f} s", end=" ")
    print(f"= {start:.0f} s to start + {len(names)} × {seconds:.1f} s, of which {len(peer)} ran")
    print(f"Ratio: {theirs / ours:.1f}")
    print(f"Accuracy of the runs that both made: {own_accuracy:.3f} and {accuracy:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data sets")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--sampling-rate", type=float, default=0.125)
    parser.add_argument("--max-tokens", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=4, help="of each of three epsilons")
    parser.add_argument("--peer-runs", type=int, default=1, help="how many to time, and scale")
    arguments = parser.parse_args()
    if not is_isolated():  # Ray has no login
        environment = os.environ | {
            "GLIBC_TUNABLES": KEEP_MEMORY,
            "RAY_worker_niceness": "0",  # the same priority as Epsilo's
            "PYTHONPATH": str(Path(__file__).resolve().parent),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps Ray on 127.0.0.1
        }
        sys.exit(subprocess.call([*ISOLATED, sys.executable, *sys.argv], env=environment))
    with tempfile.TemporaryDirectory() as folder:
        main(arguments, Path(folder))
