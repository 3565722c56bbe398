"""Registries, their patients and their reports, put together as one table."""

from collections.abc import Iterator
from numbers import Integral
from string import ascii_uppercase

import numpy as np
import polars as pl

from ...study.errors import EpsiloError
from .cases import draw_case_mix, draw_patients, draw_reports, long_tail
from .writing import draw_style, write

BATCH_PATIENTS = 5_000
MOST_REGISTRIES = 1_000
SIZE_EXPONENT = 0.7  # registry A is the largest, about 3.5 times the size of F
_WORLD, _SAMPLE = 0, 1  # separate random streams; the world's does not depend on the seed


def generate_reports(patients: int, *, registries: int = 6, seed: int = 0) -> pl.DataFrame:
    """Invented pathology reports, one a row, with each patient's rows adjacent and in date order.

    A patient has one tumor, whose labels are repeated on each of their reports. A few labels are
    wrong or null. Every seed draws new patients from the same registries, so one seed's reports
    can test a model trained on another's. Given enough patients, no registry is empty.
    """
    return pl.concat(generate_batches(patients, registries=registries, seed=seed))


def generate_batches(
    patients: int, *, registries: int = 6, seed: int = 0
) -> Iterator[pl.DataFrame]:
    """The rows of `generate_reports`, a few thousand whole patients at a time."""
    for name, value, least in (
        ("patients", patients, 1),
        ("registries", registries, 1),
        ("seed", seed, 0),
    ):
        if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
            raise EpsiloError(f"{name} is {value!r}. Give a whole number, {least} or more.")
    if registries > MOST_REGISTRIES:
        raise EpsiloError(f"registries is {registries}. Give at most {MOST_REGISTRIES}.")
    return _batches(patients, registries, seed)


def _batches(patients: int, registries: int, seed: int) -> Iterator[pl.DataFrame]:
    worlds = [np.random.default_rng([_WORLD, index]) for index in range(registries)]
    case_mix = np.stack([draw_case_mix(world) for world in worlds])  # [registry, site]
    styles = [draw_style(world) for world in worlds]
    names = pl.Series([_registry_name(index) for index in range(registries)])
    sizes = long_tail(registries, SIZE_EXPONENT)
    rng = np.random.default_rng([_SAMPLE, seed])

    for start in range(0, patients, BATCH_PATIENTS):
        serial = np.arange(start, min(start + BATCH_PATIENTS, patients))
        author = np.where(serial < registries, serial, rng.choice(registries, len(serial), p=sizes))
        batch = draw_patients(case_mix[author], rng).with_columns(
            patient_id=f"P{seed}-" + pl.Series(serial + 1).cast(pl.String).str.zfill(7),
            registry=names.gather(author),
            author=author,
        )
        reports = draw_reports(batch, rng)
        yield reports.select(
            "patient_id",
            pl.format("{}-{}", "patient_id", "number").alias("record"),
            "registry",
            "date",
            write(reports, styles, rng).alias("text"),
            pl.col("coded").struct.unnest(),
            "sex",
            "age",
        )


def _registry_name(index: int) -> str:
    """A to Z, then AA, AB and so on."""
    rest, last = divmod(index, len(ascii_uppercase))
    return (_registry_name(rest - 1) if rest else "") + ascii_uppercase[last]
