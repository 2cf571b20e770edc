"""The auxiliary peer."""

from collections.abc import Callable

from potluck.aux.host import Host
from potluck.aux.skeleton import skeleton_of
from potluck.peer.errors import UsageError
from potluck.peer.optimizer import algorithms
from potluck.peer.optimizer.membership import Membership
from potluck.peer.optimizer.participation import Participation
from potluck.peer.optimizer.tensors import ModelTensors
from potluck.peer.protocol.manifest import Run
from potluck.peer.settings.arguments import AuxiliaryPeerArguments, UpdateArguments
from potluck.peer.startup import slow_imports
from potluck.peer.training.plan import Plan
from potluck.peer.training.stopping import Stop


def serve(
    plan: Plan,
    args: AuxiliaryPeerArguments,
    membership: Membership,
    stop: Stop,
    check_run: Callable[[Run], None] | None,
) -> None:
    with Host(args, membership, stop) as host:
        run = membership.connect(plan.trainer_args.stated().get("total_steps"))
        if run and check_run:
            check_run(run)
        if run and "task" not in run.manifest.settings:
            _serve_script_run(run, plan, membership, host)
        else:
            _serve_language_model_run(plan, args, membership, host)


def _serve_script_run(run: Run, plan: Plan, membership: Membership, host: Host) -> None:
    if idle := sorted(
        {"dataset", "eval_steps", "save_steps"} & {*plan.trainer_args.stated(), *plan.peer_args.stated()}
    ):
        raise UsageError(f"{idle[0]} has no effect in a script's run, whose model this peer cannot build; leave it out")
    optimizer = algorithms.from_spec(run.manifest.optimizer) if run.rules.sync == "gradients" else None
    update_args = UpdateArguments.pick(plan.trainer_args.stated())
    participation = Participation(skeleton_of(run.manifest.model), optimizer, membership, update_args)
    host.attend(participation)
    with participation:
        if membership.entrances and not participation.engine.ended:
            membership.invitation().show_for_scripts()
        host.watch(participation, plan.trainer_args.max_steps, lambda: None)


def _serve_language_model_run(plan: Plan, args: AuxiliaryPeerArguments, membership: Membership, host: Host) -> None:
    # transformers takes seconds to import, and a script's run does without it.
    with slow_imports():
        from potluck.aux.evaluator import Evaluator
        from potluck.peer.training.hardware import Hardware
        from potluck.peer.training.lifecycle import Lifecycle
        from potluck.peer.training.task import Task

    hardware = Hardware(plan.trainer_args)
    task = Task.prepare(plan, membership)
    model = task.model.to(hardware.device)
    lifecycle = Lifecycle(task, hardware)
    lifecycle.before_founding()
    optimizer = algorithms.from_settings(task.args, model)
    participation = Participation(ModelTensors.of(model), optimizer, membership, task.update_args)
    host.attend(participation, Evaluator(task, participation.replica, args.eval_steps))
    participation.start()
    try:
        lifecycle.arrive(participation)
        host.watch(participation, plan.trainer_args.max_steps, lambda: lifecycle.export_if_due(participation))
    finally:
        lifecycle.leave(participation)
