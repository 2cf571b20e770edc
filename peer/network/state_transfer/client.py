"""State transfer: agrees with donors on the snapshot of one step, downloads it, and collects the steps that pass.

One donor is the reference. The history and the listing are its own, and it names the others. All that has been fetched
stays on disk, and a later attempt goes on from there if that is cheaper than a new snapshot.
"""

import asyncio
import contextlib
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any, TypeVar

from potluck.peer.checkpoint import download
from potluck.peer.checkpoint.archive import SHARD_BYTES
from potluck.peer.checkpoint.download import Download
from potluck.peer.checkpoint.snapshot import Listing
from potluck.peer.compression.scheme import Scheme
from potluck.peer.errors import DamagedError, MissingError, OutpacedError, UnreachableError
from potluck.peer.network.host import Host
from potluck.peer.network.service import Service
from potluck.peer.network.state_transfer.disk import Disk
from potluck.peer.network.state_transfer.fetcher import Bar, Fetcher
from potluck.peer.network.state_transfer.pieces import Pieces
from potluck.peer.network.state_transfer.shards import ShardFetch, usable_shards
from potluck.peer.network.transport import retrieve
from potluck.peer.protocol.effects import LoadSnapshot
from potluck.peer.protocol.history import Step
from potluck.peer.protocol.messages import AskId, AskSnapshots, Snapshots, WantSnapshot

T = TypeVar("T")

_SMALL_BYTES = 2**22  # agreeing on such a snapshot would take longer than fetching it from one donor
_CHEAP_BYTES = 2**26
_BYTES_PER_VALUE = 32  # the weights, and up to seven more copies of optimizer state
_SPARE_SHARDS = 1024
_MOST_DONORS = 8  # each has to write a snapshot
_ANSWER_SECONDS = 2.0
_FRESH_STEPS = 2  # a snapshot this recent is taken as it is, so that joiners who come together share one
_MOST_FRUITLESS = 3  # attempts at going on with a download
_EARLY_STEPS, _EARLY_BYTES = 1024, 2**31  # the most that is collected for a replica that is not built yet


@dataclass
class Fetched:
    download: Download
    steps: list[Step] = field(default_factory=list)  # those after it, which are in the journal
    mixed: bool = False
    fruitless: int = 0  # attempts in a row that added nothing
    run_step: int = 0  # the reference's head when the download was taken up again

    @property
    def head(self) -> Step:
        return self.steps[-1] if self.steps else self.download.listing.history.head


def is_small(scheme: Scheme) -> bool:
    return scheme.snapshot_bytes < _SMALL_BYTES


def replay_is_cheaper(scheme: Scheme, steps: int, after: Step, instead_of: int) -> bool:
    return steps * _step_bytes(scheme, after) <= max(instead_of, _CHEAP_BYTES)


def _step_bytes(scheme: Scheme, step: Step) -> int:
    return scheme.most_bytes(max(len(step.record.works), 1))


class StateClient:
    """Downloads one snapshot at a time. What it returns has matched its listing's hashes, and is of this run."""

    def __init__(self, host: Host, service: Service, fetcher: Fetcher) -> None:
        self._host = host
        self._state = host.state
        self._service = service
        self._fetcher = fetcher
        self._journal = self._host.folder.journal
        self._disk = Disk()
        self._fetched: Fetched | None = None
        self._listings: dict[str, asyncio.Task[Listing]] = {}
        self._distrusted: set[str] = set()
        self._may_mix = True
        self.agreeing = asyncio.Lock()  # to stop meanwhile would have the donors write their snapshots twice

    async def discard(self, *, failed: bool = False) -> None:
        """`failed` if it could not be loaded. Nobody can tell who ruined a mixture, so there is no other."""
        self._may_mix &= not (failed and self._fetched and self._fetched.mixed)
        self._fetched = None
        await self._disk.run(download.discard, self._journal.download)

    async def fetch(self, reference: str, wanted: LoadSnapshot | None) -> Fetched:
        """Leaves a whole archive at the journal's `download`. A repair takes the reference's own state, at its head.

        Without `wanted` it is for a replica that is not built yet. It shows no bar, and goes on collecting steps.
        """
        early, repair = wanted is None, bool(wanted and wanted.repair)
        mixing = self._may_mix and self._state.run.rules.sync == "gradients" and not repair
        done = asyncio.Event()
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._forget_listings)
            async with self.agreeing:
                fetched, donors = await self._agree(
                    reference, wanted.least_step if wanted else 0, repair=repair, mixing=mixing
                )
            if wanted and not wanted.accepts(fetched.download.listing.history):
                await self.discard()
                raise DamagedError("its snapshot is not of the history that it has claimed")
            collecting = _begin(self._collect(fetched, list(donors), done, early=early))
            shards = _begin(self._fetch_shards(fetched, donors, mixing=mixing, early=early))
            cleanup.callback(collecting.cancel)
            cleanup.callback(shards.cancel)
            if collecting in (await asyncio.wait([collecting, shards], return_when=asyncio.FIRST_COMPLETED))[0]:
                collecting.result()
            await shards
            if not early:
                done.set()
            if early or collecting.done() or not fetched.steps:  # the first step vouches for the snapshot
                await collecting
        return fetched

    async def _agree(self, reference: str, least: int, *, repair: bool, mixing: bool) -> tuple[Fetched, list[str]]:
        """The download to go on with or to begin, and its donors, the reference first."""
        offers = {reference: await self._ask(reference, self._state.failure_timeout)}
        if not is_small(self._host.scheme):
            offers |= await self._ask_others(offers[reference])
            offers[reference] = await self._ask(reference, self._state.failure_timeout)  # the run may have moved on
        offer, donors = offers[reference], list(offers)[:_MOST_DONORS]
        if not is_small(self._host.scheme) and (
            fetched := await self._resumable(reference, offers, repair=repair, mixing=mixing)
        ):
            fetched.run_step = offer.step
            holders = [peer for peer in offers if fetched.download.listing.step in offers[peer].held]
            return fetched, list(dict.fromkeys([reference, *holders]))[:_MOST_DONORS]
        first = (
            max(offer.step, self._state.history.step)
            if repair
            else max(offer.step - _FRESH_STEPS, min(least, offer.step))
        )
        wants = [WantSnapshot(first)] if repair else [WantSnapshot(first), WantSnapshot()]
        shared = [step for step in offer.held if step >= first and all(step in offers[peer].held for peer in donors)]
        if len(donors) > 1 and (agreed := max(shared) if shared else offer.next) is not None and agreed >= first:
            wants.insert(0, WantSnapshot(agreed, agreed))
        elif offer.next is None and not repair:
            del wants[0]
        for want in wants:
            self._forget_listings()
            asked = donors if want.last is not None else [reference]
            self._listings = {peer: _begin(self._listing(peer, want)) for peer in asked}
            with contextlib.suppress(MissingError):
                listing = await self._listings[reference]
                self._fetched = None
                self._fetched = Fetched(await self._disk.run(Download.create, self._journal.download, listing))
                return self._fetched, donors
        raise MissingError("it has no snapshot to give now")

    async def _ask(self, peer: str, timeout: float) -> Snapshots:
        offer: Snapshots | None = await self._service.ask(peer, AskSnapshots(), Snapshots | None, timeout)
        if offer is None:
            raise MissingError("it is not up to date itself")
        return offer

    async def _ask_others(self, offer: Snapshots) -> dict[str, Snapshots]:
        others = {p: found for p, found in offer.others.items() if p not in (self._state.me, *self._distrusted)}
        self._service.transport.book.learn(others)
        calls = {peer: _begin(self._ask(peer, self._state.failure_timeout)) for peer in others}
        try:
            answered = (await asyncio.wait(calls.values(), timeout=_ANSWER_SECONDS))[0] if calls else ()
        finally:
            for call in calls.values():
                call.cancel()
        return {peer: call.result() for peer, call in calls.items() if call in answered and not call.exception()}

    async def _resumable(
        self, reference: str, offers: dict[str, Snapshots], *, repair: bool, mixing: bool
    ) -> Fetched | None:
        fetched = self._fetched = self._fetched or await self._disk.run(self._find)
        if fetched is None or fetched.fruitless >= _MOST_FRUITLESS:
            return None
        state, listing, offer, head = self._state, fetched.download.listing, offers[reference], fetched.head
        if not self._is_of_our_run(listing) or (repair and listing.step < max(offer.step, state.history.step)):
            return None
        missing = (await self._pieces(fetched.download, mixing=mixing)).missing_bytes
        if missing and not any(listing.step in each.held for each in offers.values()):
            return None
        behind = offer.step - head.record.step
        cheap = behind <= _FRESH_STEPS or replay_is_cheaper(self._host.scheme, behind, head, listing.size - missing)
        if not cheap or min(each.first_step for each in offers.values()) > head.record.step + 1:
            return None
        if await self._service.ask(reference, AskId(head.record.step), str | None, state.failure_timeout) != head.id:
            return None
        if repair:  # the listing may have been another donor's
            theirs = await self._listing(reference, WantSnapshot(listing.step, listing.step))
            return fetched if theirs.index.entries == listing.index.entries else None
        return fetched

    def _find(self) -> Fetched | None:
        if not (found := Download.find(self._journal.download)):
            return None
        fetched = Fetched(found)
        while entry := self._journal.read_after(fetched.head):
            fetched.steps.append(entry[0])
        return fetched

    def _is_of_our_run(self, listing: Listing) -> bool:
        return listing.run.id == self._state.run.id and self._state.run.accepts(listing.history.head)

    async def _listing(self, donor: str, want: WantSnapshot) -> Listing:
        text = b"".join([chunk async for chunk in self._fetcher.chunks(donor, want, _CHEAP_BYTES)])
        listing, model = await asyncio.to_thread(Listing.parse, text), self._state.run.manifest.model
        limit = _CHEAP_BYTES + _BYTES_PER_VALUE * sum(spec.size for spec in model.parameters + model.buffers)
        if not (self._is_of_our_run(listing) and want.fits(listing.step)):
            raise DamagedError("its snapshot is of another run or step, or has been rolled back")
        if listing.size > limit or len(listing.sizes) > limit // SHARD_BYTES + _SPARE_SHARDS:
            raise DamagedError("its snapshot is larger than one of this model can be")
        return listing

    def _forget_listings(self) -> None:
        while self._listings:
            self._listings.popitem()[1].cancel()

    async def _pieces(self, download: Download, *, mixing: bool) -> Pieces:
        stored, hashes = await self._disk.run(download.stored), download.listing.index.entries
        return Pieces(download.listing.sizes, {n: s for n, s in stored.items() if mixing or s[0] == hashes[n]})

    async def _fetch_shards(self, fetched: Fetched, donors: list[str], *, mixing: bool, early: bool) -> None:
        listing = fetched.download.listing

        async def shards_of(donor: str) -> dict[str, str]:
            asked = self._listings.pop(donor, None) or self._listing(donor, WantSnapshot(listing.step, listing.step))
            return usable_shards(listing, await asked, mixing=mixing)

        pieces = await self._pieces(fetched.download, mixing=mixing)
        fetch, missing = (
            ShardFetch(self._host, self._fetcher, self._disk, fetched.download, pieces),
            pieces.missing_bytes,
        )
        try:
            await fetch.run(donors, shards_of, Bar(self._host, None if early else "the model", listing.size))
        except (UnreachableError, DamagedError):
            fetched.fruitless = 0 if pieces.missing_bytes < missing else fetched.fruitless + 1
            raise
        finally:
            self._distrusted |= {donor for donor, error in fetch.errors.items() if isinstance(error, DamagedError)}
            errors, kept = {donor: str(error) for donor, error in fetch.errors.items()}, listing.size - missing
            received = dict(fetch.received)
            self._host.notice(
                "transfer", None, step=listing.step, size=listing.size, kept=kept, received=received, errors=errors
            )
        if not early:
            fetched.mixed = await self._disk.run(fetched.download.finish)

    async def _collect(self, fetched: Fetched, donors: list[str], done: asyncio.Event, *, early: bool) -> None:
        """Fetches the steps that pass during a download, from the first donor that has them."""
        listing, failures = fetched.download.listing, dict.fromkeys(donors, 0)
        most = min(max(_EARLY_BYTES, listing.size) // _step_bytes(self._host.scheme, fetched.head), _EARLY_STEPS)
        while not (early and len(fetched.steps) > most):
            if fetched.steps and self._contradicts(fetched.steps[0], listing):
                fetched.fruitless = _MOST_FRUITLESS
                raise DamagedError(f"its weights at step {listing.step} are not those that the next record names")
            last_try, donor = done.is_set(), min(donors, key=failures.__getitem__)
            if last_try and fetched.steps:
                return
            try:
                fetched.steps.append(await self._fetcher.step(donor, fetched.head))
                continue
            except OutpacedError:
                raise
            except (UnreachableError, DamagedError) as error:
                not_made_yet = isinstance(error, MissingError) and fetched.head.record.step >= fetched.run_step
                failures[donor] += not not_made_yet
                if not (not_made_yet or all(failures.values())):
                    continue
            if last_try:
                return
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(done.wait(), 1.0)

    def _contradicts(self, following: Step, listing: Listing) -> bool:
        named = following.record.parent_digest
        return self._state.run.rules.sync == "local" and named not in (None, listing.index.digest)


def _begin(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """A task whose failure matters only if it is awaited."""
    task = asyncio.create_task(work)
    task.add_done_callback(retrieve)
    return task
