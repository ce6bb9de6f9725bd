"""Deciding what is cached, what must be built and what must be refused. It reads the store and never writes to it."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from marin_assets import storage
from marin_assets.artifacts.graph.checks import FILES_INTACT, CheckFailure, CheckResults, failures
from marin_assets.artifacts.graph.diff import field_changes
from marin_assets.artifacts.graph.handle import ArtifactStep, lineage
from marin_assets.artifacts.graph.names import next_version
from marin_assets.artifacts.graph.sources import Source, SourceState, describe_change, identities, states_of
from marin_assets.artifacts.store import Store
from marin_assets.artifacts.store.folder import Folder
from marin_assets.artifacts.store.record import RECORD_FILE, Ancestor, Record, UnreadableRecord, size_mismatches
from marin_assets.errors import MarinError, Unavailable, Unreachable, shorten_list
from marin_assets.redaction import redact

Action = Literal["cached", "build", "resume", "restore", "wait", "refused", "blocked", "skip"]
"""`wait`: rebuilt only if an input comes out different. `blocked`: an input is refused. `skip`: nothing needs it."""

BUILDS = ("build", "resume", "restore")


@dataclass(frozen=True)
class Decision:
    handle: ArtifactStep
    folder: Folder
    action: Action
    reason: str
    record: Record | None = None
    sources: dict[str, SourceState] = field(default_factory=dict)
    needs: tuple[str, ...] = ()
    """The inputs that must be in the store before this can go ahead."""
    absent: bool = False
    """It has no record, not even a withdrawn one: it was never finished, or its folder was deleted."""
    warnings: tuple[str, ...] = ()
    checks: CheckResults = field(default_factory=dict)
    """The results of the checks that it was refused for."""

    @property
    def path(self) -> str:
        """Where the artifact's files are."""
        if self.record is None or self.record.location is None:
            return self.folder.path
        return next((state.location for state in self.sources.values()), self.record.location)


@dataclass
class _Comparison:
    """How a record differs from what would be built now."""

    changes: list[str] = field(default_factory=list)
    pending: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    sources: dict[str, SourceState] = field(default_factory=dict)


def attempt_key(handle: ArtifactStep, inputs: Iterable[Record], sources: Mapping[str, SourceState]) -> str:
    digests = {record.name: [record.digest, None if handle.is_dev else record.fingerprint] for record in inputs}
    return storage.hash_json([handle.fingerprint, handle.recipe.edition, digests, identities(sources)])


class Planner:
    def __init__(
        self,
        store: Store,
        *,
        retry_failed: bool = True,
        known: Mapping[str, Decision] | None = None,
        check: Callable[[ArtifactStep], None] = lambda handle: None,
        follow_branches: bool = False,
        dry_run: bool = False,
    ) -> None:
        """`check` raises if a build cannot run here.

        With `follow_branches`, a new Hub commit counts as a change for a calendar version too. With `dry_run`, a
        source that is unreachable is a warning and not a refusal.
        """
        self._check, self._follow_branches = check, follow_branches
        self._dry_run, self._unreachable = dry_run, set[type]()
        self.store = store
        self.retry_failed = retry_failed
        self.decisions = dict(known or {})
        self._observed: dict[tuple[Source, str | None], SourceState | Unavailable] = {}

    def plan(self, targets: Sequence[ArtifactStep]) -> list[Decision]:
        """A decision for the targets and every ancestor, inputs first."""
        handles = lineage(targets)
        for handle in handles:
            if handle.name not in self.decisions:
                self.decisions[handle.name] = self.decide(handle)
        needed = {handle.name for handle in targets}
        plan = []
        for decision in (self.decisions[handle.name] for handle in reversed(handles)):
            if decision.handle.name in needed:
                needed.update(decision.needs)
            elif decision.action != "cached":
                decision = dataclasses.replace(decision, action="skip", reason="nothing that can run needs it")
            plan.append(decision)
        return plan[::-1]

    def update(self, decision: Decision, handles: Sequence[ArtifactStep]) -> None:
        """Note how a build ended, and forget the decisions that depended on the earlier one."""
        outdated = {decision.handle.name}
        for handle in handles:
            if any(parent.name in outdated for parent in handle.inputs):
                outdated.add(handle.name)
                self.decisions.pop(handle.name, None)
        self.decisions[decision.handle.name] = decision

    def decide(self, handle: ArtifactStep, *, raise_outages: bool = False) -> Decision:
        """Decide on one artifact, whose inputs have their decisions already."""
        folder = self.store.folder(handle.name, handle.version)
        try:
            return self._decide(handle, folder)
        except (MarinError, OSError) as error:
            if raise_outages and isinstance(error, OSError):
                raise
            return Decision(handle, folder, "refused", str(error), checks=getattr(error, "results", {}))

    def _decide(self, handle: ArtifactStep, folder: Folder) -> Decision:
        record, problems = _inspect(folder)
        if problems and not handle.is_dev:
            raise CheckFailure(
                f"it is damaged: {shorten_list(problems)}. "
                f"Run `marin-assets verify {folder} --repair`, and the next run builds it again.",
                FILES_INTACT.result(False, shorten_list(problems)),
            )
        # A calendar version that was withdrawn for repair must come back as what it was.
        previous = record or folder.readable_record(withdrawn=True)
        if previous is None:
            return self._decide_build(handle, folder, problems, None)
        comparison = self._compare(handle, previous)
        if comparison.changes and not handle.is_dev:
            raise MarinError(_explain_conflict(handle, comparison.changes))
        if record is None or problems or comparison.changes:
            is_unchanged = record is None and not (problems or comparison.changes or comparison.pending)
            return self._decide_build(handle, folder, problems + comparison.changes, previous, restorable=is_unchanged)
        if comparison.pending:
            outcome = "rebuilt" if handle.is_dev else "refused"
            reason = f"{outcome} only if {' or '.join(comparison.pending)} comes out different"
            waiting = Decision(handle, folder, "wait", reason, needs=tuple(comparison.pending))
            return self._blocked(waiting) or waiting
        warnings = (*comparison.warnings, *failures(record.checks).values())
        return Decision(handle, folder, "cached", "up to date", record, comparison.sources, warnings=warnings)

    def _blocked(self, decision: Decision) -> Decision | None:
        if blockers := tuple(name for name in decision.needs if self.decisions[name].action in ("refused", "blocked")):
            return dataclasses.replace(decision, action="blocked", reason=f"needs {blockers[0]}", needs=blockers)
        return None

    def _decide_build(
        self,
        handle: ArtifactStep,
        folder: Folder,
        reasons: list[str],
        previous: Record | None,
        restorable: bool = False,
    ) -> Decision:
        needs = tuple(parent.name for parent in handle.inputs)
        absent = previous is None and not reasons and not folder.has_withdrawn()
        reason = "; ".join(reasons) or ("not built yet" if previous is None else "it was withdrawn")
        decision = Decision(handle, folder, "build", reason, needs=needs, absent=absent)
        if blocked := self._blocked(decision):
            return blocked
        last = folder.last_attempt()
        known = states_of(last.sources) if last and last.fingerprint == handle.fingerprint else {}
        known |= previous.sources if previous and previous.fingerprint == handle.fingerprint else {}
        try:
            self._check(handle)
            sources = {s.label: self._observe(s, known.get(s.label), handle) for s in handle.sources}
        except MarinError as error:
            if self._dry_run and isinstance(error, Unreachable):
                return dataclasses.replace(decision, warnings=(str(error),))
            return dataclasses.replace(decision, action="refused", reason=str(error), needs=())
        decision = dataclasses.replace(decision, sources=sources)
        inputs = [self.decisions[name].record for name in needs]
        if restorable and handle.is_dev:
            return dataclasses.replace(decision, action="restore", reason="it is what it was before a failed rebuild")
        if last is None or last.status == "succeeded" or None in inputs:
            return decision
        if last.key != attempt_key(handle, filter(None, inputs), sources):
            return decision if reasons else dataclasses.replace(decision, reason="changed since its last attempt")
        if last.status == "failed" and not self.retry_failed:
            reason = f"it failed before, and force_run_failed is off: {last.error}\nLog: {last.log}"
            return dataclasses.replace(decision, action="refused", reason=reason, needs=())
        action: Action = "resume" if handle.recipe.resumable else "build"
        outcome = {"failed": "failed", "interrupted": "was interrupted"}.get(last.status, "has not finished")
        return dataclasses.replace(decision, action=action, reason=f"its last attempt {outcome}")

    def _observe(self, source: Source, known: SourceState | None, handle: ArtifactStep) -> SourceState:
        pinned = known is not None and not (handle.is_dev or self._follow_branches)
        key = (source, known.identity if known and pinned else None)
        if key not in self._observed:
            try:
                if self._dry_run and type(source) in self._unreachable and not pinned:
                    raise Unreachable(f"{source.label} is unreachable too")  # Each try could take seconds.
                self._observed[key] = source.observe(known, pinned)
            except Unavailable as error:
                self._unreachable |= {type(source)} if isinstance(error, Unreachable) else set()
                self._observed[key] = error
        state = self._observed[key]
        if isinstance(state, Unavailable):
            raise state
        return state

    def _compare(self, handle: ArtifactStep, record: Record) -> _Comparison:
        comparison = _Comparison()
        if record.fingerprint != handle.fingerprint:
            changes = field_changes(record.recipe, redact(handle.canonical), record.config, redact(handle.config))
            return _Comparison(changes)
        if record.edition < handle.recipe.edition:
            note = f"a newer release corrected the {record.kind} step"
            if handle.is_dev:
                comparison.changes.append(note)
            else:
                comparison.warnings.append(f"{note} since this was built; bump its version to get the correction")
        self._compare_sources(handle, record.sources, comparison)
        for parent in handle.inputs:
            before, decision = record.ancestors[parent.name], self.decisions[parent.name]
            if decision.record is not None:
                comparison.changes += _input_changes(decision.record, before, strict=not handle.is_dev)
                was_rebuilt = decision.record.attempt != before.attempt
                if was_rebuilt and handle.is_dev and handle.recipe.reads_logs_of(parent.recipe):
                    comparison.changes.append(f"input {parent.name} was rebuilt")
                continue
            changes = self._deleted_input_changes(parent, record.ancestors) if decision.absent else []
            if changes and not handle.is_dev:
                comparison.changes += changes
            elif changes or not decision.absent:
                comparison.pending.append(parent.name)
        return comparison

    def _compare_sources(self, handle: ArtifactStep, known: Mapping[str, SourceState], into: _Comparison) -> None:
        for source in handle.sources:
            before = known[source.label]
            try:
                state = into.sources[source.label] = self._observe(source, before, handle)
            except Unavailable:
                if handle.is_dev:
                    into.warnings.append(f"{source.label} is gone or unreachable, so it was not checked for changes")
                continue
            if state.identity != before.identity:
                into.changes.append(describe_change(source.label, before, state))

    def _deleted_input_changes(self, deleted: ArtifactStep, ancestors: Mapping[str, Ancestor]) -> list[str]:
        """Why an input that is no longer in the store would not come out as it was."""
        comparison, stack, seen = _Comparison(), [deleted], set()
        while stack and not comparison.changes:
            handle = stack.pop()
            if handle.name in seen:
                continue
            seen.add(handle.name)
            before, decision = ancestors.get(handle.name), self.decisions[handle.name]
            if before is not None and decision.record is not None:
                comparison.changes += _input_changes(decision.record, before, strict=False)
            elif before is None or before.fingerprint != handle.fingerprint:
                comparison.changes.append(f"input {handle.name}: its recipe changed")
            elif handle.is_dev and before.edition < handle.recipe.edition:
                comparison.changes.append(f"input {handle.name}: a newer release corrected its step")
            else:
                self._compare_sources(handle, states_of(before.sources), comparison)
                stack += handle.inputs
        return comparison.changes


def _inspect(folder: Folder) -> tuple[Record | None, list[str]]:
    """The folder's record and what is wrong with its files. Raises if it holds anything that is not ours."""
    for _ in range(5):
        record, problems = _read(folder)
        sizes = folder.sizes()
        foreign = folder.foreign_files(sizes, record)
        if (record and (record.name, record.version) != (folder.name, folder.version)) or (
            problems and not folder.was_started()
        ):
            foreign.insert(0, RECORD_FILE)
        if record and not record.location:
            problems = size_mismatches(record.files, sizes)
        # Without the lease, a listing can catch another builder halfway. Report a problem only if it persists.
        if not (problems or foreign) or (_read(folder)[0] == record and folder.sizes() == sizes):
            break
    if foreign:
        raise MarinError(
            f"{folder.path} holds files that marin-assets did not write there: {shorten_list(foreign)}. "
            "Move them away, or use another name or version. Nothing was deleted."
        )
    return record, problems


def _read(folder: Folder) -> tuple[Record | None, list[str]]:
    try:
        return folder.record(), []
    except UnreadableRecord as error:
        return None, [str(error)]


def _input_changes(record: Record, before: Ancestor, strict: bool) -> list[str]:
    if record.digest != before.digest:
        return [f"input {record.name}: digest {before.digest[:12]} -> {record.digest[:12]}"]
    return [f"input {record.name}: its recipe changed"] if strict and record.fingerprint != before.fingerprint else []


def _explain_conflict(handle: ArtifactStep, changes: list[str]) -> str:
    following = next_version(handle.version)
    shown = [*changes[:10], *([f"and {len(changes) - 10} more"] if len(changes) > 10 else [])]
    return (
        "it was built from something else, and a calendar version never changes:\n"
        + "".join(f"  {change}\n" for change in shown)
        + f'Bump the version (version="{following}") to keep both, or use version="dev" while you experiment.'
    )
