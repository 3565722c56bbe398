"""Generated reports on disk, with a study that fits them."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

import polars as pl

from ...records.drafts import replacing, require_unused
from ...records.writing import write_table
from .reports import BATCH_PATIENTS, generate_batches
from .vocabulary import describe_codes

_STUDY = """\
name = "generated-reports"

[data]
dataset = "pathology"
patient = "patient_id"
text = "text"

[tasks.site]
codes = "icd-o-3-site"
descriptions = {descriptions}

[tasks.subsite]
codes = "icd-o-3-subsite"
descriptions = {descriptions}

[tasks.histology]
codes = "icd-o-3-histology"
descriptions = {descriptions}

[tasks.laterality]
codes = "naaccr-laterality"

[privacy]
epsilon = 3.0
delta = 1e-5

[abstention]
accuracy = 0.9
"""


def write_reports(
    path: str | Path,
    patients: int,
    *,
    registries: int = 6,
    seed: int = 0,
    progress: Callable[[str, int, int], None] = lambda what, done, total: None,
) -> None:
    batches = generate_batches(patients, registries=registries, seed=seed)

    def counted() -> Iterator[pl.DataFrame]:
        for number, batch in enumerate(batches, 1):
            yield batch
            progress("Generating", min(number * BATCH_PATIENTS, patients), patients)

    write_table(counted(), Path(path))


def write_study(path: str | Path) -> None:
    """Write a new study file, and beside it the descriptions of the generated codes."""
    path = Path(path)
    descriptions = path.with_name(f"{path.stem}-codes.csv")
    require_unused(path)
    require_unused(descriptions)
    rows = [row for wordings in describe_codes().values() for row in wordings.items()]
    write_table([pl.DataFrame(rows, schema=["code", "label"], orient="row")], descriptions)
    with replacing(path) as draft:
        quoted = json.dumps(descriptions.name, ensure_ascii=False)
        draft.write_text(_STUDY.format(descriptions=quoted), encoding="utf-8")
