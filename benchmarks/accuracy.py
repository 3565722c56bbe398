"""Accuracy at a fixed epsilon, with the default settings. docs/accuracy.md has the method."""

import argparse
import math
import tempfile
import time
import warnings
import zlib
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl

from epsilo.evaluation.metrics import compare
from epsilo.models import bags, glossary, linear
from epsilo.records.reading import read_records
from epsilo.simulation import sweep
from epsilo.simulation.synthetic import write_reports, write_study
from epsilo.study.coders import Attachments
from epsilo.study.loading import load_study

import usual_recipe

EPSILONS = [1, 3, 8, math.inf]


def show(title, figures):
    print(f"| {title} | {' | '.join(f'{figure:.3f}' for figure in figures)} |", flush=True)


def run(study, files, **options):
    defaults = {"epsilons": EPSILONS, "repeats": 3, "registry_column": "registry"}
    defaults["workers"] = 1  # other processes would not see the patches, nor count in the times
    return sweep(study, *files, baselines=False, **defaults | options)


def show_run(title, results, figures=("accuracy", "macro_f1")):
    for figure in figures:
        show(f"{title}: {figure}", results.summary()[figure])


def open_set(data, study, folder):
    files = [data / folder / f"{part}.parquet" for part in ("train", "test")]
    return load_study(data.parent / "studies" / f"{study}.toml"), files


def side_by_side(data, scratch):
    study, files = open_set(data, "tcga-coding", "tcga-reports")
    shared = run(study, files, adapt=True)
    show_run("Epsilo", shared, ("accuracy", "macro_f1", "seconds"))
    own = shared.by_registry.group_by("epsilon", maintain_order=True).agg(
        pl.col("^.*accuracy$").mean()
    )
    show("On a registry's own patients", own["accuracy"])
    show("The same, adapted", own["adapted_accuracy"])
    show_run("Local noise", run(study, files, noises=["local"], epsilons=EPSILONS[:3]))

    # The peer gets its labels as Epsilo reads them, and is scored by the same function.
    reading = read_records(files[0], study, others=["registry"])
    labels = reading.patients.labels.T
    train = pl.DataFrame(
        {"registry": reading.others["registry"], "text": reading.patients.texts.to_list()}
        | {t: [str(c) if c >= 0 else None for c in labels[i]] for i, t in enumerate(study.tasks)}
    )
    test, rows = read_records(files[1], study).patients, []
    texts = test.texts.to_list()
    for epsilon in usual_recipe.TUNED:
        for seed in range(3):
            start = time.perf_counter()
            codes = usual_recipe.train_and_predict(train, texts, [*study.tasks], epsilon, seed)
            cost = {"epsilon": epsilon, "seconds": time.perf_counter() - start}
            for predicted, truth in zip(codes.values(), test.labels.T, strict=True):
                rows.append(cost | compare(np.array(predicted, dtype=int), truth))
    means = pl.DataFrame(rows).group_by("epsilon", maintain_order=True).mean()
    for figure in "accuracy", "macro_f1", "seconds":
        show(f"The usual recipe: {figure}", means[figure])


def elsewhere(data, scratch):
    study, files = open_set(data, "tcga-coding", "tcga-reports")
    bare = study.model_copy(update={"attachments": Attachments()})
    show_run("TCGA with no descriptions", run(bare, files))
    show_run("MedQuAD", run(*open_set(data, "medquad", "medquad")))


def generated(data, scratch):
    write_study(study := scratch / "study.toml")
    write_reports(test := scratch / "test.parquet", 3000, seed=1)
    for patients, repeats in (2000, 3), (20_000, 1), (200_000, 1):
        write_reports(train := scratch / f"{patients}.parquet", patients)
        epsilons = EPSILONS[: 2 if patients > 100_000 else None]
        results = run(study, [train, test], repeats=repeats, epsilons=epsilons)
        show_run(f"{patients:,} generated patients", results, ("accuracy", "macro_f1", "seconds"))


MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ENCODER = f"kind = 'transformer', encoder = '{MINILM}', precision = 'bfloat16'"
HISAN = f"kind = 'hisan', embeddings = '{MINILM}', heads = 4, head_width = 32"
# Each model with its rounds, and its sampling rate on TCGA and on the generated patients.
DEEP = {
    "linear": ("", 40, 1, 1),
    "mtcnn": (f"kind = 'mtcnn', embeddings = '{MINILM}', max_tokens = 1000", 30, 0.25, 0.05),
    "hisan": (f"{HISAN}, max_tokens = 300", 30, 0.15, 0.03),
    "head": (f"{ENCODER}, max_tokens = 254", 30, 0.3, 0.006),
    "lora": (f"{ENCODER}, max_tokens = 126, train = 'lora'", 20, 0.05, 0.003),
    "all": (f"{ENCODER}, max_tokens = 126, train = 'all'", 20, 0.05, 0.003),
}
BARE_STUDY = """
name = "deep"
data.dataset = "pathology"
tasks.site.codes = "icd-o-3-site"
tasks.histology.codes = "icd-o-3-histology"
privacy = {{epsilon = 3, delta = 1e-5}}
model = {{{}}}
training = {{rounds = {}, sampling_rate = {}}}
"""


def show_deep(files, scratch, column):
    """Every kind of model, with no descriptions: site, histology and CPU seconds."""
    for name, (model, rounds, *rates) in DEEP.items():
        study = scratch / "deep.toml"
        study.write_text(BARE_STUDY.format(model, rounds, rates[column]))
        start = time.process_time()
        runs = run(study, files, epsilons=[3], repeats=1).runs
        show(name, [*runs["accuracy"], time.process_time() - start])


def deep(data, scratch):
    show_deep(open_set(data, "tcga-coding", "tcga-reports")[1], scratch, 0)


def deep_generated(data, scratch):
    write_reports(train := scratch / "train.parquet", 50_000)
    write_reports(test := scratch / "test.parquet", 600, seed=1)
    show_deep([train, test], scratch, 1)


def overriding(buffer, value):
    derive = linear.LinearCoder._derive_buffers

    def overridden(*arguments):
        buffers = derive(*arguments)
        return buffers | {buffer: np.full_like(buffers[buffer], value)}

    return patch.object(linear.LinearCoder, "_derive_buffers", overridden)


def ideas(data, scratch):
    """Take each idea away in turn, and score on a fifth of the training file."""
    study, files = open_set(data, "tcga-coding", "tcga-reports")
    bare = study.model_copy(update={"attachments": Attachments()})
    table = pl.read_parquet(files[0])
    aside = pl.Series([zlib.crc32(name.encode()) % 5 == 0 for name in table["patient_id"]])
    for rows, path in zip(
        (~aside, aside), files := [scratch / "t.pq", scratch / "v.pq"], strict=True
    ):
        table.filter(rows).write_parquet(path)
    removals = {
        "Nothing": patch.dict({}),
        "Matching descriptions": patch.object(glossary, "_BEST", 0),
        "Rare codes from descriptions": overriding("rare_priors", -1e3),
        "Larger scales for described words": patch.object(linear, "_DESCRIBED_BOOST", 0),
        "Site guides subsite": patch.object(linear, "find_parents", lambda study: {}),
        "The second pass": patch.object(linear, "_CONTEXT_SCALE", 0),
        "Prominence of words": patch.object(bags, "_PROMINENCE", 0),
        "Removing the common direction": overriding("common", 0),
    }
    for title, removal in removals.items():
        with removal:
            summary = run(study, files, epsilons=[1, 3], repeats=5).summary()
            undescribed = run(bare, files, epsilons=[1], repeats=5).summary()["accuracy"]
        show(f"Without: {title}", [*summary["accuracy"], *summary["macro_f1"], *undescribed])


if __name__ == "__main__":
    tables = side_by_side, elsewhere, generated, deep, deep_generated, ideas
    parts = {part.__name__: part for part in tables}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data sets")
    parser.add_argument("--part", choices=parts, default="side_by_side")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", module="opacus|torch")
    with tempfile.TemporaryDirectory() as folder:
        parts[arguments.part](arguments.data.resolve(), Path(folder))
