"""The settings that only a command has: those of `status`, `local`, `plan`, and the founder's commands."""

import re
from dataclasses import dataclass

from potluck.peer.config.arguments import MAX_COUNT, check_name
from potluck.peer.config.fields import Settings, setting
from potluck.peer.errors import UsageError

DOWNLINK = 5  # times a member's uplink, where nobody knows better


@dataclass(kw_only=True)
class StatusArguments(Settings):
    """Output"""

    json: bool = setting(False, "Print one JSON object")


@dataclass(kw_only=True)
class LocalArguments(Settings):
    """Local swarm"""

    peers: int = setting(3, "Trainers to start", least=1, most=64)


@dataclass(kw_only=True)
class PlanArguments(Settings):
    """The swarm to plan for"""

    peers: int = setting(3, "Trainers", least=1, most=1024)
    samples_per_second: float | None = setting(None, "One trainer's speed with no network", least=1e-6, most=1e12)
    gpus: bool = setting(False, "The trainers encode and apply steps on GPUs, and not on one core of a CPU")
    clients: int = setting(0, "How many of the trainers cannot be dialled", least=0)
    download: float | None = setting(None, "A trainer's downlink in Mbit/s; unset means 5 times bandwidth", least=1e-3)
    aux_bandwidth: float = setting(1000.0, "The auxiliary peer's link in Mbit/s", least=1e-3, most=1e7)
    parameters: int | None = setting(None, "Trainable parameters, in place of the model's", least=1, most=10**13)
    show_batches: bool = setting(False, "Print the first training batches, decoded, with what is scored in them")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.clients > self.peers:
            raise UsageError("clients is above peers")

    def downlink(self, uplink: float) -> float:
        return self.download or DOWNLINK * uplink


def seconds_in(duration: str) -> float | None:
    if duration == "never":
        return None
    if not (match := re.fullmatch(r"(\d{1,6}(?:\.\d+)?)([smhdw])", duration)):
        raise ValueError(f"expected a time such as 90m, 12h or 7d, or never, got {duration!r}")
    return float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}[match[2]]


@dataclass(kw_only=True)
class AdminArguments(Settings):
    """Founder"""

    name: str | None = setting(None, "Whom the invite is for. Their work is credited to this name", check=check_name)
    expires: str = setting("never", "How long the invite admits, such as 12h or 7d", check=seconds_in)
    from_step: int | None = setting(
        None, "The first step to make with the change; unset means the next", least=1, most=MAX_COUNT
    )
    force: bool = setting(False, "Make the change although it looks like a slip")
