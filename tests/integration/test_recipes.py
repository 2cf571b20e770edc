"""The recipes between real peers, each joined with the printed line alone."""

import pytest
from transformers import AutoModelForCausalLM

from potluck import UsageError
from potluck.peer.checkpoint.archive import Archive
from potluck.testing.swarm import assert_one_history

from support import tiny
from support.alone import command
from support.commands import SMALL_COMPRESSOR

pytestmark = [pytest.mark.swarm, pytest.mark.slow]

TOGETHER = {"target_batch_size": 32, "per_device_train_batch_size": 16, "min_trainers": 2, "device": "cpu"}
TOGETHER |= {"learning_rate": 0.01, "share_data": True, "per_device_eval_batch_size": 16}


def test_glen_goes_from_phase_to_phase_with_the_founders_settings(swarm, capsys):
    settings = TOGETHER | {"dataset": tiny.collection(swarm.root), "max_input_length": 16}
    new = tiny.from_scratch(swarm.root / "t5", "t5") | {"decoder_learning_rate": 0.005, "sync": "local"}
    first = swarm.command(
        "first", "peer", task="glen-1", total_steps=8, **settings | new | {"min_trainers": 1}
    ).finish()
    assert first.events("eval")[-1]["loss"] < first.events("eval")[0]["loss"]

    settings |= {"load_pretrained_st5_checkpoint": first.folder / "model", "freeze_embeds": True, "total_steps": 8}
    aux = swarm.command("aux", "aux", task="glen-2", docid_temperature_steps=2, dashboard=False, **settings)
    trainers = [swarm.command("plain", *aux.printed_line[1:])]
    with pytest.raises(UsageError, match="new data needs a new run"):
        command("amend", "--share_data", output_dir=aux.folder, dataset=settings["dataset"])
    odd = swarm.command("odd", *aux.printed_line[1:], per_device_train_batch_size=8).finish(2)
    assert "per_device_train_batch_size is 8 here but 16 in this run" in odd.output
    trainers.append(swarm.command("cached", *aux.printed_line[1:], task="glen-2", grad_cache=True, gc_p_chunk_size=4))
    assert_one_history(*(peer.finish() for peer in (*trainers, aux)))
    assert {peer.events("eval")[-1]["mrr@100"] for peer in trainers} == {aux.events("eval")[-1]["mrr@100"]}
    command("eval", trainers[0].folder / "model")  # which depends on the step, through the temperature
    assert f"held-out loss {aux.events('eval')[-1]['loss']:.4f}" in capsys.readouterr().out


def test_only_the_compressor_is_exchanged(swarm):
    base = tiny.pretrained(swarm.root / "base", AutoModelForCausalLM.from_config(tiny.config("llama")))
    data = tiny.write_rows(swarm.root / "data.jsonl", tiny.repeating(160))
    settings = (
        SMALL_COMPRESSOR
        | TOGETHER
        | {"model_name_or_path": base, "dataset_list": data, "total_steps": 8, "min_trainers": 1}
    )
    aux = swarm.command("aux", "aux", dashboard=False, **settings)
    trainer = swarm.command("trainer", *aux.printed_line[1:], bf16=True)
    assert_one_history(trainer.finish(), aux.finish())
    shared = Archive.open(aux.folder / "state.zip").run.manifest.model.parameters
    assert all(spec.name.startswith("addition.") and len(tiny.WORDS) not in spec.shape for spec in shared)
    assert len({(peer.folder / "model/addition.safetensors").read_bytes() for peer in (aux, trainer)}) == 1
    assert "perplexity_with_another" in trainer.events("eval")[-1]
