"""Checking that a step reads what its record will say: that nothing is damaged, and nothing changes while it runs."""

import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass

from marin_assets import storage
from marin_assets.artifacts.graph.sources import FileSource, Source, SourceState, describe_change
from marin_assets.artifacts.planning.decision import Decision
from marin_assets.artifacts.planning.observer import observe
from marin_assets.artifacts.planning.resuming import Build
from marin_assets.artifacts.store.damage import stamped_problems
from marin_assets.errors import MarinError, Unavailable, shorten_list
from marin_assets.storage.stamps import FileHashes, Stamp, stamps


@dataclass(frozen=True)
class Change:
    text: str
    spoils_work: bool
    """Whether the step's saved work may depend on it."""
    is_undone: bool = False
    """Whether the content is again what it was."""
    is_in_listing: bool = False
    """Whether all that is known is that files came and went in a folder."""


@dataclass(frozen=True)
class _Outside:
    """A source of the step's own, or that of an adopted input, with the state that the step relies on."""

    source: Source
    state: SourceState
    is_essential: bool
    is_adopted: bool = False

    def folders(self) -> set[str]:
        """A step gets an adopted folder as a whole, and may list it."""
        if not (self.is_adopted and storage.is_local(self.state.location)):
            return set()
        parts = [name.split("/") for name in self.state.files if name]
        return {"/".join(each[:length]) for each in parts for length in range(len(each))}

    def stamps(self) -> dict[str, Stamp]:
        if not self.state.files or self.state.location.startswith(("http://", "https://")):
            return {}
        return stamps(self.state.location, [*self.state.files, *self.folders()])


class InputWatch:
    """Made just before a step starts. Raises if its inputs are not what was planned with."""

    def __init__(self, build: Build, hashes: FileHashes) -> None:
        self._build, self._hashes, essentials = build, hashes, build.essentials()
        self._essential = {parent.handle.name for parent in essentials.inputs}
        self._outside = [
            _Outside(s, build.sources[s.label], s.label in essentials.sources) for s in build.handle.sources
        ]
        for parent in build.inputs:
            if not storage.exists(parent.path):
                raise MarinError(f"its input {parent.handle} is gone from {parent.path}")
            if parent.record and parent.record.location:
                (state,) = (parent.sources or parent.record.sources).values()
                source = FileSource(parent.path, with_hidden=True)
                self._outside.append(_Outside(source, state, parent.handle.name in self._essential, is_adopted=True))
        # Stamps first, so that whatever happens after the content was checked shows in them.
        self._outside_before = [outside.stamps() for outside in self._outside]
        self._inputs_before = [_stamps_of(parent) for parent in build.inputs]
        changes = [text for parent in build.inputs if (text := _replacement(parent))]
        changes += [text for outside in self._outside if (text := self._source_change(outside, True))]
        if changes:
            raise MarinError(f"its inputs have changed ({shorten_list(changes)}). Run again.")
        for parent, files in zip(build.inputs, self._inputs_before, strict=True):
            if problems := self._problems(parent, files):
                raise MarinError(
                    f"its input {parent.handle} is damaged: {shorten_list(problems)}. "
                    f"Run `marin-assets verify {parent.handle} --repair`, and the next run builds it again."
                )

    def changes(self, began: float, *, missing_is_change: bool = True) -> list[Change]:
        """What has happened since. `began` is when the workers, having imported the user's code, started the step."""
        changes: list[Change] = []
        for parent, before in zip(self._build.inputs, self._inputs_before, strict=True):
            changes += self._input_changes(parent, before)
        for outside, before in zip(self._outside, self._outside_before, strict=True):
            if text := self._source_change(outside, missing_is_change):
                changes.append(Change(text, outside.is_essential))
            else:
                changes += _undone_changes(outside, before, began)
        return changes

    def _problems(self, parent: Decision, files: dict[str, Stamp]) -> list[str]:
        record = parent.record
        return stamped_problems(record, parent.path, files, self._hashes) if record and not record.location else []

    def _input_changes(self, parent: Decision, before: dict[str, Stamp]) -> Iterator[Change]:
        is_essential = parent.handle.name in self._essential
        if text := _replacement(parent):
            yield Change(text, is_essential)
        elif (now := _stamps_of(parent)) != before:
            problems = self._problems(parent, now)
            yield from (Change(f"input {parent.handle}: {problem}", is_essential) for problem in problems)
            for name in [] if problems else [name for name in before if now[name].was_written(before[name])]:
                yield Change(f"input {parent.handle}: {name} was written or moved", is_essential, is_undone=True)

    def _source_change(self, outside: _Outside, missing_is_change: bool) -> str | None:
        try:
            after = observe(outside.source, outside.state, True, self._hashes)
        except MarinError as error:
            return str(error) if missing_is_change or not isinstance(error, Unavailable) else None
        is_same = after.identity == outside.state.identity
        return None if is_same else describe_change(outside.source.label, outside.state, after)


def _stamps_of(parent: Decision) -> dict[str, Stamp]:
    return stamps(parent.path, parent.record.files) if parent.record and not parent.record.location else {}


def _replacement(parent: Decision) -> str | None:
    before, after = parent.record, parent.folder.readable_record()
    is_same = before is not None and after is not None and after.attempt == before.attempt
    return None if is_same else f"input {parent.handle} was deleted or rebuilt"


def _undone_changes(outside: _Outside, before: dict[str, Stamp], began: float) -> Iterator[Change]:
    """A script may write its own data whenever it is imported. That is over by the time that the step begins."""
    folders, label = outside.folders(), outside.source.label
    for name, now in outside.stamps().items():
        if name not in before or not now.was_written(before[name]) or 0 < now.moved <= began:
            continue
        if name not in folders:
            text = f"source {label}: {name or posixpath.basename(label)} was written or moved"
            yield Change(text, outside.is_essential, is_undone=True)
        else:
            text = f"files came and went in {os.path.join(label, name).rstrip('/')}"
            yield Change(text, outside.is_essential, is_undone=True, is_in_listing=True)
