"""The list of a registry's studies, which is quick to load and to read."""

from dataclasses import dataclass

from ..privacy.policy import Refusal
from .home import RegistryHome


@dataclass(frozen=True)
class Listing:
    """A study's line in a list, for which its proposal need not be read."""

    name: str
    state: str
    reason: Refusal | None
    digest: str


def list_studies(home: RegistryHome) -> list[Listing]:
    """Return every study, oldest first."""
    rows = home.database.run("SELECT name, state, refusal, digest FROM studies ORDER BY rowid")
    return [
        Listing(name, state, Refusal[refusal] if refusal else None, digest)
        for name, state, refusal, digest in rows
    ]
