"""Measures each kind of study, beside the obvious library. docs/kinds.md has the figures.

It needs lifelines. Every time is for one thread, and leaves out reading the files.
"""

import argparse
import math
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.utils import concordance_index
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import MultiLabelBinarizer
from sklearn.svm import LinearSVC

from epsilo.evaluation import load
from epsilo.models.corpus import Corpus
from epsilo.records.reading import read_records
from epsilo.simulation import sweep
from epsilo.simulation.synthetic.cohorts import generate_cases, generate_cohort
from epsilo.study.kinds import list_ancestors
from epsilo.study.loading import load_study

import kind_studies as studies

EXAMPLES = Path(__file__).parents[1] / "examples"
ENCODERS = "linear", "cnn", "lstm"
CURVE = [1, 3, 8, math.inf]


def run(title, study, train, test, figures, **options):
    """Print the means over the repeats, and return the results."""
    results = sweep(study, train, test, baselines=False, workers=1, **options)
    repeats = results.runs.group_by("epsilon", "repeat", maintain_order=True)
    for (epsilon,), own in repeats.agg(pl.col(*figures, "seconds").mean()).group_by(
        "epsilon", maintain_order=True
    ):
        means = ", ".join(f"{n} {own[n].mean():.3f} ± {own[n].std() or 0:.3f}" for n in figures)
        print(f"{title}, ε = {epsilon:g}: {means}; {own['seconds'].median():.2f} s", flush=True)
    return results


def timed(work):
    start = time.perf_counter()
    return work(), f"{time.perf_counter() - start:.3f} s"


def open_run(folder, epsilon):
    return load(folder / "models" / f"epsilon-{epsilon:g}-shared-1")


def tables(data, work):
    files = [data / f"heart-disease/{part}.csv" for part in ("train", "test")]
    study = load_study(data.parent / "studies/heart-disease.toml")
    results = run(
        "Heart disease",
        study,
        *files,
        ["accuracy"],
        epsilons=[1, math.inf],
        repeats=10,
        registry_column="registry",
    )
    print(
        "Over hospitals:", results.by_registry.group_by("epsilon").agg(pl.mean("accuracy")).rows()
    )
    train, test = (pl.read_csv(file).to_dummies(list(study.data.categorical)) for file in files)
    inputs = [
        name for name in train.drop("patient_id", "registry", "disease").columns if name in test
    ]
    fitted, seconds = timed(
        lambda: LogisticRegression(solver="newton-cholesky").fit(train[inputs], train["disease"])
    )
    print(f"scikit-learn, pooled: {fitted.score(test[inputs], test['disease']):.3f}; {seconds}")


def survival(data, work):
    files = [data / f"tcga-brca/{part}.csv" for part in ("train", "test")]
    study = data.parent / "studies/tcga-brca.toml"
    run(
        "TCGA-BRCA",
        study,
        *files,
        ["c_index"],
        epsilons=[1, 3, math.inf],
        repeats=10,
        registry_column="registry",
    )
    train, test = (pl.read_csv(file).drop("patient_id", "registry").to_pandas() for file in files)
    cox, seconds = timed(lambda: CoxPHFitter(penalizer=0.1).fit(train, "days", "died"))
    print(f"lifelines, pooled: {cox.score(test, 'concordance_index'):.3f}; {seconds}")

    (cohort := generate_cohort(20_000).drop_nulls("mass")).write_parquet(file := work / "c.parquet")
    study = load_study(EXAMPLES / "survival.toml")
    stages = (pl.col("stage").eq(stage).alias(stage) for stage in ("II", "III", "IV"))
    frame = cohort.select("age", "mass", *stages, pl.col("treated") == "yes", "days", "died")
    cox, seconds = timed(lambda: CoxPHFitter().fit(frame.cast(float).to_pandas(), "days", "died"))
    print(f"lifelines, {len(cohort):,} patients:", cox.hazard_ratios_.round(3).to_dict(), seconds)
    exact = {"clip": 100, "rounds": 100, "held_back": 0}
    for name, epsilon, keys in ("unclipped", math.inf, exact), ("default", 3, {}):
        own = study.model_copy(update={"training": study.training.model_copy(update=keys)})
        run(f"Generated, {name}", own, file, file, ["c_index"], epsilons=[epsilon], out=work / name)
        (ratios,) = (work / name).glob("models/*/death-hazard-ratios.csv")
        print(pl.read_csv(ratios).select("column", "level", pl.col("hazard_ratio").round(3)).rows())


def combined(data, work):
    files = [data / f"tcga-reports/{part}.parquet" for part in ("train", "test")]
    for title, text, table in (
        ("Report", True, False),
        ("Age and sex", False, True),
        ("Both", True, True),
    ):
        study = studies.reports_survival(work, text=text, table=table)
        run(
            title,
            study,
            *files,
            ["c_index"],
            epsilons=[1, 3, math.inf],
            repeats=3,
            registry_column="registry",
        )
    train, test = (
        pl.read_parquet(file).drop_nulls(["age", *studies.DEATH.values()]) for file in files
    )
    words = TfidfVectorizer(max_features=200, sublinear_tf=True, max_df=0.5)

    def frame(part):
        own = pl.DataFrame(words.transform(part["text"]).toarray())
        return own.hstack(
            part.select("age", pl.col("sex") == "male", *studies.DEATH.values()).cast(float)
        ).to_pandas()

    cox, seconds = timed(
        lambda: (
            words.fit(train["text"])
            and CoxPHFitter(penalizer=0.1).fit(frame(train), "os_days", "os_event")
        )
    )
    risks = cox.predict_partial_hazard(frame(test))
    index = concordance_index(test["os_days"], -risks, test["os_event"])
    print(f"lifelines on 200 words: {index:.3f}; {seconds}")


def sequences(data, work):
    for kind in ENCODERS:
        study, *files = studies.synthea(data, work, kind)
        run(f"Synthea, {kind}", study, *files, ["auroc"], epsilons=CURVE)
    train, test = (read_records(own, study).patients for own in files)
    used = np.unique(Corpus.of(study, train).events.ids)

    def describe(part):
        counts = Corpus.of(study, part).event_bags.mentions[:, used].toarray()
        return np.column_stack([part.inputs["birthyear"], part.inputs["sex"], counts])

    def grow(disease):
        known, due = (part.targets["disease"].list.contains(disease) for part in (train, test))
        trees = HistGradientBoostingClassifier(max_depth=3, learning_rate=0.05)
        return roc_auc_score(
            due, trees.fit(describe(train), known).predict_proba(describe(test))[:, 1]
        )

    areas, seconds = timed(lambda: [grow(disease) for disease in range(len(studies.DISEASES))])
    print(f"Gradient-boosted trees: {np.mean(areas):.3f}; {seconds}")


def hierarchy(data, work):
    """As typed, a code counts only where it was written, and no four-digit code is given."""
    files, study = (
        [data / f"cantemist/{p}.parquet" for p in ("train", "test")],
        studies.cantemist(data, work),
    )
    run(
        "Cantemist",
        study,
        *files,
        ["micro_f1"],
        epsilons=CURVE,
        registry_column="registry",
        out=work / "runs",
    )
    (train, test), parents = map(pl.read_parquet, files), study.tasks["codes"].parents

    def split(column):
        return [set(own.split(";")) - {"", "none"} for own in column.fill_null("")]

    def close(lists):
        return [own.union(*(list_ancestors(code, parents) for code in own)) for own in lists]

    def f1(given, true):
        hits = sum(len(a & b) for a, b in zip(given, true, strict=True))
        return f"{2 * hits / sum(map(len, (*given, *true))):.3f}"

    for epsilon in CURVE:
        given = split(open_run(work / "runs", epsilon).predict(test["text"])["codes"])
        typed = [{code for code in own if "/" in code} for own in given]
        print(f"As typed, ε = {epsilon:g}: {f1(typed, split(test['codes']))}")
    for title, prepare in ("as typed", list), ("with ancestors", close):
        words, marks = TfidfVectorizer(sublinear_tf=True, min_df=2), MultiLabelBinarizer()
        known, svm = (
            marks.fit_transform(prepare(split(train["codes"]))),
            OneVsRestClassifier(LinearSVC(C=10)),
        )
        _, seconds = timed(lambda: svm.fit(words.fit_transform(train["text"]), known))  # noqa: B023
        given = marks.inverse_transform(svm.predict(words.transform(test["text"])))
        score = f1(list(map(set, given)), prepare(split(test["codes"])))
        print(f"Pooled SVM, {title}: {score}; {seconds}")


def size(data, work):
    """Every one of 4,577 codes has weights."""
    import resource

    codes = [f"c{number}" for number in range(4577)]
    parents = {code: f"c{number // 3}" for number, code in enumerate(codes[1:])}
    task = {"kind": "labels", "codes": codes, "parents": parents}
    study = studies.write_study(work, {}, {"codes": task}, training={"rounds": 2, "held_back": 0})
    reports = pl.read_parquet(data / "tcga-reports/train.parquet")
    typed = pl.Series([codes[-1 - number % 3052] for number in range(len(reports))])
    reports.with_columns(codes=typed).write_parquet(file := work / "many.parquet")
    run(
        "Two rounds",
        study,
        file,
        file,
        ["micro_f1"],
        epsilons=[math.inf],
        registries=2,
        out=work / "runs",
    )
    shape = tuple(open_run(work / "runs", math.inf).model.coder.weights.shape)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"Weights {shape}, peak {peak:.1f} GiB")


def attention(data, work):
    files = work / "train.parquet", work / "test.parquet"
    for title, keys in ("Without", {}), ("With label attention", {"label_attention": True}):
        run(
            title,
            studies.histologies(data, work, **keys),
            *files,
            ["macro_f1", "micro_f1"],
            epsilons=[3, math.inf],
        )
    linear = studies.histologies(data, work, linear=True)
    run("Linear", linear, *files, ["macro_f1", "micro_f1"], epsilons=[3, math.inf])


def cases(data, work):
    files = work / "train.parquet", work / "test.parquet"
    for seed, (file, patients) in enumerate(zip(files, (2000, 700), strict=True)):
        generate_cases(patients, seed=seed).write_parquet(file)
    first, second = (load_study(EXAMPLES / f"{name}.toml") for name in ("reports", "cases"))
    # Two studies at ε = 3 cost what one at 4.4 does.
    run("Single reports", first, *files, ["accuracy"], epsilons=[3, 4.4], out=work / "first")
    start = str(work / "first/models/epsilon-3-shared-1")
    run("Whole cases", second.starting_from(start), *files, ["accuracy"])
    train, test = (
        pl.read_parquet(file).with_columns(
            text=pl.concat_str(
                *(pl.col("text").shift(n).over("patient_id") for n in range(3)),
                separator=" ",
                ignore_nulls=True,
            )
        )
        for file in files
    )
    words = TfidfVectorizer().fit(train["text"])

    def fit(task):
        fitted = LinearSVC().fit(words.transform(train["text"]), train[task])
        return fitted.score(words.transform(test["text"]), test[task])

    scores, seconds = timed(lambda: [fit(task) for task in first.tasks])
    print(f"Pooled SVM on each report with the earlier ones: {np.mean(scores):.3f}; {seconds}")


def counts(data, work):
    study, file = studies.clinical(work), data / "tcga-reports/clinical.csv.gz"
    results = run("Counts", study, file, None, ["intervals_held"], repeats=20)
    print(results.runs.group_by("task").agg(pl.mean("intervals_held", "mean_error")).rows())
    run("Once more", study, file, None, ["intervals_held"], out=work / "runs")
    patients = pl.read_csv(file).drop_nulls(["site", *studies.DEATH.values()])

    def trace():
        patients.group_by("site", "year", "sex").len()
        return {
            site: KaplanMeierFitter().fit(own["os_days"], own["os_event"])
            for (site,), own in patients.group_by("site")
        }

    curves, seconds = timed(trace)
    shown = open_run(work / "runs", 1).model.coder.tabulate("survival").drop_nulls()
    exact = pl.Series(
        [curves[site].predict(end) for site, end in shown.select("site", "time").rows()]
    )
    held = ((shown["low"] <= exact) & (exact <= shown["high"])).mean()
    gap, sites = (shown["survival"] - exact).abs().median(), shown["site"].n_unique()
    print(f"Polars and lifelines: {seconds}. Of {len(shown)} points at {sites} sites,")
    print(f"{held:.3f} hold lifelines' curve, and the median gap is {gap:.3f}")


PARTS = tables, survival, combined, sequences, hierarchy, size, attention, cases, counts

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--parts", nargs="+", choices=[part.__name__ for part in PARTS])
    arguments = parser.parse_args()
    for part in PARTS:
        if part.__name__ in (arguments.parts or [part.__name__]):
            with tempfile.TemporaryDirectory() as work:
                part(arguments.data.resolve(), Path(work))
