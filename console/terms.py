"""What a study asks, in words. The console and `epsilo registry approve` show the same ones."""

import math

from ..privacy.accounting import plan_epsilon
from ..privacy.mechanisms import list_plugins
from ..privacy.plan import Plan
from ..protocol.messages import Proposal
from ..study.guarantee import WHO_ADDS_NOISE, Guarantee, format_epsilon
from ..study.provenance import name_statistic
from ..study.wording import describe_study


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
        "Model": describe_study(study),
        "Starts from": study.model.start,
        "Releases": ";\n".join(releases).capitalize(),
        "Held back": f"{100 * plan.held_back:g}% of patients are not trained on",
        "Noise": plan.noise.capitalize(),
        "Mechanism": "; ".join(dict.fromkeys(map(str, plan.releases))),
        "Plug-ins": ", ".join(name for _, name in list_plugins(study)),
        "Quorum": f"{proposal.quorum} of {everyone} must answer in each round",
    }
    return {term: value for term, value in terms.items() if value}


def explain_protection(plan: Plan) -> list[str]:
    """Return paragraphs for a reader who has never met differential privacy."""
    if math.isinf(epsilon := plan_epsilon(plan)):
        return ["This study adds too little noise, or none, so no patient would be protected."]
    # Only the public's epsilon is put into words, and the others are slow to work out.
    guarantee = Guarantee.model_construct(public=epsilon, delta=plan.delta)
    trust = WHO_ADDS_NOISE[plan.noise]
    if plan.noise == "shared":
        trust += f" That holds even if it colludes with up to {plan.colluders} of the registries."
    elif plan.noise == "central":
        trust += " Against the coordinator, no patient is protected."
    return [
        "No report or identifier leaves a registry. What leaves are sums over its patients. Each "
        "patient's part in a sum is capped, and random noise is added to hide it.",
        "Epsilon (ε) limits what the results can reveal about any one patient, and smaller is more "
        f"private. Here it is {format_epsilon(epsilon)}: leaving a patient out, with all of their "
        "records at one registry, changes the chance of any result by at most "
        f"{guarantee.bound()}.",
        trust,
    ]
