"""What uploads leave on the Hub, and what its refusals say: the real client, against the stand-in."""

import json
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import HfApi, hf_hub_download
from msgspec.structs import replace
from safetensors.torch import load

from potluck import CollaborativeArguments, PotluckError, UsageError
from potluck.aux.hub.preflight import Preflight
from potluck.aux.hub.publisher import Publisher
from potluck.aux.hub.repository import LEDGER, STATE, Repository
from potluck.aux.jobs import Answer
from potluck.aux.workers import upload as worker
from potluck.peer.checkpoint import archive
from potluck.peer.checkpoint.folder import Folder
from potluck.peer.config.arguments import AuxiliaryPeerArguments
from potluck.peer.optim.digest import fingerprint
from potluck.peer.optim.saving import NonFiniteError
from potluck.peer.protocol.history import History
from potluck.peer.protocol.manifest import Rollback, Run, TensorSpec
from potluck.peer.storage.hub import BusyError, asking, publish_invite
from potluck.peer.telemetry.events import Events
from potluck.testing.runs import HASH, KEYS, A, make_run, make_step, member

from support.hub_stand_in import FULL, sha256

REPO, MODEL = "lab/run", "model.safetensors"
SIZE = 2**14


class Uploader:
    """Makes steps by hand, and uploads them as the auxiliary peer's job does."""

    def __init__(self, hub, root):
        self.hub, self.stage, self.pauses = hub, root / "stage", []
        self.run, self.history, self.epoch = make_run(), History.starting_with(make_step(member(A))), 0
        self.scale, self.saved = 1.0, {}

    def step(self, loss=2.0, scale=1.0):
        trainer = member(A, 1)
        step = make_step(replace(trainer, work=replace(trainer.work, loss=loss)), after=self.history.head)
        self.history.append(type(step).open(KEYS[0].sign_value(replace(step.record, epoch=self.epoch))))
        self.scale, self.saved[self.history.step] = scale, self.history.save()
        return self

    def amend(self, **changes):
        self.run = Run.open(
            KEYS[0].sign_value(replace(self.run.manifest, revision=self.run.manifest.revision + 1, **changes))
        )
        return self

    def roll_back(self, step):
        self.history, self.epoch, self.scale = History.restore(self.saved[step]), 1, 1.0
        return self.amend(rollbacks=(Rollback(step, self.history.head.id, {}),))

    def upload(self, keep=2, public=False, stated=True):
        shutil.rmtree(self.stage, ignore_errors=True)
        weights = torch.full((SIZE,), self.scale)
        weights[:2] = torch.tensor([self.history.step, self.history.head.record.epoch])
        shard = weights.view(torch.uint8)
        index = archive.Index(
            archive.FORMAT_VERSION, self.history.step, HASH, self.run.signed, self.history.save(), None, {}, {}
        )
        index.tensors = {"weights": (TensorSpec("w", (SIZE,), "float32"),)}
        index.weights = fingerprint([shard], [], exact=True, tick=lambda: None)
        archive.write_archive(self.stage / STATE, index, [("weights/00000", shard.numpy().data)])
        return worker.upload(worker.UploadOrder(REPO, public, keep, 10, str(self.stage), "", None, None, stated))

    def go(self, uploads, **settings):
        for _ in range(uploads):
            assert self.step().upload(**settings) == worker.Outcome(True)

    def kept(self):
        """The steps whose model and snapshot can both still be had."""
        stored = self.hub.stored
        whole = [c for c in self.hub.commits if STATE in c and {sha256(c[MODEL]), sha256(c[STATE])} <= stored.keys()]
        return sorted({int(load(commit[MODEL])["w"][0]) for commit in whole})


@pytest.fixture
def api(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "owner")
    HfApi().create_repo(REPO, private=True)
    return HfApi()


@pytest.fixture
def peer(hub, api, tmp_path, monkeypatch):
    peer, hub.most_in_git = Uploader(hub, tmp_path), 10**7
    monkeypatch.setattr(time, "sleep", peer.pauses.append)
    return peer


def put(api, name, data, **where):
    return api.upload_file(repo_id=REPO, path_in_repo=name, path_or_fileobj=data, **where).oid


def test_the_newest_checkpoints_are_kept_and_the_others_take_no_storage(hub, peer, tmp_path):
    peer.go(1)
    hub.quota = 3.2 * hub.used
    peer.go(6)
    assert (peer.kept(), len(hub.stored), len(hub.commits)) == ([6, 7], 4, 8)
    older = hf_hub_download(REPO, STATE, revision=f"{7:040x}", local_dir=tmp_path)
    assert archive.Archive.open(Path(older)).verified().history.step == 6
    assert len(json.loads(hub.commits[-1][LEDGER])["objects"]) < 10

    peer.amend().upload()  # the same step again pushes nothing out
    assert (peer.kept(), len(hub.stored)) == ([6, 7], 4)


def test_what_was_kept_by_keep_all_uploads_stays_without_it(peer):
    peer.go(1)
    peer.go(3, keep=None)
    assert peer.kept() == [1, 2, 3, 4]
    peer.amend().upload(keep=1)  # with the very model file of step 4
    peer.go(2, keep=1)
    assert peer.kept() == [1, 2, 3, 4, 6]


@pytest.mark.parametrize(("keep", "kept", "lowered"), [(4, [3, 4, 5, 6], [7]), (None, [*range(1, 7)], [*range(1, 8)])])
def test_a_peer_on_defaults_keeps_to_the_repositorys_limit(peer, keep, kept, lowered):
    peer.go(4, keep=keep)
    assert peer.upload(stated=False).there  # a recovery, which finds its own step there
    assert peer.kept() == [1, 2, 3, 4]
    peer.go(2, stated=False)
    assert peer.kept() == kept
    peer.go(1, keep=1)
    assert peer.kept() == lowered


def publisher_of(root, ended=False, **settings):
    """Its replica is in doubt."""

    def save_copy(_):
        raise NonFiniteError("the weights may be ruined")

    args = AuxiliaryPeerArguments(repo_url=REPO, output_dir=root, **settings)
    folder, history = Folder(args), History.starting_with(make_step(member(A)))
    session = SimpleNamespace(
        replica=SimpleNamespace(run=make_run(), history=history, weights=True, in_doubt=True, save_copy=save_copy),
        bootstrap=SimpleNamespace(folder=folder, events=Events(folder.events), collab_args=CollaborativeArguments()),
        engine=SimpleNamespace(ended=ended),
        reporter=SimpleNamespace(status=SimpleNamespace(held_out=None)),
    )
    return Publisher(args, None, session)


def test_only_a_stated_limit_overrules_the_repositorys(tmp_path):
    settings = [{}, {"save_total_limit": 2}, {"keep_all_uploads": True}]
    assert [publisher_of(tmp_path, **each)._order().keep_is_stated for each in settings] == [False, True, True]


@pytest.mark.parametrize(("ended", "remedy"), [(True, "--detect_divergence false"), (False, "a later step")])
def test_a_last_step_in_doubt_is_given_a_remedy_that_works(tmp_path, ended, remedy):
    with pytest.raises(PotluckError, match=remedy):
        publisher_of(tmp_path, ended).finish()


def test_the_users_files_and_refs_keep_what_they_hold(hub, api, peer):
    def model():
        return hub.commits[-1][MODEL]

    put(api, "own.zip", b"older")
    put(api, "own.zip", b"newer")
    peer.go(1, keep=1)
    api.create_tag(REPO, tag="v1")
    peer.go(1, keep=1)
    api.create_branch(REPO, branch="side")
    put(api, "notes.txt", b"a branch", revision="side")
    peer.go(1, keep=1)
    put(api, "notes.txt", b"a pull request", create_pr=True)
    peer.go(1, keep=1)
    put(api, "best.safetensors", copied := model())
    put(api, "best.safetensors", b"now only in the history")
    peer.go(1, keep=1)
    put(api, MODEL, aside := model(), revision="side")
    put(api, MODEL, b"now only in the branch's history", revision="side")
    peer.go(1, keep=1)
    put(api, "README.md", b"An edit of the card keeps nothing.")
    refs = dict(hub.refs)
    peer.go(2, keep=1)
    assert (peer.kept(), hub.refs) == ([1, 2, 3, 8], refs)
    others = {b"older", b"newer", copied, aside, b"now only in the history", b"now only in the branch's history"}
    assert others <= set(hub.stored.values())
    assert len(hub.stored) == 2 * 4 + len(others)

    api.delete_tag(REPO, tag="v1")
    peer.go(1, keep=1)
    assert peer.kept() == [2, 3, 9]


def test_a_tag_made_during_the_search_stops_the_deletion(hub, peer):
    peer.go(1, keep=1)
    hub.faults["/commits/"] = [lambda: hub.refs.update({"refs/tags/late": f"{2:040x}"})]
    assert "changed while" in peer.step().upload(keep=1).pruning.failure
    peer.go(1, keep=1)
    assert peer.kept() == [1, 3]


@pytest.mark.parametrize("ledger", [None, b"[damaged"])
def test_checkpoints_that_no_ledger_names_stay_even_if_ours_share_their_files(hub, peer, ledger):
    peer.go(2)
    hub.commits = [{name: data for name, data in commit.items() if name != LEDGER} for commit in hub.commits]
    hub.commits[-1] |= {LEDGER: ledger} if ledger else {}
    peer.amend().upload(keep=1)
    peer.go(2, keep=1)
    assert (peer.kept(), len(hub.stored)) == ([1, 2, 4], 6)


def test_a_failed_upload_deletes_nothing_and_its_own_files_go_later(hub, peer):
    peer.go(1, keep=1)
    for _ in range(2):
        hub.troubles = [503] * worker.ATTEMPTS
        with pytest.raises(PotluckError, match='the Hub answers 503, saying "Not now"'):
            peer.step().upload(keep=1)
        assert (peer.kept(), len(hub.stored)) == ([1], 4)
    hub.troubles = [503]  # the second attempt finds its files there, and they are still ours
    peer.go(2, keep=1)
    assert (peer.kept(), len(hub.stored)) == ([5], 2)


def test_a_failed_deletion_is_made_up_for_even_on_another_machine_and_with_a_full_quota(hub, peer):
    peer.go(2)
    hub.quota = 1.6 * hub.used
    hub.faults["/lfs-files/batch"] = [(500, "Broken")] * 2
    outcome = peer.step().upload()
    assert outcome.there
    assert 'cannot delete from lab/run: the Hub answers 500, saying "Broken"' in outcome.pruning.failure
    assert peer.upload().pruning.failure
    assert peer.kept() == [1, 2, 3]
    peer.stage.with_suffix(".json").unlink()
    peer.go(1)
    assert peer.kept() == [3, 4]


def test_uploads_go_on_with_a_token_that_may_not_list_large_files(hub, peer):
    hub.faults["/lfs-files"] = [(403, "Forbidden")] * 6
    for _ in range(2):
        assert "Forbidden" in peer.step().upload(keep=1).pruning.failure
    peer.go(2, keep=1)
    assert peer.kept() == [1, 2, 4]


@pytest.mark.parametrize("ruin", [{"loss": 9.0}, {"loss": None, "scale": 3e3}])
def test_ruined_checkpoints_do_not_push_out_the_good_ones(peer, ruin):
    peer.go(3)
    peer.step(**ruin | {"loss": 2.0} if "scale" in ruin else ruin).upload()  # whose loss may not show it yet
    for _ in range(3):
        for _ in range(8 if "scale" in ruin else 1):
            peer.step(**ruin)
        peer.upload()
    assert peer.kept()[:2] == [2, 3]
    assert len(peer.kept()) == 4

    peer.roll_back(3).upload()
    assert peer.kept()[:2] == [2, 3]
    peer.go(2)
    assert (peer.kept(), len(peer.hub.stored)) == ([4, 5], 4)


def test_a_loss_that_creeps_up_keeps_the_checkpoint_from_before(peer):
    for loss in (2.0, 2.3, 2.6, 2.9, 3.2):
        for _ in range(8):
            peer.step(loss)
        peer.upload(keep=1)
    assert peer.kept() == [16, 40]


def test_a_full_quota_is_quoted_and_a_lower_limit_makes_room(hub, peer):
    peer.go(2)
    hub.quota = 1.1 * hub.used
    with pytest.raises(UsageError) as refusal:
        peer.step().upload()
    remedy = "free or enlarge the account's storage, or lower save_total_limit"
    assert Answer.of(refusal.value).failure == f'repo_url: the Hub refuses lab/run (403), saying "{FULL}": {remedy}'
    assert (peer.kept(), peer.pauses) == ([1, 2], [])
    peer.go(1, keep=1)
    assert peer.kept() == [4]


@pytest.mark.parametrize(
    ("fault", "kind", "blames_the_token"),
    [
        ((400, FULL), UsageError, False),
        ((403, FULL), UsageError, False),
        ((403, "Access to this resource is disabled."), UsageError, False),
        ((404, "Revision not found", {"X-Error-Code": "RevisionNotFound"}), UsageError, False),
        ((403, "You must use a write token to upload to a repository."), UsageError, True),
        ((403, "Your request awaits a review.", {"X-Error-Code": "GatedRepo"}), UsageError, True),
        ((401, "Invalid credentials in Authorization header"), UsageError, True),
        ((400, "Invalid metadata in README.md"), PotluckError, False),
    ],
)
def test_an_error_quotes_the_hub(hub, api, tmp_path, fault, kind, blames_the_token):
    for part, call in [
        ("/api/", lambda: api.model_info(REPO)),
        ("/resolve/", lambda: hf_hub_download(REPO, "file", cache_dir=tmp_path)),  # which wraps some errors
    ]:
        hub.faults = {part: [fault] * 3}
        with pytest.raises(kind) as error, asking("dataset", REPO, "read"):
            call()
        assert f'saying "{fault[1]}"' in str(error.value)
        assert ("hf auth login" in str(error.value)) == blames_the_token
        assert isinstance(error.value, UsageError) == (kind is UsageError)


@pytest.mark.parametrize(
    ("status", "headers", "pause"),
    [
        (429, {"RateLimit": '"api";r=0;t=287'}, 288),
        (429, {"RateLimit": '"api";r=0;t=20', "Retry-After": "40"}, 40),
        (429, {"RateLimit": '"api";r=400;t=287'}, 0.5),
        (503, {"Retry-After": "7"}, 7),
        (429, {"RateLimit": "soon", "Retry-After": "-1"}, 0.5),
    ],
)
def test_a_retry_waits_as_long_as_the_hub_asks(hub, peer, status, headers, pause):
    hub.faults["/commit/"] = [(status, "Slow down", headers)]
    peer.go(1)
    assert peer.pauses == [pause]


def test_a_long_wait_is_bounded_and_left_to_the_peer(hub, peer):
    hub.faults["/commit/"] = [(429, "Too many commits", {"RateLimit": '"api";r=0;t=999999'})]
    with pytest.raises(BusyError, match='"Too many commits": try again in 3600 s') as error:
        peer.step().upload()
    assert (Answer.of(error.value).wait, peer.pauses) == (3600, [])


def test_nothing_goes_to_a_public_repository_without_public_repo(hub, peer, tmp_path):
    refusal = "lab/run is public: make it private, or pass --public_repo"
    peer.go(1)
    hub.faults["/blobs/"] = [lambda: setattr(hub, "private", False)]  # in the middle of a transfer
    for _ in range(2):
        with pytest.raises(UsageError, match=refusal):
            peer.step().upload()
    assert (len(hub.commits), len(hub.stored)) == (2, 4)
    with pytest.raises(UsageError, match=refusal):
        Preflight(AuxiliaryPeerArguments(repo_url=REPO, output_dir=str(tmp_path))).check_writable()
    Repository(REPO, 10, public=True).make_writable()
    peer.go(1, public=True)
    assert (peer.kept(), len(hub.stored)) == ([1, 4], 4)


@pytest.mark.parametrize(
    ("private", "gated", "fault"),
    [
        (False, False, "is open to everyone"),
        (False, "auto", "admits anyone"),
        (False, "manual", None),
        (True, "auto", None),
    ],
)
def test_an_invite_goes_only_where_somebody_decides_who_gets_it(hub, api, private, gated, fault):
    hub.private, hub.gated = private, gated
    if fault:
        with pytest.raises(UsageError, match=f"{fault}; make it private, or gated with manual review$"):
            publish_invite(REPO, "secret")
        assert hub.commits == [{}]
    else:
        publish_invite(REPO, "secret")
        assert hub.commits[-1] == {"potluck-invite": b"secret"}
        hub.private, hub.gated = False, "auto"
        with pytest.raises(UsageError, match="potluck revoke guest"):
            publish_invite(REPO, "secret")


def test_an_upload_keeps_a_change_that_only_the_repository_has(hub, peer):
    founded = peer.run
    peer.amend(revoked={"ada": 1}).go(1)
    peer.run = founded  # a restored copy
    peer.amend(revoked={"bob": 1}).go(1)
    repository = Repository(REPO, 10, public=False)
    run, history = repository.checkpoint(repository.latest())
    assert (run.manifest.revoked.keys(), history.step) == ({"ada", "bob"}, 2)
