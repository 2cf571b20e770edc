"""This process's place among those that torchrun or accelerate launch has started."""

import os
from dataclasses import dataclass
from typing import Self

from potluck.peer.errors import UsageError


@dataclass(frozen=True)
class Place:
    rank: int
    size: int

    @classmethod
    def here(cls) -> Self:
        if "LOCAL_RANK" not in os.environ:
            return cls(0, 1)
        size = int(os.environ.get("WORLD_SIZE", 1))
        if int(os.environ.get("LOCAL_WORLD_SIZE", size)) != size:
            raise UsageError("the launcher spans several machines: make each machine a peer of its own")
        return cls(int(os.environ["LOCAL_RANK"]), size)
