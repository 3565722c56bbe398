"""What a sweep found, as tables."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from ..records.writing import write_table
from .folder import read_folder
from .outline import Entry, Finished, Outline, Score

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Row = dict[str, Any]

_RUN_COLUMNS = ("epsilon", "noise", "repeat", "task", "epsilon_spent", "seconds")
_METRICS = ("accuracy", "macro_f1", "micro_f1", "loss", "coverage", "retained_accuracy")
_METRICS += "record_coverage", "record_retained_accuracy"
_METRICS += "c_index", "auroc", "intervals_held", "mean_error"
_PLOTTED = {
    "accuracy": ("accuracy", "macro_f1", "coverage"),
    "micro_f1": ("auroc", "micro_f1", "macro_f1"),
    "c_index": ("c_index",),
    "intervals_held": ("intervals_held", "mean_error"),
}
"""By the figure that tells what kind of study it is."""


@dataclass(frozen=True, repr=False)
class Results:
    outline: Outline
    finished: dict[str, Finished]
    """By fingerprint."""

    def each_run(self, *, baselines: bool = False) -> Iterator[tuple[Entry, Finished]]:
        """Yield them in the order in which they were planned, whichever ended first."""
        for entry in self.outline.entries:
            if entry.fingerprint in self.finished and bool(entry.baseline) == baselines:
                yield entry, self.finished[entry.fingerprint]

    @property
    def patients(self) -> dict[str, int]:
        """At each registry, in the first variant."""
        return self.outline.variants[0].patients

    @property
    def varied(self) -> list[str]:
        """The columns that tell variants apart. There are none if the sweep has only one."""
        return ["variant", *keys] if (keys := self.outline.variants[0].settings) else []

    @property
    def runs(self) -> pl.DataFrame:
        """One row for each run and task."""
        rows = []
        for entry, run in self.each_run():
            members = self.outline.variants[entry.variant].members
            spent = run.guarantee.public if run.guarantee else float("inf")
            size = {"patients": sum(members.values()), "registries": len(members)}
            rows += [
                _name(entry)
                | {"task": score.task, "epsilon_spent": spent, "seconds": run.seconds}
                | _pick(score)
                | run.figures
                | self._place(entry)
                | size
                | {"model_folder": run.model or ""}
                for score in run.scores
                if score.registry is None
            ]
        return _frame(rows) if rows else pl.DataFrame(schema=_RUN_COLUMNS)

    @property
    def by_registry(self) -> pl.DataFrame:
        """One row for each run, registry and task, scored on that registry's own patients."""
        return _frame(
            [
                _name(entry)
                | {"registry": score.registry, "task": score.task}
                | score.figures
                | self._place(entry)
                for entry, run in self.each_run()
                for score in run.scores
                if score.registry is not None
            ]
        )

    @property
    def baselines(self) -> pl.DataFrame:
        """Training without noise: on all records pooled, and at each registry alone."""
        rows, first = [], self.headline
        for entry, run in self.each_run(baselines=True):
            own = {s.task: s for s in run.scores if entry.registry and s.registry == entry.registry}
            rows += [
                {"baseline": entry.baseline, "registry": entry.registry, "task": score.task}
                | {"seconds": run.seconds}
                | _pick(score)
                | {f"own_{first}": own[score.task].figures.get(first) if own else None}
                | self._place(entry)
                for score in run.scores
                if score.registry is None
            ]
        return _frame(rows)

    @property
    def metrics(self) -> list[str]:
        """The figures that are plotted."""
        columns = self.runs.columns
        plotted = next((names for key, names in _PLOTTED.items() if key in columns), ["loss"])
        return [name for name in plotted if name in columns] or ["loss"]

    @property
    def headline(self) -> str:
        """The figure that each registry is scored by."""
        return "accuracy" if self.metrics == ["loss"] else self.metrics[0]

    def summary(self) -> pl.DataFrame:
        """Return the means over tasks and repeats, for each variant, noise mode and epsilon."""
        runs = self.runs
        further = "seconds", "bytes_sent", "rounds_lost", "membership_auc", "membership_tpr"
        means = [*self.metrics, *(name for name in further if name in runs)]
        return (
            runs.group_by(*self.varied, "noise", "epsilon", maintain_order=True)
            .agg(pl.col("epsilon_spent").max(), pl.col(means).mean())
            .select("noise", "epsilon", "epsilon_spent", *means, *self.varied)
        )

    def plot(self, task: str | None = None, metrics: list[str] | None = None) -> Figure:
        """Return a Matplotlib figure of one task, or of the mean over tasks."""
        from .plots import plot_tradeoff

        return plot_tradeoff(self, task, metrics or self.metrics)

    def write_tables(self, folder: Path) -> None:
        write_table([self.runs], folder / "results.csv")
        for name, table in ("registries", self.by_registry), ("baselines", self.baselines):
            if len(table):
                write_table([table], folder / f"{name}.csv")

    def write(self, folder: str | Path) -> None:
        """Write the tables, the figures and `report.html`."""
        from .report import write_report

        self.write_tables(Path(folder))
        write_report(self, Path(folder))

    def _place(self, entry: Entry) -> Row:
        variant = self.outline.variants[entry.variant]
        return {"variant": variant.label} | variant.settings if variant.settings else {}

    def __repr__(self) -> str:
        return repr(self.summary() if len(self.runs) else self.runs)


def load_results(folder: str | Path) -> Results:
    """Open the folder of a sweep, finished or not."""
    return Results(*read_folder(Path(folder)))


def _name(entry: Entry) -> Row:
    return {"epsilon": entry.epsilon, "noise": entry.noise, "repeat": entry.repeat}


def _pick(score: Score) -> Row:
    return {metric: score.figures[metric] for metric in _METRICS if metric in score.figures}


def _frame(rows: list[Row]) -> pl.DataFrame:
    frame = pl.DataFrame(rows, infer_schema_length=None)
    texts = {name: pl.String for name in ("registry", "without") if name in frame}
    return frame.cast(texts).cast({pl.Null: pl.Float64}) if rows else frame  # pyright: ignore[reportArgumentType]
