"""`transformers.Trainer` as a peer of a swarm."""

import contextlib
import itertools
import math
import statistics
import time
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset
from transformers import ProgressCallback, Trainer, TrainingArguments, set_seed
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_utils import TrainOutput, has_length, unwrap_peft_model

from potluck.peer.config.arguments import NEVER, CollaborativeArguments, TrainingPeerArguments
from potluck.peer.config.fields import contradiction
from potluck.peer.config.schedule import Extent
from potluck.peer.data.order import shuffled
from potluck.peer.errors import UsageError
from potluck.peer.optim.collaborative import CollaborativeOptimizer
from potluck.peer.optim.device import HOST, moved
from potluck.peer.runtime.bootstrap import Bootstrap
from potluck.peer.tasks.base import IGNORED
from potluck.peer.telemetry.step_log import StepReport
from potluck.peer.training.hf_arguments import (
    DEALT,
    ONE_DEVICE,
    PLAIN_STEP,
    RESUMES,
    SCHEDULE,
    check_arguments,
    refuse_if,
    update_arguments,
)

_REFUSED_OVERRIDES = {
    "create_scheduler": SCHEDULE,
    "create_optimizer_and_scheduler": SCHEDULE,
    "get_train_dataloader": DEALT,
    "_get_train_sampler": DEALT,
    "get_batch_samples": DEALT,
}


class CollaborativeTrainer(Trainer):
    """A `Trainer` whose `train()` founds, resumes or joins a run, and leaves the model holding the shared weights."""

    model: nn.Module

    def __init__(
        self,
        model: Any = None,
        args: TrainingArguments | None = None,
        *more: Any,
        peer_args: TrainingPeerArguments | None = None,
        collab_args: CollaborativeArguments | None = None,
        **named: Any,
    ) -> None:
        if args:
            check_arguments(args)  # before Trainer acts on them
        super().__init__(model, args, *more, **named)
        self.args.save_only_model = True  # the optimizer's state is the run's, and is in the peer's backup
        stated = peer_args.stated() if peer_args else {}
        for name in ("model_config_path", "tokenizer_path", "cache_dir"):
            refuse_if(name in stated, name, "the script brings its own model and data")
        folder = Path(self.args.output_dir or ".") / "peer"
        self.peer_args = TrainingPeerArguments.pick({"output_dir": folder} | stated)
        self.collab_args = collab_args or CollaborativeArguments()
        self._reports: deque[StepReport] = deque()  # filled on the engine's thread
        self._last_rate = 0.0
        self._intervals: dict[str, Extent] = {}  # that are a share of the run's samples

    def train(
        self,
        resume_from_checkpoint: str | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        """Trains until the run ends, or until a callback makes this peer leave."""
        refuse_if(resume_from_checkpoint, "resume_from_checkpoint", RESUMES)
        refuse_if(trial is not None, "hyperparameter_search", "a run's settings are the same for all its peers")
        self._check_setup()
        try:
            return super().train(ignore_keys_for_eval=ignore_keys_for_eval)  # prepares the model, then calls our loop
        finally:
            self.is_in_train = False

    def batch_weight(self, batch: Mapping[str, Any], samples: int) -> int:
        """What the loss of a collated batch is a mean over: its scored labels, or without labels its samples."""
        labels = batch.get("shift_labels", batch.get("labels"))
        if not isinstance(labels, Tensor):
            return samples
        # Trainer goes by the class's name, and so misses the likes of GPT2LMHeadModel.
        causal = type(unwrap_peft_model(self.model)).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        if "shift_labels" not in batch and (self._loss_shifts_labels or causal):
            labels = labels[..., 1:]
        return int((labels != IGNORED).sum())

    def _check_setup(self) -> None:
        check_arguments(self.args)
        refuse_if(self.is_deepspeed_enabled, "deepspeed", ONE_DEVICE)  # `accelerate launch` can turn these on too
        refuse_if(self.is_fsdp_enabled, "fsdp", ONE_DEVICE)
        refuse_if(self.is_distributed_loading_by_transformers, "a sharded model", ONE_DEVICE)
        refuse_if(self.args.n_gpu > 1, "n_gpu above 1", f"{ONE_DEVICE}, with CUDA_VISIBLE_DEVICES")
        refuse_if(self.args.fp16 and not self.accelerator.native_amp, f"fp16 on {self.args.device}", "use bf16")
        refuse_if(self.lr_scheduler is not None, "an lr_scheduler in optimizers", SCHEDULE)
        for name, reason in _REFUSED_OVERRIDES.items():
            refuse_if(getattr(type(self), name) is not getattr(Trainer, name), f"overriding {name}", reason)
        dataset: Any = self.train_dataset
        refuse_if(isinstance(dataset, IterableDataset), "an IterableDataset", DEALT)
        if dataset is None or not has_length(dataset) or not len(dataset):
            raise UsageError("train_dataset must have a length, and at least one sample")

    def _inner_training_loop(  # type: ignore[override]
        self, batch_size: int, *, ignore_keys_for_eval: list[str] | None, **_: object
    ) -> TrainOutput:
        """In place of Trainer's, which would clip, step and schedule on this peer alone."""
        self.accelerator.free_memory()
        loader = self.get_train_dataloader()
        self.model_wrapped = self.accelerator.prepare(self.model)
        self._ignore_keys = ignore_keys_for_eval
        with contextlib.ExitStack() as cleanup:
            optimizer, samples = self._join(loader, cleanup)
            self._begin(optimizer, samples)
            samples_before = _samples_read(optimizer)
            self._train_until_done(optimizer, samples)
        self._advance_to(optimizer.global_step, optimizer, samples)  # steps can arrive while this peer leaves
        steps = max(self.state.global_step - self._initial_global_step, 1)
        whole_run = (_samples_read(optimizer) - samples_before) / steps * self.state.max_steps  # Trainer scales it back
        output: TrainOutput = self._finalize_training(None, whole_run, self._began)  # type: ignore[no-untyped-call]
        return output

    def _join(
        self, loader: DataLoader[Any], cleanup: contextlib.ExitStack
    ) -> tuple[CollaborativeOptimizer, "_Samples"]:
        args, inner = self.args, self.create_optimizer()
        refuse_if(hasattr(inner, "train"), f"the optimizer {type(inner).__name__}", PLAIN_STEP)
        for group in inner.param_groups:  # or another train() would take the scheduled rate for the full one
            cleanup.callback(group.update, lr=group["lr"])
        bootstrap = cleanup.enter_context(Bootstrap(self.peer_args, self.collab_args, trains=True))
        order: dict[str, Any] = {
            "data_seed": args.seed if args.data_seed is None else args.data_seed,
            "train_sampling_strategy": args.train_sampling_strategy,
        }
        if run := bootstrap.connect():
            for name in order.keys() & run.manifest.settings.keys():
                order[name] = run.manifest.settings[name]
                if getattr(args, name) not in (None, order[name]):
                    raise contradiction(name, getattr(args, name), order[name])
        else:
            own_batch = args.train_batch_size * args.gradient_accumulation_steps
            settings = order | {"derived_steps": args.max_steps <= 0}
            bootstrap.propose({"target_batch_size": own_batch} | self.collab_args.stated(), settings)
        samples = _Samples(loader, order["data_seed"], shuffled=args.train_sampling_strategy == "random")
        target = (run.rules if run else bootstrap.collab_args).target_batch_size
        self._reports.clear()
        optimizer = CollaborativeOptimizer(
            self.model,
            lambda _: inner,
            update_args=update_arguments(args, samples.count, target, run, inner.defaults),
            on_step=self._reports.append,
            bootstrap=bootstrap,
        )
        cleanup.enter_context(optimizer)
        if not bootstrap.joining and not optimizer.finished:
            bootstrap.invitation().show_for_scripts()
        return optimizer, samples

    def _begin(self, optimizer: CollaborativeOptimizer, samples: "_Samples") -> None:
        step, replica = optimizer.global_step, optimizer.session.replica
        total = _total_steps(optimizer, step)
        length = replica.run.at(step + 1).length
        in_all = length.count if length and length.unit == "samples" else total * replica.target
        self._init_training_state(total, 1, math.ceil(in_all / samples.count), None, None)
        self._intervals.clear()
        for name in ("logging_steps", "eval_steps", "save_steps"):
            ratio = getattr(self.args, name)
            if ratio and ratio < 1 and length and length.unit == "samples":
                self._intervals[name] = Extent.of(ratio, length)
                setattr(self.state, name, NEVER)  # or Trainer's own callback would go by an estimate of the steps
        self.state.global_step = self._initial_global_step = self._globalstep_last_logged = step
        self.state.epoch = _samples_read(optimizer) / samples.count
        self._tr_loss = torch.zeros((), dtype=torch.float64)
        self._total_loss_scalar = 0.0
        self._began = time.time()
        self._initial_num_input_tokens_seen = 0
        self._evaluated_at = self._saved_at = -1
        self.current_gradient_accumulation_steps = 1  # each pass gives its own mean, and is weighted here
        handler = self.callback_handler
        handler.model, handler.optimizer, handler.train_dataloader = self.model, self.optimizer, samples.loader
        self.model.zero_grad()
        self._notify("on_train_begin")
        if self.args.eval_on_start:
            with optimizer.shared_weights():
                self._evaluate(None, self._ignore_keys)

    def _train_until_done(self, optimizer: CollaborativeOptimizer, samples: "_Samples") -> None:
        size, first = self.args.train_batch_size * self.args.gradient_accumulation_steps, True
        step, epoch = optimizer.global_step, None
        while not (optimizer.finished or self.control.should_training_stop):
            if epoch is None:
                epoch = int(self.state.epoch)
                self._notify("on_epoch_begin")
            self._notify("on_step_begin")
            while optimizer.global_step == step and not (optimizer.finished or self.control.should_training_stop):
                positions = optimizer.take_samples(size)
                if first:  # so that peers do not draw the same dropout, and a run alone stays repeatable
                    set_seed((self.args.seed + positions[0]) % 2**32)
                    first = False
                self._train_on(positions, optimizer, samples)
                if optimizer.global_step == step:
                    self._notify("on_substep_end")
            if optimizer.global_step != step:
                step = optimizer.global_step
                self._advance_to(step, optimizer, samples)
                self._notify("on_step_end")
                self._log_evaluate_save(optimizer, samples)
            if int(self.state.epoch) != epoch or optimizer.finished or self.control.should_training_stop:
                epoch = None
                self._notify("on_epoch_end")
                self._log_evaluate_save(optimizer, samples)

    def _train_on(self, positions: Sequence[int], optimizer: CollaborativeOptimizer, samples: "_Samples") -> None:
        size = self.args.train_batch_size
        total_weight, last_weight, loss_sum = 0, 0, torch.zeros((), device=self.args.device)
        for start in range(0, len(positions), size):
            if start:
                self._notify("on_substep_end")
            batch = samples.batch(positions[start : start + size])
            self.current_flos += self.floating_point_ops(batch)
            self._track_num_input_tokens(batch)  # type: ignore[no-untyped-call]
            if not (weight := self.batch_weight(batch, size)):
                continue  # its mean loss would be NaN
            # training_step adds the gradients of a mean and takes no weight, so the sum is kept in units of that mean.
            # A count for all passes together would not do: many models accept num_items_in_batch and ignore it.
            self._scale_gradients(last_weight / weight)
            wants_count = self._get_num_items_in_batch([batch], HOST) is not None
            count = torch.full((), weight, device=self.args.device) if wants_count else None
            batch = recursively_apply(moved, batch, self.args.device)  # Trainer's own copy would wait for the device
            loss_sum += weight * self.training_step(self.model_wrapped, batch, count)
            total_weight, last_weight = total_weight + weight, weight
        if not total_weight:
            optimizer.step(batch_size=len(positions), weight=0)
            return
        self._scale_gradients(last_weight / total_weight)
        if scaler := self.accelerator.scaler:
            scaler.unscale_(optimizer)  # step() below drops the batch if it overflowed
            scaler.update()
        self._notify("on_pre_optimizer_step")
        optimizer.step(batch_size=len(positions), weight=total_weight, loss=loss_sum / total_weight)
        self._notify("on_optimizer_step")

    def _scale_gradients(self, factor: float) -> None:
        if factor != 1 and (gradients := [p.grad for p in self.model.parameters() if p.grad is not None]):
            torch._foreach_mul_(gradients, factor)

    def _advance_to(self, step: int, optimizer: CollaborativeOptimizer, samples: "_Samples") -> None:
        """Brings Trainer's state to a step of the run, which can be several ahead, and marks what has fallen due."""
        args, state, control, replica = self.args, self.state, self.control, optimizer.session.replica
        before, state.global_step = state.global_step, step
        state.epoch, state.max_steps = _samples_read(optimizer) / samples.count, _total_steps(optimizer, step)
        self._last_rate = replica.run.manifest.optimizer.rate * replica.run.lr_factor(step, replica.history)
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, ProgressCallback) and callback.training_bar is not None:
                callback.training_bar.total = state.max_steps
        if step < before:  # the founder has rolled the run back
            self._globalstep_last_logged = step
            self._tr_loss.zero_()
        if step <= before:
            return
        reports = [self._reports.popleft() for _ in range(len(self._reports))]
        self._reports.extend(report for report in reports if report.step > step)
        losses = [report.loss for report in reports if before < report.step <= step and report.loss is not None]
        # Steps that were downloaded have no report.
        self._tr_loss += (step - before) * statistics.fmean(losses or [replica.history.head.record.loss or 0.0])

        def crossed(strategy: str, name: str) -> bool:
            interval = self._intervals.get(name) or Extent(getattr(state, name))
            return strategy == "steps" and interval.count > 0 and interval.is_crossed(before, step, replica.history)

        first = args.logging_first_step and before == self._initial_global_step
        control.should_log |= first or crossed(args.logging_strategy, "logging_steps")
        control.should_evaluate |= step >= args.eval_delay and crossed(args.eval_strategy, "eval_steps")
        control.should_save |= crossed(args.save_strategy, "save_steps")

    def _log_evaluate_save(self, optimizer: CollaborativeOptimizer, samples: "_Samples") -> None:
        # The shared weights can be ahead of the loop, which then comes to their step a second time.
        self.control.should_evaluate &= self.state.global_step != self._evaluated_at
        self.control.should_save &= self.state.global_step != self._saved_at
        with contextlib.ExitStack() as block:
            if self.control.should_evaluate or self.control.should_save:
                self._advance_to(block.enter_context(optimizer.shared_weights()), optimizer, samples)
                step = self.state.global_step
                self._evaluated_at = step if self.control.should_evaluate else self._evaluated_at
                self._saved_at = step if self.control.should_save else self._saved_at
            self._maybe_log_save_evaluate(
                self._tr_loss, None, self.model_wrapped, None, self.state.epoch, self._ignore_keys, self._began
            )

    def _get_learning_rate(self) -> float:
        return self._last_rate

    def _notify(self, event: str) -> None:
        self.control = getattr(self.callback_handler, event)(self.args, self.state, self.control)
        refuse_if(self.control.should_epoch_stop, "a callback's should_epoch_stop", DEALT)


class _Samples:
    """The data set in an order that every peer can work out, in which each pass is shuffled anew."""

    def __init__(self, loader: DataLoader[Any], seed: int, *, shuffled: bool) -> None:
        self.loader = loader
        self._seed = seed
        self._shuffled = shuffled
        dataset: Any = loader.dataset  # Trainer has removed the unused columns from it, or does in the collator
        self._dataset = dataset
        self.count = len(dataset)

    def batch(self, positions: Sequence[int]) -> Any:
        indices: list[int] = []
        for passes, some in itertools.groupby(positions, key=lambda position: position // self.count):
            places = [position % self.count for position in some]
            indices += shuffled(places, self.count, (self._seed, passes)) if self._shuffled else places
        fetch_many = getattr(self._dataset, "__getitems__", None)
        return self.loader.collate_fn(fetch_many(indices) if fetch_many else [self._dataset[i] for i in indices])


def _samples_read(optimizer: CollaborativeOptimizer) -> int:
    return optimizer.session.replica.history.head.record.total_samples


def _total_steps(optimizer: CollaborativeOptimizer, step: int) -> int:
    """The founder can move the run's end."""
    replica = optimizer.session.replica
    total = replica.run.at(step + 1).last_step(replica.history)
    assert total is not None
    return total
