"""Maps epsilon to accuracy for a study file and a table of reports."""

import hashlib
import logging
import shlex
from functools import partial
from pathlib import Path
from typing import Unpack

import numpy as np
import tomli_w

from ..models.design import require_usable
from ..models.inheritance import inherit
from ..privacy.calibration import plan_study
from ..records.patients import Indices, Patients
from ..records.reading import read_records, refuse_unlabelled
from ..records.sources import Files, Source, as_source
from ..study.errors import EpsiloError, suggest
from ..study.fields import MAX_REGISTRIES
from ..study.files import open_stored
from ..study.loading import load_study
from ..study.names import column_key
from ..study.schema import Study
from .dealing import Dealt, deal_by_name
from .experiment import Memo, fingerprint
from .outline import Recipe
from .results import Results
from .revisions import Reviser, list_tables
from .runs import list_versions, run_all
from .scenarios import Population
from .settings import Options, read_options
from .study_experiment import StudyExperiment, Table
from .varying import Changes
from .virtual import split_alike

_logger = logging.getLogger(__name__)


def sweep(
    study: Study | str | Path,
    train: Files,
    test: Files | None = None,
    *,
    registry_column: str | None = None,
    adapt: bool = False,
    **options: Unpack[Options],
) -> Results:
    """Train the study's model at each epsilon, noise mode and variant, and score it on `test`.

    Without `test`, the patients that the study holds back are scored. With `adapt`, each registry
    also adapts each model to its own records, and is scored on its own patients.
    """
    path = Path("study.toml" if isinstance(study, Study) else study)
    study = study if isinstance(study, Study) else load_study(study)
    settings = read_options(
        options,
        epsilons=[study.privacy.epsilon],
        noises=[study.privacy.noise],
        split="even" if registry_column is None else "column",
    )
    if adapt and study.family != "class":
        raise EpsiloError("adapt: A sweep adapts only tasks that give one code. Leave this out.")
    scored_on = "held-back patients" if test is None else Path(str(test)).name
    if study.family == "counts":
        if test is not None or settings.membership:
            raise EpsiloError(
                "Tables are compared with the exact counts of the same patients, and nobody is "
                "held back. Leave out test and membership."
            )
        settings, scored_on = settings.model_copy(update={"baselines": False}), "their exact counts"
    sources = {"train": as_source(train)} | ({} if test is None else {"test": as_source(test)})
    subject = _Subject(Reviser(study, path), sources, registry_column, adapt)
    words = ["epsilo", "simulate", str(path)]
    words += [word for role, source in sources.items() for word in (f"--{role}", str(source))]
    words += ["--mapping", "MAPPING"] if sources["train"].mapping else []
    words += ["--linkage", str(linkage)] if (linkage := sources["train"].linkage) else []
    words += ["--registry-column", registry_column] if registry_column else []
    recipe = Recipe(
        call=f"{shlex.join(words + ['--adapt'] * adapt)} {settings.as_arguments()}",
        study=tomli_w.dumps(list_tables(study)),
        inputs=subject.inputs,
        versions=list_versions(),
    )
    return run_all(
        subject.configure,
        settings,
        recipe,
        name=study.name,
        scored_on=scored_on,
        progress=options.get("progress"),
    )


class _Subject:
    """Makes each variant's experiment. Whatever two have in common is read or checked once."""

    def __init__(
        self, reviser: Reviser, sources: dict[str, Source], column: str | None, adapt: bool
    ) -> None:
        self._reviser, self._sources, self._column, self._adapt = reviser, sources, column, adapt
        self._memo = Memo()
        self.inputs = {
            name: digest for own in sources.items() for name, digest in _digest(*own).items()
        }

    def configure(self, changes: Changes) -> StudyExperiment:
        study, recall = self._reviser.revise(changes), self._memo.recall
        plan = plan_study(study)

        def key(*tables: str) -> str:
            return study.model_dump_json(include=set(tables))

        recall(key("model", "tasks"), partial(require_usable, study))
        inheritance = recall(
            key("model", "tasks", "data", "training", "abstention"), partial(inherit, study)
        )
        train = recall(("train", key("data", "tasks")), partial(self._read, "train", study))
        share = None if "test" in self._sources else study.training.held_back
        test = recall((share, key("data", "tasks")), partial(self._choose_test, train, study))
        parent = inheritance and inheritance.ancestors[0].sha256
        records = list(self.inputs.values()), self._column, self._adapt
        return StudyExperiment(
            study=study,
            plan=plan,
            fingerprint=fingerprint(study.model_dump_json(), plan.model_dump(), parent, records),
            train=train,
            test=test,
            inheritance=inheritance,
            adapt=self._adapt,
        )

    def _choose_test(self, train: Table, study: Study) -> Table:
        if "test" not in self._sources:
            return train if study.family == "counts" else _hold_back(train, study)
        test, seen = self._read("test", study), train.patients.grouping.identifiers.implode()
        if both := test.patients.grouping.identifiers.is_in(seen).sum():
            _logger.warning(f"{both:,} test patients are also trained on, which flatters accuracy.")
        return test

    def _read(self, role: str, study: Study) -> Table:
        source, column, required = self._sources[role], self._column, role == "train"
        if column is not None and column_key(column) == column_key(study.data.patient):
            raise EpsiloError(
                f"{column!r} names the patients. Give the column of their registries."
            )
        wanted = [] if column is None else [column]
        reading = read_records(source, study, others=wanted, optional=not required)
        reading.warn_of_unused(source)
        patients = reading.patients
        if not (patients.labels >= 0).any():
            raise refuse_unlabelled(source)
        if column is None:
            return _tabulate(patients, None, study)
        dealt = deal_by_name(reading.others[column]) if column in reading.others else {}
        if required and "" in dealt:
            patient = patients.grouping.identifiers[int(patients.grouping.owners[dealt[""][0]])]
            raise EpsiloError(
                f"{source}, column {column!r}: Patient {patient!r} has no registry. Add it."
            )
        if len(dealt) > MAX_REGISTRIES:
            raise EpsiloError(
                f"{source}, column {column!r}: {len(dealt):,} registries, and the most is "
                f"{MAX_REGISTRIES}. Is this the right column?"
            )
        return _tabulate(patients, dealt, study)


def _digest(role: str, source: Source) -> dict[str, str]:
    digests = {}
    for path in source.files + ([source.linkage] if source.linkage else []):
        with open_stored(path) as file:
            digests[f"{role}: {path}"] = hashlib.file_digest(file, "sha256").hexdigest()  # pyright: ignore[reportArgumentType]
    if source.mapping is not None:
        digests[f"{role}: the mapping, as read"] = fingerprint(source.mapping.model_dump())
    return digests


def _hold_back(train: Table, study: Study) -> Table:
    patients, dealt = train.patients, train.population.named
    held = split_alike(patients.grouping, study.training.held_back)["held_back"]
    records = patients.grouping.records_of(held)
    if not len(records):
        raise EpsiloError("No patient is held back, so none can be scored. Give a test file.")
    # Selecting keeps the order of whole patients.
    dealt = dealt and {name: np.flatnonzero(np.isin(records, own)) for name, own in dealt.items()}
    return _tabulate(patients.select(records), dealt, study)


def _tabulate(patients: Patients, named: Dealt | None, study: Study) -> Table:
    labels = partial(_pick_labels, patients.labels, list(study.tasks))
    return Table(patients, Population(patients.grouping, named, labels))


def _pick_labels(labels: Indices, tasks: list[str], task: str | None) -> Indices:
    if task is not None and task not in tasks:
        raise EpsiloError(f"split: No task is named {task!r}. {suggest(task, tasks)}")
    return labels[:, tasks.index(task or tasks[0])]
