"""What a study asks, in words. The console and `epsilo registry approve` show the same ones."""

from ..privacy.accounting import plan_epsilon
from ..privacy.plan import Plan
from ..protocol.messages import Proposal
from ..study.guarantee import WHO_ADDS_NOISE, Guarantee

_STATISTICS = {
    "patients": "the number of patients",
    "labels": "counts of each code",
    "words": "counts of words",
    "gradients": "updates to the model",
}


def name_statistic(statistic: str) -> str:
    return _STATISTICS.get(statistic, statistic)


def list_terms(proposal: Proposal) -> dict[str, str]:
    study, plan = proposal.study, proposal.plan
    assert study is not None
    releases = (
        f"{name_statistic(own.statistic)}, {'once' if rounds == 1 else f'{rounds:,} times'}"
        for own in plan.releases
        if (rounds := plan.rounds(own))
    )
    cohorts, everyone = study.data.cohorts, len(proposal.roster)
    terms = {
        "Purpose": study.purpose,
        "IRB": study.irb,
        "Agreement": study.agreement,
        "Data set": study.data.dataset,
        "Cohorts": ", ".join(cohorts) if cohorts else "All that a registry has when it approves",
        "Columns": ", ".join(study.columns),
        "Filter": str(study.data.filter),
        "Model": f"A {study.model.kind} coder of {', '.join(study.tasks)}",
        "Starts from": study.model.start,
        "Releases": f"Noised sums: {'; '.join(releases)}",
        "Held back": f"{plan.held_back:.0%} of patients are not trained on",
        "Noise": plan.noise.capitalize(),
        "Quorum": f"{proposal.quorum} of {everyone} must answer in each round",
    }
    return {term: value for term, value in terms.items() if value}


def explain_protection(plan: Plan) -> list[str]:
    """Return paragraphs for a reader who has never met differential privacy."""
    # Only the public's epsilon is put into words, and the others are slow to work out.
    guarantee = Guarantee.model_construct(public=plan_epsilon(plan), delta=plan.delta)
    trust = WHO_ADDS_NOISE[plan.noise]
    if plan.noise == "shared":
        trust += (
            f" The protection holds even if the coordinator colludes with up to {plan.colluders} "
            "of the registries."
        )
    return [
        "No report, identifier or exact count leaves a registry. What leaves are sums over its "
        "patients, in which each patient's part is capped and then hidden by random noise.",
        "Whatever anyone could conclude from the study, they could have concluded almost as easily "
        "had any one patient been left out. Epsilon (ε) measures the “almost”, and smaller is more "
        "private. Here, leaving out a patient with all of their records at one registry changes "
        f"the chance of any outcome by at most {guarantee.bound()}.",
        trust,
    ]
