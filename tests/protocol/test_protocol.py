import math

import pytest
from hivemind.dht.validation import DHTRecord
from hypothesis import given
from hypothesis import strategies as st
from msgspec import msgpack
from msgspec.structs import replace

from potluck import CollaborativeArguments, UpdateArguments, UsageError
from potluck.peer.auth.admission import Credentials
from potluck.peer.errors import DamagedError
from potluck.peer.network.dht import OwnerValidator
from potluck.peer.protocol import spans
from potluck.peer.protocol.election import elect
from potluck.peer.protocol.history import History, Step
from potluck.peer.protocol.invites import Invite
from potluck.peer.protocol.learning_rate import lr_factor
from potluck.peer.protocol.messages import Profile, Status
from potluck.peer.protocol.pacing import refresh_delay
from potluck.testing.runs import KEYS, A, B, C, D, make_run, make_step, member


@given(st.sets(st.integers(0, 40)), st.sets(st.integers(0, 40)), st.integers(0, 50))
def test_spans_behave_as_sets(first, second, count):
    a, b = spans.of(first), spans.of(second)
    assert spans.union(a, b) == spans.of(first | second)
    assert spans.without(a, b) == spans.of(first - second)
    assert spans.common(a, b) == spans.of(first & second)
    assert list(spans.positions(spans.first(a, count))) == sorted(first)[:count]


def grown(history, steps, *members):
    history = History.restore(history.save())
    for _ in range(steps):
        history.append(make_step(*members, after=history.head))
    return history


def test_a_history_takes_only_signed_records_that_follow_it():
    history = grown(History.starting_with(make_step(member(A))), 80, member(A, 1))
    assert History.restore(history.save()).id_at(2) == history.id_at(2) is not None
    with pytest.raises(DamagedError, match="does not follow"):
        history.append(history.head)
    with pytest.raises(DamagedError, match="false signature"):
        Step.open(replace(history.head.signed, payload=history.head.signed.payload.replace("80", "81")))
    with pytest.raises(DamagedError, match="not signed by its leader"):
        Step.open(KEYS[1].sign_value(history.head.record))
    with pytest.raises(DamagedError, match="chain"):
        History.restore(replace(history.save(), recent=history.save().recent[::2]))


def test_elections():
    head = make_step(member(A), member(B), member(C, dialable=False), member(D, dialable=False))

    def status(leader=None, dialable=True, trains=True):
        return Status(Profile(trains, dialable, False, 1), 0, head.id, True, leader)

    assert elect(head, B, {A: status(), B: status()}) == A
    assert elect(head, A, {A: status(), B: status(leader=B)}) == B, "one that already leads keeps the round"
    assert elect(head, B, {B: status(), C: status(leader=A, dialable=False)}) is None, "C can still reach A"
    assert elect(head, C, {C: status(dialable=False)}) is None, "D may be waiting too"
    head = make_step(member(A), member(C, dialable=False))
    assert elect(head, C, {C: status(dialable=False)}) == C


def test_only_the_founders_invite_admits_and_only_the_peer_that_proved_it():
    run = make_run()
    invite = Invite.parse(Invite.issue(KEYS[0], b"nonce", "guest", 0, 100_000, b"s" * 32).token)
    host, hello = Credentials(A, invite, run, "1.2.3"), Credentials(B, invite, None, "1.2.3").hello((), 0)
    assert invite.secret not in msgpack.encode(hello)
    assert host.objection_to_guest(B, hello, now=0) is None
    assert "another peer" in host.objection_to_guest(C, hello, now=0)
    assert "expired" in host.objection_to_guest(B, hello, now=101)
    assert "install Potluck 1.2.3" in host.objection_to_guest(B, replace(hello, protocol=1), now=0)
    forged = Invite.issue(KEYS[1], b"nonce", "guest", 0, None, b"s" * 32).pass_for(B)
    assert "not for this run" in host.objection_to_guest(B, replace(hello, ticket=forged), now=0)
    stranger = Credentials(B, None, None, "1.2.3").hello((), 0)
    assert "private" in host.objection_to_guest(B, stranger, now=0)
    assert Credentials(A, None, make_run(public=True), "1.2.3").objection_to_guest(B, stranger, now=0) is None
    with pytest.raises(UsageError, match="not a whole"):
        Invite.parse(invite.token[:-4])


def test_a_dht_record_is_valid_only_under_its_signers_id():
    def signed_by(key, owner):
        record = DHTRecord(b"metrics", msgpack.encode(owner), b"value", 5.0)
        return DHTRecord(record.key, record.subkey, OwnerValidator(key).sign_value(record), 5.0)

    validator, good = OwnerValidator(KEYS[2]), signed_by(KEYS[0], A)
    assert validator.validate(good)
    assert validator.strip_value(good) == b"value"
    assert not validator.validate(signed_by(KEYS[1], A))
    assert not validator.validate(DHTRecord(good.key, good.subkey, good.value, 6.0))
    assert not validator.validate(DHTRecord(good.key, good.subkey, b"value", 5.0))


@pytest.mark.parametrize(
    ("kind", "after_warmup"),
    [
        ("constant", [1, 1, 1, 1]),
        ("linear", [1, 0.75, 0.5, 0.25]),
        ("cosine", [1, 0.5 + math.sqrt(2) / 4, 0.5, 0.5 - math.sqrt(2) / 4]),
    ],
)
def test_schedules(kind, after_warmup):
    update = UpdateArguments(lr_scheduler_type=kind, warmup_steps=2, total_steps=6)
    assert [lr_factor(update, step) for step in range(1, 7)] == pytest.approx([0.5, 1, *after_warmup])


def test_the_refresh_period_follows_its_settings():
    args = CollaborativeArguments()
    assert [refresh_delay(args, left, 3) for left in (None, 0, 10, 1000)] == [3, 0.5, 5, 30]
    assert refresh_delay(args, 12, 100) == pytest.approx(10)
