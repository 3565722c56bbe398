"""A small file, outside the home, that says how far the ledger has got.

It is written after a study is charged and before anything is released, so it names every study
that has sent a byte. It also keeps what else a restore must not undo: the policy, the pins, and a
keyed hash of each patient who was removed.
"""

import logging
import os
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Literal

from platformdirs import user_state_path

from ..privacy.charges import Charge
from ..privacy.ledger import Ledger
from ..privacy.policy import Policy
from ..protocol.home import Home, operator, write_private
from ..protocol.identity import Digest, Signature
from ..protocol.storage import holding, require_lasting, require_locks
from ..study.errors import EpsiloError
from ..study.frozen import Frozen

SETTING = "witness"
FOLDER = "EPSILO_WITNESSES"
"""The variable that says where new homes keep their witnesses, or `off`."""

FORGOT = "forgot"
"""The setting that says when the ledger was last found to have lost studies that it cannot name."""

_LARGEST_FILE = 2**26
_PATIENCE = 120  # seconds
_NEEDED = (
    "Nothing is released or imported without it. Mount its storage, or see "
    "`epsilo registry witness --help`."
)

_logger = logging.getLogger(__name__)


class Witness(Frozen):
    sequence: int
    entry: Digest
    charges: dict[str, Charge]
    policy: Policy
    pins: list[Digest]
    removals: list[tuple[str, int]]
    """As the ledger notes them."""
    forgot: float


class _Signed(Frozen):
    format: Literal[1] = 1
    witness: str
    signature: Signature


def read(home: Home, path: Path) -> Witness:
    try:
        with path.open("rb") as file:
            signed = _Signed.model_validate_json(file.read(_LARGEST_FILE))
    except OSError as error:
        raise EpsiloError(f"{path}: The witness cannot be read: {error.strerror}.") from None
    except ValueError:
        raise EpsiloError(f"{path}: This is not a whole witness of format 1.") from None
    if not home.identity.member.signed("witness", signed.witness, signed.signature):
        raise EpsiloError(f"{path}: This witness is another registry's, or was altered.")
    return Witness.model_validate_json(signed.witness)


def write(home: Home, path: Path) -> None:
    """Call it where the ledger holds nothing that is not committed."""
    sequence, entry = home.log.head()
    text = Witness(
        sequence=sequence,
        entry=entry,
        charges=Ledger(home.database).charges(),
        policy=Policy.model_validate_json(home["policy"]),
        pins=[row[0] for row in home.database.run("SELECT fingerprint FROM pins")],
        removals=list_removals(home),
        forgot=last_forgot(home),
    ).model_dump_json()
    signed = _Signed(witness=text, signature=home.identity.sign("witness", text))
    write_private(path, signed.model_dump_json().encode())


def list_removals(home: Home) -> list[tuple[str, int]]:
    return [(whom, when) for whom, when in home.database.run("SELECT * FROM removals")]


def last_forgot(home: Home) -> float:
    return float(home.get(FORGOT) or 0)


def location(home: Home) -> Path | None:
    return Path(path) if (path := home.get(SETTING)) else None


def check(home: Home) -> Path | None:
    """Refuse a ledger that is behind its witness. Return the witness's place, if there is one."""
    if (path := location(home)) is not None:
        try:
            seen = read(home, path)
        except EpsiloError as error:
            raise EpsiloError(f"{error} {_NEEDED}") from None
        _require_level(home, seen, path)
    return path


def _require_level(home: Home, seen: Witness, path: Path) -> None:
    forgotten = set(seen.removals).difference(list_removals(home))  # they are not in the log
    if forgotten or not home.log.holds(seen.sequence, seen.entry):
        raise EpsiloError(
            f"{home.database.path}: This ledger is an old copy: {path} has seen a later one. If no "
            "other copy is in use, `epsilo registry restore` with no backup charges what it forgot."
        )


def update(home: Home) -> None:
    if path := location(home):
        with locked(path):
            check(home)
            write(home, path)


def locked(path: Path) -> AbstractContextManager[None]:
    """Keep another copy of the home from writing between our reading and our writing."""

    def refuse(cause: Exception) -> EpsiloError:
        reason = getattr(cause, "strerror", cause)
        return EpsiloError(f"{path}: The witness cannot be updated: {reason}. {_NEEDED}")

    return holding(path.with_name(f".{path.name}.lock"), patience=_PATIENCE, refusal=refuse)


def keep_up(home: Home) -> None:
    """Pass on a committed change that must not wait for the witness, as a release does."""
    try:
        with home.database.transaction():
            update(home)
    except EpsiloError as error:
        _logger.warning(f"{error} Until it is updated, a restore would undo this change.")


def require_lost(path: Path | None, stated: bool) -> None:
    """One that came back after we went on without it would vouch for too little."""
    if path is not None and not stated:
        raise EpsiloError(
            f"{path}: This witness cannot be read. If it came back later, a restore would take it "
            "for the latest. Mount its storage, or destroy it and give --witness-lost."
        )


def appoint_first(home: Home) -> None:
    """Give a home a witness, unless it has one or its operator has chosen to have none."""
    if home.get(SETTING) is not None:
        return
    folder = os.environ.get(FOLDER) or user_state_path("epsilo", appauthor=False)
    name = f"{home.identity.member.fingerprint[:16]}.witness"
    try:
        appoint(home, None if folder == "off" else Path(folder, name))
    except EpsiloError as error:
        raise EpsiloError(
            f"{error} Or set {FOLDER} to another folder for the ledger's witness, and try again."
        ) from None


def appoint(
    home: Home, path: str | Path | None, *, witness_lost: bool = False, by: str | None = None
) -> None:
    """Keep the witness at `path` from now on, or with None keep none."""
    path, former = None if path is None else Path(path).resolve(), location(home)
    if path is not None:
        require_lasting(path)
        if path.is_relative_to(home.folder.resolve()):
            raise EpsiloError(f"{path}: This would go back with the home. Choose other storage.")
        require_locks(path.parent)
    if former is not None and not os.access(former, os.F_OK):
        require_lost(former, witness_lost)
    with ExitStack() as held, home.database.transaction():
        for known in sorted({own for own in (path, former) if own and os.access(own, os.F_OK)}):
            held.enter_context(locked(known))
            try:
                seen = read(home, known)
            except EpsiloError as error:
                raise EpsiloError(f"{error} Move it away first.") from None
            _require_level(home, seen, known)
        if path is not None:
            write(home, path)
        home[SETTING] = str(path or "")
        home.log.append("witness", detail=str(path or "none"), by=operator(by))
        if former not in (None, path):  # before the commit, so that no kill leaves a stale one
            try:
                former.unlink(missing_ok=True)
            except OSError as error:
                raise EpsiloError(
                    f"{former}: {error.strerror}. It stays the witness until it can be deleted, or "
                    "the restore of an earlier backup would take it for the latest."
                ) from None
