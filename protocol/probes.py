"""Walks the way to a coordinator one step at a time, as gRPC would, to see where it ends."""

import base64
import http.client
import ipaddress
import os
import socket
import ssl
from contextlib import closing, suppress
from urllib.parse import unquote, urlsplit

from cryptography import x509

from .certificates import host_of

WAIT = 10  # seconds


def choose_proxy(address: str, given: str | None) -> str | None:
    """Return the proxy that gRPC takes. It reads only these variables, in lower case."""

    def first(*names: str) -> str:
        return next((os.environ[name] for name in names if name in os.environ), "")

    host = host_of(address)
    for exempt in filter(None, map(str.strip, first("no_grpc_proxy", "no_proxy").split(","))):
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(exempt, strict=False):
                return None
        if f".{host}".endswith(f".{exempt.lower().removeprefix('.')}"):
            return None
    proxy = given or first("grpc_proxy", "https_proxy", "http_proxy")
    return proxy if proxy.startswith("http://") else None


def address_of(proxy: str) -> str:
    """Return a proxy's host and port, without its password."""
    return urlsplit(proxy).netloc.rpartition("@")[2]


def resolve(host: str) -> list[str]:
    return sorted({str(found[4][0]) for found in socket.getaddrinfo(host, None)})


def connect(address: str, proxy: str | None) -> socket.socket:
    """Raises `OSError` or `http.client.HTTPException`."""
    first = address if proxy is None else address_of(proxy)
    connection = http.client.HTTPConnection(first, timeout=WAIT)
    if proxy is not None:
        login = unquote(urlsplit(proxy).netloc.rpartition("@")[0]).encode()
        headers = {"Proxy-Authorization": f"Basic {base64.b64encode(login).decode()}"}
        connection.set_tunnel(address, headers=headers if login else None)
    with closing(connection):
        connection.connect()
        return connection.sock.dup()


def peek_certificate(connection: socket.socket, host: str) -> x509.Certificate:
    """Return the certificate of whatever answers, unverified. Nothing is sent to it."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    with context.wrap_socket(connection, server_hostname=host) as secured:
        return x509.load_der_x509_certificate(secured.getpeercert(binary_form=True) or b"")
