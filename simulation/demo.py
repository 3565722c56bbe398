"""The whole product, on generated reports."""

import itertools
import math
from pathlib import Path

from ..client.store import add_records
from ..records.drafts import require_unused
from ..records.writing import write_table
from ..server.studies import Status, wait
from ..server.submission import submit
from .loopback import LoopbackFederation
from .results import Results
from .settings import OnProgress
from .study_sweep import sweep
from .synthetic import generate_reports, write_reports, write_study


def run_demo(
    out: Path | None = None, *, progress: OnProgress | None = None
) -> tuple[Path, Results]:
    """Fill a new folder with reports, a study, a sweep and a real federation with its model."""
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
        epsilons=[1, 3, 8, math.inf],
        noises=["shared", "local"],
        repeats=2,
        registry_column="registry",
        membership=True,
        out=out / "sweep",
        progress=progress,
    )
    _federate(out, progress or (lambda what, done, total: None))
    return out, results


def _federate(folder: Path, progress: OnProgress) -> None:
    progress("A real federation: starting four processes", 0, 1)
    with LoopbackFederation(folder / "federation") as federation:
        for name, reports in generate_reports(3000, registries=3).group_by("registry"):
            write_table([reports], path := folder / "federation" / f"{name[0]}.parquet")
            add_records(federation.enrol(name[0]), path, dataset="pathology")
        study = submit(federation.hub, folder / "study.toml").name
        federation.approve(study)

        def show(status: Status) -> None:
            federation.check()
            progress(f"A real federation: {status.state}", status.round, status.rounds)

        wait(federation.hub, study, folder / "model", progress=show)
