"""A sweep as one web page that needs nothing else, with its figures and tables as files too."""

import base64
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import jinja2
import polars as pl
from matplotlib.figure import Figure

from ..records.drafts import replacing
from ..records.writing import write_table
from ..study.errors import EpsiloError
from ..study.guarantee import WHO_ADDS_NOISE, format_epsilon
from . import tables
from .faults import REVERSAL
from .forecasts import forecast
from .membership import FALSE_ALARMS
from .plots import TITLES, name_epsilon, plot_forecast, to_svg
from .results import Results

_GROWTHS = 1, 2, 4, 8


@dataclass(frozen=True)
class _Export:
    """A file beside the page. The page holds a copy, so that it can be sent on alone."""

    name: str
    address: str


def write_report(results: Results, folder: Path) -> None:
    def export_figure(name: str, figure: Figure) -> _Export:
        with replacing(path := folder / "figures" / f"{name}.svg") as draft:
            draft.write_bytes(to_svg(figure))
        return _embed(path, "image/svg+xml")

    def export_table(name: str, table: pl.DataFrame) -> _Export:
        if "variant" in table and not (table["variant"] != "").any():
            table = table.drop("variant")
        write_table([table], path := folder / "tables" / f"{name}.csv")
        return _embed(path, "text/csv")

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {
        "figure": lambda value: "undefined" if value is None else f"{value:.3f}",
        "epsilon": format_epsilon,
        "setting": name_epsilon,
        "rows": pl.DataFrame.to_dicts,
        "parts": lambda table, *keys: table.partition_by(*keys) if len(table) else [],
    }
    template = (files(__package__ or "") / "report.html.jinja").read_text(encoding="utf-8")
    runs = [*results.each_run()]
    guarantees = {(e.epsilon, own.delta): own for e, run in runs if (own := run.guarantee)}
    page = environment.from_string(template).render(
        results=results,
        outline=results.outline,
        metrics=results.metrics,
        tasks=results.runs["task"].unique(maintain_order=True).to_list(),
        repeats=max(entry.repeat for entry, _ in runs),
        tables=tables,
        forecast=_forecast(results),
        plot_forecast=plot_forecast,
        export_figure=export_figure,
        export_table=export_table,
        titles=TITLES,
        reversal=REVERSAL,
        false_alarms=FALSE_ALARMS,
        guarantees=[(key[0], guarantees[key]) for key in sorted(guarantees)],
        noises={entry.noise: WHO_ADDS_NOISE[entry.noise] for entry, _ in runs},
        devices=sorted({run.device for _, run in runs}),
    )
    with replacing(folder / "report.html") as draft:
        draft.write_text(page, encoding="utf-8")


def _embed(path: Path, kind: str) -> _Export:
    return _Export(path.name, f"data:{kind};base64,{base64.b64encode(path.read_bytes()).decode()}")


def _forecast(results: Results) -> pl.DataFrame:
    """Return nothing unless the sweep is a pilot."""
    largest = max(sum(variant.patients.values()) for variant in results.outline.variants)
    if len({variant.scenario.share for variant in results.outline.variants}) > 1:
        with suppress(EpsiloError):
            return forecast(results, patients=[largest * growth for growth in _GROWTHS]).accuracy
    return pl.DataFrame()
