"""Two trainers fine-tune a Hub model on local files, and then a plain loop does so with the same batches.

Arguments: the files, then any of the bundled configs `lora` and `causal-lm`.
"""

import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM

from potluck import HFTrainerArguments
from potluck.cli import read_command
from potluck.peer.data.corpus import Corpus
from potluck.peer.data.order import SLOTS
from potluck.peer.models.factory import ModelFactory
from potluck.peer.tasks.datasets import open_dataset
from potluck.peer.training.samples import Samples
from potluck.testing.swarm import Swarm, assert_one_history, positions


def padded(samples, column):
    return torch.nn.utils.rnn.pad_sequence(
        [torch.as_tensor(sample[column]).long() for sample in samples], batch_first=True, padding_value=-100
    )


def loss_of(model, samples):
    """Its sum, and the tokens in it."""
    labels = padded(samples, "labels")
    tokens = int((labels[:, 1:] >= 0).sum())
    return model(padded(samples, "input_ids").clamp(min=0), labels=labels).loss * tokens, tokens


@torch.no_grad()
def held_out_loss(model, samples):
    parts = [loss_of(model.eval(), samples[start : start + 4]) for start in range(0, len(samples), 4)]
    return float(sum(loss for loss, _ in parts)) / sum(tokens for _, tokens in parts)


def in_one_process(args, samples, trainers, measured_at):
    """Only the samples come from Potluck."""
    model = AutoModelForCausalLM.from_pretrained(args.model_name_or_path, dtype=torch.float32)
    torch.manual_seed(args.seed)
    if args.lora_r:
        config = peft.LoraConfig(r=args.lora_r, lora_alpha=2 * args.lora_r, target_modules="all-linear")
        model = peft.get_peft_model(model, config)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if (p.ndim > 1) == decays], "weight_decay": args.weight_decay * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, eps=args.adam_epsilon)
    losses = {0: held_out_loss(model, samples.held_out())}
    for step, event in trainers[0].steps.items():
        batch = [samples.part(p // SLOTS).samples[p % SLOTS] for peer in trainers for p in positions(peer, step)]
        assert len(batch) == event["samples"]
        tokens = sum(int((sample["labels"][1:] >= 0).sum()) for sample in batch)
        for start in range(0, len(batch), 8):
            (loss_of(model.train(), batch[start : start + 8])[0] / tokens).backward()
        torch.nn.utils.clip_grad_norm_(trained, args.max_grad_norm)
        for group in optimizer.param_groups:
            group["lr"] = event["learning_rate"]
        optimizer.step()
        optimizer.zero_grad()
        if step in measured_at:
            losses[step] = held_out_loss(model, samples.held_out())
    return losses


def compare(config, files, root):
    swarm, began = Swarm(root), time.monotonic()
    try:
        first = swarm.command("first", "peer", config, dataset=files, share_data=True, min_trainers=2)
        trainers = [first, swarm.command("second", *first.printed_line[1:])]
        assert_one_history(*[trainer.finish() for trainer in trainers])
    finally:
        swarm.close()
    minutes, last = (time.monotonic() - began) / 60, first.steps[max(first.steps)]
    args = HFTrainerArguments.pick(read_command(["peer", config, "--dataset", files])[1])
    task = ModelFactory(args, first.folder / "run-files", root).task
    samples = Samples(task, open_dataset(Corpus.named_by(args), args, root), args.seed)
    swarms = {event["step"]: event["loss"] for event in first.events("eval")}
    alone = in_one_process(args, samples, trainers, swarms)
    count = sum(event["samples"] for event in first.steps.values())
    print(f"{config}: {count} samples in {minutes:.1f} min, {last['sent_bytes'] / last['step'] / 1e6:.1f} MB a step")
    for step, loss in swarms.items():
        print(f"  step {step:>3}: swarm {loss:.4f}, one process {alone[step]:.4f}", flush=True)


if __name__ == "__main__":
    corpus = sys.argv[1] if sys.argv[1:] else f"{sysconfig.get_path('stdlib')}/*.py"
    for name in sys.argv[2:] or ("lora", "causal-lm"):
        with tempfile.TemporaryDirectory() as folder:
            compare(name, corpus, Path(folder))
