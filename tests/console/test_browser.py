"""The consoles in real Chromium."""

import os
import shutil
import threading
import zipfile
from contextlib import ExitStack, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import polars as pl
import pytest
from playwright.sync_api import expect, sync_playwright

from epsilo.client import service
from epsilo.console.accounts import set_password
from epsilo.models.saved import load_model
from epsilo.server.service import Pulse
from epsilo.server.studies import close
from epsilo.server.submission import submit

from builders import make_reports, make_study
from consoles import PASSWORD, STUDY, console
from federations import Consortium, LinkedConsortium, add, events, propose, until

HTML = "<img src=x onerror=\"document.title='run'\">"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("EPSILO_CHROMIUM") or shutil.which("chromium")
    if path is None:
        pytest.skip("there is no chromium on PATH, and EPSILO_CHROMIUM is not set")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def page(browser):
    """It fails the test if a script fails, the policy blocks anything, or a request goes afar."""
    with browser.new_context() as context:
        page, problems = context.new_page(), []
        page.set_default_timeout(60_000)
        page.on("pageerror", problems.append)
        page.on("console", lambda m: "Content Security" in m.text and problems.append(m.text))
        page.on("request", lambda r: r.url.startswith("http://127.0.0.1:") or problems.append(r))
        yield page
        assert not problems


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def sign_in(page, url, account="ana"):
    page.goto(url)
    page.get_by_label("Name").fill(account)
    page.get_by_label("Password").fill(PASSWORD)
    press(page, "Sign in")
    expect(page.get_by_role("heading", name="Overview")).to_be_visible()


def save(page, click, folder):
    with page.expect_download() as download:
        click()
    download.value.save_as(path := folder / download.value.suggested_filename)
    return path


def test_invite_approve_train_and_download(page, tmp_path):
    study = STUDY + 'tasks.site.descriptions = "../lists/sites.csv"'
    (tmp_path / "study.toml").write_text(study)
    (tmp_path / "sites.csv").write_text("code,label\nC50,breast\n")
    with ExitStack() as stack:
        consortium = stack.enter_context(LinkedConsortium(tmp_path, names=""))
        consortium.serve(pulse=(pulse := Pulse()))
        hub = stack.enter_context(console(consortium.hub, pulse))
        sign_in(page, hub.url)
        follow(page, "Invite a registry")
        page.get_by_label("Name").fill("utah")
        invitation = save(page, partial(press, page, "Download invitation"), tmp_path)

        home = service.prepare(tmp_path / "utah", invitation, max_epsilon=8, delta=1e-5)
        add(home, make_reports(30))
        options = {"invitation": invitation, "link": (link := service.Link())}
        consortium.spawn(service.run, home, stopping=consortium.stopping, **options)
        expect(page.get_by_role("row", name="utah")).to_contain_text("Connected")

        follow(page, "Studies")
        page.get_by_label("Study file").set_input_files(tmp_path / "study.toml")
        page.get_by_label("Descriptions").set_input_files(tmp_path / "sites.csv")
        press(page, "Submit")
        expect(page.locator(".awaited")).to_contain_text("utah")

        officer = page.context.new_page()  # the two consoles share this browser's cookies
        sign_in(officer, stack.enter_context(console(home, link)).url)
        follow(officer, "Review")
        expect(officer.locator("#records")).to_contain_text("30 patients")
        expect(officer.locator("main")).to_contain_text("The ledger charges 3")
        press(officer, "Approve")
        expect(officer.get_by_role("status")).to_have_text("trial is approved.")

        archive = save(page, partial(follow, page, "Download model"), tmp_path)
        for side in page, officer:
            expect(side.locator("#results")).to_contain_text("Calibration error")
        delivered = save(officer, partial(follow, officer, "Download model"), tmp_path / "own")
        follow(officer, "What has left")
        expect(officer.get_by_role("row", name="Updates to the model")).to_have_count(2)
        follow(officer, "Overview")
        expect(officer.get_by_role("row", name="of 8")).to_contain_text("5")

    with zipfile.ZipFile(archive) as file:
        file.extractall(tmp_path)
    model = load_model(tmp_path / "model")
    assert model.sha256 == events(consortium.hub, "finished")[0]["model"]
    with zipfile.ZipFile(delivered) as file:
        assert file.read("model/model.safetensors") == model.packed.weights
    assert model.study.attachments.descriptions == {"site": {"C50": ("breast",)}}
    for side, event in (
        (consortium.hub, "invited"),
        (consortium.hub, "submitted"),
        (home, "approved"),
    ):
        assert [entry["by"] for entry in events(side, event)] == ["ana (console)"]


def test_html_in_names_and_messages_shows_as_text(page, tmp_path):
    consortium = Consortium(tmp_path, "a", auto_approve=0)
    hub, home = consortium.hub, consortium.homes["a"]
    add(home, make_reports(5).with_columns(kind=pl.lit(HTML)))
    tasks = {"kind": {"codes": [HTML, "other"]}}
    study = make_study(purpose=HTML, irb=HTML, tasks=tasks, attachments={})
    propose(home, proposal := submit(hub, study, by=HTML))
    close(hub, proposal.digest, "failed", HTML)
    here = f"/studies/{proposal.digest}"
    link = service.Link(trouble=HTML)
    for side, state, paths in (
        (hub, None, ["/", "/studies", here, "/log"]),
        (home, link, ["/", here, f"{here}/records", "/log"]),
    ):
        with console(side, state) as user:
            set_password(side, HTML, PASSWORD)
            sign_in(page, user.url, HTML)
            for path in paths:
                page.goto(user.url + path)
                expect(page.locator("main")).to_contain_text(HTML)
                expect(page.locator("header")).to_contain_text(HTML)
                assert page.locator("img[src=x]").count() == 0
    with console(home) as user:  # a message about what was typed
        sign_in(page, user.url)
        follow(page, "Policy and peers")
        page.get_by_label("fingerprint").fill("<b>bold</b>")
        press(page, "Pin")
        expect(page.get_by_role("alert")).to_contain_text("'<b>bold</b>' is not a fingerprint")


@contextmanager
def other_origin(folder):
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_another_page_cannot_use_the_login_of_its_visitor(page, tmp_path):
    """Another port is the hard case, since the browser sends the cookie. It has the token too."""
    hub = Consortium(tmp_path, "a").hub
    (folder := tmp_path / "other").mkdir()
    with console(hub) as user, other_origin(folder) as elsewhere:
        sign_in(page, user.url)
        token = page.locator("[name=token]").first.get_attribute("value")
        (folder / "index.html").write_text(
            f'<form method="post" action="{user.url}/registries/revoke"><button>Go</button>'
            f'<input name="name" value="a"><input name="token" value="{token}"></form>'
        )
        page.goto(elsewhere)
        press(page, "Go")
        expect(page.locator("main")).to_contain_text("Nothing was changed")
        assert not events(hub, "revoked")

        page.goto(f"{user.url}/registries")
        press(page, "Revoke")
        page.get_by_role("alertdialog").get_by_role("button", name="Revoke").click()
        assert until(lambda: page.wait_for_timeout(20) or events(hub, "revoked"))
    expect(page.get_by_role("alert")).to_contain_text("not answering")
