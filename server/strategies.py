"""Flower's strategies, over the noised models of registries that add all of their own noise.

A strategy is made afresh for each round, and given back the arrays and numbers that it kept. So
it goes on from a checkpoint, and nothing is ever pickled. Registries weigh alike, because their
sizes are secret.
"""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..models.weights import Weights
from ..privacy.noise import Vector
from ..protocol import flower
from ..protocol.flower import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from ..study import plugins
from ..study.errors import EpsiloError
from ..study.schema import OWN_STRATEGY, Training
from .descent import Descent

FLOWERS = {
    "fedavg": "FedAvg",
    "fedavgm": "FedAvgM",
    "fedprox": "FedProx",
    "fedadam": "FedAdam",
    "fedyogi": "FedYogi",
    "trimmed-mean": "FedTrimmedAvg",
    "median": "FedMedian",
    "krum": "Krum",
    "scaffold": "FedAvg",
}
_KEY = "weights"
_CONTROL = "control of "
_ADAPTIVE_STEP = 0.3  # of the noise that a weight tolerates

# How each kind of attribute becomes one array, and comes back.
_FORMS: dict[type, tuple[Callable[[Any], Any], Callable[[NDArray], Any]]] = {
    np.ndarray: (np.asarray, np.array),
    list: (lambda kept: np.stack(kept), lambda array: list(np.array(array))),
    dict: (lambda kept: kept[_KEY], lambda array: {_KEY: np.array(array)}),
    ArrayRecord: (lambda kept: kept[_KEY].numpy(), lambda array: _record(array)),
    float: (np.asarray, lambda array: array.item()),
    int: (np.asarray, lambda array: array.item()),
}


class _Roster(flower.BareGrid):
    """Lets a strategy choose its nodes. It carries no message: only the gate's rounds are sent."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size, self._asked = size, 0

    def get_node_ids(self) -> Iterable[int]:
        self._asked += 1
        if self._asked > 3:  # Flower would wait for ever
            raise ValueError(f"It wants more than {self._size} registries")
        return range(2, 2 + self._size)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        raise ValueError("A strategy may not send messages of its own")

    def take_replies(self, message_ids: Iterable[str]) -> Iterable[Message]:
        raise ValueError("A strategy may not send messages of its own")


def require_working(training: Training, registries: int) -> None:
    """Try a round on made-up numbers, so that a strategy's mistakes cost nothing."""
    if training.strategy != OWN_STRATEGY:
        names, ones = tuple(map(str, range(registries))), np.ones(4, np.float32)
        descent = Descent(
            blueprint="", step_size=1, momentum=0, weights=ones, velocity=ones, roster=names
        )
        try:
            if combine(descent, dict.fromkeys(names, np.ones(4)), training) is None:
                raise ValueError("It gives no finite model")
        except EpsiloError:
            raise
        except Exception as error:  # Flower and plug-ins may raise anything
            raise EpsiloError(
                f"training.strategy: {training.strategy!r} does not work with these "
                f"strategy_options and {registries} registries: {error}."
            ) from error


def find_pull(descent: Descent, training: Training) -> float:
    """Return how far each local step goes back toward the round's model, as FedProx asks."""
    if training.strategy == OWN_STRATEGY:
        return 0.0
    messages = _configure(descent, training, len(descent.roster))[1]
    configs = (own for message in messages for own in message.content.config_records.values())
    mu = next((own["proximal-mu"] for own in configs if "proximal-mu" in own), 0)
    return min(1.0, max(0.0, mu)) if isinstance(mu, int | float) else 0.0


def find_corrections(descent: Descent) -> dict[str, Weights]:
    """Return what SCAFFOLD adds to each registry's steps (Karimireddy and others, 2020).

    A registry's control is the mean of its last round's noised gradients, which we already have.
    """
    known = {n: descent.memory[k] for n in descent.roster if (k := _CONTROL + n) in descent.memory}
    mean = np.mean(list(known.values()), axis=0) if known else 0
    return {name: mean - own for name, own in known.items()}


def combine(descent: Descent, sums: Mapping[str, Vector], training: Training) -> Descent | None:
    """Return what the strategy makes of each registry's noised sum, unless that is no model."""
    strategy, messages = _configure(descent, training, len(sums))
    step, corrections = descent.step_size * len(descent.roster), find_corrections(descent)
    by_node, replies = {message.metadata.dst_node_id: message for message in messages}, []
    for node, (name, own) in enumerate(sums.items(), start=2):
        if node in by_node:
            moved = own + training.local_steps * corrections.get(name, 0)
            model = _record(descent.weights - step * moved)
            content = RecordDict({"arrays": model, "metrics": MetricRecord({"num-examples": 1})})
            flower.stamp(by_node[node])
            replies.append(Message(content, reply_to=by_node[node]))
    with flower.quietly(), np.errstate(all="ignore"):
        arrays = strategy.aggregate_train(descent.round + 1, replies)[0]
        weights = arrays and arrays[_KEY].numpy().astype(np.float32)
    if weights is None or weights.shape != descent.weights.shape or not np.isfinite(weights).all():
        return None
    memory = descent.memory | _remember(strategy)
    if training.strategy == "scaffold":
        memory |= {_CONTROL + n: np.float32(own / training.local_steps) for n, own in sums.items()}
    return replace(descent, weights=weights, memory=memory)


def _configure(descent: Descent, training: Training, registries: int) -> tuple[Any, list[Message]]:
    with flower.quietly():
        strategy = _make(descent, training, registries)
        for key, array in descent.memory.items():
            for form, (_, revive) in _FORMS.items():
                if key.startswith(prefix := f"{form.__name__} "):
                    setattr(strategy, key.removeprefix(prefix), revive(array))
        given = descent.round + 1, _record(descent.weights), ConfigRecord(), _Roster(registries)
        return strategy, list(strategy.configure_train(*given))


def _make(descent: Descent, training: Training, registries: int) -> Any:
    adaptive = {"eta": _ADAPTIVE_STEP * descent.tolerance, "tau": 1e-3 * descent.tolerance}
    defaults = {
        "fedavgm": {"server_momentum": training.momentum},
        "fedprox": {"proximal_mu": 0.1},
        "fedadam": adaptive,
        "fedyogi": adaptive,
        "trimmed-mean": {"beta": max(0.2, 1.01 / registries) if registries > 2 else 0},
        "krum": {"num_malicious_nodes": 1},
    }
    few = {"min_train_nodes": 1, "min_available_nodes": 1}
    built_in = {
        name: partial(getattr(flower.strategy, own), **few, **defaults.get(name, {}))
        for name, own in FLOWERS.items()
    }
    found = plugins.find("strategies", training.strategy, built_in, key="training.strategy")
    if isinstance(found, flower.strategy.Strategy):
        return copy.deepcopy(found)
    return found(**training.strategy_options)


def _remember(strategy: object) -> dict[str, NDArray]:
    memory = {}
    for name, kept in vars(strategy).items():
        if type(kept) in _FORMS and (not isinstance(kept, list | dict | ArrayRecord) or len(kept)):
            try:
                array = np.array(_FORMS[type(kept)][0](kept))
            except KeyError, ValueError:
                continue
            if array.dtype.kind in "fi":
                memory[f"{type(kept).__name__} {name}"] = array
    return memory


def _record(weights: NDArray) -> ArrayRecord:
    return ArrayRecord({_KEY: Array(weights)})
