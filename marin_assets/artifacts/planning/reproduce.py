"""Handles made from records alone, for building an artifact again without its experiment."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass

from marin_assets import storage
from marin_assets.artifacts.graph import codec
from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.artifacts.graph.recipe import KnownFiles
from marin_assets.artifacts.graph.sources import FileSource, Source, SourceState, describe_change, observe_files
from marin_assets.artifacts.planning.stored_code import write_code
from marin_assets.artifacts.store import Store
from marin_assets.artifacts.store.record import Record
from marin_assets.errors import MarinError, Unavailable
from marin_assets.url_credentials import HIDDEN


@dataclass(frozen=True, eq=False)
class _RecordedSource:
    """A source as a record has it: the same commit, or the same files, whatever has been added beside them."""

    source: Source
    state: SourceState

    @property
    def label(self) -> str:
        return self.source.label

    def observe(self, known: SourceState | None, pinned: bool) -> SourceState:
        if not isinstance(self.source, FileSource):
            return self.state
        location = self.state.location
        if not storage.exists(location):
            location = self.source.observe(None, pinned).location  # The project may have moved.
        if missing := [name for name in self.state.files if not storage.exists(storage.join(location, name))]:
            raise Unavailable(f"its original source {storage.join(location, missing[0])} is gone")
        now = observe_files(location, list(self.state.files), self.state)
        if any(file["sha256"] != self.state.files[name]["sha256"] for name, file in now.files.items()):
            raise MarinError(f"it was built from other data ({describe_change(self.label, self.state, now)})")
        return SourceState(self.state.identity, location, now.files)


def lineage_records(record: Record, store: Store) -> dict[str, Record]:
    """A record and those of all its ancestors, inputs first, each as it was when its dependents were built."""
    records: dict[str, Record] = {}
    stack = [record]
    while stack:
        current = stack[-1]
        waiting = [name for name in current.inputs if name not in records]
        for name in waiting:
            expected = current.ancestors[name]
            found = store.folder(name, expected.version).record()
            if found is None or found.digest != expected.digest:
                outcome = "deleted" if found is None else "rebuilt"
                raise MarinError(f"{name}@{expected.version} was {outcome} after {current.name} was built from it")
            stack.append(found)
        if not waiting:
            records[current.name] = stack.pop()
    return records


def to_handles(records: Mapping[str, Record], code_folder: str, types: Mapping[str, type]) -> list[ArtifactStep]:
    """A handle for each record. Its code is written out from the record, and only its worker imports that."""
    handles: dict[str, ArtifactStep] = {}
    for number, record in enumerate(records.values()):
        if HIDDEN in json.dumps(record.recipe):
            raise MarinError(f"the recipe of {record.name} held a secret, which its record does not keep")
        if record.missing_inputs:
            raise MarinError(f"{record.name} was built without {record.missing_inputs[0]}, which had failed")
        config = write_code(record, record.config, os.path.join(code_folder, str(number)))
        recipe = codec.decode(record.config, types, with_code=False)
        handle: ArtifactStep = ArtifactStep(
            record.name, record.version, recipe, codec.decode(record.provenance["resources"], types, with_code=False)
        )
        vars(handle).update(
            inputs=tuple(handles[name] for name in record.inputs),
            canonical=record.recipe,
            config=config | recipe.settings_to_reproduce(record.summary),
            sources=[_RecordedSource(source, record.sources[source.label]) for source in recipe.sources()],
        )
        handles[record.name] = handle
    return list(handles.values())


def corrections_of(handle: ArtifactStep, records: Mapping[str, Record], store: Store) -> list[str]:
    """What later releases have corrected that the recorded artifact may have wrong."""

    def paths(record: Record) -> list[str]:
        folder = record.location or store.folder(record.name, record.version).path
        return [storage.join(folder, name) for name in record.files]

    record = records[handle.name]
    read = [path for state in record.sources.values() for path in state.paths()]
    read += [path for name in record.inputs for path in paths(records[name])]
    return handle.recipe.corrections_since(record.edition, lambda: KnownFiles(read, paths(record)))
