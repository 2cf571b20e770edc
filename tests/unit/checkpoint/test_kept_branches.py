"""What a peer's folder keeps of the branches that it gives up, and of the manifests that it is told of."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from potluck import TrainingPeerArguments, UsageError
from potluck.peer.admin.checkpoints import Checkpoints
from potluck.peer.checkpoint.archive import FORMAT_VERSION, Index, write_archive
from potluck.peer.checkpoint.folder import Folder
from potluck.peer.checkpoint.forks import Forks, name_of
from potluck.peer.errors import PotluckError
from potluck.peer.telemetry.events import Events
from potluck.testing.runs import HASH, KEYS, A, B, make_run
from potluck.testing.swarm import read_lines

from support.branching import FOUNDING, grown

RUN, TRUNK = make_run(), grown(FOUNDING, 20)
WINNER = grown(TRUNK, 2, 9)


@pytest.fixture
def folder(tmp_path):
    return Folder(TrainingPeerArguments(output_dir=tmp_path))


def write(path, history, owner=A):
    write_archive(path, Index(FORMAT_VERSION, history.step, HASH, RUN.signed, history.save(), owner, {}, {}), [])
    return path


def path_of(folder, history):
    return folder.forks / f"step-{name_of(history)}.zip"


def give_up(folder, history, adopted=WINNER, most_files=99):
    def save(path, _):
        if len(list(folder.forks.glob("*"))) >= most_files:
            raise PotluckError("the disk is full")
        write(path, history)

    write(folder.journal.download, adopted, None)
    events = Events(folder.events)
    Forks(folder, A, events, is_founder=True).give_up(RUN, history, save)
    events.close()
    return read_lines(folder.events)[-1]


def holds(folder, *histories):
    return set(folder.forks.iterdir()) == {path_of(folder, history) for history in histories}


def test_the_branches_with_the_most_work_of_their_own_stay(folder):
    early = grown(FOUNDING, 15, 2)  # at the lowest step
    large, middling, small = (grown(TRUNK, 3, samples) for samples in (5, 4, 3))
    for history in (small, early, middling, large):
        assert f"potluck rollback {name_of(history)} " in give_up(folder, history)["message"]
    assert give_up(folder, grown(WINNER, 1), grown(WINNER, 9, 2))["path"] is None
    assert holds(folder, early, large, middling)

    give_up(folder, longer := grown(large, 1))
    assert holds(folder, early, longer, middling)
    assert "gives up no step" in give_up(folder, TRUNK, adopted=middling)["message"]
    assert holds(folder, early, longer)


def test_only_a_peers_own_backups_are_deleted(folder):
    sent, renamed = write(path_of(folder, TRUNK), TRUNK, owner=B), write(folder.forks / "step-0-mine.zip", FOUNDING)
    (damaged := folder.forks / "step-3-0123abcd.zip").write_text("notes")
    (folder.forks / "step-4-0123abcd.zip.partial").touch()
    write(path_of(folder, FOUNDING), FOUNDING)
    give_up(folder, branch := grown(TRUNK, 1))
    assert set(folder.forks.iterdir()) == {sent, renamed, damaged, path_of(folder, branch)}


def test_on_a_full_disk_only_what_would_go_anyway_makes_room(folder):
    branches = [grown(TRUNK, 1, samples) for samples in range(1, 6)]
    for history in branches[:4]:
        give_up(folder, history, most_files=3)
    assert holds(folder, *branches[1:4])
    with pytest.raises(PotluckError, match="disk is full"):
        give_up(folder, branches[4], most_files=2)
    assert holds(folder, *branches[2:4])


def test_checkpoints_of_one_step_are_told_apart(folder):
    one, other, far = grown(TRUNK, 2, 2), grown(TRUNK, 2, 3), grown(TRUNK, 9, 4)
    for history in (one, other, far):
        write(path_of(folder, history), history)

    def choose(choice):
        return Checkpoints(folder, RUN, WINNER).choose(choice, backup_is_named=False).history.head.id

    assert [choose(each) for each in ("29", name_of(one), str(path_of(folder, other)))] == [
        history.head.id for history in (far, one, other)
    ]
    with pytest.raises(UsageError, match=rf"more than one .* {name_of(far)} \(36 samples after step 20\)"):
        choose("22")
    write(folder.backup, WINNER)
    assert choose("22") == WINNER.head.id
    with pytest.raises(UsageError, match=r"cannot read typo\.zip"):
        choose("typo.zip")


def test_manifests_that_are_kept_at_once_are_all_merged(folder):
    signed = [RUN.revised(KEYS[0], revoked={name: 1}).signed for name in "abcdef"]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(folder.keep_manifest, signed))
    assert folder.kept_run().manifest.revoked.keys() == set("abcdef")
