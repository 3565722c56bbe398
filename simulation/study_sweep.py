"""Maps epsilon to accuracy for a study file and a table of reports."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from ..client.adaptation import adapt_coder
from ..client.holdings import Holdings, Reports
from ..evaluation.assessment import complete_model
from ..evaluation.choices import choose
from ..evaluation.metrics import compare
from ..evaluation.outcomes import EVERYONE, Outcomes, Rows
from ..models.blueprint import Noised
from ..models.corpus import Corpus
from ..models.design import Design, design_coder, require_usable
from ..models.inheritance import inherit
from ..models.saved import Model
from ..models.weights import choose_device
from ..privacy.accounting import state_provenance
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
    reading.warn_of_unused(source)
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
        self._tested, self._corpus = testing[0], Corpus(study, testing[0].texts)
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

    def conclude(
        self, trained: Trained, plan: Plan, folder: Path | None, *, adapt: bool
    ) -> list[Row]:
        outcomes = Outcomes.of(model := self._complete(trained, plan), self._tested, self._corpus)
        if folder is not None:
            model.save(folder)
        rows = self._compare(None, outcomes, EVERYONE)
        for name, records in self._own.items():
            own = self._compare(name, outcomes, records)
            if self._adapt and adapt:
                reports = self._reports[name]
                part = split_alike(reports.grouping, self.training.held_back)["training"]
                adapted = adapt_coder(reports, part, trained.blueprint, trained.weights)[1]
                codes = choose(adapted, self._corpus, records).codes
                for row, *pair in zip(own, codes.T, self._tested.labels[records].T, strict=True):
                    row["adapted_accuracy"] = compare(*pair)["accuracy"]
            rows += own
        return rows

    def _complete(self, trained: Trained, plan: Plan) -> Model:
        provenance = state_provenance(
            plan,
            kind="simulated",
            registries=dict.fromkeys(self.registries),
            ancestors=self._inheritance.ancestors if self._inheritance else (),
        )
        model = complete_model(
            self._study, trained.blueprint, trained.weights, provenance, trained.quality
        )
        model.coder.to(self._device)
        return model

    def _compare(self, registry: str | None, outcomes: Outcomes, records: Rows) -> list[Row]:
        def retain(field: int, prefix: str = "") -> Row:
            shares = (outcomes.proportion(m, field, records) for m in ("coverage", "precision"))
            figures = (share.hits / share.trials if share.trials else None for share in shares)
            return dict(
                zip((f"{prefix}coverage", f"{prefix}retained_accuracy"), figures, strict=True)
            )

        together = retain(len(outcomes.fields) - 1, "record_")
        codes, labels = outcomes.choices.codes[records], self._tested.labels[records]
        return [
            {"registry": registry, "task": task, **compare(codes[:, i], labels[:, i])}
            | retain(i)
            | together
            for i, task in enumerate(self._study.tasks)
        ]
