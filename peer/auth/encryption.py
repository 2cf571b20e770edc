"""Encrypts the run's shared text so that only the founder's key opens it. Any peer can encrypt.

The method is HPKE (RFC 9180).
"""

import hashlib

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from potluck.peer.errors import DamagedError
from potluck.peer.protocol.signing import Key

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.CHACHA20_POLY1305)


def _private(founder: Key) -> X25519PrivateKey:
    # Both kinds of key sign deterministically, and this signature is never shown.
    return X25519PrivateKey.from_private_bytes(hashlib.sha256(founder.sign("sealing", b"")).digest())


def public_key(founder: Key) -> bytes:
    return _private(founder).public_key().public_bytes_raw()


def encrypt(data: bytes, key: bytes) -> bytes:
    return _SUITE.encrypt(data, X25519PublicKey.from_public_bytes(key))


def decrypt(data: bytes, founder: Key) -> bytes:
    try:
        return _SUITE.decrypt(data, _private(founder))
    except (InvalidTag, ValueError):
        raise DamagedError("an encrypted file is damaged, or is not for this founder") from None
