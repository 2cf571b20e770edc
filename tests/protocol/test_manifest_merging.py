"""No change by the founder is lost, in whatever order its copies sign and their manifests meet."""

from functools import reduce

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from potluck.peer.errors import DamagedError
from potluck.peer.protocol.history import Step
from potluck.peer.protocol.manifest import SHARED_DATA, Amendment, FileSpec, Rollback, Run
from potluck.peer.protocol.signing import Signed, digest
from potluck.testing.runs import KEYS, A, make_step, member

from support.amending import founded
from support.released import STORED

FOUNDER, RUN = KEYS[0], founded()


def amending(run, step=0, lengthens=False, **values):
    return {"amendments": (*run.manifest.amendments, Amendment(step, values, lengthens))}


def revoking(run, name, until):
    return {"revoked": run.manifest.revoked | {name: max(until, run.manifest.revoked.get(name, 0))}}


def rolling_back(run, id):
    return {"rollbacks": (*run.manifest.rollbacks, Rollback(1, id, {}))}


def sharing(run, number, text):
    files = {f"data-{number}-training-{n}": FileSpec(1, digest(text.encode())) for n in range(len(text))}
    described = amending(run, dataset=SHARED_DATA, data_revision=number, data_digest=text)
    return described | {"files": run.manifest.files | files}


def as_released(run, **changes):
    """0.1.0 gave its changes no order."""
    manifest = replace(run.manifest, revision=run.manifest.revision + 1, **changes)
    lists = {name: [replace(each, order=0) for each in getattr(manifest, name)] for name in ("amendments", "rollbacks")}
    return Run.open(FOUNDER.sign_value(replace(manifest, **lists)))


@st.composite
def changes(draw, run, number):
    small = st.integers(1, 3)
    match draw(st.integers(0, 5)):
        case 0:
            return revoking(run, draw(st.sampled_from("ab")), draw(small))
        case 1:
            return rolling_back(run, digest(bytes(draw(small))))
        case 2:
            return sharing(run, number, "x" * draw(small))
        case 3:
            return amending(run, draw(small), draw(st.booleans()), total_steps=300 * draw(small))
        case 4:
            return amending(run, **draw(st.sampled_from([{"total_steps": None}, {"lr_scheduler_type": "cosine"}])))
    return amending(run, draw(small), learning_rate=draw(small) / 1000)


@st.composite
def signed_runs(draw):
    """Copies of the founder sign on top of anything that there has been, first with 0.1.0 and then with any clock."""
    runs = [RUN]
    for _ in range(draw(st.integers(0, 4))):
        run = draw(st.sampled_from(runs))
        runs.append(as_released(run, **draw(changes(run, run.manifest.revision + 1))))
    for number in range(100, 100 + draw(st.integers(1, 6))):
        run = draw(st.sampled_from(runs)).merged(draw(st.sampled_from(runs)))
        runs.append(run.revised(FOUNDER, draw(st.integers(0, 9)), **draw(changes(run, number))))
        assert (runs[-1].amends(run), runs[-1].signed.beside) == (True, ())
    return runs


def contents(run):
    return run.version, run.manifest, run.terms


@settings(max_examples=50, deadline=None)
@given(signed_runs(), st.data())
def test_merging_is_commutative_associative_and_idempotent_and_loses_nothing(runs, data):
    whole = reduce(Run.merged, runs)
    shuffled = data.draw(st.permutations(runs))
    cut = data.draw(st.integers(1, len(runs) - 1))
    left, right = (Run.open(reduce(Run.merged, side).signed) for side in (shuffled[:cut], shuffled[cut:]))
    for merged in (left.merged(right), right.merged(left)):
        assert contents(merged) == contents(whole) == contents(Run.open(merged.signed))
        assert merged.merged(left) is merged.merged(merged) is merged
    for side, other in ((left, right), (right, left)):
        assert (side.merged(other) is side) == (side.version == whole.version) != (side.version < whole.version)
    for manifest in (run.manifest for run in runs):
        assert all(each in whole.manifest.amendments for each in manifest.amendments)
        assert all(each in whole.manifest.rollbacks for each in manifest.rollbacks)
        assert all(whole.manifest.revoked[name] >= until for name, until in manifest.revoked.items())
    if (latest := whole.at(9).settings).get("dataset"):
        files = [spec for name, spec in whole.manifest.files.items() if f"-{latest['data_revision']}-" in name]
        assert files == [FileSpec(1, digest(latest["data_digest"].encode()))] * len(latest["data_digest"])


def test_the_later_change_wins_and_a_slow_clock_still_comes_after_what_it_has_seen():
    early, late = (RUN.revised(FOUNDER, now, **amending(RUN, target_batch_size=now)) for now in (50, 60))
    both = late.merged(early)
    assert both.at(1).rules.target_batch_size == 60
    assert (
        both.revised(FOUNDER, 5, **amending(both, target_batch_size=70)).merged(late).at(1).rules.target_batch_size
        == 70
    )


def test_a_founder_that_lengthens_the_run_while_cut_off_does_not_shorten_it():
    longest = RUN.revised(FOUNDER, 50, **amending(RUN, total_steps=900))
    restored = RUN.revised(FOUNDER, 60, **amending(RUN, lengthens=True, total_steps=300))
    assert (restored.total_steps, (both := restored.merged(longest)).total_steps) == (300, 900)
    assert both.revised(FOUNDER, 70, **amending(both, total_steps=250)).total_steps == 250


def test_of_two_rollbacks_the_later_holds_and_the_steps_since_are_not_undone_again():
    checkpoints = [make_step(member(A, samples)) for samples in (1, 2)]
    runs = [RUN.revised(FOUNDER, 50 + n, **rolling_back(RUN, each.id)) for n, each in enumerate(checkpoints)]
    since = [
        Step.open(FOUNDER.sign_value(replace(make_step(member(A, 1), after=each).record, epoch=run.epoch)))
        for run, each in zip(runs, checkpoints, strict=True)
    ]
    both = runs[1].merged(runs[0])
    assert [both.accepts(step) for step in (*checkpoints, *since)] == [False, True, False, True]
    assert [both.rollbacks_by(epoch) for epoch in (0, both.epoch)] == [0, 2]


def test_a_released_manifest_keeps_its_bytes_and_merges_with_a_fork_of_it():
    stored = (STORED / "aux/founder/manifest.json").read_bytes()
    run = Run.open(msgspec.json.decode(stored, type=Signed))
    assert msgspec.json.encode(run.signed) == stored
    founder = type(FOUNDER).from_file_contents((STORED / "aux/founder/founder.key").read_bytes())
    fork = Run.open(founder.sign_value(replace(run.manifest, revoked={"ada": 7})))
    assert Run.open(fork.merged(run).signed).manifest.revoked.keys() == {"ada", "bob"}


def test_nobody_else_can_add_to_a_manifest_or_a_record():
    revoked = RUN.revised(FOUNDER, **revoking(RUN, "ada", 5))
    other_run = FOUNDER.sign_value(replace(revoked.manifest, nonce=b"another"))
    assert RUN.merged(Run.open(other_run)) is RUN
    for added in (KEYS[1].sign_value(revoked.manifest), other_run):
        with pytest.raises(DamagedError):
            Run.open(Signed.together(RUN.signed, added))
    assert Run.open(Signed.together(RUN.signed, *[revoked.signed] * 100)).signed == revoked.signed
    with pytest.raises(DamagedError):
        Step.open(Signed.together(*[make_step(member(A)).signed] * 2))
