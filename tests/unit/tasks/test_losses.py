"""The tasks' losses are those of the models themselves, without a float32 copy of all the logits."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from potluck.peer.models import loading
from potluck.peer.tasks import losses, next_token, seq2seq

from support import tiny
from support.marks import DEVICES


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(losses, "CHUNK_VALUES", 150)


def plain(logits, targets):
    return torch.nn.functional.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), reduction="sum")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "rounding"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-6), (torch.half, 2**-9)])
@pytest.mark.parametrize("factor", [1024.0, -3.0])
def test_chunks_give_the_value_and_the_gradient_of_the_whole(small_chunks, device, dtype, rounding, factor):
    torch.manual_seed(0)
    logits, targets = 4 * torch.randn(2, 10, 50), torch.randint(50, (2, 10))
    targets[0, 2:7], targets[1, 0] = losses.IGNORED, 0
    logits[1, 0, 0], logits[1, 1, targets[1, 1] - 1] = 16, -torch.inf  # a sure token, and a forbidden one
    logits, targets = logits.to(device, dtype).requires_grad_(), targets.to(device)
    ours, theirs = losses.summed_cross_entropy(logits, targets), plain(logits, targets)
    torch.testing.assert_close(ours, theirs)
    gradients = [torch.autograd.grad(factor * loss, logits)[0] for loss in (ours, theirs)]
    torch.testing.assert_close(*gradients, rtol=rounding, atol=2e-7 * abs(factor))


def test_only_the_logits_as_they_came_are_kept(small_chunks):
    logits, kept = torch.randn(40, 50, dtype=torch.bfloat16, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.nbytes), lambda _: None):
        losses.summed_cross_entropy(logits, torch.zeros(40, dtype=torch.long))
    assert logits.nbytes <= sum(kept) < 1.2 * logits.nbytes


@pytest.mark.gpu
@pytest.mark.whole_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_chunks_take_no_longer_on_a_gpu_and_half_the_memory(dtype):
    logits = torch.randn(4096, 128256, dtype=dtype, device="cuda", requires_grad=True)
    targets, costs = torch.randint(128256, (4096,), device="cuda"), []
    for loss in (losses.summed_cross_entropy, plain):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        for repeat in range(12):
            if repeat == 2:
                start.record()
            torch.autograd.grad(loss(logits, targets), logits)
        end.record()
        end.synchronize()
        costs.append((start.elapsed_time(end), torch.cuda.max_memory_allocated() - before))
    assert costs[0][0] < 1.05 * costs[1][0], costs
    assert costs[0][1] < 0.5 * costs[1][1], costs


def assert_is_the_models_own_loss(task, model):
    records = [task.clean({column: row[column] for column in task.columns}) for row in tiny.rows(12)]
    batch = task.collate(list(task.samples(records, np.random.RandomState(0))))
    ours, theirs = task.loss(model.eval(), batch), model(**batch).loss
    torch.testing.assert_close(ours, theirs)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    torch.testing.assert_close(*(torch.autograd.grad(loss, trained, allow_unused=True) for loss in (ours, theirs)))


@pytest.mark.parametrize("kind", next_token.PLAIN_DECODERS)
def test_a_decoders_loss_is_its_own_with_caps_scales_and_windows(small_chunks, kind):
    own = {
        "gemma2": {"final_logit_softcapping": 0.1, "sliding_window": 4},
        "granite": {"logits_scaling": 0.1},
        "gemma3_text": {"sliding_window": 4},
        "mistral": {"sliding_window": 4},
    }
    sizes = tiny.CONFIGS["llama"] | {"num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": 16}
    task, config = tiny.task(seq_length=24), AutoConfig.for_model(kind, **sizes | own.get(kind, {}))
    assert_is_the_models_own_loss(task, loading.new_model(task, config))


@pytest.mark.parametrize("kind", seq2seq.PLAIN_LOSSES)
def test_an_encoder_decoders_loss_is_its_own(small_chunks, kind):
    task, sizes = tiny.task(task="seq2seq"), tiny.CONFIGS["t5"] | {"num_decoder_layers": 1}
    if "t5" not in kind:
        each = {"layers": 1, "ffn_dim": 32, "attention_heads": 2}
        sizes = sizes | {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in each.items()}
    assert_is_the_models_own_loss(task, loading.new_model(task, AutoConfig.for_model(kind, **sizes)))


@pytest.mark.parametrize("kind", ["bert", "albert", "distilbert"])
def test_a_masked_models_loss_is_its_own(small_chunks, kind):
    task = tiny.task(task="masked-lm", seq_length=24)
    assert_is_the_models_own_loss(task, tiny.model(task, kind))
