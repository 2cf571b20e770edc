"""A summary as Prometheus metrics."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from potluck.peer.protocol.summary import Condition, Summary


def _family(name: str, help: str, labels: list[str], values: list[tuple[list[str], float | None]]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"potluck_{name}", help, labels=labels)
    for label_values, value in values:
        if value is not None:
            family.add_metric(label_values, value)
    return family


class _Collector(Collector):
    def __init__(self, summary: Summary) -> None:
        self._summary = summary

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """All are gauges, since a rollback lowers even the totals."""
        run = self._summary
        for name, help, value in (
            ("step", "The run's last step", run.step),
            ("total_steps", "The step at which the run ends", run.total_steps),
            ("total_samples", "The samples at which it ends instead", run.total_samples),
            ("samples", "Samples in all steps", run.samples),
            ("loss", "Training loss of the last step", run.loss),
            ("held_out_loss", "The last held-out loss", run.held_out.loss if run.held_out else None),
            ("samples_per_second", "Samples that enter steps", run.samples_per_second or 0),
            ("seconds_left", "Until the run ends, at its present pace", run.seconds_left),
            ("trainers", "Trainers present", sum(peer.trains for peer in run.peers)),
        ):
            yield _family(name, help, [], [([], value)])
        yield _family("state", "1 for the run's state", ["state"], [([s], s == run.state) for s in get_args(Condition)])
        yield _family("credit", "Samples by name", ["name"], [([c.name], c.samples) for c in run.leaderboard])
        trainers = [([peer.id, peer.nickname or peer.name or ""], peer) for peer in run.peers if peer.trains]
        for name, help in (("samples_per_second", "A trainer's speed"), ("waiting", "Its share of time spent waiting")):
            yield _family(f"peer_{name}", help, ["peer", "name"], [(who, getattr(p, name)) for who, p in trainers])


def exposition(summary: Summary) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Collector(summary))
    return generate_latest(registry)
