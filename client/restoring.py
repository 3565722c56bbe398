"""Restores a registry's home, and charges whatever was spent after its backup was made."""

import os
import secrets
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from dp_accounting import get_sigma_gaussian
from pydantic import Field

from ..privacy.charges import Charge
from ..privacy.ledger import EVERY_COHORT
from ..privacy.policy import Refusal
from ..protocol import archive
from ..protocol.home import operator
from ..protocol.storage import require_locks
from ..study.errors import EpsiloError
from ..study.frozen import Frozen
from ..study.validation import validate
from . import studies, witness
from .home import RegistryHome
from .removal import remove_again
from .store import recover_imports

_STATE_IT = (
    "Without a witness, nothing here shows what was spent after this copy was made. Give "
    "--witness FILE if it has moved. Otherwise give --spent with the charge of each study that "
    "has begun since, or --spent 0 if you are sure that none has."
)


class _Statement(Frozen):
    spent: tuple[Annotated[float, Field(ge=0, le=1000)], ...]


@dataclass(frozen=True)
class Restored:
    home: RegistryHome
    witness: Path | None
    """The one that was read."""
    forgotten: float
    """The epsilon that the copy had forgotten, which every cohort now bears."""
    withdrawn: list[str]


def restore(
    backup: str | Path | None,
    folder: str | Path,
    *,
    witness_at: str | Path | None = None,
    spent: Sequence[float] = (),
    witness_lost: bool = False,
    by: str | None = None,
) -> Restored:
    """Restore a home, unless neither a witness nor `spent` says what its backup has forgotten.

    `spent` lists the charge of each study since, as an epsilon at the policy's delta.
    """
    stated = validate(_Statement, {"spent": spent}).spent
    path, lost, withdrawn = None, dict[str, Charge](), list[str]()

    def settle(home: RegistryHome) -> None:
        nonlocal path
        path = _locate(home, witness_at)
        seen = _consult(home, path, optional=bool(stated) and not witness_at)
        if seen is None:
            witness.require_lost(path, witness_lost)
            path, home[witness.FORGOT] = None, str(time.time())
        else:
            home[witness.FORGOT] = str(max(seen.forgot, witness.last_forgot(home)))
        if path is not None:
            require_locks(path.parent)
        lost.update(_find_lost(home, seen, stated))
        recover_imports(home)
        policy = home.policy
        if seen is not None and not home.log.holds(seen.sequence, seen.entry):
            policy = seen.policy
            home.database.run("DELETE FROM pins")
            home.database.run_many("INSERT INTO pins VALUES (?)", ([pin] for pin in seen.pins))
        remove_again(home, seen.removals if seen else ())
        # A lost import may have put any patient in any cohort, so no account is spared.
        for study, charge in lost.items():
            home.ledger.reserve(study, [EVERY_COHORT], charge)
        home[witness.SETTING] = str(path or "")
        home.log.append(
            "restored",
            seen.sequence if seen else 0,
            witness=seen.entry if seen else None,
            stated=list(stated),
            **vars(sum(lost.values(), Charge())),
            by=operator(by),
        )
        for case in studies.list_cases(home):  # their later rounds are forgotten
            if studies.close(home, case, "withdrawn", Refusal.RESTORED, by=operator(by)):
                withdrawn.append(case.proposal.name)
        if (policy := policy.model_copy(update={"auto_approve": 0.0})) != home.policy:
            home.put_policy(policy, by=by)

    home = archive.restore(RegistryHome, backup, folder, settle)
    if path is not None:
        with ExitStack() as held:
            with home.database.transaction():  # the home that this one replaces may have gone on
                held.enter_context(witness.locked(path))
                remove_again(home, (seen := witness.read(home, path)).removals)
                for study, charge in _find_lost(home, seen, ()).items():
                    home.ledger.reserve(study, [EVERY_COHORT], lost.setdefault(study, charge))
            witness.write(home, path)  # which stops it
    return Restored(home, path, sum(lost.values(), Charge()).epsilon(home.policy.delta), withdrawn)


def _locate(home: RegistryHome, moved: str | Path | None) -> Path | None:
    own = witness.location(home)
    if not moved or (path := Path(moved).resolve()) == own:
        return own
    if own is not None and os.access(own, os.F_OK):
        raise EpsiloError(
            f"{own}: This copy's own witness is still here, and only one can be the latest. Leave "
            "out --witness, or delete this one if it is the older."
        )
    return path


def _consult(home: RegistryHome, path: Path | None, *, optional: bool) -> witness.Witness | None:
    try:
        if path is None:
            raise EpsiloError(f"{home['name']} had no witness.")
        seen = witness.read(home, path)
        used = {row[0] for row in home.database.run("SELECT study FROM rounds")}
        if used - seen.charges.keys():
            raise EpsiloError(f"{path}: This witness is an old copy: it lacks a study of the home.")
        return seen
    except EpsiloError as error:
        if optional:
            return None
        raise EpsiloError(f"{error} {_STATE_IT}") from None


def _find_lost(
    home: RegistryHome, seen: witness.Witness | None, stated: Sequence[float]
) -> dict[str, Charge]:
    """Return the witness's studies that the ledger lacks, and whatever more is stated."""
    charges = seen.charges if seen else {}
    lost = {study: own for study, own in charges.items() if not home.ledger.has_begun(study)}
    sigmas = (get_sigma_gaussian(epsilon, home.policy.delta) for epsilon in stated if epsilon)
    excess = sum(sigma**-2 for sigma in sigmas) - sum(lost.values(), Charge()).mu_squared
    return lost | ({f"stated {secrets.token_hex(8)}": Charge(excess)} if excess > 0 else {})
