"""Invented patients for the kinds of study other than coding single reports.

Their outcomes follow the public rules below, so a model's estimates can be checked against them.
"""

from datetime import date
from pathlib import Path

import numpy as np
import polars as pl
from scipy.special import expit

from ...records.drafts import require_unused
from ...records.writing import write_table
from .reports import generate_reports
from .vocabulary import SITES, describe_codes

HAZARD_RATIOS = {"age": 1.03, "II": 1.6, "III": 2.8, "IV": 6.0, "treated": 0.6, "mass": 1.0}
"""For a year of age, for each stage against the first, for treatment and for body mass."""
CUT = date(2020, 1, 1)
"""Where the inputs of the generated events end."""

_STAGES = np.array(["I", "II", "III", "IV"])
_SPREAD = np.array(
    [
        "Confined to the organ.",
        "Invades nearby tissue.",
        "Regional lymph nodes are involved.",
        "Distant metastasis is present.",
    ]
)
_DAILY_HAZARD = 1 / 5000
_FOLLOW_UP = 3650  # days
_DRUGS = 40
_LATERALITIES = {"1": "right", "2": "left"}
_FILLERS = np.array(["Specimen received in formalin.", "Slides reviewed.", "Stains are pending."])


def generate_cohort(patients: int, *, registries: int = 6, seed: int = 0) -> pl.DataFrame:
    """One row for each patient: a report, a table of facts, several codes, and two outcomes."""
    rng = np.random.default_rng([2, seed])
    firsts = generate_reports(patients, registries=registries, seed=seed)
    firsts = firsts.unique("patient_id", keep="first", maintain_order=True)
    stages, treated = rng.choice(4, patients, p=[0.35, 0.3, 0.2, 0.15]), rng.random(patients) < 0.6
    by_stage = np.log([1, *(HAZARD_RATIOS[stage] for stage in _STAGES[1:])])
    risks = by_stage[stages] + np.log(HAZARD_RATIOS["treated"]) * treated
    risks += np.log(HAZARD_RATIOS["age"]) * (firsts["age"].to_numpy() - 60)
    deaths = rng.exponential(1 / (_DAILY_HAZARD * np.exp(risks)))
    ends = rng.uniform(0.1, 1.5, patients).clip(max=1) * _FOLLOW_UP
    mass = pl.Series(rng.normal(27, 5, patients).round(1))
    return firsts.select(
        "patient_id",
        "registry",
        "site",
        "sex",
        "age",
        year=pl.col("date").cast(pl.String).str.head(4),
        text=pl.col("text") + "\n" + pl.Series(_SPREAD[stages]),
        stage=_STAGES[stages],
        treated=np.where(treated, "yes", "no"),
        mass=mass.set(pl.Series(rng.random(patients) < 0.1), None),
        codes=pl.concat_str("subsite", "histology", separator=";", ignore_nulls=True),
        recurred=np.where(rng.random(patients) < expit(2 * risks - 1.5), "yes", "no"),
        days=np.ceil(np.minimum(deaths, ends)).astype(int),
        died=(deaths <= ends).astype(int),
    )


def list_hierarchy() -> pl.DataFrame:
    """The codes of a cohort's `codes`, with their parents and wording."""
    rows = [
        (code, code[:3] if task == "subsite" else None, wording)
        for task, wordings in describe_codes().items()
        for code, wording in wordings.items()
    ]
    return pl.DataFrame(rows, ["code", "parent", "label"], orient="row")


def generate_events(cohort: pl.DataFrame, *, seed: int = 0) -> pl.DataFrame:
    """Drugs before `CUT`, and diseases after it. One follows from a drug, one from two's order."""
    rng, rows = np.random.default_rng([3, seed]), []
    for patient, age in cohort.select("patient_id", "age").iter_rows():
        drugs = rng.integers(2, _DRUGS, rng.integers(2, 15))
        places, takes_both = rng.choice(len(drugs), 2, replace=False), rng.random() < 0.6
        if takes_both:
            drugs[places] = 0, 1
        days = np.sort(rng.choice(3650, len(drugs), replace=False)) - 3650
        rows += [
            (patient, day, f"D{drug:02}") for day, drug in zip(days.tolist(), drugs, strict=True)
        ]
        odds = {
            "diabetes": -2 + 2.5 * np.isin([2, 3], drugs).sum() + 0.04 * (age - 60),
            "kidney disease": -2.5 + 4 * (takes_both and places[0] > places[1]),
        }
        rows += [
            (patient, int(rng.integers(1800)), disease)
            for disease, own in odds.items()
            if rng.random() < expit(own)
        ]
    events = pl.DataFrame(rows, ["patient_id", "date", "code"], orient="row")
    return events.with_columns(date=pl.lit(CUT) + pl.duration(days="date"))


def generate_cases(patients: int, *, registries: int = 6, seed: int = 0) -> pl.DataFrame:
    """Three reports of each tumor. The first gives its site; its other facts come in any one."""
    rng, rows, wordings = np.random.default_rng([4, seed]), [], describe_codes()
    firsts = generate_reports(patients, registries=registries, seed=seed).unique(
        "patient_id", keep="first", maintain_order=True
    )
    known = firsts.select("patient_id", "registry", "site", "histology").drop_nulls()
    for patient, registry, site, histology in known.iter_rows():
        side = str(rng.choice(list(_LATERALITIES)))
        facts = [
            f"Specimen: {rng.choice(SITES[site].names)}.",
            f"Diagnosis: {wordings['histology'][histology]}.",
            f"Taken from the {_LATERALITIES[side]} side.",
        ]
        turns = [0, *rng.choice(3, 2, p=[0.5, 0.35, 0.15])]
        for turn in range(3):
            said = [fact for fact, own in zip(facts, turns, strict=True) if own == turn]
            text = " ".join([*said, rng.choice(_FILLERS)])
            rows.append((patient, registry, date(2022, 1 + turn, 1), text, site, histology, side))
    columns = ["patient_id", "registry", "date", "text", "site", "histology", "laterality"]
    return pl.DataFrame(rows, columns, orient="row")


def write_cohorts(folder: str | Path, patients: int = 3000) -> None:
    """Write what the example studies read: `train/` and `test/`, in a new folder."""
    require_unused(folder := Path(folder))
    write_table([list_hierarchy()], folder / "codes.csv")
    for seed, (part, count) in enumerate({"train": patients, "test": patients // 3}.items()):
        cohort = generate_cohort(count, seed=seed)
        write_table([cohort], folder / part / "patients.csv")
        write_table([generate_events(cohort, seed=seed)], folder / part / "events.csv")
        write_table([generate_cases(count, seed=seed)], folder / part / "cases.csv")
