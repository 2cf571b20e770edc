"""A member's lie about its history, for real peers and simulated ones alike."""

from msgspec.structs import replace

from potluck.peer.protocol import forks
from potluck.peer.protocol.history import History, Proof, Step
from potluck.peer.protocol.messages import AskEvidence, AskId, Status
from potluck.peer.protocol.signing import Key
from potluck.peer.protocol.state import NodeState

QUESTIONS = Status | AskId | AskEvidence


def forge(real: History, liar: Key) -> History:
    """A hundred steps of a million samples each. They name all the members, and only the liar's own proofs hold."""
    history = real.copy()
    for _ in range(100):
        head, step = history.head, history.step + 1
        own = Proof.by(liar, step, head.id, head.record.epoch, 2**60)
        members = tuple(
            replace(m, proof=own if m.peer == liar.peer_id else m.proof and replace(m.proof, step=step))
            for m in head.record.members
        )
        record = replace(head.record, step=step, parent=head.id, leader=liar.peer_id, members=members)
        history.append(Step.open(liar.sign_value(replace(record, total_samples=record.total_samples + 10**6))))
    return history


def boast(state: NodeState) -> Status:
    """Makes its hearer come and look."""
    return Status(state.profile, state.history.step + 100, "f" * 64, current=True, process=state.config.process)


def lie(forged: History, question: QUESTIONS, honest: object) -> object:
    match question:
        case AskId(step):
            return forged.id_at(step)
        case AskEvidence(shared):
            return forks.Witness(forged, 0).evidence(shared, (), "")
    assert isinstance(honest, Status)
    return replace(honest, step=forged.step, head=forged.head.id)
