"""The optimizers that a config can name, and rebuilding one from a manifest without running a stranger's code."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from potluck.peer.config.arguments import HFTrainerArguments
from potluck.peer.errors import UsageError, one_line
from potluck.peer.optim.device import fastest_adamw
from potluck.peer.optim.experts import stacks_in
from potluck.peer.optim.inner import OptimizerFactory
from potluck.peer.optim.muon import MuonWithAdamW
from potluck.peer.protocol.manifest import OptimizerSpec, Run

Groups = list[dict[str, Any]]


def _lamb(groups: Groups) -> torch.optim.Optimizer:
    from pytorch_optimizer import Lamb  # slow to import, and few runs need it

    # As in the paper, weight decay is part of the update that the trust ratio scales. That ratio sets the step's
    # length, so a bias correction on top of it would only inflate the first steps.
    optimizer: torch.optim.Optimizer = Lamb(groups, weight_decouple=False, adam_debias=True)
    optimizer.clamp = groups[0]["clamp_value"]  # type: ignore[attr-defined]
    return optimizer


def _vectors_in(model: nn.Module) -> set[int]:
    """Biases and gains, which some models stack with a row for each expert or head, and Mamba's rates of decay."""
    return {
        id(parameter)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.ndim < 2 or name.endswith(("bias", "A_log")) or type(module).__name__.endswith("Norm")
    }


def from_settings(
    args: HFTrainerArguments, model: nn.Module, rate_of: Callable[[str], float] | None = None, run: Run | None = None
) -> OptimizerFactory:
    """A `run` that exists keeps the groups that it was founded with."""
    rates = {id(p): rate_of(name) if rate_of else args.learning_rate for name, p in model.named_parameters()}
    tables = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    head = getattr(model, "get_output_embeddings", lambda: None)()
    outer = {id(weight) for weight in [*tables, *([head.weight] if head is not None else [])]}
    vectors, stacks = _vectors_in(model), {id(stack) for stack in stacks_in(model).values()}
    if run and run.manifest.protocol == 1:  # 0.1.0 went by the number of dimensions alone
        vectors, stacks = {id(p) for p in model.parameters() if p.ndim < 2}, set()
    matrices = ({id(p) for p in model.parameters() if p.ndim == 2} | stacks) - outer - vectors

    def build(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        def group(members: list[nn.Parameter], weight_decay: float, **more: Any) -> Groups:
            return [
                {
                    "params": [p for p in members if rates[id(p)] == rate],
                    "lr": rate,
                    "weight_decay": weight_decay,
                    **more,
                }
                for rate in dict.fromkeys(rates[id(p)] for p in members)
            ]

        taken = matrices if args.optim == "muon" else set()
        hidden = [p for p in parameters if id(p) in taken]
        own: Any = {"adamw": {}, "lamb": {"clamp_value": args.clamp_value}, "muon": {"muon": False}}[args.optim]
        adam = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon, **own}
        others = [p for p in parameters if id(p) not in taken]
        groups = group([p for p in others if id(p) not in vectors], args.weight_decay, **adam)
        groups += group([p for p in others if id(p) in vectors], 0.0, **adam)
        groups = group(hidden, args.weight_decay, muon=True, momentum=args.muon_momentum) + groups
        groups.sort(key=lambda each: each["lr"] != args.learning_rate)  # the first group's rate stands for the run's
        if args.optim == "muon":
            return MuonWithAdamW(groups)
        return _lamb(groups) if args.optim == "lamb" else fastest_adamw(groups)

    return build


def from_spec(spec: OptimizerSpec) -> OptimizerFactory:
    ours = {"Lamb": _lamb, "MuonWithAdamW": MuonWithAdamW}
    is_ours = spec.name in ours and all(group.settings.keys() & {"clamp_value", "muon"} for group in spec.groups)
    kind: Any = ours[spec.name] if is_ours else getattr(torch.optim, spec.name, None)
    if not (is_ours or (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer))):
        raise UsageError(f"this run uses the optimizer {spec.name}, and an auxiliary peer can only follow torch's own")

    def build(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        try:
            groups = [{**g.settings, "params": [parameters[index] for index in g.parameters]} for g in spec.groups]
            optimizer: torch.optim.Optimizer = kind(groups, **({"fused": True} if spec.fused and not is_ours else {}))
            return optimizer
        except (IndexError, TypeError, ValueError) as error:
            raise UsageError(f"cannot rebuild this run's {spec.name}: {one_line(error)}") from None

    return build
