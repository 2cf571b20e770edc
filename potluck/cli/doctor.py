"""`potluck doctor`: whether this machine can take part, and what to do if not."""

import os
import platform
import resource
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from potluck.peer.admin.client import admin_link, answer
from potluck.peer.admin.invitation import YOUR_COPY
from potluck.peer.auth.keyring import stated_invite
from potluck.peer.checkpoint.folder import Folder
from potluck.peer.config import multiaddrs
from potluck.peer.config.arguments import BasePeerArguments, HFTrainerArguments
from potluck.peer.data.corpus import Corpus
from potluck.peer.errors import PotluckError, UsageError
from potluck.peer.models.sources import is_hub_id
from potluck.peer.network import ipc
from potluck.peer.network.link import FEWEST_DESCRIPTORS
from potluck.peer.protocol.pacing import MOST_CLOCK_SKEW
from potluck.peer.startup import slow_imports
from potluck.peer.telemetry.events import printable

_GIB = 2**30
_MACHINES = {"x86_64", "aarch64", "arm64"}
_NO_WAY_THERE = "Check the line, that the organiser's peer is running, and that your firewall lets TCP out to that port"


@dataclass(frozen=True)
class Finding:
    verdict: Literal["ok", "note", "FAIL"]
    subject: str
    text: str


def _judged(subject: str, good: bool, fact: str, remedy: str) -> Finding:
    return Finding("ok", subject, fact) if good else Finding("FAIL", subject, f"{fact}. {remedy}")


def doctor(values: dict[str, Any]) -> None:
    args = BasePeerArguments.pick(values)
    trainer_args = HFTrainerArguments.pick(values)
    failures = 0
    checks = (
        _platform(),
        _limits(Folder(args)),
        _device(trainer_args),
        _own_files(trainer_args),
        _network(values, args),
    )
    for check in checks:
        for finding in check:
            failures += finding.verdict == "FAIL"
            print(printable(f"{finding.verdict:<5} {finding.subject:<9} {finding.text}"), flush=True)
    if failures:
        raise PotluckError(f"{failures} of the checks failed")


def _platform() -> Iterator[Finding]:
    fact = f"{platform.system()} on {platform.machine()}, Python {platform.python_version()}"
    supported = sys.platform in ("linux", "darwin") and platform.machine() in _MACHINES
    yield _judged("platform", supported, fact, "hivemind needs 64-bit Linux or macOS; on Windows use WSL")


def _limits(folder: Folder) -> Iterator[Finding]:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    unlimited = most == resource.RLIM_INFINITY
    fact = f"{'any number of' if unlimited else most} files may be open"
    yield _judged("limits", unlimited or most >= FEWEST_DESCRIPTORS, fact, "Raise ulimit -n to 4096")
    place = next(path for path in (folder.root, *folder.root.parents) if path.exists())
    if place.is_dir() and os.access(place, os.W_OK):
        free = shutil.disk_usage(place).free / _GIB
        remedy = "Free some, or choose another output_dir: a run takes eight times its model's size"
        yield _judged("disk", free >= 1, f"{free:.1f} GiB are free for {folder.root}", remedy)
    else:
        yield Finding("FAIL", "disk", f"{folder.root} cannot be written. Choose another output_dir")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / _GIB
    yield _judged("memory", memory >= 1.5, f"{memory:.1f} GiB", "That is enough only for potluck aux --relay_only")


def _device(args: HFTrainerArguments) -> Iterator[Finding]:
    with slow_imports():
        import torch

        from potluck.peer.devices.hardware import Hardware

    try:
        hardware = Hardware(args)
    except UsageError as error:
        yield Finding("FAIL", "device", str(error).removeprefix("device: "))
        return
    fact = f"{hardware}, with torch {torch.__version__}"
    yield Finding("note", "device", hardware.warning) if hardware.warning else Finding("ok", "device", fact)


def _own_files(args: HFTrainerArguments) -> Iterator[Finding]:
    model = args.model_name_or_path
    on_the_hub = model and model != YOUR_COPY and is_hub_id(model)
    for subject, name in (("model", None if on_the_hub else model), ("task", args.task_file)):
        if name:
            there = Path(name).expanduser().exists()
            yield _judged(subject, there, f"{name} {'is' if there else 'is not'} here", "Ask the organiser for a copy")
    try:
        if corpus := Corpus.named_by(args):
            yield _data(corpus, args)
    except PotluckError as error:
        yield Finding("FAIL", "data", str(error))


def _data(corpus: Corpus, args: HFTrainerArguments) -> Finding:
    """A run's line does not name its task, so without --task any built-in one will do."""
    with slow_imports():
        from potluck.peer.tasks.datasets import open_dataset
        from potluck.peer.tasks.registry import BUILT_IN

    stated = "task" in args.stated()
    failures = []
    if args.task_file and not stated:
        return Finding("note", "data", "Add --task, with the name in the task's file, to check it")
    for task in [args.task] if stated else reversed(BUILT_IN):  # the default last
        try:
            with tempfile.TemporaryDirectory() as cache:
                contents = open_dataset(corpus, args.changed(task=task), Path(cache)).first.contents
        except UsageError as error:
            failures.append(error)
            continue
        left_out = f"; {contents.left_out} rows are left out: {contents.first_left_out}" * bool(contents.left_out)
        return Finding("note" if left_out else "ok", "data", f"{sum(contents.counts):,} records can be read{left_out}")
    return Finding("FAIL", "data", f"{failures[-1]}{'' if stated else '. Add --task to check it for another'}")


def _network(values: dict[str, Any], args: BasePeerArguments) -> Iterator[Finding]:
    try:
        with admin_link("probe", values, stated_invite(args)) as link:
            probed = answer(link, ipc.Probed)
    except PotluckError as error:
        taken = "host_maddrs" in str(error)
        remedy = "Stop the peer that uses the port, or choose another" if taken else "Mend that, and run this again"
        yield Finding("FAIL", "network", f"{error}. {remedy}")
        return
    if not args.initial_peers:
        yield Finding("ok", "network", "The libp2p daemon runs")
        yield Finding("note", "network", "Add the flags of a run's line to check the clock, and the way there and back")
    for probe in probed.probes:
        if probe.failure is None:
            yield Finding(
                "ok", "way there", f"{probe.address} admits this peer; a call takes {1000 * probe.seconds:.0f} ms"
            )
        else:
            remedy = "Ask the organiser for a new line" if probe.refused else _NO_WAY_THERE
            yield Finding("FAIL", "way there", f"{probe.address}: {probe.failure}. {remedy}")
    if reached := [probe for probe in probed.probes if probe.failure is None]:
        offset = min((probe.clock_offset for probe in reached), key=abs)
        yield _judged("clock", abs(offset) <= MOST_CLOCK_SKEW, f"{offset:+.1f} s from the run's", "Turn on NTP")
        yield _way_back(args, probed.addresses, reached)


def _way_back(args: BasePeerArguments, addresses: list[str], reached: list[ipc.Probe]) -> Finding:
    if args.client_mode:
        return Finding("ok", "way back", "Not needed in client_mode")
    where = ", ".join(multiaddrs.furthest(addresses))
    if any(probe.dials_back for probe in reached):
        return Finding("ok", "way back", f"Others can dial {where}")
    if args.announce_maddrs:
        return Finding("FAIL", "way back", f"Others cannot dial {where}. Forward that port to the one in host_maddrs")
    through = "the relay" if any(probe.relays for probe in reached) else "peers that can be dialled"
    remedy = "To share the averaging, forward a port and set announce_maddrs"
    return Finding("note", "way back", f"Others cannot dial this machine, so it will work through {through}. {remedy}")
