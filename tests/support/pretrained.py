"""Runs that start from a tiny pretrained model, their joiners, and a check of their exports."""

import peft
import torch
from transformers import AutoModelForCausalLM

from potluck.peer.models import export_metadata, from_export
from potluck.peer.models.factory import ModelFactory, loaded
from potluck.peer.optim.tensors import ModelTensors, shared_tensors, trainable_in

from support import architectures, tiny
from support.alone import Alone

IDS = torch.tensor([[6, 10, 7, 11, 8]])


def built(kind, saved_as=AutoModelForCausalLM, dtype=torch.float32, **more):
    torch.manual_seed(0)
    return saved_as.from_config(architectures.config(kind, **more), dtype=dtype).eval()


def run_on(folder, base, **settings):
    data = tiny.write_rows(folder / "data.jsonl", tiny.rows(40))
    base = base if isinstance(base, str) else tiny.pretrained(folder / "base", base)
    return Alone(folder, **{"model_name_or_path": base, "dataset": data, "seq_length": 16} | settings)


def joiner(run, **settings):
    factory = ModelFactory(run.factory.args.changed(**settings), run.factory.run_files, run.factory.cache)
    return loaded(factory.model(), shared_tensors(run.model))


def assert_exports_agree(run, **for_peft):
    """With its adapters far from zero, from a peer that holds nothing else."""
    for name, tensor in trainable_in(run.model).items():
        if "lora_" in name:
            tensor.data.normal_(std=0.1)
    batch, opener = run.task.collate(run.samples.first(4)), run.task.model_class
    expected, holder = joiner(run, precision="float32").eval()(**batch).logits, run.factory.holder()
    assert len({ModelTensors.of(each, run.factory.frozen_name).spec for each in (run.model, holder)}) == 1
    run.model = loaded(holder, shared_tensors(run.model))
    args = export_metadata.settings_of(folder := run.export(), {"precision": "float32"})
    opened = [from_export.load_exported(folder, args)[1]]
    if run.task.args.lora_r:
        with_peft = getattr(peft, f"AutoPeft{opener.__name__[4:]}", peft.AutoPeftModel)
        opened.append(with_peft.from_pretrained(folder, dtype=torch.float32, **for_peft))
        from_export.merge(folder, args, folder := run.folder / "merged")
    for each in (*opened, opener.from_pretrained(folder)):
        torch.testing.assert_close(each.eval()(**batch).logits, expected, atol=1e-4, rtol=1e-4)
    return folder
