"""The `ServerApp` for Flower's own SuperLink.

Its run config names the coordinator's `home`, a `study` file, and how many `registries` to wait
for. If a study of that name is open, it goes on from its checkpoint.
"""

import time

from ..protocol.flower import Context, Grid
from ..study.loading import load_study
from .app import build_app
from .courier import Reception
from .home import CoordinatorHome
from .job import Job
from .journal import DurableJournal
from .members import admit, list_standings
from .studies import OPEN, list_studies
from .submission import submit


def _open_job(grid: Grid, context: Context) -> Job:
    config = context.run_config
    home, study = CoordinatorHome(str(config["home"])), load_study(str(config["study"]))
    for status in list_studies(home):
        if status.name == study.name and status.state in OPEN:
            return DurableJournal(home, status.digest).job()
    reception = Reception(grid)
    revoked = {s.fingerprint for s in list_standings(home) if s.state == "revoked"}
    welcome = {}
    while len(welcome) < int(config["registries"]):
        time.sleep(0.2)
        reception.refresh()
        welcome = {m.name: m for m in reception.cards.values() if m.fingerprint not in revoked}
    for member in welcome.values():
        admit(home, member)
    return DurableJournal(home, submit(home, study).digest).job()


app = build_app(_open_job)
