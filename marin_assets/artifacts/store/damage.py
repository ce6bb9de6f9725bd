"""Finding damage in a built artifact, and remembering it for the sake of what was built from it.

A build checks its inputs' content first, and its record says so. It can still have read damage that left no trace in
the files' stamps, such as a failing disk's. Records of the first release checked only sizes.
"""

import contextlib
import os
from collections.abc import Collection, Mapping
from typing import Literal

from marin_assets import storage
from marin_assets.artifacts.store.folder import PRIVATE, Folder
from marin_assets.artifacts.store.record import RECORD_FILE, Record, content_mismatches, size_mismatches
from marin_assets.storage.stamps import FileHashes, Stamp, stamps

Damage = Literal["size", "content", "silent"]
"""What it takes to notice: a listing, a look at the stamps, or reading every byte."""

_DAMAGE_FILE, _SUSPECTS_FILE = "damage.json", "suspects.json"
_MAX_BYTES_WHILE_PLANNING = 256 << 20


def changed_files(record: Record, path: str, files: Mapping[str, Stamp], hashes: FileHashes) -> list[str]:
    """Those of `files` that have the right size and the wrong content."""
    sized = {name: file for name, file in files.items() if file.size == record.files[name]["size"]}
    found = hashes.of(path, sized) if sized else {}
    return [name for name in sized if found[name] != record.files[name]["sha256"]]


def content_problems(names: Collection[str]) -> list[str]:
    return [f"{name} has changed content" for name in names]


def stamped_problems(record: Record, path: str, files: Mapping[str, Stamp], hashes: FileHashes) -> list[str]:
    """All that is wrong with an artifact's files. It reads only those whose stamps have changed."""
    sizes = {name: file.size for name, file in files.items()}
    return size_mismatches(record.files, sizes) or content_problems(changed_files(record, path, files, hashes))


def edited_files(folder: Folder, record: Record, hashes: FileHashes) -> list[str]:
    """The damage that every run can afford to look for: in local files that are newer than their record."""
    if storage.is_local(folder.path):
        with contextlib.suppress(FileNotFoundError):
            committed = os.path.getmtime(storage.join(folder.path, RECORD_FILE))
            newer = [name for name in record.files if os.path.getmtime(storage.join(folder.path, name)) > committed]
            # In a copy of a store, any file may be newer.
            if sum(record.files[name]["size"] for name in newer) <= _MAX_BYTES_WHILE_PLANNING:
                return changed_files(record, folder.path, stamps(folder.path, newer), hashes)
    return []


def check_every_byte(folder: Folder, record: Record) -> list[str]:
    """All that is wrong with an artifact's files. It is remembered, since a plan does not read every byte."""
    root = record.location or folder.path
    before = {} if record.location else stamps(root, record.files)
    problems = {name: found for name, file in record.files.items() if (found := content_mismatches({name: file}, root))}
    with contextlib.suppress(OSError):  # The store may be read-only.
        if problems and not record.location and folder.readable_record() == record:
            suspects = {name: [_mark(before.get(name)), found] for name, found in problems.items()}
            storage.write_json(folder.private(_SUSPECTS_FILE), {record.attempt: suspects})
        elif storage.exists(folder.private(_SUSPECTS_FILE)):
            storage.remove_file(folder.private(_SUSPECTS_FILE))
    return [problem for found in problems.values() for problem in found]


def known_problems(folder: Folder, record: Record, listing: Collection[str]) -> list[str]:
    """What is still wrong with the files in which `check_every_byte` found damage. It reads those written since."""
    problems: list[str] = []
    if f"{PRIVATE}/{_SUSPECTS_FILE}" in listing:
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError, KeyError, AttributeError):
            suspects = storage.read_json(folder.private(_SUSPECTS_FILE))[record.attempt]
            now = stamps(folder.path, list(suspects))
            for name, (mark, found) in suspects.items():
                is_same = mark == _mark(now.get(name))
                problems += found if is_same else content_mismatches({name: record.files[name]}, folder.path)
    return problems


def _mark(file: Stamp | None) -> str:
    return f"{file.write} {file.moved}" if file else ""


def kind_of_damage(folder: Folder, record: Record, hashes: FileHashes) -> Damage:
    """Reads every byte of a damaged artifact."""
    files = stamps(folder.path, record.files)
    changed = changed_files(record, folder.path, files, FileHashes())
    believed = hashes.remembered(folder.path, files)
    if any(believed.get(name) == record.files[name]["sha256"] for name in changed):
        return "silent"
    return "content" if changed else "size"


def read_damage(folder: Folder) -> dict[str, Damage]:
    """By the attempt whose result it was."""
    try:
        return dict(storage.read_json(folder.private(_DAMAGE_FILE)))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return {}


def note_damage(folder: Folder, attempt: str, damage: Damage) -> None:
    folder.guard()
    storage.write_json(folder.private(_DAMAGE_FILE), read_damage(folder) | {attempt: damage})


def may_have_read(dependent: Record, ancestor: str, damage: Mapping[str, Damage]) -> bool:
    """Whether an artifact may have been built from an ancestor while that had this damage."""
    kind = damage.get(dependent.ancestors[ancestor].attempt) if ancestor in dependent.ancestors else None
    return kind == "silent" or (kind == "content" and not dependent.provenance.get("inputs_verified"))
