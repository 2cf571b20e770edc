"""What a founder can do to a run from its folder: invite, revoke, amend and roll back."""

import contextlib
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from potluck.peer.admin.checkpoints import Checkpoints
from potluck.peer.admin.client import admin_link, answer, known_peers
from potluck.peer.admin.invitation import Invitation, words_to_fill_in
from potluck.peer.auth.keyring import FOUNDER, Keyring, milliseconds
from potluck.peer.checkpoint.archive import Archive
from potluck.peer.checkpoint.folder import Folder
from potluck.peer.config import multiaddrs
from potluck.peer.config.arguments import NAME, BasePeerArguments
from potluck.peer.config.schedule import check_decay
from potluck.peer.errors import PotluckError, UsageError
from potluck.peer.network import ipc
from potluck.peer.network.addresses import AddressBook
from potluck.peer.network.link import Link
from potluck.peer.protocol.branches import rollback_to
from potluck.peer.protocol.changes import Change, length_for_auto, rollback_risks
from potluck.peer.protocol.learning_rate import check_has_end
from potluck.peer.protocol.manifest import Amendment, FileSpec, Run, Values
from potluck.peer.storage import files

_MOST_CLOCK_LAG = 30 * 86400  # seconds that other peers' word can add to the time of a revocation


class UndeliveredError(PotluckError):
    """A change has been signed and kept, but has reached no peer of a run that may be going on."""

    exit_status = 3


class Admin:
    """The founder's commands work whether or not its own peer is running.

    A change is signed on top of all that the peers which answer know of, kept in the folder, and then delivered.
    """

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
        self.run = run
        self._key = key
        self._book = AddressBook(folder.addresses)
        self._steps: dict[str, int] = {}
        self._trainers = 0
        self._clock_offset = 0.0

    def invite(self, name: str, seconds: float | None) -> str:
        """The line that the invited paste."""
        if name == FOUNDER:
            raise UsageError(f"name: {FOUNDER} is the founder's own; choose another")
        invite = self._keyring.issue(self._key, self.run, name, seconds)
        return Invitation(self._book.entrances, self._args, invite.token, words_to_fill_in(self.run)).line

    def revoke(self, name: str, *, force: bool = False) -> str:
        if name == FOUNDER or self.run.public:
            raise UsageError("a public run admits everyone" if self.run.public else "the founder cannot be revoked")
        known = sorted({*self._keyring.issued_names(), *self.folder.journal.history().credit} - {FOUNDER})
        if name not in known and not (force and re.fullmatch(NAME, name)):
            remedy = "Add --force for one that another copy of this folder has issued"
            raise UsageError(f"no invite is known under the name {name!r}; there are: {', '.join(known)}. " + remedy)
        last = self._keyring.issued(self.run, name)
        with self._in_touch() as link:
            # A restored founder's clock can be behind what it has signed before, and behind an invite that it lacks.
            lag = min(max(-self._clock_offset, 0), _MOST_CLOCK_LAG)
            manifest = self.run.manifest
            signed_at = [*manifest.revoked.values(), *(order for order, _ in manifest.changes)]
            until = max(milliseconds() + int(1000 * lag), last.issued if last else 0, *signed_at)
            return self._send(link, [], revoked=manifest.revoked | {name: until})

    def amend(self, settings: Values, from_step: int | None, new_files: list[Path], *, force: bool = False) -> str:
        with self._in_touch() as link:
            history = self.folder.journal.history()
            now = max([history.step, *self._steps.values()])
            if from_step is not None and from_step <= now:
                raise UsageError(f"from_step is {from_step}, but the run is already at step {now}")
            if from_step is not None and self.run.ends_by(history, from_step - 2):
                raise UsageError(f"from_step is {from_step}, but the run ends before that")
            manifest, specs = self.run.manifest, {}
            settings = settings | length_for_auto(self.run, history, settings)
            amendments = (*manifest.amendments, Amendment(from_step or 0, settings))
            change = Change(self.run, self.run.revised(self._key, amendments=amendments), now, history)
            check_has_end(change.after.update)
            check_decay(change.after.update, settings)
            diverged = self.folder.journal.divergence_at(history.head) is not None
            _refuse_unless(force, "; ".join(change.lines()), change.risks(self._trainers, diverged=diverged))
            for path in new_files:
                specs[path.name] = FileSpec(path.stat().st_size, files.hash_of(path))
                shutil.move(path, self.folder.run_files / path.name)
            return self._send(link, change.lines(), amendments=amendments, files=manifest.files | specs)

    def roll_back(self, choice: str | None, *, force: bool = False) -> str:
        """To the checkpoint with that step, name or path, on whichever branch it is."""
        checkpoints = Checkpoints(self.folder, self.run, self.folder.journal.history())
        chosen = checkpoints.choose(choice, backup_is_named="state_path" in self._args.stated())
        step = chosen.history.step
        with chosen.path.open("rb") as source, self._in_touch() as link:
            # The others would stop and wait for the checkpoint, so they hear of it only from the peer that has it.
            own = self._own_peer
            if self._steps and not own & self._steps.keys():
                raise UsageError(
                    "the run is going on without the founder's peer: start that first, to hand the checkpoint out"
                )
            now = max([self.folder.journal.history().step, *self._steps.values()])
            self._steps = {peer: at for peer, at in self._steps.items() if peer in own}
            if Archive.open(chosen.path, source).verified(source).history.head.id != chosen.history.head.id:
                raise PotluckError("the checkpoint was replaced by a newer one just now: look again at which are kept")
            change = f"step: {now} -> {step}"
            sound = [each for each in checkpoints.sound_steps if each != step] + [step] * checkpoints.is_sound(chosen)
            if not self.folder.journal.history().holds(step, chosen.history.head.id):
                sound = [each for each in sound if each == step]  # those of the present branch are no alternative
            _refuse_unless(force, change, rollback_risks(self.run, chosen.run, now, step, sound))
            source.seek(0)
            with files.atomically(self.folder.rollback, mode=0o600) as copy:
                shutil.copyfileobj(source, copy)
            rollback = rollback_to(chosen.history, self.run, self.folder.journal.history(), chosen.index.fork)
            return self._send(link, [change], rollbacks=(*self.run.manifest.rollbacks, rollback))

    @property
    def _own_peer(self) -> set[str]:
        return {multiaddrs.split_peer(maddr)[1] for maddr in self._book.maddrs()[0]}

    @contextlib.contextmanager
    def _in_touch(self) -> Iterator[Link]:
        """Learns the changes that this folder lacks, and which peers answer."""
        settings = {"client_mode": True, "initial_peers": known_peers(self.folder)}
        invite = self._keyring.issue(self._key, self.run, FOUNDER, keep=False)
        with admin_link("change", settings, invite, self.run.signed, self.folder.run_files) as link:
            survey = answer(link, ipc.Surveyed)
            self.run = Run.open(survey.manifest)
            self._steps = survey.steps
            self._trainers = survey.trainers
            self._clock_offset = survey.clock_offset
            yield link

    def _send(self, link: Link, shown: list[str], **changes: Any) -> str:
        at_rest = self._is_at_rest()
        self.run = self.run.revised(self._key, milliseconds(), **changes)
        self.folder.keep_manifest(self.run.signed)
        link.send(ipc.Deliver(self.run.signed, list(self._steps)))
        takers = answer(link, ipc.Delivered).peers
        if takers and self._own_peer.issuperset(takers):
            outcome = "Delivered to 1 peer, the founder's own. Keep that running until the others have been in touch"
        elif takers:
            outcome = f"Delivered to {len(takers)} peer{'s' * (len(takers) > 1)}; the others hear of it from there"
        elif at_rest:
            outcome = "No peer has it yet: it takes effect when the founder's peer next starts"
        else:
            outcome = (
                "No peer has taken the change, so any that are running go on without it. It is kept in "
                f"{self.folder.manifest}, and takes effect when the founder's peer next starts and reaches them"
            )
            raise UndeliveredError(f"{'; '.join(shown)}. {outcome}" if shown else outcome)
        return "\n".join([*shown, outcome])

    def _is_at_rest(self) -> bool:
        """Whether the folder shows that no peer can be running: its own is not, and it was alone or has finished."""
        history = self.folder.journal.history()
        members = {*history.past_trainers(), *(member.peer for member in history.head.record.members)}
        alone = len(members.union(self._book.peers())) == 1
        return not self.folder.is_in_use() and (alone or self.run.ends_by(history))


def _refuse_unless(force: bool, change: str, risks: list[str]) -> None:
    if risks and not force:
        raise UsageError(f"{change}. That {', and '.join(risks)}. Nothing was changed: add --force if you mean it")
