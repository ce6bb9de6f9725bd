"""One artifact's folder: what is in it, which files we wrote, and the moves that commit or withdraw it.

    artifact.json            the commit, written last
    .marin/placed.json       the files that we put in the folder, listed before they get there
    .marin/attempts/<id>/    see attempt.py
    .marin/withdrawn/        the previous record and its files, until a new one is committed

Whatever changes the folder must hold its lease. In a bucket a lease can expire between the check and the change. So a
commit only copies from its attempt's folder, which a successor empties before it changes anything else.
"""

import contextlib
import posixpath
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from marin_assets import storage
from marin_assets.artifacts.store.attempt import Attempt, read_attempt
from marin_assets.artifacts.store.record import RECORD_FILE, Record, UnreadableRecord, content_mismatches, read_record

PRIVATE = ".marin"
_JUNK_FILES = {".DS_Store", "Thumbs.db", "__pycache__", ".ipynb_checkpoints"}


def is_junk_file(name: str) -> bool:
    """Files that a file browser, Python or Jupyter leaves behind."""
    return not _JUNK_FILES.isdisjoint(name.split("/"))


@dataclass(frozen=True)
class Folder:
    name: str
    version: str
    path: str
    lock: str
    guard: Callable[[], None] = field(default=lambda: None, compare=False, repr=False)
    """Raises if the lease has been lost."""

    def __str__(self) -> str:
        return f"{self.name}@{self.version}"

    def _private(self, *names: str) -> str:
        return storage.join(self.path, PRIVATE, *names)

    def record(self) -> Record | None:
        return read_record(storage.join(self.path, RECORD_FILE))

    def readable_record(self, *, withdrawn: bool = False) -> Record | None:
        """None if it is missing or damaged. `withdrawn` reads the one that was set aside for a rebuild."""
        try:
            return read_record(self._private("withdrawn", RECORD_FILE)) if withdrawn else self.record()
        except UnreadableRecord:
            return None

    def has_withdrawn(self) -> bool:
        return storage.exists(self._private("withdrawn"))

    def was_started(self) -> bool:
        return storage.exists(self._private())

    def sizes(self) -> dict[str, int]:
        """The files in the folder, apart from the record and our private ones."""
        listing = storage.list_files(self.path)
        return {name: size for name, size in listing.items() if name != RECORD_FILE and name.split("/")[0] != PRIVATE}

    def foreign_files(self, names: Iterable[str], record: Record | None) -> list[str]:
        ours = record.files if record and not record.location else set(self._placed()["files"])
        return [name for name in names if name not in ours and not is_junk_file(name)]

    def _placed(self) -> dict[str, Any]:
        try:
            return storage.read_json(self._private("placed.json"))
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return {"attempt": None, "files": []}

    def _save_placed(self, attempt: str | None, names: Iterable[str]) -> None:
        self.guard()
        storage.write_json(self._private("placed.json"), {"attempt": attempt, "files": sorted(names)})

    def _attempt_folders(self) -> list[str]:
        return [self._private("attempts", name) for name in storage.children(self._private("attempts"))]

    def attempts(self) -> list[Attempt]:
        """Oldest first."""
        return [attempt for folder in self._attempt_folders() if (attempt := read_attempt(folder))]

    def last_attempt(self) -> Attempt | None:
        return next(filter(None, map(read_attempt, reversed(self._attempt_folders()))), None)

    def new_attempt_folder(self) -> str:
        # The random part keeps an orphaned worker out even if the artifact's folder is deleted and counting restarts.
        numbers = [posixpath.basename(folder).partition("-")[0] for folder in self._attempt_folders()]
        number = max((int(text) for text in numbers if text.isdigit()), default=0) + 1
        return self._private("attempts", f"{number:06d}-{uuid.uuid4().hex[:8]}")

    def begin(self, attempt: Attempt, live_files: Iterable[str], resumable: bool) -> bool:
        """Prepare the folder for an attempt. Returns whether it resumes the work of the previous one."""
        earlier, previous = self._attempt_folders(), self.last_attempt()
        self._remove(storage.join(folder, RECORD_FILE) for folder in earlier)
        self.withdraw()
        resumes = resumable and previous is not None and previous.key == attempt.key and previous.status != "succeeded"
        placed = self._placed()
        if resumes and previous and placed["attempt"] == previous.id and storage.is_local(self.path):
            self._move_files(placed["files"], self.path, previous.work)  # It was stopped in the middle of its commit.
        self._clear()
        self._save_placed(None, live_files)
        resumes = resumes and previous is not None and storage.exists(previous.work)
        if resumes and previous:
            self._inherit_work(previous.work, attempt.work)
        attempt.save()
        if resumes:
            storage.remove_partial_files(attempt.work)
        storage.make_folder(attempt.work)
        self._remove(storage.join(folder, name) for folder in earlier for name in ("work", "results"))
        return resumes

    def _inherit_work(self, work: str, target: str) -> None:
        """A bucket cannot rename. Until the new attempt is saved, the old one keeps all of its files."""

        def copy(name: str) -> None:
            with contextlib.suppress(FileNotFoundError):  # An orphaned worker may still be deleting files.
                storage.copy_file(storage.join(work, name), storage.join(target, name))

        if storage.is_local(work):
            storage.move(work, target)
        else:
            storage.in_parallel(work, copy, storage.list_files(work))

    def commit(self, attempt: Attempt, record: Record, confirm_lease: Callable[[], None]) -> None:
        names = [] if record.location else list(record.files)
        place = storage.move if storage.is_local(self.path) else storage.copy_file

        def promote(source: str, name: str) -> None:
            self.guard()
            place(storage.join(source, name), storage.join(self.path, name))

        # Staged before the lease is confirmed, so that whoever takes the lease after that finds it and deletes it.
        storage.write_json(storage.join(attempt.folder, RECORD_FILE), record.to_json())
        confirm_lease()
        self._clear()
        self._save_placed(attempt.id, names)
        storage.in_parallel(self.path, lambda name: promote(attempt.work, name), names)
        promote(attempt.folder, RECORD_FILE)
        attempt.finish("succeeded")
        self._remove([self._private("withdrawn")])
        for leftover in (storage.join(attempt.folder, RECORD_FILE), attempt.work, attempt.results):
            storage.remove(leftover)

    def withdraw(self) -> None:
        """Move the record and its files aside, so that they no longer count as built but can be restored."""
        if not storage.exists(storage.join(self.path, RECORD_FILE)):
            return
        record = self.readable_record()
        names = self._placed()["files"] if record is None else [] if record.location else list(record.files)
        self._save_placed(None, names)
        self._remove([self._private("withdrawn")])
        for group in ([RECORD_FILE], names):
            self._move_files(group, self.path, self._private("withdrawn"))
        storage.remove_empty_folders(self.path)

    def delete(self) -> None:
        """The record goes first, so that a deletion that is cut short leaves nothing that counts as built."""
        self.withdraw()
        self._clear()
        self._remove([self.path])

    def reinstate(self, record: Record) -> bool:
        """Put the withdrawn artifact back, if every byte of it is intact."""
        if record.location or content_mismatches(record.files, self._private("withdrawn")):
            return False
        self._clear()
        self._save_placed(None, record.files)
        for group in (record.files, [RECORD_FILE]):
            self._move_files(group, self._private("withdrawn"), self.path)
        self._remove([self._private("withdrawn")])
        return True

    def _clear(self) -> None:
        self._remove(storage.join(self.path, name) for name in self._placed()["files"])
        for name in set(storage.children(self.path)) - {PRIVATE} if storage.is_local(self.path) else ():
            # A folder that is left with nothing but junk files could stand in the way of a new file.
            path = storage.join(self.path, name)
            if storage.is_folder(path) and all(map(is_junk_file, storage.list_files(path))):
                self._remove([path])

    def _remove(self, paths: Iterable[str]) -> None:
        def remove(path: str) -> None:
            self.guard()
            storage.remove(path)

        storage.in_parallel(self.path, remove, paths)

    def _move_files(self, names: Iterable[str], source: str, target: str) -> None:
        def move(name: str) -> None:
            if storage.exists(storage.join(source, name)):
                self.guard()
                storage.move(storage.join(source, name), storage.join(target, name))

        storage.in_parallel(source, move, names)
