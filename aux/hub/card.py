"""The model card."""

import html
import re

from potluck.peer.protocol.history import History
from potluck.peer.protocol.manifest import FROZEN_FILE, Run
from potluck.peer.protocol.summary import HeldOut, leaderboard

_BEGIN, _END = "<!-- Potluck rewrites from here -->", "<!-- to here -->"


def _as_text(value: object) -> str:
    return re.sub(r"[\\`*_\[\]|~$:]", lambda match: f"&#{ord(match[0])};", html.escape(" ".join(str(value).split())))


def card(run: Run, history: History, held_out: HeldOut | None, existing: str | None) -> str:
    """What the organiser has written around our part stays."""
    head, terms = history.head.record, run.at(history.step)
    total = terms.update.total_steps
    facts = {
        "Step": f"{head.step} of {total}" if total else head.step,
        "Samples": f"{head.total_samples:,}" + (f" of {terms.length.count:,}" if terms.length and not total else ""),
        "Training loss": None if head.loss is None else f"{head.loss:.4f}",
        "Held-out loss": held_out and f"{held_out.loss:.4f}, at step {held_out.step}",
        "Fine-tuned from": terms.settings.get("model_name_or_path"),
        "Optimizer": run.manifest.optimizer.name,
        "Sync": run.rules.sync,
    }
    lines = [
        _BEGIN,
        "Volunteers trained this model together, with Potluck. `potluck/` holds what the run needs to resume.",
        "",
        "| | |\n|---|---|",
        *(f"| {name} | {_as_text(value)} |" for name, value in facts.items() if value is not None),
        "",
        "| Contributor | Samples |\n|---|---|",
        *(f"| {_as_text(credit.name)} | {credit.samples:,} |" for credit in leaderboard(run, history)),
        "",
        _END,
    ]
    if existing is None:
        whole = "task" in terms.settings and FROZEN_FILE not in run.manifest.files
        opener = "peft" if terms.settings.get("lora_r") else "transformers" if whole else None
        library = f"library_name: {opener}\n" if opener else ""
        existing = f"---\n{library}tags:\n- potluck\n---\n\n# {_as_text(terms.settings.get('experiment_prefix'))}\n"
    before, _, rest = existing.partition(_BEGIN)
    after = rest.partition(_END)[2] if _END in rest else rest
    return before.rstrip() + "\n\n" + "\n".join(lines) + (after or "\n")
