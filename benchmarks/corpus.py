"""A peer's start and memory, over the size of its data: the standard library's source, numbered and repeated."""

import json
import tempfile
import time
from pathlib import Path

from potluck.peer.data.builtin import stdlib_files
from potluck.testing.swarm import Swarm

TEXT = "".join(path.read_text("utf-8") for path in stdlib_files())

if __name__ == "__main__":
    for megabytes in (20, 2000):
        with tempfile.TemporaryDirectory() as root:
            with (path := Path(root) / "data.jsonl").open("w") as file:
                for number in range(megabytes * 1000):
                    start = number * 1000 % (len(TEXT) - 1000)
                    file.write(json.dumps({"text": f"{number} {TEXT[start : start + 950]}"}) + "\n")
            swarm, began = Swarm(Path(root)), time.time()
            try:
                peer = swarm.command("peer", "peer", "tiny-lm", dataset=path)
                first = peer.wait_for_step(1)["time"] - began
                peer.wait_for_step(30)
                status = Path(f"/proc/{peer.process.pid}/status").read_text()
            finally:
                swarm.close()
            peak = int(status.partition("VmHWM:")[2].split()[0]) / 1024
            print(f"{path.stat().st_size / 1e6:.0f} MB: first step after {first:.0f} s, peak memory {peak:.0f} MiB")
