"""What fine-tuning reaches with no rate, batch or length given. The data comes with Python."""

import json
import pydoc_data.topics
import random
import sys
import tempfile
import time
from pathlib import Path

from potluck.peer.data import builtin
from potluck.testing.swarm import Swarm

CASES = {
    "notes": {"model_name_or_path": "distilbert/distilgpt2"},
    "summaries": {"model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct", "task": "instruction", "lora_r": 8},
    "t5": {"model_name_or_path": "google/flan-t5-small", "task": "seq2seq"},
    "kinds": {"model_name_or_path": "distilbert/distilbert-base-uncased", "task": "classification"},
}


def write_data(case, folder):
    if case == "notes":
        for name, text in pydoc_data.topics.topics.items():
            if 600 < len(text) < 4500:
                (folder / f"{name}.txt").write_text(text)
        return
    rows = [row for path in builtin.stdlib_files() for _, row in builtin.docstring_rows(path)]
    short = random.Random(0).sample([row for row in rows if case == "kinds" or len(row["prompt"]) < 150], 140)
    for name, some in (("train", short[:80]), ("validation", short[80:])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in some))


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as root:
            (data := Path(root) / "data").mkdir()
            write_data(case, data)
            swarm, began = Swarm(Path(root)), time.time()
            try:
                peer = swarm.command("peer", "peer", dataset=data, env={"OMP_NUM_THREADS": "2"}, **CASES[case]).finish()
            finally:
                swarm.close()
            chosen, losses = peer.wait_for("defaults"), [event["loss"] for event in peer.events("eval")]
            run = ", ".join(f"{name} {chosen[name]}" for name in ("learning_rate", "total_samples"))
            ends = f"{losses[0]:.4f} before, {losses[-1]:.4f} after, {min(losses):.4f} at best of {len(losses)}"
            print(f"{case}: {run}; held-out loss {ends}; {time.time() - began:.0f} s", flush=True)
