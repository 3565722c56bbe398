"""A sweep as one web page that needs nothing else."""

import base64
import io
import math
from importlib.resources import files
from typing import TYPE_CHECKING

import jinja2
import polars as pl

from ..models.quality import TOGETHER
from ..privacy.accounting import state_guarantee
from ..study.guarantee import WHO_ADDS_NOISE, format_epsilon
from .plots import TITLES

if TYPE_CHECKING:
    from .results import Results


def render_report(results: "Results") -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["figure"] = lambda value: "undefined" if value is None else f"{value:.3f}"
    environment.filters["epsilon"] = format_epsilon
    environment.filters["setting"] = lambda e: "no noise" if math.isinf(e) else f"ε = {e:g}"
    template = (files(__package__ or "") / "report.html.jinja").read_text(encoding="utf-8")
    tasks = results.runs["task"].unique(maintain_order=True).to_list()
    noises = results.runs["noise"].unique(maintain_order=True).to_list()
    return environment.from_string(template).render(
        results=results,
        repeats=results.runs["repeat"].max(),
        unfinished=len(results.runs) % (len(tasks) * len(results.plans)) > 0,
        titles=TITLES,
        summary=results.summary().to_dicts(),
        references=_average_baselines(results),
        overall=_draw(results, None),
        tasks={task: _draw(results, task) for task in tasks} if len(tasks) > 1 else {},
        together=results.abstention
        and len(tasks) > 1
        and _draw(results, None, ["record_coverage"]),
        automatic=_tabulate_coverage(results) if results.abstention else [],
        registries={noise: _tabulate_registries(results, noise) for noise in noises},
        guarantees=[
            (epsilon, state_guarantee(plan))
            for (epsilon, noise), plan in results.plans.items()
            if noise == noises[0] and epsilon < math.inf
        ],
        noises={noise: WHO_ADDS_NOISE[noise] for noise in noises},
    )


def _draw(results: "Results", task: str | None, metrics: list[str] | None = None) -> str:
    image = io.BytesIO()
    results.plot(task, metrics).savefig(
        image, format="svg", metadata={"Date": None, "Creator": None}
    )
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def _average_baselines(results: "Results") -> list[dict]:
    if not results.baseline_rows:
        return []
    groups = results.baselines.group_by("baseline", maintain_order=True)
    return groups.agg(pl.col(*results.metrics, "seconds").mean()).to_dicts()


def _tabulate_coverage(results: "Results") -> list[dict]:
    """Return each setting's coverage and retained accuracy, for each task and all together."""
    rows = []
    for (noise, epsilon), runs in results.runs.group_by("noise", "epsilon", maintain_order=True):
        means = runs.group_by("task", maintain_order=True).agg(pl.col(pl.Float64).mean())
        cells = {row[0]: row[1:] for row in means["task", "coverage", "retained_accuracy"].rows()}
        if len(means) > 1:
            cells[TOGETHER] = means["record_coverage", "record_retained_accuracy"].row(0)
        rows.append({"noise": noise, "epsilon": epsilon, "cells": cells})
    return rows


def _tabulate_registries(results: "Results", noise: str) -> list[dict]:
    """Return each registry's accuracy on its own patients, averaged over tasks and repeats."""
    if not results.registry_rows:
        return []
    scores = results.by_registry.filter(noise=noise)
    figures = pl.col("^(adapted_)?accuracy$").mean()
    rows = []
    for name, patients in results.patients.items():
        own = scores.filter(registry=name).group_by("epsilon", maintain_order=True).agg(figures)
        alone = [row["own_accuracy"] for row in results.baseline_rows if row["registry"] == name]
        mean = pl.Series(alone, dtype=pl.Float64).mean()
        rows.append({"name": name, "patients": patients, "alone": mean, "runs": own.to_dicts()})
    return rows
