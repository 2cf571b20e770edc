"""Every decoder that we wrote gives a value or its own refusal, whatever the bytes. test_codecs.py has the codecs."""

import contextlib
import json

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from potluck.peer.checkpoint.archive import Archive, Index, write_archive
from potluck.peer.checkpoint.journal import Journal
from potluck.peer.compression.merging import Weights
from potluck.peer.compression.scheme import Extras, Scheme
from potluck.peer.config import multiaddrs
from potluck.peer.errors import DamagedError, UsageError
from potluck.peer.optim import packing
from potluck.peer.protocol.history import History, Step
from potluck.peer.protocol.invites import Invite
from potluck.peer.protocol.manifest import Amendment, FileSpec, GroupSpec, ModelSpec, OptimizerSpec, Run, TensorSpec
from potluck.peer.protocol.signing import Key, Signed, verify
from potluck.peer.protocol.validation import Validator
from potluck.peer.storage.hashing import piece_hash, root_hash
from potluck.peer.storage.spool import Spool
from potluck.testing.runs import HASH, KEYS, A, B, make_run, make_step, member

from support.amending import history_of

thorough = settings(max_examples=300)
ATOMS = st.none() | st.booleans() | st.integers(-2, 2**64) | st.floats() | st.sampled_from(["", "local", "../x", HASH])
KEY_NAMES = st.sampled_from(["tensor", "dict", "tuple", "float", "lr"])
VALUES = st.recursive(ATOMS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEY_NAMES, inner, max_size=2))
MODEL = ModelSpec((TensorSpec("w", (8, 8), "float32"),), (TensorSpec("b", (2,), "float32"),), HASH)
MANIFEST = replace(
    make_run().manifest,
    model=MODEL,
    optimizer=OptimizerSpec("SGD", (GroupSpec((0,), {"lr": 0.1}),)),
    amendments=(Amendment(5, {"learning_rate": 0.5}),),
)
KEY = Key.from_seed(bytes(32))
RUN, STEP = Run.open(KEYS[0].sign_value(MANIFEST)), make_step(member(A, 4), member(B, 2))


def damaged(draw, data):
    data = bytearray(data)
    for place, byte in draw(st.lists(st.tuples(st.integers(0, len(data) - 1), st.integers(0, 255)), max_size=4)):
        data[place] = byte
    return bytes(data[: draw(st.none() | st.integers(0, len(data)))])


def changed(draw, value):
    """JSON with one value in it replaced."""
    if not isinstance(value, list | dict) or not value:
        return draw(VALUES)
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    value[key] = changed(draw, value[key])
    return value


def signed_after_a_change(draw, signed, purpose):
    payload = json.dumps(changed(draw, json.loads(signed.payload)))
    return Signed(payload, KEYS[0].public, KEYS[0].sign(purpose, payload.encode()))


@settings(max_examples=1000)
@given(st.data())
def test_a_manifest_that_opens_can_be_used(data):
    with contextlib.suppress(DamagedError, UsageError):
        run = Run.open(signed_after_a_change(data.draw, RUN.signed, "manifest"))
        assert 0 <= run.lr_factor(7, history_of(5, 9)) < float("inf")
        assert run.at(7).rules.batch_or(1) >= 1


@pytest.mark.parametrize("name", ["../identity.key", "/etc/passwd", ".ssh", "a/b", "a\n"])
def test_a_manifest_cannot_name_a_file_outside_the_runs_own(name):
    with pytest.raises(DamagedError, match="malformed"):
        Run.open(KEYS[0].sign_value(replace(MANIFEST, files={name: FileSpec(1, HASH)})))


@thorough
@given(st.data())
def test_records(data):
    with contextlib.suppress(DamagedError, UsageError):
        record = Step.open(signed_after_a_change(data.draw, STEP.signed, "record")).record
        validator = Validator([record], local=data.draw(st.booleans()), target=4)
        assert validator.judge(record.works, {}, 2).keys() == record.works.keys()
        assert record.loss is None or np.isfinite(record.loss)


@thorough
@given(st.data())
def test_invites_and_keys(data):
    invite = Invite.issue(KEYS[0], b"nonce", "ada", 1, None, bytes(32))
    with contextlib.suppress(DamagedError, UsageError):
        assert Invite.parse(damaged(data.draw, invite.token.encode()).decode("latin-1")).run_id == invite.run_id
    with contextlib.suppress(ValueError):
        assert (
            Key.from_file_contents(damaged(data.draw, Key.file_contents(bytes(32)))).public
            == Key.from_seed(bytes(32)).public
        )
    key = damaged(data.draw, KEYS[0].public)
    assert verify(key, "x", b"data", KEYS[0].sign("x", b"data")) == (key == KEYS[0].public)


@thorough
@given(st.data())
def test_multiaddrs(data):
    text = damaged(data.draw, f"/ip4/203.0.113.1/tcp/31337/p2p/{A}".encode()).decode("latin-1")
    assert multiaddrs.reach(text) in (0, 1, 2)
    with contextlib.suppress(ValueError):
        multiaddrs.check_peer(text)
        assert multiaddrs.tcp_endpoint(text)[1] <= 65535


@thorough
@given(st.data())
def test_extras(data):
    scheme, part = Scheme(RUN), msgspec.msgpack.encode(Extras(b"\x80", {0: np.ones(2).tobytes()}))
    with contextlib.suppress(DamagedError, UsageError):
        result = scheme.reduce(scheme.part_count - 1, [damaged(data.draw, part)], Weights([1.0])).part
        for buffer in scheme.extras_in([damaged(data.draw, result)], 1)[0].buffers.values():
            assert np.isfinite(np.frombuffer(buffer)).sum() == 2


def test_optimizer_state(tmp_path):
    path, history = tmp_path / "state.zip", History.starting_with(STEP).save()
    shapes = st.lists(st.sampled_from([0, 1, 2, 64, 2**62]), max_size=3).map(tuple)
    types = st.sampled_from(["float32", "bool", "qint8", "nn", "complex128", "bits2x4"])

    @thorough
    @given(VALUES, st.lists(st.builds(TensorSpec, st.sampled_from(["", "x"]), shapes, types), max_size=2))
    def check(description, specs):
        index = Index(2, 0, HASH, RUN.signed, history, None, {"shared": description}, {}, {"shared": tuple(specs)})
        write_archive(path, index, [("shared/00000", bytes(256))])
        with contextlib.suppress(DamagedError, UsageError):
            state = packing.read_state(Archive.open(path), "shared", torch.device("cpu"))
            assert packing.split(state, {}, "") is not None or state is None

    check()


def test_journal_entries_and_backups(tmp_path):
    step = Step.open(KEYS[0].sign_value(replace(STEP.record, result=root_hash([piece_hash(b"part")]))))
    (result := Spool.create(tmp_path)).put(0, b"part")
    Journal(tmp_path).write(step, result)
    entry, path = next(tmp_path.glob("*.step")).read_bytes(), tmp_path / "state.zip"
    index = Index(2, 0, HASH, RUN.signed, History.starting_with(step).save(), None, {}, {})
    write_archive(path, index, [("weights/0", b"weights")])
    backup = path.read_bytes()
    headers = backup.index(b"PK\x01\x02")

    @settings(max_examples=600)
    @given(st.data())
    def check(data):
        path.write_bytes(damaged(data.draw, entry))
        with contextlib.suppress(DamagedError, UsageError):
            read, result = Journal(tmp_path).unpack(path, 0, HASH)
            assert (read, list(result)) == (step, [b"part"])
        parts = (backup[:100], backup[100:headers], backup[headers:])
        which = data.draw(st.integers(0, 2))
        path.write_bytes(b"".join(damaged(data.draw, part) if n == which else part for n, part in enumerate(parts)))
        with contextlib.suppress(DamagedError, UsageError):
            archive = Archive.open(path).verified()
            assert (archive.history.head, list(archive.read_all("weights/"))) == (step, [b"weights"])

    check()


@pytest.mark.parametrize("data", [b"\x81\xa1x" + b"\x91" * 10**5 + b"\0", b"\x81\xa1\xff\0"])
def test_endless_nesting_and_broken_text_are_refused(tmp_path, data):
    (path := tmp_path / "step").write_bytes(len(data).to_bytes(4, "little") + data)
    nested = '{"x":' + "[" * 10**5
    for read in (
        lambda: Journal(tmp_path).unpack(path, 0, HASH),
        lambda: Scheme(RUN).reduce(1, [b"\x93\xc4\x01\x80\x80" + data[3:-1]], Weights([1.0])),
        lambda: Step.open(Signed(nested, KEYS[0].public, KEYS[0].sign("record", nested.encode()))),
    ):
        with pytest.raises(DamagedError, match="malformed"):
            read()
