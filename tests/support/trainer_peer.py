"""Trains one model with CollaborativeTrainer and its copy with a plain loop, each alone in a run, and compares them."""

import copy
import json
import sys
from pathlib import Path

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from potluck import (
    CollaborativeArguments,
    CollaborativeOptimizer,
    CollaborativeTrainer,
    TrainingPeerArguments,
    UpdateArguments,
)
from potluck.peer.data.order import shuffled
from potluck.testing.toy import DEVICE

kind, sync = sys.argv[1:]
LOOPBACK, COUNT, SEED, BATCH = ["/ip4/127.0.0.1/tcp/0"], 20, 7, 6
torch.manual_seed(0)
sizes = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
if kind == "classifier":  # it accepts num_items_in_batch and ignores it
    config = transformers.BertConfig(
        **sizes, intermediate_size=32, hidden_dropout_prob=0, attention_probs_dropout_prob=0
    )
    model = transformers.BertForSequenceClassification(config)
else:  # Trainer does not see that it shifts its labels
    config = transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
twin, untrained = copy.deepcopy(model).to(DEVICE), copy.deepcopy(model)
data = [{"input_ids": torch.randint(1, 32, (2 + 7 * number % 13,)), "note": "unused"} for number in range(COUNT)]


def collate(rows):
    assert all(row.keys() == {"input_ids"} for row in rows)
    ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    labels = ids[:, 0] % 2 if kind == "classifier" else ids.masked_fill(ids == 0, -100)
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": labels}


def rounds(**more):
    return CollaborativeArguments(sync=sync, compression="none", overlap=False, **more)


args = transformers.TrainingArguments(
    "out",
    use_cpu=DEVICE.type == "cpu",
    optim="adamw_torch_fused",
    per_device_train_batch_size=2,
    gradient_accumulation_steps=3,
    num_train_epochs=2,
    learning_rate=0.01,
    adam_epsilon=1e-4,
    lr_scheduler_type="cosine",
    warmup_steps=0.25,
    max_grad_norm=1.0 if kind == "classifier" else 2.0,
    activation_checkpointing=True,
    data_seed=SEED,
    logging_steps=1,
    eval_strategy="epoch",
    save_steps=4,
    disable_tqdm=True,
)
trainer = CollaborativeTrainer(
    model, args, collate, data, data[:4], peer_args=TrainingPeerArguments(host_maddrs=LOOPBACK), collab_args=rounds()
)
trainer.accelerator.scaler = torch.amp.GradScaler(DEVICE.type, init_scale=1024)  # as fp16 has on a GPU
output = trainer.train()

reports = []
with CollaborativeOptimizer(
    twin,
    lambda params: torch.optim.AdamW(params, lr=0.01, eps=1e-4, weight_decay=0),
    rounds(target_batch_size=BATCH),
    TrainingPeerArguments(output_dir="plain", host_maddrs=LOOPBACK),
    UpdateArguments(total_steps=7, warmup_steps=2, lr_scheduler_type="cosine", max_grad_norm=args.max_grad_norm),
    on_step=reports.append,
) as optimizer:
    while not optimizer.finished:
        places = [divmod(position, COUNT) for position in optimizer.take_samples(BATCH)]
        indices = [shuffled([place], COUNT, (SEED, passes))[0] for passes, place in places]
        batch = collate([{"input_ids": data[index]["input_ids"]} for index in indices])
        loss = twin(**{name: values.to(DEVICE) for name, values in batch.items()}).loss
        loss.backward()
        weight = BATCH if kind == "classifier" else int((batch["labels"][:, 1:] != -100).sum())
        optimizer.step(batch_size=BATCH, weight=weight, loss=loss)


def distance(other):
    pairs = zip(model.parameters(), other.parameters(), strict=True)
    return max((a.cpu() - b.cpu()).abs().max().item() for a, b in pairs)


result = {
    "to_plain_loop": distance(twin),
    "to_untrained": distance(untrained),
    "to_last_checkpoint": distance(type(model).from_pretrained("out/checkpoint-7")),
    "training_loss": output.training_loss,
    "logs": trainer.state.log_history,
    "plain_logs": [[report.loss, report.learning_rate] for report in reports],
}
Path("result.json").write_text(json.dumps(result))
