"""The text of a report: which facts it gives away, and in whose house style."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np
import polars as pl
from numpy.typing import NDArray

from .cases import chance, laterality
from .grammar import Grammar
from .vocabulary import MORPHOLOGIES, PHRASES, SITES, SUBSITES

# How often each kind of report leaves a fact out. These set the best accuracy that any model has.
OMITS = {
    "biopsy": {"site": 0.04, "subsite": 0.10, "side": 0.05, "histology": 0.08},
    "resection": {"site": 0.0, "subsite": 0.04, "side": 0.02, "histology": 0.01},
    "addendum": {"site": 0.20, "subsite": 0.30, "side": 0.20, "histology": 0.20},
}

# Pairs of morphologies, as "8070/3 8071/3", that share a microscopic finding.
_LOOK_ALIKES = [
    f"{one} {other}"
    for one, other in product(MORPHOLOGIES, repeat=2)
    if set(MORPHOLOGIES[one]["findings"]) & set(MORPHOLOGIES[other]["findings"])
]


@dataclass(frozen=True)
class Style:
    """How one registry's laboratories write."""

    favorites: NDArray[np.int64]  # [rule]
    typo_rate: float
    capitals: bool


def draw_style(rng: np.random.Generator) -> Style:
    return Style(_grammar().draw_favorites(rng), rng.uniform(0.01, 0.08), rng.random() < 0.2)


def write(reports: pl.DataFrame, styles: Sequence[Style], rng: np.random.Generator) -> pl.Series:
    """The text of each report, in the style that its `author` column numbers."""
    author = reports["author"].to_numpy()
    text = _grammar().expand(
        "kind",
        _bind_facts(reports, rng),
        author=author,
        favorites=np.stack([style.favorites for style in styles]),
        typo_rate=np.array([style.typo_rate for style in styles]),
        rng=rng,
    )
    in_capitals = np.flatnonzero(np.array([style.capitals for style in styles])[author])
    return text.scatter(in_capitals, text.gather(in_capitals).str.to_uppercase())


@cache
def _grammar() -> Grammar:
    """The phrases, and a rule such as "symptom C50" for each wording of each code."""
    rules = PHRASES["house"] | PHRASES["rules"]
    rules |= {f"age {age}": [str(age)] for age in range(100)}
    rules |= {f"names {code}": names for code, names in SUBSITES.items()}
    for code, wording in MORPHOLOGIES.items():
        rules |= {f"{key} {code}": texts for key, texts in wording.items()}
    for code, site in SITES.items():
        for key in ("names", "symptom", "biopsy", "resection", "nearby"):
            if texts := getattr(site, key):
                rules[f"{key} {code}"] = texts
    return Grammar(rules, fixed=list(PHRASES["house"]))


def _bind_facts(reports: pl.DataFrame, rng: np.random.Generator) -> pl.DataFrame:
    """For each report, the rule that each fact of phrases.toml stands for."""

    def rule(key: str, code: pl.Expr) -> pl.Expr:
        return pl.format(key + " {}", code)

    def omits(fact: str) -> pl.Expr:
        rates = reports["kind"].replace_strict({kind: of[fact] for kind, of in OMITS.items()})
        return chance(rates.to_numpy(), len(reports), rng)

    def unless(condition: pl.Expr, fallback: str | pl.Expr, usual: pl.Expr) -> pl.Expr:
        fallback = pl.lit(fallback) if isinstance(fallback, str) else fallback
        return pl.when(condition).then(fallback).otherwise(usual)

    truth, rival, past = (pl.col(name).struct for name in ("truth", "rival", "past"))
    procedure = pl.col("kind").replace("addendum", "biopsy")
    no_site = omits("site")
    site = unless(no_site, "vague_site", rule("names", truth["site"]))
    side = laterality(truth["subsite"], truth["side"])
    other_side = laterality(rival["subsite"], truth["side"].replace({"1": "2", "2": "1"}))
    # A report must not rule out the patient's own tumor.
    same_type = rival["morphology"].str.head(4) == truth["morphology"].str.head(4)
    past_type = past["morphology"].str.head(4) == truth["morphology"].str.head(4)
    looks_alike = pl.format("{} {}", rival["morphology"], truth["morphology"]).is_in(_LOOK_ALIKES)
    same_place = (rival["subsite"] == truth["subsite"]) & (other_side == side)
    return reports.select(
        "kind",
        age=rule("age", pl.col("age")),
        sex=rule("sex", pl.col("sex")),
        cut_up=procedure + "_cut_up",
        procedure=pl.format("{} {}", procedure, truth["site"]),
        symptom=rule("symptom", truth["site"]),
        nearby=rule("nearby", truth["site"]),
        site=site,
        subsite=unless(no_site | omits("subsite"), site, rule("names", truth["subsite"])),
        side=unless(omits("side"), "nothing", rule("side", side)),
        histology=unless(omits("histology"), "vague_histology", rule("names", truth["morphology"])),
        findings=rule("findings", truth["morphology"]),
        behavior=rule("behavior", truth["morphology"].str.tail(1)),
        rival=unless(same_type, "mimic", rule("names", rival["morphology"])),
        rival_findings=unless(
            same_type | looks_alike, "mimic", rule("findings", rival["morphology"])
        ),
        other_side=unless(same_place, "nothing", rule("side", other_side)),
        other_subsite=unless(
            same_place, rule("nearby", truth["site"]), rule("names", rival["subsite"])
        ),
        past_site=unless(past["site"] == truth["site"], "elsewhere", rule("names", past["site"])),
        past_histology=unless(
            past_type | (past["site"] == truth["site"]),
            "unnamed_tumor",
            rule("names", past["morphology"]),
        ),
    )
