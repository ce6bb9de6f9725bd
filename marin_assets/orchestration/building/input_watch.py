"""Checking that a step reads what its record will say: that nothing is damaged, and nothing changes while it runs."""

import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, field

from marin_assets import storage
from marin_assets.artifacts.graph.sources import FileSource, Source, SourceState, describe_change, is_bookkeeping
from marin_assets.artifacts.planning.decision import Decision
from marin_assets.artifacts.planning.observer import observe
from marin_assets.artifacts.planning.resuming import Build
from marin_assets.artifacts.store.damage import stamped_problems
from marin_assets.artifacts.store.folder import PLACED_FILE, PRIVATE
from marin_assets.artifacts.store.record import RECORD_FILE
from marin_assets.errors import MarinError, Unavailable, shorten_list
from marin_assets.globs import is_junk_file
from marin_assets.storage.stamps import FileHashes, Stamp, folder_stamps, stamps, way_to

_PLACED = f"{PRIVATE}/{PLACED_FILE}"
"""It is written whenever an artifact's files are withdrawn or restored."""


@dataclass(frozen=True)
class Change:
    text: str
    is_essential: bool
    """Whether it concerns what the step's saved work depends on."""
    is_undone: bool = False
    """Whether the content is again what it was."""
    may_be_own: bool = False
    """Whether steps do such a thing to their own inputs, and harmlessly."""
    is_unknown: bool = False
    """Whether all that is known is that a source cannot be reached now."""


@dataclass(frozen=True)
class Imports:
    """A script may write its own data whenever it is imported."""

    ended: float = 0
    """When the first workers had imported the user's code."""
    written: frozenset[str] = frozenset()


@dataclass(frozen=True)
class _Outside:
    """A source of the step's own, or that of an adopted input, with the state that the step relies on."""

    source: Source
    state: SourceState
    is_essential: bool
    is_adopted: bool = False


@dataclass(frozen=True)
class _Look:
    """All that shows a write or a move in one place, without reading a file."""

    files: dict[str, Stamp] = field(default_factory=dict)
    folders: dict[str, Stamp] = field(default_factory=dict)
    way: dict[str, tuple[int, int]] = field(default_factory=dict)

    @classmethod
    def at_source(cls, outside: _Outside) -> "_Look":
        """A step gets an adopted folder as a whole, and may list it."""
        location = outside.state.location
        if not outside.state.files or location.startswith(("http://", "https://")):
            return cls()
        folders = folder_stamps(location, lambda name: not is_bookkeeping(name)) if outside.is_adopted else {}
        return cls(stamps(location, outside.state.files), folders, way_to(location))

    @classmethod
    def at_input(cls, parent: Decision) -> "_Look":
        if not parent.record or parent.record.location:
            return cls()
        files = stamps(parent.path, [*parent.record.files, RECORD_FILE, _PLACED])
        return cls(files, folder_stamps(parent.path, lambda name: name != PRIVATE and not is_junk_file(name)))

    def written_files(self, earlier: "_Look") -> list[str]:
        return [
            name for name, now in self.files.items() if name in earlier.files and now.was_written(earlier.files[name])
        ]

    def written_folders(self, earlier: "_Look", after: float = 0) -> list[str]:
        both = (name for name in self.folders if name in earlier.folders and self.folders[name].moved > after)
        return [name for name in both if self.folders[name].was_written(earlier.folders[name])]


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
        self._outside_before = list(map(_Look.at_source, self._outside))
        self._inputs_before = list(map(_Look.at_input, build.inputs))
        changes = [text for parent in build.inputs if (text := _replacement(parent))]
        changes += [change.text for outside in self._outside if (change := self._source_change(outside))]
        if changes:
            raise MarinError(f"its inputs have changed ({shorten_list(changes)}). Run again.")
        for parent, look in zip(build.inputs, self._inputs_before, strict=True):
            if problems := self._problems(parent, look):
                raise MarinError(
                    f"its input {parent.handle} is damaged: {shorten_list(problems)}. "
                    f"Run `marin-assets verify {parent.handle} --repair`, and the next run builds it again."
                )

    def changes(self, imports: Imports) -> list[Change]:
        """What has happened since."""
        changes: list[Change] = []
        for parent, before in zip(self._build.inputs, self._inputs_before, strict=True):
            changes += self._input_changes(parent, before)
        for outside, before in zip(self._outside, self._outside_before, strict=True):
            change = self._source_change(outside)
            changes += [change] if change else _undone_changes(outside, before, imports)
        return changes

    def _problems(self, parent: Decision, look: _Look) -> list[str]:
        if not (record := parent.record) or record.location:
            return []
        files = {name: file for name, file in look.files.items() if name in record.files}
        return stamped_problems(record, parent.path, files, self._hashes)

    def _input_changes(self, parent: Decision, before: _Look) -> list[Change]:
        is_essential, label = parent.handle.name in self._essential, f"input {parent.handle}"
        if text := _replacement(parent):
            return [Change(text, is_essential)]
        if (now := _Look.at_input(parent)) == before:
            return []
        if problems := self._problems(parent, now):
            return [Change(f"{label}: {problem}", is_essential) for problem in problems]
        if foreign := parent.folder.foreign_files(parent.folder.sizes(), parent.record):
            strays = [Change(f"{label}: {shorten_list(foreign)} was added", is_essential, may_be_own=True)]
        else:
            strays = [_came_and_went(label, name, is_essential) for name in now.written_folders(before)]
        written = [name for name in now.written_files(before) if name not in (RECORD_FILE, _PLACED)]
        if _was_only_maintained(before, now):
            written = []
        return [*(Change(f"{label}: {name} was written or moved", is_essential, True) for name in written), *strays]

    def _source_change(self, outside: _Outside) -> Change | None:
        try:
            after = observe(outside.source, outside.state, True, self._hashes)
        except MarinError as error:
            return Change(str(error), outside.is_essential, is_unknown=isinstance(error, Unavailable))
        if after.identity == outside.state.identity:
            return None
        return Change(describe_change(outside.source.label, outside.state, after), outside.is_essential)


def _was_only_maintained(before: _Look, now: _Look) -> bool:
    """`chmod -R` and backups by hard links move every change time, also that of the record, and nothing else."""
    is_unwritten = all(name in now.files and now.files[name].write == file.write for name, file in before.files.items())
    return is_unwritten and now.files[RECORD_FILE].moved != before.files[RECORD_FILE].moved


def _came_and_went(label: str, folder: str, is_essential: bool) -> Change:
    text = f"files came and went in {posixpath.join(label, folder).rstrip('/')}"
    return Change(text, is_essential, is_undone=True, may_be_own=True)


def _replacement(parent: Decision) -> str | None:
    before, after = parent.record, parent.folder.readable_record()
    is_same = before is not None and after is not None and after.attempt == before.attempt
    return None if is_same else f"input {parent.handle} was deleted or rebuilt"


def _undone_changes(outside: _Outside, before: _Look, imports: Imports) -> Iterator[Change]:
    now, label, is_essential = _Look.at_source(outside), outside.source.label, outside.is_essential
    for name in now.written_files(before):
        if not 0 < now.files[name].moved <= imports.ended:
            text = f"source {label}: {name or posixpath.basename(label)} was written or moved"
            is_own = storage.join(outside.state.location, name) in imports.written
            yield Change(text, is_essential, is_undone=True, may_be_own=is_own)
    yield from (_came_and_went(label, name, is_essential) for name in now.written_folders(before, imports.ended))
    for path, mark in now.way.items():
        if mark != before.way.get(path) and mark[1] / 1e9 > imports.ended:
            # New permissions look like a move too.
            yield Change(f"{path} was moved", is_essential, is_undone=True, may_be_own=not os.path.islink(path))
