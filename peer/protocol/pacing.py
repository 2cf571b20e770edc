"""How often a peer speaks."""

from potluck.peer.config.arguments import CollaborativeArguments

HEARTBEAT_INTERVAL = 1.0  # most seconds between a member's calls to its leader
RETRY_SECONDS = 0.25
_MIN_FAILURE_TIMEOUT = 5.0
SURVEY_SECONDS = 4.0  # for a peer's status
SURVEY_SIZE = 32
DELIVERY_SECONDS = 3600  # a peer that is sent a manifest answers once it has fetched any new files
SMALL_SWARM = 17  # members. Up to sixteen trainers and a server, all hear of everything at once, and from its source
MOST_CLOCK_SKEW = 30  # seconds; well within the life of a DHT record


def failure_timeout(averaging_expiration: float) -> float:
    """Seconds of silence after which a peer is given up. Being late is cheap, but being given up can fork a run."""
    return max(averaging_expiration, _MIN_FAILURE_TIMEOUT)


def crowd(members: int) -> float:
    """How many times less often each member speaks, so that a leader hears about as much in a swarm of any size."""
    return 1.0 if members <= SMALL_SWARM else min(members / 8, 30.0)


def short_delay(members: int) -> float:
    """For which a member keeps back what may soon be out of date."""
    return 0.0 if members <= SMALL_SWARM else crowd(members) / 16


def report_delay(seconds_left: float | None, members: int, *, overlap: bool) -> float:
    """Progress is reported rarely while the step is far off, and after every batch once it is due.

    With overlap a late call for offers keeps nobody waiting, so fewer reports do. A large swarm reports when it is due.
    """
    if members > SMALL_SWARM:
        return max(seconds_left or 0.0, 2 * short_delay(members))
    return 0.0 if seconds_left is None else min(max(seconds_left, 0.0) / (2 if overlap else 3), HEARTBEAT_INTERVAL)


def refresh_delay(args: CollaborativeArguments, seconds_left: float | None, peers: int) -> float:
    """When to look for other peers again: as late as the step could come if the expected number joined."""
    if seconds_left is None:
        return args.default_refresh_period
    grown = max(peers + args.expected_drift_peers, peers * (1 + args.expected_drift_rate))
    return min(max(seconds_left * peers / grown, args.min_refresh_period), args.max_refresh_period)
