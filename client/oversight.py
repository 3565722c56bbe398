"""A registry judges models on its own records, and keeps every verdict. None of it is sent."""

from collections.abc import Sequence
from pathlib import Path

from ..evaluation.cases import Cases, choose_groups
from ..evaluation.gates import judge
from ..evaluation.verdicts import Gates, Verdict
from ..models.saved import Model, load_model
from ..privacy.parts import split
from ..protocol.home import operator
from ..records.sources import Files
from ..study.errors import EpsiloError
from . import shelf
from .home import RegistryHome
from .quality_log import open_quality_log
from .store import latest_snapshot, read_snapshot


def read_held_back(home: RegistryHome, *models: Model, by: Sequence[str] | None = None) -> Cases:
    """Return the registry's patients whom no study of these models trained on."""
    if models[0].provenance.kind == "recalibrated" or any(
        model.provenance.kind == "adapted" for model in models
    ):
        raise EpsiloError(
            "An adapted or recalibrated model may have been fitted to the held-back patients. Give "
            "a file of labelled reports that it has not seen."
        )
    study = models[0].study
    if study.family == "counts":
        raise EpsiloError(f"{study.name} held nobody back. Give files of the patients it counted.")
    reading = read_snapshot(home, study, latest_snapshot(home), others=choose_groups(study, by))
    share = min(_find_blind_share(model, study.data.cohorts) for model in models)
    grouping = reading.patients.grouping
    held = split(grouping.identifiers, key=home.identity.split_key, held_back=share)["held_back"]
    source = f"The held-back patients of the data set {study.data.dataset!r}"
    cases = Cases.of(reading, source, grouping.records_of(held))
    if blank := [name for name in cases.traits.columns if by and name not in cases.groups]:
        raise EpsiloError(f"{source}: None has a value under {blank[0]!r}. Check the name.")
    return cases


def _find_blind_share(model: Model, cohorts: tuple[str, ...] | None) -> float:
    earlier = (own.held_back for own in model.provenance.ancestors if own.may_have_read(cohorts))
    return min([model.study.training.held_back, *earlier])


def record(home: RegistryHome, verdict: Verdict, *, by: str | None = None) -> None:
    details = verdict.model_dump(mode="json")
    open_quality_log(home).append("verdict", **details, by=operator(by))


def load_in_service(home: RegistryHome, *, device: str = "auto") -> Model | None:
    if shelf.in_service(home) is None:
        return None
    return load_model(shelf.find_model(home, shelf.CURRENT).folder, device=device)


def vet(
    home: RegistryHome,
    gates: Gates,
    model: Model,
    files: Files | None = None,
    *,
    against: Model | None = None,
    by: str | None = None,
) -> Verdict:
    """Judge a model on `files`, or else on the held-back patients, and log the verdict."""
    models = filter(None, (model, against))
    cases = read_held_back(home, *models, by=gates.by) if files is None else files
    record(home, verdict := judge(gates, model, cases, against=against), by=by)
    return verdict


def promote(
    home: RegistryHome,
    folder: Path,
    gates: Gates | None = None,
    files: Files | None = None,
    *,
    force: bool = False,
    device: str = "auto",
    by: str | None = None,
) -> Verdict | None:
    """Put a model into service, unless it fails a gate or is worse than the one there.

    Return the verdict, unless `force` skips it.
    """
    model, verdict = load_model(folder, device=device), None
    if not force:
        against = load_in_service(home, device=device)
        verdict = vet(home, gates or Gates(), model, files, against=against, by=by)
    if verdict is None or verdict.passed:
        shelf.put_in_service(home, folder, judged=verdict is not None, by=by)
    return verdict
