"""How often a peer speaks."""

from potluck.peer.config.arguments import CollaborativeArguments

HEARTBEAT_INTERVAL = 1.0  # most seconds between a member's calls to its leader
RETRY_SECONDS = 0.25
SURVEY_SECONDS = 4.0  # for a peer's status
SURVEY_SIZE = 32
DELIVERY_SECONDS = 3600  # a peer that is sent a manifest answers once it has fetched any new files
MOST_CLOCK_SKEW = 30  # seconds; well within the life of a DHT record


def report_delay(seconds_left: float | None, *, overlap: bool) -> float:
    """Progress is reported rarely while the step is far off, and after every batch once it is due.

    With overlap a late call for offers keeps nobody waiting, so fewer reports do.
    """
    return 0.0 if seconds_left is None else min(max(seconds_left, 0.0) / (2 if overlap else 3), HEARTBEAT_INTERVAL)


def refresh_delay(args: CollaborativeArguments, seconds_left: float | None, peers: int) -> float:
    """When to look for other peers again: as late as the step could come if the expected number joined."""
    if seconds_left is None:
        return args.default_refresh_period
    grown = max(peers + args.expected_drift_peers, peers * (1 + args.expected_drift_rate))
    return min(max(seconds_left * peers / grown, args.min_refresh_period), args.max_refresh_period)
