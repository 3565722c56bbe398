"""Who belongs to the federation: invitations, certificates and revocation."""

import json
import sqlite3
import time
from collections.abc import Collection
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from cryptography import x509
from pydantic import Field

from ..protocol.certificates import (
    Application,
    Credentials,
    Denied,
    RegistryName,
    load_certificate,
    new_key,
    request_certificate,
)
from ..protocol.home import operator, write_private
from ..protocol.identity import Member
from ..records.drafts import require_unused
from ..study.errors import EpsiloError, suggest
from ..study.fields import MAX_REGISTRIES
from ..study.frozen import Frozen
from ..study.validation import validate
from .home import CoordinatorHome

CERTIFICATE_LIFE = timedelta(days=90)
HEARTBEAT = 5
"""Seconds between the service's notes of who is connected."""


class _Invitation(Frozen):
    name: RegistryName
    days: float = Field(gt=0, le=90)


@dataclass(frozen=True)
class Standing:
    name: str
    fingerprint: str | None
    """None until it has joined."""
    state: str
    """invited, connected, away or revoked."""
    seen: float | None
    """When it was last connected, in seconds since 1970."""
    expires: float | None
    """When its newest certificate ends, or else its invitation."""


def invite(
    home: CoordinatorHome, name: str, out: str | Path, *, days: float = 7, by: str | None = None
) -> None:
    """Write an invitation that one registry can use, once, within `days`."""
    require_unused(out := Path(out))
    write_private(out, issue_invitation(home, name, days=days, by=by))


def issue_invitation(
    home: CoordinatorHome, name: str, *, days: float | str = 7, by: str | None = None
) -> bytes:
    """Return the content of an invitation's file. No copy is kept."""
    days, key = validate(_Invitation, {"name": name, "days": days}).days, new_key()
    with home.database.transaction():
        certificate = _issue(home, name, request_certificate(key), timedelta(days), node=None)
        home.log.append("invited", registry=name, days=days, by=operator(by))
    invitation = Credentials(
        name=name,
        address=home["address"],
        authority=home["authority"],
        certificate=certificate,
        key=key,
    )
    return invitation.model_dump_json(indent=2).encode()


def revoke(home: CoordinatorHome, name: str, *, by: str | None = None) -> None:
    """Void a registry's certificates and invitations. The service then cuts its connection."""
    with home.database.transaction():
        known = [
            row[0]
            for row in home.database.run(
                "SELECT name FROM certificates WHERE NOT revoked "
                "UNION SELECT name FROM members WHERE NOT revoked"
            )
        ]
        if name not in known:
            hint = suggest(name, known) if known else "None is enrolled or invited."
            raise EpsiloError(f"No registry is named {name!r}. {hint}")
        for table in "certificates", "members":
            home.database.run(f"UPDATE {table} SET revoked = 1 WHERE name = ?", name)
        home.log.append("revoked", registry=name, by=operator(by))


def enrolled(home: CoordinatorHome) -> dict[int, Member]:
    """Return the members by node."""
    rows = home.database.run("SELECT node, card FROM members WHERE NOT revoked ORDER BY name")
    return {node: Member.model_validate_json(card) for node, card in rows}


def list_standings(home: CoordinatorHome) -> list[Standing]:
    """Return the members, and those whose invitations are still good, by name."""
    now, standings, ends = time.time(), {}, _list_ends(home)
    connected = json.loads(home.get("connected") or "[]")
    good = "SELECT DISTINCT node FROM certificates WHERE NOT (invitation OR revoked)"
    certified = {node for (node,) in home.database.run(good)}
    for row in home.database.run("SELECT * FROM members ORDER BY node"):
        name, seen = row["name"], row["seen"]
        here = row["node"] in connected and now - (seen or 0) < 3 * HEARTBEAT
        state = "revoked" if row["revoked"] else "connected" if here else "away"
        fingerprint = Member.model_validate_json(row["card"]).fingerprint
        end = ends.get(("certified", name)) if row["node"] in certified else None
        standings[name] = Standing(name, fingerprint, state, seen, end)
    unused = """SELECT name FROM certificates WHERE node ISNULL AND NOT revoked
        EXCEPT SELECT name FROM members WHERE NOT revoked"""
    for (name,) in home.database.run(unused):
        if (end := ends.get(("invited", name), 0)) > now:
            standings[name] = Standing(name, None, "invited", None, end)
    return [standings[name] for name in sorted(standings)]


def _list_ends(home: CoordinatorHome) -> dict[tuple[str, object], float]:
    """Return when each registry's last invitation and last certificate end, from the log."""
    ends: dict[tuple[str, object], float] = {}
    events = "invited", "certified", "revoked"
    for entry in reversed(home.log.latest(events, limit=25 * MAX_REGISTRIES)):
        name, days = entry.details["registry"], entry.details.get("days")
        if entry.event == "revoked":
            ends = {key: end for key, end in ends.items() if key[1] != name}
        else:
            life = timedelta(days) if isinstance(days, int | float) else CERTIFICATE_LIFE
            end = entry.timestamp + life.total_seconds()
            ends[entry.event, name] = max(end, ends.get((entry.event, name), 0))
    return ends


def note_connected(home: CoordinatorHome, nodes: Collection[int]) -> None:
    """Say who is connected now, for `list_standings` to read in any process."""
    with home.database.transaction():
        home["connected"] = listed = json.dumps(list(nodes))
        update = "UPDATE members SET seen = ? WHERE node IN (SELECT value FROM json_each(?))"
        home.database.run(update, time.time(), listed)


def admit(home: CoordinatorHome, member: Member) -> int:
    """Return the member's node, enrolling it if it is new."""
    with home.database.transaction():
        members = enrolled(home)
        for node, other in members.items():
            if other == member:
                return node
            if other.name == member.name or {other.identity, other.mask_key} & {
                member.identity,
                member.mask_key,
            }:
                raise Denied(
                    f"{other.name!r} is already enrolled from another home. Use that home, which "
                    "holds the ledger, or ask the coordinator to revoke it first."
                )
        if len(members) >= MAX_REGISTRIES:
            raise Denied(f"The federation is full, at {MAX_REGISTRIES} registries.")
        home.log.append("enrolled", registry=member.name, fingerprint=member.fingerprint)
        insert = "INSERT INTO members (name, card) VALUES (?, ?) RETURNING node"
        return home.database.run(insert, member.name, member.model_dump_json())[0][0]


@dataclass(frozen=True)
class Doorkeeper:
    """Knows each caller by their certificate, whatever name they claim."""

    home: CoordinatorHome

    def check(self, certificate: x509.Certificate) -> None:
        self._look_up(certificate)

    def identify(self, certificate: x509.Certificate) -> int:
        if (row := self._look_up(certificate))["invitation"]:
            raise Denied("This is an invitation. Use it with `epsilo registry join`.")
        return row["node"]

    def enrol(self, certificate: x509.Certificate, application: Application) -> str:
        home, member = self.home, application.member
        with home.database.transaction():
            row = self._look_up(certificate)
            proven = member.signed("enrol", application.request, application.proof)
            if not (proven and member.is_genuine and member.name == row["name"]):
                raise Denied("The application is not signed by the registry that was invited.")
            # The same registry may ask again, since our answer may have been lost.
            if row["node"] is not None and enrolled(home).get(row["node"]) != member:
                raise Denied("This invitation has been used. Ask for a new one.")
            node = admit(home, member)
            home.database.run("UPDATE certificates SET node = ? WHERE serial = ?", node, row[0])
            home.log.append("certified", registry=member.name)
            try:
                return _issue(home, member.name, application.request, CERTIFICATE_LIFE, node)
            except ValueError:
                raise Denied("The request for a certificate is malformed.") from None

    def _look_up(self, certificate: x509.Certificate) -> sqlite3.Row:
        query = "SELECT * FROM certificates WHERE serial = ?"
        row = self.home.database.first(query, str(certificate.serial_number))
        if (
            row is None
            or row["revoked"]
            or certificate.not_valid_after_utc.timestamp() < time.time()
        ):
            fate = (
                "is unknown" if row is None else "was revoked" if row["revoked"] else "has expired"
            )
            raise Denied(f"This certificate {fate}. Ask for a new invitation.")
        return row


def _issue(
    home: CoordinatorHome, name: str, request: str, life: timedelta, node: int | None
) -> str:
    """With no node, the certificate is an invitation."""
    certificate = home.authority.issue_to_client(name, request, life)
    serial = str(load_certificate(certificate).serial_number)
    insert = "INSERT INTO certificates VALUES (?, ?, ?, ?, 0)"
    home.database.run(insert, serial, name, node is None, node)
    return certificate
