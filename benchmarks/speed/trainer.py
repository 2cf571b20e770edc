"""One paced trainer of any system. Its argument is JSON, and it reports in trace.jsonl."""

import contextlib
import json
import sys
import time
from pathlib import Path

import systems
import torch
import workloads

LONGEST_RUN, CHECKPOINTS = 3600, 20


class Pace:
    """Stretches a batch and its optimizer step to `seconds`, as a slower device would. The rest is overhead."""

    def __init__(self, seconds):
        self._seconds, self._owed, self._began = seconds, 0.0, 0.0

    def start(self, *_):
        self._began = time.perf_counter()

    def stop(self, *_):
        self._owed -= time.perf_counter() - self._began

    def timed(self, optimizer):
        optimizer.register_step_pre_hook(self.start)
        optimizer.register_step_post_hook(self.stop)
        return optimizer

    def compute(self, batch):
        began = time.perf_counter()
        batch()
        time.sleep(max(self._owed + self._seconds - (time.perf_counter() - began), 0))
        self._owed += self._seconds - (time.perf_counter() - began)


def train(system, workload, seconds, place, settings, race_seconds=None, hooks=True):
    folder, pace = Path(place["folder"]), Pace(seconds)
    folder.mkdir(exist_ok=True)
    work = getattr(workloads, workload.pop("name"))(**workload)
    with contextlib.ExitStack() as cleanup, (folder / "trace.jsonl").open("w", buffering=1) as trace:
        system = getattr(systems, system)(
            work, pace.timed if hooks else lambda optimizer: optimizer, cleanup, **place, **settings
        )
        print(json.dumps({"address": system.address}), file=trace)
        deadline = time.time() + LONGEST_RUN
        while not (folder.parent / "go").exists() and time.time() < deadline:
            time.sleep(0.02)
        began, saved = time.time(), 0
        if race_seconds:
            system.begin()
        while time.time() < deadline:
            elapsed = time.time() - began
            if race_seconds and system.inner:  # it cannot know its steps ahead, so it follows the clock
                for group in system.inner.param_groups:
                    group["lr"] = work.args.learning_rate * max(min(elapsed / 10, 1 - elapsed / race_seconds), 0)
            is_over = race_seconds and (system.finished or elapsed >= race_seconds)
            if race_seconds and not place["rank"] and (is_over or elapsed >= (saved + 1) * race_seconds / CHECKPOINTS):
                saved = int(CHECKPOINTS * elapsed / race_seconds)
                with system.weights():
                    torch.save(work.model.state_dict(), folder / f"{elapsed:07.1f}.pt")
            if is_over:
                return time.sleep(deadline - time.time())  # leaving would fail the others' exchanges
            positions = system.positions()
            pace.compute(lambda positions=positions: work.backward(positions))
            system.step()
            print(json.dumps([time.time(), system.round]), file=trace)


train(**json.loads(sys.argv[1]))
