"""Whether two peers that greet each other belong together."""

from dataclasses import dataclass

from potluck.peer.protocol.invites import Invite
from potluck.peer.protocol.manifest import PROTOCOL_VERSION, Run
from potluck.peer.protocol.messages import Hello


@dataclass
class Credentials:
    me: str
    invite: Invite | None
    run: Run | None

    @property
    def run_id(self) -> str | None:
        return self.run.id if self.run else self.invite.run_id if self.invite else None

    def hello(self, addresses: tuple[str, ...]) -> Hello:
        return Hello(PROTOCOL_VERSION, self.run_id, self.invite.pass_for(self.me) if self.invite else None, addresses)

    def objection_to_guest(self, peer: str, hello: Hello, now: float) -> str | None:
        """Why a caller is refused, in words for the caller."""
        if hello.protocol != PROTOCOL_VERSION:
            return (
                f"the run speaks protocol {PROTOCOL_VERSION} and this peer {hello.protocol}: "
                "install the version of Potluck that its founder has"
            )
        if hello.run not in (None, self.run_id):
            return "it is in another run than this peer's invite or output_dir is for: use its invite and a new folder"
        if self.run and self.run.public:
            return None
        if hello.ticket is None or self.invite is None:
            return "the run is private: pass --invite, from the line that its founder printed"
        return hello.ticket.fault(self.invite.founder, self.invite.nonce, peer, now)

    def objection_to_host(self, peer: str, hello: Hello, now: float) -> str | None:
        # A newcomer to a public run has nothing yet to check its host against.
        return self.objection_to_guest(peer, hello, now) if self.run_id else None
