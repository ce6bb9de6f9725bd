"""One attempt at an artifact: run its workers, check what they read and wrote, and commit."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from marin_assets import storage
from marin_assets.artifacts.graph import codec
from marin_assets.artifacts.graph.checks import FILES_INTACT, CheckFailure, failures
from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.artifacts.graph.sources import SourceState, identities
from marin_assets.artifacts.planning.decision import Decision
from marin_assets.artifacts.planning.observer import observe
from marin_assets.artifacts.planning.resuming import Build
from marin_assets.artifacts.store import Store, earlier_work
from marin_assets.artifacts.store.attempt import Attempt, Status, utc_now
from marin_assets.artifacts.store.damage import read_damage
from marin_assets.artifacts.store.folder import Folder
from marin_assets.artifacts.store.lease import Lease, LeaseLost
from marin_assets.artifacts.store.provenance import describe_code
from marin_assets.artifacts.store.record import RECORD_FILE, Record, payload_digest, size_mismatches
from marin_assets.artifacts.user_code.tracebacks import describe_error
from marin_assets.compute.job_request import JobRequest, StopSignal, WorkerLost
from marin_assets.compute.placement import Compute
from marin_assets.compute.protocol import WorkerResult
from marin_assets.compute.reservations import Reservation
from marin_assets.errors import Interrupted, MarinError, shorten_list
from marin_assets.orchestration.building.events import Event, Notice
from marin_assets.orchestration.building.input_watch import Change, Imports, InputWatch
from marin_assets.orchestration.building.relay import Relay
from marin_assets.orchestration.building.workers import make_request, run_workers
from marin_assets.storage.stamps import WORTH_REMEMBERING_BYTES, settle, stamps
from marin_assets.storage.uploads import Grant, revoke


@dataclass(frozen=True)
class BuildContext:
    """What a run gives to the build of one artifact."""

    handle: ArtifactStep
    store: Store
    compute: Compute
    ancestors: Mapping[str, Decision]
    dagster_run: str | None
    emit: Callable[[Event], None]
    stop: StopSignal


class Disturbed(MarinError):
    """Something that the step reads changed and is back to what it was, so a new attempt can get it right."""

    def __init__(self, message: str, changes: list[Change]) -> None:
        super().__init__(message)
        self.maybe_own = frozenset(change.text for change in changes if change.may_be_own)


class AttemptRun:
    def __init__(
        self,
        context: BuildContext,
        folder: Folder,
        lease: Lease,
        reservation: Reservation | None,
        decision: Decision,
        tolerated: frozenset[str],
    ) -> None:
        """`tolerated` has changes that disturbed an attempt before. If they recur, the step makes them itself."""
        self._context, self._folder, self._lease, self._decision = context, folder, lease, decision
        self._reservation = reservation
        self._handle, self._recipe, self._tolerated = context.handle, context.handle.recipe, tolerated
        inputs = [context.ancestors[name] for name in dict.fromkeys(parent.name for parent in self._handle.inputs)]
        self._unfinished = self._handle.parent_run if decision.parent_attempt else None
        inputs = [parent for parent in inputs if not self._unfinished or parent.handle.name != self._unfinished.name]
        self._missing = {parent.handle.name: parent.reason for parent in inputs if not parent.is_usable}
        self.build = Build(self._handle, [parent for parent in inputs if parent.is_usable], decision.sources)
        self._watch = InputWatch(self.build, context.store.hashes)
        self._imports, self._is_spoiled, self._is_doubtful = Imports(), False, False
        self._attempt = Attempt(
            folder=folder.new_attempt_folder(),
            key=self.build.key,
            resume_key=self.build.resume_key,
            edition=self._recipe.edition,
            costly_files=self._recipe.costly_files,
            doubts=self.build.doubts_after(decision.attempt) if decision.attempt else 0,
            fingerprint=self._handle.fingerprint,
            config=self._handle.config,
            sources=identities(decision.sources),
            dagster_run=context.dagster_run,
        )

    def run(self, reason: str) -> Record:
        code = describe_code(self._handle)
        self._begin(reason)
        try:
            result = self._checked(self._run_workers())
            if foreign := self._folder.foreign_files(self._folder.sizes(), None):
                raise MarinError(
                    f"something else wrote {shorten_list(foreign)} into {self._folder.path}. Move that away."
                )
            self._confirm_inputs()
            record = self._record(result, code)
            self._folder.commit(self._attempt, record, self._lease.confirm)
        except (Interrupted, WorkerLost, Disturbed) as stop:
            self._record_failure("interrupted", str(stop) or None)
            raise
        except Exception as error:
            self._record_failure("failed", message := describe_error(error))
            raise CheckFailure(f"{message}\nLog: {self._attempt.log}", getattr(error, "results", {})) from error
        earlier_work.retire_result(self._folder, self._recipe.costly_files)
        self._folder.tidy()
        self._remember_hashes(record)
        return record

    def _say(self, text: str) -> None:
        self._context.emit(Notice(self._handle, text))

    def _begin(self, reason: str) -> None:
        resumed, previous = self._decision.attempt, self._folder.readable_record()
        kept = earlier_work.begin(self._folder, self._attempt, resumed, self._recipe.live_files)
        self._say(f"{'resuming' if resumed else 'building'}: {reason}")
        self._grant_uploads()
        removal = "`marin-assets gc --attempts` removes"
        for attempt in kept:
            use = "They cannot be resumed" if self.build.is_same_as(attempt) else "Undo the edit to resume them"
            self._say(f"the states of attempt {attempt.id} stay in {attempt.kept}. {use}; {removal} them.")
        if previous and self._recipe.costly_files and previous.attempt not in read_damage(self._folder):
            self._say(f"the result of attempt {previous.attempt} stays. Undo the edit to get it back; {removal} it.")

    def _grant_uploads(self) -> None:
        grant = Grant(list(self._recipe.live_files), self._recipe.scratch_folder)
        linked, locks = self._folder.linked, storage.join(self._context.store.prefix, ".locks")
        if linked.is_possible and not linked.grant(self._attempt, grant, locks):
            self._say(
                "warning: a multipart upload to this bucket could not be started and aborted, so restarts and the "
                "commit copy every file. Allow s3:AbortMultipartUpload."
            )

    def _run_workers(self) -> WorkerResult:
        context, attempt = self._context, self._attempt
        context.compute.prefetch(self._handle, self.build.sources, context.store.cache)
        worker = make_request(self.build, self._missing, self._folder.attempts(), attempt, context.store.cache)
        if self._unfinished and (used := self._decision.parent_attempt):
            worker = dataclasses.replace(worker, inputs={**worker.inputs, self._unfinished.name: used.find_work()})
        with contextlib.closing(Relay(self._handle, attempt, self._folder, context.emit)) as relay:
            request = JobRequest(
                handle=self._handle,
                worker=worker,
                count=context.compute.workers(self._handle),
                folder=attempt.results,
                lease=self._lease,
                reservation=self._reservation,
                dagster_run=context.dagster_run,
                on_line=relay.on_line,
                notify=relay.notify,
                should_stop=context.stop.requested.is_set,
                should_kill=lambda: context.stop.forced.is_set() or self._lease.is_lost(),
            )
            try:
                return run_workers(request, context.compute, relay)
            finally:
                self._imports = Imports(relay.began, frozenset(relay.written_on_import))

    def _checked(self, result: WorkerResult) -> WorkerResult:
        """Add the coordinator's own check to the worker's, and raise if a blocking one has failed."""
        problems = size_mismatches(result.files, storage.list_files(self._attempt.work))
        message = (
            f"changed after the step had finished: {shorten_list(problems)}"
            if problems
            else "every file has its recorded size"
        )
        checks = FILES_INTACT.result(not problems, message) | result.checks
        failed = failures(checks)
        blocking = [check.name for check in (FILES_INTACT, *self._recipe.checks()) if check.blocking]
        for name in (*blocking, *(name for name, each in checks.items() if each.get("blocking"))):
            if name in failed or name not in checks:
                self._is_spoiled = True
                raise CheckFailure(failed.get(name, f"check {name} gave no result"), checks)
        return dataclasses.replace(result, checks=checks)

    def _changes(self) -> list[Change]:
        # Costly steps are built-in ones, which open files by name. Others get one more attempt to settle the doubt.
        is_costly = bool(self._recipe.costly_files)
        changes = [
            change
            for change in self._watch.changes(self._imports)
            if not (change.may_be_own and (is_costly or (change.is_undone and change.text in self._tolerated)))
        ]
        self._is_spoiled |= any(change.is_essential and not change.is_unknown for change in changes)
        self._is_doubtful |= any(not change.is_essential for change in changes)
        return changes

    def _confirm_inputs(self) -> None:
        if changes := self._changes():
            message = f"its inputs changed while it was being built ({shorten_list([each.text for each in changes])})"
            if all(change.is_undone for change in changes) and not (self._is_spoiled and self._recipe.costly_files):
                raise Disturbed(message, changes)
            raise MarinError(f"{message}. Run again.")

    def _record_failure(self, status: Status, error: str | None) -> None:
        """If the inputs cannot be checked, the attempt stays as one that was killed, and the next one judges it."""
        with contextlib.suppress(OSError):
            if self._folder.linked.is_possible:
                revoke(self._attempt.folder)
            is_checked = not any(change.is_unknown for change in self._changes())
            if self._is_spoiled and not self._recipe.costly_files:
                storage.remove(self._attempt.work)
            doubts = self._attempt.doubts + self._is_doubtful
            ended = dataclasses.replace(
                self._attempt, is_spoiled=self._is_spoiled, is_checked=is_checked, doubts=doubts
            )
            ended.finish(status, error)
            with contextlib.suppress(LeaseLost):
                self._folder.sweep()

    def _final_sources(self) -> dict[str, SourceState]:
        """Files that were too fresh to be stamped at the start can be now, which avoids hashing them on each run."""
        planned = self._decision.sources
        now = {s.label: observe(s, planned[s.label], True, self._context.store.hashes) for s in self._handle.sources}
        return now if identities(now) == identities(planned) else planned

    def _record(self, result: WorkerResult, code: dict[str, Any]) -> Record:
        context, files, location, sources = self._context, result.files, None, self._final_sources()
        if self._recipe.adopts:
            (state,) = sources.values()
            files = {name: {"size": file["size"], "sha256": file["sha256"]} for name, file in state.files.items()}
            location = state.location
        records = [parent.record for parent in self.build.inputs if parent.record]
        ancestors = {name: ancestor for record in records for name, ancestor in record.ancestors.items()}
        ancestors |= {name: known.record.as_ancestor() for name, known in context.ancestors.items() if known.record}
        digest = payload_digest(files, self._recipe.payload)
        provenance = {
            "started": self._attempt.started,
            "finished": utc_now(),
            "user": context.store.user,
            "dagster_run": context.dagster_run,
            **result.machine,
            **code,
            "resources": codec.encode(self._handle.resources, canonical=False),
            "inputs_verified": True,
            **{name: value for name, value in self._history(digest).items() if value},
        }
        return Record(
            name=self._handle.name,
            version=self._handle.version,
            kind=self._recipe.kind,
            edition=self._recipe.edition,
            fingerprint=self._handle.fingerprint,
            digest=digest,
            config=self._handle.config,
            recipe=self._handle.canonical,
            inputs=[record.name for record in records],
            ancestors=ancestors,
            sources=sources,
            location=location,
            files=files,
            summary=result.summary,
            checks=result.checks,
            attempt=self._attempt.id,
            provenance=provenance,
        )

    def _history(self, digest: str) -> dict[str, Any]:
        """What the record must say of the results before it, for the sake of those who used them."""
        previous, damage, before = self._decision.previous, read_damage(self._folder), self._previous_digest()
        used = self._decision.parent_attempt
        replaced = before if before != digest else None
        if previous is not None:
            damage = previous.provenance.get("earlier_damage", {}) | damage
            if self._decision.is_tainted and replaced:
                damage[previous.attempt] = "silent"
            replaced = None if previous.missing_inputs else replaced or previous.provenance.get("replaces_digest")
        return {
            "missing_inputs": list(self._missing),
            "unfinished_parent": used and {"run": str(self._unfinished), "attempt": used.id},
            "earlier_damage": damage,
            "replaces_digest": None if self._handle.is_dev else replaced,
        }

    def _previous_digest(self) -> str | None:
        """Where the damage was in the record itself, the withdrawn files tell."""
        if self._decision.previous is not None:
            return payload_digest(self._decision.previous.files, self._recipe.payload)
        withdrawn = self._folder.withdrawn
        names = [] if self._handle.is_dev else [name for name in storage.list_files(withdrawn) if name != RECORD_FILE]
        files = {name: {"sha256": storage.sha256(storage.join(withdrawn, name))} for name in names}
        return payload_digest(files, self._recipe.payload) if files else None

    def _remember_hashes(self, record: Record) -> None:
        """So that a dependent can tell that the files are intact without reading them."""
        path, hashes = self._folder.path, self._context.store.hashes
        if not record.location and (record.size >= WORTH_REMEMBERING_BYTES or not storage.is_local(path)):
            with contextlib.suppress(OSError):
                settle()
                hashes.remember(
                    path, stamps(path, record.files), {n: file["sha256"] for n, file in record.files.items()}
                )
