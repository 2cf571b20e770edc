"""The user's optimizer, as the run drives, describes and stores it."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from potluck.peer.config.fields import contradiction
from potluck.peer.errors import DamagedError, UsageError, is_out_of_memory, one_line
from potluck.peer.optim.muon import MuonWithAdamW
from potluck.peer.protocol.manifest import GroupSpec, OptimizerSpec

OptimizerFactory = Callable[[list[nn.Parameter]], torch.optim.Optimizer]
_MACHINE_KEYS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
_SEPARABLE = (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD, MuonWithAdamW)


class Inner:
    """The optimizer that the user's factory builds. The run sets its learning rate, and checks that it is the run's."""

    def __init__(self, factory: OptimizerFactory, parameters: Sequence[nn.Parameter]) -> None:
        if not callable(factory):
            raise UsageError("optimizer must be a function, such as lambda params: torch.optim.AdamW(params, lr=1e-3)")
        self.optimizer = factory(list(parameters))
        index = {id(parameter): number for number, parameter in enumerate(parameters)}
        groups = []
        for group in self.optimizer.param_groups:
            kept = [parameter.requires_grad for parameter in group["params"]]
            for key in group.keys() & {"params", "param_names"}:  # an auxiliary peer does not have the frozen ones
                group[key] = list(itertools.compress(group[key], kept))
            trainable = group["params"]
            if any(id(parameter) not in index for parameter in trainable):
                raise UsageError("the optimizer has a parameter that is not the model's, so it could not be shared")
            settings = {key: value for key, value in group.items() if key not in _MACHINE_KEYS}
            plain = json.loads(json.dumps(settings, default=_plain), parse_constant=str)
            groups.append(GroupSpec(tuple(index[id(parameter)] for parameter in trainable), plain))
        fused = bool(self.optimizer.defaults.get("fused"))
        self.spec = OptimizerSpec(type(self.optimizer).__name__, tuple(groups), fused)
        self.full_rates = self._rates()
        self._expected_rates = self._rates()

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def check_same(self, runs: OptimizerSpec) -> None:
        if self.spec.name != runs.name:
            raise contradiction("optimizer", self.spec.name, runs.name)
        if [group.parameters for group in self.spec.groups] != [group.parameters for group in runs.groups]:
            raise UsageError("the optimizer's parameter groups differ from the run's")
        for here, there in zip(self.spec.groups, runs.groups, strict=True):
            for key in sorted(here.settings.keys() & there.settings.keys()):  # versions of torch differ in the rest
                if here.settings[key] != there.settings[key]:
                    raise UsageError(
                        f"the optimizer's {key} is {here.settings[key]} here but {there.settings[key]} in this run"
                    )

    def check_rates_untouched(self) -> None:
        if self._rates() != self._expected_rates:
            raise UsageError(
                "the learning rate was changed from outside, which would set this peer apart from the others: "
                "pass update_args=UpdateArguments(lr_scheduler_type=...) instead of using a scheduler"
            )

    def set_rates(self, factor: float) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.full_rates, strict=True):
            group["lr"] = rate * factor
        self._expected_rates = self._rates()

    def step(self, factor: float) -> None:
        self.set_rates(factor)
        self.optimizer.step()
        self._expected_rates = self._rates()

    def step_alike(self, factor: float) -> None:
        """A step that every peer takes, and so must round no more than float32 does."""
        with _float32_products():
            self.step(factor)

    def allow_rough_steps(self) -> None:
        """No other peer repeats them."""
        if isinstance(self.optimizer, MuonWithAdamW):
            self.optimizer.in_bfloat16 = True

    def momentum_of(self, parameter: nn.Parameter) -> torch.Tensor | None:
        """The running mean of its gradients, if the optimizer keeps one by a usual name."""
        state = self.optimizer.state.get(parameter, {})
        found = state.get("momentum_buffer", state.get("exp_avg"))
        is_usual = isinstance(found, torch.Tensor) and found.shape == parameter.shape and not found.is_sparse
        return found if is_usual and found.dtype == torch.float32 else None

    @property
    def separable(self) -> bool:
        """Whether one step is the same as a step on each parameter in turn. A hook may want all gradients at once."""
        hooked = self.optimizer._optimizer_step_pre_hooks or self.optimizer._optimizer_step_post_hooks
        return type(self.optimizer) in _SEPARABLE and not hooked

    def state(self) -> dict[str, Any]:
        """In the order of the parameters, whichever had a gradient first, so that like replicas save the same bytes."""
        saved = self.optimizer.state_dict()
        return saved | {"state": dict(sorted(saved["state"].items(), key=lambda item: str(item[0]).zfill(12)))}

    def load(self, saved: Any) -> None:
        optimizer = self.optimizer
        groups, state = optimizer.param_groups, optimizer.state
        try:
            known = type(optimizer) in _SEPARABLE  # others keep state of their own in their groups
            for group, theirs in zip(groups, saved["param_groups"], strict=True):
                # torch places `step` by the saved groups' `fused` and `capturable`, which are another machine's.
                own = group.keys() if known else group.keys() & _MACHINE_KEYS
                theirs.update({key: group[key] for key in own if key != "params"})
            optimizer.load_state_dict(saved)
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    _fit(optimizer.state.get(parameter, {}), parameter, _state_keys(group) if known else ())
        except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
            optimizer.param_groups, optimizer.state = groups, state
            if is_out_of_memory(error) or isinstance(error, torch.AcceleratorError):  # this machine's fault
                raise
            raise DamagedError(f"its optimizer state does not fit: {one_line(error)}") from None
        # Loading makes new containers, and CollaborativeOptimizer shows the user the old ones.
        for group, loaded in zip(groups, optimizer.param_groups, strict=True):
            group.update({key: value for key, value in loaded.items() if key not in _MACHINE_KEYS})
        state.clear()
        state.update(optimizer.state)
        optimizer.param_groups, optimizer.state = groups, state
        self._expected_rates = self._rates()


def _state_keys(group: dict[str, Any]) -> list[str]:
    """Of one of the separable optimizers."""
    if group.get("muon") or "betas" not in group:
        return ["momentum_buffer"] * bool(group["momentum"])
    return ["step", "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]]


def _fit(state: dict[str, Any], parameter: nn.Parameter, keys: Sequence[str]) -> None:
    """A fused kernel takes the shape and the strides of a parameter's state to be the parameter's, unchecked."""
    for key in keys if state else ():
        if state[key].shape != (() if key == "step" else parameter.shape):
            raise ValueError(f"its {key} has the wrong shape")
    for key, value in state.items():
        if isinstance(value, torch.Tensor) and value.shape == parameter.shape and value.stride() != parameter.stride():
            state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


@contextlib.contextmanager
def _float32_products() -> Iterator[None]:
    """A script may have allowed TF32 or bfloat16 for them. The setting is the process's, but the loop is waiting."""
    with contextlib.ExitStack() as restore:
        for backend in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
            if (before := backend.fp32_precision) not in ("ieee", "none"):
                backend.fp32_precision = "ieee"
                restore.callback(setattr, backend, "fp32_precision", before)
        yield


def _plain(value: object) -> object:
    return value.tolist() if isinstance(value, torch.Tensor) else type(value).__name__
