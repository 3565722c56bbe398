"""What a sweep found, as tables."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from ..privacy.plan import Plan
from ..records.writing import replacing, write_table
from ..study.schema import Abstention, Noise

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Row = dict[str, Any]

_RUN_COLUMNS = ("epsilon", "noise", "repeat", "task", "epsilon_spent", "seconds")
_METRICS = ("accuracy", "macro_f1", "micro_f1", "loss", "coverage", "retained_accuracy")
_METRICS += "record_coverage", "record_retained_accuracy"


@dataclass(frozen=True, repr=False)
class Results:
    name: str
    scored_on: str
    patients: Mapping[str, int]
    """At each registry."""
    plans: Mapping[tuple[float, Noise], Plan]
    abstention: Abstention | None = None
    run_rows: list[Row] = field(default_factory=list)
    registry_rows: list[Row] = field(default_factory=list)
    baseline_rows: list[Row] = field(default_factory=list)

    def add_run(self, run: Row, cost: Row, scores: list[Row]) -> None:
        overall = [row for row in scores if row["registry"] is None]
        self.run_rows.extend([run | {"task": row["task"]} | cost | _pick(row) for row in overall])
        self.registry_rows.extend([run | row for row in scores if row["registry"] is not None])

    def add_baseline(
        self, baseline: str, registry: str | None, seconds: float, scores: list[Row]
    ) -> None:
        own = {row["task"]: row.get("accuracy") for row in scores if row["registry"] == registry}
        self.baseline_rows.extend(
            {"baseline": baseline, "registry": registry, "task": row["task"], "seconds": seconds}
            | _pick(row)
            | {"own_accuracy": own.get(row["task"]) if registry else None}
            for row in scores
            if row["registry"] is None
        )

    @property
    def runs(self) -> pl.DataFrame:
        """One row for each run and task."""
        return _frame(self.run_rows) if self.run_rows else pl.DataFrame(schema=_RUN_COLUMNS)

    @property
    def by_registry(self) -> pl.DataFrame:
        """One row for each run, registry and task, scored on that registry's own patients."""
        return _frame(self.registry_rows)

    @property
    def baselines(self) -> pl.DataFrame:
        """Training without noise: on all records pooled, and at each registry alone."""
        return _frame(self.baseline_rows)

    @property
    def metrics(self) -> list[str]:
        """The figures that are plotted."""
        plotted = [name for name in ("accuracy", "macro_f1", "coverage") if name in self.runs]
        return plotted or ["loss"]

    def summary(self) -> pl.DataFrame:
        """Return the means over tasks and repeats, for each noise mode and epsilon."""
        groups = self.runs.group_by("noise", "epsilon", maintain_order=True)
        return groups.agg(pl.col("epsilon_spent").max(), pl.col(*self.metrics, "seconds").mean())

    def plot(self, task: str | None = None, metrics: list[str] | None = None) -> "Figure":
        """Return a Matplotlib figure of one task, or of the mean over tasks."""
        from .plots import plot_tradeoff

        return plot_tradeoff(self, task, metrics or self.metrics)

    def write_tables(self, folder: Path) -> None:
        write_table([self.runs], folder / "results.csv")
        for name, table in ("registries", self.by_registry), ("baselines", self.baselines):
            if len(table):
                write_table([table], folder / f"{name}.csv")

    def write(self, folder: Path) -> None:
        """Write the tables and `report.html`."""
        from .report import render_report

        self.write_tables(folder)
        with replacing(folder / "report.html") as draft:
            draft.write_text(render_report(self), encoding="utf-8")

    def __repr__(self) -> str:
        return repr(self.summary())


def _pick(row: Row) -> Row:
    return {metric: row[metric] for metric in _METRICS if metric in row}


def _frame(rows: list[Row]) -> pl.DataFrame:
    frame = pl.DataFrame(rows, infer_schema_length=None)
    return frame.cast({pl.Null: pl.Float64}) if rows else frame
