"""Invites: a secret key that the founder has vouched for. Its holder proves it without sending it."""

import base64
from collections.abc import Mapping
from typing import Self

import msgspec

from potluck.peer.errors import UsageError
from potluck.peer.protocol.history import Text
from potluck.peer.protocol.manifest import run_id
from potluck.peer.protocol.signing import MALFORMED, Key, verify

_PREFIX = "potluck1-"


class Pass(msgspec.Struct, frozen=True):
    """What a peer shows to others. It is of no use to a peer with another id."""

    name: Text
    issued: int  # in milliseconds, as are all times in an invite
    expires: int | None
    key: bytes
    endorsement: bytes  # by the founder, of the above
    proof: bytes  # by `key`, of the peer's id

    def forgery(self, founder: bytes, nonce: bytes, peer: str) -> str | None:
        if not verify(
            founder, "invite", _terms(nonce, self.name, self.issued, self.expires, self.key), self.endorsement
        ):
            return "the invite is not for this run"
        return None if verify(self.key, "pass", peer.encode(), self.proof) else "the invite was proved for another peer"

    def lapse(self, revoked: Mapping[str, int], now: float) -> str | None:
        if self.issued <= revoked.get(self.name, -1):
            return f"the founder has revoked the invite of {self.name}"
        if self.expires is not None and now * 1000 > self.expires:
            return f"the invite of {self.name} has expired: ask the founder for a new one"
        return None


class Invite(msgspec.Struct, frozen=True, array_like=True):
    """An invite admits any number of peers under one name, until it expires or that name is revoked."""

    founder: bytes
    nonce: bytes
    name: str
    issued: int
    expires: int | None
    secret: bytes
    endorsement: bytes

    @classmethod
    def issue(cls, founder: Key, nonce: bytes, name: str, issued: int, expires: int | None, secret: bytes) -> Self:
        endorsement = founder.sign("invite", _terms(nonce, name, issued, expires, Key.from_seed(secret).public))
        return cls(founder.public, nonce, name, issued, expires, secret, endorsement)

    @classmethod
    def parse(cls, token: str) -> Self:
        try:
            packed = base64.urlsafe_b64decode(token.strip().removeprefix(_PREFIX) + "==")
            invite = msgspec.msgpack.decode(packed, type=cls)
            if invite.pass_for("").forgery(invite.founder, invite.nonce, "") is None:
                return invite
        except (ValueError, *MALFORMED):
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
        return Pass(self.name, self.issued, self.expires, key.public, self.endorsement, key.sign("pass", peer.encode()))


def _terms(nonce: bytes, name: str, issued: int, expires: int | None, key: bytes) -> bytes:
    return msgspec.msgpack.encode((nonce, name, issued, expires, key))
