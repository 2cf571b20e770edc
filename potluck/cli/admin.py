"""`potluck invite`, `revoke`, `amend` and `rollback`."""

import tempfile
from pathlib import Path
from typing import Any

from potluck.cli.new_data import new_data
from potluck.peer.admin.commands import Admin
from potluck.peer.config.arguments import BasePeerArguments, HFTrainerArguments
from potluck.peer.config.command_arguments import AdminArguments, seconds_in
from potluck.peer.config.roles import AMENDABLE
from potluck.peer.config.schedule import check_one_length, kept_warmup, length_of
from potluck.peer.data.corpus import Corpus
from potluck.peer.errors import UsageError


def _admin(values: dict[str, Any]) -> Admin:
    return Admin(BasePeerArguments.pick(values))


def invite(values: dict[str, Any]) -> None:
    args = AdminArguments.pick({"name": values["operand"]} | values)
    if not (name := args.name):
        raise UsageError("name the invite, as in: potluck invite --name lab-two --expires 7d")
    print(_admin(values).invite(name, seconds_in(args.expires)))


def revoke(values: dict[str, Any]) -> None:
    if not values["operand"]:
        raise UsageError("name the invite, as in: potluck revoke lab-two")
    print(_admin(values).revoke(values["operand"], force=values.get("force", False)))


def amend(values: dict[str, Any]) -> None:
    admin, args = _admin(values), HFTrainerArguments.pick(values)
    settings = {name: values[name] for name in sorted(AMENDABLE & values.keys())}
    check_one_length(args)
    old = admin.run.latest.length
    length = length_of(values.get("total_steps"), values.get("total_samples")) or old
    if old and length and old.unit != length.unit:
        settings[old.setting] = None
    if "warmup_steps" in settings:
        settings["warmup_steps"] = kept_warmup(args.warmup_steps, length)
        settings["warmup_ratio"] = args.warmup_steps if isinstance(args.warmup_steps, float) else None
    with tempfile.TemporaryDirectory(dir=admin.folder.root) as scratch:
        corpus = Corpus.named_by(args)
        described, new_files = new_data(corpus, args, admin, Path(scratch)) if corpus else ({}, [])
        if not (settings := settings | described):
            raise UsageError(f"say what to change, with any of --{', --'.join(sorted(AMENDABLE))} and --dataset")
        how = AdminArguments.pick(values)
        print(admin.amend(settings, how.from_step, new_files, force=how.force))


def rollback(values: dict[str, Any]) -> None:
    print(_admin(values).roll_back(values["operand"] or None, force=AdminArguments.pick(values).force))
