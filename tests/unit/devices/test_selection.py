"""Which device and precision a peer takes, and what it says of one that it cannot use."""

import functools
import types

import pytest
import torch
from safetensors.torch import load_file

from potluck import HFTrainerArguments, UsageError
from potluck.cli import read_command
from potluck.peer.devices import precision, selection
from potluck.peer.devices.hardware import Hardware

from support import tiny
from support.alone import Alone, command

# As c10/cuda/CUDAFunctions.cpp words them.
TOO_OLD = "The NVIDIA driver on your system is too old (found version 12080). Please update your GPU driver by ..."
MISMATCH = "Unexpected error from cudaGetDeviceCount(). Did you run some cuda functions before ...? Error 804: forward"
NO_DRIVER = "Found no NVIDIA driver on your system. Please check that you have an NVIDIA GPU and installed a driver"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Makes one where no GPU is available: with a CPU build of torch, or a CUDA build whose start has this fault."""

    def make(fault=None, card=False):
        def init():
            raise RuntimeError(fault)

        def current_accelerator(check_available=False):
            return torch.device("cuda") if fault and not check_available else None

        monkeypatch.setattr(torch.accelerator, "current_accelerator", current_accelerator)
        monkeypatch.setattr(torch.cuda, "init", init)
        monkeypatch.setattr(selection, "_PCI", tmp_path)
        monkeypatch.setenv("PATH", str(tmp_path))
        for name in selection._HIDING:
            monkeypatch.delenv(name, raising=False)
        (tmp_path / "slot").mkdir()
        (tmp_path / "slot" / "vendor").write_text("0x10de\n" if card else "0x8086\n")
        (tmp_path / "slot" / "class").write_text("0x030200\n")

    return make


@pytest.mark.parametrize("device", ["auto", "cuda"])
@pytest.mark.parametrize(("fault", "words"), [(TOO_OLD, r"12080\). Update the driver"), (MISMATCH, "804.*reboot")])
def test_a_driver_that_torch_cannot_use_is_refused_with_a_remedy(machine, device, fault, words):
    machine(fault)
    with pytest.raises(UsageError, match=f"{words}.*or pass --device cpu$"):
        Hardware(HFTrainerArguments(device=device))


@pytest.mark.parametrize(("fault", "words"), [(None, "built for CPUs only"), (NO_DRIVER, "Install its driver")])
@pytest.mark.parametrize("card", [False, True])
def test_falling_to_the_cpu_is_told_only_beside_a_gpu(machine, fault, words, card):
    machine(fault, card)
    hardware = Hardware(HFTrainerArguments())
    assert str(hardware) == "cpu in float32"
    assert words in hardware.warning if card else hardware.warning is None


@pytest.mark.parametrize("fault", [None, TOO_OLD])
def test_a_user_who_asks_for_the_cpu_hears_nothing(machine, monkeypatch, fault):
    machine(fault, card=True)
    assert Hardware(HFTrainerArguments(device="cpu")).warning is None
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert Hardware(HFTrainerArguments()).warning is None


@pytest.mark.parametrize("device", ["cuda:99", "gpu", "cuda:x", "meta", "xpu"])
def test_a_device_that_is_not_here_is_named(device):
    with pytest.raises(UsageError, match=f"device: {device} is not available here"):
        Hardware(HFTrainerArguments(device=device))


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        *[(6, "float32"), (7, "fp16"), (8, "bf16"), (12, "bf16")],
        *[("gfx906:xnack-", "fp16"), ("gfx1030", "fp16"), ("gfx90a:sramecc+", "bf16"), ("gfx1100", "bf16")],
    ],
)
def test_auto_takes_what_the_card_is_fast_in(monkeypatch, card, expected):
    monkeypatch.setattr(torch.version, "hip", "7.0" if isinstance(card, str) else None)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(major=card, gcnArchName=card)
    )
    args = HFTrainerArguments(device="cuda")
    assert precision.precision_of(args) == precision.DTYPES[expected]
    assert precision.frozen_precision(args) == (torch.bfloat16 if expected == "bf16" else torch.float32)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "auto"),
        ("--bf16", "bf16"),
        ("--fp16 --bf16 false", "fp16"),
        ("--bf16 false", "float32"),
        ("--fp16 false", "float32"),
        ("--precision float32", "float32"),
        ("--precision fp16 --bf16 false", "fp16"),
        ("--precision float32 --bf16", None),
        ("--precision bf16 --bf16 false", None),
    ],
)
def test_the_flags_of_precision_agree_or_are_refused(flags, expected):
    read = functools.partial(HFTrainerArguments.pick, read_command(["peer", *flags.split()])[1])
    if expected:
        assert read().asked_precision == read().changed(seed=1).asked_precision == expected
    else:
        with pytest.raises(UsageError, match="keep one"):
            read()


def test_frozen_weights_follow_auto_but_are_merged_unrounded(monkeypatch, tmp_path):
    monkeypatch.setattr(precision, "_fastest_on", lambda _: torch.bfloat16)
    base = tiny.model(tiny.task(), "llama")
    data = tiny.write_rows(tmp_path / "data.jsonl", tiny.rows(100))
    source = tiny.pretrained(tmp_path / "base", base)
    run = Alone(tmp_path / "run", model_name_or_path=source, lora_r=2, dataset=data, seq_length=16).train(1)
    assert {(p.requires_grad, p.dtype) for p in run.model.parameters()} == {
        (True, torch.float32),
        (False, torch.bfloat16),
    }
    command("merge", run.export())
    merged = load_file(tmp_path / "run" / "model-merged" / "model.safetensors")
    assert torch.equal(merged["model.embed_tokens.weight"], base.model.embed_tokens.weight)


@pytest.mark.gpu
def test_a_real_gpu_is_taken_and_named():
    hardware = Hardware(HFTrainerArguments())
    assert (hardware.facts["device"], hardware.name) == ("cuda:0", torch.cuda.get_device_name())
    assert (hardware.precision == torch.bfloat16) == torch.cuda.is_bf16_supported(including_emulation=False)
