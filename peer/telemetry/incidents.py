"""Which events are shown to everyone who watches a run."""

from typing import Any

from potluck.peer.protocol.summary import Incident
from potluck.peer.telemetry.events import printable

# Where an event's own message can hold a path of this machine, other words are shown.
_INCIDENTS: dict[str, str | None] = {
    **dict.fromkeys(("round_failed", "offence", "amended", "repair", "network_restarted", "peer_left", "diverged")),
    "leader_lost": "The round's leader was lost",
    "fork": "Steps after a fork or a rollback were given up",
    "upload_failed": "An upload to the Hub failed",
    "eval_failed": "Measuring the held-out loss failed",
}


def incident_in(event: dict[str, Any]) -> Incident | None:
    text = event["event"] in _INCIDENTS and (_INCIDENTS[event["event"]] or event.get("message"))
    return Incident(event["time"], printable(text)[:400]) if text else None
