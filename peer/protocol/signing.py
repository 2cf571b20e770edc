"""Keys in libp2p's format, the peer ids that they imply, and signed JSON."""

import hashlib
from typing import Annotated, ClassVar, Protocol, Self, TypeVar

import base58
import msgspec
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ed25519, padding, rsa

from potluck.peer.errors import DamagedError

_RSA, _ED25519 = 0, 1
MALFORMED = (msgspec.DecodeError, UnicodeError, RecursionError)  # all that decoding a stranger's bytes can raise


class Signable(Protocol):
    purpose: ClassVar[str]  # is signed with the value, so changing it would void every stored signature


T = TypeVar("T", bound=Signable)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _wrap(kind: int, data: bytes) -> bytes:
    """libp2p's two-field protobuf; no key is long enough to need a third length byte."""
    size = len(data)
    return bytes([8, kind, 18, *([size] if size < 128 else [size & 127 | 128, size >> 7])]) + data


def _unwrap(wrapped: bytes) -> tuple[int, bytes]:
    if len(wrapped) > 5:
        kind, data = wrapped[1], wrapped[4 if wrapped[3] < 128 else 5 :]
        if kind in (_RSA, _ED25519) and len(data) < 2**14 and _wrap(kind, data) == wrapped:
            return kind, data
    raise ValueError("not a libp2p Ed25519 or RSA key")


def peer_id_of(public_key: bytes) -> str:
    short = len(public_key) <= 42  # libp2p embeds a short key in the id, and hashes a long one
    multihash = bytes([0, len(public_key)]) + public_key if short else b"\x12\x20" + hashlib.sha256(public_key).digest()
    return base58.b58encode(multihash).decode()


def verify(public_key: bytes, purpose: str, data: bytes, signature: bytes) -> bool:
    message = f"potluck {purpose}\n".encode() + data
    try:
        kind, raw = _unwrap(public_key)
        if kind == _ED25519:
            ed25519.Ed25519PublicKey.from_public_bytes(raw).verify(signature, message)
            return True
        key = serialization.load_der_public_key(raw)
        if not isinstance(key, rsa.RSAPublicKey):
            return False
        key.verify(signature, message, padding.PKCS1v15(), hashes.SHA256())
    except (InvalidSignature, UnsupportedAlgorithm, ValueError):
        return False
    return True


class Signed(msgspec.Struct, frozen=True, omit_defaults=True):
    """JSON kept as it was signed, so that its hash and signature outlive changes to our classes."""

    payload: str
    key: bytes
    signature: bytes
    # More payloads with their signatures, by the same key.
    beside: Annotated[tuple[tuple[str, bytes], ...], msgspec.Meta(max_length=128)] = ()

    @classmethod
    def together(cls, first: "Signed", *others: "Signed") -> Self:
        return cls(first.payload, first.key, first.signature, tuple((each.payload, each.signature) for each in others))

    def apart(self) -> list["Signed"]:
        pairs = dict.fromkeys([(self.payload, self.signature), *self.beside])
        return [Signed(payload, self.key, signature) for payload, signature in pairs]

    def open(self, kind: type[T]) -> T:
        name = kind.purpose
        if self.beside or not verify(self.key, name, self.payload.encode(), self.signature):
            raise DamagedError(f"a {name} has a false signature")
        try:
            return msgspec.json.decode(self.payload, type=kind)
        except MALFORMED as error:
            raise DamagedError(f"a {name} is malformed: {error}") from None


class Key:
    """A private key. We make Ed25519 ones, and also read the RSA ones that hivemind and p2p-keygen make."""

    def __init__(self, private: ed25519.Ed25519PrivateKey | rsa.RSAPrivateKey) -> None:
        self._private = private
        if isinstance(private, rsa.RSAPrivateKey):
            der, info = serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
            self.public = _wrap(_RSA, private.public_key().public_bytes(der, info))
        else:
            self.public = _wrap(_ED25519, private.public_key().public_bytes_raw())
        self.peer_id = peer_id_of(self.public)

    @classmethod
    def from_seed(cls, seed: bytes) -> Self:
        return cls(ed25519.Ed25519PrivateKey.from_private_bytes(seed))

    @staticmethod
    def file_contents(seed: bytes) -> bytes:
        return _wrap(_ED25519, seed + _unwrap(Key.from_seed(seed).public)[1])

    @classmethod
    def from_file_contents(cls, contents: bytes) -> Self:
        kind, data = _unwrap(contents)
        if kind == _ED25519:
            key = cls.from_seed(data[:32])
            if _unwrap(key.public)[1] != data[32:64]:
                raise ValueError("its two halves do not match")
            return key
        private = serialization.load_der_private_key(data, password=None)
        if not isinstance(private, rsa.RSAPrivateKey):
            raise ValueError("not an RSA key")
        return cls(private)

    def sign(self, purpose: str, data: bytes) -> bytes:
        # The purpose keeps a signature on one kind of thing from passing for another.
        message = f"potluck {purpose}\n".encode() + data
        if isinstance(self._private, rsa.RSAPrivateKey):
            return self._private.sign(message, padding.PKCS1v15(), hashes.SHA256())
        return self._private.sign(message)

    def sign_value(self, value: Signable) -> Signed:
        payload = msgspec.json.encode(value)
        return Signed(payload.decode(), self.public, self.sign(value.purpose, payload))
