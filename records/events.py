"""Joins a patient's rows of events, and of facts about them, into one record."""

import zlib

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ..study.codes import UnreadableCode, label_key
from ..study.kinds import Events
from ..study.schema import StudyFile
from ..study.tasks import Task
from .cells import Cells, says_nothing
from .inputs import EVENTS
from .intake import PATIENT
from .patients import MISSING, Indices, make_lists
from .targets import add_ancestors, read_label
from .words import BUCKETS

_EPOCH = 719_163  # the ordinal of 1 January 1970


class Histories:
    """Patients are numbered as they first appear. Nothing from the cut onward becomes an input."""

    def __init__(self, cells: Cells, settings: Events, *, predicting: bool = False) -> None:
        """A prediction is made today, so a study's fixed date does not apply to it."""
        self._settings, names = settings, cells.records[PATIENT]
        distinct = names.unique(maintain_order=True)
        numbered = names.replace_strict(distinct, range(len(distinct)), return_dtype=pl.Int64)
        self._owners, self._count = numbered.cast(pl.Int64).to_numpy(), len(distinct)
        self._cuts = np.full(self._count, np.inf)
        if settings.index:
            days = cells.days(settings.index)
            np.fmin.at(self._cuts, self._owners, days)
            if not predicting:
                uncut = np.zeros(len(names), bool)
                uncut[self._last(~uncut)[np.isinf(self._cuts)]] = True
                cells.refuse(settings.index, uncut, "gives no date, so the patient has no label")
        elif settings.before and not predicting:
            self._cuts[:] = settings.before.toordinal() - _EPOCH
        self._early, tables = np.ones(len(names), bool), []
        for code, date in settings.pairs:
            days, buckets = cells.days(date), cells.read(code, self._hash)
            undated = (buckets >= 0) & np.isnan(days)
            cells.refuse(code, undated, f"has no date under {date!r}, so the event is left out")
            # A row of facts has no date at all. One whose date cannot be read may be from later.
            typed = cells.read(date, lambda own: not says_nothing(own)) == 1
            doubtful = np.isnan(days) & (typed | undated) & np.isfinite(self._cuts[self._owners])
            self._early &= ~(days >= self._cuts[self._owners]) & ~doubtful
            since = days - self._cuts[self._owners]
            columns = {"owner": self._owners, "day": days, "since": since, "bucket": buckets}
            table = pl.DataFrame(columns | {"code": cells.typed(code)})
            tables.append(table.filter((buckets >= 0) & ~undated))
        # By bucket within a day, so that the order of the rows makes no difference.
        self._events = pl.concat(tables).sort("owner", "day", "bucket")

    def _hash(self, typed: str) -> int:
        """Saved models depend on this."""
        key = label_key(typed)
        if says_nothing(typed) or (self._settings.omop and key == "0"):  # "no matching concept"
            return MISSING
        return zlib.crc32(key.replace(",", ".").encode()) % BUCKETS

    def _last(self, valid: NDArray[np.bool_]) -> Indices:
        """Return each patient's last valid row, or -1."""
        rows = np.full(self._count, -1)
        np.maximum.at(rows, self._owners[valid], np.flatnonzero(valid))
        return rows

    def _pick(self, column: pl.Series, valid: NDArray[np.bool_]) -> pl.Series:
        rows = pl.Series(self._last(valid))
        return column.gather(rows.set(rows < 0, None))

    def choose_texts(self, has_text: NDArray[np.bool_]) -> tuple[Indices, NDArray[np.bool_]]:
        """Return a row of each patient, and whether its text is to be read."""
        rows = self._last(has_text & self._early)
        return np.where(rows < 0, self._last(np.ones_like(has_text)), rows), rows >= 0

    def join_inputs(self, inputs: pl.DataFrame) -> pl.DataFrame:
        facts = [self._pick(own, own.is_not_null().to_numpy() & self._early) for own in inputs]
        recent = pl.int_range(pl.len()).reverse().over("owner") < self._settings.latest
        events = self._events.filter(pl.col("since") < 0).filter(recent)
        lists = make_lists(events["bucket"].to_numpy(), events["owner"].to_numpy(), self._count)
        return pl.DataFrame([*facts, lists.alias(EVENTS)])

    def join_traits(self, traits: pl.DataFrame) -> pl.DataFrame:
        said = ((own, own.str.contains(r"\S").fill_null(False).to_numpy()) for own in traits)
        return pl.DataFrame([self._pick(*own).fill_null("") for own in said])

    def join_targets(
        self, study: StudyFile, labels: Indices, targets: pl.DataFrame
    ) -> tuple[Indices, pl.DataFrame]:
        joined, columns = np.full((self._count, len(study.tasks)), MISSING), []
        for number, (name, task) in enumerate(study.tasks.items()):
            if task.within:
                joined[:, number] = 0
                columns.append(self._list_later(task).alias(name))
                continue
            rows = self._last(labels[:, number] != MISSING)
            joined[rows >= 0, number] = labels[rows[rows >= 0], number]
            if name in targets:
                anyone = self._last(np.ones(len(labels), bool))
                columns.append(targets[name].gather(np.where(rows < 0, anyone, rows)))
        if self._settings.index:
            joined[np.isinf(self._cuts)] = MISSING
        return joined, pl.DataFrame(columns)

    def _list_later(self, task: Task) -> pl.Series:
        read = read_label(task)

        def place(typed: str) -> list[int]:
            try:
                return [] if (position := read(typed)) < 0 else add_ancestors(task, [position])
            except UnreadableCode:
                return []  # most events are no outcome

        later = self._events.filter(pl.col("since").is_between(0, task.within, closed="left"))
        places = [(code, own) for code in later["code"].unique() for own in place(code)]
        known = pl.DataFrame(places, {"code": pl.String, "place": pl.Int64}, orient="row")
        found = later.join(known, "code").select("owner", "place").unique().sort("owner", "place")
        return make_lists(found["place"].to_numpy(), found["owner"].to_numpy(), self._count)
