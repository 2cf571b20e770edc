"""`potluck invite`, `revoke`, `amend` and `rollback`."""

from typing import Any

from potluck.peer.errors import UsageError
from potluck.peer.optimizer.steering import Steering
from potluck.peer.protocol.manifest import AMENDABLE, OWN_TEXT
from potluck.peer.settings.arguments import BasePeerArguments, HFTrainerArguments, SteeringArguments, seconds_in
from potluck.peer.training import texts
from potluck.peer.training.corpus import Corpus


def _steering(values: dict[str, Any]) -> Steering:
    return Steering(BasePeerArguments.pick(values))


def invite(values: dict[str, Any]) -> None:
    args = SteeringArguments.pick({"name": values["operand"]} | values)
    if not (name := args.name):
        raise UsageError("name the invite, as in: potluck invite --name lab-two --expires 7d")
    steering = _steering(values)
    line = steering.invite(name, seconds_in(args.expires))
    print(f"{line} --dataset YOUR_TEXT" if steering.run.manifest.settings.get("dataset") == OWN_TEXT else line)


def revoke(values: dict[str, Any]) -> None:
    if not values["operand"]:
        raise UsageError("name the invite, as in: potluck revoke lab-two")
    print(_steering(values).revoke(values["operand"]))


def amend(values: dict[str, Any]) -> None:
    steering, args = _steering(values), HFTrainerArguments.pick(values)
    settings = {name: values[name] for name in sorted(AMENDABLE & values.keys())}
    new_files: dict[str, bytes] = {}
    if args.dataset:
        if "task" not in steering.run.manifest.settings:
            raise UsageError("dataset: this run was founded by a script, which reads its own data")
        corpus = Corpus.find(args.dataset, args.encoding)
        described, new_files = texts.describe(corpus, args.share_data, steering.run.manifest.revision + 1)
        if described["dataset"] == OWN_TEXT:
            raise UsageError("dataset: new text has to be sent to every member; pass --share_data to allow that")
        settings |= described
    if not settings:
        raise UsageError(f"say what to change, with any of --{', --'.join(sorted(AMENDABLE))} and --dataset")
    print(steering.amend(settings, SteeringArguments.pick(values).from_step, new_files))


def rollback(values: dict[str, Any]) -> None:
    step = values["operand"] or ""
    print(_steering(values).roll_back(int(step) if step.isdecimal() else None))
