"""Which events are shown to everyone who watches a run."""

from collections import deque

from potluck.peer.protocol.summary import MOST_CHARACTERS, MOST_INCIDENTS, Incident

_MOST_UNSTORED = 1000
# Where an event's own message can hold a path of this machine, other words are shown.
_INCIDENTS: dict[str, str | None] = {
    **dict.fromkeys(("round_failed", "offence", "amended", "repair", "network_restarted", "peer_left", "diverged")),
    "stalled": None,
    "leader_lost": "The round's leader was lost",
    "fork": "Steps after a fork or a rollback were given up",
    "upload_failed": "An upload to the Hub failed",
    "eval_failed": "Measuring the held-out loss failed",
}


def incident_text(event: str, message: str | None) -> str | None:
    return _INCIDENTS[event] or message if event in _INCIDENTS else None


class Incidents:
    """The latest incidents, in memory. Any thread may add one."""

    def __init__(self) -> None:
        self._latest: deque[Incident] = deque(maxlen=MOST_INCIDENTS)
        self._unstored: deque[Incident] = deque(maxlen=_MOST_UNSTORED)

    def add(self, time: float, text: str) -> None:
        self._latest.append(incident := Incident(time, text[:MOST_CHARACTERS]))
        self._unstored.append(incident)

    def restore(self, stored: list[Incident]) -> None:
        """Takes those of earlier processes, oldest first."""
        self._latest = deque([*stored, *self._latest], maxlen=MOST_INCIDENTS)

    def latest(self) -> list[Incident]:
        """The newest first."""
        return list(self._latest)[::-1]

    def take_unstored(self) -> list[Incident]:
        return [self._unstored.popleft() for _ in range(len(self._unstored))]
