"""Four paced trainers on home links, with a fifth that is thirty times slower in one way, or that stalls."""

import itertools
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from report import bars
from trial import HOME, PACE, Trial

SLOWER, ROUNDS, SETTLING = 30, 10, 4
STALL_SECONDS, STALL_EVERY = 5, 25
MODES = {"gradients": 1, "local": 10}  # matrices of a million values
FIFTHS = {  # its pace and its link. It states the usual uplink, so the leader has to find out
    "uplink": (PACE, (HOME[0] / SLOWER, HOME[1])),
    "downlink": (PACE, (HOME[0], HOME[1] / SLOWER)),
    "link": (PACE, (HOME[0] / SLOWER, HOME[1] / SLOWER)),
    "device": (PACE * SLOWER, HOME),
    "stalls": (PACE, HOME),
}


def _stall(peer, done):
    while not done.wait(STALL_EVERY - STALL_SECONDS):
        peer.signal_tree(signal.SIGSTOP)
        time.sleep(STALL_SECONDS)
        peer.signal_tree(signal.SIGCONT)


def _measure(sync, fifth):
    settings, done = {"sync": sync, "target_batch_size": 80, "bandwidth": HOME[0]}, threading.Event()
    with Trial(5 if fifth else 4) as trial:
        pace, trial.limits[trial.names[-1]] = FIFTHS.get(fifth, (PACE, HOME))
        paces = [PACE] * (len(trial.names) - 1) + [pace]
        trial.start("Potluck", {"name": "Matrices", "count": MODES[sync]}, settings, paces=paces).go()
        if fifth == "stalls":
            threading.Thread(target=_stall, args=(trial.peers[-1], done)).start()
            trial.callback(done.set)
        run, last = trial.measure(ROUNDS, SETTLING), trial.peers[-1]
        steps = range(SETTLING + 1, SETTLING + ROUNDS + 1)
        samples = sum(trial.peers[0].steps[step]["samples"] for step in steps)
        times = [trial.peers[0].steps[step]["time"] for step in range(1, steps.stop)]
        told = [event["message"] for name in ("advice", "outpaced") for event in last.events(name)]
        return {
            "pace": samples / (ROUNDS * run["round"]),
            "its_steps": sum(bool(last.steps.get(step, {}).get("own_samples")) for step in steps),
            "longest_round": max(later - earlier for earlier, later in itertools.pairwise(times)),
            "failed_rounds": run["failed_rounds"],
            "told": [text for text in told if not text.startswith("This peer waits")][:1],
        }


def stragglers(report):
    shares = {}
    with ThreadPoolExecutor(len(MODES)) as threads:  # paced swarms this small leave the cores idle
        for fifth in (None, *FIFTHS):
            for sync, run in zip(MODES, threads.map(_measure, MODES, [fifth] * len(MODES)), strict=True):
                report.add(f"{sync}, {fifth or 'four alone'}", run)
                if fifth:
                    shares[f"Potluck, {sync}, {fifth}"] = run["pace"] / report.runs[f"{sync}, four alone"]["pace"]
    for name, share in shares.items():
        report.target(name, share, least=0.95)
    bars(*report.axes(), shares, "The swarm's pace, over that without the fifth", "{:.0%}")
