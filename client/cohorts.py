"""Each patient stays for ever in the cohort of their first import.

The ledger remembers that under a keyed hash of their identifier, which outlives their records.
"""

import hashlib
import json
from collections.abc import Callable

import polars as pl

from ..records.identifiers import stems
from ..study.errors import EpsiloError
from .home import RegistryHome

_AT_ONCE = 100_000
_SPELL = (
    "INSERT INTO patients VALUES (?, ?, ?) "
    "ON CONFLICT (stem) DO UPDATE SET spelling = excluded.spelling"
)


def concealer(home: RegistryHome) -> Callable[[str], str]:
    """Return the registry's keyed hash of identifiers."""
    keyed = hashlib.blake2b(key=home.identity.cohort_key, digest_size=16)

    def conceal(text: str) -> str:
        (own := keyed.copy()).update(text.encode())
        return own.hexdigest()

    return conceal


def assign_cohorts(
    home: RegistryHome,
    patients: pl.Series,
    cohort: str,
    refuse: Callable[[str], EpsiloError] | None,
) -> tuple[pl.Series, int]:
    """Return each patient's cohort, and how many patients are new. Call it in a transaction.

    `refuse` makes the error for a patient who is known under another spelling. Without it, the
    new spelling stands.
    """
    conceal, cohorts, count = concealer(home), [], 0
    query = "SELECT * FROM patients WHERE stem IN (SELECT value FROM json_each(?))"
    anyone = home.database.first("SELECT 1 FROM patients LIMIT 1")  # a first import is the largest
    for start in range(0, len(patients), _AT_ONCE):
        piece = patients.slice(start, _AT_ONCE)
        names, first, second = (own.to_list() for own in (piece, *stems(piece)))
        hidden = {text: conceal(text) for text in {*names, *first, *second}}
        found = home.database.run(query, json.dumps(sorted(hidden.values()))) if anyone else []
        known, new = {row["stem"]: row for row in found}, {}
        for patient, *readings in zip(names, first, second, strict=True):
            spelling, one, other = hidden[patient], hidden[readings[0]], hidden[readings[1]]
            rows = [known[stem] for stem in (one, other) if stem in known] if known else []
            cohorts.append(rows[0]["cohort"] if rows else cohort)
            count += not rows
            if rows and any(row["spelling"] == spelling for row in rows):
                continue
            if rows and refuse and any(row["spelling"] for row in rows):
                raise refuse(patient)
            new[one] = new[other] = spelling, cohorts[-1]
        home.database.run_many(_SPELL, ((stem, *new[stem]) for stem in sorted(new)))
    return pl.Series(cohorts, dtype=pl.String), count


def forget_spellings(home: RegistryHome) -> None:
    """Let each patient be spelled anew, in the same cohort. No record may be left."""
    home.database.run("UPDATE patients SET spelling = ''")
