"""Keeps a peer findable, and its tables of other peers fresh."""

import asyncio
import time

from potluck.peer.network.dht import Dht
from potluck.peer.network.driver import Driver
from potluck.peer.network.host import Host
from potluck.peer.network.transport import Transport
from potluck.peer.protocol.events import Listed
from potluck.peer.protocol.messages import Presence
from potluck.peer.protocol.pacing import MOST_CLOCK_SKEW, crowd, refresh_delay

_TIDY_SECONDS = 5.0
_CLOCK_REMINDER_SECONDS = 60.0


async def stay_listed(host: Host, transport: Transport, dht: Dht, driver: Driver) -> None:
    """Renews this peer's entry in the DHT, and tells the node who else has one."""
    state, args, listed, renew_at = host.state, host.state.args, None, 0.0
    while True:
        presence = Presence(transport.addresses, state.run.version)
        due = presence != listed or time.monotonic() >= renew_at
        # A few peers hold all entries. So in a large swarm those that follow a leader write and read them rarely.
        spacing = crowd(state.swarm_size) if state.leader else 1.0
        is_of_use = presence.addresses or spacing == 1
        if due and (not is_of_use or await dht.publish(presence, spacing * args.metadata_expiration)):
            listed, renew_at = presence, time.monotonic() + spacing * args.metadata_expiration / 3
        present = await dht.gather(Presence)
        transport.book.learn({peer: entry.addresses for peer, entry in present.items() if peer != state.me})
        transport.book.save()
        driver.dispatch(Listed(present))
        head = state.history.head.record if state.known_history else None
        left = None if state.due is None or not present else max(state.due - time.monotonic(), 0)
        until_renewal = max(renew_at - time.monotonic(), args.min_refresh_period)
        await asyncio.sleep(min(refresh_delay(args, left, max(len(head.members), 1) if head else 1), until_renewal))
        if crowd(state.swarm_size) > 1 and state.leader != state.me:
            await host.changed.until(lambda: state.leader in (None, state.me), max(renew_at - time.monotonic(), 0))
            await asyncio.sleep(args.max_refresh_period)
        elif head and left is not None:
            await _wait_for_step_after(host, head.step, renew_at)


async def _wait_for_step_after(host: Host, step: int, latest: float) -> None:
    """A look at the DHT costs as many bytes as several calls, so one a step is enough, but for the leader."""
    state = host.state
    longest = state.args.default_refresh_period if state.leader == state.me else state.args.max_refresh_period
    timeout = max(min(latest - time.monotonic(), longest), 0)
    await host.changed.until(lambda: state.leader is None or state.history.step != step, timeout)


async def keep_tidy(host: Host, transport: Transport, driver: Driver) -> None:
    """Forgets peers that have gone, and minds this peer's own invite and clock."""
    remind_at = 0.0
    while True:
        await asyncio.sleep(min(_TIDY_SECONDS, host.state.args.max_refresh_period))
        await transport.forget_departed()
        transport.book.touch(transport.admitted)
        driver.check_still_admitted()
        offset = transport.clock_offset
        if abs(offset) > MOST_CLOCK_SKEW and time.monotonic() >= remind_at:
            remind_at = time.monotonic() + _CLOCK_REMINDER_SECONDS
            text = f"This machine's clock is {offset:+.0f} s from its peers', so its metrics may be lost: turn on NTP"
            host.notice("clock", text, warning=True)
