"""Building one artifact: take the lease, run a worker, check what it wrote, and commit."""

import contextlib
import dataclasses
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from marin_assets import storage
from marin_assets.artifacts import codec
from marin_assets.artifacts.attempt import Attempt, Status, now
from marin_assets.artifacts.checks import FILES_INTACT, CheckFailure, failures
from marin_assets.artifacts.folder import Folder
from marin_assets.artifacts.handle import ArtifactStep
from marin_assets.artifacts.lease import Lease, hold_lease
from marin_assets.artifacts.planner import BUILDS, Decision, Planner, attempt_key
from marin_assets.artifacts.provenance import describe_code
from marin_assets.artifacts.record import Record, payload_digest, size_faults
from marin_assets.artifacts.sources import SourceState, abridge
from marin_assets.artifacts.store import Store
from marin_assets.compute.local import StopSignal, run_workers
from marin_assets.compute.protocol import Request, Result
from marin_assets.compute.worker import explain
from marin_assets.errors import Interrupted, MarinError
from marin_assets.orchestration.confirmation import input_changes, may_have_mixed, source_changes
from marin_assets.orchestration.events import Event, Finished, Notice
from marin_assets.orchestration.relay import Relay

_LEASE_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Builder:
    handle: ArtifactStep
    store: Store
    ancestors: Mapping[str, Decision]
    retry_failed: bool
    dagster_run: str | None
    emit: Callable[[Event], None]
    stop: StopSignal

    @property
    def folder(self) -> Folder:
        return self.store.folder(self.handle.name, self.handle.version)

    @property
    def inputs(self) -> list[Decision]:
        return [self.ancestors[name] for name in dict.fromkeys(parent.name for parent in self.handle.inputs)]

    def run(self) -> Finished:
        """Raises `Interrupted` if the run was stopped, and `MarinError` if the build failed."""
        with hold_lease(self.folder, self._waiter()) as lease:
            started = time.monotonic()
            # Another builder may have got there first.
            decision = self._decide()
            if decision.action == "restore" and (record := self.folder.withdrawn_record()):
                decision = self._decide() if self.folder.reinstate(record) else decision
            if decision.action == "cached":
                return Finished(self.handle, decision)
            if decision.action not in BUILDS:
                raise MarinError(decision.reason)
            record = self._build(decision, lease)
            done = Decision(
                self.handle,
                self.folder,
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

    def _build(self, decision: Decision, lease: Lease) -> Record:
        for parent in self.inputs:
            if not storage.exists(parent.path):
                raise MarinError(f"its input {parent.handle} is gone from {parent.path}")
        if changes := source_changes(decision, self.inputs, gone_counts=True):
            raise MarinError(f"what it reads has changed ({abridge(changes)}). Run again.")
        attempt = Attempt(
            folder=self.folder.new_attempt_folder(),
            key=attempt_key(self.handle, [parent.record for parent in self.inputs if parent.record], decision.sources),
            fingerprint=self.handle.fingerprint,
            config=self.handle.config,
            sources={label: state.identity for label, state in decision.sources.items()},
            dagster_run=self.dagster_run,
        )
        code = describe_code(self.handle)
        earlier = self.folder.last_attempt()
        may_resume = self.handle.recipe.resumable and not (earlier and may_have_mixed(earlier, decision, self.inputs))
        resumes = self.folder.begin(attempt, self.handle.recipe.live_files, may_resume)
        self.emit(Notice(self.handle, f"{'resuming' if resumes else 'building'}: {decision.reason}"))
        try:
            result = self._run_worker(attempt, decision)
            if not lease.is_held():
                raise MarinError(f"its lock file {lease.path} was deleted while it was being built")
            result = self._checked(attempt, result)
            if foreign := self.folder.foreign_files(self.folder.sizes(), None):
                raise MarinError(f"something else wrote {abridge(foreign)} into {self.folder.path}. Move that away.")
            if changes := input_changes(self.inputs) + source_changes(decision, self.inputs, gone_counts=True):
                storage.remove(attempt.work)
                raise MarinError(f"what it reads changed while it was being built ({abridge(changes)}). Run again.")
            # Files that were too fresh to be stamped at the start can be now, which spares hashing them on each run.
            sources = {s.label: s.observe(decision.sources[s.label], pinned=True) for s in self.handle.sources}
            if any(state.identity != decision.sources[label].identity for label, state in sources.items()):
                sources = decision.sources
            provenance = {"user": self.store.user, "dagster_run": self.dagster_run, **result.machine, **code}
            provenance["resources"] = codec.encode(self.handle.resources, canonical=False)
            record = self._record(attempt, result, sources, provenance)
            self.folder.commit(attempt, record)
        except Interrupted as stop:
            self._give_up(attempt, decision, "interrupted", str(stop) or None)
            raise
        except Exception as error:
            self._give_up(attempt, decision, "failed", explain(error))
            raise CheckFailure(f"{explain(error)}\nLog: {attempt.log}", getattr(error, "results", {})) from error
        return record

    def _checked(self, attempt: Attempt, result: Result) -> Result:
        """Add the coordinator's own check to the worker's, and raise if a blocking one has failed."""
        faults = size_faults(result.files, storage.list_files(attempt.work))
        message = (
            f"changed after the step had finished: {abridge(faults)}" if faults else "every file has its recorded size"
        )
        checks = FILES_INTACT.result(not faults, message) | result.checks
        failed = failures(checks)
        for check in (FILES_INTACT, *self.handle.recipe.checks()):
            if check.blocking and (check.name in failed or check.name not in checks):
                storage.remove(attempt.work)
                raise CheckFailure(failed.get(check.name, f"check {check.name} gave no result"), checks)
        return dataclasses.replace(result, checks=checks)

    def _give_up(self, attempt: Attempt, decision: Decision, status: Status, error: str | None) -> None:
        with contextlib.suppress(OSError):
            if source_changes(decision, self.inputs, gone_counts=False):
                storage.remove(attempt.work)
            attempt.finish(status, error)

    def _run_worker(self, attempt: Attempt, decision: Decision) -> Result:
        request = Request(
            name=self.handle.name,
            version=self.handle.version,
            config=self.handle.config,
            resources=codec.encode(self.handle.resources, canonical=False),
            inputs={parent.handle.name: parent.path for parent in self.inputs},
            sources={label: dataclasses.asdict(state) for label, state in decision.sources.items()},
            output=attempt.work,
            result="",
            python_path=[os.path.abspath(entry) for entry in sys.path],
            arguments=sys.argv,
        )
        ranks = range(self.handle.resources.replicas if self.handle.recipe.is_distributed else 1)
        requests = [dataclasses.replace(request, result=storage.join(attempt.results, f"{i}.json")) for i in ranks]
        with contextlib.closing(Relay(self.handle, attempt, self.folder.path, self.emit)) as relay:
            statuses = run_workers(requests, relay.on_line, self.stop)
            results = [Result(**storage.read_json(each.result)) for each in requests if storage.exists(each.result)]
            for status in (s for each, s in zip(requests, statuses, strict=True) if not storage.exists(each.result)):
                was_stopped = self.stop.requested.is_set() or status in (-signal.SIGTERM, -signal.SIGINT)
                error = "" if was_stopped else _explain_exit(status, relay.last_line)
                results.append(Result(status="interrupted" if was_stopped else "failed", error=error))
            # A rank that could say what went wrong explains more than one that was ended because of it.
            result = next((each for each in results if each.status != "succeeded"), results[0])
            relay.log(result.traceback or result.error)
        if result.status == "interrupted":
            raise Interrupted(result.error)
        if result.status == "failed":
            raise MarinError(result.error)
        return result

    def _record(self, attempt: Attempt, result: Result, sources: dict[str, SourceState], provenance: dict) -> Record:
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
            provenance={"started": attempt.started, "finished": now(), **provenance},
        )


def _explain_exit(status: int, last_line: str) -> str:
    if status == -signal.SIGKILL:
        return "its worker was killed, perhaps because the machine ran out of memory"
    how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
    return f"its worker {how} and left no result" + (f". Its last words: {last_line}" if last_line else "")
