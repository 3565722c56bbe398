"""The whole product, on generated reports."""

import itertools
import math
from pathlib import Path

from ..records.writing import require_unused
from .results import Results
from .runs import OnProgress
from .study_sweep import sweep
from .synthetic import write_reports, write_study


def run_demo(
    out: Path | None = None, *, progress: OnProgress | None = None
) -> tuple[Path, Results]:
    """Fill a new folder with reports, a study and a sweep. Return the folder and the results."""
    if out is None:
        names = itertools.chain(["epsilo-demo"], (f"epsilo-demo-{n}" for n in itertools.count(2)))
        out = next(path for path in map(Path, names) if not path.exists())
    require_unused(out)
    study, train, test = out / "study.toml", out / "train.parquet", out / "test.parquet"
    write_study(study)
    write_reports(train, 3000, seed=0)
    write_reports(test, 1000, seed=1)
    results = sweep(
        study,
        train,
        test,
        epsilons=[0.3, 1, 3, math.inf],
        noises=["shared", "local"],
        repeats=2,
        registry_column="registry",
        out=out / "sweep",
        progress=progress,
    )
    return out, results
