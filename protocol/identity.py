"""Who a registry or a coordinator is: keys that never leave it, and a card that does."""

import hashlib
import secrets
from contextlib import suppress
from typing import Annotated

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from pydantic import StringConstraints

from ..study.frozen import Frozen

Digest = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
PublicKey = Digest
Signature = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{128}$")]
Label = Annotated[str, StringConstraints(pattern=r"^\P{C}{1,100}$")]


def digest(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()


class Member(Frozen):
    """A registry's public card. Its own signature binds its name and mask key to its identity."""

    name: Label
    identity: PublicKey
    mask_key: PublicKey
    signature: Signature

    @property
    def fingerprint(self) -> str:
        return digest(bytes.fromhex(self.identity))

    @property
    def is_genuine(self) -> bool:
        return self.signed("card", self.mask_key + self.name, self.signature)

    def signed(self, purpose: str, text: str, signature: str) -> bool:
        with suppress(InvalidSignature, ValueError):
            key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(self.identity))
            key.verify(bytes.fromhex(signature), _frame(purpose, text))
            return True
        return False


class Identity:
    """All of one party's lasting keys, derived from one secret."""

    def __init__(self, name: str, secret: bytes | None = None) -> None:
        secret = secret or secrets.token_bytes(32)

        def derive(use: bytes) -> bytes:
            return HKDF(SHA256(), 32, salt=None, info=b"epsilo " + use).derive(secret)

        self._signing_key = Ed25519PrivateKey.from_private_bytes(derive(b"signing"))
        self.mask_secret = X25519PrivateKey.from_private_bytes(derive(b"masks"))
        self.split_key = derive(b"split")
        self.cohort_key = derive(b"cohorts")
        mask_key = self.mask_secret.public_key().public_bytes_raw().hex()
        self.member = Member(
            name=name,
            identity=self._signing_key.public_key().public_bytes_raw().hex(),
            mask_key=mask_key,
            signature=self.sign("card", mask_key + name),
        )

    def sign(self, purpose: str, text: str) -> str:
        return self._signing_key.sign(_frame(purpose, text)).hex()


def _frame(purpose: str, text: str) -> bytes:
    """A signature made for one purpose is good for no other."""
    return f"epsilo {purpose}\n{text}".encode()
