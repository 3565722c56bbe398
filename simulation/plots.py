"""A sweep's figures."""

import io
import itertools
import math
import textwrap
from collections.abc import Callable
from functools import wraps

import matplotlib
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..models import quality
from ..study.errors import EpsiloError, suggest
from .results import Results
from .tables import take_whole

TITLES = {"accuracy": "Accuracy", **quality.TITLES, "mean_error": "Mean error", "loss": "Loss"}
TITLES["coverage"] = "Coverage at the target"
TITLES["record_coverage"] = "Coverage, all tasks together"
TITLES["membership_auc"] = "Membership attack, AUC"
TITLES["bytes_sent"] = "Bytes sent"

_MOST_CURVES = 8

_COLORS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c6d31"
_STYLES = {"shared": (0, "o", "-"), "local": (1, "s", "--"), "central": (2, "^", "-.")}


def _literally[**P](plot: Callable[P, Figure]) -> Callable[P, Figure]:
    """Matplotlib would read a user's text between dollar signs as mathematics."""

    @wraps(plot)
    def wrapped(*given: P.args, **named: P.kwargs) -> Figure:
        with matplotlib.rc_context({"text.parse_math": False}):
            return plot(*given, **named)

    return wrapped


def to_svg(figure: Figure) -> bytes:
    with matplotlib.rc_context({"svg.hashsalt": "epsilo"}):  # so that a sweep repeats to the byte
        figure.savefig(
            image := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None}
        )
    return image.getvalue()


def name_epsilon(epsilon: float) -> str:
    return "no noise" if math.isinf(epsilon) else f"ε = {epsilon:g}"


@_literally
def plot_tradeoff(results: Results, task: str | None, metrics: list[str]) -> Figure:
    """Draw a curve over epsilon for each variant, or a row of dots if curves would not be clear."""
    runs, baselines = take_whole(results.runs), results.baselines
    for metric in metrics:
        if metric not in (known := [name for name in TITLES if name in runs]):
            raise EpsiloError(f"{metric!r} cannot be plotted. {suggest(metric, known)}")
    if task is not None:
        if task not in runs["task"]:
            raise EpsiloError(f"No task is named {task!r}. {suggest(task, runs['task'].unique())}")
        runs = runs.filter(task=task)
        baselines = baselines.filter(task=task) if len(baselines) else baselines
    if "variant" in baselines and baselines["variant"].n_unique() > 1:
        baselines = baselines.clear()  # they would not say whose they are
    series, variants = runs.select("variant", "noise").n_unique(), runs["variant"].n_unique()
    dots = variants > 1 and (series > _MOST_CURVES or runs["epsilon"].n_unique() == 1)
    height = 1.5 + 0.38 * series if dots else 3.5 + 0.1 * series * (variants > 1)
    width = min(4.6 * len(metrics) + 2 * dots, 10.5)
    figure = Figure(figsize=(width, min(height, 200)), layout="constrained")
    panels = figure.subplots(ncols=len(metrics), squeeze=False, sharey=dots)[0]
    for axes, metric in zip(panels, metrics, strict=True):
        (_draw_dots if dots else _draw_curves)(axes, _spread(runs, metric))
        rule = axes.axvline if dots else axes.axhline
        if metric in baselines:
            _draw_baselines(rule, baselines, metric)
        if metric == "membership_auc":
            rule(0.5, color="#222", linestyle="-.", linewidth=0.8, label="a guess")
        if metric.endswith("coverage"):
            (axes.set_xlim if dots else axes.set_ylim)(-0.02, 1.02)
        _dress(axes, TITLES[metric])
    _add_legend(figure, columns=(3 if variants > 1 and not dots else 5) if width > 6 else 2)
    return figure


@_literally
def plot_forecast(forecast: pl.DataFrame) -> Figure:
    """Draw one variant's `Forecast.accuracy`."""
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    curves = forecast.partition_by("epsilon")
    for number, (own, color) in enumerate(zip(curves, itertools.cycle(_COLORS))):
        x = own["patients"] * 1.25 ** ((number + 0.5) / len(curves) - 0.5)  # side by side
        label = name_epsilon(own["epsilon"][0])
        axes.plot(x, own["expected"], color=color, marker="o", ms=4, label=label)
        axes.vlines(x, own["low"], own["high"], color=color, alpha=0.5, linewidth=1.5)
    axes.set_xscale("log")
    axes.set_xticks(sizes := forecast["patients"].unique(), [f"{size:,}" for size in sizes])
    axes.minorticks_off()
    axes.set_xlabel("Patients, at all registries together")
    _dress(axes, "Accuracy to expect")
    _add_legend(figure, columns=5)
    return figure


def _dress(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#eee")


def _add_legend(figure: Figure, *, columns: int) -> None:
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if entries:
        place = {"loc": "outside lower center", "ncols": columns}
        figure.legend(entries.values(), entries, frameon=False, fontsize=9, **place)


def _spread(runs: pl.DataFrame, metric: str) -> pl.DataFrame:
    """Return each setting's mean over the tasks and repeats, and its worst and best repeat."""
    setting, value = ("variant", "noise", "epsilon"), pl.col("value")
    return (
        runs.group_by(*setting, "repeat", maintain_order=True)
        .agg(value=pl.col(metric).mean())
        .group_by(setting, maintain_order=True)
        .agg(value.mean(), low=value.min(), high=value.max())
    )


def _name_series(points: pl.DataFrame, variant: object, noise: object) -> str:
    words = [str(variant), f"{noise} noise" * (not variant or points["noise"].n_unique() > 1)]
    return textwrap.fill(", ".join(filter(None, words)), 40, max_lines=2, placeholder="…")


def _draw_curves(axes: Axes, points: pl.DataFrame) -> None:
    epsilons = points["epsilon"].unique().sort().to_list()
    finite = [math.log(epsilon) for epsilon in epsilons if epsilon < math.inf] or [0]
    beyond = finite[-1] + max(1, (finite[-1] - finite[0]) / 3)
    places = {epsilon: min(math.log(epsilon), beyond) for epsilon in epsilons}
    axes.set_xticks(list(places.values()), [f"{e:g}".replace("inf", "no noise") for e in places])
    axes.set_xlabel("ε (smaller is more private)")
    variants = points["variant"].unique(maintain_order=True).to_list()
    known = points.drop_nulls()
    for (variant, noise), curve in known.group_by("variant", "noise", maintain_order=True):
        shade, marker, line = _STYLES[str(noise)]
        if len(variants) == 1:
            color, line = _COLORS[shade], "-"
        else:
            color = _COLORS[variants.index(variant)]
        curve = curve.sort("epsilon")
        x, label = [places[e] for e in curve["epsilon"]], _name_series(points, variant, noise)
        axes.plot(x, curve["value"], line, color=color, marker=marker, ms=4, label=label)
        axes.fill_between(x, curve["low"], curve["high"], color=color, alpha=0.18, linewidth=0)
        axes.vlines(x, curve["low"], curve["high"], color=color, linewidth=1)


def _draw_dots(axes: Axes, points: pl.DataFrame) -> None:
    series = points.select("variant", "noise").unique(maintain_order=True).rows()
    axes.set_yticks(range(len(series)), [_name_series(points, *own) for own in series], fontsize=9)
    axes.set_ylim(len(series) - 0.5, -0.5)
    by_epsilon = points.sort("epsilon", maintain_order=True).partition_by("epsilon")
    for color, own in zip(itertools.cycle(_COLORS), by_epsilon):
        label, own = name_epsilon(own["epsilon"][0]), own.drop_nulls()
        y = [series.index(row) for row in own.select("variant", "noise").rows()]
        axes.plot(own["value"], y, "o", color=color, ms=5, label=label)
        axes.hlines(y, own["low"].to_list(), own["high"].to_list(), color=color, linewidth=1.5)


def _draw_baselines(rule: Callable[..., object], baselines: pl.DataFrame, metric: str) -> None:
    groups = baselines.group_by("baseline", "registry", maintain_order=True)
    means = groups.agg(pl.col(metric).mean()).drop_nulls(metric)
    for value in means.filter(baseline="pooled")[metric]:
        rule(value, color="#222", linestyle="--", linewidth=1, label="pooled, no noise")
    for value in means.filter(baseline="alone")[metric]:
        rule(value, color="#999", linestyle=":", linewidth=1, label="each registry alone, no noise")
