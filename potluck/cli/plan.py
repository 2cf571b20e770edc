"""`potluck plan`."""

import json
import re
from dataclasses import asdict
from typing import Any

from potluck.cli.forecast import Forecast, Swarm
from potluck.cli.preview import Preview
from potluck.peer.config.arguments import (
    AuxiliaryPeerArguments,
    CollaborativeArguments,
    HFTrainerArguments,
    TrainingPeerArguments,
)
from potluck.peer.config.command_arguments import PlanArguments
from potluck.peer.config.schedule import Extent, Schedule, backup_interval, with_length
from potluck.peer.errors import UsageError
from potluck.peer.telemetry.tables import table

_Forecasts = dict[bool, list[tuple[CollaborativeArguments, Forecast]]]  # by whether an auxiliary peer assists
_ASSUMED_UPLINK = 100.0  # Mbit/s, where a peer would measure its own
_ASSUMED_BATCH_SECONDS = 2.0  # where a trainer would size its own
_USUAL_MODES = (("gradients", "fp16", False), ("gradients", "int8", True), ("local", "sparse", True))
_HEADINGS = ["Mode", "Round", "Samples", "Goodput", "Speed-up", "Sent", "Received", "Memory", "Disk", "Days"]
_AUX_HEADINGS = ["Aux a month", "Aux memory"]
_LEGEND = """
* The mode of these settings. An overlapped step grows while its exchange lasts, and its samples are then worth less.
Speed-up is a rough forecast of the time to a loss, against one trainer. Days are for the same samples in each mode.
Sent and received are one trainer's, in a round. Memory and disk are a trainer's, the first without activations."""


def plan(values: dict[str, Any]) -> None:
    args, trainer_args = PlanArguments.pick(values), HFTrainerArguments.pick(values)
    rules = CollaborativeArguments.pick(values)
    rules.resolved()  # refuses what contradicts itself, before any data is read
    if not (values["operand"] or values.keys() & {"model_config_path", "model_name_or_path", "parameters"}):
        raise UsageError("name a config, such as home-internet, or give the model's size with --parameters")
    if args.show_batches and values.get("json"):
        raise UsageError("show_batches is for reading, and cannot be combined with json")
    if args.samples_per_second and rules.bandwidth == 0:
        raise UsageError("bandwidth is 0: give a trainer's uplink in Mbit/s")
    if args.samples_per_second and not rules.min_trainers <= args.peers <= rules.target_group_size:
        raise UsageError(f"peers is {args.peers}, but must be from min_trainers to target_group_size")
    with Preview(values) as preview:
        derived = preview.derived(rules)
        rules = rules.pick(rules.stated() | derived).resolved()
        trainer_args = with_length(trainer_args.changed(**derived), rules, preview.count)
        length, extents = _schedule(trainer_args, rules, values)
        parameters, frozen_bytes = (args.parameters, 0) if args.parameters else preview.model_size()
        forecasts = _forecasts(args, rules, trainer_args, parameters, frozen_bytes, length)
        if values.get("json"):
            rows = [
                {
                    "sync": m.sync,
                    "compression": m.compression,
                    "overlap": m.overlap,
                    "auto": m.sparse_top_k == "auto",
                    "aux": with_aux,
                    **asdict(forecast),
                }
                for with_aux, found in forecasts.items()
                for m, forecast in found
            ]
            steps = {_in_unit(name, each): each and each.count for name, each in extents.items()}
            return print(json.dumps({"parameters": parameters, "schedule": steps, "forecasts": rows}))
        batch = rules.target_batch_size
        sizes = ", in steps that the leader sizes" if batch == "auto" else f" of at least {batch:,} samples"
        print(f"{parameters:,} parameters, {length}{sizes}")
        if trainer_args.num_train_epochs:
            print(f"An epoch is {preview.count():,} samples")
        intervals = [
            [name, str(each) if batch == "auto" else f"{each.count:,}"] for name, each in extents.items() if each
        ]
        print("\n".join(table(["Setting", "Length" if batch == "auto" else "Steps"], intervals)))
        _print_forecasts(args, rules, forecasts)
        if args.show_batches:
            preview.print_batches(trainer_args.per_device_train_batch_size)


def _schedule(
    args: HFTrainerArguments, rules: CollaborativeArguments, values: dict[str, Any]
) -> tuple[Extent, dict[str, Extent | None]]:
    """The run's length, and by its setting that and each part of it."""
    intervals = dict(vars(Schedule.of(args, rules)))
    length = intervals.pop("length")
    return length, {
        length.setting: length,
        "warmup_steps": Extent.of(args.warmup_steps, length),
        **intervals,
        "backup_every_steps": backup_interval(TrainingPeerArguments.pick(values), length, rules),
        "save_checkpoint_step_interval": backup_interval(_aux_settings(values), length, rules),
    }


def _in_unit(name: str, extent: Extent | None) -> str:
    """Such as warmup_samples."""
    return re.sub("steps?", extent.unit, name) if extent and extent.unit != "steps" else name


def _aux_settings(values: dict[str, Any]) -> AuxiliaryPeerArguments:
    stated = "save_checkpoint_step_interval" in values
    return AuxiliaryPeerArguments.pick(values | {"store_checkpoints": stated or values.get("store_checkpoints", False)})


def _modes(rules: CollaborativeArguments, all_batches: int) -> list[CollaborativeArguments]:
    """The usual ones and the config's own. Where that leaves the steps to a leader, gradients take one batch each."""
    stated = {name: value for name, value in rules.stated().items() if value != "auto"}
    stated["target_batch_size"] = rules.batch_or(all_batches)
    usual = [stated | {"sync": sync, "compression": codec, "overlap": overlap} for sync, codec, overlap in _USUAL_MODES]
    usual.insert(-1, usual[-1] | {"target_batch_size": "auto", "sparse_top_k": "auto"})
    modes = [rules.pick(each) for each in usual[: -1 if rules.target_batch_size == "auto" else None]]
    return modes + [rules] * (rules not in modes)


def _forecasts(
    args: PlanArguments,
    rules: CollaborativeArguments,
    trainer: HFTrainerArguments,
    parameters: int,
    frozen_bytes: int,
    length: Extent,
) -> _Forecasts:
    if not args.samples_per_second:
        return {}
    size = trainer.per_device_train_batch_size
    batch = max(round(_ASSUMED_BATCH_SECONDS * args.samples_per_second), 1) if size == "auto" else size
    uplink, forecasts = rules.bandwidth or _ASSUMED_UPLINK, _Forecasts()
    for with_aux in (False, True) if args.clients < args.peers else (True,):
        swarm = Swarm(args, uplink, with_aux, frozen_bytes, batch)
        step = rules.batch_or(round(swarm.forecast(rules, parameters, trainer.optim).samples))
        samples = length.count * (1 if length.unit == "samples" else step)
        modes = _modes(rules, args.peers * batch)
        forecasts[with_aux] = [(mode, swarm.forecast(mode, parameters, trainer.optim, samples)) for mode in modes]
    return forecasts


def _print_forecasts(args: PlanArguments, rules: CollaborativeArguments, forecasts: _Forecasts) -> None:
    if not forecasts:
        return print("\nFor time, traffic and memory, add --samples_per_second: one trainer's, as potluck status shows")
    uplink = rules.bandwidth or _ASSUMED_UPLINK
    links = f"{uplink:g} Mbit/s up and {args.downlink(uplink):g} down"
    print(f"\n{args.peers} trainers at {args.samples_per_second:g} samples/s each, on {links}")
    for with_aux, found in forecasts.items():
        print(
            f"\nWith an auxiliary peer that assists, on {args.aux_bandwidth:g} Mbit/s:"
            if with_aux
            else "\nWithout an auxiliary peer:"
        )
        lines = [[_name(mode) + " *" * (mode == rules), *_cells(forecast)] for mode, forecast in found]
        print("\n".join(table(_HEADINGS + _AUX_HEADINGS * with_aux, lines)))
    print(_LEGEND)


def _name(mode: CollaborativeArguments) -> str:
    choices = {"auto steps": mode.target_batch_size == "auto", "overlap": mode.overlap}
    if mode.sparse_top_k == "auto" and all(choices.values()):
        return "local, auto"
    codec = "auto density" if mode.sparse_top_k == "auto" else mode.compression or ""
    return ", ".join([mode.sync, codec, *(name for name, holds in choices.items() if holds)])


def _rounded(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:,.0f}"


def _size(count: float) -> str:
    power = next((power for power in (4, 3, 2) if count >= 1000**power), 1)
    return f"{_rounded(count / 1000**power)} {' kMGT'[power]}B"


def _cells(forecast: Forecast) -> list[str]:
    sizes = (forecast.sent_bytes, forecast.received_bytes, forecast.trainer_memory_bytes, forecast.disk_bytes)
    of_aux = (forecast.aux_monthly_bytes, forecast.aux_memory_bytes)
    return [
        f"{_rounded(forecast.round_seconds)} s",
        f"{forecast.samples:,.0f}",
        f"{forecast.goodput:.0%}",
        f"{forecast.speed_up:.2g}" if forecast.speed_up < 10 else f"{forecast.speed_up:.0f}",
        *map(_size, sizes),
        _rounded(forecast.days),
        *(_size(count) for count in of_aux if count is not None),
    ]
