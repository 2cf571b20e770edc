"""Runs and histories built by hand, for tests of the protocol's decisions."""

from typing import Any

from msgspec.structs import replace

from potluck import CollaborativeArguments
from potluck.peer.protocol import spans
from potluck.peer.protocol.history import Member, Proof, Record, Step, Work
from potluck.peer.protocol.manifest import Manifest, ModelSpec, OptimizerSpec, Run
from potluck.peer.protocol.signing import Key

KEYS = sorted((Key.from_seed(bytes([number]) * 32) for number in range(5)), key=lambda key: key.peer_id)
A, B, C, D, E = (key.peer_id for key in KEYS)
HASH = "0" * 64


def make_run(public: bool = False, **rules: Any) -> Run:
    settings = CollaborativeArguments(**{"target_batch_size": 10, **rules}).resolved().shared() | {"public": public}
    return Run.open(
        KEYS[0].sign_value(Manifest(1, b"nonce", 0, settings, ModelSpec((), (), HASH), OptimizerSpec("SGD", ()), {}))
    )


def member(peer: str, samples: int = 0, **more: Any) -> Member:
    work = Work(1, samples, samples, None, (), 1, 1.0) if samples else None
    return Member(peer, **{"trains": True, "dialable": True, "work": work, **more})


def make_step(*members: Member, after: Step | None = None) -> Step:
    step, parent, total = (after.record.step + 1, after.id, after.record.total_samples) if after else (0, HASH, 0)
    keys = {key.peer_id: key for key in KEYS}
    members = tuple(replace(m, proof=Proof.by(keys[m.peer], step, parent)) if m.work else m for m in members)
    total += sum(member.work.samples for member in members if member.work)
    return Step.open(KEYS[0].sign_value(Record(step, parent, A, members, HASH, 1.0, total, spans.EVERYTHING)))
