"""A registry's second signed log: verdicts on models, and which was put into service.

It sends the head of its first log with every reply. What is written here follows from
exact figures, so nothing of it is ever sent, not even how long it is.
"""

from functools import lru_cache

from ..privacy.database import Database
from ..protocol.log import SCHEMA, Log
from ..study.errors import EpsiloError
from .home import QUALITY, RegistryHome

FORMAT = 1


@lru_cache(maxsize=8)
def open_quality_log(home: RegistryHome) -> Log:
    (path := home.folder / QUALITY).touch(0o600)
    database = Database(path)
    with database.transaction():
        if (found := database.run("PRAGMA user_version")[0][0]) > FORMAT:
            raise EpsiloError(f"{path}: Its format is {found}, not {FORMAT}. Upgrade Epsilo.")
        if not found:
            for statement in (*SCHEMA.split(";"), f"PRAGMA user_version = {FORMAT}"):
                database.run(statement)
    return Log(database, home.identity)
