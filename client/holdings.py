"""A registry's records, in the one form in which the gate reads them: clipped sums."""

from pathlib import Path
from typing import Protocol, cast

import torch
from torch import nn

from ..evaluation.assessment import lay_out
from ..models.blueprint import Blueprint
from ..models.composite import Composite, DeepComposite
from ..models.corpus import Corpus
from ..models.design import Coder, build_coder
from ..models.features import place_columns
from ..models.layers import dropout_from
from ..models.linear import LinearCoder
from ..models.tabulation import Tabulation
from ..privacy.clipping import ClippedSum
from ..privacy.composite_gradients import CompositeGradients
from ..privacy.counts import average_records, count_codes, count_labels, count_patients, count_words
from ..privacy.deep_gradients import DeepGradients
from ..privacy.linear_gradients import LinearGradients
from ..privacy.plan import Statistic
from ..privacy.randomness import Keys, Stream, system_key
from ..records.patients import Grouping, Patients
from ..study.schema import Study
from .appraisal import Appraisal


class Gradients(ClippedSum, Protocol):
    @property
    def model(self) -> nn.Module:
        """The module whose weights the gradients are taken at."""
        ...


class Holdings(Protocol):
    @property
    def grouping(self) -> Grouping: ...

    def count(self, statistic: Statistic) -> ClippedSum: ...

    def gradients(self, blueprint: str, keys: Keys) -> Gradients:
        """Raises `ValueError` for a blueprint that is malformed."""
        ...

    def appraise(self, statistic: Statistic, blueprint: str, keys: Keys) -> ClippedSum:
        """Return how well the model of `gradients` does."""
        ...


class Reports:
    """Labelled records, held for one study."""

    def __init__(
        self, study: Study, patients: Patients, device: torch.device, cache: Path | None = None
    ) -> None:
        self.study, self.patients, self.device = study, patients, device
        self.grouping = patients.grouping
        self.corpus = Corpus.of(study, patients, cache)
        self._latest: tuple[tuple[str, Keys], Gradients] | None = None

    def count(self, statistic: Statistic) -> ClippedSum:
        study, patients = self.study, self.patients
        match statistic:
            case "labels" if study.family == "labels":
                return count_codes(study, patients)
            case "labels" | "tables":
                return count_labels(patients, study.tallies)
            case "words":
                return count_words(self.grouping, self.corpus.bags.mentions)
            case "events" if study.data.events:
                return count_words(self.grouping, self.corpus.event_bags.mentions)
            case "means" if study.data.table:
                columns = place_columns(patients.inputs, study.data)
                return average_records(columns, self.grouping.owners)
        return count_patients(self.grouping)

    def gradients(self, blueprint: str, keys: Keys = system_key) -> Gradients:
        if self._latest is None or self._latest[0] != (blueprint, keys):
            self._latest = None  # frees its memory first
            self._latest = (blueprint, keys), self._build(blueprint, keys)
        return self._latest[1]

    def appraise(self, statistic: Statistic, blueprint: str, keys: Keys = system_key) -> ClippedSum:
        coder = cast(Coder, self.gradients(blueprint, keys).model)
        layout = lay_out(self.study, Blueprint.model_validate_json(blueprint))
        appraisal = Appraisal(coder, layout, self.corpus, self.patients)
        return appraisal.quality if statistic == "quality" else appraisal.retained

    def _build(self, blueprint: str, keys: Keys) -> Gradients:
        coder = build_coder(self.study, Blueprint.model_validate_json(blueprint)).to(self.device)
        if isinstance(coder, LinearCoder):
            return LinearGradients(coder, self.corpus, self.patients)
        if isinstance(coder, Tabulation):
            raise ValueError("A study of counts has no model")
        if isinstance(coder, Composite) and not isinstance(coder, DeepComposite):
            return CompositeGradients(coder, self.corpus, self.patients)
        return DeepGradients(coder, self.corpus, self.patients, dropout_from(Stream(keys()).take))
