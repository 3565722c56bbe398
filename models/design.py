"""Builds a study's coder, and says how training should begin."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from ..study.coders import MTCNN
from ..study.errors import EpsiloError
from ..study.schema import Study
from .blueprint import MAX_WORD_WEIGHTS, Blueprint, Noised, draw_blueprint
from .glossary import read_glossaries
from .linear import LinearCoder
from .mtcnn import ConvolutionalCoder
from .weights import Weights, count_weights, read_weights

Coder = LinearCoder | ConvolutionalCoder

MAX_WEIGHTS = 2**28
_SKETCHED_CODES = 256  # for each task


@dataclass(frozen=True)
class Pace:
    """The two things that limit a model's step size."""

    longest_step: float
    """The step that stays stable, for a mean gradient as long as the clipping norm."""
    tolerated_noise: float
    """The standard deviation of the noise that may build up in a weight."""


LINEAR_PACE = Pace(longest_step=105.0, tolerated_noise=1.7)
CONVOLUTIONAL_PACE = Pace(longest_step=5.0, tolerated_noise=0.6)
GENERAL_PACE = Pace(longest_step=3.0, tolerated_noise=0.3)
"""For a module that we know nothing about."""


@dataclass(frozen=True)
class Design:
    """Where training starts. It depends on noised counts and on nothing else of the records."""

    blueprint: str
    """As JSON; empty for a researcher's own model."""
    weights: Weights
    pace: Pace


def build_coder(study: Study, blueprint: Blueprint) -> Coder:
    if isinstance(study.model, MTCNN):
        return ConvolutionalCoder(study, study.model, blueprint)
    return LinearCoder(study, blueprint)


def design_coder(study: Study, counts: Mapping[str, Noised], *, seed: int) -> Design:
    blueprint = draw_blueprint(study, counts["labels"], counts.get("words"))
    with seeded(seed):
        return design_from(blueprint, build_coder(study, blueprint))


def design_from(blueprint: Blueprint, coder: Coder) -> Design:
    pace = LINEAR_PACE if isinstance(coder, LinearCoder) else CONVOLUTIONAL_PACE
    return Design(blueprint.model_dump_json(), read_weights(coder), pace)


def sketch_blueprint(study: Study) -> Blueprint:
    """Return a blueprint about as large as the study's could be, before anything is counted."""
    codes = [task.code_list.codes[:_SKETCHED_CODES] for task in study.tasks.values()]
    words = min(study.model.words, MAX_WORD_WEIGHTS // sum(map(len, codes)))
    return Blueprint(
        codes=tuple(dict.fromkeys(kept, 1.0) for kept in codes),
        counted=dict.fromkeys(range(words), 0.5),
    )


def require_portable(study: Study) -> None:
    """Refuse a model whose weights might not fit in one message. A linear one always does."""
    if isinstance(model := study.model, MTCNN):
        with torch.device("meta"):
            sketched = count_weights(build_coder(study, sketch_blueprint(study)))
        codes = sum(len(task.code_list.codes) for task in study.tasks.values())
        heads = codes * (model.filters * len(model.widths) + 1)
        described = sum(len(set(g.profiles.indices)) for g in read_glossaries(study))
        if (most := sketched + heads + described * model.embedding) > MAX_WEIGHTS:
            raise EpsiloError(
                f"model: It may have {most:,} weights, and the most is {MAX_WEIGHTS:,}. Lower its "
                "embedding, filters or words."
            )


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch for a while. Starting weights are public; no privacy rests on this."""
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        yield
