"""The decisions of a state transfer: what a listing may say, who is asked for what, and when to stop."""

import random
import zipfile

import msgspec
import pytest

from potluck.peer.checkpoint.archive import FORMAT_VERSION, SHARD_BYTES, Archive, Index, write_archive
from potluck.peer.checkpoint.download import PIECE_BYTES, Download
from potluck.peer.checkpoint.snapshot import Listing, OpenSnapshot
from potluck.peer.errors import DamagedError, PotluckError
from potluck.peer.network.state_transfer.pieces import Pieces
from potluck.peer.network.state_transfer.pins import WriteBudget
from potluck.peer.network.state_transfer.shards import usable_shards
from potluck.peer.protocol.history import History
from potluck.peer.protocol.messages import Fingerprint
from potluck.peer.protocol.repairs import Repairs
from potluck.peer.storage.hashing import piece_hash, root_hash
from potluck.testing.runs import HASH, A, make_run, make_step, member

SHARDS = {"weights/00000": random.Random(0).randbytes(2 * PIECE_BYTES + 256), "shared/00000": b"moments"}


def snapshot(path, shards=SHARDS, sync="local", offset=0.0):
    digest = root_hash([piece_hash(shards["weights/00000"])])
    history = History.starting_with(make_step(member(A))).save()
    index = Index(FORMAT_VERSION, 0, digest, make_run(sync=sync).signed, history, A, {"own": 1}, {})
    index.tensors, index.weights = {"weights": (), "shared": ()}, Fingerprint(digest, (offset,) * 16, 1.0)
    write_archive(path, index, [*shards.items(), ("own/00000", b"unsent"), ("files/config.json", b"{}")])
    return OpenSnapshot(path)


def test_a_download_survives_its_process_and_ends_as_an_archive(tmp_path):
    served, path = snapshot(tmp_path / "snapshot.zip"), tmp_path / "download.zip"
    (tmp_path / "snapshot.zip").unlink()
    hashes = served.listing.index.entries
    assert list(hashes) == list(SHARDS), "a donor serves more than the shared state"

    def fetch(download, name, piece):
        place = served.places[hashes[name]][piece * PIECE_BYTES :][:PIECE_BYTES]
        download.write(name, hashes[name], piece, served.read(place.start, len(place)))

    download = Download.create(path, served.listing)
    fetch(download, "weights/00000", 2)
    download.write("shared/00000", hashes["shared/00000"], 0, b"garbled")
    assert not download.check("shared/00000", hashes["shared/00000"])

    download = Download.find(path)
    assert download.stored() == {"weights/00000": (hashes["weights/00000"], [2])}
    for name, piece in (("weights/00000", 1), ("shared/00000", 0), ("weights/00000", 0)):
        fetch(download, name, piece)
    assert all(download.check(*item) for item in hashes.items())
    for _ in range(2):  # a kill can come between this and the load
        assert not download.finish()
        assert list(Archive.open(path).verified().read_all("")) == list(SHARDS.values())
    assert zipfile.ZipFile(path).testzip() is None
    served.close()


@pytest.mark.parametrize(
    "change",
    [
        lambda sent: [
            each.update({"../../x": value}) for each, value in ((sent["sizes"], 1), (sent["index"]["entries"], HASH))
        ],
        lambda sent: sent["sizes"].update({"shared/00000": SHARD_BYTES + 1}),
        lambda sent: sent["sizes"].update({"shared/00000": 0}),
        lambda sent: sent["sizes"].pop("shared/00000"),
        lambda sent: sent["index"]["entries"].update({"weights/00000": HASH}),
        lambda sent: sent["index"].update(mixed=True),
        lambda sent: sent["index"].update(owner=A),
        lambda sent: sent["index"].update(format_version=1),
        lambda sent: sent["index"]["history"].update(recent=[]),
    ],
)
def test_a_listing_is_not_trusted(tmp_path, change):
    sent = msgspec.json.decode(snapshot(tmp_path / "snapshot.zip").listing.text)
    change(sent)
    with pytest.raises(DamagedError):
        Listing.parse(msgspec.json.encode(sent))


@pytest.mark.parametrize(("offset", "mixing", "count"), [(1e-5, True, 2), (1e-5, False, 1), (1e-3, True, 1)])
def test_shards_that_differ_are_mixed_only_if_they_are_near(tmp_path, offset, mixing, count):
    ours = snapshot(tmp_path / "ours.zip", sync="gradients").listing
    rounded = SHARDS | {"weights/00000": SHARDS["weights/00000"][::-1]}
    theirs = snapshot(tmp_path / "theirs.zip", rounded, "gradients", offset).listing
    assert len(usable_shards(ours, theirs, mixing=mixing)) == count


def play(paces, versions, liar=None, shards=6):
    """Downloads shards of 64 pieces on a virtual clock. Returns the seconds, the pieces sent, and who was caught."""
    names = [str(number) for number in range(shards)]
    pieces, caught, sent = Pieces(dict.fromkeys(names, 64 * PIECE_BYTES), {}), [], 0
    for donor, version in zip(paces, versions, strict=True):
        pieces.add(donor, dict.fromkeys(names, version))
    under_way, disk = {}, {name: {} for name in names}
    for tick in range(10_000):
        now = tick / 20
        for donor, pace in paces.items():
            if (request := under_way.get(donor)) and now >= request.at + pace * len(request.pieces):
                sent += len(request.pieces)
                for piece in request.pieces:
                    if pieces.arrive(request, piece):
                        disk[request.name][piece] = donor != liar and request.hash
                pieces.end(under_way.pop(donor), len(request.pieces), now)
            under_way[donor] = under_way.get(donor) or pieces.request(donor, now)
        if due := pieces.complete():
            if set(disk[due[0]].values()) == {due[1]}:
                pieces.accept(due[0])
            elif donor := pieces.reject(due[0]):
                caught.append(donor)
                pieces.remove(donor)
        if pieces.done:
            return now, sent, caught
    raise AssertionError("the download did not end")


@pytest.mark.parametrize("versions", ["xxx", "xyz"])
@pytest.mark.parametrize("third", [0.1, 2.0, 1e9])
def test_a_slow_or_frozen_donor_does_not_hold_the_tail(versions, third):
    seconds, sent, caught = play({"a": 0.1, "b": 0.1, "c": third}, versions)
    assert seconds < 1.2 * 6 * 64 / (20 + 1 / third) + 2
    assert sent <= 6 * 64 + 16
    assert not caught


@pytest.mark.parametrize("shards", [1, 2, 7])
def test_an_honest_donor_is_never_blamed_for_a_shard_that_it_shared_with_a_liar(shards):
    _, sent, caught = play({"a": 0.1, "b": 0.1, "c": 0.1}, "xxx", liar="b", shards=shards)
    assert set(caught) <= {"b"}
    assert sent <= (shards + 3) * 64


def test_slow_snapshots_use_up_the_budget_of_all_members_for_a_while():
    budget = WriteBudget()
    for number in range(3):
        assert budget.allows(str(number), 25 * number)
        budget.count(str(number), 25 * number, 25 * number + 25)
    assert not budget.allows("another", 75)
    assert budget.allows("another", 630)


def test_only_repairs_that_do_not_hold_are_an_error():
    repairs = Repairs()
    for step in [*range(1000, 20_000, 1000), 19_001, 19_500]:
        repairs.check(step, "gradients")
        repairs.count(step + 200 * (step == 19_500))  # the last one's download is slow
    for step in (19_701, 19_702):
        repairs.check(step, "gradients")
        repairs.count(step)
    with pytest.raises(PotluckError, match=r"after 3 repairs.*sync: local"):
        repairs.check(19_703, "gradients")
