"""Builds a study's coder, and says how training should begin."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from ..records.targets import add_ancestors
from ..study.coders import MTCNN, HiSAN, Linear, Network, Plugin, Transformer
from ..study.errors import EpsiloError
from ..study.schema import Study
from .blueprint import (
    MAX_WORD_WEIGHTS,
    Blueprint,
    Noised,
    choose_tokens,
    choose_weighing,
    draw_blueprint,
)
from .composite import Composite, DeepComposite
from .context import CaseCoder
from .deep import DeepCoder, Lexicon
from .glossary import read_glossaries
from .hisan import AttentionCoder
from .linear import LinearCoder
from .mtcnn import ConvolutionalCoder
from .plugin import PluginCoder
from .tabulation import Tabulation, count_at_risk
from .tallies import size_counts
from .transformer import TransformerCoder
from .weights import Weights, read_weights

Coder = LinearCoder | DeepCoder | CaseCoder | Composite | Tabulation

MAX_WEIGHTS = 2**28
_SKETCHED_CODES = 256  # for each task
_SHORTEST_GRADIENT = 0.1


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
    "table": Pace(longest_step=6.0, tolerated_noise=0.7),
    "words": Pace(longest_step=100.0, tolerated_noise=0.7),
    "words for survival": Pace(longest_step=15.0, tolerated_noise=0.7),
    "network": Pace(longest_step=3.0, tolerated_noise=1.0),
    "cases": Pace(longest_step=1.0, tolerated_noise=0.3),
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
    frozen: int = 0
    """So many of the first weights are not trained."""
    penalised: int = 0
    """So many of the first weights bear the study's L1 penalty."""


def build_coder(study: Study, blueprint: Blueprint) -> Coder:
    if study.family == "counts":
        return Tabulation(study, blueprint)
    match study.model:
        case Network():
            return DeepComposite(study, study.model, blueprint)
        case Linear():
            if study.is_composite:
                return Composite(study, blueprint)
            report = LinearCoder(study, blueprint)
        case MTCNN():
            report = ConvolutionalCoder(study, study.model, blueprint)
        case HiSAN():
            report = AttentionCoder(study, study.model, blueprint)
        case Transformer():
            report = TransformerCoder(study, study.model, blueprint)
        case Plugin():
            with seeded(0):  # what is not trained must be the same at every registry
                report = PluginCoder(study, study.model, blueprint)
    return CaseCoder(study, blueprint, report) if study.data.cases else report


def design_coder(study: Study, counts: Mapping[str, Noised], *, seed: int) -> Design:
    if (tables := counts.get("tables")) is not None:
        blueprint = Blueprint(codes=(), deviation=tables.deviation)
        return Design(blueprint.model_dump_json(), tables.values.astype(np.float32), GENERAL_PACE)
    blueprint = draw_blueprint(study, counts["labels"], counts.get("words"))
    weighing = choose_weighing(counts["patients"], study.training.held_back)
    blueprint = blueprint.model_copy(update={"weighing": weighing} | _describe(study, counts))
    with seeded(seed):
        return design_from(study, blueprint, build_coder(study, blueprint))


def _describe(study: Study, counts: Mapping[str, Noised]) -> dict[str, object]:
    """Return what a composite's blueprint has beyond codes and words."""
    patients = max(float(counts["patients"].values[0]), counts["patients"].deviation, 1)
    described: dict[str, object] = {"patients": patients}
    if means := counts.get("means"):
        least = np.where(np.arange(len(means.values)) < len(study.data.numeric), -0.5, 0)
        described["means"] = tuple(
            (means.values / patients).clip(least, least + 1).round(5).tolist()
        )
    if events := counts.get("events"):
        room = MAX_WORD_WEIGHTS // (2 * sum(study.tallies))
        clear, shares = choose_tokens(events, min(getattr(study.model, "words", 0), room))
        described["events"] = {int(bucket): float(shares[bucket]) for bucket in clear}
    if study.family == "survival":
        labels = counts["labels"]
        by_task = np.split(labels.values.clip(min=0), np.cumsum(study.tallies)[:-1])
        # A hazard that the noise could hide starts near that of all intervals together.
        hazards = []
        for exits in by_task:
            events, doubt = exits[1::2], 1 + labels.deviation
            at_risk = count_at_risk(exits) + exits[:-1:2] / 2  # the censored count for half
            usual = (events.sum() + 1) / (at_risk.sum() + 2)
            hazards.append(
                tuple(((events + doubt) / (at_risk + doubt / usual)).clip(1e-6, 3).tolist())
            )
        described["hazards"] = tuple(hazards)
    return described


def design_from(study: Study, blueprint: Blueprint, coder: Coder) -> Design:
    model, written, weights = study.model, blueprint.model_dump_json(), read_weights(coder)
    if isinstance(coder, CaseCoder):
        return Design(written, weights, PACES["cases"], frozen=coder.frozen)
    if not isinstance(coder, Composite):
        name = model.train if isinstance(model, Transformer) else model.kind
        return Design(written, weights, PACES.get(name, GENERAL_PACE))
    name = "network" if isinstance(model, Network) else "table"
    if coder.features.has_words:
        name = "words for survival" if study.family == "survival" else "words"
    # These losses limit the step by their curvature, which a larger clipping norm leaves alone.
    step = PACES[name].longest_step * max(study.training.clip, _SHORTEST_GRADIENT)
    pace = Pace(step, PACES[name].tolerated_noise)
    return Design(written, weights, pace, penalised=coder.weights.numel())


def sketch_blueprint(study: Study) -> Blueprint:
    """Return a blueprint about as large as the study's could be, before anything is counted."""
    tasks = study.tasks.values()
    firsts = (range(min(len(task.code_list.codes), _SKETCHED_CODES)) for task in tasks)
    codes = [
        {task.code_list.codes[position]: 1.0 for position in add_ancestors(task, own)}
        for task, own in zip(tasks, firsts, strict=True)
        if own
    ]
    most = min(getattr(study.model, "words", 0), MAX_WORD_WEIGHTS // max(1, sum(map(len, codes))))
    tokens = dict.fromkeys(range(most), 0.5)
    return Blueprint(
        codes=tuple(codes),
        counted=tokens if study.data.text else {},
        events=tokens if study.data.events else {},
        means=(0.0,) * size_counts(study)["means"],
        hazards=tuple((0.1,) * (len(t.intervals) - 1) for t in tasks if t.kind == "survival"),
    )


def require_usable(study: Study) -> None:
    """Refuse a model that might not fit in one message, or whose encoder cannot be relied on."""
    if isinstance(study.model, Linear | Network):  # the study file limits their size
        return
    study = study.model_copy(update={"data": study.data.model_copy(update={"cases": None})})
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
