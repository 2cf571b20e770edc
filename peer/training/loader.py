"""Which samples this trainer takes next."""

import itertools
from collections.abc import Iterator

from potluck.peer.data.order import SLOTS
from potluck.peer.optim.collaborative import CollaborativeOptimizer
from potluck.peer.tasks.base import Sample
from potluck.peer.training.samples import Samples
from potluck.peer.training.workload import Workload


class Loader:
    """Gives a trainer its next samples.

    With the run's data, they are those at the positions that the run has dealt to this trainer. With data of its own,
    the trainer goes through that in an order of its own.
    """

    def __init__(self, workload: Workload, optimizer: CollaborativeOptimizer) -> None:
        self._workload, self._optimizer = workload, optimizer
        self._own: tuple[Samples, Iterator[Sample]] | None = None

    def take(self, count: int) -> list[Sample]:
        step = self._optimizer.global_step + 1
        samples = self._workload.samples(step)
        if self._workload.shares_order(step):
            return self._dealt(samples, count)
        if not self._own or self._own[0] is not samples:
            self._own = (samples, samples.in_order())
        return list(itertools.islice(self._own[1], count))

    def _dealt(self, samples: Samples, count: int) -> list[Sample]:
        taken: list[Sample] = []
        while len(taken) < count:
            past = 0
            for number, places in itertools.groupby(
                self._optimizer.take_samples(count - len(taken)), key=lambda position: position // SLOTS
            ):
                if number >= past:
                    part, slots = samples.part(number), (position % SLOTS for position in places)
                    taken += [part.samples[slot] for slot in slots if slot < len(part.samples)]
                    self._optimizer.skip_samples(number * SLOTS + len(part.samples), part.next * SLOTS)
                    past = part.next
        return taken
