"""Restores the coordinator's home, so that nobody who was shut out since gets back in."""

from pathlib import Path

from ..protocol import archive
from ..protocol.home import operator
from .home import CoordinatorHome


def restore(
    backup: str | Path | None,
    folder: str | Path,
    *,
    keep_certificates: bool = False,
    by: str | None = None,
) -> CoordinatorHome:
    """Restore a home. It cannot know who was revoked since, so by default all must join again.

    Invitations are always voided, since any may have been used. Open studies go on: each
    registry's own ledger decides what it releases.
    """

    def settle(home: CoordinatorHome) -> None:
        void = "UPDATE certificates SET revoked = 1 WHERE invitation OR NOT ?"
        home.database.run(void, keep_certificates)
        home.database.run("UPDATE members SET seen = NULL")
        home.log.append("restored", kept_certificates=keep_certificates, by=operator(by))

    return archive.restore(CoordinatorHome, backup, folder, settle)
