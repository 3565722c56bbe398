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
from .members import admit
from .studies import OPEN, list_studies
from .submission import submit


def _open_job(grid: Grid, context: Context) -> Job:
    config = context.run_config
    home, study = CoordinatorHome(str(config["home"])), load_study(str(config["study"]))
    for status in list_studies(home):
        if status.name == study.name and status.state in OPEN:
            return DurableJournal(home, status.digest).job()
    reception = Reception(grid)
    while len(set(reception.cards.values())) < int(config["registries"]):
        reception.refresh()
        time.sleep(0.2)
    for member in reception.cards.values():
        admit(home, member)
    return DurableJournal(home, submit(home, study).digest).job()


app = build_app(_open_job)
