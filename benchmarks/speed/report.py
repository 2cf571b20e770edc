"""A benchmark's figures: printed as they come, and kept with its plot in outputs/bench."""

import json
import platform
import re
from pathlib import Path

from matplotlib.figure import Figure
from trial import ROOT

from potluck import CollaborativeArguments
from potluck.cli.forecast import Swarm
from potluck.peer.config.command_arguments import PlanArguments

FOLDER = ROOT / "outputs" / "bench"
RUNS = FOLDER / "runs"  # the simulated ones, which several benchmarks share
OURS, THEIRS = "#d9642c", "#7a8794"


def hardware():
    processors = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    congestion = Path("/proc/sys/net/ipv4/tcp_congestion_control").read_text().strip()
    return f"{len(processors)} x {processors[0]}, TCP {congestion}"


def forecast(settings, parameters, *, with_aux=False, **swarm):
    rules = CollaborativeArguments(**settings).resolved()
    return Swarm(PlanArguments(**swarm), rules.bandwidth or 100, with_aux).forecast(rules, parameters, "adamw")


def _shown(value):
    if isinstance(value, list):
        return "/".join(map(_shown, value))
    return f"{value:.4g}" if isinstance(value, float) else str(value)


class Report:
    def __init__(self, name):
        self._name, self.runs, self.targets, self.forecasts = name, {}, {}, {}
        FOLDER.mkdir(parents=True, exist_ok=True)
        print(f"\n== {name}, on {hardware()}", flush=True)

    def _say(self, line):
        print(line, flush=True)
        kept = {"hardware": hardware(), "runs": self.runs, "targets": self.targets, "forecasts": self.forecasts}
        (FOLDER / f"{self._name}.json").write_text(json.dumps(kept, indent=1))

    def add(self, name, figures):
        self.runs[name] = figures
        self._say(f"{name}: " + ", ".join(f"{key} {_shown(value)}" for key, value in figures.items()))
        return figures

    def target(self, what, value, *, least=None, most=None):
        met = value >= least if most is None else value <= most
        self.targets[what] = {"value": value, "least": least, "most": most, "met": bool(met)}
        bound = f"at least {_shown(least)}" if most is None else f"at most {_shown(most)}"
        self._say(f"  {'met   ' if met else 'MISSED'} {what}: {_shown(value)}, for {bound}")

    def compare(self, what, predicted, measured):
        self.forecasts[what] = error = predicted / measured - 1
        self._say(f"  {'met   ' if abs(error) <= 0.2 else 'MISSED'} potluck plan, {what}: {error:+.0%}")

    def axes(self, count=1, height=3.2):
        self._figure = Figure(figsize=(9, height), layout="constrained")
        axes = self._figure.subplots(1, count, squeeze=False)[0]
        for each in axes:
            each.spines[["top", "right"]].set_visible(False)
        return axes

    def save_plot(self):
        self._figure.savefig(FOLDER / f"{self._name}.png", dpi=90)


def bars(axes, values, label, form="{:.3g}", names=True):
    colours = [OURS if name.startswith("Potluck") else THEIRS for name in values]
    axes.bar_label(axes.barh(list(values), list(values.values()), color=colours), fmt=form, padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set_xlabel(label)
    axes.tick_params(left=False, labelleft=names)
