"""The contract that a plug-in must meet. Call these from your own tests."""

import math

import numpy as np
import polars as pl
import torch

from ..client.holdings import Reports
from ..models.design import design_coder, require_usable, sketch_blueprint
from ..privacy.accounting import plan_epsilon
from ..privacy.calibration import plan_study
from ..privacy.mechanisms import Mechanism
from ..records.patients import group_by_patient
from ..server.strategies import require_working
from ..study import plugins
from ..study.errors import EpsiloError
from ..study.schema import Study
from ..study.validation import validate
from .audit import audit
from .virtual import engage, federate

_EPSILON = 3


def check_mechanism(mechanism: Mechanism | str) -> list[str]:
    """Return the noise modes in which it runs. In each it must train, and survive an audit."""
    modes, refusal = [], None
    for noise in "shared", "local", "central":
        study = _make_study(privacy={"noise": noise, "mechanism": _name(mechanism)})
        try:
            plan = plan_study(study)
        except EpsiloError as error:
            refusal = error
            continue
        _require(plan_epsilon(plan) <= _EPSILON, f"With {noise} noise it overspends.")
        _require(not audit(study, canaries=20_000, registries=3).refuted, "An audit refutes it.")
        _train(study)
        modes.append(noise)
    _require(bool(modes), f"It runs in no noise mode. {refusal}")
    return modes


def check_strategy(strategy: object, **options: float) -> None:
    """It must give a finite model, and the same one whenever it is given the same."""
    training = {"strategy": _name(strategy), "strategy_options": options, "local_steps": 2}
    study = _make_study(privacy={"noise": "local"}, training=training)
    require_working(study.training, 3)
    _require(np.allclose(_train(study), _train(study)), "Two runs with one seed differ.")


def check_model(model: object, **options: float | str) -> None:
    """It must train, and one extreme patient must move the sum by at most the bound."""
    settings = {"kind": "plugin", "name": _name(model), "options": options, "words": 50}
    require_usable(study := _make_study(model=settings))
    _train(study)
    source = _hold(study, 0).gradients(sketch_blueprint(study).model_dump_json())
    for bound in 1e-3, 1e3:
        without, with_them = (source(np.arange(first, 20), bound=bound) for first in (1, 0))
        _require(without.any(), "It has no gradient, or cannot read the reports.")
        _require(np.linalg.norm(with_them - without) <= bound, "One patient changes the others.")


def _name(plugin: object) -> str:
    return plugin if isinstance(plugin, str) else plugins.register(plugin)


def _require(holds: object, breach: str) -> None:
    if not holds:
        raise EpsiloError(breach)


def _make_study(**tables: dict) -> Study:
    study = {
        "name": "contract",
        "data": {"dataset": "contract"},
        "tasks": {"side": {"codes": ["left", "right"]}},
        "privacy": {"epsilon": _EPSILON, "delta": 1e-5} | tables.pop("privacy", {}),
        "training": {"rounds": 4} | tables.pop("training", {}),
    }
    return validate(Study, study | tables)


def _hold(study: Study, seed: int) -> Reports:
    """The first patient has many long records."""
    sides = np.random.default_rng(seed).integers(2, size=40)
    texts = [
        f"tumor of the {('left', 'right')[side]} lung " * (99 if i < 21 else 3)
        for i, side in enumerate(sides)
    ]
    names = pl.Series([f"{max(0, i - 20):02}" for i in range(40)])
    return Reports(
        study, group_by_patient(names, pl.Series(texts), sides[:, None])[0], torch.device("cpu")
    )


def _train(study: Study) -> np.ndarray:
    registries = {name: _hold(study, seed) for seed, name in enumerate("abc")}
    engagements = engage(registries, plan_study(study), study, 0)
    design = lambda counts: design_coder(study, counts, seed=0)  # noqa: E731
    weights = federate(engagements, study.training, design, seed=0).weights
    _require(math.isfinite(weights.sum()), "Training gives weights that are not finite.")
    return weights
