"""Whether reports, or what a model makes of them, have changed from one period to the next."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.sparse import csr_array
from scipy.special import ndtri

from ..models.saved import Model
from ..records.patients import Indices
from ..records.reading import read_loosely
from ..records.sources import Files
from ..records.texts import split_texts
from ..records.words import hash_words
from ..study.errors import EpsiloError
from .cases import Cases
from .choices import require_reports
from .intervals import Numbers
from .outcomes import Outcomes
from .verdicts import Check, Gates, Verdict, conclude, rate

_FEWEST = 30  # patients
_NAMED = 8


@dataclass(frozen=True)
class _Signal:
    """Some numbers that each record has, whose means are watched."""

    subject: str
    tolerance: float
    read: Callable[[Outcomes], tuple[csr_array, Indices]]
    """Returns [records, numbers], and which records those are."""
    name: Callable[[int], str] | None = None
    only_falls: bool = False


def check_drift(model: Model, earlier: Files, later: Files, gates: Gates | None = None) -> Verdict:
    """Flag each change that is both larger than its tolerance and too clear to be luck.

    Labels are used where both periods have them.
    """
    require_reports(model.study, "A check for drift")
    gates, periods, hashes = gates or Gates(), [], []
    for files in earlier, later:
        patients = read_loosely(files, model.study)
        if len(patients.grouping) < _FEWEST:
            raise EpsiloError(f"{files}: Drift needs the reports of {_FEWEST} patients or more.")
        periods.append(Outcomes.of(model, patients))
        hashes.append(Cases(patients, pl.DataFrame()).sha256)
    signals = list(_list_signals(gates, periods))
    level = (1 - gates.confidence) / len(signals)
    checks = (_check(signal, periods, level) for signal in signals)
    return conclude(gates, model, hashes, filter(None, checks), None)


def _list_signals(gates: Gates, periods: list[Outcomes]) -> Iterator[_Signal]:
    limits, tasks = gates.drift, periods[0].model.study.tasks

    def words(period: Outcomes) -> tuple[csr_array, Indices]:
        return csr_array(period.corpus.bags.mentions, dtype=bool), np.arange(len(period.right))

    yield _Signal("words", limits.words, words, lambda bucket: _spell(bucket, periods))
    for name, field in periods[0].fields.items():
        if name in tasks:
            codes = (*tasks[name].code_list.codes, "no code")
            read = _mark_codes(field, len(codes))
            yield _Signal(f"{name} codes", limits.codes, read, codes.__getitem__)
        yield _Signal(f"{name} coverage", limits.coverage, _column(lambda o: o.automatic, field))
        sure = _column(lambda o: o.confidences, field)
        yield _Signal(f"{name} confidence", limits.confidence, sure)
        for subject, among in (
            ("accuracy", lambda o: o.counted),
            ("precision", lambda o: o.counted & o.automatic),
        ):
            right = _column(lambda o: o.right, field, among)
            yield _Signal(f"{name} {subject}", limits.accuracy, right, only_falls=True)


def _column(
    values: Callable[[Outcomes], np.ndarray],
    field: int,
    among: Callable[[Outcomes], np.ndarray] = lambda o: np.ones_like(o.right),
) -> Callable[[Outcomes], tuple[csr_array, Indices]]:
    def read(period: Outcomes) -> tuple[csr_array, Indices]:
        records = np.flatnonzero(among(period)[:, field])
        return csr_array(values(period)[records, field, None]), records

    return read


def _mark_codes(task: int, size: int) -> Callable[[Outcomes], tuple[csr_array, Indices]]:
    def read(period: Outcomes) -> tuple[csr_array, Indices]:
        codes = np.maximum(period.choices.codes[:, task], -1) % size
        records = np.arange(len(codes))
        return csr_array((np.ones(len(codes)), (records, codes)), (len(codes), size)), records

    return read


def _check(signal: _Signal, periods: list[Outcomes], level: float) -> Check | None:
    means, variances, patients = [], [], []
    for period in periods:
        values, records = signal.read(period)
        owners = np.unique(period.patients.grouping.owners[records], return_inverse=True)[1]
        if (count := owners.max(initial=-1) + 1) < _FEWEST:
            return None
        mean, variance = _average(values, owners)
        means.append(mean)
        variances.append(variance)
        patients.append(count)
    was, now = means
    change = was - now if signal.only_falls else np.abs(now - was)
    # A small period may not show a number's spread at all, so the larger stands for both.
    spread = np.maximum(variances[0] * patients[0], variances[1] * patients[1])
    luck = np.sqrt(spread * (1 / patients[0] + 1 / patients[1]))
    clear = -ndtri(level / 2 / max(1, np.count_nonzero(was + now)))
    flagged = np.flatnonzero((change > signal.tolerance) & (change > clear * luck))
    if signal.name is None:
        finding = f"goes from {was[0]:.3f} to {now[0]:.3f}"
    elif len(flagged):
        largest = flagged[np.argsort(-change[flagged], kind="stable")][:_NAMED].tolist()
        listed = (f"{signal.name(i)} ({was[i]:.0%} to {now[i]:.0%})" for i in largest)
        finding = f"{len(flagged):,} are in a changed share of reports: {', '.join(listed)}"
    else:
        finding = "none is in a clearly changed share of reports"
    return Check(
        gate="drift", subject=signal.subject, result=rate(not len(flagged)), finding=finding
    )


def _average(values: csr_array, owners: Indices) -> tuple[Numbers, Numbers]:
    """Return the means over records, and their variances given that patients are what is drawn."""
    count, sizes = len(owners), np.bincount(owners).astype(np.float64)
    by_patient = csr_array((np.ones(count, np.float32), (owners, np.arange(count))))
    sums = csr_array(by_patient @ values)
    mean = np.ones(len(sizes)) @ sums / count
    squares = (
        np.ones(len(sizes)) @ sums.power(2) - 2 * mean * (sizes @ sums) + mean**2 * (sizes @ sizes)
    )
    return mean, squares.clip(min=0) / count**2


def _spell(bucket: int, periods: list[Outcomes]) -> str:
    """Return a word that is in this bucket, from a report that has one."""
    for period in periods:
        tokens = period.corpus.words
        if (places := tokens.ids == bucket).any():
            record = np.searchsorted(tokens.starts, places.argmax(), side="right") - 1
            text = next(split_texts(period.patients.texts.gather(np.array([record]))))
            words = text.str.to_lowercase().str.extract_all(r"[\p{L}\p{N}]+")[0]
            hashed = hash_words(words)
            return next(iter(words.gather(hashed.owners()[hashed.ids == bucket])), "?")[:40]
    return "?"
