"""The auxiliary peer."""

from collections.abc import Callable

from potluck.aux.monitor import Monitor
from potluck.aux.skeleton import skeleton_of
from potluck.peer.optimizer import algorithms
from potluck.peer.optimizer.membership import Membership
from potluck.peer.optimizer.participation import Participation
from potluck.peer.optimizer.tensors import ModelTensors
from potluck.peer.protocol.manifest import Run
from potluck.peer.settings.arguments import AuxiliaryPeerArguments, UpdateArguments
from potluck.peer.startup import slow_imports
from potluck.peer.training.plan import Plan
from potluck.peer.training.stopping import Stop


def serve(plan: Plan, membership: Membership, stop: Stop) -> None:
    run = membership.connect(plan.trainer_args.stated().get("total_steps"))
    if run and "task" not in run.manifest.settings:
        _serve_script_run(run, plan, membership, stop)
    else:
        _serve_language_model_run(plan, membership, stop)


def _serve_script_run(run: Run, plan: Plan, membership: Membership, stop: Stop) -> None:
    optimizer = algorithms.from_spec(run.manifest.optimizer) if run.rules.sync == "gradients" else None
    update_args = UpdateArguments.pick(plan.trainer_args.stated())
    with Participation(skeleton_of(run.manifest.model), optimizer, membership, update_args) as participation:
        _watch(participation, plan, stop, lambda: None)


def _serve_language_model_run(plan: Plan, membership: Membership, stop: Stop) -> None:
    # transformers takes seconds to import, and a script's run does without it.
    with slow_imports():
        from potluck.peer.training.hardware import Hardware
        from potluck.peer.training.lifecycle import Lifecycle
        from potluck.peer.training.task import Task

    hardware = Hardware(plan.trainer_args)
    task = Task.prepare(plan, membership)
    model = task.model.to(hardware.device)
    lifecycle = Lifecycle(task, hardware)
    lifecycle.before_founding()
    optimizer = algorithms.from_settings(task.args, model)
    participation = Participation(ModelTensors.of(model), optimizer, membership, task.update_args).start()
    try:
        lifecycle.arrive(participation)
        _watch(participation, plan, stop, lambda: lifecycle.export_if_due(participation))
    finally:
        stop.hold_off()
        lifecycle.leave(participation)


def _watch(participation: Participation, plan: Plan, stop: Stop, after_step: Callable[[], None]) -> None:
    assert isinstance(plan.peer_args, AuxiliaryPeerArguments)
    monitor, replica = Monitor(participation, plan.peer_args.refresh_period), participation.replica
    try:
        while not (participation.engine.ended or stop.requested or replica.history.step >= plan.trainer_args.max_steps):
            participation.wait_for_step(replica.history.step + 1, timeout=monitor.gather_if_due())
            after_step()
    finally:
        stop.hold_off()
