"""Takes one step on made-up records, so that a study that cannot run here costs nothing."""

from dataclasses import replace

import numpy as np
import polars as pl
import torch

from ..models.design import require_usable, sketch_blueprint
from ..models.mtcnn import SEATS
from ..models.subwords import load_tokenizer
from ..privacy.deep_gradients import DeepGradients
from ..privacy.plan import COUNTS, Plan
from ..records.inputs import EVENTS
from ..records.intake import MARKS, PATIENT, RECORD, join_pieces
from ..records.patients import Patients, make_lists
from ..records.reading import group_records
from ..records.words import Tokens
from ..study.names import column_key
from ..study.schema import Study
from .holdings import Reports

_WORDS = 20_000  # as many as any coder reads


def rehearse(study: Study, plan: Plan, device: torch.device) -> None:
    """Raise whatever training would."""
    require_usable(study)
    reports = Reports(study, _make_patients(study), device)
    if (tokenizer := study.attachments.tokenizer) is not None:
        # The study chose the tokenizer, which could make light of any text. This stride gives the
        # MT-CNN its largest table.
        ids = np.resize(np.arange(0, load_tokenizer(tokenizer).get_vocab_size(), SEATS), _WORDS + 2)
        lengths = np.array([_WORDS, 1, 1])
        reports.corpus.assume_subwords(Tokens.join([ids.astype(np.int32)], [lengths]))
    blueprint, everyone = sketch_blueprint(study).model_dump_json(), np.arange(2)
    if study.family != "counts":
        gradients = reports.gradients(blueprint)
        gradients(everyone, bound=1.0)
        if isinstance(gradients, DeepGradients) and gradients.fault:
            raise gradients.fault
    for statistic, release in plan.by_statistic.items():
        if statistic in COUNTS:
            reports.count(statistic)(everyone, bound=release.bound)
        elif statistic != "gradients":
            reports.appraise(statistic, blueprint)(everyone, bound=release.bound)


def _make_patients(study: Study) -> Patients:
    """Return two patients, one of them with the longest record that the model reads."""
    data = (study := study.unfiltered()).data
    columns = {column_key(name): ["0"] * 3 for name in study.columns}
    columns |= {PATIENT: ["a", "a", "b"], RECORD: ["1", "2", "3"]}
    if data.text:
        longest = "carcinoma of the left lung " * (_WORDS // 5)
        columns[column_key(data.text)] = [longest, longest, "no tumor seen"]  # joined rows keep one
    records = join_pieces([pl.DataFrame(schema=MARKS), pl.DataFrame(columns)])
    patients = group_records([records], study).patients
    inputs = patients.inputs
    if data.events:
        events = np.zeros(data.events.latest, np.int64)
        inputs = inputs.with_columns(make_lists(events, events, len(inputs)).alias(EVENTS))
    return replace(patients, labels=np.zeros_like(patients.labels), inputs=inputs)
