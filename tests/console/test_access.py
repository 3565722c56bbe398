"""Who gets in, and what everyone else can change: nothing."""

import re

import pytest

from epsilo.console import sessions
from epsilo.console.accounts import list_accounts, remove_account, set_password
from epsilo.console.origins import Origins
from epsilo.console.pages import Action, Page
from epsilo.console.sessions import Sessions, Throttled
from epsilo.server.home import CoordinatorHome
from epsilo.server.submission import submit
from epsilo.study.errors import EpsiloError

from builders import make_study
from consoles import PASSWORD, STUDY, User, console, signed_in
from federations import Consortium, events, propose

PROXY = "https://console.test"


@pytest.fixture
def hub(tmp_path):
    return CoordinatorHome.establish(tmp_path / "hub", "localhost:8443")


@pytest.mark.parametrize("role", ["coordinator", "registry"])
def test_only_a_signed_in_form_of_its_own_changes_anything(tmp_path, role):
    consortium = Consortium(tmp_path, "a", auto_approve=0)
    proposal = submit(consortium.hub, make_study(name="first"))
    propose(consortium.homes["a"], proposal)
    home = consortium.hub if role == "coordinator" else consortium.homes["a"]
    with signed_in(home) as user, User(user.url) as stranger, User(user.url) as colleague:
        colleague.sign_in()
        routes = {
            kind: [
                route.path.format(digest=proposal.digest)
                for route in user.side.routes()
                if isinstance(route, kind)
            ]
            for kind in (Page, Action)
        }
        good = {"name": "a", "days": "1", "snapshot": "1", "fingerprint": "0" * 64}
        good["token"], before = user.token, home.log.head()

        def post(client, path, origin=user.url, **changes):
            files = {"study": ("study.toml", STUDY)}
            request = client.build_request("POST", path, data=good | changes, files=files)
            del request.headers["origin"]
            request.headers.update({"origin": origin} if origin else {})
            return client.send(request)

        for path in routes[Page]:
            assert stranger.get(path).url.path == "/login"
            user.get(path)
        for path in [*routes[Action], "/logout"]:
            refused = [
                post(stranger, path),
                *(post(user, path, own) for own in (None, "null", PROXY, "http://127.0.0.1:1")),
                *(post(user, path, token=own) for own in ("", "é", colleague.token)),
            ]
            assert [response.status_code for response in refused] == [403] * 8
            user.get(path)
        assert home.log.head() == before
        for path in routes[Action]:  # the same forms do work
            before = home.log.head()
            response = post(user, path)
            assert home.log.head() != before or "The log is intact" in response.words


def test_pages_answer_only_as_this_machine_or_through_the_proxy(hub):
    with console(hub, url=PROXY + "/") as user:

        def statuses(host):
            paths = "/login", "/metrics", "/health"
            return [user.get(path, headers={"host": host}).status_code for path in paths]

        for host in "localhost:9", "[::1]:8480", "127.0.0.1", "console.test":
            assert statuses(host) == [200, 200, 503]
        for host in "192.0.2.1:8480", "coordinator:8480":
            assert statuses(host) == [421, 200, 503]
        for host in "rebound.test", "localhost.rebound.test", "console.test:8480", "a@localhost":
            assert statuses(host) == [421, 421, 503]
        assert "secure" not in user.sign_in().history[0].headers["set-cookie"].lower()
        user.headers.update({"origin": PROXY, "host": "console.test"})
        cookie = user.sign_in().history[0].headers["set-cookie"].lower()
        assert all(flag in cookie for flag in ("secure", "httponly", "samesite=strict"))


@pytest.mark.parametrize("url", ["http://console.test", "console.test", f"{PROXY}/epsilo", ""])
def test_a_proxy_must_be_https(url):
    with pytest.raises(EpsiloError, match="console-url"):
        Origins.behind(url)


def test_every_answer_has_the_policy_and_no_page_has_inline_code(hub):
    with signed_in(hub) as user:
        for path in "/", "/login", "/log/download", "/nowhere", "/static/console.js", "/health":
            response = user.get(path)
            assert "default-src 'none'" in response.headers["content-security-policy"]
            assert response.headers["cache-control"] == "no-store"
            assert not re.search(r"<style|<script>| style=| on\w+=", response.text)


def test_signing_in_leads_back_only_to_a_page_of_its_own(hub):
    with console(hub) as user:
        assert user.get("/log").url.params["then"] == "/log"
        form = {"account": "ana", "password": PASSWORD}
        for then, place in ("/log", "/log"), ("//other.test", "/"), ("/\\other", "/"), (PROXY, "/"):
            response = user.post("/login", params={"then": then}, data=form, follow_redirects=False)
            assert response.headers["location"] == place


def test_large_unmeasured_and_garbled_forms_are_refused(hub):
    with signed_in(hub) as user:
        assert user.act("/registries/invite", name="a" * 2**16, days="1").status_code == 413
        assert user.post("/login", data={"password": "a" * 2**14}).status_code == 413
        assert user.post("/studies", content=iter([b"token=a"])).status_code == 411
        many = [("files", (f"{n}.csv", b"")) for n in range(200)]
        garbled = {"content-type": "multipart/form-data; boundary=a"}
        assert user.post("/login", content=b"nonsense", headers=garbled).status_code == 400
        assert "Too many files" in user.act("/studies", files=many).words


def test_a_session_ends_with_its_password_its_account_or_signing_out(hub):
    with console(hub) as user:
        for end in (
            lambda: user.act("/logout"),
            lambda: set_password(hub, "ana", PASSWORD),
            lambda: remove_account(hub, "ana"),
        ):
            assert user.sign_in().url.path == "/"
            kept = dict(user.cookies)
            end()
            user.cookies = kept
            assert user.get("/").url.path == "/login"
            user.cookies.clear()
        assert "Make the first account" in user.read("/")
        assert user.sign_in().status_code == 403
    assert [entry["account"] for entry in events(hub, "account removed")] == ["ana"]


def test_a_page_that_updates_itself_keeps_no_session_alive(hub, monkeypatch):
    used = []
    with signed_in(hub) as user:
        monkeypatch.setattr(Sessions, "keep_alive", lambda self, session: used.append(session))
        assert user.get("/", headers={"x-refresh": "1"}).url.path == "/"
        assert not used
        user.get("/")
        assert used


def test_a_session_lapses_when_idle_and_at_last_when_used(hub):
    set_password(hub, "ana", PASSWORD)
    now = 0
    book = Sessions(hub, clock=lambda: now)
    idle, used = (book.sign_in("ana", PASSWORD) for _ in range(2))
    while (now := now + sessions.IDLE - 1) < sessions.LIFE:
        book.keep_alive(book.find(used))
        assert (book.find(idle) is None) == (now > sessions.IDLE)
    assert book.find(used) is None


def test_guessing_is_paused_alike_for_names_that_exist_and_do_not(hub, monkeypatch, caplog):
    monkeypatch.setattr(sessions, "FAILURES_IN_ALL", 11)
    for name in "ana", "bo":
        set_password(hub, name, PASSWORD)
    now = 0
    book = Sessions(hub, clock=lambda: now)

    def refusal(name, password="wrong"):
        with pytest.raises(EpsiloError) as caught:
            book.sign_in(name, password)
        return caught.type

    for name in "ana", "mistyped secret":
        assert [refusal(name) for _ in range(6)] == [EpsiloError] * 5 + [Throttled]
    assert "mistyped secret" not in caplog.text
    assert refusal("ana", PASSWORD) is Throttled
    assert book.sign_in("bo", PASSWORD)
    set_password(hub, "ana", PASSWORD)
    assert book.sign_in("ana", PASSWORD)
    assert [refusal("other"), refusal("bo", PASSWORD)] == [EpsiloError, Throttled]
    now += sessions.FAILURES_COUNT_FOR
    assert book.sign_in("bo", PASSWORD)


def test_only_a_salted_hash_of_a_password_is_kept(hub):
    for name in "ana", "bo":
        set_password(hub, name, PASSWORD)
    assert len({own for own in list_accounts(hub).values() if own.startswith("$argon2id$")}) == 2
    assert not any(PASSWORD.encode() in path.read_bytes() for path in hub.folder.iterdir())
    assert "argon2" not in str(hub.log.verify())


@pytest.mark.parametrize(
    ("name", "password", "message"),
    [("ana", "short", "12 to"), ("", PASSWORD, "not a name"), ("a\nb", PASSWORD, "not a name")],
)
def test_a_bad_account_is_refused(hub, name, password, message):
    with pytest.raises(EpsiloError, match=message):
        set_password(hub, name, password)
