"""The web application. Every page and action of a side passes the same checks, here."""

import logging
import re
import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from python_multipart.exceptions import FormParserError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.routing import Route

from ..study.errors import EpsiloError
from .accounts import list_accounts
from .origins import Origins
from .pages import Action, Done, Page, Side, View, Visit
from .rendering import render
from .sessions import Session, Sessions, Throttled

_logger = logging.getLogger(__name__)

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # with none at all, a browser sends its forms no Origin
    "X-Content-Type-Options": "nosniff",
}
MOST_FILES = 101

_ASSETS = {"console.css": "text/css", "console.js": "text/javascript", "icon.svg": "image/svg+xml"}
_LOGIN_BYTES = 2**14
_ELSEWHERE = (
    "The console does not answer under this name, since a password would cross the network "
    "unencrypted. Open it as localhost, through an SSH tunnel if need be. Or put an HTTPS proxy "
    "before it, and give that address as --console-url."
)
_FOREIGN = "Nothing was changed: this form is out of date, or is not the console's own. Reload it."

Endpoint = Callable[[Request], Awaitable[Response]]


def build_app(side: Side, origins: Origins) -> Starlette:
    return Starlette(routes=_Door(side, origins).list_routes())


class _Door:
    def __init__(self, side: Side, origins: Origins) -> None:
        self._side, self._origins, self._sessions = side, origins, Sessions(side.home)
        # Cookies ignore the port, and one machine may have several consoles.
        self._cookie = f"epsilo-{side.home.identity.member.fingerprint[:12]}"
        self._routes = side.routes()
        tabs = {r.path: r.tab for r in self._routes if isinstance(r, Page) and r.tab}
        self._frame = {"side": side, "tabs": tabs, "name": side.home["name"]}

    def list_routes(self) -> list[Route]:
        def route(method: str, path: str, endpoint: Endpoint) -> Route:
            return Route(path, partial(self._guard, endpoint), methods=[method])

        def plain(function: Callable[[Request], Response]) -> Endpoint:
            return partial(run_in_threadpool, function)

        return [
            route("GET", "/health", self._show_health),
            route("GET", "/metrics", plain(self._show_metrics)),
            *(route("GET", f"/static/{name}", partial(_send_asset, name)) for name in _ASSETS),
            route("GET", "/login", plain(self._show_login)),
            route("POST", "/login", self._sign_in),
            route("POST", "/logout", self._sign_out),
            *(
                route("GET", own.path, plain(partial(self._show, own)))
                if isinstance(own, Page)
                else route("POST", own.path, partial(self._act, own))
                for own in self._routes
            ),
            route("GET", "/{rest:path}", plain(partial(self._show, Page("", _miss)))),
        ]

    async def _guard(self, endpoint: Endpoint, request: Request) -> Response:
        host, path = request.headers.get("host", ""), request.scope["path"]
        serves = self._origins.serves_metrics if path == "/metrics" else self._origins.serves_pages
        try:
            if path != "/health" and not serves(host):
                return Response(_ELSEWHERE, 421, HEADERS, "text/plain")
            origin = request.headers.get("origin")
            if request.method == "POST" and not self._origins.takes_form(host, origin):
                raise HTTPException(403, _FOREIGN)
            response = await endpoint(request)
        except HTTPException as error:
            response = self._explain(request, error.status_code, error.detail)
        except ClientDisconnect, FormParserError:
            response = self._explain(request, 400, "Nothing was changed: the form is not whole.")
        except Exception as error:
            expected = isinstance(error, EpsiloError)
            _logger.error(
                "The console met a fault.",
                exc_info=not expected,
                extra={"event": "fault", "error": error, "local": str(error)},
            )
            told = expected and hasattr(request.state, "session")
            text = str(error) if told else "The console met a fault. See the service's output."
            response = self._explain(request, 500, text)
        response.headers.update(HEADERS)
        return response

    async def _show_health(self, request: Request) -> Response:
        working = self._side.is_working
        return JSONResponse({"status": "ok" if working else "not ready"}, 200 if working else 503)

    def _show_metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._side), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def _show_login(self, request: Request, problem: str = "", status: int = 200) -> Response:
        has_accounts = bool(list_accounts(self._side.home))
        view = View("login", problem=problem, has_accounts=has_accounts, then=_then(request))
        return self._render(request, view, status)

    async def _sign_in(self, request: Request) -> Response:
        _limit_size(request, _LOGIN_BYTES)
        async with request.form(max_files=0) as form:
            account, password = (str(form.get(key, "")) for key in ("account", "password"))
        try:
            secret = await run_in_threadpool(self._sessions.sign_in, account.strip(), password)
        except EpsiloError as error:
            status = 429 if isinstance(error, Throttled) else 403
            return await run_in_threadpool(self._show_login, request, str(error), status)
        response = RedirectResponse(_then(request), 303)
        secure = request.headers["origin"].startswith("https:")
        response.set_cookie(self._cookie, secret, secure=secure, httponly=True, samesite="strict")
        return response

    async def _sign_out(self, request: Request) -> Response:
        def leave(visit: Visit) -> Response:
            self._sessions.sign_out(request.cookies[self._cookie])
            (response := RedirectResponse("/login", 303)).delete_cookie(self._cookie)
            return response

        return await self._act(Action("/logout", leave, "/"), request)

    def _identify(self, request: Request) -> Session | None:
        if session := self._sessions.find(request.cookies.get(self._cookie, "")):
            request.state.session = session
            if not _is_refresh(request):
                self._sessions.keep_alive(session)
        return session

    def _show(self, page: Page, request: Request) -> Response:
        if (session := self._identify(request)) is None:
            path = request.scope["path"]
            return RedirectResponse(f"/login?then={path}" if _is_own(path) else "/login", 303)
        given = {**request.query_params, **request.path_params}
        shown = page.show(Visit(session.account, given, FormData()))
        return self._render(request, shown) if isinstance(shown, View) else shown

    async def _act(self, action: Action, request: Request) -> Response:
        if (session := await run_in_threadpool(self._identify, request)) is None:
            raise HTTPException(403, "Nothing was changed: you are not signed in.")
        _limit_size(request, action.most_bytes)
        async with request.form(max_files=MOST_FILES, max_fields=20) as form:
            visit = Visit(session.account, request.path_params, form)
            token = visit.field("token").encode(errors="replace")
            if not secrets.compare_digest(token, session.form_token.encode()):
                raise HTTPException(403, _FOREIGN)
            try:
                tone, done = "good", await run_in_threadpool(action.act, visit)
            except EpsiloError as error:
                tone, done = "bad", Done(str(error))
        if isinstance(done, Response):
            return done
        session.notice = tone, done.notice
        return RedirectResponse(done.then or action.back.format(**request.path_params), 303)

    def _explain(self, request: Request, status: int, text: str) -> Response:
        return self._render(request, View("error", status=status, text=text), status)

    def _render(self, request: Request, view: View, status: int = 200) -> Response:
        session: Session | None = getattr(request.state, "session", None)
        notice = None
        if session and not _is_refresh(request):
            notice, session.notice = session.notice, None
        frame = self._frame | {"session": session, "notice": notice, "path": request.scope["path"]}
        return HTMLResponse(render(view.template, frame | view.context), status)


async def _send_asset(name: str, request: Request) -> Response:
    content = (Path(__file__).with_name("static") / name).read_bytes()
    return Response(content, media_type=_ASSETS[name])  # Windows' own table of types is unreliable


def _miss(visit: Visit) -> View:
    raise HTTPException(404, "There is no such page.")


def _limit_size(request: Request, most: int) -> None:
    """The server passes on no more than the length that is stated."""
    length = request.headers.get("content-length", "")
    if not length.isdecimal() or "transfer-encoding" in request.headers:
        raise HTTPException(411, "Nothing was changed: a form must state its length.")
    if int(length) > most:
        raise HTTPException(413, f"Nothing was changed: this form takes at most {most:,} bytes.")


def _is_refresh(request: Request) -> bool:
    """Whether a page is updating itself, with nobody necessarily there."""
    return "x-refresh" in request.headers


def _is_own(path: str) -> bool:
    return re.fullmatch(r"(/[a-z0-9]+)+", path) is not None


def _then(request: Request) -> str:
    return path if _is_own(path := request.query_params.get("then", "")) else "/"
