"""The auxiliary peer."""

import importlib.metadata
from collections.abc import Callable
from typing import Any

from potluck.aux.host import Host
from potluck.aux.skeleton import skeleton_of
from potluck.peer.config.arguments import AuxiliaryPeerArguments, UpdateArguments
from potluck.peer.errors import UsageError
from potluck.peer.optim import algorithms
from potluck.peer.optim.memory import release_freed_memory
from potluck.peer.optim.session import Session
from potluck.peer.optim.tensors import ModelTensors, shared_tensors
from potluck.peer.protocol.manifest import Run
from potluck.peer.runtime.bootstrap import Bootstrap
from potluck.peer.runtime.signals import Stop
from potluck.peer.startup import slow_imports
from potluck.peer.training.peer_config import PeerConfig


def serve(
    peer_config: PeerConfig,
    args: AuxiliaryPeerArguments,
    bootstrap: Bootstrap,
    stop: Stop,
    check_run: Callable[[Run], None] | None,
) -> None:
    with Host(args, bootstrap, stop) as host:
        run = bootstrap.connect(peer_config.trainer_args)
        if run and check_run:
            check_run(run)
        if run and not _can_build(run, peer_config):
            _serve_tensors(run, peer_config, bootstrap, host)
        else:
            _serve_model(peer_config, bootstrap, host, stop)


def _can_build(run: Run, peer_config: PeerConfig) -> bool:
    """Not a script's model, nor that of a user's task whose code this peer lacks."""
    settings = run.manifest.settings
    if not settings.get("task_digest") or peer_config.trainer_args.task_file:
        return "task" in settings
    return settings.get("task") in importlib.metadata.entry_points(group="potluck.tasks").names


def _serve_tensors(run: Run, peer_config: PeerConfig, bootstrap: Bootstrap, host: Host) -> None:
    if idle := sorted({"dataset", "eval_steps", "save_steps"} & peer_config.trainer_args.stated().keys()):
        raise UsageError(f"{idle[0]} has no effect in a run whose model this peer cannot build; leave it out")
    optimizer = algorithms.from_spec(run.manifest.optimizer) if run.rules.sync == "gradients" else None
    update_args = UpdateArguments.pick(peer_config.trainer_args.stated())
    session = Session(skeleton_of(run.manifest.model), optimizer, bootstrap, update_args)
    host.serve(session, None)
    with session:
        if bootstrap.entrances and not session.engine.ended:
            invitation = bootstrap.invitation()
            invitation.show() if "task" in run.manifest.settings else invitation.show_for_scripts()
        host.watch(session, peer_config.trainer_args.max_steps, lambda: None)


def _serve_model(peer_config: PeerConfig, bootstrap: Bootstrap, host: Host, stop: Stop) -> None:
    # transformers takes seconds to import, and a script's run does without it.
    with slow_imports():
        from potluck.aux.evaluator import Evaluator
        from potluck.peer.devices.hardware import Hardware
        from potluck.peer.models.factory import loaded
        from potluck.peer.training.lifecycle import Lifecycle
        from potluck.peer.training.workload import Workload

    hardware, workload = Hardware(peer_config.trainer_args), Workload.prepare(peer_config, bootstrap)
    hardware.announce(bootstrap.events)
    factory = workload.factory
    if not factory.frozen:
        model = workload.take_model().to(hardware.device)
    else:
        model = factory.holder()
        if workload.founding_model is not None:
            loaded(model, shared_tensors(workload.take_model()))
            release_freed_memory()

    def runnable() -> Any:
        return loaded(factory.model(), shared_tensors(model)).to(hardware.device) if factory.frozen else model

    # Measuring takes the frozen weights too, for a while, so it has to be asked for.
    evaluates = not factory.frozen or "eval_steps" in workload.args.stated()
    lifecycle = Lifecycle(workload, model, hardware, runnable if evaluates else None)
    lifecycle.on_held_out.append(host.metrics_store.add_held_out)
    lifecycle.before_founding()
    release_freed_memory()
    optimizer = algorithms.from_settings(workload.args, model, factory.task.learning_rate, bootstrap.run)
    tensors = ModelTensors.of(model, factory.frozen_name)
    session = Session(tensors, optimizer, bootstrap, workload.update_args)
    evaluators = [Evaluator(workload, session.replica, lifecycle)] if evaluates else []

    def after_step() -> None:
        lifecycle.after_step(session)
        for evaluator in evaluators:
            evaluator.keep_if_best()

    host.serve(session, workload.args, *evaluators)
    session.start()
    try:
        lifecycle.arrive(session)
        host.watch(session, peer_config.trainer_args.max_steps, after_step)
        after_step()  # a measurement may have ended with the run
    finally:
        stop.hold_off()
        lifecycle.leave(session)
