"""The studies and files of `kinds.py`. Each function takes the data's folder and a scratch one."""

import datetime

import polars as pl
import tomli_w

from epsilo.records.sources import Source
from epsilo.study.loading import load_study

CUT, WINDOW = datetime.date(2000, 1, 1), 3650
DISEASES = {
    "396275006": "osteoarthritis",
    "74474003": "gastrointestinal hemorrhage",
    "230690007": "stroke",
    "49436004": "atrial fibrillation",
    "53741008": "coronary arteriosclerosis",
}
YEARS = [365 * year for year in range(11)]
DEATH = {"time": "os_days", "event": "os_event"}


def write_study(work, data, tasks, **tables):
    study = {"name": "benchmark", "data": {"dataset": "d"} | data, "tasks": tasks}
    study |= {"privacy": {"epsilon": 3, "delta": 1e-5}} | tables
    (path := work / "study.toml").write_text(tomli_w.dumps(study), encoding="utf-8")
    return load_study(path)


def reports_survival(work, *, text, table):
    data = {"text": "text"} if text else {}
    if table:
        data |= {"numeric": {"age": [15, 90]}, "categorical": {"sex": ["female", "male"]}}
    death = {"kind": "survival", "intervals": [0, 365, 730, 1460, 2555, 12000]} | DEATH
    return write_study(work, data, {"death": death})


def synthea(data, work, kind):
    """Every third patient is for testing."""
    sources = []
    tables = (
        pl.read_csv(data / "synthea/patients.csv"),
        pl.read_parquet(data / "synthea/events.parquet"),
    )
    for part in "train", "test":
        for number, table in enumerate(tables):
            own = table.filter((pl.col("patient_id") % 3 == 0) == (part == "test"))
            own.write_parquet(work / f"{part}-{number}.parquet")
        sources.append(Source.of(work / f"{part}-*.parquet"))
    inputs = {"numeric": {"birth_year": [1905, 1990]}, "categorical": {"sex": ["F", "M"]}}
    task = {"kind": "labels", "codes": list(DISEASES), "within": WINDOW}
    study = write_study(
        work, inputs | {"events": {"before": CUT}}, {"disease": task}, model={"kind": kind}
    )
    return study, *sources


def cantemist(data, work, **tables):
    """The list is public: each ICD-O-3 histology, with its behaviors, grades and the /H mark."""
    known = pl.read_csv(data / "icd-o-3/morphology_all_terms.csv", infer_schema=False)
    rows = []
    for histology in known.to_series().str.head(4).unique().sort():
        rows.append((histology, None))
        for behavior in "01236":
            code = f"{histology}/{behavior}"
            finer = ["/H", *("1234" if behavior in "36" else "")]
            rows += [(code, histology), *((code + end, code) for end in finer)]
    pl.DataFrame(rows, ["code", "parent"], orient="row").write_csv(work / "codes.csv")
    task = {"kind": "labels", "codes": "codes.csv"}
    return write_study(work, {"patient": "doc_id"}, {"codes": task}, **tables)


def histologies(data, work, *, linear=False, **model):
    """TCGA's site and histology, as one task of several codes, with ICD-O-3's wording."""
    wordings = [
        pl.read_csv(data / f"icd-o-3/{name}.csv", infer_schema=False).select(
            code=pl.first().str.head(length), label="label"
        )
        for name, length in (("sites", 3), ("morphology", 4))
    ]
    pl.concat(wordings).write_csv(work / "codes.csv")
    for part in "train", "test":
        reports = pl.read_parquet(data / f"tcga-reports/{part}.parquet")
        codes = pl.concat_str("site", "histology", separator=";", ignore_nulls=True)
        reports.select("patient_id", "text", codes=codes).write_parquet(work / f"{part}.parquet")
    task = {"kind": "labels", "codes": "codes.csv", "descriptions": "codes.csv"}
    if linear:
        return write_study(work, {}, {"codes": task})
    model = {"kind": "cnn", "width": 64, "max_tokens": 300, "words": 1500} | model
    return write_study(work, {}, {"codes": task}, model=model, training={"sampling_rate": 0.05})


def clinical(work):
    levels = {"site": "icd-o-3-site", "year": list(range(1978, 2014)), "sex": ["female", "male"]}
    tasks = {
        "incidence": {"kind": "incidence", "by": ["site", "year", "sex"]},
        "survival": {"kind": "kaplan-meier", "by": ["site"], "intervals": YEARS} | DEATH,
    }
    return write_study(work, {"categorical": levels}, tasks, privacy={"epsilon": 1, "delta": 1e-5})
