"""`potluck status`."""

import time
from typing import Any

import msgspec

from potluck.aux import metrics_store
from potluck.peer.admin.client import admin_link, answer, known_peers
from potluck.peer.auth.keyring import Keyring, stated_invite
from potluck.peer.checkpoint.folder import Folder
from potluck.peer.config.arguments import BasePeerArguments
from potluck.peer.config.schedule import Extent, length_of, progress
from potluck.peer.errors import PotluckError, UsageError
from potluck.peer.network import ipc
from potluck.peer.protocol.history import History
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.summary import PeerSummary, Summary, leaderboard, totals
from potluck.peer.telemetry.events import printable
from potluck.peer.telemetry.step_log import duration
from potluck.peer.telemetry.tables import table


def status(values: dict[str, Any]) -> None:
    args = BasePeerArguments.pick(values)
    folder = Folder(args)
    run = folder.kept_run() if "output_dir" in values or not args.initial_peers else None
    peers = args.initial_peers or known_peers(folder)
    invite = stated_invite(args) or (Keyring(folder).own_invite(run) if run else None)
    if not peers:
        raise UsageError("name the run with --initial_peers and --invite, or with the --output_dir of one of its peers")
    history = folder.journal.history() if run and folder.journal.snapshot.exists() else None
    summary = _if_at_rest(run, history, folder) if run and history and not args.initial_peers else None
    if not summary or summary.divergence:  # the peers of a complete run have left
        try:
            with admin_link("status", values | {"initial_peers": peers, "client_mode": True}, invite) as link:
                summary = answer(link, ipc.Summarised).summary
        except PotluckError:
            if not summary:
                raise
    print(msgspec.json.encode(summary).decode() if values.get("json") else "\n".join(map(printable, _lines(summary))))


def _if_at_rest(run: Run, history: History, folder: Folder) -> Summary | None:
    """What the folder says of a run that is complete, or has diverged."""
    head, kept = history.head.record, folder.metrics_store.exists()
    length = run.at(head.step + 1).length
    divergence = folder.journal.divergence_at(history.head)
    if not (run.accepts(history.head) and (divergence or run.ends_by(history))):
        return None
    return Summary(
        name=str(run.manifest.settings.get("experiment_prefix")),
        state="diverged" if divergence else "complete",
        step=head.step,
        **totals(length if divergence or (length and length.unit == "samples") else Extent(head.step)),
        next_step_share=0.0,
        samples=head.total_samples,
        loss=head.loss,
        held_out=metrics_store.last_held_out(folder.metrics_store) if kept else None,
        samples_per_second=None,
        seconds_left=None,
        peers=[],
        leaderboard=leaderboard(run, history),
        incidents=metrics_store.last_incidents(folder.metrics_store)[::-1] if kept else [],
        join="",
        divergence=str(divergence) if divergence else None,
    )


def _shown(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _peer_row(peer: PeerSummary) -> list[str]:
    return [
        f"{peer.nickname} ({peer.name})" if peer.nickname not in (None, peer.name) else peer.name or peer.id,
        (peer.device or "-") if peer.trains else "auxiliary",
        _shown(peer.samples_per_second if peer.trains else None, ".1f"),
        peer.reachability,
        _shown(peer.bandwidth, ",g"),
        _shown(peer.waiting, ".0%"),
        _shown(peer.last_step, "d"),
        peer.delay or "-",
    ]


def _lines(run: Summary) -> list[str]:
    step = progress(run.step, run.samples, length_of(run.total_steps, run.total_samples))
    left = f", {duration(run.seconds_left)} left" if run.seconds_left else ""
    held_out = f", held-out {run.held_out.loss:.4f} at step {run.held_out.step}" if run.held_out else ""
    incidents = [[time.strftime("%Y-%m-%d %H:%M", time.localtime(i.time)), i.text] for i in run.incidents]
    return [
        f"{run.name}: {run.state}, at step {step}{left}",
        *filter(None, [run.reason, run.divergence, run.limit]),
        f"Loss {_shown(run.loss, '.4f')}{held_out}",
        f"{run.samples:,} samples so far, {_shown(run.samples_per_second, '.1f')} a second",
        *table(
            ["Peer", "Device", "Samples/s", "Reachability", "Mbit/s up", "Waiting", "Last step in", "Late"],
            [*map(_peer_row, run.peers)],
        ),
        *table(["Contributor", "Samples"], [[credit.name, f"{credit.samples:,}"] for credit in run.leaderboard]),
        *table(["When", "Incident"], incidents),
        *(["", f"Join with: {run.join}"] if run.join else []),
    ]
