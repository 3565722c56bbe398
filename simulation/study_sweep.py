"""Maps epsilon to accuracy for a study file and a table of reports."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from ..client.adaptation import adapt_coder
from ..client.holdings import Holdings, Reports
from ..evaluation.metrics import compare
from ..evaluation.prediction import choose_codes
from ..models.blueprint import Noised
from ..models.card import Provenance
from ..models.corpus import Corpus
from ..models.design import Design, design_coder, require_usable
from ..models.inheritance import inherit
from ..models.saved import assemble_coder, assemble_model
from ..models.weights import choose_device
from ..privacy.accounting import state_guarantee
from ..privacy.calibration import plan_study
from ..privacy.plan import Plan
from ..records.patients import Indices, Patients
from ..records.reading import read_records
from ..records.sources import Files, as_source
from ..records.writing import require_unused
from ..study.errors import EpsiloError
from ..study.loading import load_study
from ..study.names import column_key
from ..study.schema import MAX_REGISTRIES, Noise, Privacy, Study
from ..study.validation import validate
from .dealing import deal_by_name, deal_evenly
from .results import Results, Row
from .runs import OnProgress, Settings, run_all
from .virtual import Trained, split_alike

_logger = logging.getLogger(__name__)

Dealt = tuple[Patients, dict[str, Indices]]


def sweep(
    study: Study | str | Path,
    train: Files,
    test: Files | None = None,
    *,
    epsilons: Sequence[float] | None = None,
    noises: Sequence[Noise] | None = None,
    repeats: int = 1,
    registry_column: str | None = None,
    registries: int = 6,
    baselines: bool = True,
    adapt: bool = False,
    out: str | Path | None = None,
    seed: int = 0,
    device: str = "auto",
    progress: OnProgress | None = None,
) -> Results:
    """Train the study's model at each epsilon and noise mode, and score it on `test`.

    Without `test`, the patients that the study holds back are scored. With `adapt`, each registry
    also adapts each model to its own records, and is scored on its own patients.
    """
    study = study if isinstance(study, Study) else load_study(study)
    given = {
        "epsilons": [study.privacy.epsilon] if epsilons is None else epsilons,
        "noises": [study.privacy.noise] if noises is None else noises,
    }
    settings = validate(
        Settings, given | {"repeats": repeats, "seed": seed, "baselines": baselines}
    )
    if out is not None:
        require_unused(out := Path(out))
    chosen = choose_device(device)
    require_usable(study)
    training = _read(train, study, registry_column, registries, required=True)
    if test is None:
        testing, scored_on = _hold_back(training, study), "held-back patients"
    else:
        testing = _read(test, study, registry_column, registries, required=False)
        scored_on = Path(str(test)).name
        seen = training[0].grouping.identifiers.implode()
        if both := testing[0].grouping.identifiers.is_in(seen).sum():
            _logger.warning(f"{both:,} test patients are also trained on, which flatters accuracy.")
    experiment = _StudyExperiment(study, training, testing, scored_on, chosen, adapt)
    return run_all(experiment, settings, study.privacy, out=out, progress=progress)


def _read(
    path: Files, study: Study, column: str | None, registries: int, *, required: bool
) -> Dealt:
    wanted = [] if column is None else [column]
    if column is not None and column_key(column) == column_key(study.data.patient):
        raise EpsiloError(f"{column!r} names the patients. Give the column of their registries.")
    reading = read_records(source := as_source(path), study, others=wanted, optional=not required)
    if rejected := reading.rejected:
        _logger.warning(
            f"{path}: {len(rejected):,} values are not used; `epsilo check` lists them. The first "
            f"is at {rejected[0]}."
        )
    source.warn_of_skipped()
    patients = reading.patients
    if not (patients.labels >= 0).any():
        raise EpsiloError(f"{path}: No record has a patient, a text and a label of the study.")
    if column is None:
        return patients, deal_evenly(patients.grouping, registries)
    dealt = deal_by_name(reading.others[column]) if column in reading.others else {}
    if required and "" in dealt:
        patient = patients.grouping.identifiers[int(patients.grouping.owners[dealt[""][0]])]
        raise EpsiloError(
            f"{path}, column {column!r}: Patient {patient!r} has no registry. Add it."
        )
    if len(dealt) > MAX_REGISTRIES:
        raise EpsiloError(
            f"{path}, column {column!r}: {len(dealt):,} registries, and the most is "
            f"{MAX_REGISTRIES}. Is this the right column?"
        )
    return patients, dealt


def _hold_back(training: Dealt, study: Study) -> Dealt:
    patients, dealt = training
    held = split_alike(patients.grouping, study.training.held_back)["held_back"]
    records = patients.grouping.records_of(held)
    if not len(records):
        raise EpsiloError("No patient is held back, so none can be scored. Give a test file.")
    # Selecting keeps the order of whole patients.
    dealt = {name: np.flatnonzero(np.isin(records, own)) for name, own in dealt.items()}
    return patients.select(records), dealt


class _StudyExperiment:
    def __init__(
        self,
        study: Study,
        training: Dealt,
        testing: Dealt,
        scored_on: str,
        device: torch.device,
        adapt: bool,
    ) -> None:
        self.name, self.training, self.scored_on = study.name, study.training, scored_on
        self.study: Study | None = study
        self._study, self._device, self._adapt = study, device, adapt
        self._inheritance = inherit(study)
        self._patients, dealt = training
        self._reports = {
            name: Reports(study, self._patients.select(records), device)
            for name, records in dealt.items()
        }
        self.registries: Mapping[str, Holdings] = self._reports
        self._labels, self._corpus = testing[0].labels, Corpus(study, testing[0].texts)
        by_key = {name.lower(): records for name, records in testing[1].items()}
        self._own = {name: by_key.get(name.lower(), np.empty(0, np.int64)) for name in dealt}

    def pool(self) -> Reports:
        return Reports(self._study, self._patients, self._device)

    def plan(self, privacy: Privacy) -> Plan:
        return plan_study(self._study.model_copy(update={"privacy": privacy}))

    def design(self, counts: Mapping[str, Noised], *, seed: int) -> Design:
        if self._inheritance is not None:
            return self._inheritance.design
        return design_coder(self._study, counts, seed=seed)

    def score(self, trained: Trained, *, private: bool) -> list[Row]:
        coder = assemble_coder(self._study, trained.blueprint, trained.weights).to(self._device)
        codes = choose_codes(coder, self._corpus)[0]
        rows = self._compare(None, codes, np.arange(len(codes)))
        for name, records in self._own.items():
            own = self._compare(name, codes, records)
            if self._adapt and private:
                reports = self._reports[name]
                part = split_alike(reports.grouping, self.training.held_back)["training"]
                adapted = adapt_coder(reports, part, trained.blueprint, trained.weights)[1]
                better = self._compare(name, choose_codes(adapted, self._corpus)[0], records)
                for row, other in zip(own, better, strict=True):
                    row["adapted_accuracy"] = other["accuracy"]
            rows += own
        return rows

    def _compare(self, registry: str | None, codes: Indices, records: Indices) -> list[Row]:
        return [
            {"registry": registry, "task": task, **compare(codes[records, i], labels[records])}
            for i, (task, labels) in enumerate(zip(self._study.tasks, self._labels.T, strict=True))
        ]

    def save(self, trained: Trained, plan: Plan, folder: Path) -> None:
        provenance = Provenance(
            kind="simulated",
            guarantee=state_guarantee(plan),
            registries=tuple(self.registries),
            ancestors=self._inheritance.ancestors if self._inheritance else (),
        )
        assemble_model(self._study, trained.blueprint, trained.weights, provenance).save(folder)
