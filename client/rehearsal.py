"""Takes one step on made-up records, so that a study that cannot run here costs nothing."""

import numpy as np
import polars as pl
import torch

from ..models.design import require_usable, sketch_blueprint
from ..models.mtcnn import SEATS
from ..models.subwords import load_tokenizer
from ..privacy.deep_gradients import DeepGradients
from ..privacy.plan import COUNTS, Plan
from ..records.patients import group_by_patient
from ..records.words import Tokens
from ..study.schema import Study
from .holdings import Reports

_WORDS = 20_000  # as many as any coder reads


def rehearse(study: Study, plan: Plan, device: torch.device) -> None:
    """Raise whatever training would."""
    require_usable(study)
    texts = pl.Series(["carcinoma of the left lung " * (_WORDS // 5), "benign", "no tumor seen"])
    labels = np.zeros((len(texts), len(study.tasks)), dtype=np.int64)
    patients = group_by_patient(pl.Series(["a", "a", "b"]), texts, labels)[0]
    reports = Reports(study, patients, device)
    if (tokenizer := study.attachments.tokenizer) is not None:
        # The study chose the tokenizer, which could make light of any text. This stride gives the
        # MT-CNN its largest table.
        ids = np.resize(np.arange(0, load_tokenizer(tokenizer).get_vocab_size(), SEATS), _WORDS + 2)
        lengths = np.array([_WORDS, 1, 1])
        vars(reports.corpus)["subwords"] = Tokens.join([ids.astype(np.int32)], [lengths])
    blueprint, everyone = sketch_blueprint(study).model_dump_json(), np.arange(2)
    gradients = reports.gradients(blueprint)
    gradients(everyone, bound=1.0)
    if isinstance(gradients, DeepGradients) and gradients.fault:
        raise gradients.fault
    for statistic, release in plan.by_statistic.items():
        if statistic in COUNTS:
            reports.count(statistic)(everyone, bound=release.bound)
        elif statistic != "gradients":
            reports.appraise(statistic, blueprint)(everyone, bound=release.bound)
