"""The order of the address book, and whom it forgets."""

import json

from potluck.peer.network.addresses import AddressBook

ADDRESS = ("/ip4/127.0.0.1/tcp/1",)


def test_a_stable_peer_stays_first_while_others_come_and_go_and_outlasts_them(tmp_path):
    (path := tmp_path / "addresses.json").write_text(json.dumps({"peers": {"stable": ADDRESS, "gone": ADDRESS}}))
    book = AddressBook(path)  # as 0.1.0 wrote it
    assert book.peers() == ["gone", "stable"]
    for number in range(40):
        book.touch(["stable", f"volunteer {number - 1}"])
        book.learn({f"volunteer {number}": ADDRESS})
    book.save()
    assert AddressBook(path).peers()[:3] == ["stable", "volunteer 38", "volunteer 39"]

    book = AddressBook(path)
    book.learn({f"later {number}": ADDRESS for number in range(2100)})
    assert (len(book.peers()), book.of("stable"), book.of("gone")) == (2048, ADDRESS, ())


def test_keeping_in_touch_seldom_writes(tmp_path):
    book = AddressBook(path := tmp_path / "addresses.json")
    book.learn({"one": ADDRESS, "other": ADDRESS})
    book.touch(["one"])
    book.save()
    path.unlink()
    book.touch(["other"])
    book.save()
    assert (book.peers(), path.exists()) == (["other", "one"], False)
