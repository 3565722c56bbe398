"""The doctor's checks of the way to the coordinator. They disturb no running registry."""

import os
import socket
import time
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path

from ..protocol import dialler, probes
from ..protocol.certificates import CLOCK_SKEW, Credentials, host_of, is_issued_by, load_certificate
from ..study.errors import EpsiloError
from .enrolment import Route
from .findings import Finding

_CHECKS = ("name", "proxy", "connection", "tls", "certificate", "clock")
_DRIFT = 300  # seconds
_SET_THE_CLOCK = "Set this machine's clock, and keep it right with NTP."


def check_link(credentials: Path, route: Route) -> list[Finding]:
    """Each check needs those before it, so the first failure skips the rest."""
    found = {}
    for finding in _walk(credentials, route):
        found[finding.check] = finding
        if finding.state == "failed":
            break
    reason = "This waits for the check that failed."
    return [found.get(check, Finding(check, "skipped", reason)) for check in _CHECKS]


def _walk(path: Path, route: Route) -> Iterator[Finding]:
    try:
        credentials = route.apply(Credentials.read(path))
    except EpsiloError as error:
        yield Finding("certificate", "failed", f"{error} Here it is {_now()}.")
        return
    address = credentials.address
    proxy = probes.choose_proxy(address, route.proxy)
    yield _check_name(host_of(address), proxy)
    yield _check_proxy(proxy)
    try:
        connection = probes.connect(address, proxy)
    except (OSError, HTTPException) as error:
        yield _explain_no_connection(address, proxy, error)
        return
    with connection:
        yield Finding("connection", "ok", f"{address} answers.")
        tls = _check_tls(connection, credentials)
    yield tls
    yield from _check_standing(credentials, route)


def _check_name(host: str, proxy: str | None) -> Finding:
    if proxy is not None:
        return Finding("name", "ok", f"The proxy looks up {host}.")
    try:
        return Finding("name", "ok", f"{host} is {', '.join(probes.resolve(host))}.")
    except (OSError, UnicodeError) as error:
        remedy = (
            "Check its spelling and this machine's DNS. If only a proxy knows outside names, "
            "give --proxy."
        )
        return Finding("name", "failed", f"{host} is not known here ({error}). {remedy}")


def _check_proxy(proxy: str | None) -> Finding:
    if proxy is None:
        ignored = "HTTPS_PROXY" in os.environ and "https_proxy" not in os.environ
        hint = " HTTPS_PROXY is set, but is not read. Give --proxy to use it." if ignored else ""
        return Finding("proxy", "ok", f"None is used.{hint}")
    try:
        probes.connect(address := probes.address_of(proxy), None).close()
    except (OSError, HTTPException, ValueError) as error:
        remedy = "Correct --proxy, EPSILO_PROXY or https_proxy, or list the host in no_proxy."
        return Finding("proxy", "failed", f"The proxy cannot be reached ({error}). {remedy}")
    return Finding("proxy", "ok", f"{address} answers.")


def _explain_no_connection(address: str, proxy: str | None, error: Exception) -> Finding:
    if proxy is not None:
        remedy = (
            "Give its login, like http://user:password@proxy:3128. It must accept Basic."
            if ": 407" in str(error)
            else f"Ask its operator to allow CONNECT to {address}; many allow only port 443."
        )
        return Finding("proxy", "failed", f"It does not connect us ({error!s:.200}). {remedy}")
    remedy = (
        "Ask whether the coordinator is serving, and at this port."
        if isinstance(error, ConnectionRefusedError)
        else "Allow outbound TCP to it in the firewall, or give --proxy."
    )
    return Finding("connection", "failed", f"{address} does not answer ({error}). {remedy}")


def _check_tls(connection: socket.socket, credentials: Credentials) -> Finding:
    remedy = (
        f"Check the address. If it is right, have {credentials.address} exempted from TLS "
        "inspection: mutual TLS cannot pass through it."
    )
    try:
        shown = probes.peek_certificate(connection, host_of(credentials.address))
    except (OSError, ValueError) as error:
        return Finding("tls", "failed", f"The handshake was broken off ({error}). {remedy}")
    if not is_issued_by(shown, credentials.authority):
        issuer = f"{shown.issuer.rfc4514_string():.200}"
        text = f"What answers is not our coordinator: its certificate is from {issuer}."
        return Finding("tls", "failed", f"{text} {remedy}")
    if time.time() < shown.not_valid_before_utc.timestamp():
        text = f"Here it is {_now()}, over {CLOCK_SKEW.days} day behind the coordinator."
        return Finding("clock", "failed", f"{text} {_SET_THE_CLOCK}")
    return Finding("tls", "ok", "The coordinator itself answers, so nothing inspects the link.")


def _check_standing(credentials: Credentials, route: Route) -> Iterator[Finding]:
    try:
        ahead = -dialler.ping(credentials, proxy=route.proxy) + time.time()
    except EpsiloError as error:
        yield Finding("certificate", "failed", str(error))
        return
    end = load_certificate(credentials.certificate).not_valid_after_utc
    text = f"The coordinator accepts it. It lasts until {end:%Y-%m-%d}."
    if credentials.is_due_for_renewal:
        yield Finding("certificate", "warning", f"{text} Join or run the registry before then.")
    else:
        yield Finding("certificate", "ok", text)
    text = f"{abs(ahead):,.0f} seconds {'ahead of' if ahead > 0 else 'behind'} the coordinator's."
    if abs(ahead) <= _DRIFT:
        yield Finding("clock", "ok", text)
    else:
        yield Finding("clock", "warning", f"{text} {_SET_THE_CLOCK}")


def _now() -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime())
