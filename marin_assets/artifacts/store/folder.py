"""One artifact's folder: what is in it, which files we wrote, and the moves that commit or withdraw it.

    artifact.json            the commit, written last
    .marin/placed.json       the files that we put in the folder, listed before they get there
    .marin/attempts/<id>/    see attempt.py
    .marin/damage.json       which earlier results were found damaged; see damage.py
    .marin/withdrawn/        the previous record and its files, until a new one is committed
    .marin/claims/ and more  see storage/work_paths.py

Whatever changes the folder must hold its lease. In a bucket a lease can expire between the check and the change. So a
commit only copies from its attempt's folder, which a successor empties before it changes anything else.
On S3, large files are uploaded in place while the attempt runs, and a successor first stops those uploads.
"""

import posixpath
import uuid
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from marin_assets import storage
from marin_assets.artifacts.store.attempt import Attempt, read_attempt
from marin_assets.artifacts.store.linked_files import LinkedFiles
from marin_assets.artifacts.store.record import RECORD_FILE, Record, content_mismatches, read_record
from marin_assets.errors import MarinError
from marin_assets.globs import is_junk_file
from marin_assets.storage.work_paths import HASHES, PRIVATE

PLACED_FILE = "placed.json"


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

    def private(self, *names: str) -> str:
        return storage.join(self.path, PRIVATE, *names)

    @property
    def withdrawn(self) -> str:
        return self.private("withdrawn")

    @property
    def linked(self) -> LinkedFiles:
        return LinkedFiles(self.path, self.guard)

    def record(self) -> Record | None:
        return read_record(storage.join(self.path, RECORD_FILE))

    def readable_record(self, *, withdrawn: bool = False) -> Record | None:
        """None if it is missing, damaged or from a newer release. `withdrawn` reads the one that was set aside."""
        try:
            return read_record(storage.join(self.withdrawn, RECORD_FILE)) if withdrawn else self.record()
        except MarinError:
            return None

    def has_withdrawn(self) -> bool:
        return storage.exists(self.withdrawn)

    def was_started(self) -> bool:
        return storage.exists(self.private())

    def sizes(self, listing: dict[str, int] | None = None) -> dict[str, int]:
        """The files in the folder, or in a listing of it, apart from the record and our private ones."""
        listing = storage.list_files(self.path) if listing is None else listing
        return {name: size for name, size in listing.items() if name != RECORD_FILE and name.split("/")[0] != PRIVATE}

    def foreign_files(self, names: Collection[str], record: Record | None) -> list[str]:
        if record and not record.location:
            return [name for name in names if name not in record.files and not is_junk_file(name)]
        # Claims first: a commit deletes them after it has listed their files as placed.
        ours = self.linked.claimed(names) | set(self._placed()["files"])
        return [name for name in names if name not in ours and not is_junk_file(name)]

    def _committed_files(self) -> set[str]:
        if record := self.readable_record():
            return set() if record.location else set(record.files)
        return set(self._placed()["files"]) if storage.locate(self.path, RECORD_FILE) else set()

    def sweep(self) -> None:
        """Delete the uploads that no attempt links to, and that are not committed."""
        if self.linked.is_possible:
            self.linked.sweep(self._committed_files())

    def abandoned_uploads(self) -> list[int]:
        """The size of each that `sweep` would delete."""
        return self.linked.abandoned(self._committed_files()) if self.linked.is_possible else []

    def _placed(self) -> dict[str, Any]:
        try:
            placed = storage.read_json(self.private(PLACED_FILE))
            return {"attempt": placed["attempt"], "files": list(placed["files"])}
        except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError):
            return {"attempt": None, "files": []}

    def _save_placed(self, attempt: str | None, names: Iterable[str]) -> None:
        self.guard()
        storage.write_json(self.private(PLACED_FILE), {"attempt": attempt, "files": sorted(names)})

    def attempt_folders(self) -> list[str]:
        return [self.private("attempts", name) for name in storage.children(self.private("attempts"))]

    def attempts(self) -> list[Attempt]:
        """Oldest first."""
        return [attempt for folder in self.attempt_folders() if (attempt := read_attempt(folder))]

    def last_attempt(self) -> Attempt | None:
        return next(filter(None, map(read_attempt, reversed(self.attempt_folders()))), None)

    def new_attempt_folder(self) -> str:
        # The random part keeps an orphaned worker out even if the artifact's folder is deleted and counting restarts.
        numbers = [posixpath.basename(folder).partition("-")[0] for folder in self.attempt_folders()]
        number = max((int(text) for text in numbers if text.isdigit()), default=0) + 1
        return self.private("attempts", f"{number:06d}-{uuid.uuid4().hex[:8]}")

    def prepare(self, coming: Iterable[str]) -> None:
        """Empty the folder, but for uploads. `coming` names the files that are about to be put there."""
        self.remove(storage.join(folder, RECORD_FILE) for folder in self.attempt_folders())
        self.linked.revoke_all()
        self.withdraw()
        self._finish_withdrawal()
        placed = self._placed()
        if placed["attempt"] and storage.is_local(self.path):  # It was stopped in the middle of its commit.
            self.move_files(placed["files"], self.path, self.private("attempts", placed["attempt"], "work"))
        self._clear()
        self._save_placed(None, coming)
        self.linked.drop_broken_links()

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
        in_place = self.linked.settle(attempt, {name: record.files[name] for name in names})
        self._save_placed(attempt.id, names)
        storage.in_parallel(self.path, lambda name: promote(attempt.work, name), sorted(set(names) - in_place))
        promote(attempt.folder, RECORD_FILE)
        attempt.finish("succeeded")
        for leftover in (storage.join(attempt.folder, RECORD_FILE), attempt.work, attempt.results):
            storage.remove(leftover)

    def tidy(self) -> None:
        """Delete what only an unfinished attempt needed to keep track of its files."""
        storage.remove(self.private(HASHES))
        self.sweep()

    def withdraw(self) -> None:
        """Move the record and its files aside, so that they no longer count as built but can be restored."""
        if not storage.exists(storage.join(self.path, RECORD_FILE)):
            return
        record = self.readable_record()
        names = self._placed()["files"] if record is None else [] if record.location else list(record.files)
        self._save_placed(None, names)
        self.remove([self.withdrawn])
        for group in ([RECORD_FILE], names):
            self.move_files(group, self.path, self.withdrawn)
        storage.remove_empty_folders(self.path)

    def _finish_withdrawal(self) -> None:
        """A withdrawal or a restore that was cut short leaves some of the withdrawn files in the folder."""
        if (record := self.readable_record(withdrawn=True)) and not storage.locate(self.path, RECORD_FILE):
            placed = self._placed()
            if placed["attempt"] is None and placed["files"] == sorted(record.files):
                self.move_files(set(record.files) - set(storage.list_files(self.withdrawn)), self.path, self.withdrawn)

    def delete(self) -> None:
        """The record goes first, so that a deletion that is cut short leaves nothing that counts as built."""
        self.linked.revoke_all()
        self.withdraw()
        self._clear()
        self.linked.remove_uploads()
        self.remove([self.path])

    def reinstate(self, record: Record) -> bool:
        """Put the withdrawn artifact back, if every byte of it is intact."""
        self._finish_withdrawal()
        if record.location or content_mismatches(record.files, self.withdrawn):
            return False
        self.prepare(record.files)
        self.linked.move_out()
        self.sweep()
        for group in (record.files, [RECORD_FILE]):
            self.move_files(group, self.withdrawn, self.path)
        self.remove([self.withdrawn])
        return True

    def _clear(self) -> None:
        placed = set(self._placed()["files"])
        self.remove(storage.join(self.path, name) for name in sorted(placed - self.linked.claimed(placed)))
        for name in set(storage.children(self.path)) - {PRIVATE} if storage.is_local(self.path) else ():
            # A folder that is left with nothing but junk files could stand in the way of a new file.
            path = storage.join(self.path, name)
            if storage.is_folder(path) and all(map(is_junk_file, storage.list_files(path))):
                self.remove([path])

    def remove(self, paths: Iterable[str]) -> None:
        def remove(path: str) -> None:
            self.guard()
            storage.remove(path)

        storage.in_parallel(self.path, remove, paths)

    def move_files(self, names: Iterable[str], source: str, target: str) -> None:
        def move(name: str) -> None:
            if storage.exists(storage.join(source, name)):
                self.guard()
                storage.move(storage.join(source, name), storage.join(target, name))

        storage.in_parallel(source, move, names)
