"""Who has which cancer, which reports they get, and how a registrar codes them."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from .vocabulary import SITES

# Within a list, the k-th code has weight k ** -exponent.
SITE_EXPONENT, SUBSITE_EXPONENT, HISTOLOGY_EXPONENT = 0.9, 1.1, 1.7
LATERALITIES = {"1": 0.49, "2": 0.46, "3": 0.005, "4": 0.015, "9": 0.03}  # of a paired subsite
WRONG_TUMOR = 0.01  # every code is another tumor's
MISCODED = 0.05  # one code is drawn afresh within the site, and so may still be right
MISSING = 0.02
MOST_REPORTS = 20

_CODES = pl.Series(list(SITES))
_FEMALE = np.array([site.female for site in SITES.values()])
_AGE = np.array([site.age for site in SITES.values()])
_SUBSITES = [[f"{code}.{digit}" for digit in site.subsites] for code, site in SITES.items()]
_MORPHOLOGIES = [site.histologies for site in SITES.values()]
_PAIRED = [f"{code}.{digit}" for code, site in SITES.items() for digit in site.paired]
_RESECTED = [code for code, site in SITES.items() if site.resection]


def long_tail(count: int, exponent: float) -> NDArray[np.float64]:
    """Probabilities that fall with rank."""
    weights = np.arange(1.0, count + 1) ** -exponent
    return weights / weights.sum()


def draw_case_mix(rng: np.random.Generator) -> NDArray[np.float64]:
    """A registry's weight for each site."""
    return long_tail(len(SITES), SITE_EXPONENT) * rng.lognormal(sigma=0.5, size=len(SITES))


def draw_patients(case_mix: NDArray[np.float64], rng: np.random.Generator) -> pl.DataFrame:
    """One patient for each row of `case_mix` [patient, site].

    `truth` is their tumor, and `coded` is what the registry recorded. `rival` is another tumor
    of the same site and `past` one of any site: reports mention both, to mislead.
    """
    count = len(case_mix)
    site = _choose(case_mix, rng)
    female = rng.random(count) < _FEMALE[site]
    past_site = _choose(case_mix * np.where(female[:, None], _FEMALE, 1 - _FEMALE), rng)
    patients = pl.DataFrame(
        {
            "sex": np.where(female, "F", "M"),
            "age": rng.normal(_AGE[site], 11).clip(18, 99).astype(np.int64),
            "truth": _draw_tumors(site, rng).to_struct(),
            "rival": _draw_tumors(site, rng).to_struct(),
            "past": _draw_tumors(past_site, rng).to_struct(),
        }
    )
    return patients.with_columns(coded=_code(patients, _draw_tumors(site, rng), rng))


def draw_reports(patients: pl.DataFrame, rng: np.random.Generator) -> pl.DataFrame:
    """Repeat each patient's row for each of their reports, with its `number`, `kind` and `date`."""
    # A geometric count whose rate varies: most patients have one report and a few have many.
    counts = rng.geometric(rng.beta(7, 3.6, len(patients))).clip(max=MOST_REPORTS)
    owner = np.repeat(np.arange(len(patients)), counts)
    first = (np.cumsum(counts) - counts)[owner]
    number = np.arange(len(owner)) - first + 1
    elapsed = np.cumsum(rng.integers(3, 45, len(owner)))
    days = rng.integers(9 * 365, size=len(patients))[owner] + elapsed - elapsed[first]

    reports = patients[owner]
    resected = reports["truth"].struct["site"].is_in(_RESECTED).to_numpy()
    resection = resected & (rng.random(len(owner)) < np.where(number == 2, 0.8, 0.3))
    addendum = (number > 1) & (rng.random(len(owner)) < np.where(number == 2, 0.25, 0.6))
    return reports.with_columns(
        number=number,
        kind=np.select([addendum, resection], ["addendum", "resection"], "biopsy"),
        date=pl.Series(np.datetime64("2015-01-01") + days.astype("timedelta64[D]")).cast(pl.String),
    )


def chance(
    probability: float | NDArray[np.float64], count: int, rng: np.random.Generator
) -> pl.Expr:
    """A column of `count` coin tosses."""
    return pl.lit(pl.Series(rng.random(count) < probability))


def _choose(weights: NDArray[np.float64], rng: np.random.Generator) -> NDArray[np.int64]:
    totals = weights.cumsum(axis=1)
    return (totals > rng.random((len(totals), 1)) * totals[:, -1:]).argmax(axis=1)


def _choose_within(
    site: NDArray[np.int64], codes: Sequence[list[str]], exponent: float, rng: np.random.Generator
) -> pl.Series:
    lengths = np.array([len(of_site) for of_site in codes])
    listed = np.arange(lengths.max()) < lengths[site, None]
    rank = _choose(listed * long_tail(listed.shape[1], exponent), rng)
    return pl.Series(codes).gather(site).list.get(pl.Series(rank))


def _draw_tumors(site: NDArray[np.int64], rng: np.random.Generator) -> pl.DataFrame:
    """`side` is the laterality that the tumor has if its subsite is paired."""
    return pl.DataFrame(
        {
            "site": _CODES.gather(site),
            "subsite": _choose_within(site, _SUBSITES, SUBSITE_EXPONENT, rng),
            "morphology": _choose_within(site, _MORPHOLOGIES, HISTOLOGY_EXPONENT, rng),
            "side": rng.choice(list(LATERALITIES), len(site), p=list(LATERALITIES.values())),
        }
    )


def laterality(subsite: pl.Expr, side: pl.Expr) -> pl.Expr:
    """The NAACCR code: `side` where the subsite has one."""
    return pl.when(subsite.is_in(_PAIRED)).then(side).otherwise(pl.lit("0"))


def _code(patients: pl.DataFrame, mistakes: pl.DataFrame, rng: np.random.Generator) -> pl.Expr:
    """The labels, with a registrar's errors and gaps."""
    count = len(patients)
    tumor = pl.when(chance(WRONG_TUMOR, count, rng)).then("past").otherwise("truth")
    same_site = tumor.struct["site"] == pl.col("truth").struct["site"]
    subsite, morphology, side = (
        pl.when(same_site & chance(MISCODED, count, rng))
        .then(mistakes[name])
        .otherwise(tumor.struct[name])
        for name in ("subsite", "morphology", "side")
    )
    has_site, has_subsite, has_morphology, has_side = (
        chance(1 - rate, count, rng) for rate in (MISSING / 2, MISSING, MISSING, MISSING)
    )
    return pl.struct(
        site=pl.when(has_site).then(tumor.struct["site"]),
        subsite=pl.when(has_site & has_subsite).then(subsite),
        histology=pl.when(has_morphology).then(morphology.str.head(4)),
        laterality=pl.when(has_side).then(laterality(subsite, side)),
        behavior=pl.when(has_morphology).then(morphology.str.tail(1)),
    )
