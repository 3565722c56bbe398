"""A study's coder, as a sweep trains and scores it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray

from ..client.adaptation import adapt_coder
from ..client.holdings import Holdings, Reports
from ..evaluation.assessment import complete_model
from ..evaluation.choices import choose
from ..evaluation.measurement import list_figures, survey
from ..evaluation.metrics import compare
from ..evaluation.outcomes import EVERYONE, Outcomes, Rows
from ..evaluation.tables import compare_tables
from ..models.blueprint import Noised
from ..models.composite import Composite
from ..models.corpus import Corpus
from ..models.design import Design, design_coder
from ..models.inheritance import Inheritance
from ..models.quality import Measures
from ..models.saved import Model, assemble_coder
from ..models.tabulation import Tabulation
from ..privacy.accounting import state_provenance
from ..privacy.plan import Plan
from ..records.patients import Indices, Patients, take_rows
from ..study.schema import Privacy, Study, Training
from .dealing import Dealt
from .experiment import Memo
from .outline import Figures, Score
from .scenarios import Population
from .virtual import Trained, split_alike

_RECORDS_AT_ONCE = 1024
_LEAST_CHANCE = 1e-6  # of a label, even one that the coder cannot give


@dataclass(frozen=True)
class Table:
    """Records that have been read. Every run that reads them alike shares them."""

    patients: Patients
    population: Population
    _corpora: Memo = field(default_factory=Memo)

    def corpus(self, study: Study, records: Indices, selected: Patients) -> Corpus:
        """Features are slow to make, so the latest are kept: enough for each record twice."""
        key = study.model.model_dump_json(), hashlib.sha256(records.tobytes()).digest()
        corpora = self._corpora
        corpus = corpora[key] = corpora.pop(key, None) or Corpus.of(study, selected)
        while sum(len(own.texts) for own in corpora.values()) > 2 * len(self.patients.texts):
            del corpora[next(iter(corpora))]
        return corpus


@dataclass(frozen=True, kw_only=True)
class StudyExperiment:
    study: Study
    plan: Plan
    fingerprint: str
    train: Table
    test: Table
    inheritance: Inheritance | None
    adapt: bool

    @property
    def training(self) -> Training:
        return self.study.training

    @property
    def privacy(self) -> Privacy:
        return self.study.privacy

    @property
    def populations(self) -> tuple[Population, Population]:
        return self.train.population, self.test.population

    def hold(self, records: Indices, labelled_as: Indices, device: torch.device) -> Reports:
        everyone = self.train.patients
        if not np.array_equal(records, labelled_as):
            sources = np.arange(len(everyone.labels))
            sources[records] = labelled_as
            targets = take_rows(everyone.targets, sources)
            everyone = replace(everyone, labels=everyone.labels[sources], targets=targets)
        reports = Reports(self.study, everyone.select(records), device)
        reports.corpus = self.train.corpus(self.study, records, reports.patients)
        return reports

    def design(self, counts: Mapping[str, Noised], *, seed: int) -> Design:
        if self.inheritance is not None:
            return self.inheritance.design
        return design_coder(self.study, counts, seed=seed)

    def conclude(
        self,
        trained: Trained,
        registries: Mapping[str, Holdings],
        testing: Dealt,
        device: torch.device,
        folder: Path | None,
    ) -> list[Score]:
        provenance = state_provenance(
            self.plan,
            kind="simulated",
            registries=dict.fromkeys(registries),
            ancestors=self.inheritance.ancestors if self.inheritance else (),
        )
        model = complete_model(
            self.study, trained.blueprint, trained.weights, provenance, trained.quality
        )
        model.coder.to(device)
        tested = self.test.patients
        corpus = self.test.corpus(self.study, np.arange(len(tested.texts)), tested)
        if folder is not None:
            model.save(folder)
        if self.study.family != "class":
            return _survey(model, tested, corpus, testing)
        outcomes = Outcomes.of(model, tested, corpus)
        figures: dict[str | None, list[Figures]] = {None: _compare(outcomes, EVERYONE)}
        for name, records in testing.items():
            figures[name] = _compare(outcomes, records)
            if self.adapt and name in registries:
                reports = cast(Reports, registries[name])
                part = split_alike(reports.grouping, self.training.held_back)["training"]
                adapted = adapt_coder(reports, part, trained.blueprint, trained.weights)[1]
                codes, labels = choose(adapted, corpus, records).codes, tested.labels[records]
                for own, *pair in zip(figures[name], codes.T, labels.T, strict=True):
                    own["adapted_accuracy"] = compare(*pair)["accuracy"]
        return [
            Score(registry=name, task=task, figures=own)
            for name, by_task in figures.items()
            for task, own in zip(self.study.tasks, by_task, strict=True)
        ]

    @torch.no_grad()
    def losses(self, trained: Trained, holdings: Holdings, records: Indices) -> NDArray[np.float64]:
        reports, pieces = cast(Reports, holdings), []
        coder = assemble_coder(self.study, trained.blueprint, trained.weights).to(reports.device)
        groups = np.split(records, range(_RECORDS_AT_ONCE, len(records), _RECORDS_AT_ONCE))
        if isinstance(coder, Composite):
            loss, labelled = coder.teach(reports.patients), reports.patients.labels[records] >= 0
            found = torch.cat([loss(coder(reports.corpus, some), some) for some in groups])
            return np.where(labelled.any(axis=1), found.cpu().numpy(), np.nan)
        for some in groups:
            labels = torch.from_numpy(reports.patients.labels[some]).to(reports.device)
            chances = [
                (scores.logits.double().softmax(dim=1) * scores.mark(own)).sum(dim=1)
                for scores, own in zip(coder.score(reports.corpus, some), labels.T, strict=True)
            ]
            surprises = -torch.stack(chances, dim=1).clamp(min=_LEAST_CHANCE).log()
            pieces.append(surprises.masked_fill(labels < 0, torch.nan).nanmean(dim=1))
        return torch.cat(pieces).cpu().numpy()


def _survey(model: Model, tested: Patients, corpus: Corpus, testing: Dealt) -> list[Score]:
    """Score the tasks that give no one code. Tables are of everyone, so no registry has its own."""
    measures: dict[str | None, dict[str, Measures]]
    if isinstance(model.coder, Tabulation):
        measures = {None: compare_tables(model.study, model.coder, tested)}
    else:
        on = survey(model, tested, corpus)
        measures = {None: on(np.arange(len(tested.labels)))}
        measures |= {name: on(records) for name, records in testing.items()}
    return [
        Score(registry=name, task=task, figures=list_figures(model.study.tasks[task], own))
        for name, by_task in measures.items()
        for task, own in by_task.items()
    ]


def _compare(outcomes: Outcomes, records: Rows) -> list[Figures]:
    """Return the figures of each task."""

    def retain(field: int, prefix: str = "") -> Figures:
        shares = (outcomes.proportion(m, field, records) for m in ("coverage", "precision"))
        figures = (share.hits / share.trials if share.trials else None for share in shares)
        return dict(zip((f"{prefix}coverage", f"{prefix}retained_accuracy"), figures, strict=True))

    together = retain(len(outcomes.fields) - 1, "record_")
    codes, labels = outcomes.choices.codes[records], outcomes.patients.labels[records]
    return [
        cast(Figures, compare(codes[:, i], labels[:, i])) | retain(i) | together
        for i in range(labels.shape[1])
    ]
