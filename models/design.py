"""Builds a study's coder, and says how training should begin."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from ..study.schema import MTCNN, Study
from .blueprint import Blueprint, Noised, draw_blueprint
from .linear import LinearCoder
from .mtcnn import ConvolutionalCoder
from .weights import Weights, read_weights

Coder = LinearCoder | ConvolutionalCoder


@dataclass(frozen=True)
class Pace:
    """The two things that limit a model's step size."""

    longest_step: float
    """The step that stays stable, for a mean gradient as long as the clipping norm."""
    tolerated_noise: float
    """The standard deviation of the noise that may build up in a weight."""


LINEAR_PACE = Pace(longest_step=330.0, tolerated_noise=1.5)
DEEP_PACE = Pace(longest_step=10.0, tolerated_noise=0.1)


@dataclass(frozen=True)
class Design:
    """Where training starts. It depends on noised counts and on nothing else of the records."""

    blueprint: str
    """As JSON; empty for a researcher's own model."""
    weights: Weights
    pace: Pace
    sparse: int = 0
    """How many of the first weights should be mostly zero, and so are shrunk after training."""


def build_coder(study: Study, blueprint: Blueprint) -> Coder:
    if isinstance(study.model, MTCNN):
        return ConvolutionalCoder(study, study.model, blueprint)
    return LinearCoder(study, blueprint)


def design_coder(study: Study, counts: Mapping[str, Noised], *, seed: int) -> Design:
    blueprint = draw_blueprint(study, counts["labels"], counts.get("words"))
    with seeded(seed):
        return design_from(blueprint, build_coder(study, blueprint))


def design_from(blueprint: Blueprint, coder: Coder) -> Design:
    start = blueprint.model_dump_json(), read_weights(coder)
    if isinstance(coder, LinearCoder):
        return Design(*start, LINEAR_PACE, sparse=coder.words.numel())
    return Design(*start, DEEP_PACE)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch for a while. Starting weights are public; no privacy rests on this."""
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        yield
