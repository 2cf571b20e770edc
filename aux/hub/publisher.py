"""When checkpoints go to the Hub."""

import shutil
import time
from pathlib import Path

import msgspec

from potluck.aux.hub.repository import STATE, repo_id_of
from potluck.aux.jobs import Answer, Job
from potluck.aux.workers.upload import ATTEMPTS, LONGEST_PAUSE, Outcome, UploadOrder
from potluck.peer.checkpoint.folder import UPLOAD_FOLDER
from potluck.peer.config.arguments import AuxiliaryPeerArguments, HFTrainerArguments
from potluck.peer.config.schedule import Extent
from potluck.peer.errors import PotluckError, UsageError, one_line
from potluck.peer.optim.saving import NonFiniteError, Save
from potluck.peer.optim.session import Session
from potluck.peer.protocol.history import Step
from potluck.peer.protocol.manifest import Version
from potluck.peer.runtime.observer import Applied, Observer

_USUAL_INTERVAL = 600
_RETRY_SECONDS = 60
_SLOWEST_BYTES_PER_SECOND = 25_000


class Publisher(Observer):
    """The publisher uploads checkpoints in a background job, so that the Hub never holds up a round."""

    def __init__(self, args: AuxiliaryPeerArguments, trainer_args: HFTrainerArguments | None, session: Session) -> None:
        self._settings = trainer_args.stated() if trainer_args else None
        self._args = args
        self._session = session
        self._replica = session.replica
        self._repo = repo_id_of(str(args.repo_url))
        self._folder = session.bootstrap.folder
        self._events = session.bootstrap.events
        self._stage = self._folder.root / Path(args.local_path).expanduser() / UPLOAD_FOLDER
        self._interval = _USUAL_INTERVAL if args.upload_interval is None else args.upload_interval
        self._every = Extent.of(args.save_checkpoint_step_interval, self._replica.run.latest.length)
        self._save: Save | None = None  # the job begins once this is written
        self._job: Job | None = None
        self._step: Step | None = None  # of the last upload that was begun
        self._failure: Answer | None = None  # of that upload
        self._version: Version | None = None  # of that upload's manifest
        self._due = self._uploaded = False
        self._not_before = self._deadline = 0.0
        self._welcome_at = 0.0  # the Hub has asked to be left alone until then

    def on_amended(self) -> None:
        self._due = True  # a revocation or a rollback must not be lost with the machine
        self._not_before = 0.0

    def on_state_loaded(self, *, abandons_branch: bool) -> None:
        if abandons_branch:
            self.on_amended()

    def on_step(self, applied: Applied) -> None:
        if self._every.ends_with(applied.step.record.step, self._replica.history):
            self._due = True
            self.tend()

    def tend(self) -> None:
        self._collect()
        replica = self._replica
        early = time.monotonic() < max(self._not_before, self._welcome_at)
        if self._job or self._save or not (self._due or self._failure) or early:
            return
        # The last step waits for its held-out loss.
        if replica.weights and replica.run.accepts(replica.history.head) and not self._session.engine.ended:
            self._begin()

    def _begin(self) -> None:
        self._uploaded = False
        shutil.rmtree(self._stage, ignore_errors=True)
        self._step = self._replica.history.head
        self._failure = None
        self._version = self._replica.run.version
        self._due = False
        try:
            self._save = self._replica.save_copy(self._stage / STATE)
        except NonFiniteError as error:
            self._failed(Answer(failure=one_line(error)))

    def _start_job(self, save: Save) -> None:
        self._save = None
        try:
            save.check()
            self._job = Job(UploadOrder.__module__, self._order(), self._folder.jobs_log)
        except (PotluckError, OSError, NonFiniteError) as error:
            return self._failed(Answer(failure=one_line(error)))
        now, timeout = time.monotonic(), self._session.bootstrap.collab_args.averaging_timeout
        # Xet transfers bypass the client's timeout, so only this ends one that hangs.
        size = 2 * (self._stage / STATE).stat().st_size + sum(f.size for f in self._replica.run.manifest.files.values())
        self._not_before = now + self._interval
        self._deadline = now + ATTEMPTS * (timeout + _RETRY_SECONDS + LONGEST_PAUSE) + size / _SLOWEST_BYTES_PER_SECOND

    def _order(self) -> UploadOrder:
        timeout = self._session.bootstrap.collab_args.averaging_timeout
        held_out = self._session.reporter.status.held_out
        return UploadOrder(
            self._repo,
            self._args.public_repo,
            None if self._args.keep_all_uploads else self._args.save_total_limit,
            timeout,
            str(self._stage),
            str(self._folder.run_files),
            held_out,
            self._settings,
            keep_is_stated=bool({"save_total_limit", "keep_all_uploads"} & self._args.stated().keys()),
        )

    def _collect(self) -> None:
        if self._save and self._save.done.is_set():
            self._start_job(self._save)
        if not (self._job and self._step):
            return
        answer = self._job.answer() or (Answer(failure="it hung") if time.monotonic() > self._deadline else None)
        if answer is None:
            return
        self.close()
        step = self._step.record.step
        self._uploaded = not answer.failure
        if answer.failure:
            return self._failed(answer)
        outcome = msgspec.convert(answer.value, Outcome)
        if outcome.there:
            self._events.emit("upload", f"Step {step} is on the Hub, in {self._repo}", step=step)
        else:
            text = f"Step {step} was not uploaded: {self._repo} holds a later checkpoint, or one of a better branch"
            self._events.emit("upload_skipped", text, warning=True, step=step)
        if outcome.pruning.failure:
            self._welcome_at = time.monotonic() + outcome.pruning.wait
            text = f"Older checkpoints stay on the Hub until an upload can delete them: {outcome.pruning.failure}"
            self._events.emit("pruning_failed", text, warning=True)

    def _failed(self, answer: Answer) -> None:
        self._welcome_at = time.monotonic() + answer.wait
        self._failure = answer
        self._not_before = time.monotonic() + max(_RETRY_SECONDS, self._interval * answer.usage)
        self._events.emit("upload_failed", f"An upload failed: {answer.failure}", warning=True)

    def finish(self) -> None:
        """Uploads the step at which this peer leaves."""
        self._collect()
        if not self._replica.weights:
            return
        now = (self._replica.history.head.id, self._replica.run.version)
        # Ctrl-C may have cut the start of an upload short, so only a running or answered one counts.
        if self._step is None or (self._step.id, self._version) != now or not (self._job or self._uploaded):
            self.close()
            wait = min(max(self._welcome_at - time.monotonic(), 0), LONGEST_PAUSE)
            when = f" in {wait:.0f} s, for the Hub's rate limit" if wait else ""
            self._events.say(f"Uploading step {self._replica.history.step}{when}; Ctrl-C skips that")
            time.sleep(wait)
            self._begin()
        while self._job or self._save:
            time.sleep(0.1)
            self._collect()
        if self._failure:
            kind = UsageError if self._failure.usage else PotluckError
            raise kind(f"the last step is not on the Hub ({self._failure.failure}). {self._remedy()}")

    def _remedy(self) -> str:
        if not self._replica.in_doubt:
            return "The same command uploads it"
        if self._session.engine.ended:  # so no later step can clear the doubt
            return "If it is sound, run potluck amend --detect_divergence false, and then the same command"
        return "The same command uploads a later step, once that is seen to be sound"

    def close(self) -> None:
        if self._job:
            self._job.end()
            self._job = None
