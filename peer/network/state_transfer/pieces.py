"""Which donor is asked for which pieces of a snapshot. This part has no I/O.

A donor works through a shard of its own, so that a wrong one shows who sent it. Only when none is left does it help
with another's, and then ask again for pieces that are overdue. A shard has versions, one for each hash that donors
give it, and all its pieces must be of one. So a donor that has another version can only begin the shard again.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice, takewhile

from potluck.peer.checkpoint.download import PIECE_BYTES

_REQUEST_SECONDS = 0.5
_OVERDUE_SECONDS = 1.5


@dataclass(eq=False)
class Request:
    donor: str
    name: str
    hash: str
    pieces: range
    at: float


@dataclass
class _Shard:
    size: int
    hash: str | None = None
    sources: dict[int, str | None] = field(default_factory=dict)  # by piece; None for one that was on disk
    requests: list[Request] = field(default_factory=list)
    owner: str | None = None
    disputed: bool = False  # it was wrong, and several had sent it: it now comes from its owner alone

    @property
    def count(self) -> int:
        return -(-self.size // PIECE_BYTES)

    @property
    def missing(self) -> int:
        return self.count - len(self.sources)

    def free(self, requests: Iterable[Request]) -> list[int]:
        """The missing pieces that are in none of these."""
        asked = {piece for request in requests for piece in request.pieces}
        return [piece for piece in range(self.count) if piece not in self.sources and piece not in asked]

    def begin_again(self) -> None:
        self.hash, self.sources, self.requests, self.owner = None, {}, [], None


class Pieces:
    """Decides which donor is asked for which bytes. A shard is done only once it has matched its hash."""

    def __init__(self, sizes: Mapping[str, int], stored: Mapping[str, tuple[str, list[int]]]) -> None:
        self._shards = {name: _Shard(size) for name, size in sizes.items()}  # those that are not checked yet
        for name, (hash, pieces) in stored.items():
            self._shards[name].hash, self._shards[name].sources = hash, dict.fromkeys(pieces)
        self._hashes: dict[str, Mapping[str, str]] = {}  # of the shards that each donor has
        self._paces: dict[str, float] = {}  # seconds for a piece, in each donor's last request

    @property
    def done(self) -> bool:
        return not self._shards

    @property
    def missing_bytes(self) -> int:
        def stored(shard: _Shard) -> int:
            return len(shard.sources) * PIECE_BYTES - (-shard.size % PIECE_BYTES) * (shard.count - 1 in shard.sources)

        return sum(shard.size - stored(shard) for shard in self._shards.values())

    @property
    def obtainable(self) -> bool:
        """Whether the donors have every shard that is incomplete."""
        lacking = (name for name, shard in self._shards.items() if shard.missing)
        return all(any(name in hashes for hashes in self._hashes.values()) for name in lacking)

    def add(self, donor: str, hashes: Mapping[str, str]) -> None:
        self._hashes[donor] = hashes

    def remove(self, donor: str) -> None:
        self._hashes.pop(donor, None)
        for shard in self._shards.values():
            shard.requests = [request for request in shard.requests if request.donor != donor]
            if shard.owner == donor and shard.missing:
                shard.owner = None
                if shard.disputed:
                    shard.begin_again()

    def is_slow(self, donor: str) -> bool:
        return self._paces.get(donor, 0.0) > _OVERDUE_SECONDS

    def request(self, donor: str, now: float, *, whole: bool = False) -> Request | None:
        """What to ask this donor for next: half a second's worth or, if `whole`, the rest of a shard."""
        hashes = self._hashes.get(donor, {})
        wanted = {name: shard for name, shard in self._shards.items() if shard.missing and name in hashes}
        if not (found := self._choose(donor, wanted, now)):
            return None
        name, free = found
        shard, pace = wanted[name], self._paces.get(donor, _REQUEST_SECONDS)
        most = None if whole else max(int(_REQUEST_SECONDS / pace), 1)
        run = list(islice(takewhile(set(free).__contains__, range(free[0], shard.count)), most))
        shard.hash, shard.owner = hashes[name], shard.owner or donor
        shard.requests.append(Request(donor, name, shard.hash, range(run[0], run[-1] + 1), now))
        return shard.requests[-1]

    def _choose(self, donor: str, wanted: dict[str, _Shard], now: float) -> tuple[str, list[int]] | None:
        hashes = self._hashes.get(donor, {})
        alike = {
            name: shard
            for name, shard in wanted.items()
            if shard.hash in (None, hashes[name]) and not (shard.disputed and shard.owner not in (None, donor))
        }
        for name in sorted(alike, key=lambda n: (alike[n].owner != donor, bool(alike[n].owner), not alike[n].sources)):
            if free := alike[name].free(alike[name].requests):
                return name, free
        failure_timeout = max(_OVERDUE_SECONDS, 2 * self._paces.get(donor, 0.0))
        for name, shard in alike.items():
            if free := shard.free(r for r in shard.requests if r.donor == donor or now - r.at < failure_timeout):
                return name, free
        for name, shard in wanted.items():
            if name not in alike and self._is_quicker_afresh(donor, name, now):
                shard.begin_again()
                return name, shard.free(())
        return None

    def _is_quicker_afresh(self, donor: str, name: str, now: float) -> bool:
        shard = self._shards[name]
        if not any(hashes.get(name) == shard.hash for hashes in self._hashes.values()):
            return True
        if shard.owner is None or donor not in self._paces:
            return False
        waits = [(now - request.at) / len(request.pieces) for request in shard.requests if request.donor == shard.owner]
        pace = max([self._paces.get(shard.owner, 0.0), *waits])
        return 2 * shard.count * self._paces[donor] + _OVERDUE_SECONDS < shard.missing * pace

    def stands(self, request: Request) -> bool:
        """False once its shard has been checked or begun again."""
        return request.name in self._shards and request in self._shards[request.name].requests

    def arrive(self, request: Request, piece: int) -> bool:
        """Whether the piece is still wanted. If so, it counts as stored."""
        if not self.stands(request) or piece in self._shards[request.name].sources:
            return False
        self._shards[request.name].sources[piece] = request.donor
        return True

    def end(self, request: Request, pieces: int, now: float) -> None:
        self._paces[request.donor] = max(now - request.at, 1e-6) / pieces
        if self.stands(request):
            self._shards[request.name].requests.remove(request)

    def complete(self) -> tuple[str, str] | None:
        """The name and the hash of a shard that is due to be checked."""
        return next(((name, s.hash) for name, s in self._shards.items() if s.hash and not s.missing), None)

    def accept(self, name: str) -> None:
        del self._shards[name]

    def reject(self, name: str) -> str | None:
        """The shard does not match its hash. Returns who sent it, if one donor sent it all."""
        shard = self._shards[name]
        sources = set(shard.sources.values())
        shard.begin_again()
        shard.disputed |= len(sources) > 1
        return sources.pop() if len(sources) == 1 else None
