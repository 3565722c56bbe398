"""Secure aggregation: masks that hide each share, and cancel only in the sum of all of them."""

from collections.abc import Iterable
from functools import partial

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from .noise import Share, cut, in_blocks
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
        in_blocks(len(share), stream, partial(_mask, share, np.add if own < peer else np.subtract))


def _mask(share: Share, combine: np.ufunc, block: slice, stream: Stream) -> None:
    for piece in cut(block):
        values = share[piece]
        combine(values, np.frombuffer(stream.take(values.nbytes), share.dtype), out=values)
