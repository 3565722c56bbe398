"""Real homes and ledgers, joined either by the real link or by a grid that a test can watch."""

import threading
import time
from contextlib import contextmanager, suppress

from flwr.common.serde import message_from_proto, message_to_proto

from epsilo.client import app as client
from epsilo.client import enrolment, studies
from epsilo.client import service as registry_service
from epsilo.client.home import RegistryHome
from epsilo.client.registry import DurableRegistry
from epsilo.client.store import add_records
from epsilo.protocol.dialler import Unreachable
from epsilo.protocol.flower import BareGrid, Message, new_context, stamp
from epsilo.protocol.identity import digest
from epsilo.protocol.messages import Inquiry, Reply, Round, pack, to_array, unpack
from epsilo.server import app as server
from epsilo.server import members
from epsilo.server.home import CoordinatorHome
from epsilo.server.journal import DurableJournal
from epsilo.server.service import serve
from epsilo.server.studies import find_named
from epsilo.server.submission import submit
from epsilo.simulation.loopback import free_address
from epsilo.study.errors import EpsiloError

from builders import make_reports


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return result


def add(home, reports, **options):
    reports.write_parquet(path := home.folder.parent / "import.parquet")
    return add_records(home, path, dataset="pathology", **options)


def events(home, event):
    return [entry.details for entry in home.log.verify() if entry.event == event]


def deliver(folder, message):
    """As Flower's own runtime does: through protobuf, to a registry that remembers nothing."""

    def carried(message):
        return message_from_proto(message_to_proto(message))

    app = client.build_app(lambda context: DurableRegistry(RegistryHome(folder)))
    return carried(app(carried(message), new_context()))


def ask(home, request, weights=None):
    """Return the verdict and the share with which a registry answers."""
    new_context()
    content = pack(request, None if weights is None else to_array(weights))
    reply = deliver(home.folder, Message(content, 2, request.KIND))
    if reply.has_error():
        return reply.error.reason, None
    reply, share = unpack(reply.content, Reply)
    return reply.answer.verdict, share


def propose(home, proposal):
    return ask(home, Inquiry(proposal=proposal.digest, text=proposal))[0]


def round_of(proposal, statistic="patients", weights=None, **fields):
    defaults = {
        "roster": tuple(proposal.members),
        "weights": (weights is not None and digest(weights.data)) or None,
    }
    return Round(proposal=proposal.digest, statistic=statistic, **defaults | fields)


class WatchedGrid(BareGrid):
    """`meddle(name, request, reply)` may change a reply, or lose it by returning None."""

    def __init__(self, homes, meddle):
        super().__init__()
        self.homes, self.meddle = dict(enumerate(homes.values(), 2)), meddle
        self.replies = {}

    def get_node_ids(self):
        return list(self.homes)

    def push_messages(self, messages):
        for message in messages:
            identifier, home = stamp(message), self.homes[message.metadata.dst_node_id]
            reply = self.meddle(home["name"], message, deliver(home.folder, message))
            if reply is not None:
                self.replies[identifier] = reply
            yield identifier

    def take_replies(self, message_ids):
        return [self.replies.pop(i) for i in message_ids if i in self.replies]


class Consortium:
    """A coordinator and registries that pin each other and approve automatically."""

    def __init__(self, folder, names="ab", patients=30, **policy):
        self.folder = folder
        self.policy = {"max_epsilon": 8, "delta": 1e-5, "auto_approve": 8} | policy
        self.hub = CoordinatorHome.establish(folder / "hub", free_address())
        self.homes = {}
        for name in names:
            self.add_registry(name, patients)

    def add_registry(self, name, patients=30):
        home = self.homes[name] = enrolment.establish(self.folder / name, name, **self.policy)
        members.admit(self.hub, home.identity.member)
        add(home, make_reports(patients, seed=len(self.homes)))
        for other in self.homes.values():
            other.trust([peer.identity.member.fingerprint for peer in self.homes.values()])
        return home

    def conduct(self, proposal, meddle=lambda name, request, reply: reply):
        job = DurableJournal(self.hub, proposal.digest).job()
        server.build_app(lambda grid, context: job)(WatchedGrid(self.homes, meddle), new_context())
        return find_named(self.hub, proposal.name)

    def train(self, study, **options):
        return self.conduct(submit(self.hub, study), **options)

    def spent(self):
        return [home.budget().epsilon_spent for home in self.homes.values()]

    def approve(self, study):
        for home in self.homes.values():
            studies.approve(home, studies.find_named(home, study, wait=60))


class LinkedConsortium(Consortium):
    """The same, with every service in a thread, on loopback."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.stopping, self.threads, self.refusals = threading.Event(), [], {}

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stopping.set()
        for thread in self.threads:
            thread.join(30)
            assert not thread.is_alive()

    def spawn(self, target, *arguments, **options):
        self.threads.append(threading.Thread(target=target, args=arguments, kwargs=options))
        self.threads[-1].start()

    def serve(self, stopping=None, **options):
        self.spawn(serve, self.hub, stopping=stopping or self.stopping, **options)

    def invite(self, name, **options):
        path = self.folder / f"{name}-{time.monotonic_ns()}.invite"
        members.invite(self.hub, name, path, **options)
        return path

    def join(self, name):
        invitation = self.invite(name)

        def joined():
            with suppress(Unreachable):
                return enrolment.join(invitation, self.folder / name)

        return until(joined)

    def run(self, name, **route):
        def attend():
            try:
                registry_service.run(
                    RegistryHome(self.folder / name),
                    route=enrolment.Route(**route),
                    stopping=self.stopping,
                )
            except EpsiloError as error:
                self.refusals[name] = str(error)

        self.spawn(attend)

    def connected(self):
        return {s.name for s in members.list_standings(self.hub) if s.state == "connected"}


@contextmanager
def live(folder, names="ab", **options):
    """Yield a consortium whose registries are all connected."""
    with LinkedConsortium(folder, names, **options) as consortium:
        consortium.serve()
        for name in names:
            consortium.join(name)
            consortium.run(name)
        until(lambda: consortium.connected() == set(names))
        yield consortium
