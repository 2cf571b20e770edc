"""The `potluck` command. Nothing here imports torch until the settings have been read and found good."""

import contextlib
import difflib
import importlib.metadata
import io
import logging
import os
import select
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from potluck.commands import ENTRY_POINTS, CommandGroup, Subcommand
from potluck.peer import hub_kernels
from potluck.peer.config import roles
from potluck.peer.config.arguments import (
    AuxiliaryPeerArguments,
    BasePeerArguments,
    CollaborativeArguments,
    HFTrainerArguments,
    TrainingPeerArguments,
)
from potluck.peer.config.command_arguments import AdminArguments, LocalArguments, PlanArguments, StatusArguments
from potluck.peer.config.fields import Settings
from potluck.peer.config.parsing import ALL_SETTINGS, Parser, UnknownSettingError, find_config
from potluck.peer.errors import PotluckError, UsageError, reading
from potluck.peer.runtime.signals import PARENT_VARIABLE, Stop
from potluck.peer.tasks.settings import arguments_class
from potluck.peer.telemetry import console

_HELP = {"-h", "--help"}
_CONFIG = ("[CONFIG]", "A YAML file whose keys are the flags below, or the name of a bundled one, such as tiny-lm")
_SHARED_GROUPS = (BasePeerArguments, HFTrainerArguments, CollaborativeArguments)
_LONG_RUNNING = ("peer", "aux", "local")  # the output of the others is their result, so they wait for its reader
_FOUNDER_GROUPS = (AdminArguments, *_SHARED_GROUPS)


def _stoppable(module: str, function: str) -> Callable[[dict[str, Any], Stop], None]:
    return lambda values, stop: getattr(importlib.import_module(f"potluck.cli.{module}"), function)(values, stop)


def _lazy(module: str, function: str) -> Callable[[dict[str, Any], Stop], None]:
    return lambda values, _: getattr(importlib.import_module(f"potluck.cli.{module}"), function)(values)


@dataclass(frozen=True)
class Command:
    summary: str
    run: Callable[[dict[str, Any], Stop], None]
    groups: Sequence[type[Settings]]
    flags: set[str]
    operand: tuple[str, str] | None = _CONFIG


COMMANDS = {
    "peer": Command(
        "Train: found a run, or join one",
        _stoppable("peer", "peer"),
        (*_SHARED_GROUPS, TrainingPeerArguments),
        roles.PEER_FLAGS,
    ),
    "aux": Command(
        "Found or join a run as an auxiliary peer, which holds, averages and backs up, but does not train",
        _stoppable("aux", "aux"),
        (*_SHARED_GROUPS, AuxiliaryPeerArguments),
        roles.AUX_FLAGS,
    ),
    "local": Command(
        "Run one auxiliary peer and some trainers on this machine",
        _stoppable("local", "run_swarm"),
        (LocalArguments, *_SHARED_GROUPS, TrainingPeerArguments, AuxiliaryPeerArguments),
        roles.LOCAL_FLAGS,
    ),
    "eval": Command(
        "Print a model's held-out loss, and its perplexity or accuracy",
        _lazy("eval", "evaluate"),
        (HFTrainerArguments,),
        roles.EVAL_FLAGS,
        ("MODEL_DIR", "An exported model, such as outputs/model. Its run's settings replace the defaults below"),
    ),
    "merge": Command(
        "Merge LoRA adapters into their frozen weights, in a new folder beside them",
        _lazy("merge", "merge"),
        (HFTrainerArguments,),
        roles.MERGE_FLAGS,
        ("MODEL_DIR", "Exported adapters, such as outputs/model. The result is then outputs/model-merged"),
    ),
    "status": Command(
        "Print how a run stands. Name it with the flags of its line, or with a peer's output_dir",
        _lazy("status", "status"),
        (StatusArguments, BasePeerArguments),
        roles.STATUS_FLAGS,
    ),
    "plan": Command(
        "Print a run's schedule in steps, its first batches, and its time, traffic and memory in each mode",
        _lazy("plan", "plan"),
        (PlanArguments, StatusArguments, *_SHARED_GROUPS, TrainingPeerArguments, AuxiliaryPeerArguments),
        roles.PLAN_FLAGS,
    ),
    "doctor": Command(
        "Check this machine, and the way to a run and back. Add the flags of the run's line",
        _lazy("doctor", "doctor"),
        (BasePeerArguments, HFTrainerArguments),
        roles.DOCTOR_FLAGS,
    ),
    "invite": Command(
        "Make an invite, and print the line that joins with it",
        _lazy("admin", "invite"),
        _FOUNDER_GROUPS,
        roles.INVITE_FLAGS,
        ("[NAME]", "The same as --name"),
    ),
    "revoke": Command(
        "Remove every peer that joined under a name",
        _lazy("admin", "revoke"),
        _FOUNDER_GROUPS,
        roles.REVOKE_FLAGS,
        ("NAME", "The name on the invite. That of the founder's printed line is guest"),
    ),
    "amend": Command(
        "Change the learning rate, schedule, batch size or data of a run. Only the settings given change",
        _lazy("admin", "amend"),
        _FOUNDER_GROUPS,
        roles.AMEND_FLAGS,
        None,
    ),
    "rollback": Command(
        "Take the whole run back to a checkpoint that the founder has kept",
        _lazy("admin", "rollback"),
        _FOUNDER_GROUPS,
        roles.ROLLBACK_FLAGS,
        ("STEP", "The step, name or file of a checkpoint. Without one, they are listed"),
    ),
}


def _installed_groups() -> dict[str, CommandGroup]:
    groups = {}
    hub_kernels.configure(allowed=False)  # another package's may import transformers
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        with reading(f"the command {entry.name}"):
            groups[entry.name] = entry.load()
    return groups


def _of_group(name: str, group: CommandGroup, argv: Sequence[str]) -> tuple[Command, dict[str, Any]]:
    if not argv or argv[0] not in group.commands:
        listing = _listing(f"potluck {name}", group.summary, group.commands)
        if argv and argv[0] in _HELP:
            return Command(group.summary, lambda *_: print(listing), (), set()), {}
        raise UsageError(f"{name} takes one of the commands {', '.join(group.commands)}: see potluck {name} --help")
    sub = group.commands[argv[0]]
    flags = {field.name for field in sub.arguments.declared()}
    command = Command(sub.summary, lambda values, _: sub.run(values), (sub.arguments,), flags, None)
    return command, Parser(f"{name} {argv[0]}", sub.summary, None, command.groups, flags).stated(argv[1:])


def _stated(command: Command, parser: Parser, argv: Sequence[str]) -> dict[str, Any]:
    values = parser.stated(argv)
    if command.operand is _CONFIG and values["operand"]:
        return parser.stated(argv, find_config(values["operand"]))
    return values


def _configure_libraries(command: Command, values: dict[str, Any]) -> None:
    """They read these choices when they are imported."""
    hub_kernels.configure(allowed=command is COMMANDS["peer"] and values.get("use_kernels", False))
    if values.get("cache_dir") and PARENT_VARIABLE not in os.environ:  # `potluck local` always names one to its peers
        root = Path(values.get("output_dir", ALL_SETTINGS["output_dir"].default)).expanduser().resolve()
        os.environ["HF_HUB_CACHE"] = str(root / Path(values["cache_dir"]).expanduser())


def _parser_for_task(name: str, argv: Sequence[str]) -> Parser:
    """One that also knows the settings of the task that the flags or the config name."""
    command, argv = COMMANDS[name], [word for word in argv if word not in _HELP]
    groups, flags = (*command.groups, HFTrainerArguments), command.flags | {"task", "task_file"}
    skimmer = Parser(name, "", command.operand, groups, flags, skims=True)
    config = None
    if command.operand is _CONFIG and (operand := skimmer.stated(argv)["operand"]):
        with contextlib.suppress(UsageError):  # it may be the second value of a flag that is not known yet
            config = find_config(operand)
    skimmed = skimmer.stated(argv, config)
    _configure_libraries(command, skimmed)  # loading the task imports transformers
    task = arguments_class(skimmed, must_exist=True)
    own = {field.name for field in task.own() if command.flags >= roles.TASK_FLAGS} - ALL_SETTINGS.keys()
    return Parser(name, command.summary, command.operand, command.groups, command.flags | own, task)


def read_command(argv: Sequence[str]) -> tuple[Command, dict[str, Any]]:
    name, *rest = argv
    if name not in COMMANDS:
        if name in (groups := _installed_groups()):
            return _of_group(name, groups[name], rest)
        nearest = difflib.get_close_matches(name, [*COMMANDS, *groups], n=1, cutoff=0)[0]
        raise UsageError(f"unknown command {name!r}; the nearest is {nearest}")
    command = COMMANDS[name]
    if not _HELP & set(rest):
        with contextlib.suppress(UnknownSettingError):  # loading a task takes seconds, so first try without
            parser = Parser(name, command.summary, command.operand, command.groups, command.flags)
            return command, _stated(command, parser, rest)
    return command, _stated(command, _parser_for_task(name, rest), rest)


def _listing(program: str, summary: str, commands: Mapping[str, Command | CommandGroup | Subcommand]) -> str:
    lines = "\n".join(f"  {name:<12} {command.summary}" for name, command in commands.items())
    return f"usage: {program} COMMAND [--help]\n\n{summary}.\n\ncommands:\n{lines}"


def _usage() -> str:
    return _listing("potluck", "Train one model together, over the internet", {**COMMANDS, **_installed_groups()})


def _log_to_console(level: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model's sample can hold any character
    console.logger.addHandler(logging.StreamHandler(sys.stdout))
    console.logger.setLevel(level.upper())
    console.logger.propagate = logging.raiseExceptions = False


def _nobody_reads_output() -> bool:
    poller = select.poll()
    poller.register(1, select.POLLERR | select.POLLHUP)
    return bool(poller.poll(0))


def _run(argv: Sequence[str]) -> int:
    if not argv or argv[0] in (*_HELP, "--version"):
        print(f"potluck {importlib.metadata.version('potluck')}" if "--version" in argv else _usage())
        return 0 if argv else UsageError.exit_status
    stop = Stop()
    try:
        command, values = read_command(argv)
        _configure_libraries(command, values)
        _log_to_console(values.get("log_level") or "info")
        command.run(values, stop)
    except KeyboardInterrupt:
        console.log(logging.INFO, "Stopped on request")
    except (PotluckError, OSError) as error:
        if isinstance(error, BrokenPipeError) and _nobody_reads_output():
            return 1  # as under `head`, whose user has seen enough
        from potluck.peer.telemetry.events import printable

        print(f"potluck: {printable(str(error))}", file=sys.stderr)
        return error.exit_status if isinstance(error, PotluckError) else 1
    except Exception:
        if not stop.explains_any_error:
            raise
    return 0


def main() -> NoReturn:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    console.open_closed_descriptors()
    if sys.argv[1:] and sys.argv[1] in _LONG_RUNNING:
        console.queue_streams()
    try:
        status = _run(sys.argv[1:])
    except Exception:  # noqa: BLE001 - printed here, so that it is drained with the rest
        traceback.print_exc()
        sys.exit(1)
    finally:
        with contextlib.suppress(KeyboardInterrupt):
            console.drain()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(status)  # all is saved, and a thread that reads ahead in Arrow can crash Python's own shutdown
