"""What a leader chooses for the next step, in a run that leaves the choice to it.

A merge is worth the more the sooner it comes, so steps are as short as their fixed costs allow, and each carries what
the usual links can in that time. Where that is too little for the whole model, fragments take turns. All that is used
comes from the records, so a new leader goes on where the last one stopped. docs/merging.md gives the reasons.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median, median_high, median_low
from typing import NamedTuple

from msgspec.structs import replace

from potluck.peer.config.arguments import MAX_COUNT, CollaborativeArguments
from potluck.peer.config.command_arguments import DOWNLINK
from potluck.peer.protocol.dispatch import SERVER_SHARE
from potluck.peer.protocol.history import Member, Plan, Record
from potluck.peer.protocol.layouts import BLOCK, DENSE, MOST_FRAGMENTS, Layout, bits_at, bits_of
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.pacing import SMALL_SWARM
from potluck.peer.protocol.spreading import spared

_UNKNOWN_UPLINK = 10.0  # Mbit/s
_TOP_KS = (*(round(16 * 2 ** (rung / 3)) for rung in range(25)), DENSE)
_BITS_AT_ONE = 3.2  # in a visit to a parameter, if a link carries one bit for it in a local step. Both go by the root
_RESULT_RATIOS = (3, 4, 5)  # of a result's size to a contribution's
_LINK_SHARE = 0.9  # of the time that a step leaves for it
_STEP_OVER_OFFER, _STEP_OVER_FIXED = 8, 2  # the trainers lose about two offers' time in a step
_LONE_FACTOR = 4  # a lone trainer gains nothing from short steps
_FEWEST_STEPS, _FEWEST_VISITS = 50, 25  # in a run of known length, so that the schedule is followed
_SECONDS_PER_STEP_MADE, _LEAST_SECONDS = 1e-3, 2.0  # a long run's history should not grow by many steps a second
_MOST_LATENCY = 1.0  # seconds, on top of two offers. What an exchange takes beyond that is laid to the links
_SLOWNESS = (1 / 4, 16)  # the least and the most. Beyond that it is latency, which fewer bytes would not shorten
_FOR_JOINERS = 4  # times less of the links is used while a peer must fetch the steps faster than they come
_THIN_LINK = 2  # times less than the usual uplink
_RECORDS_HEARD = 7
_LEAST_RATE = 1e-9
_MOST_SWOLLEN = 1.5  # times the step before, that one may hold unplanned
_MOST_GROWTH = 4  # from step to step, since speeds are only claims


class Link(NamedTuple):
    mbits: float  # up
    share: float  # of the reducing
    sends: bool
    dialable: bool = False


class Transfer(NamedTuple):
    seconds: float
    sent_bits: list[float]  # by each member
    received_bits: list[float]


def transfer(links: Sequence[Link], own_bits: float, result_bits: float, downlink: float = DOWNLINK) -> Transfer:
    """An exchange of contributions and results of these sizes. A downlink is so many times its uplink."""
    senders, sent, received, uploading, fetching = sum(link.sends for link in links), [], [], 0.0, 0.0
    sources = spared([link.mbits * bool(link.dialable or link.share) for link in links], len(links))
    has_relays, total = len(links) > SMALL_SWARM and sum(map(bool, sources)) > 1, sum(sources)
    for link, source in zip(links, sources, strict=True):
        others = senders - link.sends
        # A lone trainer's contribution is the result, which it need not be sent.
        result, receivers = (result_bits, len(links) - 1) if senders > 1 else (own_bits, len(links) - 1 - others)
        up, reduced = (1 - link.share) * own_bits * link.sends, link.share * others * own_bits
        served = (source / total if has_relays else link.share) * receivers * result
        fetched = (1 - link.share) * result * (others > 0)
        sent.append(up + served)
        received.append(reduced + fetched)
        uploading = max(uploading, max(up, reduced / downlink) / link.mbits)
        fetching = max(fetching, max(served, fetched / downlink) / link.mbits)
    is_served = sum(link.share for link in links if not link.sends) >= SERVER_SHARE and not has_relays
    if is_served or senders == 1:  # the two run side by side, but on one uplink they add up
        busiest = max(bits / link.mbits for bits, link in zip(sent, links, strict=True))
        return Transfer(max(uploading, fetching, busiest) / 1e6, sent, received)
    return Transfer((uploading + fetching) / 1e6, sent, received)


@dataclass(frozen=True)
class Conditions:
    """A swarm, as far as the choice depends on it."""

    parameters: int
    links: Sequence[Link]
    rate: float  # samples a second, of all the trainers
    batch_seconds: float  # of the trainer in the middle, by weight
    offer_seconds: float  # from the call for offers to the last one
    latency: float  # of an exchange, whatever its size
    slowness: float = 1.0  # of the exchanges, against what the links' figures promise
    least_seconds: float = 0.0
    run_seconds: float = math.inf

    @property
    def senders(self) -> int:
        return sum(link.sends for link in self.links)

    @property
    def fixed_seconds(self) -> float:
        """Of a step, in which the links are idle. Applying it takes about as long as an offer."""
        return 2 * self.offer_seconds + self.latency

    def seconds_for(self, own: float, result: float) -> float:
        """These are bits for each parameter."""
        seconds = transfer(self.links, own * self.parameters, result * self.parameters).seconds
        return max(self.slowness * seconds / _LINK_SHARE, 1e-9)


class Choice(NamedTuple):
    seconds: float
    layout: Layout | None  # if the run leaves it open


def choose(rules: CollaborativeArguments, swarm: Conditions, last: Layout | None = None) -> Choice:
    """`last` is the layout of the step before."""
    shortest = max(_STEP_OVER_OFFER * swarm.offer_seconds, swarm.least_seconds, 2 * swarm.batch_seconds)
    shortest = min(shortest * (_LONE_FACTOR if swarm.senders == 1 else 1), swarm.run_seconds / _FEWEST_STEPS)
    shortest = max(shortest, _STEP_OVER_FIXED * swarm.fixed_seconds, swarm.batch_seconds)
    if rules.target_batch_size != "auto":
        shortest = rules.target_batch_size / swarm.rate
    layout = _layout(swarm, shortest, last, rules.target_batch_size == "auto") if rules.sparse_top_k == "auto" else None
    busy = swarm.fixed_seconds + swarm.seconds_for(*bits_of(rules, layout, swarm.senders))
    # Without overlap nobody computes meanwhile.
    return Choice(max(shortest, busy * (1 if rules.overlap else _STEP_OVER_OFFER)), layout)


def _densest(bits: float) -> int:
    return max((top_k for top_k in _TOP_KS if bits_at(top_k) <= bits), key=bits_at, default=_TOP_KS[0])


def _layout(swarm: Conditions, seconds: float, last: Layout | None, may_lengthen: bool) -> Layout:
    # Results are denser than contributions as far as that costs little time, as when a server sends them.
    least = swarm.seconds_for(1, _RESULT_RATIOS[0])
    ratio = max(ratio for ratio in _RESULT_RATIOS if swarm.seconds_for(1, ratio) <= 1.05 * least)
    per_bit = swarm.seconds_for(1, min(ratio, max(swarm.senders - 1, 1)))
    bits = min(_BITS_AT_ONE * math.sqrt(swarm.batch_seconds / per_bit), bits_at(DENSE))
    visit = min(bits * per_bit, swarm.run_seconds / _FEWEST_VISITS)
    room = max(seconds - swarm.fixed_seconds, seconds / 2, visit / MOST_FRAGMENTS if may_lengthen else 0)
    if last and last.fragment + 1 < last.fragments:  # every fragment has its turn before they are cut anew
        fragment, fragments = last.fragment + 1, last.fragments
    else:
        most = min(MOST_FRAGMENTS, -(-swarm.parameters // BLOCK)) if swarm.senders > 1 else 1
        fragment, fragments = 0, max(min(round(visit / room), most), 1)
    room = max(room, visit / fragments if may_lengthen else 0)
    if swarm.seconds_for(bits_at(DENSE), bits_at(DENSE)) <= room * fragments:
        return Layout(DENSE, DENSE, 1, fragment, fragments)
    top_k = _densest(min(room * fragments / per_bit, bits_at(BLOCK)))
    return Layout(top_k, _densest(ratio * bits_at(top_k)), ratio + 1, fragment, fragments)


def _links(members: Sequence[Member]) -> list[Link]:
    """A member with far less uplink than the others sends a portion, so the plan is not made for it."""
    figures = [member.bandwidth for member in members if member.bandwidth and member.trains] or [_UNKNOWN_UPLINK]
    least, unknown = median_high(figures) / _THIN_LINK, min(figures)
    return [
        Link(
            max(m.bandwidth or unknown, 1e-3 if m.share else least, 1e-3),
            m.share,
            m.work is not None,
            m.dialable and not m.delay,
        )
        for m in members
    ]


def _observed(run: Run, records: Sequence[Record]) -> Conditions | None:
    last, parameters = records[-1], run.parameters
    # A slow trainer is not in every step.
    lately = {
        m.peer: m for record in records[-_RECORDS_HEARD:] for m in record.members if m.work and m.rate > _LEAST_RATE
    }
    trainers = [lately[member.peer] for member in last.members if member.peer in lately]
    if not trainers:
        return None
    rate, counted, batch_seconds = sum(member.rate for member in trainers), 0.0, 0.0
    for member in sorted(trainers, key=lambda member: -member.rate):
        if counted < rate / 2 and member.work:
            counted, batch_seconds = counted + member.rate, member.work.samples / member.work.batches / member.rate

    heard = list(pairwise(records))[-_RECORDS_HEARD:]
    offer_seconds = median_low(record.offer_seconds for _, record in heard)
    latencies, slownesses = [], []
    for parent, record in heard:
        own, result = bits_of(run.rules, parent.layout, len(record.works))
        promised = transfer(_links(record.members), own * parameters, result * parameters).seconds
        late = record.exchange_seconds - promised
        latencies.append(max(min(late, _MOST_LATENCY + 2 * offer_seconds), late - (_SLOWNESS[1] - 1) * promised, 0.0))
        slownesses.append(max((record.exchange_seconds - latencies[-1]) / promised, _SLOWNESS[0]) if promised else 1.0)
    links = [link._replace(sends=m.peer in lately) for m, link in zip(last.members, _links(last.members), strict=True)]
    if len(links) == 1:  # whoever joins must fetch these steps
        links.append(links[0]._replace(share=0.0, sends=False))
    length = run.at(last.step + 1).length
    # In a large swarm someone is always joining.
    makes_room = len(links) <= SMALL_SWARM and any(record.joiners for _, record in heard)
    return Conditions(
        parameters,
        links,
        rate,
        batch_seconds,
        offer_seconds,
        median_low(latencies),
        median(slownesses) * (_FOR_JOINERS if makes_room else 1),
        min(last.step * _SECONDS_PER_STEP_MADE, _LEAST_SECONDS),
        length.count / rate if length and length.unit == "samples" else math.inf,
    )


def plan_next(run: Run, records: Sequence[Record]) -> Plan | None:
    """`records` are the recent ones, and end in the one that is being committed. None if the run states it all."""
    last = records[-1]
    rules = run.at(last.step + 1).rules
    if "auto" not in (rules.target_batch_size, rules.sparse_top_k) or not (swarm := _observed(run, records)):
        return None
    seconds, layout = choose(rules, swarm, records[-2].layout)
    samples = rules.batch_or(min(max(round(swarm.rate * seconds), 1), _MOST_GROWTH * last.samples, MAX_COUNT))
    plan = Plan(samples, min(seconds, 1e9), layout)
    length = run.at(last.step + 1).length
    if layout and length:
        held = max(run.target_after(replace(last, plan=plan)), _MOST_SWOLLEN * last.samples)
        if (last.total_samples + held if length.unit == "samples" else last.step + 1) >= length.count:
            # Nothing comes after it, so it takes all that the trainers hold, and where no link is in the way, densely.
            whole = replace(layout, fragment=0, fragments=1) if len(last.members) > 1 else Layout(DENSE, DENSE, 1)
            plan = replace(plan, layout=whole)
    return plan
