"""What a run will cost, worked out from its settings. docs/benchmarks.md compares this with the benchmarks."""

import math
from dataclasses import dataclass
from statistics import fmean

from potluck.peer.checkpoint.journal import steps_kept
from potluck.peer.compression.scheme import merge_of
from potluck.peer.config.arguments import CollaborativeArguments
from potluck.peer.config.command_arguments import PlanArguments
from potluck.peer.optim.modes import book_count
from potluck.peer.protocol.heralds import FAN_OUT
from potluck.peer.protocol.layouts import Layout, bits_of
from potluck.peer.protocol.pacing import SMALL_SWARM, crowd
from potluck.peer.protocol.reducers import MOST_REDUCERS
from potluck.peer.protocol.tuning import Conditions, Link, choose, transfer

# Fitted to `make bench` and `make gpu`.
_ON_THE_WIRE = 1.065  # headers and acknowledgements
_CALLS_BYTES, _HEARTBEAT_BYTES, _RECORD_BYTES = 14_000, 1_000, 300  # a round, a second, and for each member
_FIXED_SECONDS = 0.15
_CPU_SECONDS, _GPU_SECONDS = 5e-9, 1e-9  # for each parameter, to encode a contribution or to apply a result
_DAMPING_SECONDS = 20e-9  # more, on a CPU
_FASTEST_LINK = 100e6  # bytes a second that a peer's processes can move
_TRAINER_BYTES, _AUX_BYTES, _EVALUATION_BYTES = 0.75e9, 0.75e9, 0.35e9  # whatever the model

_WASTE, _WASTE_BY_AGE, _BITS_FOR_A_STEP = 0.04, 0.0056, 0.375  # see Swarm._local_speed_up

_OPTIMIZER_COPIES = {"adamw": 2.0, "lamb": 2.0, "muon": 1.2}
_BACKUPS = 3  # the two that are kept, and the one that is being written
_SNAPSHOTS = 3  # the last, the one that is being written, and the founder's earlier one
_EXPORTS = 2  # model/ and best/
_DAY = 86_400


@dataclass(frozen=True)
class Forecast:
    round_seconds: float
    samples: float  # in a step: with overlap, more than target_batch_size if the exchange outlasts those
    goodput: float
    speed_up: float  # in the time to a loss, over one trainer alone
    sent_bytes: float  # by a trainer in a round; the mean over trainers, as is the next
    received_bytes: float
    aux_monthly_bytes: float | None  # in and out
    trainer_memory_bytes: float  # without activations
    aux_memory_bytes: float | None
    disk_bytes: float  # of a founding trainer's folder at its fullest, without forks/ and what it keeps for joiners
    days: float  # for the run's samples, however many steps those make


@dataclass(frozen=True)
class Swarm:
    """Describes the peers and links that `potluck plan` is given, and works out what a run would cost on them."""

    args: PlanArguments
    uplink: float
    with_aux: bool
    frozen_bytes: int = 0
    batch: int = 1  # samples in a trainer's own step

    @property
    def _reducing_trainers(self) -> int:
        return min(self.args.peers - self.args.clients, MOST_REDUCERS - self.with_aux)

    def _trainers_share(self) -> float:
        """Of the reducing, for each that takes part in it: the optimum that hivemind's load balancing finds."""
        trainers, dialable = min(self.args.peers, 2 * MOST_REDUCERS), self._reducing_trainers
        aux_link = self.args.aux_bandwidth
        if not self.with_aux:
            return 1 / dialable
        if not dialable or trainers == 1:
            return 0.0
        return min(
            max(self.uplink * trainers - aux_link, 0) / (trainers - 1) / (aux_link + self.uplink * dialable),
            1 / dialable,
        )

    def _links(self) -> list[Link]:
        """The trainers', those that can be dialled first, and then the auxiliary peer's."""
        args, share, reducers = self.args, self._trainers_share(), self._reducing_trainers
        dialable = args.peers - args.clients
        links = [Link(self.uplink, share * (rank < reducers), True, rank < dialable) for rank in range(args.peers)]
        return links + [Link(args.aux_bandwidth, 1 - share * reducers, False, True)] * self.with_aux

    def _offer_seconds(self, rules: CollaborativeArguments, parameters: int) -> float:
        damps = rules.compression == "sparse" and self.args.peers > 1
        return parameters * (_GPU_SECONDS if self.args.gpus else _CPU_SECONDS + damps * _DAMPING_SECONDS)

    def _choice(self, rules: CollaborativeArguments, parameters: int, rate: float) -> tuple[float, Layout | None]:
        """The samples in a step and its layout, as stated or as a leader would choose them."""
        args, links = self.args, self._links()
        offer, fragments = self._offer_seconds(rules, parameters), 1
        for _ in range(3):  # an offer takes less time once the model is in fragments
            swarm = Conditions(
                parameters, links, args.peers * rate, self.batch / rate, offer / fragments, _FIXED_SECONDS, _ON_THE_WIRE
            )
            seconds, layout = choose(rules, swarm)
            fragments = layout.fragments if layout else 1
        return rules.batch_or(math.ceil(seconds * swarm.rate)), layout

    def _local_speed_up(self, rules: CollaborativeArguments, layout: Layout | None, samples: float) -> float:
        """Each further trainer wastes a share of all the work, the more so the older a change is when it is merged."""
        peers, fragments = self.args.peers, layout.fragments if layout else 1
        steps = max(samples / peers / self.batch, 1)
        # It waits for its fragment's turn, for the exchange, and in a sparse run until it is large enough to be sent.
        age = steps * (fragments / 2 + bool(rules.overlap) + _BITS_FOR_A_STEP / bits_of(rules, layout, peers)[0])
        return peers / (1 + (peers - 1) * min(_WASTE + _WASTE_BY_AGE * age, 1))

    def forecast(self, rules: CollaborativeArguments, parameters: int, optim: str, run_samples: int = 0) -> Forecast:
        args = self.args
        local = rules.sync == "local"
        assert args.samples_per_second is not None
        target, layout = self._choice(rules, parameters, args.samples_per_second)
        merge, exchanged = merge_of(rules, layout), parameters // (layout.fragments if layout else 1)
        own, whole = (8 * _ON_THE_WIRE * merge.result_bytes(exchanged, senders) for senders in (1, args.peers))
        links, downlink = self._links(), args.downlink(self.uplink) / self.uplink
        moved = transfer(links, own, whole - own if merge.gathers(args.peers) else whole, downlink)
        record = _RECORD_BYTES * len(links)
        copies = len(links) - 1 if len(links) <= SMALL_SWARM else FAN_OUT  # that the leader sends of it
        leading = (len(links) - 1) * _CALLS_BYTES + copies * record
        exchange = max(moved.seconds, max(*moved.sent_bits, *moved.received_bits) / 8 / _FASTEST_LINK) + _FIXED_SECONDS
        exchange += 8e-6 * leading / links[-1].mbits
        prepare = self._offer_seconds(rules, exchanged)
        apply = exchanged * _CPU_SECONDS if local else prepare  # a merge is mostly the host's unpacking and hashing
        idle = prepare + (0 if local else apply) if rules.overlap else prepare + exchange + apply
        compute = target / args.peers / args.samples_per_second
        if len(links) > SMALL_SWARM:  # its members report when all should have finished the batch that completes a step
            compute += min(self.batch / args.samples_per_second, compute / 10)
        seconds = max(compute + idle, prepare + exchange + apply)
        # A trainer stops once it holds a whole step's samples.
        computing = min(seconds - idle, compute * args.peers)
        samples = computing * args.peers * args.samples_per_second
        # A stated batch is taken to be the critical one, so a step of any size does at most the work of two.
        worth = self._local_speed_up(rules, layout, samples) if local else 2 * args.peers / (1 + samples / target)

        calls, followers = _CALLS_BYTES + _HEARTBEAT_BYTES * seconds / crowd(len(links)), len(links) - 1
        sent = [bits / 8 + calls for bits in moved.sent_bits]
        received = [bits / 8 + calls + record for bits in moved.received_bits]
        leader = -1 if self.with_aux else 0
        sent[leader] += (followers - 1) * calls + copies * record
        sent[0] += (followers - copies) * record  # only the trainers' mean counts
        received[leader] += (followers - 1) * calls - record

        copy = 4 * parameters
        state = _OPTIMIZER_COPIES[optim]
        momentum = local and rules.outer_momentum > 0
        books = book_count(rules)
        shared = 1 + (momentum if local else state)
        aux_copies = shared + 1  # with the model that is being evaluated
        step = merge.result_bytes(exchanged, args.peers)
        steps = steps_kept(step, int(shared * copy)) + 3  # with the round under way
        backup = copy * (shared + local * (1 + state))
        return Forecast(
            round_seconds=seconds,
            samples=samples,
            goodput=computing / seconds,
            speed_up=worth * computing / seconds,
            sent_bytes=fmean(sent[: args.peers]),
            received_bytes=fmean(received[: args.peers]),
            aux_monthly_bytes=(sent[-1] + received[-1]) * 30 * _DAY / seconds if self.with_aux else None,
            trainer_memory_bytes=_TRAINER_BYTES + self.frozen_bytes + copy * (2 + state + books),
            aux_memory_bytes=_AUX_BYTES + _EVALUATION_BYTES + copy * aux_copies if self.with_aux else None,
            disk_bytes=_SNAPSHOTS * shared * copy + steps * step + _BACKUPS * backup + _EXPORTS * copy,
            days=run_samples / samples * seconds / _DAY,
        )
