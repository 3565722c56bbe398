"""A registry's records, in the one form in which the gate reads them: clipped sums."""

from pathlib import Path
from typing import Protocol, cast

import torch
from torch import nn

from ..evaluation.histograms import Layout
from ..models.blueprint import Blueprint
from ..models.corpus import Corpus
from ..models.design import Coder, build_coder
from ..models.layers import dropout_from
from ..models.linear import LinearCoder
from ..privacy.clipping import ClippedSum
from ..privacy.counts import count_labels, count_patients, count_words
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
    """Labelled reports, held for one study."""

    def __init__(
        self, study: Study, patients: Patients, device: torch.device, cache: Path | None = None
    ) -> None:
        self.study, self.patients, self.device = study, patients, device
        self.grouping = patients.grouping
        self.corpus = Corpus(study, patients.texts, cache)
        self._latest: tuple[tuple[str, Keys], Gradients] | None = None

    def count(self, statistic: Statistic) -> ClippedSum:
        if statistic == "labels":
            sizes = [len(task.code_list.codes) for task in self.study.tasks.values()]
            return count_labels(self.patients, sizes)
        if statistic == "words":
            return count_words(self.grouping, self.corpus.bags.mentions)
        return count_patients(self.grouping)

    def gradients(self, blueprint: str, keys: Keys = system_key) -> Gradients:
        if self._latest is None or self._latest[0] != (blueprint, keys):
            self._latest = None  # frees its memory first
            self._latest = (blueprint, keys), self._build(blueprint, keys)
        return self._latest[1]

    def appraise(self, statistic: Statistic, blueprint: str, keys: Keys = system_key) -> ClippedSum:
        coder = cast(Coder, self.gradients(blueprint, keys).model)
        layout = Layout(self.study, Blueprint.model_validate_json(blueprint))
        appraisal = Appraisal(coder, layout, self.corpus, self.patients)
        return appraisal.quality if statistic == "quality" else appraisal.retained

    def _build(self, blueprint: str, keys: Keys) -> Gradients:
        coder = build_coder(self.study, Blueprint.model_validate_json(blueprint)).to(self.device)
        if isinstance(coder, LinearCoder):
            return LinearGradients(coder, self.corpus, self.patients)
        return DeepGradients(coder, self.corpus, self.patients, dropout_from(Stream(keys()).take))
