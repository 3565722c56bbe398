"""Times every command as its user runs it, on generated reports. docs/speed.md has the method."""

import argparse
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import polars as pl
import psutil

from epsilo.client.store import add_records
from epsilo.simulation.loopback import LoopbackFederation
from epsilo.simulation.synthetic import generate_batches, write_study

MODEL = "sweep/models/epsilon-3-shared-1"
ALONE = f"""
--help
account --sampling-rate 0.01 --noise-multiplier 4 --steps 10000 --delta 1e-5
synth --patients {{patients}} --out more.parquet --seed 2
check study.toml reports.csv
simulate study.toml --train reports.csv --registries {{registries}} --no-baselines --out sweep
predict {MODEL} reports.csv --out coded.csv
evaluate {MODEL} reports.csv
recalibrate {MODEL} reports.csv --out recalibrated
gate gates.toml {MODEL} reports.csv --against recalibrated
drift {MODEL} reports.csv more.parquet
adapt {MODEL} reports.csv --out adapted
"""
TOGETHER = """
registry add reports.csv --dataset pathology --home a
coordinator submit study.toml --home coordinator
registry approve generated-reports --yes --home b
registry approve generated-reports --yes --home a
coordinator wait generated-reports --home coordinator --out model
coordinator status --home coordinator
coordinator log --home coordinator
registry studies --home a
registry budget --home a
registry policy --home a
registry models --home a
registry log --home a
registry doctor --home a
registry promote model --home a
registry remove P0-0000001 --home a
registry backup --home a --out a.zip
registry restore a.zip --home restored --spent 0
"""
# A process starts with its parent's peak memory, so a small one does the measuring.
METER = """
import resource, subprocess, sys, time
start, status = time.perf_counter(), subprocess.call(sys.argv[1:])
seconds, used = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
print(f"{seconds:.2f} | {used.ru_utime + used.ru_stime:.2f} | {used.ru_maxrss * 1024 / 1e9:.2f}")
sys.exit(status)
"""


def generate(path, reports, words):
    """Return how many patients there are. A long report is its own text, and then others'."""
    left, patients = reports, 0
    with path.open("wb") as file:
        for batch in generate_batches(reports):
            parts = [pl.col("text").shuffle(n) if n else "text" for n in range(words // 120 or 1)]
            batch = batch.with_columns(text=pl.concat_str(parts, separator="\n")).head(left)
            batch.write_csv(file, include_header=left == reports)
            patients += batch["patient_id"].n_unique()
            if not (left := left - len(batch)):
                return patients


def run(line, folder):
    words = shlex.split(line)
    command = [sys.executable, "-c", METER, sys.executable, "-m", "epsilo.cli", *words]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode not in (0, 1):  # 1 is a verdict
        raise SystemExit(f"{line}: {done.stderr}")
    name = " ".join(words[: 1 + (words[0] in ("registry", "coordinator"))])
    print(f"| {name} | {done.stdout.splitlines()[-1]} |", flush=True)


def federate(folder):
    """One registry holds all the reports, and the other a few."""
    with LoopbackFederation(folder) as federation:
        federation.enrol("a", "--console", "off")
        generate(few := folder / "few.csv", 100, 0)
        add_records(federation.enrol("b", "--console", "off"), few, dataset="pathology")
        for line in TOGETHER.strip().splitlines():
            run(line, folder)
        services = [Path(f"/proc/{child.pid}/status") for child in psutil.Process().children()]
        peak = max(int(path.read_text().split("VmHWM:")[1].split()[0]) for path in services)
        print(f"| registry run | | | {peak * 1024 / 1e9:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reports", type=int, nargs="+", default=[1000, 100_000])
    parser.add_argument("--words", type=int, default=0, help="make each report about so long")
    parser.add_argument("--registries", type=int, default=6, help="in the simulation")
    options = parser.parse_args()
    for reports in options.reports:
        print(f"\n| {reports:,} reports | Seconds | CPU seconds | Peak GB |\n|---|---|---|---|")
        with tempfile.TemporaryDirectory() as name:
            patients = generate((folder := Path(name)) / "reports.csv", reports, options.words)
            write_study(folder / "study.toml")
            (folder / "gates.toml").write_text("[[require]]\naccuracy = 0.5\n")
            for line in ALONE.strip().splitlines():
                run(line.format(patients=patients, registries=options.registries), folder)
            federate(folder)
