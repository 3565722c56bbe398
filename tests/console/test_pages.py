"""What the pages say, and what their forms do."""

import json
import re
import shutil
import time
from dataclasses import replace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from epsilo.client.listing import list_studies
from epsilo.console.outlook import estimate_pace
from epsilo.models.quality import Assessment, Estimate, Figures, Point, Reliability
from epsilo.protocol.identity import Identity, Member
from epsilo.protocol.messages import Answer, Head, Reply
from epsilo.server import members
from epsilo.server.studies import close, study_folder
from epsilo.server.submission import submit

from builders import make_model, make_reports, make_study
from consoles import STUDY, signed_in
from federations import Consortium, add, events, propose


@pytest.fixture
def consortium(tmp_path):
    return Consortium(tmp_path, patients=37, auto_approve=0)


def pending(consortium, **tables):
    proposal = submit(consortium.hub, make_study(**tables))
    propose(consortium.homes["a"], proposal)
    return f"/studies/{proposal.digest}"


def read_metrics(user):
    families = text_string_to_metric_families(user.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for own in families for s in own.samples}


def test_a_running_study_shows_who_holds_it_up(consortium, monkeypatch):
    hub, real = consortium.hub, time.time
    for name in "cd":
        consortium.add_registry(name, 1)
    digest = submit(hub, make_study(training={"rounds": 100})).digest
    about = {"proposal": digest, "statistic": "gradients"}
    hub.log.append("left out", proposal=digest, registry="d", reason="it missed the deadline")
    for number in range(3):
        hub.log.append("reply", registry="a", number=number, **about)
    monkeypatch.setattr("epsilo.console.outlook.estimate_pace", lambda ends: 60 * (len(ends) == 3))
    with monkeypatch.context() as past:
        past.setattr(time, "time", lambda: real() - 7200)
        members.note_connected(hub, [1, 2, 3, 4])
    update = "UPDATE studies SET state = 'running', round = 10, awaited = ?"
    with signed_in(hub) as user:
        members.note_connected(hub, [1, 2, 3])
        hub.database.run(update, '["b"]')
        page = user.read(f"/studies/{digest}")
        assert "Round 11 of 100 About 2 hours left · finishes near" in page
        assert "b Working a Answered c Answered d Left out" in page

        members.note_connected(hub, [1, 3])
        hub.database.run("UPDATE members SET seen = seen - 600 WHERE name = 'b'")
        hub.database.run(update, '["a", "b", "c (it reports a fault)"]')
        page = user.read("/")
        assert "Held up" in page
        assert "Waiting for b last seen 10 minutes ago c reports a fault a " in page
        assert "d Away 2 hours ago" in page
        assert "finishes near" not in page
        metrics = read_metrics(user)
        assert metrics["epsilo_study_held_up", "trial"] == 1
        assert [metrics["epsilo_registry_connected", name] for name in "ab"] == [1, 0]
        hub.database.run("UPDATE studies SET round = 100")
        assert "Evaluating The last step" in user.read("/")


@pytest.mark.parametrize(
    ("ends", "pace"),
    [([0, 9], None), ([0, 10, 20, 30], 10), ([0, 0, 1, 1, 2], 0.5), ([0, 10, 20, 9000, 9010], 20)],
)
def test_the_pace_shrugs_off_an_outage(ends, pace):
    assert estimate_pace(ends) == pace


def test_a_refusal_shows_its_reason_on_both_sides(consortium):
    for home in consortium.homes.values():
        home.set_policy(max_epsilon=2)
    here = pending(consortium, name="lacking", data={"dataset": "other"}, privacy={"epsilon": 0.5})
    digest = consortium.train(make_study()).digest
    with signed_in(consortium.hub) as user:
        for path in "/", "/studies", f"/studies/{digest}":
            assert "refused: the study would take it past its limit" in user.read(path)
        assert user.get(f"/studies/{digest}/model").status_code == 404
        assert "is already over" in user.act(f"/studies/{digest}/cancel").words
    with signed_in(consortium.homes["a"]) as user:
        assert "would have been ε 3." in user.read(f"/studies/{digest}")
        assert "is not here, or lacks: text" in user.read(here)


def test_the_coordinator_shows_invitations_certificates_and_reported_spend(consortium):
    hub = consortium.hub
    for name, mu_squared in ("a", 0.25), ("b", 1e300):
        identity = consortium.homes[name].identity
        head = Head(sequence=9, entry="0" * 64, restores=0, mu_squared=mu_squared, slack=0)
        reply = Reply.of(Answer(request="0" * 64, verdict="yes", head=head), identity)
        keep = "INSERT INTO witnesses VALUES (?, ?)"
        hub.database.run(keep, identity.member.identity, reply.model_dump_json())
    submit(hub, make_study())
    with signed_in(hub) as user:
        invitation = user.act("/registries/invite", name="Québec 2", days="3")
        assert invitation.json()["name"] == "Québec 2"
        assert "Qu%C3%A9bec%202.invite" in invitation.headers["content-disposition"]
        assert "is not a name" in user.act("/registries/invite", name='a"\r\nb', days="3").words
        assert "days: " in user.act("/registries/invite", name="c", days="soon").words
        page = user.read("/")
        assert "Québec 2 Invited never invitation, in 3 days" in page
        assert "δ = 1e-05" in page
        assert " 1.994 " in page  # of μ = 0.5
        assert " inf " in page
        assert "Invited" not in user.act("/registries/revoke", name="Québec 2").words
        assert "Choose a study file" in user.act("/studies").words
        assert "already under way" in user.act("/studies", {"study": ("s.toml", STUDY)}).words


def test_a_member_with_any_name_is_shown_as_text(consortium):
    """Only stock Flower lets a registry name itself."""
    members.admit(consortium.hub, Identity('<i>"x').member)
    with signed_in(consortium.hub) as user:
        page = user.get("/registries")
        assert '<i>"x' in page.words
        assert "<i>" not in page.text
        assert ("epsilo_registry_connected", '<i>"x') in read_metrics(user)


def test_approval_is_of_the_records_and_members_that_were_shown(consortium):
    home = consortium.homes["a"]
    home.trust([peer := consortium.homes["b"].identity.member.fingerprint], remove=True)
    here = pending(consortium)
    with signed_in(home) as user:
        assert "b Not pinned" in user.read(here)
        assert "37 patients" in user.read(f"{here}/records")
        assert "Not pinned: b" in user.act(f"{here}/approve", snapshot="1").words
        add(home, make_reports(40, seed=1))
        assert "Review it again" in user.act(f"{here}/approve", snapshot="1", unpinned="1").words
        assert "37 patients" not in user.read(f"{here}/records")
        assert not events(home, "approved")
        assert "is approved" in user.act(f"{here}/approve", snapshot="2", unpinned="1").words
        assert events(home, "approved")[0]["unpinned"] == ["b"]
        assert "is withdrawn" in user.act(f"{here}/decline").words
        assert "is rejected" in user.act(f"{pending(consortium, name='x')}/decline").words
        assert peer in user.act("/policy/pin", fingerprint=peer.upper()).words
        assert user.get(f"/studies/{'0' * 64}").status_code == 404
    assert events(home, "rejected")[0]["by"] == "ana (console)"


def test_a_study_that_cannot_be_approved_says_why_and_can_be_rejected(consortium):
    home, here = consortium.homes["a"], pending(consortium)
    home.set_policy(max_epsilon=1)
    with signed_in(home) as user:
        page = user.get(here)
        assert "cannot approve trial, because the study would take it past" in page.words
        assert "/approve" not in page.text
        assert "/decline" in page.text


def test_central_noise_is_not_called_safe_from_the_coordinator(consortium):
    consortium.homes["a"].set_policy(trusts_coordinator=True)
    here = pending(consortium, privacy={"epsilon": 1, "noise": "central"})
    with signed_in(consortium.homes["a"]) as user:
        assert "Against the coordinator, no patient is protected" in user.read(here)


def test_metrics_and_health_are_the_same_whatever_the_records(tmp_path):
    seen = []
    for patients in 3, 41:
        consortium = Consortium(tmp_path / str(patients), "a", patients)
        consortium.train(make_study(training={"rounds": 1}))
        home = consortium.homes["a"]
        with signed_in(home) as user:
            seen.append((read_metrics(user), user.get("/health").text))
            released = len(events(home, "released"))
            assert f"{released} releases" in user.read("/releases")
            assert "Finished" in user.read(f"/studies/{list_studies(home)[0].digest}")
    assert seen[0] == seen[1]
    assert seen[0][0]["epsilo_releases",] == released


def test_results_are_the_cards_figures_with_their_plots(consortium):
    hub, figure = consortium.hub, Estimate(value=0.912, low=0.9, high=0.925)
    about = {"patients": 1200, "calibration": ((0.1, 0.2), (0.9, 0.8)), "target": 0.98}
    measured = Reliability(
        figures=Figures(accuracy=figure, macro_f1=figure, macro_f1_codes=7, coverage=figure),
        curve=(Point(coverage=0.5, accuracy=1), Point(coverage=1, accuracy=0.8)),
        threshold=0.9,
        **about,
    )
    unmeasured = Reliability(figures=Figures(), curve=(), threshold=None, reason="<few>", **about)
    assessment = Assessment(confidence=0.95, tasks={"site": measured, "subsite": unmeasured})
    model, pages = make_model(), []
    with signed_in(hub) as user:
        for own in assessment, None:
            digest = submit(hub, make_study()).digest
            replace(model, assessment=own).save(folder := study_folder(hub, digest) / "model")
            close(hub, digest, "finished")
            pages.append(user.get(f"/studies/{digest}").raise_for_status())
        assert "site about 1,200 patients 0.912 0.900 to 0.925" in pages[0].words
        assert "common enough to measure: 7 of site" in pages[0].words
        assert "subsite <few>" in pages[0].words
        curves = re.findall(r'class="curve" points="(.*?) "', pages[0].text)
        assert curves == ["105.0,8.0 180.0,128.0", "45.0,104.0 165.0,32.0"]
        assert "has not been evaluated" in pages[1].words
        shutil.rmtree(folder)
        assert "Download model" not in user.read(f"/studies/{digest}")


def test_the_log_is_paged_verified_and_downloaded_whole(consortium, monkeypatch):
    monkeypatch.setattr("epsilo.protocol.log._BATCH", 7)
    hub = consortium.hub
    with hub.database.transaction():
        for number in range(60):
            hub.log.append("reply", registry=f"r{number}x")
    with signed_in(hub) as user:
        assert "r59x" not in user.read("/log")
        first = user.get("/log?show=all&before=nonsense")
        older = user.read("/log?show=all&" + re.search(r"before=\d+", first.text)[0])
        assert all((f"r{n}x" in first.words) != (f"r{n}x" in older) for n in range(60))

        heading, *lines = map(json.loads, user.get("/log/download").text.splitlines())
        signer = Member(**heading["signer"])
        assert len(lines) == hub.log.head()[0]
        assert all(signer.signed("log", line["entry"], line["signature"]) for line in lines)

        assert f"intact: {len(lines)} signed entries" in user.act("/log/verify").words
        hub.database.run("UPDATE log SET entry = 'not JSON' WHERE sequence = 30")
        assert "altered at or just before entry 30" in user.act("/log/verify").words
