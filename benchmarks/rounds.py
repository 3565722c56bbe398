"""Times a round on Epsilo's link and on stock Flower, with the same apps, ledgers and masks.

The registries hold three patients each, so that training is a small part of a round. The clock
runs from one registry's commit of its second round to its commit of the last.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

from epsilo.client.store import add_records
from epsilo.server.studies import OPEN, list_studies
from epsilo.server.submission import submit
from epsilo.simulation.loopback import LoopbackFederation
from epsilo.simulation.synthetic import write_reports

from stock_flower import ISOLATED, StockFederation, is_isolated

STUDY = """
name = "timing"
data.dataset = "pathology"
tasks.laterality.codes = "naaccr-laterality"
training.rounds = {rounds}
privacy = {{epsilon = 3, delta = 1e-5}}
model = {model}
"""
# Each model, with the rounds that are run on our link and on Flower's.
MODELS = {
    "tiny": ("{words = 100}", 500, 8),
    "50 MB": ("{kind = 'mtcnn', embedding = 1024, filters = 1024, max_tokens = 8}", 16, 8),
}


def time_round(kind, model, rounds, registries=3):
    with tempfile.TemporaryDirectory() as name, kind(folder := Path(name)) as federation:
        (study := folder / "study.toml").write_text(STUDY.format(model=model, rounds=rounds))
        write_reports(reports := folder / "reports.parquet", 3)
        for number in range(registries):
            home = federation.enrol(f"r{number}")
            home.set_policy(auto_approve=8)
            add_records(home, reports, dataset="pathology")
        federation.submit(study) if kind is StockFederation else submit(federation.hub, study)
        seen = {}
        while rounds - 1 not in seen:
            row = home.database.first("SELECT number FROM rounds WHERE statistic = 'gradients'")
            if row and row[0]:
                seen.setdefault(row[0], time.perf_counter())
            if not row or row[0] < rounds - 1:
                assert all(status.state in OPEN for status in list_studies(federation.hub))
            federation.check()
            time.sleep(0.02)
    return (seen[rounds - 1] - seen[min(seen)]) / (rounds - 1 - min(seen))


def side_by_side():
    print("| Model | Epsilo's link | Stock Flower | Ratio |\n|---|---|---|---|")
    for title, (model, ours, theirs) in MODELS.items():
        link = time_round(LoopbackFederation, model, ours)
        stock = time_round(StockFederation, model, theirs)
        print(f"| {title} | {link:.3f} s | {stock:.1f} s | {stock / link:.1f} |", flush=True)


def grow(sizes):
    print("| Registries | A round | For each registry |\n|---|---|---|")
    for size in sizes:
        seconds = time_round(LoopbackFederation, MODELS["tiny"][0], 60, size)
        print(f"| {size} | {seconds:.3f} s | {1000 * seconds / size:.0f} ms |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--registries", type=int, nargs="+", help="time only our link, with these")
    sizes = parser.parse_args().registries
    if not is_isolated():
        os.execvp(ISOLATED[0], [*ISOLATED, sys.executable, *sys.argv])
    grow(sizes) if sizes else side_by_side()
