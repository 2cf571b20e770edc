"""On one GPU, with random weights so that nothing is downloaded: a 7B base under LoRA, and a peer's speed."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from swarm import Swarm
from transformers import AutoConfig, AutoModelForCausalLM

from potluck.peer.training import models

SEVEN_B = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32}
COMMON = {"dataset": "builtin:python-stdlib", "max_eval_samples": 8, "bf16": True, "learning_rate": 1e-4}
CARD_BYTES = 24e9


def gpu_bytes_in_use():
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.run(query, capture_output=True, check=True).stdout.split()[0]) * 2**20


def write_base(folder):
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **SEVEN_B), dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="5GB")
    models.load_tokenizer("builtin:bytes", None).save_pretrained(folder)
    print(torch.cuda.mem_get_info()[1])


def seven_billion(swarm):
    base = swarm.root / "base"
    total = int(subprocess.run([sys.executable, __file__, base], stdout=subprocess.PIPE, check=True).stdout)
    settings = {"model_name_or_path": base, "lora_r": 16, "seq_length": 1024, "gradient_checkpointing": True}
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


def plain_speed(config, size, batches_in_a_step):
    model = AutoModelForCausalLM.from_config(config).cuda().train()
    optimizer, ids = torch.optim.AdamW(model.parameters()), torch.randint(256, (size, 512), device="cuda")
    for number in range(-4, 64):
        if number == 0:
            torch.cuda.synchronize()
            began = time.monotonic()
        with torch.autocast("cuda", torch.bfloat16):
            model(ids, labels=ids, use_cache=False).loss.backward()
        if (number + 1) % batches_in_a_step == 0:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    torch.cuda.synchronize()
    return 64 * size / (time.monotonic() - began)


def small_model(swarm):
    (config := AutoConfig.for_model("gpt2")).save_pretrained(swarm.root / "gpt2")
    settings = COMMON | {"model_config_path": swarm.root / "gpt2", "tokenizer_path": "builtin:bytes", "total_steps": 4}
    settings |= {"per_device_train_batch_size": 32, "target_batch_size": 4096}
    for number, more in enumerate(({}, {"reuse_grad_buffers": False}, {"sync": "local"})):
        print(f"GPT-2 {more}: {speed(swarm.command(str(number), 'peer', **settings | more).finish()):.0f} samples/s")
    for batches in (64, 1):
        print(f"GPT-2 in a plain loop, a step every {batches}: {plain_speed(config, 32, batches):.0f} samples/s")


if __name__ == "__main__":
    if sys.argv[1:] and Path(sys.argv[1]).is_absolute():
        write_base(sys.argv[1])
        sys.exit()
    for part in (seven_billion, small_model):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as root:
                swarm = Swarm(Path(root))
                try:
                    part(swarm)
                finally:
                    swarm.close()
