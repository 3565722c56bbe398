"""The coordinator's certificate authority, and the credentials that it issues."""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
from pydantic import AfterValidator, Field, StringConstraints

from ..study.errors import EpsiloError
from ..study.frozen import Frozen
from .identity import Member, Signature

CLOCK_SKEW = timedelta(days=1)
_AUTHORITY_LIFE = timedelta(days=365 * 30)
_LARGEST_FILE = 100_000


def _check_address(address: str) -> str:
    parts = urlsplit(f"//{address}")
    if not (parts.hostname and parts.port and parts.netloc == address):
        raise ValueError("Give a host and a port, like hub.example.org:8443")
    return address


Address = Annotated[
    str, StringConstraints(pattern=r"^[A-Za-z0-9.:\[\]_-]+$"), AfterValidator(_check_address)
]
RegistryName = Annotated[str, StringConstraints(pattern=r"^\w([\w .-]*[\w.])?$", max_length=60)]


class Denied(Exception):
    """The caller is turned away for good, with this message."""


class Credentials(Frozen):
    """All that is needed to reach a coordinator. An invitation is one that can only enrol."""

    format: Literal[1] = 1
    name: RegistryName
    address: Address
    authority: str
    certificate: str
    key: str = Field(repr=False)

    @classmethod
    def read(cls, path: Path) -> Self:
        remedy = "Ask the coordinator for a new invitation, and run `epsilo registry join` with it."
        try:
            with path.open(encoding="utf-8-sig") as file:
                credentials = cls.model_validate_json(file.read(_LARGEST_FILE))
            certificate = load_certificate(credentials.certificate)
            certificate.verify_directly_issued_by(load_certificate(credentials.authority))
            if _load_key(credentials.key).public_key() != certificate.public_key():
                raise ValueError
        except PermissionError:
            raise EpsiloError(f"{path}: This user may not read it. Change its owner.") from None
        except OSError as error:
            raise EpsiloError(f"{path}: {error.strerror}. {remedy}") from None
        except InvalidSignature:
            raise EpsiloError(f"{path}: Another coordinator issued this. {remedy}") from None
        except ValueError, TypeError:
            raise EpsiloError(f"{path}: Not a whole invitation or certificate. {remedy}") from None
        if (end := certificate.not_valid_after_utc) < datetime.now(UTC):
            raise EpsiloError(f"{path}: This expired on {end:%Y-%m-%d at %H:%M} UTC. {remedy}")
        return credentials

    @property
    def is_due_for_renewal(self) -> bool:
        certificate = load_certificate(self.certificate)
        start, end = certificate.not_valid_before_utc + CLOCK_SKEW, certificate.not_valid_after_utc
        return datetime.now(UTC) > start + (end - start) / 2


class Application(Frozen):
    """A request for a certificate. `proof` shows that the member's own identity asks."""

    member: Member
    request: str = Field(max_length=4096)
    proof: Signature


@dataclass(frozen=True)
class Authority:
    certificate: str
    key: str

    @classmethod
    def create(cls) -> Self:
        key = new_key()
        builder = _draft("Epsilo coordinator", _load_key(key).public_key(), _AUTHORITY_LIFE)
        builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=0), True)
        return cls(_sign(builder, key), key)

    def issue_to_client(self, name: str, request: str, life: timedelta) -> str:
        """Raises `ValueError` for a malformed request."""
        parsed = x509.load_pem_x509_csr(request.encode())
        key = parsed.public_key()
        if not (isinstance(key, ec.EllipticCurvePublicKey) and parsed.is_signature_valid):
            raise ValueError("The request is not signed by an elliptic-curve key")
        return self._issue(_draft(name, key, life), ExtendedKeyUsageOID.CLIENT_AUTH)

    def issue_to_server(self, hosts: Sequence[str], key: str) -> str:
        builder = _draft("Epsilo link", _load_key(key).public_key(), _AUTHORITY_LIFE)
        builder = builder.add_extension(x509.SubjectAlternativeName(map(_name_host, hosts)), False)
        return self._issue(builder, ExtendedKeyUsageOID.SERVER_AUTH)

    def _issue(self, builder: x509.CertificateBuilder, use: x509.ObjectIdentifier) -> str:
        # One use each, so that no registry can pose as the coordinator.
        builder = builder.add_extension(x509.ExtendedKeyUsage([use]), True)
        builder = builder.add_extension(x509.BasicConstraints(ca=False, path_length=None), True)
        return _sign(builder, self.key)


def new_key() -> str:
    return (
        ec.generate_private_key(ec.SECP256R1())
        .private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        .decode()
    )


def request_certificate(key: str) -> str:
    request = x509.CertificateSigningRequestBuilder(x509.Name([]))
    signed = request.sign(_load_key(key), hashes.SHA256())
    return signed.public_bytes(serialization.Encoding.PEM).decode()


def load_certificate(text: str) -> x509.Certificate:
    return x509.load_pem_x509_certificate(text.encode())


def is_issued_by(certificate: x509.Certificate, authority: str) -> bool:
    try:
        certificate.verify_directly_issued_by(load_certificate(authority))
    except InvalidSignature, ValueError, TypeError:
        return False
    return True


def host_of(address: str) -> str:
    return urlsplit(f"//{address}").hostname or ""


def _load_key(text: str) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(text.encode(), password=None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("Not an elliptic-curve key")
    return key


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.ORGANIZATION_NAME, text)])


def _name_host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _draft(name: str, key: ec.EllipticCurvePublicKey, life: timedelta) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return x509.CertificateBuilder(
        issuer_name=_name("Epsilo coordinator"),
        subject_name=_name(name),
        public_key=key,
        serial_number=x509.random_serial_number(),
        not_valid_before=now - CLOCK_SKEW,
        not_valid_after=now + life,
    )


def _sign(builder: x509.CertificateBuilder, key: str) -> str:
    certificate = builder.sign(_load_key(key), hashes.SHA256())
    return certificate.public_bytes(serialization.Encoding.PEM).decode()
