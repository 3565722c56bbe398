"""The tables and plots that a saved model of survival, or of counts, holds for people."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
import torch

from ..records.writing import write_table
from ..study.schema import Study
from .composite import Composite, DeepComposite
from .design import Coder
from .heads import SurvivalHead
from .tabulation import Tabulation

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_DRAWN = 12
_MOST_RATIOS = 25
_SHOWN_HAZARDS = 0.5, 1.0, 2.0
_LONGEST_LABEL = 40


def write_exhibits(study: Study, coder: Coder, folder: Path) -> None:
    for name, table, figure in _list_exhibits(study, coder):
        write_table([table], folder / f"{name}.csv")
        figure.savefig(folder / f"{name}.png", dpi=130)


def _list_exhibits(study: Study, coder: Coder) -> Iterator[tuple[str, pl.DataFrame, Figure]]:
    if isinstance(coder, Tabulation):
        for name, task in study.tasks.items():
            table = coder.tabulate(name)
            draw = _draw_curves if task.intervals else _draw_counts
            yield f"{name}-table", table, draw(name, table)
    for head in coder.heads if isinstance(coder, Composite) else ():
        if isinstance(head, SurvivalHead) and isinstance(coder, Composite):
            curves = trace_curves(coder, head)
            yield f"{head.name}-curves", curves, _draw_curves(head.name, curves)
            if study.data.table and not isinstance(coder, DeepComposite):
                ratios = list_hazard_ratios(study, coder, head.name)
                yield f"{head.name}-hazard-ratios", ratios, _draw_ratios(head.name, ratios)


def list_hazard_ratios(study: Study, coder: Composite, task: str) -> pl.DataFrame:
    """A number's is for one more unit, and a level's is against its column's first."""
    table, data = coder.features.table, study.data
    assert table is not None
    weights = coder.read_linear()[0][: len(table.scales), list(study.tasks).index(task)]
    logs, rows = weights * table.scales, []
    for (name, (least, most)), own in zip(data.numeric.items(), logs, strict=False):
        rows.append((name, None, own / (most - least), own))
    for column, (name, levels) in enumerate(data.levels.items(), len(data.numeric)):
        own = logs[table.owners == column]
        rows += [
            (name, code, log, log) for code, log in zip(levels.codes, own - own[0], strict=True)
        ]
    schema = {
        "column": pl.String,
        "level": pl.String,
        "hazard_ratio": pl.Float64,
        "over_range": pl.Float64,
    }
    ratios = pl.DataFrame(rows, schema, orient="row")
    return ratios.with_columns(pl.col(pl.Float64).clip(-50, 50).exp().round_sig_figs(6))


def trace_curves(coder: Composite, head: SurvivalHead) -> pl.DataFrame:
    """Return survival for the average patient, and at half and twice their hazard."""
    biases = np.split(coder.read_linear()[1], np.cumsum(coder.widths))[head.number]
    outputs = np.tile(biases, (len(_SHOWN_HAZARDS), 1))
    outputs[:, 0], ends = np.log(_SHOWN_HAZARDS), head.task.intervals[1:]
    return pl.DataFrame(
        {
            "relative hazard": np.repeat(_SHOWN_HAZARDS, len(ends)),
            "time": np.tile(ends, len(_SHOWN_HAZARDS)),
            "survival": head.survive(torch.from_numpy(outputs)).numpy().ravel().round(4),
        }
    )


def _new_figure(height: float) -> Figure:
    from matplotlib.figure import Figure

    return Figure(figsize=(9, height), layout="constrained")


def _plain(*parts: object) -> str:
    """Users' text is never mathematics."""
    return ", ".join(str(part)[:_LONGEST_LABEL] for part in parts if part is not None).replace(
        "$", r"\$"
    )


def _draw_panels(title: str, count: int, total: int) -> tuple[Figure, list]:
    across = min(count, 4 if count > 6 else 3)
    down = -(-count // across)
    figure = _new_figure(1.2 + 2.1 * down)
    panels = list(figure.subplots(down, across, sharex=True, sharey=True, squeeze=False).flat)
    figure.suptitle(_plain(title) + (f": {count} of {total} groups" if count < total else ""))
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(axis="y", alpha=0.3)
    for panel in panels[count:]:
        panel.set_visible(False)
    return figure, panels


def _draw_curves(title: str, table: pl.DataFrame) -> Figure:
    """Those that are best known come first."""
    by = table.columns[: table.columns.index("time")]
    groups = table.partition_by(by) if by else [table]
    if "low" in table:
        groups.sort(key=lambda own: (own["high"] - own["low"]).fill_null(1).sum())
    figure, panels = _draw_panels(title, min(len(groups), _MOST_DRAWN), len(groups))
    for panel, own in zip(panels, groups[:_MOST_DRAWN], strict=False):
        times = np.append(0, own["time"])
        panel.plot(times, np.append(1, own["survival"].to_numpy()), marker=".")
        if "low" in own:
            bands = (np.append(1, own[end].to_numpy()) for end in ("low", "high"))
            panel.fill_between(times, *bands, alpha=0.25, linewidth=0)
        panel.set_title(_plain(*(f"{name} {own[name][0]}" for name in by)), fontsize=10)
        panel.set_ylim(0, 1.02)
    figure.supxlabel("Time", fontsize=10)
    figure.supylabel(
        "Survival, with 95% for the noise" if "low" in table else "Survival", fontsize=10
    )
    return figure


def _draw_counts(title: str, table: pl.DataFrame) -> Figure:
    """A panel for each of the largest groups of the first column, along the second."""
    *by, _, _, _ = table.columns
    across, lines = by[min(1, len(by) - 1)], by[2:]
    groups = table.partition_by(by[0]) if len(by) > 1 else [table]
    groups.sort(key=lambda own: -own["patients"].sum())
    figure, panels = _draw_panels(title, min(len(groups), _MOST_DRAWN), len(groups))
    levels = table[across].unique(maintain_order=True)
    ticks = range(0, len(levels), -(-len(levels) // (5 if len(groups) > 1 else 15)))
    for panel, group in zip(panels, groups[:_MOST_DRAWN], strict=False):
        for own in (group.partition_by(lines) if lines else [group])[:10]:
            places = np.arange(len(own))
            panel.plot(places, own["patients"], marker=".", markersize=3, linewidth=1)
            panel.fill_between(places, own["low"], own["high"], alpha=0.2, linewidth=0)
        panel.set_title(_plain(f"{by[0]} {group[by[0]][0]}") if len(by) > 1 else "", fontsize=10)
        panel.set_xticks(ticks, [_plain(levels[tick]) for tick in ticks], rotation=45, ha="right")
    if lines:
        names = [_plain(*row) for row in groups[0].select(lines).unique(maintain_order=True).rows()]
        figure.legend(panels[0].lines, names[:10], loc="outside right upper", frameon=False)
    figure.supxlabel(_plain(across), fontsize=10)
    figure.supylabel("Patients, with 95% for the noise", fontsize=10)
    return figure


def _draw_ratios(title: str, ratios: pl.DataFrame) -> Figure:
    shown = ratios.sort(pl.col("over_range").log().abs(), descending=True).head(_MOST_RATIOS)
    shown = shown.sort("over_range")
    panel = (figure := _new_figure(1.4 + 0.25 * len(shown))).subplots()
    panel.hlines(range(len(shown)), 1, shown["over_range"], alpha=0.5)
    panel.plot(shown["over_range"], range(len(shown)), "o")
    panel.axvline(1, color="grey", linewidth=1)
    panel.set_yticks(
        range(len(shown)), [_plain(*row) for row in shown.select("column", "level").rows()]
    )
    panel.set_xscale("log", base=2)
    panel.xaxis.set_major_formatter("{x:g}")
    panel.spines[["top", "right"]].set_visible(False)
    panel.set_xlabel(
        "Hazard ratio: a number's upper bound against its lower, a level against the first"
    )
    figure.suptitle(f"{_plain(title)}: the strongest hazard ratios")
    return figure
