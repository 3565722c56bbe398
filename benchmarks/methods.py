"""Compares the mechanisms and strategies on TCGA. docs/mechanisms.md has the method."""

import argparse
from pathlib import Path

from epsilo.privacy.mechanisms import BUILT_IN
from epsilo.server.strategies import FLOWERS
from epsilo.simulation.audit import audit

from accuracy import open_set, run

LOCAL_STEPS = {"rounds": 20, "local_steps": 4}


def list_methods():
    """Yield a title, and the keys of [privacy] and [training]."""
    for name in BUILT_IN:
        yield name, {"mechanism": name, "noise": "local" if name == "laplace" else "shared"}, {}
    yield "nesterov", {"noise": "local"}, {}
    yield "nesterov, 8 bits", {"noise": "local"}, {"quantise": 8}
    for name in FLOWERS:
        yield name, {"noise": "local"}, {"strategy": name, **LOCAL_STEPS}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data sets")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--held-back", action="store_true", help="score them, for tuning")
    options = parser.parse_args()
    base, (train, test) = open_set(options.data.resolve(), "tcga-coding", "tcga-reports")
    print("| Method | Noise | Accuracy | Macro-F1 | Audited epsilon |")
    for title, privacy, training in list_methods():
        tables = {"privacy": privacy, "training": training}
        study = base.model_copy(
            update={k: getattr(base, k).model_copy(update=v) for k, v in tables.items()}
        )
        files = [train, None if options.held_back else test]
        means = run(study, files, epsilons=[3], repeats=options.repeats).summary()
        bound = "" if training else f"{audit(study).epsilon_lower_bound:.2f}"
        figures = " | ".join(f"{means[name].item():.3f}" for name in ("accuracy", "macro_f1"))
        print(f"| {title} | {study.privacy.noise} | {figures} | {bound} |", flush=True)
