"""A one-run audit (Steinke, Nasr and Jagielski, 2023). It can refute an epsilon, never certify it.

Each canary is a patient with a coordinate of their own, who takes part on the toss of a coin. The
study's plan runs through the real gate, masks included. Each observer then guesses the tosses.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.sparse import csr_array
from scipy.special import expit
from scipy.stats import binom
from torch import nn

from ..client.rounds import Engagement
from ..privacy.accounting import state_guarantee
from ..privacy.aggregation import Aggregator
from ..privacy.calibration import plan_study
from ..privacy.clipping import FIXED, Rule
from ..privacy.counts import average_records
from ..privacy.noise import Vector
from ..privacy.plan import Part, Plan, Release, Statistic
from ..privacy.randomness import Keys
from ..protocol.identity import digest
from ..protocol.messages import Round
from ..records.patients import Grouping, Indices
from ..study.errors import EpsiloError
from ..study.fields import MAX_REGISTRIES
from ..study.loading import load_study
from ..study.schema import Study
from .virtual import engage, seeded_keys

Fault = Literal["noise", "clipping"]
"""A quarter of the noise, or a bound for each record in place of each patient."""

CANARIES = 100_000
CONFIDENCE = 0.95

_OBSERVERS = "public", "registry", "coordinator"
_RECORDS = 4
_LENGTH = 1e3  # of a record's vector, in bounds


@dataclass(frozen=True)
class View:
    epsilon_claimed: float
    epsilon_lower_bound: float


@dataclass(frozen=True)
class Audit:
    epsilon_claimed: float
    epsilon_lower_bound: float
    """The highest among the observers who are promised `epsilon_claimed`."""
    delta: float
    refuted: bool
    observers: dict[str, View]


class _Canaries:
    """Holdings in which every statistic is the canaries' own vectors."""

    def __init__(self, present: Indices, size: int, *, by_record: bool = False) -> None:
        records = np.arange(_RECORDS * len(present))
        owners = records if by_record else records // _RECORDS
        self.grouping = Grouping.of(pl.Series(owners).cast(pl.String).str.zfill(9))[0]
        places = records, present.repeat(_RECORDS)
        self._sum = average_records(
            csr_array((np.ones(len(records)), places), (len(records), size)), owners
        )
        self.model = nn.ParameterList([torch.zeros(size)])

    def __call__(self, patients: Indices, *, bound: float, rule: Rule = FIXED) -> Vector:
        long = replace(self._sum, rows=self._sum.rows * (_LENGTH * bound))
        return long(patients, bound=bound, rule=rule)

    def count(self, statistic: Statistic) -> _Canaries:
        return self

    def gradients(self, blueprint: str, keys: Keys) -> _Canaries:
        return self

    def appraise(self, statistic: Statistic, blueprint: str, keys: Keys) -> _Canaries:
        return self


def audit(
    study: Study | str | Path,
    *,
    canaries: int = CANARIES,
    registries: int = 6,
    fault: Fault | None = None,
    seed: int = 0,
    progress: Callable[[str, int, int], None] = lambda what, done, total: None,
) -> Audit:
    """Return lower bounds on epsilon, which all hold together with 95% confidence."""
    plan = plan_study(study if isinstance(study, Study) else load_study(study))
    if not 1000 <= canaries <= 10_000_000 or not 1 <= registries <= MAX_REGISTRIES or seed < 0:
        raise EpsiloError(
            f"Give 1,000 to 10,000,000 canaries, 1 to {MAX_REGISTRIES} registries, and a seed of 0 "
            "or more."
        )
    claims = state_guarantee(plan).model_dump(include=set(_OBSERVERS))
    if fault == "noise":
        quartered = [
            r.model_copy(update={"noise_multiplier": r.noise_multiplier / 4}) for r in plan.releases
        ]
        plan = plan.model_copy(update={"releases": tuple(quartered)})
    present = np.random.default_rng(seed).random(canaries) < 0.5
    holdings = {
        str(number): _Canaries(np.empty(0, np.int64), canaries) for number in range(registries)
    }
    holdings["0"] = _Canaries(np.flatnonzero(present), canaries, by_record=fault == "clipping")
    engagements = engage(holdings, plan, None, seed)
    level = (1 - CONFIDENCE) / (len(_OBSERVERS) * len(plan.by_part))
    # Fixed beforehand. A high epsilon shows only in many right guesses, and a low one in few.
    guessed = math.ceil(canaries * min(0.4, max(0.04, claims["public"] / 36)) / 2)
    bounds, done = dict.fromkeys(_OBSERVERS, 0.0), 0
    for releases in plan.by_part:  # a patient is in one, so each is audited with all of them
        placed = [_place(engagement, releases[0].part) for engagement in engagements]
        scores = np.zeros((len(_OBSERVERS), canaries))
        for release in releases:
            for views in _observe(placed, release, canaries, seeded_keys(seed, release.statistic)):
                scores += views
                progress("Auditing", done := done + 1, sum(map(plan.rounds, plan.releases)))
        for observer, own in zip(_OBSERVERS, scores, strict=True):
            bounds[observer] = max(bounds[observer], _bound(own, present, plan, guessed, level))
    promised = [bounds[name] for name in _OBSERVERS if claims[name] == claims["public"]]
    return Audit(
        claims["public"],
        max(promised),
        plan.delta,
        max(promised) > claims["public"],
        {name: View(claims[name], bounds[name]) for name in _OBSERVERS},
    )


def _place(engagement: Engagement, part: Part) -> Engagement:
    return replace(
        engagement, parts={part: np.arange(len(engagement.holdings.grouping))}, masks=True
    )


def _observe(
    engagements: list[Engagement], release: Release, size: int, keys: Keys
) -> Iterator[NDArray]:
    """Yield each round's evidence on each canary, for each observer."""
    proposal, weights = engagements[0].proposal, np.zeros(size, np.float32)
    plan, roster = proposal.plan, tuple(proposal.members)
    aggregator = Aggregator(plan=plan, release=release, registries=len(roster), size=size)
    for number in range(plan.rounds(release)):
        round = Round(
            proposal=proposal.digest,
            statistic=release.statistic,
            number=number,
            roster=roster,
            weights=digest(weights.data),
        )
        shares, bare = [], []
        for engagement in engagements:
            # A colluder knows its share before the masks, so it is made twice from one key.
            key = engagement.keys()
            for masks in (True, False) if 0 < len(shares) <= plan.colluders else (True,):
                twin = replace(engagement, keys=seeded_keys(key), masks=masks)
                (shares if masks else bare).append(
                    twin.release(round, weights, lambda share: share)
                )
        public = aggregator.add_up(shares, keys).values
        colluding = public - sum(map(aggregator.read, bare))
        received = [colluding, aggregator.read(shares[0])]
        if plan.noise == "central":
            received.append(aggregator.read(np.sum(shares, axis=0, dtype=shares[0].dtype)))
        # What is seen counts by its signal over its variance, so a masked share counts for nothing.
        yield np.array(
            [
                sum(release.bound * v[:size] / (v[:size].var() + 1e-30) for v in seen)
                for seen in ([public], [colluding], received)
            ]
        )


def _bound(
    scores: Vector, present: NDArray[np.bool_], plan: Plan, guessed: int, level: float
) -> float:
    """Guess that so many of the highest are present, and as many of the lowest absent."""
    ranked = present[np.argsort(scores, kind="stable")]
    right = int(ranked[-guessed:].sum() + (~ranked[:guessed]).sum())
    return refute(len(ranked), 2 * guessed, right, delta=plan.delta, level=level)


def refute(canaries: int, guesses: int, right: int, *, delta: float, level: float) -> float:
    """Return the epsilon below which so many right guesses have a chance of less than `level`.

    This is Corollary 5.4 of the paper.
    """

    def excess(epsilon: float) -> float:
        chance = expit(epsilon)
        just_short = binom.pmf(np.arange(right - 1, -1, -1), guesses, chance)
        slope = (just_short.cumsum() / np.arange(1, right + 1)).max(initial=0)
        return float(binom.sf(right - 1, guesses, chance) + 2 * canaries * delta * slope - level)

    return 0.0 if excess(0) >= 0 else float(brentq(excess, 0, 50, xtol=1e-4))  # pyright: ignore[reportArgumentType]
