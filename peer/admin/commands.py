"""What a founder can do to a run from its folder: invite, revoke, amend and roll back."""

import contextlib
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from potluck.peer.admin.client import answer, errand, known_peers
from potluck.peer.admin.invitation import Invitation, words_to_fill_in
from potluck.peer.auth.keyring import FOUNDER, Keyring
from potluck.peer.checkpoint import backups
from potluck.peer.checkpoint.archive import Archive
from potluck.peer.checkpoint.folder import Folder
from potluck.peer.config import multiaddrs
from potluck.peer.config.arguments import BasePeerArguments
from potluck.peer.config.schedule import check_decay
from potluck.peer.errors import DamagedError, PotluckError, UsageError
from potluck.peer.network import ipc
from potluck.peer.network.addresses import AddressBook
from potluck.peer.network.link import Link
from potluck.peer.protocol.changes import Change, rollback_risks
from potluck.peer.protocol.history import History
from potluck.peer.protocol.manifest import Amendment, FileSpec, Rollback, Run, Values, check_has_end
from potluck.peer.storage import files


class Admin:
    """Works whether or not the founder's own peer is running, and never takes its folder's lock."""

    def __init__(self, args: BasePeerArguments) -> None:
        self._args = args
        self.folder = folder = Folder(args)
        self._keyring = Keyring(folder)
        run = folder.kept_run()
        if run is None:
            hint = f"; did you mean {folder.root / 'aux'}?" if (folder.root / "aux").is_dir() else ""
            raise UsageError(f"{folder.root} holds no run: pass the founder's --output_dir{hint}")
        key = self._keyring.key_of(run)
        if key is None:
            raise UsageError(f"only the founder can do this, and {folder.founder_key} is not this run's key")
        self.run, self._key = run, key
        self._book = AddressBook(folder.addresses)
        self._steps: dict[str, int] = {}
        self._trainers = 0

    def invite(self, name: str, seconds: float | None) -> str:
        """The line that the invited paste."""
        if name == FOUNDER:
            raise UsageError(f"name: {FOUNDER} is the founder's own; choose another")
        invite = self._keyring.issue(self._key, self.run, name, seconds)
        return Invitation(self._book.entrances, self._args, invite.token, words_to_fill_in(self.run)).line

    def revoke(self, name: str) -> str:
        if name == FOUNDER or self.run.public:
            raise UsageError("a public run admits everyone" if self.run.public else "the founder cannot be revoked")
        known = sorted({*self._keyring.issued_names(), *self.folder.journal.history().credit} - {FOUNDER})
        if name not in known:
            raise UsageError(f"no invite is known under the name {name!r}; there are: {', '.join(known)}")
        last = self._keyring.issued(self.run, name)
        with self._in_touch() as link:
            until = max(time.time_ns() // 10**6, last.issued if last else 0)
            return self._send(link, revoked=self.run.manifest.revoked | {name: until})

    def amend(self, settings: Values, from_step: int | None, new_files: list[Path], *, force: bool = False) -> str:
        with self._in_touch() as link:
            history = self.folder.journal.history()
            now = max([history.step, *self._steps.values()])
            if from_step is not None and from_step <= now:
                raise UsageError(f"from_step is {from_step}, but the run is already at step {now}")
            if from_step is not None and self.run.ends_by(from_step - 2):
                raise UsageError(f"from_step is {from_step}, but the run ends before that")
            manifest, specs = self.run.manifest, {}
            amendments = (*manifest.amendments, Amendment(from_step or 0, settings))
            change = Change(self.run, self.run.revised(self._key, amendments=amendments), now)
            check_has_end(change.after.update)
            check_decay(change.after.update, settings)
            diverged = self.folder.journal.divergence_at(history.head) is not None
            _refuse_unless(force, "; ".join(change.lines()), change.risks(self._trainers, diverged=diverged))
            for path in new_files:
                specs[path.name] = FileSpec(path.stat().st_size, files.hash_of(path))
                shutil.move(path, self.folder.run_files / path.name)
            return "\n".join([*change.lines(), self._send(link, amendments=amendments, files=manifest.files | specs)])

    def roll_back(self, step: int | None, *, force: bool = False) -> str:
        history = self.folder.journal.history()
        kept, divergence = self._checkpoints(history), self.folder.journal.divergence_at(history.head)
        sound = sorted(each for each in kept if not divergence or each <= divergence.last_good)
        if step is None or step not in kept:
            fault = "name the step to go back to" if step is None else f"no checkpoint of step {step} is kept"
            raise UsageError(f"{fault}; there are: {', '.join(map(str, sound or sorted(kept))) or 'none'}")
        with kept[step].open("rb") as source, self._in_touch() as link:
            # The others would stop and wait for the checkpoint, so they hear of it only from the peer that has it.
            own = {multiaddrs.split_peer(maddr)[1] for maddr in self._book.maddrs()[0]}
            if self._steps and not own & self._steps.keys():
                raise UsageError(
                    "the run is going on without the founder's peer: start that first, to hand the checkpoint out"
                )
            now = max([history.step, *self._steps.values()])
            self._steps = {peer: at for peer, at in self._steps.items() if peer in own}
            if (chosen := Archive.open(kept[step], source)).history.step != step:
                raise PotluckError("the checkpoint was replaced by a newer one just now: look again at which are kept")
            change = f"step: {now} -> {step}"
            _refuse_unless(force, change, rollback_risks(self.run, chosen.run, now, step, sound))
            source.seek(0)
            with files.atomically(self.folder.rollback, mode=0o600) as copy:
                shutil.copyfileobj(source, copy)
            checkpoint, history = Archive.open(self.folder.rollback).verified().history, self.folder.journal.history()
            earlier = list(self.run.manifest.rollbacks)
            if not self.run.accepts(history.head):  # the last has not been carried out, and undoes the same work
                earlier[-1] = replace(earlier[-1], credit={})
            undone = history.credit - Counter(checkpoint.credit)
            sent = self._send(link, rollbacks=(*earlier, Rollback(step, checkpoint.head.id, dict(undone))))
            return f"{change}\n{sent}"

    def _checkpoints(self, history: History) -> dict[int, Path]:
        found, journal = {}, self.folder.journal
        for path in (journal.earlier, journal.snapshot, *backups.older_than(self.folder.backup), self.folder.backup):
            with contextlib.suppress(DamagedError, FileNotFoundError):
                saved = Archive.open(path).history
                if history.holds(saved.step, saved.head.id):
                    found[saved.step] = path
        return found

    @contextlib.contextmanager
    def _in_touch(self) -> Iterator[Link]:
        """Learns the newest manifest, and which peers answer."""
        settings = {"client_mode": True, "initial_peers": known_peers(self.folder)}
        invite = self._keyring.issue(self._key, self.run, FOUNDER, keep=False)
        with errand("carry", settings, invite, self.run.signed, self.folder.run_files) as link:
            survey = answer(link, ipc.Surveyed)
            self.run, self._steps, self._trainers = Run.open(survey.manifest), survey.steps, survey.trainers
            yield link

    def _send(self, link: Link, **changes: Any) -> str:
        self.run = self.run.revised(self._key, **changes)
        self.folder.keep_manifest(self.run.signed)
        link.send(ipc.Deliver(self.run.signed, list(self._steps)))
        if count := answer(link, ipc.Delivered).peers:
            return f"Delivered to {count} peer{'s' * (count > 1)}; the others hear of it from there"
        return "No peer has it yet: it takes effect when the founder's peer next starts"


def _refuse_unless(force: bool, change: str, risks: list[str]) -> None:
    if risks and not force:
        raise UsageError(f"{change}. That {', and '.join(risks)}. Nothing was changed: add --force if you mean it")
