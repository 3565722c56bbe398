"""Builds a study's coder, and says how training should begin."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from ..study.coders import MTCNN, HiSAN, Linear, Plugin, Transformer
from ..study.errors import EpsiloError
from ..study.schema import Study
from .blueprint import MAX_WORD_WEIGHTS, Blueprint, Noised, choose_weighing, draw_blueprint
from .deep import DeepCoder, Lexicon
from .glossary import read_glossaries
from .hisan import AttentionCoder
from .linear import LinearCoder
from .mtcnn import ConvolutionalCoder
from .plugin import PluginCoder
from .transformer import TransformerCoder
from .weights import Weights, read_weights

Coder = LinearCoder | DeepCoder

MAX_WEIGHTS = 2**28
_SKETCHED_CODES = 256  # for each task


@dataclass(frozen=True)
class Pace:
    """The two things that limit a model's step size."""

    longest_step: float
    """The step that stays stable, for a mean gradient as long as the clipping norm."""
    tolerated_noise: float
    """The standard deviation of the noise that may build up in a weight."""


PACES = {
    "linear": Pace(longest_step=105.0, tolerated_noise=1.7),
    "mtcnn": Pace(longest_step=10.0, tolerated_noise=0.25),
    "hisan": Pace(longest_step=2.0, tolerated_noise=0.1),
    "head": Pace(longest_step=15.0, tolerated_noise=1.0),
    "lora": Pace(longest_step=3.0, tolerated_noise=0.15),
    "all": Pace(longest_step=0.3, tolerated_noise=0.01),
}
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
    match study.model:
        case Linear():
            return LinearCoder(study, blueprint)
        case MTCNN():
            return ConvolutionalCoder(study, study.model, blueprint)
        case HiSAN():
            return AttentionCoder(study, study.model, blueprint)
        case Transformer():
            return TransformerCoder(study, study.model, blueprint)
        case Plugin():
            with seeded(0):  # what is not trained must be the same at every registry
                return PluginCoder(study, study.model, blueprint)


def design_coder(study: Study, counts: Mapping[str, Noised], *, seed: int) -> Design:
    blueprint = draw_blueprint(study, counts["labels"], counts.get("words"))
    weighing = choose_weighing(counts["patients"], study.training.held_back)
    blueprint = blueprint.model_copy(update={"weighing": weighing})
    with seeded(seed):
        return design_from(study, blueprint, build_coder(study, blueprint))


def design_from(study: Study, blueprint: Blueprint, coder: Coder) -> Design:
    model = study.model
    pace = PACES.get(model.train if isinstance(model, Transformer) else model.kind, GENERAL_PACE)
    return Design(blueprint.model_dump_json(), read_weights(coder), pace)


def sketch_blueprint(study: Study) -> Blueprint:
    """Return a blueprint about as large as the study's could be, before anything is counted."""
    codes = [task.code_list.codes[:_SKETCHED_CODES] for task in study.tasks.values()]
    words = min(getattr(study.model, "words", 0), MAX_WORD_WEIGHTS // sum(map(len, codes)))
    return Blueprint(
        codes=tuple(dict.fromkeys(kept, 1.0) for kept in codes),
        counted=dict.fromkeys(range(words), 0.5),
    )


def require_usable(study: Study) -> None:
    """Refuse a model that might not fit in one message, or whose encoder cannot be relied on."""
    if isinstance(study.model, Linear):
        return
    try:
        with torch.device("cpu" if isinstance(study.model, Plugin) else "meta"):
            sketch = build_coder(study.with_weights(None), sketch_blueprint(study))
        assert isinstance(sketch, DeepCoder)
        codes = sum(len(task.code_list.codes) for task in study.tasks.values())
        most = sum(p.numel() for p in sketch.parameters()) + codes * (sketch.heads.in_features + 1)
        if isinstance(lexicon := getattr(sketch, "lexicon", None), Lexicon):
            described = sum(len(set(g.profiles.indices)) for g in read_glossaries(study))
            most += described * lexicon.embedding_dim
        if most > MAX_WEIGHTS:
            raise ValueError(f"It may have {most:,} weights, and the most is {MAX_WEIGHTS:,}")
        if isinstance(sketch, PluginCoder):
            sketch.require_sound()
        if isinstance(study.model, Transformer):
            TransformerCoder(study, study.model, sketch_blueprint(study)).require_sound()
    except (ValueError, RuntimeError, IndexError) as error:
        raise EpsiloError(f"model: {error}. Try a smaller model or chunk, or float32.") from error


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch for a while. Starting weights are public; no privacy rests on this."""
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        yield
