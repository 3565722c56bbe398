"""Takes one step on made-up records, so that a study that cannot run here costs nothing."""

import numpy as np
import polars as pl
import torch

from ..models.design import require_usable, sketch_blueprint
from ..models.mtcnn import SEATS
from ..models.subwords import load_tokenizer
from ..privacy.deep_gradients import DeepGradients
from ..privacy.plan import Plan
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
    for statistic, release in plan.by_statistic.items():
        if statistic == "gradients":
            source = reports.gradients(sketch_blueprint(study).model_dump_json())
        else:
            source = reports.count(statistic)
        source(np.arange(len(patients.grouping)), bound=release.bound)
        if isinstance(source, DeepGradients) and source.fault:
            raise source.fault
