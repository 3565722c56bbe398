"""Studies, patients and plans for tests."""

import tempfile
import tomllib
from functools import cache, partial
from pathlib import Path

import numpy as np
import polars as pl
import tomli_w
import torch

from epsilo.client.holdings import Reports
from epsilo.evaluation.assessment import complete_model
from epsilo.models.blueprint import Noised, draw_blueprint
from epsilo.models.design import design_coder
from epsilo.models.inheritance import inherit
from epsilo.models.tallies import size_counts
from epsilo.models.weights import count_weights, load_weights, read_weights
from epsilo.privacy.accounting import state_provenance
from epsilo.privacy.calibration import plan_study
from epsilo.privacy.plan import Plan, Release
from epsilo.records.intake import MARKS, PATIENT, RECORD, join_pieces
from epsilo.records.reading import group_records
from epsilo.simulation.synthetic import describe_codes, generate_reports
from epsilo.simulation.synthetic.cohorts import (
    generate_cases,
    generate_cohort,
    generate_events,
    list_hierarchy,
)
from epsilo.simulation.virtual import engage, federate
from epsilo.study.loading import load_study
from epsilo.study.names import column_key
from epsilo.study.schema import Study

from encoders import attach_encoder

CPU = torch.device("cpu")
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
TINY_CNN = {"kind": "mtcnn", "embedding": 8, "filters": 6, "max_tokens": 128, "dropout": 0}
TINY_HISAN = {"kind": "hisan", "embedding": 8, "heads": 2, "head_width": 4, "max_tokens": 128}
TINY_BERT = {"kind": "transformer", "encoder": "bert", "chunk": 64, "max_tokens": 100}
MODELS = {
    "linear": {"words": 150},
    "mtcnn": TINY_CNN | {"words": 150},
    "hisan": TINY_HISAN | {"words": 150, "dropout": 0},
    "head": TINY_BERT,
    "lora": TINY_BERT | {"train": "lora", "rank": 2},
    "all": TINY_BERT | {"train": "all"},
    "big_bird": TINY_BERT | {"train": "all", "encoder": "big_bird"},
}
EACH_KIND = ["linear", "mtcnn", "hisan", "lora"]
WEIGHTS = {
    "ordinary": lambda rng, size: rng.normal(0, 0.5, size),
    "huge": lambda rng, size: rng.normal(0, 1e30, size),
    "cancelling": lambda rng, size: rng.choice([-999, 999], size),
    "near-tied": lambda rng, size: 1 + rng.normal(0, 1e-7, size),
    "not finite": lambda rng, size: rng.choice([0.1, np.nan, np.inf], size, p=[0.998, 1e-3, 1e-3]),
}
EXAMPLES = Path(__file__).parents[1] / "examples"


def make_study(**tables):
    descriptions = {
        task: {code: [wording] for code, wording in wordings.items()}
        for task, wordings in describe_codes().items()
    }
    defaults = {
        "name": "trial",
        "data": {"dataset": "pathology"},
        "tasks": {
            "site": {"codes": "icd-o-3-site"},
            "subsite": {"codes": "icd-o-3-subsite"},
            "histology": {"codes": "icd-o-3-histology"},
            "laterality": {"codes": "naaccr-laterality"},
        },
        "model": MODELS["linear"],
        "training": {"rounds": 3},
        "privacy": {"epsilon": 3, "delta": 1e-5},
        "attachments": {"descriptions": descriptions},
    }
    if family := tables.get("model", {}).get("encoder"):
        defaults["attachments"] |= attach_encoder(family)
    return Study.model_validate(defaults | tables)


@cache
def make_reports(patients, seed=0, registries=6):
    return generate_reports(patients, seed=seed, registries=registries).cast(pl.String)


def add_patient(reports, texts, identifier="P0-0000007x", **labels):
    """Return a neighbouring table. The new patient sorts into the middle of the others."""
    new = pl.DataFrame({"patient_id": identifier, "text": texts} | labels)
    return pl.concat([reports, new], how="diagonal")


def hold(study, reports, device=CPU):
    marks = pl.DataFrame({PATIENT: reports["patient_id"], RECORD: ""})
    marked = join_pieces([pl.DataFrame(schema=MARKS), marks.hstack(reports.rename(column_key))])
    return Reports(study, group_records([marked], study).patients, device)


def everyone(holdings):
    return np.arange(len(holdings.grouping))


def exact_blueprint(holdings):
    labels, words = (
        Noised(holdings.count(statistic)(everyone(holdings), bound=bound), deviation=0)
        for statistic, bound in (("labels", 100), ("words", 1))
    )
    return draw_blueprint(holdings.study, labels, words).model_dump_json()


def gradients_at(holdings, blueprint, draw):
    """Return the source of gradients at the weights `draw(rng, size)`, the same every time."""
    source = holdings.gradients(blueprint)
    weights = draw(np.random.default_rng(0), count_weights(source.model))
    load_weights(source.model, weights.astype(np.float32))
    return source


def make_plan(noise="shared", colluders=1, local_steps=1, delta=1e-6, **release):
    gradients = {"statistic": "gradients", "bound": 1.0, "noise_multiplier": 2.0} | release
    return Plan(
        noise=noise,
        colluders=colluders,
        delta=delta,
        held_back=0,
        local_steps=local_steps,
        releases=(Release(**gradients),),
    )


def baseline_plan(noise="shared"):
    """Epsilon 1 at delta 1e-6."""
    return make_plan(noise, sampling_rate=0.05, noise_multiplier=4.374, steps=400)


def make_model(kind="linear", **tables):
    """Return a model with random weights, shaped for 60 generated patients."""
    holdings = hold(make_study(model=MODELS[kind], **tables), make_reports(60))
    blueprint = exact_blueprint(holdings)
    source = gradients_at(holdings, blueprint, lambda rng, size: rng.normal(size=size))
    plan, weights = plan_study(holdings.study), read_weights(source.model)
    provenance = state_provenance(plan, kind="federated", registries={"a": "aa", "b": "bb"})
    return complete_model(holdings.study, blueprint, weights, provenance, None)


def simulate_study(study, reports):
    """Return the model that one virtual registry trains."""
    plan, design = plan_study(study), partial(design_coder, study, seed=0)
    if inheritance := inherit(study):
        design = lambda counts: inheritance.design  # noqa: E731
    engagements = engage({"a": hold(study, reports)}, plan, study, 0)
    trained = federate(engagements, study.training, design, seed=0)
    provenance = state_provenance(plan, kind="simulated", registries={"a": None})
    return complete_model(study, trained.blueprint, trained.weights, provenance, trained.quality)


@cache
def train_model():
    """Return one that is good enough to have thresholds."""
    study = make_study(
        model={"words": 600},
        training={"rounds": 30, "held_back": 0.3},
        privacy={"epsilon": 8, "delta": 1e-5},
        abstention={"accuracy": 0.85, "confidence": 0.9},
    )
    return simulate_study(study, make_reports(4000))


def write_example(folder, name, **tables):
    """Copy an example study, with further keys in its `tables`, and return its path."""
    study = tomllib.loads((EXAMPLES / f"{name}.toml").read_text(encoding="utf-8"))
    study |= {key: study.get(key, {}) | own for key, own in tables.items()}
    (folder / "data").mkdir(exist_ok=True)
    list_hierarchy().write_csv(folder / "data/codes.csv")
    (path := folder / f"{name}.toml").write_text(tomli_w.dumps(study), encoding="utf-8")
    return path


def load_example(name, **tables):
    with tempfile.TemporaryDirectory() as folder:
        return load_study(write_example(Path(folder), name, **tables))


@cache
def make_cohort(patients, seed=0, events=False):
    cohort = generate_cohort(patients, seed=seed)
    tables = [cohort, generate_events(cohort, seed=seed)] if events else [cohort]
    return pl.concat(tables, how="diagonal").cast(pl.String)


def make_records(study, patients, seed=0):
    """Return generated records for an example study, as one table."""
    if study.data.dataset == "cases":
        return generate_cases(patients, seed=seed).cast(pl.String)
    return make_cohort(patients, seed, bool(study.data.events))


def design_exactly(holdings):
    """Return the blueprint that counts without noise would give."""
    unsampled = holdings.study.training.model_copy(update={"sampling_rate": 1})  # quick to plan
    plan = plan_study(holdings.study.starting_from(None).model_copy(update={"training": unsampled}))
    counts = {
        name: Noised(holdings.count(name)(everyone(holdings), bound=release.bound), 0)
        for name, release in plan.by_statistic.items()
        if name in size_counts(holdings.study)
    }
    return design_coder(holdings.study, counts, seed=0).blueprint
