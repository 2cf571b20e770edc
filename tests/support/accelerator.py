"""Puts a peer on the stand-in accelerator of device/, and reads what that has logged."""

import json
from pathlib import Path

from potluck.testing.startup import starting_with
from potluck.testing.swarm import read_lines


def on_device(**options):
    """The environment of a peer on the stand-in accelerator of device/stand_in.py. It can be joined to FAULTY with `|`.

    memory: its size in bytes. bf16=False: that type is only emulated. broken=True: every kernel fails, as on an
    unsupported card. one_thread=True: like MPS, it has no streams or float64, and logs a second thread as a violation.
    """
    assert options.keys() <= {"memory", "bf16", "broken", "one_thread"}
    return starting_with(Path(__file__).with_name("device") / "startup.py") | {
        "POTLUCK_TEST_DEVICE": json.dumps(options)
    }


ON_DEVICE = on_device()


def device_log(peer, kind=None, steps=None, **where):
    """What the stand-in accelerator has logged: all of it, or what lies between two step events, as steps=(3, 4).

    Every entry has kind, time, pid, thread, side_stream and caller. The kinds, with their own fields, are
    transfer (direction: to_host or to_device, bytes, pinned), sync (why), out_of_memory (bytes),
    violation (during, other), hub_kernels (where transformers would fetch some for a GPU), and step_called and
    step_returned around each CollaborativeOptimizer.step().
    """
    start, stop = [peer.steps[step]["time"] for step in steps] if steps else (peer.began, peer.ended)
    where |= {"kind": kind} if kind else {}
    entries = read_lines(peer.folder / "device.jsonl")
    return [entry for entry in entries if start <= entry["time"] < stop and where.items() <= entry.items()]


def bytes_moved(peer, steps=None, **where):
    return sum(entry["bytes"] for entry in device_log(peer, "transfer", steps, **where))


def by_batch(peer, kind, steps=None, thread="MainThread"):
    """A list of one thread's entries for each batch, from one return of the optimizer's step() to the next."""
    batches = [[]]
    for entry in device_log(peer, steps=steps, thread=thread):
        if entry["kind"] == "step_returned":
            batches.append([])
        elif entry["kind"] == kind:
            batches[-1].append(entry)
    return batches[1:-1]
