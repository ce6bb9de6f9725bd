"""Checking that a step's inputs did not change while it ran. If they did, its output may mix two versions."""

import datetime
from collections.abc import Sequence

from marin_assets.artifacts.graph.sources import FileSource, Source, SourceState, changed_since, describe_change
from marin_assets.artifacts.planning.planner import Decision
from marin_assets.artifacts.store.attempt import Attempt
from marin_assets.artifacts.store.record import size_mismatches
from marin_assets.errors import MarinError, Unavailable


def _sources(decision: Decision, inputs: Sequence[Decision]) -> list[tuple[Source, SourceState]]:
    """The step's own sources, and those of its adopted inputs, each with the state that the step relies on."""
    pairs = [(source, decision.sources[source.label]) for source in decision.handle.sources]
    for parent in inputs:
        if parent.record and parent.record.location:
            (state,) = (parent.sources or parent.record.sources).values()
            pairs.append((FileSource(parent.path), state))
    return pairs


def source_changes(decision: Decision, inputs: Sequence[Decision], *, missing_is_change: bool) -> list[str]:
    changes = []
    for source, before in _sources(decision, inputs):
        try:
            after = source.observe(before, pinned=True)
        except MarinError as error:
            changes += [str(error)] if missing_is_change or not isinstance(error, Unavailable) else []
            continue
        if after.identity != before.identity:
            changes.append(describe_change(source.label, before, after))
    return changes


def input_changes(inputs: Sequence[Decision]) -> list[str]:
    changes = []
    for parent in inputs:
        before, after = parent.record, parent.folder.record()
        if before is None or after is None or after.attempt != before.attempt:
            changes.append(f"input {parent.handle} was deleted or rebuilt")
        elif not before.location:
            changes += [
                f"input {parent.handle}: {mismatch}"
                for mismatch in size_mismatches(before.files, parent.folder.sizes())
            ]
    return changes


def inputs_changed_since(earlier: Attempt, decision: Decision, inputs: Sequence[Decision]) -> bool:
    """Whether something changed after an earlier attempt began, although it is back to what it was."""
    for parent in inputs:
        attempts = parent.folder.attempts()
        if len({attempt.key for attempt in attempts if attempt.started > earlier.started}) > 1:
            return True
    # An attempt that ended cleanly has checked its sources itself.
    started = datetime.datetime.fromisoformat(earlier.started).timestamp()
    return earlier.status == "started" and any(changed_since(state, started) for _, state in _sources(decision, inputs))
