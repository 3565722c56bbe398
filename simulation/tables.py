"""The report's tables. Each is a frame of means over the tasks and repeats."""

import polars as pl

from ..models.quality import TOGETHER
from .outline import label_settings
from .results import Results

_SETTING = "variant", "noise", "epsilon"


def _with_variant(table: pl.DataFrame) -> pl.DataFrame:
    return table if "variant" in table else table.with_columns(variant=pl.lit(""))


def take_whole(table: pl.DataFrame) -> pl.DataFrame:
    """Return the rows of the runs that left no registry out."""
    table = _with_variant(table)
    return table.filter(pl.col("without").is_null()) if "without" in table else table


def tabulate_summary(results: Results) -> pl.DataFrame:
    return take_whole(results.summary())


def tabulate_references(results: Results) -> pl.DataFrame:
    if not len(baselines := results.baselines):
        return baselines
    groups = _with_variant(baselines).group_by("variant", "baseline", maintain_order=True)
    return groups.agg(pl.col(*results.metrics, "seconds").mean())


def tabulate_coverage(results: Results) -> pl.DataFrame:
    """Return coverage and retained accuracy, for each task and for all together."""
    runs, figures = take_whole(results.runs), ["coverage", "retained_accuracy"]
    if "coverage" not in runs:
        return pl.DataFrame()
    together = runs.with_columns(task=pl.lit(TOGETHER), **{f: f"record_{f}" for f in figures})
    runs = pl.concat([runs, together]) if runs["task"].n_unique() > 1 else runs
    return runs.group_by(*_SETTING, "task", maintain_order=True).agg(pl.col(figures).mean())


def tabulate_membership(results: Results) -> pl.DataFrame:
    """Return the attack's success, beside the most that the guarantee allows any attack."""
    if "membership_auc" not in (runs := take_whole(results.runs)):
        return pl.DataFrame()
    deltas = {variant.label: variant.delta for variant in results.outline.variants}
    # The area under the worst curve that (ε, δ) allows (Kairouz, Oh and Viswanath 2015).
    missed = (1 - pl.col("variant").replace_strict(deltas).first()) ** 2
    allowed = 1 - missed / (1 + pl.col("epsilon_spent").max().exp())
    return runs.group_by(_SETTING, maintain_order=True).agg(
        pl.col(results.metrics[0], "^membership_.*$").mean(), allowed_auc=allowed
    )


def tabulate_registries(results: Results) -> pl.DataFrame:
    """Return each registry's size, and its score on its own test patients."""
    if not len(scores := results.by_registry):
        return scores
    variants = results.outline.variants
    sizes = pl.DataFrame(
        [(own.label, *size) for own in variants for size in own.patients.items()],
        ["variant", "registry", "patients"],
        orient="row",
    )
    groups = take_whole(scores).group_by(*_SETTING, "registry", maintain_order=True)
    table = groups.agg(pl.col(f"^(adapted_)?{results.headline}$").mean())
    table = table.join(sizes, on=["variant", "registry"], maintain_order="left")
    if not len(baselines := results.baselines):
        return table
    groups = _with_variant(baselines).group_by("variant", "registry")
    alone = groups.agg(alone=pl.col(f"own_{results.headline}").mean())
    return table.join(alone, on=["variant", "registry"], how="left", maintain_order="left")


def tabulate_absences(results: Results) -> pl.DataFrame:
    """Return what changes when each registry stays out: for everyone, and for its own patients."""
    if "without" not in (runs := results.runs):
        return pl.DataFrame()
    whole = {own.label: label_settings(own.settings, "without") for own in results.outline.variants}
    metric, absent = results.metrics[0], pl.col("without")

    def average(table: pl.DataFrame, *keys: str) -> pl.DataFrame:
        table = table.with_columns(pl.col("variant").replace_strict(whole))
        groups = table.group_by(*_SETTING, "without", *keys, maintain_order=True)
        means = groups.agg(value=pl.col(metric).mean())
        present = means.filter(absent.is_null()).drop("without")
        return means.filter(absent.is_not_null()).join(
            present, on=[*_SETTING, *keys], how="left", suffix="_with", maintain_order="left"
        )

    table = average(runs).rename({"value": "all_without", "value_with": "all_with"})
    if not len(scores := results.by_registry):
        return table
    own = average(scores, "registry").filter(absent == pl.col("registry")).drop("registry")
    own = own.rename({"value": "own_without", "value_with": "own_with"})
    return table.join(own, on=[*_SETTING, "without"], how="left", maintain_order="left")
