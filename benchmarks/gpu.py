"""Usage: gpu.py [NAME ...]. On one GPU of 80 GB, with random weights so that nothing is downloaded.

docs/hardware.md describes each benchmark.
"""

import functools
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from potluck.peer.models import loading
from potluck.testing.swarm import POTLUCK, Swarm

ONE_B = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 18, "num_attention_heads": 16}
SEVEN_B = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32}
COMMON = {"dataset": "builtin:python-stdlib", "max_eval_samples": 8, "learning_rate": 1e-4, "seq_length": 1024}
ALL_CORES = {"OMP_NUM_THREADS": str(psutil.cpu_count(logical=False))}
BATCH, ROUND_SECONDS, CARD_BYTES = 16, 60, 24e9
MODES = ("local", "gradients")


def apart(function, *arguments):
    """In a process of its own, which gives the whole card back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def plain_speeds(compiled):
    """Tokens a second: with a step after every batch, as in local mode, and with none, as in a round of gradients."""
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **ONE_B)).train()
        ids = torch.randint(256, (BATCH, COMMON["seq_length"]))
    optimizer, forward = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), model
    if compiled:
        forward = torch.compile(model)
    speeds = {}
    for sync in MODES:
        for number in range(-4, 24):
            if number == 0:
                torch.cuda.synchronize()
                began = time.monotonic()
            with torch.autocast("cuda", torch.bfloat16):
                loss = forward(ids, labels=ids, use_cache=False).loss
            loss.backward()
            if sync == "local":
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
        torch.cuda.synchronize()
        speeds[sync] = 24 * ids.numel() / (time.monotonic() - began)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {model.num_parameters():,} parameters")
    return speeds


def timed_round(swarm, sync, plain, *, with_aux=False, **own):
    """The first step is short, and warms up. An amendment then makes the next as long as a round of the plain loop."""
    AutoConfig.for_model("llama", **ONE_B).save_pretrained(swarm.root / "llama")
    run = COMMON | {"model_config_path": swarm.root / "llama", "tokenizer_path": "builtin:bytes", "sync": sync}
    run |= {"per_device_train_batch_size": BATCH, "target_batch_size": 32 * BATCH, "total_steps": 100}
    if with_aux:
        founder = swarm.command("aux", "aux", **run, device="cpu", env=ALL_CORES)
        peer = swarm.command("peer", "peer", **founder.address, **own, env=ALL_CORES)
    else:
        founder = peer = swarm.command("peer", "peer", **run | own, env=ALL_CORES)
    founder.wait_for("ready")
    target = round(ROUND_SECONDS * plain / COMMON["seq_length"] / BATCH) * BATCH
    amend = ["amend", "--target_batch_size", str(target), "--from_step", "2", "--force"]
    amend += ["--output_dir", str(founder.folder)]
    subprocess.run([*POTLUCK, *amend], check=True, capture_output=True)
    before, after = peer.wait_for_step(1), peer.wait_for_step(2)
    seconds = after["time"] - before["time"]
    speed = after["samples"] * COMMON["seq_length"] / seconds
    figures = {"tokens_a_second": round(speed), "plain_loop": round(plain), "share": round(speed / plain, 3)}
    figures |= {"round": round(seconds, 1), "exchange": round(after["exchange_seconds"], 1)}
    print(sync, "with an auxiliary peer" * with_aux, own or "", json.dumps(figures), flush=True)
    for event in (event for name in ("round_failed", "repair", "offloaded") for event in peer.events(name)):
        print(" ", event["message"])


def in_new_swarm(work, *arguments, **settings):
    with tempfile.TemporaryDirectory() as root:
        swarm = Swarm(Path(root))
        try:
            work(swarm, *arguments, **settings)
        except BaseException:
            print(swarm.outputs())
            raise
        finally:
            swarm.close()


VARIANTS = {
    "speed": {},
    "with_aux": {"with_aux": True},
    "saving": {"backup_every_steps": 1},
    "compiled": {"torch_compile": True},
}


def gpu_bytes_in_use():
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.run(query, capture_output=True, check=True).stdout.split()[0]) * 2**20


def write_base(folder):
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **SEVEN_B), dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="5GB")
    loading.load_tokenizer("builtin:bytes").save_pretrained(folder)
    return torch.cuda.mem_get_info()[1]


def seven_billion(swarm):
    base = swarm.root / "base"
    total = apart(write_base, base)
    settings = {"model_name_or_path": base, "lora_r": 16, "gradient_checkpointing": True}
    settings |= {"target_batch_size": 64, "total_steps": 6, "per_device_train_batch_size": "auto", "min_trainers": 1}
    peer = swarm.command("7b", "peer", **COMMON | settings, gpu_memory_threshold=0.85 * CARD_BYTES / total)
    aux = swarm.command("aux", "aux", **peer.address, device="cpu")
    peak = aux_peak = 0
    for _ in range(1000):
        if peer.process.poll() is not None:
            break
        peak = max(peak, gpu_bytes_in_use())
        if aux.process.poll() is None:
            aux_peak = max(aux_peak, psutil.Process(aux.process.pid).memory_info().rss)
        time.sleep(0.2)
    peer.finish(), aux.finish()
    print(
        f"7B: batch {peer.events('batch_size')[0]['size']}, GPU peak {peak / 1e9:.1f} GB, {speed(peer):.1f} samples/s"
    )
    print(f"  held-out loss {[round(event['loss'], 2) for event in peer.events('eval')]}")
    print(f"  backup {(aux.folder / 'state.zip').stat().st_size / 1e6:.0f} MB, auxiliary peer {aux_peak / 1e9:.1f} GB")


def speed(peer):
    steps = peer.events("step")[1:]
    return sum(event["samples"] for event in steps[1:]) / (steps[-1]["time"] - steps[0]["time"])


def main(names):
    if unknown := [name for name in names if name not in (*VARIANTS, "seven_billion")]:
        sys.exit(f"there is no benchmark {unknown[0]}; there are: {', '.join(VARIANTS)}, seven_billion")
    if not torch.cuda.is_available():
        sys.exit("this needs a GPU, and torch finds none")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    plain = functools.cache(functools.partial(apart, plain_speeds))
    for name in names or ["speed"]:
        if name == "seven_billion":
            in_new_swarm(seven_billion)
        for sync in MODES if name in VARIANTS else ():
            in_new_swarm(timed_round, sync, plain(name == "compiled")[sync], **VARIANTS[name])


if __name__ == "__main__":
    main(sys.argv[1:])
