"""Takes a finished study's model from the coordinator, if it is what was agreed to."""

import json
import math
from pathlib import Path

import polars as pl

from ..evaluation.prediction import Predictor
from ..models.saved import Model, Packed, unpack_model
from ..privacy.accounting import state_provenance
from ..privacy.policy import Refusal, Refused
from ..study.errors import EpsiloError
from ..study.provenance import Provenance
from ..study.schema import Study
from .studies import Case


def take_delivery(case: Case, packed: Packed, folder: Path) -> None:
    """Nothing is built from the model until its study is known to be the approved one."""
    try:
        written = json.loads(packed.record)
        if Study.model_validate(written["study"]).model_dump() != case.study.model_dump():
            raise ValueError
        model = unpack_model(packed, folder, "cpu")
        if not (_is_true(model.provenance, case) and _states_its_noise(model, case)):
            raise ValueError
        data = case.study.data
        trial = {data.text: "carcinoma of the left lung"}
        columns = {name: [trial.get(name, "")] for name in (data.patient, *data.inputs)}
        Predictor(model).predict(pl.DataFrame(columns))
    except (EpsiloError, ValueError, LookupError, TypeError, RuntimeError) as error:
        raise Refused(Refusal.MALFORMED) from error
    model.save(folder)


def _states_its_noise(model: Model, case: Case) -> bool:
    """The intervals of tables rest on it. With local noise, some registries may have been late."""
    plan, roster = case.proposal.plan, len(case.proposal.roster)
    if (release := plan.by_statistic.get("tables")) is None:
        return True
    return any(
        math.isclose(
            model.blueprint.deviation, plan.total_deviation(release, registries=count), rel_tol=1e-3
        )
        for count in range(roster if plan.masked else 1, roster + 1)
    )


def _is_true(claimed: Provenance, case: Case) -> bool:
    """The card's guarantee, plan, roster and parent must be those that this registry works out."""
    roster = {member.name: member.fingerprint for member in case.proposal.roster}
    own = state_provenance(
        case.proposal.plan, kind="federated", registries=roster, ancestors=claimed.ancestors
    )
    parents = list(map(str, claimed.ancestors[:1]))
    if parents != [*filter(None, [case.study.model.start])]:
        return False
    alike = all(  # another machine may round differently
        math.isclose(ours, theirs, rel_tol=1e-3) if isinstance(ours, float) else ours == theirs
        for (_, ours), (_, theirs) in zip(own.guarantee, claimed.guarantee, strict=True)
    )
    return alike and own.model_copy(update={"guarantee": claimed.guarantee}) == claimed
