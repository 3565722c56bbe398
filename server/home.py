"""The coordinator's home: its certificate authority, its members and its studies."""

from pathlib import Path

from ..protocol.certificates import Address, Authority
from ..protocol.home import DATABASES, Home
from ..study.frozen import Frozen
from ..study.validation import validate

_SCHEMA = """
CREATE TABLE members (
    node INTEGER PRIMARY KEY, name TEXT NOT NULL, card TEXT NOT NULL,
    revoked INTEGER NOT NULL DEFAULT 0, seen REAL
);
CREATE UNIQUE INDEX one_member_a_name ON members (name) WHERE NOT revoked;
CREATE TABLE certificates (
    serial TEXT PRIMARY KEY, name TEXT NOT NULL, invitation INTEGER NOT NULL,
    node INTEGER REFERENCES members, revoked INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE witnesses (identity TEXT PRIMARY KEY, reply TEXT NOT NULL);
CREATE TABLE studies (
    number INTEGER PRIMARY KEY, digest TEXT NOT NULL UNIQUE, name TEXT NOT NULL,
    state TEXT NOT NULL, round INTEGER NOT NULL DEFAULT 0, rounds INTEGER NOT NULL,
    awaited TEXT NOT NULL DEFAULT '[]', detail TEXT NOT NULL DEFAULT '',
    announced INTEGER NOT NULL DEFAULT 0
);
"""


class Endpoint(Frozen):
    address: Address


class CoordinatorHome(Home):
    KIND = "coordinator"
    DATABASE = DATABASES[KIND]
    SCHEMA = _SCHEMA
    MADE_BY = "epsilo coordinator init"

    @classmethod
    def establish(cls, folder: str | Path, address: str) -> CoordinatorHome:
        """Make a home for a coordinator that registries will reach at `address`."""
        authority = Authority.create()
        settings = {
            "address": validate(Endpoint, {"address": address}).address,
            "authority": authority.certificate,
            "authority key": authority.key,
        }
        return cls.create(Path(folder), "coordinator", settings)

    @property
    def authority(self) -> Authority:
        return Authority(self["authority"], self["authority key"])
