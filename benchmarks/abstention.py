"""Coverage at a target accuracy, and whether intervals hold. docs/service.md has the method."""

import argparse
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import torch

from epsilo.client.holdings import Reports
from epsilo.evaluation import load
from epsilo.evaluation.assessment import CALIBRATION_GROUPS, assess, decide
from epsilo.evaluation.choices import choose
from epsilo.evaluation.outcomes import Outcomes
from epsilo.models.blueprint import Blueprint
from epsilo.models.design import design_coder
from epsilo.models.saved import assemble_coder
from epsilo.privacy.calibration import plan_study
from epsilo.records.reading import read_records
from epsilo.simulation import sweep
from epsilo.simulation.dealing import deal_evenly
from epsilo.simulation.synthetic import write_reports, write_study
from epsilo.simulation.virtual import engage, federate
from epsilo.study.loading import load_study
from epsilo.study.schema import Abstention, Privacy

from accuracy import open_set

CPU = torch.device("cpu")
COLUMNS = "accuracy", "coverage", "retained_accuracy", "record_coverage", "record_retained_accuracy"


def wanting(study, **keys):
    return study.model_copy(update={"abstention": Abstention(**keys)})


def show(title, study, files, epsilons, repeats, **options):
    options |= {"registry_column": "registry", "baselines": False}
    runs = sweep(study, *files, epsilons=epsilons, repeats=repeats, **options).runs
    means = runs.group_by("epsilon", "task", maintain_order=True).agg(pl.col(*COLUMNS).mean())
    print(f"{title}: epsilon, task, {', '.join(COLUMNS)}")
    print(means.write_csv(float_precision=3, include_header=False), flush=True)


def tcga(data, scratch):
    study, files = open_set(data, "tcga-coding", "tcga-reports")
    show("95%", wanting(study, accuracy=0.95), files, [3, 8, np.inf], 5)
    show("98%", study, files, [8, np.inf], 2)


def generate(scratch, patients, tested):
    write_study(path := scratch / "study.toml")
    files = [scratch / "train.parquet", scratch / "test.parquet"]
    for seed, (file, size) in enumerate(zip(files, (patients, tested), strict=True)):
        write_reports(file, size, seed=seed)
    return load_study(path), files


def generated(data, scratch):
    study, files = generate(scratch, 200_000, 10_000)
    show("98%", wanting(study, accuracy=0.98), files, [3], 1, out=scratch / "sweep")
    (folder,) = (scratch / "sweep" / "models").iterdir()
    for name, own in load(folder).model.assessment.tasks.items():
        print(name, own.reason, [(point.coverage, point.accuracy) for point in own.curve[::3]])


def classifier(data, scratch):
    """Thresholds beside the deep abstaining classifier, and that by its own extra class."""
    for study, files in (
        open_set(data, "tcga-coding", "tcga-reports"),
        generate(scratch, 20_000, 3000),
    ):
        for method in "thresholds", "classifier":
            out = scratch / f"{study.name}-{method}"
            show(method, wanting(study, accuracy=0.95, method=method), files, [8], 1, out=out)
        model = load(next((out / "models").iterdir())).model
        found = Outcomes.of(model, read_records(files[1], study).patients)
        for task, name in enumerate(study.tasks):
            kept = ~found.choices.declined[found.counted[:, task], task]
            right = found.right[found.counted[:, task], task][kept]
            print(f"Its own rule, {name}: {kept.mean():.3f}, {right.mean():.3f}", flush=True)


def check_field(assessment, field, blueprint, choices, population):
    """Yield whether each claim is true of the whole population, weighed as the evaluation was."""
    own, labels = list(assessment.tasks.values())[field], population.patients.labels
    counted, right, sure, auto = (
        a[:, field] for a in (*choices.judge(labels), *decide(assessment, choices.chances))
    )
    owners, figures = population.grouping.owners, own.figures
    weights = counted / np.bincount(owners, counted).clip(min=blueprint.weighing.cap)[owners]
    weights /= weights.sum()

    def holds(estimate, truth):
        return estimate.low <= truth <= estimate.high

    yield "accuracy", holds(figures.accuracy, weights @ right)
    order = np.argsort(choices.chances[:, field])
    groups = (np.cumsum(weights[order]) * CALIBRATION_GROUPS * 0.999999).astype(int)
    gaps = np.bincount(groups, (weights * (right - sure))[order])
    yield "calibration", holds(figures.calibration_error, np.abs(gaps).sum())
    if figures.macro_f1:
        kept = blueprint.locate_codes(population.study)[field]
        common = kept[np.argsort(list(blueprint.codes[field].values()))[-figures.macro_f1_codes :]]
        true, given = (a[:, field, None] == common for a in (labels, choices.codes))
        f1 = 2 * weights @ (true & given) / (weights @ true + weights @ given + 1e-12)
        yield "macro-F1", holds(figures.macro_f1, f1.mean())
    if own.threshold:
        coded = weights * auto
        yield "coverage", holds(figures.coverage, coded.sum())
        yield "retained accuracy", holds(figures.retained_accuracy, coded @ right / coded.sum())
    for unit, each in ("weight", weights), ("record", counted):
        yield f"target not missed, by {unit}", (each * auto) @ (right - own.target) >= 0


def hold_up(scratch, runs, patients, population_size, **tables):
    """Return, by figure and field, how often each held. Every run has new patients and noise."""
    study, files = generate(scratch, 1, population_size)
    study = study.model_copy(update=tables)
    population = Reports(study, read_records(files[1], study).patients, CPU)
    plan, held = plan_study(study), defaultdict(list)
    for seed in range(2, 2 + runs):
        write_reports(files[0], patients, seed=seed)
        own = read_records(files[0], study).patients
        dealt = deal_evenly(own.grouping, 3).items()
        registries = {name: Reports(study, own.select(records), CPU) for name, records in dealt}
        design = partial(design_coder, study, seed=seed)
        trained = federate(engage(registries, plan, study, seed), study.training, design, seed=seed)
        blueprint = Blueprint.model_validate_json(trained.blueprint)
        coder = assemble_coder(study, trained.blueprint, trained.weights)
        assessment, choices = (
            assess(study, blueprint, trained.quality),
            choose(coder, population.corpus),
        )
        for field, name in enumerate(assessment.tasks):
            for figure, verdict in check_field(assessment, field, blueprint, choices, population):
                held[figure, name].append(verdict)
    return held


def intervals(data, scratch):
    study = generate(scratch, 1, 1)[0]
    tables = {
        "privacy": Privacy(epsilon=8, delta=1e-5),
        "training": study.training.model_copy(update={"held_back": 0.3, "rounds": 15}),
        "abstention": Abstention(accuracy=0.85, confidence=0.9),
    }
    (scratch := scratch / "runs").mkdir()
    for (figure, name), held in sorted(hold_up(scratch, 100, 2500, 12_000, **tables).items()):
        print(f"| {figure} | {name} | {sum(held)} of {len(held)} |")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (tcga, generated, classifier, intervals)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data sets")
    parser.add_argument("--part", choices=parts, default="tcga")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        parts[arguments.part](arguments.data.resolve(), Path(folder))
