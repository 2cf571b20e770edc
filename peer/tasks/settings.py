"""The settings of the task that is named. Imports torch only for a task that can have its own."""

from collections.abc import Mapping
from typing import Any

from potluck.peer.config.arguments import HFTrainerArguments
from potluck.peer.startup import slow_imports

PLAIN_TASKS = ("causal-lm", "masked-lm", "seq2seq", "instruction", "classification")


def arguments_class(values: Mapping[str, Any], *, must_exist: bool = False) -> type[HFTrainerArguments]:
    named = HFTrainerArguments.pick({name: values[name] for name in values.keys() & {"task", "task_file"}})
    if named.task in PLAIN_TASKS:
        return HFTrainerArguments
    with slow_imports():
        from potluck.peer.tasks.registry import UnknownTaskError, find_task

    try:
        return find_task(named).kind.arguments
    except UnknownTaskError:  # an auxiliary peer can do without the code, and all others say that it is missing
        if must_exist:
            raise
        return HFTrainerArguments


def trainer_arguments(values: Mapping[str, Any]) -> HFTrainerArguments:
    return arguments_class(values).pick(values)
