"""Secure aggregation: masks that hide each share, and cancel only in the sum of all of them."""

from collections.abc import Iterable

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from .noise import COORDINATES_AT_ONCE, Share
from .randomness import Stream


def add_masks(
    share: Share, *, secret: X25519PrivateKey, peers: Iterable[bytes], request: bytes
) -> None:
    """Add, in place, one mask for each of the other registries' public keys.

    Of each pair, one adds what the other subtracts. `request` is the digest of all that was asked,
    so registries that were told different things get masks that do not cancel.
    """
    own = secret.public_key().public_bytes_raw()
    for peer in peers:
        binding = b"epsilo mask 1" + min(own, peer) + max(own, peer) + request
        agreed = secret.exchange(X25519PublicKey.from_public_bytes(peer))
        stream = Stream(HKDF(SHA256(), 32, salt=None, info=binding).derive(agreed))
        combine = np.add if own < peer else np.subtract
        for start in range(0, len(share), COORDINATES_AT_ONCE):
            piece = share[start : start + COORDINATES_AT_ONCE]
            combine(piece, np.frombuffer(stream.take(piece.nbytes), share.dtype), out=piece)
