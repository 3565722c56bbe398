"""The Flower `ServerApp`: approval, counts, rounds of training, and the evaluation."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..evaluation.assessment import lay_out
from ..models.blueprint import Blueprint, Noised
from ..models.tallies import size_counts
from ..models.weights import Weights
from ..privacy.plan import Statistic
from ..protocol.flower import Array, Context, Grid, ServerApp
from ..protocol.identity import digest
from ..protocol.messages import Ending, Round, to_array
from ..study.schema import OWN_STRATEGY
from . import penalties, strategies
from .descent import Descent, advance, begin, count_votes, shrink
from .federation import Federation, Outcome, too_few
from .job import Cancelled, Job, StudyFailed
from .studies import OPEN

_CHANCES = 2  # each miss may cost a round, so a registry is taken back only after its first


def build_app(open_job: Callable[[Grid, Context], Job]) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        job = open_job(grid, context)
        federation = Federation(grid, job)
        try:
            if job.journal.state() in OPEN:
                _conduct(federation, job)
        except Cancelled:
            pass
        except StudyFailed as failure:
            job.journal.fail(failure)
        outcome = {"proposal": job.proposal.digest, "outcome": job.journal.state()}
        if federation.announce(Ending.model_validate(outcome)):
            job.journal.note_announced()

    return app


def _conduct(federation: Federation, job: Job) -> None:
    if job.journal.state() == "proposed":
        federation.await_approval(propose=True)
    with job.journal.turn():
        if (descent := job.journal.restore()) is None:
            federation.await_approval(propose=False)  # an earlier study may have used the budget
            descent = _count(federation, job)
            job.journal.save(descent)
        federation.recall(_recallable(descent, set(descent.misses)))
        while descent.round < job.proposal.plan.training_rounds:
            descent = _train(federation, job, _adjust(federation, job, descent))
            job.journal.save(descent)
        if descent.lost == descent.round > 0:
            raise StudyFailed("Every round was lost, so the model is untrained.")
        job.journal.finish(descent, _evaluate(federation, job, descent))


def _count(federation: Federation, job: Job) -> Descent:
    proposal = job.proposal
    roster = tuple(proposal.members)
    sizes = size_counts(proposal.study)
    counts: dict[str, Noised] = {}
    for statistic in proposal.plan.by_statistic:
        if statistic in sizes:
            round = Round(proposal=proposal.digest, statistic=statistic, roster=roster)
            outcome = federation.release(round, None, size=sizes[statistic])
            if outcome.total is None:
                raise too_few(outcome.failed)
            counts[statistic] = outcome.total
    return begin(job.design(counts), counts, proposal.plan, job.training, roster)


def _ask(
    job: Job, descent: Descent, statistic: Statistic, number: int, correction: Weights | None = None
) -> tuple[Round, Array]:
    """A request follows from `descent` alone, so a restart repeats it exactly."""
    own = descent.weights
    weights = to_array(own if correction is None else np.concatenate([own, correction]))
    round = Round(
        proposal=job.proposal.digest,
        statistic=statistic,
        number=number,
        roster=descent.roster,
        blueprint=descent.blueprint,
        weights=digest(weights.data),
        # Each registry steps as if the others' gradients were like its own.
        local_step_size=descent.step_size * len(descent.roster),
        pull=strategies.find_pull(descent, job.training) if job.training.local_steps > 1 else 0,
        corrected=correction is not None,
        reach=descent.reach,
    )
    return round, weights


def _adjust(federation: Federation, job: Job, descent: Descent) -> Descent:
    study, number = job.proposal.study, penalties.find_due(job.proposal.plan, descent.round)
    if study is None or number is None:
        return descent
    asked = _ask(job, descent, "retained", number)
    retained = federation.release(*asked, size=2 * len(study.tasks), at=descent.round).total
    return descent if retained is None else penalties.adjust(descent, retained, study)


def _evaluate(federation: Federation, job: Job, descent: Descent) -> Noised | None:
    """A model that has been paid for is kept, even if its evaluation is lost."""
    study = job.proposal.study
    if study is None or "quality" not in job.proposal.plan.by_statistic:
        return None
    size = lay_out(study, Blueprint.model_validate_json(descent.blueprint)).size
    try:
        asked = _ask(job, descent, "quality", 0)
        outcome = federation.release(*asked, size=size, at=descent.round)
    except StudyFailed:
        if descent.round:
            return None
        raise
    for name, reason in outcome.failed.items():
        job.journal.leave_out(name, reason)
    if outcome.total is None and not descent.round:
        raise too_few(outcome.failed)
    return outcome.total


def _train(federation: Federation, job: Job, descent: Descent) -> Descent:
    proposal, asked = job.proposal, _ask(job, descent, "gradients", descent.round)
    personal = {
        name: _ask(job, descent, "gradients", descent.round, correction)
        for name, correction in strategies.find_corrections(descent).items()
    }
    outcome = federation.release(
        *asked, size=len(descent.weights), at=descent.round, personal=personal
    )
    for name, reason in outcome.failed.items():
        job.journal.leave_out(name, reason)
    present = (set(descent.roster) - outcome.failed.keys()) | federation.returned
    federation.returned = set()
    if len(present) < proposal.quorum:
        if proposal.plan.masked or outcome.total is None:
            raise too_few(outcome.failed)
        present |= set(descent.roster)  # the others' shares stand alone, so ask them all again
    moved = _move(job, descent, outcome)
    descent = replace(
        moved or descent,
        round=descent.round + 1,
        lost=descent.lost + (moved is None),
        roster=tuple(name for name in proposal.members if name in present),
        misses=dict(Counter(descent.misses) + Counter(outcome.failed.keys())),
    )
    federation.recall(_recallable(descent, set(outcome.failed)))
    return descent


def _move(job: Job, descent: Descent, outcome: Outcome) -> Descent | None:
    if outcome.total is None:
        return None
    if job.training.strategy == OWN_STRATEGY:
        l1 = getattr(job.proposal.study and job.proposal.study.model, "l1", 0)
        moved = shrink(advance(descent, outcome.total), l1)
    elif (moved := strategies.combine(descent, outcome.read_each(), job.training)) is None:
        return None
    fixed = descent.frozen + (job.proposal.study.abstaining_classes if job.proposal.study else 0)
    moved.weights[:fixed] = descent.weights[:fixed]  # they are set, not trained
    return count_votes(moved, outcome.total, job.proposal.plan)


def _recallable(descent: Descent, names: set[str]) -> set[str]:
    return {name for name in names - set(descent.roster) if descent.misses[name] < _CHANCES}
