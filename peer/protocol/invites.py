"""Invites: a secret key that the founder has vouched for. Its holder proves it without sending it."""

import base64
from typing import Self

import msgspec

from potluck.peer.errors import UsageError
from potluck.peer.protocol.manifest import run_id
from potluck.peer.protocol.signing import Key, verify

_PREFIX = "potluck1-"


class Pass(msgspec.Struct, frozen=True):
    """What a peer shows to others. It is of no use to a peer with another id."""

    name: str
    expires: int | None
    key: bytes
    endorsement: bytes  # by the founder, of the above
    proof: bytes  # by `key`, of the peer's id

    def fault(self, founder: bytes, nonce: bytes, peer: str, now: float) -> str | None:
        if not verify(founder, "invite", _terms(nonce, self.name, self.expires, self.key), self.endorsement):
            return "the invite is not for this run"
        if not verify(self.key, "pass", peer.encode(), self.proof):
            return "the invite was proved for another peer"
        if self.expires is not None and now > self.expires:
            return "the invite has expired"
        return None


class Invite(msgspec.Struct, frozen=True, array_like=True):
    founder: bytes
    nonce: bytes
    name: str
    expires: int | None
    secret: bytes
    endorsement: bytes

    @classmethod
    def issue(cls, founder: Key, nonce: bytes, name: str, expires: int | None, secret: bytes) -> Self:
        endorsement = founder.sign("invite", _terms(nonce, name, expires, Key.from_seed(secret).public))
        return cls(founder.public, nonce, name, expires, secret, endorsement)

    @classmethod
    def parse(cls, token: str) -> Self:
        try:
            packed = base64.urlsafe_b64decode(token.strip().removeprefix(_PREFIX) + "==")
            invite = msgspec.msgpack.decode(packed, type=cls)
            if invite.pass_for("").fault(invite.founder, invite.nonce, "", now=0) is None:
                return invite
        except (ValueError, msgspec.DecodeError):
            pass
        raise UsageError("invite: not a whole Potluck invite; copy it again from the line that the founder printed")

    @property
    def token(self) -> str:
        return _PREFIX + base64.urlsafe_b64encode(msgspec.msgpack.encode(self)).decode().rstrip("=")

    @property
    def run_id(self) -> str:
        return run_id(self.founder, self.nonce)

    def pass_for(self, peer: str) -> Pass:
        key = Key.from_seed(self.secret)
        return Pass(self.name, self.expires, key.public, self.endorsement, key.sign("pass", peer.encode()))


def _terms(nonce: bytes, name: str, expires: int | None, key: bytes) -> bytes:
    return msgspec.msgpack.encode((nonce, name, expires, key))
