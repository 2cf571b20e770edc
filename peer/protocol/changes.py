"""What an amendment or a rollback would do to a run, and whether that looks like a slip of the founder's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from potluck.peer.config.roles import AMENDABLE
from potluck.peer.protocol.history import History
from potluck.peer.protocol.learning_rate import lr_factor
from potluck.peer.protocol.manifest import Amendment, Run, Terms, Values

_MOST_RATE_RISE = 5  # under ten, since the likeliest slip is in the exponent
_MOST_RATE_FALL = 100
_LOWEST_USUAL_RATE = 1e-6
_MOST_BATCH_CHANGE = 16
_NOTABLE_JUMP = 1.05
_FEW_STEPS = 100


@dataclass(frozen=True)
class Change:
    """The last amendment of `new`, made when `old` has come to the step `now`, which `history` may lag behind."""

    old: Run
    new: Run
    now: int
    history: History

    @property
    def step(self) -> int:
        """The first that is made with it."""
        return max(self.new.manifest.amendments[-1].step, self.now + 1)

    @property
    def before(self) -> Terms:
        return self.old.at(self.step)

    @property
    def after(self) -> Terms:
        return self.new.at(self.step)

    def lines(self) -> list[str]:
        """The old and new value of each setting, and of the rate in effect if that jumps."""
        amended = self.new.manifest.amendments[-1].settings
        old, new = _values(self.old, self.before), _values(self.new, self.after)
        length = self.after.length and self.after.length.setting
        lines = [
            f"{name}: {_shown(old.get(name))} -> {_shown(new.get(name))}"
            + ("" if name in amended else f" (it follows {length}, unless you state it in steps)")
            for name in sorted(AMENDABLE | {"dataset"})
            if name in amended or old.get(name) != new.get(name)
        ]
        rates = [run.manifest.optimizer.rate * run.lr_factor(self.step, self.history) for run in (self.old, self.new)]
        if max(rates) > _NOTABLE_JUMP * min(rates) and not self.new.ends_by(self.history, self.step - 1):
            lines.append(f"the rate at step {self.step}: {rates[0]:.3g} -> {rates[1]:.3g}")
        return lines

    def risks(self, trainers: int, *, diverged: bool = False) -> list[str]:
        """How it could wreck a run in which so many trainers are present. Each follows the word "that"."""
        risks = [self._length_risk(), self._rate_risk(diverged), self._batch_risk()]
        if self.after.rules.min_trainers > max(self.before.rules.min_trainers, trainers):
            risks.append(f"would stall the run, which has {trainers} trainer{'s' * (trainers != 1)} now")
        return [risk for risk in risks if risk]

    def _length_risk(self) -> str | None:
        before, after = self.before.update, self.after.update
        old_end, new_end = (run.latest.last_step(self.history) for run in (self.old, self.new))
        if new_end is None:
            return None
        end = max(new_end, self.step - 1)
        if new_end != old_end and end <= self.now:
            return f"would end the run at once, since it is at step {self.now}"
        if old_end and new_end != old_end and 2 * (end - self.now) < old_end - self.now:
            return f"would give up {old_end - end} of the {old_end - self.now} steps that are left"
        if after.warmup_steps > new_end and not (old_end and before.warmup_steps > old_end):
            return "would end the run before its warm-up"
        return None

    def _rate_risk(self, diverged: bool) -> str | None:
        before, after = self.before, self.after
        full_rise = after.lr_scale / before.lr_scale
        # At the end of a run no rate is in effect, and any way of going on raises it.
        share = (
            1.0 if self.old.ends_by(self.history, self.step - 1) else lr_factor(before.update, self.step, self.history)
        )
        share_rise = lr_factor(after.update, self.step, self.history) / max(share, 1e-30)
        if (rise := full_rise * max(share_rise, 1.0)) > _MOST_RATE_RISE:
            return f"would raise the rate {rise:,.0f}-fold"
        if diverged:  # the rate has to come down, by however much
            return None
        if share_rise * _MOST_RATE_FALL < 1 and not self.new.ends_by(self.history, self.step - 1):
            return f"would all but stop learning at step {self.step}"
        # Coming down from a rate that was far too high is no slip.
        founded_with = self.old.manifest.optimizer.rate
        rate, lowest = founded_with * after.lr_scale, founded_with * min(before.lr_scale, 1.0)
        if rate * _MOST_RATE_FALL < lowest and rate < _LOWEST_USUAL_RATE and not math.isclose(rate, _LOWEST_USUAL_RATE):
            return f"would cut the rate {1 / full_rise:.3g}-fold"
        return None

    def _batch_risk(self) -> str | None:
        old, new = self.before.rules.target_batch_size, self.after.rules.target_batch_size
        if old == "auto" or new == "auto":
            return None
        if (factor := max(new / old, old / new)) > _MOST_BATCH_CHANGE:
            return f"would make a step {factor:,.0f} times {'larger' if new > old else 'smaller'}"
        return None


def lengthening(run: Run, stated: Values) -> Amendment | None:
    """For a founder that starts with a higher length than the run has had, in the run's own unit."""
    old = run.latest.length
    if (
        old
        and isinstance(new := stated.get(old.setting), int)
        and new > old.count
        and not run.has_had(old.setting, new)
    ):
        return Amendment(0, {old.setting: new}, lengthens=True)
    return None


def length_for_auto(run: Run, history: History, settings: Values) -> Values:
    """Steps change their size with auto, so a length that was only worked out in steps goes back to samples."""
    terms, lengths = run.latest, {"total_steps", "total_samples"}
    batch, steps = terms.rules.target_batch_size, terms.update.total_steps
    stated = not terms.settings.get("derived_steps") or any(
        lengths & each.keys() for each in [*run.stages[1:], settings]
    )
    if settings.get("target_batch_size") != "auto" or batch == "auto" or not steps or stated:
        return {}
    left = max(steps - history.step, 0) * batch
    return {"total_steps": None, "total_samples": history.head.record.total_samples + left}


def rollback_risks(run: Run, as_saved: Run, now: int, step: int, sound: Sequence[int]) -> list[str]:
    """Of going back to a checkpoint, which holds the run `as_saved`. `sound` are the steps of those not ruined."""
    risks, later = [], max(sound, default=step)
    if step not in sound:
        risks.append("would bring back weights that were already being ruined")
    if now - step > max(now / 2, 2 * (now - later), _FEW_STEPS):
        risks.append(f"would undo most of the run, although the checkpoint of step {later} is kept")
    scale = max(run.at(now).lr_scale, run.at(now + 1).lr_scale)  # local steps use it before a step is made
    if scale > _MOST_RATE_RISE * max(as_saved.at(step).lr_scale, 1.0):
        rate = run.manifest.optimizer.rate * scale
        risks.append(f"would make the steps again at the rate {rate:g}: first lower it with potluck amend")
    return risks


def _values(run: Run, terms: Terms) -> dict[str, object]:
    """With the defaults of settings that the manifest lacks, and a script's rate, which is its optimizer's."""
    rate = run.manifest.optimizer.rate * terms.lr_scale
    return {**terms.settings, **terms.update.shared(), **terms.rules.shared(), "learning_rate": rate}


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "not set" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
