"""Answers one round: checks what is asked, and leads the records to the gate."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ..models.weights import count_weights, load_weights
from ..privacy.correlation import Correlation
from ..privacy.gate import Gate
from ..privacy.masks import add_masks
from ..privacy.noise import Share, Vector
from ..privacy.plan import COUNTS, Part, Statistic
from ..privacy.policy import Refusal, Refused
from ..privacy.randomness import Keys, system_key
from ..protocol.identity import Identity, digest
from ..protocol.messages import Proposal, Round
from ..records.patients import Indices
from .holdings import Holdings


@dataclass(frozen=True, kw_only=True)
class Engagement:
    """A registry's part in one approved study."""

    identity: Identity
    proposal: Proposal
    holdings: Holdings
    parts: Mapping[Part, Indices]
    keys: Keys = system_key
    masks: bool = True
    """A simulation leaves them out, since they cancel."""
    secret: bytes | None = None
    """The lasting key of correlated noise. One that will never restart may draw its own."""
    _correlations: dict[str, Correlation] = field(default_factory=dict)

    def release(
        self, round: Round, weights: NDArray | None, charge: Callable[[Share], Share]
    ) -> Share:
        members, own = self.proposal.members, self.identity.member.name
        plan, roster = self.proposal.plan, set(round.roster)
        if not ({own} <= roster <= members.keys() and len(roster) >= self.proposal.quorum):
            raise Refused(Refusal.ROSTER)
        if plan.is_correlated and plan.masked and roster != members.keys():
            raise Refused(Refusal.ROSTER)  # later shares would not take back the earlier ones
        peers = [bytes.fromhex(members[name].mask_key) for name in roster - {own} if self.masks]
        gate = Gate(
            plan=plan,
            registries=len(roster),
            parts=self.parts,
            mask=lambda share: add_masks(
                share,
                secret=self.identity.mask_secret,
                peers=peers,
                request=bytes.fromhex(round.digest),
            ),
            charge=charge,
            keys=self.keys,
            correlation=self._correlate(round.statistic),
            reach=round.reach,
        )
        if round.statistic in COUNTS:
            return gate.release(round.statistic, round.number, self.holdings.count(round.statistic))
        return self._release_at_weights(gate, round, weights)

    def _correlate(self, statistic: Statistic) -> Correlation | None:
        release = self.proposal.plan.by_statistic.get(statistic)
        if release and release.is_correlated and statistic not in self._correlations:
            key, patients = self.secret or self.keys(), self.holdings.grouping.identifiers
            self._correlations[statistic] = Correlation(key, release.bands, patients)
        return self._correlations.get(statistic)

    def _release_at_weights(self, gate: Gate, round: Round, weights: NDArray | None) -> Share:
        # The masks are bound to the digest, so the weights must be the ones that it names.
        if weights is None or weights.dtype != np.float32 or digest(weights.data) != round.weights:
            raise Refused(Refusal.MALFORMED)
        try:
            source = self.holdings.gradients(round.blueprint, self.keys)
        except ValueError as error:
            raise Refused(Refusal.MALFORMED) from error
        if len(weights) != (1 + round.corrected) * (size := count_weights(source.model)):
            raise Refused(Refusal.MALFORMED)
        load_weights(source.model, weights)
        if round.statistic != "gradients":
            appraisal = self.holdings.appraise(round.statistic, round.blueprint, self.keys)
            return gate.release(round.statistic, round.number, appraisal)
        steps = itertools.count(1)

        def descend(noised: Vector) -> None:
            moved = noised[:size] + (next(steps) * weights[size:] if round.corrected else 0)
            local = weights[:size] - round.local_step_size * moved
            load_weights(source.model, local.astype(np.float32))

        return gate.release("gradients", round.number, source, descend, decay=1 - round.pull)
