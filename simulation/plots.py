"""The trade-off between privacy and accuracy, drawn."""

import math
from typing import TYPE_CHECKING

import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..study.errors import EpsiloError, suggest

if TYPE_CHECKING:
    from .results import Results

TITLES = {"accuracy": "Accuracy", "macro_f1": "Macro-F1", "loss": "Loss"}
TITLES["coverage"] = "Coverage at the target"
TITLES["record_coverage"] = "Coverage, all tasks together"

_STYLES = {"shared": ("#0072b2", "o"), "local": ("#d55e00", "s"), "central": ("#009e73", "^")}


def plot_tradeoff(results: "Results", task: str | None, metrics: list[str]) -> Figure:
    runs, baselines = results.runs, results.baselines
    if task is not None:
        if task not in runs["task"]:
            raise EpsiloError(f"No task is named {task!r}. {suggest(task, runs['task'].unique())}")
        runs = runs.filter(task=task)
        baselines = baselines.filter(task=task) if len(baselines) else baselines
    figure = Figure(figsize=(min(4.6 * len(metrics), 10.5), 3.5), layout="constrained")
    panels = figure.subplots(ncols=len(metrics), squeeze=False)[0]
    for axes, metric in zip(panels, metrics, strict=True):
        _draw_runs(axes, runs, metric)
        if len(baselines):
            _draw_baselines(axes, baselines, metric)
        if metric.endswith("coverage"):
            axes.set_ylim(-0.02, 1.02)
        axes.set_title(TITLES[metric], loc="left", fontsize=11)
        axes.set_xlabel("ε (smaller is more private)")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="#eee")
    if (entries := panels[0].get_legend_handles_labels())[0]:
        columns = 5 if len(panels) > 1 else 2
        figure.legend(
            *entries, loc="outside lower center", ncols=columns, frameon=False, fontsize=9
        )
    return figure


def _draw_runs(axes: Axes, runs: pl.DataFrame, metric: str) -> None:
    epsilons = runs["epsilon"].unique().sort().to_list()
    finite = [math.log(epsilon) for epsilon in epsilons if epsilon < math.inf] or [0]
    beyond = finite[-1] + max(1, (finite[-1] - finite[0]) / 3)
    places = {epsilon: min(math.log(epsilon), beyond) for epsilon in epsilons}
    axes.set_xticks(list(places.values()), [f"{e:g}".replace("inf", "no noise") for e in places])
    value = pl.col(metric)
    points = (
        runs.group_by("noise", "epsilon", "repeat", maintain_order=True)
        .agg(value.mean())
        .drop_nulls()
        .group_by("noise", "epsilon", maintain_order=True)
        .agg(value.mean(), low=value.min(), high=value.max())
    )
    for (noise,), curve in points.group_by("noise", maintain_order=True):
        color, marker = _STYLES[str(noise)]
        x = [places[epsilon] for epsilon in curve["epsilon"]]
        axes.plot(x, curve[metric], color=color, marker=marker, ms=4, label=f"{noise} noise")
        axes.fill_between(x, curve["low"], curve["high"], color=color, alpha=0.18, linewidth=0)
        axes.vlines(x, curve["low"], curve["high"], color=color, linewidth=1)


def _draw_baselines(axes: Axes, baselines: pl.DataFrame, metric: str) -> None:
    means = baselines.group_by("baseline", "registry").agg(pl.col(metric).mean()).drop_nulls(metric)
    for value in means.filter(baseline="pooled")[metric]:
        axes.axhline(value, color="#222", linestyle="--", linewidth=1, label="pooled, no noise")
    for number, value in enumerate(means.filter(baseline="alone")[metric]):
        label = None if number else "each registry alone, no noise"
        axes.axhline(value, color="#999", linestyle=":", linewidth=1, label=label)
