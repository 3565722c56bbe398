"""A real registry behind the `ClientApp`. Nothing is sent that its ledger has not committed."""

import logging
import time
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ..models.saved import Packed
from ..models.weights import choose_device
from ..privacy.charges import Charge
from ..privacy.ledger import EVERY_COHORT, Use
from ..privacy.noise import Lattice, Share
from ..privacy.parts import split
from ..privacy.plan import COUNTS
from ..privacy.policy import Refusal, Refused
from ..protocol.home import write_private
from ..protocol.identity import digest
from ..protocol.messages import Ending, Head, Inquiry, Reply, Round
from . import studies, witness
from .crew import Crew
from .delivery import take_delivery
from .holdings import Reports
from .home import RegistryHome
from .rehearsal import rehearse
from .rounds import Engagement
from .shelf import model_folder
from .store import read_snapshot, recover_imports, study_cohorts
from .studies import Case
from .workspace import Workspace

_logger = logging.getLogger(__name__)

_POLICY = "the policy"
_ROUNDING = 1e-9


class DurableRegistry:
    def __init__(self, home: RegistryHome, device: str = "auto") -> None:
        self.identity = home.identity
        self._home = home
        self._device, *self._others = (choose_device(name.strip()) for name in device.split(","))
        self._outbox = home.subfolder("outbox")
        self._held: tuple[tuple[str, int], Engagement] | None = None

    def head(self) -> Head:
        home = self._home
        with home.database.transaction():
            (sequence, entry), total = home.log.head(), home.ledger.total()
            restores = home.database.run("SELECT count(*) FROM restores")[0][0]
        return Head(sequence=sequence, entry=entry, restores=restores, **vars(total))

    def compare(self, shown: Reply) -> None:
        """If we once signed a head that our log lacks, this ledger is an old copy. Repair it."""
        home, head = self._home, shown.answer.head
        if head is None or home.log.holds(head.sequence, head.entry):
            return
        if not shown.is_from(self.identity.member):
            raise Refused(Refusal.MALFORMED)
        with home.database.transaction():
            insert = "INSERT OR IGNORE INTO restores VALUES (?) RETURNING 1"
            if not home.database.run(insert, head.entry):
                return
            # Nothing says which patients the lost studies read, nor which rounds they used.
            total = home.ledger.total()
            lost = Charge(
                max(0, head.mu_squared - total.mu_squared), max(0, head.slack - total.slack)
            )
            home.ledger.reserve(f"lost before {head.entry}", [EVERY_COHORT], lost)
            home.log.append("restored", head.sequence, witness=head.entry, **vars(lost))
            recover_imports(home)
            if lost.mu_squared > _ROUNDING:  # or a forgotten study could be proposed as new
                home[witness.FORGOT] = str(time.time())
            for case in studies.list_cases(home):
                studies.close(home, case, "withdrawn", Refusal.RESTORED, by=_POLICY)
        witness.keep_up(home)
        _logger.warning("This ledger is an old copy. What it forgot is charged to every cohort.")

    def consider(self, inquiry: Inquiry, frozen: NDArray | None) -> bool:
        home, proposal = self._home, inquiry.text
        if proposal is not None and studies.find(home, inquiry.proposal) is None:
            if proposal.digest != inquiry.proposal:
                raise Refused(Refusal.MALFORMED)
            studies.receive(home, proposal, frozen)
            _logger.info(f"{proposal.name} is proposed. See `epsilo registry approve`.")
        case = self._open_case(inquiry.proposal)
        if home.ledger.has_begun(case.digest) and case.state == "approved":
            return True
        try:
            return self._make_ready(case)
        except Refused as refused:
            studies.close(home, case, "refused", refused.refusal, by=_POLICY)
            reason = studies.explain(home, case, refused.refusal)
            _logger.info(f"This registry refuses {case.proposal.name}, because {reason}.")
            raise

    def _make_ready(self, case: Case) -> bool:
        home, policy = self._home, self._home.policy
        epsilon = studies.screen(home, case).epsilon(policy.delta)
        if case.state == "pending":
            automatic = policy.auto_approve > 0 and epsilon <= policy.auto_approve
            if not automatic or studies.find_unpinned(home, case):
                return False
            studies.approve(home, case, by=_POLICY)
        if case.proposal.created > time.time():  # see `screen`
            return False
        if not case.rehearsed:
            try:
                rehearse(case.study, case.proposal.plan, self._device)
            except Exception as error:
                _logger.error(f"The rehearsal of {case.proposal.name} failed: {error}")
                raise Refused(Refusal.REHEARSAL) from error
            home.database.run("UPDATE studies SET rehearsed = 1 WHERE digest = ?", case.digest)
        return True

    def release(self, round: Round, weights: NDArray | None) -> Share:
        home = self._home
        case = self._approved_case(round.proposal)
        use = Use(case.digest, round.statistic, round.number, round.digest)
        try:
            if (stored := home.ledger.find_share(use)) is not None:
                share = self._resend(case, round, stored)
            else:
                self._begin(round)
                share = self._engage(case).release(round, weights, partial(self._use_up, use))
            with home.database.transaction():  # so that no copy from before this round will run
                witness.update(home)
            return share
        except Refused as refused:
            home.log.append("round refused", **round.describe(), reason=refused.refusal)
            raise
        finally:
            if self._held and self._held[0][1] != home.removals:  # one came during this round
                self._held = None
                Workspace(home, case.digest).clear_cache()

    def _begin(self, round: Round) -> None:
        """Charge the whole plan before any record is read, since even a fault might tell of one."""
        home, ledger = self._home, self._home.ledger
        with home.database.transaction():
            case = self._approved_case(round.proposal)
            if not ledger.has_begun(case.digest):
                charge = studies.screen(home, case)
                cohorts = study_cohorts(home, case.study, case.snapshot)
                if case.proposal.plan.is_correlated:
                    Workspace(home, case.digest).make_secret()
                ledger.reserve(case.digest, cohorts, charge)
                home.log.append("charged", proposal=case.digest, cohorts=[*cohorts], **vars(charge))
                _logger.info(f"{case.proposal.name} has begun.")
            if round.statistic not in COUNTS:
                ledger.pin_blueprint(case.digest, digest(round.blueprint.encode()))

    def _use_up(self, use: Use, share: Share) -> Share:
        """Store the share, then commit its round. A crash before that has sent nothing."""
        home, stored = self._home, digest(share.data)
        write_private(self._outbox / stored, share.data)
        with home.database.transaction():
            self._approved_case(use.study)  # the operator may have withdrawn meanwhile
            home.ledger.use_up(use, stored)
            about = {"proposal": use.study, "statistic": use.statistic, "round": use.number}
            home.log.append("released", **about, request=use.request, share=stored)
        self._tidy_outbox()
        return share

    def _resend(self, case: Case, round: Round, stored: str) -> Share:
        plan, path = case.proposal.plan, self._outbox / stored
        if not path.exists() or digest(content := path.read_bytes()) != stored:
            raise Refused(Refusal.ROUND_USED)
        release = plan.by_statistic[round.statistic]
        lattice = Lattice.of(plan, release, registries=len(set(round.roster)))
        return np.frombuffer(content, np.uint8 if plan.bits(release) else lattice.dtype)

    def end(self, ending: Ending, weights: NDArray | None) -> bool:
        if self._held and self._held[0][0] == ending.proposal:
            self._held = None  # first, since Windows deletes no cache that is in use
        case = studies.find(self._home, ending.proposal)
        if case and studies.close(self._home, case, ending.outcome, by="the coordinator"):
            _logger.info(f"{case.proposal.name} is over: {ending.outcome}.")
        self._tidy_outbox()
        return case is None or self._take_model(case, ending, weights)

    def _take_model(self, case: Case, ending: Ending, weights: NDArray | None) -> bool:
        """Keep the model of a study that has been paid for. Return whether none is still wanted."""
        folder = model_folder(self._home, case.digest)
        owed = ending.outcome == "finished" and self._home.ledger.has_begun(case.digest)
        if not owed or folder.exists():
            return True
        if ending.model is None or weights is None:
            return False
        take_delivery(case, Packed(ending.model.encode(), weights.tobytes()), folder)
        _logger.info(f"{case.proposal.name} has delivered its model. See `epsilo registry models`.")
        return True

    def _open_case(self, proposal: str) -> Case:
        if (case := studies.find(self._home, proposal)) is None:
            raise Refused(Refusal.UNKNOWN_PLAN)
        if not case.is_open:
            raise Refused(case.refusal or Refusal.OVER)
        return case

    def _approved_case(self, proposal: str) -> Case:
        case = self._open_case(proposal)
        if case.state != "approved" or not case.rehearsed:
            raise Refused(Refusal.UNKNOWN_PLAN)
        return case

    def _engage(self, case: Case) -> Engagement:
        key = case.digest, self._home.removals
        if self._held is None or self._held[0] != key:
            self._held = None  # frees its memory first
            patients = read_snapshot(self._home, case.study, case.snapshot).patients
            parts = split(
                patients.grouping.identifiers,
                key=self.identity.split_key,
                held_back=case.proposal.plan.held_back,
            )
            workspace = Workspace(self._home, case.digest)
            cache = workspace.cache(len(patients.labels))
            holdings = Reports(workspace.complete(case.study), patients, self._device, cache)
            engagement = Engagement(
                identity=self.identity,
                proposal=case.proposal,
                holdings=Crew(holdings, self._others) if self._others else holdings,
                parts=parts,
                secret=workspace.read_secret() if case.proposal.plan.is_correlated else None,
            )
            self._held = key, engagement
        return self._held[1]

    def _tidy_outbox(self) -> None:
        needed = self._home.ledger.needed_shares()
        for path in self._outbox.iterdir():
            if path.name not in needed:
                path.unlink(missing_ok=True)
