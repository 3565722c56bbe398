"""Consoles on loopback, and someone who uses them without a browser."""

import re
from contextlib import contextmanager
from html import unescape

import httpx

from epsilo.client.service import Link
from epsilo.console.accounts import set_password
from epsilo.console.coordinator import CoordinatorConsole
from epsilo.console.registry import RegistryConsole
from epsilo.console.serving import serving
from epsilo.server.home import CoordinatorHome
from epsilo.server.service import Pulse
from epsilo.simulation.loopback import free_address

PASSWORD = "correct horse battery"
STUDY = """
name = "trial"
data.dataset = "pathology"
tasks.site.codes = "icd-o-3-site"
model.words = 150
training.rounds = 2
privacy = {epsilon = 3, delta = 1e-5}
"""


class User(httpx.Client):
    def __init__(self, url, side=None):
        super().__init__(
            base_url=url, headers={"Origin": url}, follow_redirects=True, trust_env=False,
            verify=False, timeout=60,
        )  # fmt: skip
        self.url, self.side = url, side

    def sign_in(self, account="ana", password=PASSWORD):
        return self.post("/login", data={"account": account, "password": password})

    @property
    def token(self):
        return re.search(r'name="token" value="(.*?)"', self.get("/nowhere").text)[1]

    def send(self, request, **options):
        response = super().send(request, **options)
        response.words = " ".join(unescape(re.sub(r"<[^>]*>", " ", response.text)).split())
        return response

    def read(self, path):
        """Return a page's words."""
        return self.get(path).raise_for_status().words

    def act(self, path, files=None, **fields):
        return self.post(path, data={"token": self.token} | fields, files=files)


@contextmanager
def console(home, state=None, *, url=None):
    """Serve a home's console, and yield a user who has an account but is not signed in."""
    set_password(home, "ana", PASSWORD)
    if isinstance(home, CoordinatorHome):
        side = CoordinatorConsole(home.folder, state or Pulse())
    else:
        side = RegistryConsole(home.folder, state or Link())
    with serving(side, free_address(), url=url) as where, User(where, side) as user:
        yield user


@contextmanager
def signed_in(home, state=None):
    with console(home, state) as user:
        user.sign_in().raise_for_status()
        yield user
