"""`potluck plan`."""

import json
from dataclasses import asdict
from typing import Any

from potluck.forecast import Forecast, Swarm
from potluck.peer.errors import UsageError
from potluck.peer.settings.arguments import (
    BasePeerArguments,
    CollaborativeArguments,
    HFTrainerArguments,
    PlanArguments,
)
from potluck.peer.startup import slow_imports
from potluck.peer.training.sources import Sources
from potluck.tables import table

_USUAL_MODES = (("gradients", "fp16", False), ("gradients", "int8", True), ("local", "sparse", True))
_HEADINGS = ["Mode", "Round", "Samples", "Goodput", "Sent", "Received", "Memory", "Days"]
_AUX_HEADINGS = ["Aux a month", "Aux memory"]
_LEGEND = """
* The mode of these settings. Days are for total_steps, and an overlapped step grows while its exchange lasts.
Sent and received are one trainer's, in a round. Memory is a trainer's, without activations."""


def plan(values: dict[str, Any]) -> None:
    args, trainer_args = PlanArguments.pick(values), HFTrainerArguments.pick(values)
    rules = CollaborativeArguments.pick(values).settled()
    if args.samples_per_second is None:
        raise UsageError("samples_per_second is not set: give one trainer's speed, as potluck status shows it")
    if not rules.bandwidth:
        raise UsageError("bandwidth is 0: give a trainer's uplink in Mbit/s")
    if not rules.min_trainers <= args.peers <= rules.target_group_size:
        raise UsageError(f"peers is {args.peers}, but must be from min_trainers to target_group_size")
    parameters = args.parameters or _count_parameters(values)
    own = (rules.sync, rules.compression, rules.overlap)
    modes = [
        rules.pick(rules.stated() | {"sync": sync, "compression": compression, "overlap": overlap})
        for sync, compression, overlap in dict.fromkeys([*_USUAL_MODES, own])
    ]
    steps = trainer_args.total_steps
    forecasts = {
        with_aux: [(mode, swarm.forecast(mode, parameters, trainer_args.optim, steps)) for mode in modes]
        for with_aux in ((False, True) if args.clients < args.peers else (True,))
        if (swarm := Swarm(args, rules.bandwidth, with_aux))
    }
    if values.get("json"):
        rows = [
            {"sync": m.sync, "compression": m.compression, "overlap": m.overlap, "aux": with_aux, **asdict(forecast)}
            for with_aux, found in forecasts.items()
            for m, forecast in found
        ]
        return print(json.dumps({"parameters": parameters, "forecasts": rows}))
    print(f"{parameters:,} parameters, {steps:,} steps of at least {rules.target_batch_size:,} samples")
    links = f"{rules.bandwidth:g} Mbit/s up and {args.downlink(rules.bandwidth):g} down"
    print(f"{args.peers} trainers at {args.samples_per_second:g} samples/s each, on {links}")
    for with_aux, found in forecasts.items():
        print(
            f"\nWith an auxiliary peer that assists, on {args.aux_bandwidth:g} Mbit/s:"
            if with_aux
            else "\nWithout an auxiliary peer:"
        )
        lines = [[_name(mode) + " *" * (mode == rules), *_cells(forecast)] for mode, forecast in found]
        print("\n".join(table(_HEADINGS + _AUX_HEADINGS * with_aux, lines)))
    print(_LEGEND)


def _count_parameters(values: dict[str, Any]) -> int:
    if not (values["operand"] or values.keys() & {"model_config_path", "model_name_or_path"}):
        raise UsageError("name a config, such as home-internet, or give the model's size with --parameters")
    # Only the model's config is read, so the tokenizer need not be at hand.
    peer_args = BasePeerArguments.pick(values | {"tokenizer_path": "builtin:bytes"})
    source = Sources.of(HFTrainerArguments.pick(values), peer_args, founding=True).config
    with slow_imports():
        import torch

        from potluck.peer.training import models

    models.quiet_transformers()
    config = models.load_config(str(source), None)
    with torch.device("meta"):
        model = models.new_model(config, seed=0)
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)


def _name(mode: CollaborativeArguments) -> str:
    return f"{mode.sync}, {mode.compression}" + ", overlap" * bool(mode.overlap)


def _rounded(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:,.0f}"


def _size(count: float) -> str:
    power = next((power for power in (4, 3, 2) if count >= 1000**power), 1)
    return f"{_rounded(count / 1000**power)} {' kMGT'[power]}B"


def _cells(forecast: Forecast) -> list[str]:
    sizes = (forecast.sent_bytes, forecast.received_bytes, forecast.trainer_memory_bytes)
    of_aux = (forecast.aux_monthly_bytes, forecast.aux_memory_bytes)
    return [
        f"{_rounded(forecast.round_seconds)} s",
        f"{forecast.samples:,.0f}",
        f"{forecast.goodput:.0%}",
        *map(_size, sizes),
        _rounded(forecast.days),
        *(_size(count) for count in of_aux if count is not None),
    ]
