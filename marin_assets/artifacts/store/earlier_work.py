"""What becomes of earlier attempts' work: the next attempt resumes it, or it is kept, or it is deleted.

Work never stays where its worker wrote it, so that an orphaned worker or coordinator finds nothing there to commit.
"""

import contextlib
import dataclasses
from collections.abc import Collection, Iterable

from marin_assets import storage
from marin_assets.artifacts.store.attempt import Attempt, read_attempt
from marin_assets.artifacts.store.damage import read_damage
from marin_assets.artifacts.store.folder import Folder
from marin_assets.artifacts.store.linked_files import copy_links
from marin_assets.artifacts.store.record import RECORD_FILE, Record, read_record
from marin_assets.errors import MarinError


def begin(folder: Folder, attempt: Attempt, resumed: Attempt | None, live_files: Iterable[str]) -> list[Attempt]:
    """Prepare the folder for an attempt, with the work of the one that it resumes. Returns those newly kept."""
    earlier = {path: read_attempt(path) for path in folder.attempt_folders()}
    folder.prepare(live_files)
    _hand_over(resumed, attempt)
    kept = []
    for path, other in earlier.items():
        if other is None or (resumed and other.id == resumed.id):
            folder.remove([storage.join(path, "kept")] if other else [])
        elif other.status != "succeeded" and _keep_work(folder, other, other.costly_files or attempt.costly_files):
            kept.append(other)
    folder.remove(storage.join(path, name) for path in earlier for name in ("work", "results"))
    folder.sweep()
    return kept


def _hand_over(resumed: Attempt | None, attempt: Attempt) -> None:
    """At every moment, one of the two attempts has both its `attempt.json` and all of the work."""
    leftovers = resumed.leftovers() if resumed else []
    if storage.is_local(attempt.work):
        attempt.save()
        for work in leftovers[:1]:
            storage.move(work, attempt.work)
    else:
        for work in leftovers:
            _copy_folder(work, attempt.work, without=copy_links(work, attempt))
        attempt.save()
    if leftovers:
        storage.remove_partial_files(attempt.work)
    storage.make_folder(attempt.work)


def _keep_work(folder: Folder, attempt: Attempt, costly_files: str) -> bool:
    if not costly_files or not storage.exists(attempt.work):
        return False
    if storage.exists(attempt.kept):
        if not storage.is_local(attempt.work):
            _copy_folder(attempt.work, attempt.kept)
        return False
    if not any(name.startswith(costly_files) for name in storage.list_files(attempt.work)):
        return False
    folder.guard()
    dataclasses.replace(attempt, finished=attempt.ended()).save()  # Copies in a bucket have new times.
    _move_folder(folder, attempt.work, attempt.kept)
    return True


def finish_commit(folder: Folder, costly_files: str) -> None:
    """A commit that was cut short may have left the result before it withdrawn."""
    if folder.has_withdrawn() and storage.locate(folder.path, RECORD_FILE):
        retire_result(folder, costly_files)


def retire_result(folder: Folder, costly_files: str) -> None:
    """Remove the withdrawn result. A costly one that is not damaged goes back to the attempt that made it."""
    record = folder.readable_record(withdrawn=True)
    attempt = record and read_attempt(folder.private("attempts", record.attempt))
    if attempt and (attempt.costly_files or costly_files) and attempt.id not in read_damage(folder):
        if attempt.status != "succeeded":  # It was killed just after its commit.
            attempt.finish("succeeded")
        _move_folder(folder, folder.withdrawn, attempt.kept)
    folder.remove([folder.withdrawn])


def kept_result(attempt: Attempt) -> Record | None:
    with contextlib.suppress(MarinError):
        return read_record(storage.join(attempt.kept, RECORD_FILE)) if attempt.status == "succeeded" else None
    return None


def unused_work(folder: Folder) -> list[tuple[Attempt, str]]:
    """The folders of work that only an undone edit could use. That of the last attempt is still to be resumed."""
    attempts = folder.attempts()
    is_awaited = attempts and attempts[-1].status != "succeeded" and not attempts[-1].is_spoiled
    current = attempts[-1] if is_awaited and not storage.locate(folder.path, RECORD_FILE) else None
    return [(attempt, path) for attempt in attempts if attempt is not current for path in attempt.leftovers()]


def restore(folder: Folder, attempt: Attempt | None, costly_files: str) -> bool:
    """Bring back the result that an attempt keeps, or else the withdrawn one, if every byte of it is intact."""
    if attempt is not None:
        folder.withdraw()
        retire_result(folder, costly_files)
        _move_folder(folder, attempt.kept, folder.withdrawn)
    record = folder.readable_record(withdrawn=True)
    return record is not None and folder.reinstate(record)


def _move_folder(folder: Folder, source: str, target: str) -> None:
    folder.guard()
    if storage.is_local(source):
        storage.remove(target)
        storage.move(source, target)
    else:
        _copy_folder(source, target)
        folder.remove([storage.join(source, RECORD_FILE)])
        folder.remove([source])


def _copy_folder(source: str, target: str, without: Collection[str] = ()) -> None:
    def copy(name: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # An orphaned worker may still be deleting files.
            storage.copy_file(storage.join(source, name), storage.join(target, name))

    # A record stands for all of its files, so it comes last.
    names = storage.list_files(source).keys() - without
    for group in (names - {RECORD_FILE}, names & {RECORD_FILE}):
        storage.in_parallel(source, copy, group)
