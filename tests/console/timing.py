"""Times every page, with a long log and many registries: python tests/console/timing.py"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import httpx

sys.path.insert(0, str(Path(__file__).parents[1]))

from epsilo.client import studies
from epsilo.console.pages import Page
from epsilo.protocol.identity import Identity
from epsilo.protocol.messages import Answer, Head, Reply
from epsilo.server import members
from epsilo.server.studies import close
from epsilo.server.submission import submit

from builders import make_study
from consoles import signed_in
from federations import Consortium, propose

REGISTRIES, STUDIES, ENTRIES = 50, 50, 100_000
ANY = "0" * 64


def fill(consortium):
    """Return the digest of a running study, whose rounds fill both logs."""
    hub, home = consortium.hub, consortium.homes["a"]
    identities = [home.identity, *(Identity(f"registry {n}") for n in range(1, REGISTRIES))]
    for number, identity in enumerate(identities):
        members.admit(hub, identity.member)
        hub.log.append("certified", registry=identity.member.name)
        head = Head(sequence=1, entry=ANY, restores=0, mu_squared=number / 50, slack=0)
        reply = Reply.of(Answer(request=ANY, verdict="yes", head=head), identity)
        keep = "INSERT INTO witnesses VALUES (?, ?)"
        hub.database.run(keep, identity.member.identity, reply.model_dump_json())
    for number in range(STUDIES):
        proposal = submit(hub, make_study(name=f"study {number}", training={"rounds": 2500}))
        propose(home, proposal)
        if number < STUDIES - 1:
            close(hub, proposal.digest, "cancelled")
            studies.decline(home, studies.find(home, proposal.digest))
    running = "UPDATE studies SET state = 'running', round = 2000 WHERE state = 'proposed'"
    hub.database.run(running)
    about = {"proposal": proposal.digest, "statistic": "gradients"}
    with hub.database.transaction(), home.database.transaction():
        for entry in range(ENTRIES):
            number, place = divmod(entry, REGISTRIES)
            answer = {"registry": identities[place].member.name} | reply.model_dump(mode="json")
            hub.log.append("reply", number=number, **about, **answer)
            home.log.append("released", round=entry, request=ANY, share=ANY, **about)
    return proposal.digest


def time_pages(home, digest):
    with signed_in(home) as user:
        pages = [own.path for own in user.side.routes() if isinstance(own, Page)]
        for path in [*pages, "/log?show=all&before=50000", "/metrics"]:
            if path.endswith("/model"):
                continue
            request, times = user.build_request("GET", path.format(digest=digest)), []
            for _ in range(1 if path.endswith("/download") else 9):
                start = time.perf_counter()
                httpx.Client.send(user, request).raise_for_status()
                times.append(1000 * (time.perf_counter() - start))
            print(f"{path:30} first {times[0]:6.0f} ms, median {statistics.median(times):6.0f} ms")
        start = time.perf_counter()
        assert "intact" in user.act("/log/verify").words
        print(f"{'Verify':30} {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["EPSILO_WITNESSES"] = folder
        consortium = Consortium(Path(folder), "a", auto_approve=0)
        digest = fill(consortium)
        for home in consortium.hub, consortium.homes["a"]:
            print(f"\n{home.KIND}, with {home.log.head()[0]:,} entries")
            time_pages(home, digest)
