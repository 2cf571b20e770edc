"""Whether two peers that greet each other belong together."""

import contextlib
from dataclasses import dataclass

from potluck.peer.errors import DamagedError, UsageError
from potluck.peer.protocol.invites import Invite, Pass
from potluck.peer.protocol.manifest import PROTOCOL_VERSION, Run
from potluck.peer.protocol.messages import Hello
from potluck.peer.protocol.signing import Signed


@dataclass
class Credentials:
    """Credentials say what a peer shows in a greeting, and why it refuses another's."""

    me: str
    invite: Invite | None
    run: Run | None
    version: str  # of Potluck
    nickname: str | None = None
    _revocation: str | None = None

    @property
    def run_id(self) -> str | None:
        return self.run.id if self.run else self.invite.run_id if self.invite else None

    def hello(self, addresses: tuple[str, ...], now: float) -> Hello:
        ticket = self.invite.pass_for(self.me) if self.invite else None
        return Hello(
            PROTOCOL_VERSION,
            self.version,
            run=self.run_id,
            ticket=ticket,
            addresses=addresses,
            time=now,
            nickname=self.nickname,
        )

    def objection_to_guest(self, peer: str, hello: Hello, now: float) -> str | None:
        """Why a caller is refused, in words for the caller."""
        if hello.protocol != PROTOCOL_VERSION:
            return f"the run speaks protocol {PROTOCOL_VERSION}, not {hello.protocol}: install Potluck {self.version}"
        if hello.run not in (None, self.run_id):
            return "it is in another run than this peer's invite or output_dir is for: use its invite and a new folder"
        if hello.ticket is None:
            public = self.run.public if self.run else hello.run is not None  # a new relay has yet to hear which
            return None if public else "the run is private: pass --invite, from the line that its founder printed"
        founder, nonce = self._founding
        return hello.ticket.forgery(founder, nonce, peer) or self.lapse_of(hello.ticket, now)

    def objection_to_host(self, peer: str, hello: Hello, now: float) -> str | None:
        # Until it has the manifest, a newcomer cannot know whether its host needs an invite.
        if self.run_id is None or (self.run is None and hello.ticket is None and hello.run == self.run_id):
            return None
        return self.objection_to_guest(peer, hello, now)

    def refusing(self, peer: str, hello: Hello, refusal: str) -> Hello:
        ticket, run = hello.ticket, self.run
        revoked = run and ticket and not ticket.forgery(*self._founding, peer) and ticket.lapse(run.manifest.revoked, 0)
        return Hello(PROTOCOL_VERSION, self.version, refusal, run.signed if run and revoked else None)

    def hear_of_revocation(self, manifest: Signed) -> None:
        with contextlib.suppress(UsageError, DamagedError):
            if self.invite and (run := Run.open(manifest)).id == self.run_id:
                self._revocation = self._revocation or self.invite.pass_for(self.me).lapse(run.manifest.revoked, 0)

    def own_lapse(self, now: float) -> str | None:
        """Only the founder's word, or our own clock, ends our invite."""
        return self._revocation or self.lapse_of(self.invite.pass_for(self.me) if self.invite else None, now)

    def lapse_of(self, ticket: Pass | None, now: float) -> str | None:
        return ticket.lapse(self.run.manifest.revoked if self.run else {}, now) if ticket else None

    @property
    def _founding(self) -> tuple[bytes, bytes]:
        if self.run:
            return self.run.signed.key, self.run.manifest.nonce
        assert self.invite is not None
        return self.invite.founder, self.invite.nonce
