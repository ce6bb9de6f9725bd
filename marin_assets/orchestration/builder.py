"""Building one artifact: take the lease, run a worker, check what it wrote, and commit."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from marin_assets import storage
from marin_assets.artifacts.graph import codec
from marin_assets.artifacts.graph.checks import FILES_INTACT, CheckFailure, failures
from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.artifacts.graph.sources import SourceState, identities
from marin_assets.artifacts.planning.planner import BUILDS, Decision, Planner, attempt_key
from marin_assets.artifacts.store import Store
from marin_assets.artifacts.store.attempt import Attempt, Status, utc_now
from marin_assets.artifacts.store.folder import Folder
from marin_assets.artifacts.store.lease import Lease, hold_lease
from marin_assets.artifacts.store.provenance import describe_code
from marin_assets.artifacts.store.record import Record, payload_digest, size_mismatches
from marin_assets.artifacts.user_code.tracebacks import describe_error
from marin_assets.compute.job_request import JobRequest, StopSignal, WorkerLost
from marin_assets.compute.placement import Compute
from marin_assets.compute.protocol import WorkerResult
from marin_assets.errors import Interrupted, MarinError, shorten_list
from marin_assets.orchestration.confirmation import input_changes, inputs_changed_since, source_changes
from marin_assets.orchestration.events import Event, Finished, Notice
from marin_assets.orchestration.relay import Relay
from marin_assets.orchestration.workers import make_request, run_workers

_LEASE_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Builder:
    handle: ArtifactStep
    store: Store
    compute: Compute
    ancestors: Mapping[str, Decision]
    retry_failed: bool
    dagster_run: str | None
    emit: Callable[[Event], None]
    stop: StopSignal

    @property
    def inputs(self) -> list[Decision]:
        return [self.ancestors[name] for name in dict.fromkeys(parent.name for parent in self.handle.inputs)]

    def run(self) -> Finished:
        """Raises `Interrupted` if the run was stopped, and `MarinError` if the build failed."""
        with hold_lease(self.store.folder(self.handle.name, self.handle.version), self._waiter()) as (folder, lease):
            started = time.monotonic()
            # Another builder may have got there first.
            decision = self._decide()
            if decision.action == "restore" and (record := folder.readable_record(withdrawn=True)):
                decision = self._decide() if folder.reinstate(record) else decision
            if decision.action == "cached":
                return Finished(self.handle, decision)
            if decision.action not in BUILDS:
                raise MarinError(decision.reason)
            record = self._build_with_restarts(folder, decision, lease)
            done = Decision(
                self.handle,
                decision.folder,
                "cached",
                "up to date",
                record,
                record.sources,
                warnings=tuple(failures(record.checks).values()),
            )
            return Finished(self.handle, done, time.monotonic() - started)

    def _decide(self) -> Decision:
        return Planner(self.store, retry_failed=self.retry_failed, known=self.ancestors).decide(self.handle)

    def _waiter(self) -> Callable[[], None]:
        notices = [Notice(self.handle, "another run is building it; waiting for that")]

        def wait() -> None:
            if notices:
                self.emit(notices.pop())
            if self.stop.requested.wait(_LEASE_POLL_SECONDS):
                raise Interrupted

        return wait

    def _build_with_restarts(self, folder: Folder, decision: Decision, lease: Lease) -> Record:
        """Each restart is a new attempt, so a worker that was wrongly presumed dead cannot write to its files."""
        for warning in self.compute.warnings(self.handle, self.store.prefix):
            self.emit(Notice(self.handle, f"warning: {warning}"))
        restarts, limit = 0, self.compute.cluster.max_restarts
        while True:
            try:
                return self._build(folder, decision, lease)
            except WorkerLost as loss:
                if self.stop.requested.is_set():
                    raise Interrupted from loss
                if restarts == limit:
                    raise MarinError(f"{loss}, and max_restarts={limit} is used up. Run again to resume.") from loss
                restarts += 1
                decision = dataclasses.replace(decision, reason=f"{loss} (restart {restarts} of at most {limit})")

    def _build(self, folder: Folder, decision: Decision, lease: Lease) -> Record:
        for parent in self.inputs:
            if not storage.exists(parent.path):
                raise MarinError(f"its input {parent.handle} is gone from {parent.path}")
        if changes := input_changes(self.inputs) + source_changes(decision, self.inputs, missing_is_change=True):
            raise MarinError(f"its inputs have changed ({shorten_list(changes)}). Run again.")
        attempt = Attempt(
            folder=folder.new_attempt_folder(),
            key=attempt_key(self.handle, [parent.record for parent in self.inputs if parent.record], decision.sources),
            fingerprint=self.handle.fingerprint,
            config=self.handle.config,
            sources=identities(decision.sources),
            dagster_run=self.dagster_run,
        )
        code = describe_code(self.handle)
        earlier = folder.last_attempt()
        may_resume = self.handle.recipe.resumable and not (
            earlier and inputs_changed_since(earlier, decision, self.inputs)
        )
        resumes = folder.begin(attempt, self.handle.recipe.live_files, may_resume)
        self.emit(Notice(self.handle, f"{'resuming' if resumes else 'building'}: {decision.reason}"))
        try:
            result = self._checked(attempt, self._run_workers(folder, attempt, decision, lease))
            if foreign := folder.foreign_files(folder.sizes(), None):
                raise MarinError(f"something else wrote {shorten_list(foreign)} into {folder.path}. Move that away.")
            if changes := input_changes(self.inputs) + source_changes(decision, self.inputs, missing_is_change=True):
                storage.remove(attempt.work)
                raise MarinError(f"its inputs changed while it was being built ({shorten_list(changes)}). Run again.")
            # Files that were too fresh to be stamped at the start can be now, which avoids hashing them on each run.
            sources = {s.label: s.observe(decision.sources[s.label], pinned=True) for s in self.handle.sources}
            if any(state.identity != decision.sources[label].identity for label, state in sources.items()):
                sources = decision.sources
            provenance = {"user": self.store.user, "dagster_run": self.dagster_run, **result.machine, **code}
            provenance["resources"] = codec.encode(self.handle.resources, canonical=False)
            record = self._record(attempt, result, sources, provenance)
            folder.commit(attempt, record, lease.confirm)
        except (Interrupted, WorkerLost) as stop:
            self._record_failure(attempt, decision, "interrupted", str(stop) or None)
            raise
        except Exception as error:
            self._record_failure(attempt, decision, "failed", message := describe_error(error))
            raise CheckFailure(f"{message}\nLog: {attempt.log}", getattr(error, "results", {})) from error
        return record

    def _checked(self, attempt: Attempt, result: WorkerResult) -> WorkerResult:
        """Add the coordinator's own check to the worker's, and raise if a blocking one has failed."""
        problems = size_mismatches(result.files, storage.list_files(attempt.work))
        message = (
            f"changed after the step had finished: {shorten_list(problems)}"
            if problems
            else "every file has its recorded size"
        )
        checks = FILES_INTACT.result(not problems, message) | result.checks
        failed = failures(checks)
        for check in (FILES_INTACT, *self.handle.recipe.checks()):
            if check.blocking and (check.name in failed or check.name not in checks):
                storage.remove(attempt.work)
                raise CheckFailure(failed.get(check.name, f"check {check.name} gave no result"), checks)
        return dataclasses.replace(result, checks=checks)

    def _record_failure(self, attempt: Attempt, decision: Decision, status: Status, error: str | None) -> None:
        with contextlib.suppress(OSError):
            if source_changes(decision, self.inputs, missing_is_change=False):
                storage.remove(attempt.work)
            attempt.finish(status, error)

    def _run_workers(self, folder: Folder, attempt: Attempt, decision: Decision, lease: Lease) -> WorkerResult:
        with contextlib.closing(Relay(self.handle, attempt, folder, self.emit)) as relay:
            request = JobRequest(
                handle=self.handle,
                worker=make_request(decision, self.inputs, attempt, self.store.cache),
                count=self.compute.workers(self.handle),
                folder=attempt.results,
                lease=lease,
                dagster_run=self.dagster_run,
                on_line=relay.on_line,
                notify=relay.notify,
                should_stop=self.stop.requested.is_set,
                should_kill=lambda: self.stop.forced.is_set() or lease.is_lost(),
            )
            return run_workers(request, self.compute, relay)

    def _record(
        self, attempt: Attempt, result: WorkerResult, sources: dict[str, SourceState], provenance: dict
    ) -> Record:
        recipe, files, location = self.handle.recipe, result.files, None
        if recipe.adopts:
            (state,) = sources.values()
            files = {name: {"size": file["size"], "sha256": file["sha256"]} for name, file in state.files.items()}
            location = state.location
        records = [parent.record for parent in self.inputs if parent.record]
        ancestors = {name: ancestor for record in records for name, ancestor in record.ancestors.items()}
        ancestors |= {name: known.record.as_ancestor() for name, known in self.ancestors.items() if known.record}
        return Record(
            name=self.handle.name,
            version=self.handle.version,
            kind=recipe.kind,
            edition=recipe.edition,
            fingerprint=self.handle.fingerprint,
            digest=payload_digest(files, recipe.payload),
            config=self.handle.config,
            recipe=self.handle.canonical,
            inputs=[record.name for record in records],
            ancestors=ancestors,
            sources=sources,
            location=location,
            files=files,
            summary=result.summary,
            checks=result.checks,
            attempt=attempt.id,
            provenance={"started": attempt.started, "finished": utc_now(), **provenance},
        )
