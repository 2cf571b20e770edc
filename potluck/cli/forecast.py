"""What a run will cost, worked out from its settings. docs/benchmarks.md compares this with the benchmarks."""

from dataclasses import dataclass

from potluck.peer.checkpoint.journal import steps_kept
from potluck.peer.compression.scheme import codec_of, merge_of
from potluck.peer.config.arguments import USUAL_BATCH, CollaborativeArguments
from potluck.peer.config.command_arguments import PlanArguments

# Fitted to `make bench` and `make gpu`.
_ON_THE_WIRE = 1.065  # headers and acknowledgements
_CALLS_BYTES, _HEARTBEAT_BYTES, _RECORD_BYTES = 14_000, 1_000, 1_000  # a round, a second, and for each member
_FIXED_SECONDS = 0.15
_CPU_SECONDS, _GPU_SECONDS = 5e-9, 1e-9  # for each parameter, to encode a contribution or to apply a result
_FASTEST_LINK = 100e6  # bytes a second that a peer's processes can move
_TRAINER_BYTES, _AUX_BYTES, _EVALUATION_BYTES = 0.75e9, 0.75e9, 0.35e9  # whatever the model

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
    sent_bytes: float  # by a trainer in a round; the mean over trainers, as is the next
    received_bytes: float
    aux_monthly_bytes: float | None  # in and out
    trainer_memory_bytes: float  # without activations
    aux_memory_bytes: float | None
    disk_bytes: float  # of a founding trainer's folder at its fullest, without forks/ and what it keeps for joiners
    days: float


@dataclass(frozen=True)
class _Load:
    """The bytes of one peer in a round."""

    up: float
    down: float

    def plus(self, up: float, down: float) -> "_Load":
        return _Load(self.up + up, self.down + down)

    def seconds(self, uplink: float, downlink: float) -> float:
        return max(self.up / min(uplink * 1e6 / 8, _FASTEST_LINK), self.down / min(downlink * 1e6 / 8, _FASTEST_LINK))


@dataclass(frozen=True)
class Swarm:
    """Describes the peers and links that `potluck plan` is given, and works out what a run would cost on them."""

    args: PlanArguments
    uplink: float
    with_aux: bool
    frozen_bytes: int = 0

    def _trainers_share(self) -> float:
        """Of the reducing, for each that can be dialled: the optimum that hivemind's load balancing finds."""
        trainers, dialable, aux_link = self.args.peers, self.args.peers - self.args.clients, self.args.aux_bandwidth
        if not self.with_aux:
            return 1 / dialable
        if not dialable or trainers == 1:
            return 0.0
        return min(
            max(self.uplink * trainers - aux_link, 0) / (trainers - 1) / (aux_link + self.uplink * dialable),
            1 / dialable,
        )

    def _loads(self, rules: CollaborativeArguments, parameters: int) -> tuple[_Load, _Load, _Load]:
        """A client's, a dialable trainer's, and the auxiliary peer's."""
        codec, trainers, share = codec_of(rules), self.args.peers, self._trainers_share()
        merge = merge_of(codec)
        own, whole = (_ON_THE_WIRE * merge.result_bytes(parameters, senders) for senders in (1, trainers))
        back = whole - own if merge.gathers(trainers) else whole
        rest = 1 - share * (trainers - self.args.clients)
        dialable = _Load(
            (1 - share) * own + share * ((trainers - 1) * back + self.with_aux * whole),
            (1 - share) * back + share * (trainers - 1) * own,
        )
        return _Load(own, back), dialable, _Load(rest * trainers * back, rest * trainers * own + (1 - rest) * whole)

    def forecast(self, rules: CollaborativeArguments, parameters: int, optim: str, total_steps: int) -> Forecast:
        args = self.args
        local = rules.sync == "local"
        assert args.samples_per_second is not None
        client, dialable, aux = self._loads(rules, parameters)
        followers = args.peers - 1 + self.with_aux
        record = _RECORD_BYTES * (followers + 1)  # which the leader sends to each
        home, fast = (self.uplink, args.downlink(self.uplink)), (args.aux_bandwidth, args.aux_bandwidth)
        exchange = max(
            client.seconds(*home) if args.clients else 0,
            dialable.seconds(*home) if args.clients < args.peers else 0,
            aux.seconds(*fast) if self.with_aux else 0,
        )
        leading = _Load(followers * (_CALLS_BYTES + record), 0)
        exchange += _FIXED_SECONDS + leading.seconds(*(fast if self.with_aux else home))
        prepare = parameters * (_GPU_SECONDS if args.gpus else _CPU_SECONDS)
        apply = parameters * _CPU_SECONDS if local else prepare  # a merge is mostly the host's unpacking and hashing
        idle = prepare + (0 if local else apply) if rules.overlap else prepare + exchange + apply
        compute = rules.batch_or(USUAL_BATCH) / args.peers / args.samples_per_second
        seconds = max(compute + idle, prepare + exchange + apply)
        # A trainer stops once it holds a whole step's samples.
        computing = min(seconds - idle, compute * args.peers)

        calls = _CALLS_BYTES + _HEARTBEAT_BYTES * seconds
        leader = _Load(followers * (calls + record), followers * calls)
        weights = ((client, args.clients), (dialable, args.peers - args.clients))
        trainers = _Load(
            sum(load.up * count for load, count in weights), sum(load.down * count for load, count in weights)
        )
        trainers = trainers.plus(leader.down, leader.up)
        if self.with_aux:
            aux = aux.plus(leader.up, leader.down)
        else:
            trainers = trainers.plus(leader.up, leader.down)

        copy = 4 * parameters
        state = _OPTIMIZER_COPIES[optim]
        momentum = local and rules.outer_momentum > 0
        books = 2 + momentum if local else 1  # the shared weights and the anchor, or the sum of gradients
        shared = 1 + (momentum if local else state)
        aux_copies = shared + 1  # with the model that is being evaluated
        step = merge_of(codec_of(rules)).result_bytes(parameters, args.peers)
        steps = steps_kept(step, int(shared * copy)) + 3  # with the round under way
        backup = copy * (shared + local * (1 + state))
        return Forecast(
            round_seconds=seconds,
            samples=computing * args.peers * args.samples_per_second,
            goodput=computing / seconds,
            sent_bytes=trainers.up / args.peers,
            received_bytes=trainers.down / args.peers,
            aux_monthly_bytes=(aux.up + aux.down) * 30 * _DAY / seconds if self.with_aux else None,
            trainer_memory_bytes=_TRAINER_BYTES + self.frozen_bytes + copy * (2 + state + books),
            aux_memory_bytes=_AUX_BYTES + _EVALUATION_BYTES + copy * aux_copies if self.with_aux else None,
            disk_bytes=_SNAPSHOTS * shared * copy + steps * step + _BACKUPS * backup + _EXPORTS * copy,
            days=total_steps * seconds / _DAY,
        )
