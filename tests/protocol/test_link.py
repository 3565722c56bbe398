"""The real link, on loopback."""

import json
import logging
import threading
import time
from datetime import timedelta

import numpy as np
import pytest

from epsilo.client import enrolment, registry, service, studies
from epsilo.protocol import dialler, listener
from epsilo.protocol.certificates import Authority, Credentials, new_key, request_certificate
from epsilo.protocol.flower import ClientApp, Message, grpc
from epsilo.protocol.frames import SERVICE, VERSION, VERSION_KEY
from epsilo.protocol.identity import digest
from epsilo.protocol.messages import pack_raw, to_array, unpack_raw
from epsilo.protocol.switchboard import LinkGrid, Switchboard
from epsilo.server import members
from epsilo.server.studies import cancel, find_named, list_studies, wait
from epsilo.server.submission import submit
from epsilo.study.errors import EpsiloError

from builders import make_study
from federations import LinkedConsortium, events, live, propose, until
from relays import Relay


def finish(consortium, study="trial"):
    wait(consortium.hub, study, timeout=120)
    return find_named(consortium.hub, study)


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    """A study is running for as long as this is in use, and must come through undisturbed."""
    release, hurry = registry.DurableRegistry.release, threading.Event()

    def slowly(self, round, weights):
        hurry.wait(0.5)
        return release(self, round, weights)

    with pytest.MonkeyPatch.context() as patch, live(tmp_path_factory.mktemp("busy")) as consortium:
        patch.setattr(registry.DurableRegistry, "release", slowly)
        submit(consortium.hub, make_study(training={"rounds": 60}))
        until(lambda: find_named(consortium.hub, "trial").state == "running")
        yield consortium
        hurry.set()
        assert finish(consortium).detail == ""
        assert not consortium.refusals.keys() & {"a", "b"}


def newcomer(consortium, name):
    home = enrolment.join(consortium.invite(name), consortium.folder / name, max_epsilon=8)
    return home, enrolment.read_credentials(home)


def dial(credentials):
    """Return why the coordinator does not welcome these credentials."""

    def fail():
        raise AssertionError("it was welcomed")

    with pytest.raises(EpsiloError) as error:
        dialler.attend(credentials, ClientApp(), proxy=None, on_welcome=fail)
    return str(error.value)


class TestWhileAStudyRuns:
    def test_an_invitation_works_once(self, busy):
        invitation = busy.invite("once")
        enrolment.join(invitation, busy.folder / "first", max_epsilon=8)
        enrolment.join(invitation, busy.folder / "first")
        with pytest.raises(EpsiloError, match="has been used"):
            enrolment.join(invitation, busy.folder / "second", max_epsilon=8)
        assert "This is an invitation" in dial(Credentials.read(invitation))

    def test_a_name_cannot_be_taken_from_its_owner(self, busy):
        with pytest.raises(EpsiloError, match="already enrolled from another home"):
            enrolment.join(busy.invite("a"), busy.folder / "usurper", max_epsilon=8)

    def test_an_invitation_is_for_its_own_name(self, busy):
        path = busy.invite("guest")
        path.write_text(json.dumps(json.loads(path.read_text()) | {"name": "director"}))
        with pytest.raises(EpsiloError, match="not signed by the registry that was invited"):
            enrolment.join(path, busy.folder / "director", max_epsilon=8)

    def test_an_expired_certificate_is_refused_at_both_ends(self, busy):
        path = busy.invite("late", days=1e-6)
        time.sleep(1.1)
        with pytest.raises(EpsiloError, match="This expired on"):
            enrolment.join(path, busy.folder / "late", max_epsilon=8)
        assert "coordinator" in dial(Credentials.model_validate_json(path.read_text()))

    def test_a_foreign_certificate_is_refused_at_both_ends(self, busy):
        key, ours = new_key(), newcomer(busy, "host")[1]
        issued = Authority.create().issue_to_client("a", request_certificate(key), timedelta(1))
        foreign = ours.model_copy(update={"key": key, "certificate": issued})
        assert "coordinator" in dial(foreign)
        (path := busy.folder / "foreign").write_text(foreign.model_dump_json())
        with pytest.raises(EpsiloError, match="Another coordinator issued this"):
            Credentials.read(path)

    def test_no_call_is_taken_without_a_certificate_or_without_tls(self, busy):
        address = busy.hub["address"]
        anonymous = grpc.ssl_channel_credentials(busy.hub["authority"].encode())
        for channel in grpc.secure_channel(address, anonymous), grpc.insecure_channel(address):
            with channel, pytest.raises(grpc.RpcError) as error:
                next(channel.stream_stream(f"/{SERVICE}/Attend")(iter([])))
            assert error.value.code() == grpc.StatusCode.UNAVAILABLE
        home = enrolment.establish(busy.folder / "uncertified", "uncertified", max_epsilon=8)
        with pytest.raises(EpsiloError, match="has not joined yet"):
            service.run(home)

    def test_one_joins_one_renews_and_one_is_revoked_and_cut_off(self, busy):
        before = enrolment.read_credentials(busy.homes["a"])
        enrolment.renew(busy.homes["a"])
        assert enrolment.read_credentials(busy.homes["a"]).key != before.key
        newcomer(busy, "brief")
        busy.run("brief")
        until(lambda: "brief" in busy.connected())
        members.revoke(busy.hub, "brief")
        assert "was revoked" in until(lambda: busy.refusals.get("brief"))
        assert busy.connected() >= {"a", "b"}

    def test_a_certificate_is_renewed_unasked_when_half_spent(self, busy, monkeypatch):
        with monkeypatch.context() as patch:
            patch.setattr(members, "CERTIFICATE_LIFE", timedelta(seconds=6))
            home, first = newcomer(busy, "ageing")
        until(lambda: first.is_due_for_renewal)
        busy.run("ageing")
        until(lambda: enrolment.read_credentials(home).key != first.key)
        assert not enrolment.read_credentials(home).is_due_for_renewal

    @pytest.mark.parametrize(("offset", "who"), [(-1, "registry"), (1, "coordinator")])
    def test_a_version_mismatch_says_who_must_upgrade(self, busy, monkeypatch, offset, who):
        credentials = newcomer(busy, f"version{offset}")[1]
        monkeypatch.setattr(dialler, "_metadata", lambda: ((VERSION_KEY, str(VERSION + offset)),))
        assert f"The {who} must upgrade" in dial(credentials)

    def test_calls_past_the_rate_limit_are_refused(self, busy):
        invitation = Credentials.read(busy.invite("eager"))
        refusals = [dial(invitation) for _ in range(listener.MAX_CALLS_A_MINUTE + 1)]
        assert "calls within a minute" in refusals[-1]
        assert "calls within a minute" not in refusals[-2]

    @pytest.mark.parametrize(
        ("frame", "refusal"),
        [
            (b"\xff not json", "header is malformed"),
            (b'{"kind": "query.introduce", "body": 99999999999}', "over its limit"),
            (bytes(2**20 + 1), "larger than max"),
        ],
        ids=["malformed", "oversized message", "oversized frame"],
    )
    def test_a_bad_message_is_refused(self, busy, frame, refusal):
        name = f"garbler{len(frame)}"
        credentials = newcomer(busy, name)[1]
        submit(busy.hub, make_study(name=name, federation={"registries": [name]}))
        done = threading.Event()

        def frames():
            yield frame
            done.wait(30)

        def call():
            with dialler._dial(credentials, None) as channel:
                list(
                    channel.stream_stream(f"/{SERVICE}/Attend")(
                        frames(), metadata=dialler._metadata()
                    )
                )

        with pytest.raises(EpsiloError, match=refusal):
            call()
        done.set()

    def test_the_port_offers_no_administration(self, busy):
        credentials = newcomer(busy, "curious")[1]
        with (
            pytest.raises(EpsiloError, match="not found"),
            dialler._dial(credentials, None) as channel,
        ):
            channel.unary_unary(f"/{SERVICE}/Submit")(b"")

    def test_a_home_has_one_service(self, busy):
        with pytest.raises(EpsiloError, match="Another process"):
            service.run(busy.homes["a"])


def test_a_registry_that_starts_first_says_what_it_is_waiting_for(tmp_path, caplog):
    caplog.set_level(logging.INFO, "epsilo")
    with LinkedConsortium(tmp_path, "a") as consortium:
        consortium.serve(first := threading.Event())
        consortium.join("a")
        first.set()
        consortium.threads[0].join()
        consortium.run("a")
        until(lambda: "Is the coordinator serving? Waiting for it" in caplog.text)
        consortium.serve()
        until(lambda: "Connected to the coordinator as a" in caplog.text)


def test_by_name_by_address_and_by_proxy_and_a_wrong_name_is_diagnosed(tmp_path):
    with (
        LinkedConsortium(tmp_path, "abc") as consortium,
        Relay(consortium.hub["address"], proxy=True) as proxy,
    ):
        port = proxy.port
        consortium.serve(also=["localhost", "hub.test"])
        for name in "abc":
            consortium.join(name)
        credentials = enrolment.read_credentials(
            consortium.homes["a"], enrolment.Route(f"wrong.test:{port}")
        )
        with pytest.raises(EpsiloError, match=r"not for the name 'wrong\.test'"):
            dialler.attend(
                credentials, ClientApp(), proxy=f"http://{proxy.address}", on_welcome=print
            )
        consortium.run("a")
        consortium.run("b", address=f"localhost:{port}")
        consortium.run("c", address=f"hub.test:{port}", proxy=f"http://{proxy.address}")
        submit(consortium.hub, make_study())
        assert finish(consortium).state == "finished"
        assert proxy.asked == [f"wrong.test:{port}", f"hub.test:{port}"]


def test_an_update_arrives_once_through_a_relay_that_drops_idle_connections(tmp_path, monkeypatch):
    """The step takes four times as long as the relay's patience."""
    charge = registry.DurableRegistry._use_up

    def slowly(self, use, share):
        time.sleep(2 if use.statistic == "gradients" else 0)
        return charge(self, use, share)

    monkeypatch.setattr(registry.DurableRegistry, "_use_up", slowly)
    with (
        LinkedConsortium(tmp_path, "a") as consortium,
        Relay(consortium.hub["address"], idle=0.5) as relay,
    ):
        consortium.serve()
        consortium.join("a")
        consortium.run("a", address=relay.address)
        submit(consortium.hub, make_study(training={"rounds": 1}))
        assert finish(consortium).state == "finished"
        assert relay.connections > 1
    for home, event in (consortium.homes["a"], "released"), (consortium.hub, "reply"):
        assert [entry.get("statistic") for entry in events(home, event)].count("gradients") == 1


def test_studies_run_in_turn_and_one_that_awaits_approval_holds_up_none(tmp_path):
    with live(tmp_path, auto_approve=2) as consortium:
        for name, epsilon in ("unapproved", 3), ("first", 1), ("second", 1):
            submit(
                consortium.hub, make_study(name=name, privacy={"epsilon": epsilon, "delta": 1e-5})
            )
        assert finish(consortium, "first").state == finish(consortium, "second").state == "finished"
        until(lambda: str(list_studies(consortium.hub)[0]) == "proposed, waiting for a, b")
    order = [entry["proposal"] for entry in events(consortium.homes["a"], "released")]
    assert order == [order[0]] * 7 + [order[-1]] * 7


@pytest.mark.long
def test_a_600_megabyte_model_arrives_whole(tmp_path):
    weights = to_array(np.arange(150_000_000, dtype=np.uint32))
    echo = ClientApp()
    echo.train()(lambda message, context: Message(message.content, reply_to=message))
    with LinkedConsortium(tmp_path, "a") as consortium:
        hub, board = consortium.hub, Switchboard()
        door = {
            "authority": hub.authority,
            "doorkeeper": members.Doorkeeper(hub),
            "switchboard": board,
        }
        with listener.listen(hub["address"], hosts=["127.0.0.1"], **door):
            credentials = enrolment.read_credentials(consortium.join("a"))

            def attend():
                with pytest.raises(dialler.Unreachable):
                    dialler.attend(credentials, echo, proxy=None, on_welcome=lambda: None)

            consortium.spawn(attend)
            grid = LinkGrid(board)
            message = Message(pack_raw(b"", weights), until(board.connected)[0], "train")
            (reply,) = grid.send_and_receive([message], timeout=200)
    assert digest(unpack_raw(reply.content)[1].data) == digest(weights.data)


def test_a_registry_that_is_enrolled_afresh_is_found_at_its_new_node(tmp_path):
    with live(tmp_path) as consortium:
        (late := consortium.homes["b"]).set_policy(auto_approve=0)
        submit(consortium.hub, make_study())
        until(lambda: find_named(consortium.hub, "trial").awaited == ["b"])
        members.revoke(consortium.hub, "a")
        until(lambda: "a" in consortium.refusals)
        consortium.join("a")
        consortium.run("a")
        studies.approve(late, studies.find_named(late, "trial"))
        assert wait(consortium.hub, "trial", timeout=60).exists()


def test_a_registry_that_was_away_is_told_that_a_study_is_over(tmp_path):
    with LinkedConsortium(tmp_path, "a", auto_approve=0) as consortium:
        home = consortium.homes["a"]
        assert propose(home, submit(consortium.hub, make_study())) == "pending"
        cancel(consortium.hub, "trial")
        consortium.serve()
        consortium.join("a")
        time.sleep(3.5)  # the coordinator's first try has ended
        consortium.run("a")
        until(lambda: studies.list_cases(home)[0].state == "cancelled")
