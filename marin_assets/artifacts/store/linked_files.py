"""The lease holder's side of `storage.links`: who may upload into an artifact's folder, and what stays there.

Elsewhere than on S3 there are no links, and nothing here does anything.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from marin_assets import storage
from marin_assets.artifacts.store.attempt import Attempt
from marin_assets.artifacts.store.record import Files
from marin_assets.errors import MarinError, shorten_list
from marin_assets.storage import clients, links, uploads
from marin_assets.storage.links import Link
from marin_assets.storage.work_paths import CLAIMS, GRANT_FILE, OBJECTS, PRIVATE, UPLOADS, claim_of


@dataclass(frozen=True)
class LinkedFiles:
    path: str
    """The artifact's folder."""
    guard: Callable[[], None]

    @property
    def is_possible(self) -> bool:
        return clients.is_s3(self.path)

    def _private(self, *names: str) -> str:
        return storage.join(self.path, PRIVATE, *names)

    def _names(self, folder: str) -> list[str]:
        return list(clients.list_objects(folder)) if self.is_possible else []

    def _links(self) -> list[Link]:
        return links.among(self._private("attempts"), self._names(self._private("attempts")))

    def _remove(self, paths: Iterable[str]) -> None:
        def remove(path: str) -> None:
            self.guard()
            clients.remove_object(path)

        storage.in_parallel(self.path, remove, paths)

    def grant(self, attempt: Attempt, grant: uploads.Grant, probe_folder: str) -> bool:
        """Let the attempt's workers upload in place. False if the store could not stop them again."""
        if not uploads.can_abort_uploads(probe_folder):
            return False
        grant.give(attempt.folder)
        self.guard()  # Afterwards, so that whoever takes the lease next finds the grant.
        return True

    def _uploading_attempts(self) -> list[str]:
        paths = (name.split("/") for name in self._names(self._private("attempts")))
        return sorted({self._private("attempts", path[0]) for path in paths if path[1:2] in ([GRANT_FILE], [UPLOADS])})

    def revoke_all(self) -> None:
        """From then on, no earlier worker changes anything outside its own attempt's folder."""
        for attempt in self._uploading_attempts():
            self.guard()
            uploads.revoke(attempt)

    def claimed(self, names: Iterable[str]) -> set[str]:
        """Those of the folder's files that a worker uploaded, and that are not committed."""
        claims = set(self._names(self._private(CLAIMS)))
        return {name for name in names if claim_of(name) in claims} if claims else set()

    def _broken(self, found: Collection[Link]) -> list[Link]:
        objects = clients.list_objects(self.path) if found else {}
        tags = {storage.join(self.path, name): links.tag_of(info["ETag"]) for name, info in objects.items()}
        return [link for link in found if tags.get(link.target) != link.tag]

    def drop_broken_links(self) -> None:
        """A file whose object is gone or was replaced is missing, so the step writes it again."""
        self._remove(link.path for link in self._broken(self._links()))

    def settle(self, attempt: Attempt, files: Files) -> set[str]:
        """End the attempt's uploads, and return those of its files that are in place. No other upload stays there."""
        if not self.is_possible:
            return set()

        def linked() -> dict[str, Link]:
            return {name: link for name, link in links.listing(attempt.work)[1].items() if name in files}

        temporary = [link for link in linked().values() if link.object_id]
        storage.in_parallel(self.path, lambda link: links.copy(link.target, str(link.place)), temporary)
        self.revoke_all()
        found = {name: link for name, link in linked().items() if not link.object_id}
        changed = [name for name, link in found.items() if link.sha256 != files[name]["sha256"]]
        if changed := changed + [link.place.name for link in self._broken(found.values())]:
            raise MarinError(f"changed after the step had written it: {shorten_list(changed)}. Run again.")
        self.remove_uploads(keep=found)
        return set(found)

    def remove_uploads(self, keep: Collection[str] = ()) -> None:
        names = (name for name in self._names(self.path) if name not in keep and not name.startswith(f"{PRIVATE}/"))
        self._remove(storage.join(self.path, name) for name in self.claimed(names))

    def move_out(self) -> None:
        """Copy the files that are in place into their attempts' work folders, to make room for another result."""

        def move(link: Link) -> None:
            self.guard()
            if not clients.request(str(link.place), "exists"):
                link.copy_to(str(link.place))
            self._remove([link.path])

        storage.in_parallel(self.path, move, [link for link in self._links() if not link.object_id])

    def _unused(self, committed: Collection[str]) -> dict[str, int]:
        """The sizes, by path, of the uploaded objects that neither the artifact nor an attempt has a use for."""
        objects = clients.list_objects(self.path)
        claims = {name.rpartition("/")[2] for name in objects if name.startswith(f"{PRIVATE}/{CLAIMS}/")}
        used = {link.target for link in links.among(self.path, objects)}
        return {
            path: info["size"]
            for name, info in objects.items()
            if name.startswith(f"{PRIVATE}/{OBJECTS}/") or (claim_of(name) in claims and name not in committed)
            if (path := storage.join(self.path, name)) not in used
        }

    def abandoned(self, committed: Collection[str]) -> list[int]:
        """The size of each upload that `sweep` would abort or delete."""
        unfinished = [size for attempt in self._uploading_attempts() for size in uploads.unfinished_uploads(attempt)]
        return [*unfinished, *self._unused(committed).values()]

    def sweep(self, committed: Collection[str]) -> None:
        """Abort all uploads in progress, and delete the finished ones that are of no use."""
        self.revoke_all()
        self._remove(self._unused(committed))
        needed = {claim_of(link.place.name) for link in self._links() if link.place.name not in committed}
        self._remove(self._private(CLAIMS, name) for name in self._names(self._private(CLAIMS)) if name not in needed)


def copy_links(source: str, attempt: Attempt) -> Collection[str]:
    """Give an attempt the linked files of another's work folder. Returns their names."""
    linked = links.listing(source)[1] if links.may_be_in(source) else {}
    storage.in_parallel(source, lambda link: link.in_attempt(attempt.folder).save(), linked.values())
    return linked
