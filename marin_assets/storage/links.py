"""Large files in a work folder on S3, which cannot rename: each is uploaded once, and the folder only links to it.

A file that is meant for the artifact is uploaded in place, to `{artifact}/<name>`. A temporary one gets a name that is
never used again, in `.marin/objects/`. A restart copies the links, and a commit finds the files where they belong.

A link is an empty object, `<name>.marin-link/<size>-<sha256>-<tag>-<object>`, so one listing describes every file.
A plain object at `<name>` hides it.
"""

import dataclasses
import hashlib
import posixpath
import re
import uuid
from collections.abc import Iterable
from dataclasses import dataclass

from marin_assets.storage import clients, uploads
from marin_assets.storage.clients import join
from marin_assets.storage.remote_calls import call_remote
from marin_assets.storage.work_paths import CLAIMS, LARGE_BYTES, OBJECTS, PRIVATE, WorkPath, claim_of, work_path
from marin_assets.storage.written_hashes import Content, describe_object

SUFFIX = ".marin-link"
_LINK = re.compile(rf"(.+){re.escape(SUFFIX)}/([0-9]+)-([0-9a-f]{{64}})-([0-9a-f]+)-([0-9a-f]*)", re.DOTALL)
_LONGEST_KEY, _LONGEST_NAME = 1024 - 160, 255 - len(SUFFIX)
"""What S3 and MinIO leave of a key and of its last part, once a link's own text is added."""
_RESERVED = (PRIVATE, "artifact.json")


@dataclass(frozen=True)
class Link:
    place: WorkPath
    size: int
    sha256: str
    tag: str
    """From the ETag of the object that was uploaded."""
    object_id: str = ""
    """Empty for a file that is in place."""

    @property
    def path(self) -> str:
        return f"{self.place}{SUFFIX}/{self.size}-{self.sha256}-{self.tag}-{self.object_id}"

    @property
    def target(self) -> str:
        place = self.place
        return place.private(OBJECTS, self.object_id) if self.object_id else join(place.artifact, place.name)

    def save(self) -> None:
        clients.request(self.path, "pipe_file", b"")

    def copy_to(self, path: str) -> None:
        """As a plain object. A later attempt may have put another file in place, which must not pass for this one."""
        if tag_of(etag := describe_object(self.target)[1]) != self.tag:
            raise FileNotFoundError(f"{self.place} has been replaced")
        uploads.copy(self.target, etag, path, Content(self.size, self.sha256))

    def in_attempt(self, attempt: str) -> "Link":
        return dataclasses.replace(self, place=self.place._replace(attempt=attempt))


def tag_of(etag: str) -> str:
    return hashlib.sha256(etag.strip('"').encode()).hexdigest()[:16]


def may_be_in(path: str) -> bool:
    return clients.is_s3(path) and work_path(path) is not None


def parse(path: str) -> Link | None:
    """The link that an object is, if it is one."""
    match = _LINK.fullmatch(path)
    place = work_path(match[1]) if match else None
    return Link(place, int(match[2]), match[3], match[4], match[5]) if match and place else None


def among(folder: str, names: Iterable[str]) -> list[Link]:
    return [link for name in sorted(names) if (link := parse(join(folder, name)))]


def listing(folder: str) -> tuple[dict[str, int], dict[str, Link]]:
    """By name below a folder: the sizes of the plain objects, and the links that none of them hides."""
    objects = clients.list_objects(folder)
    plain = {name: info["size"] for name, info in objects.items() if parse(join(folder, name)) is None}
    linked = {str(link.place).removeprefix(folder.rstrip("/") + "/"): link for link in among(folder, objects)}
    return plain, {name: link for name, link in linked.items() if name not in plain}


def _can_link(path: str) -> bool:
    key = clients.bucket_and_key(path)[1].encode(errors="surrogateescape")
    return may_be_in(path) and len(key) <= _LONGEST_KEY and len(posixpath.basename(key)) <= _LONGEST_NAME


def find_all(path: str) -> list[Link]:
    """A file has several links only after a write that was cut short. The last one counts."""
    if not _can_link(path):
        return []
    bucket, key = clients.bucket_and_key(folder := path + SUFFIX)
    fs = clients.filesystem(path)
    found = call_remote(path, lambda: fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=key + "/"))
    return among(folder, (entry["Key"].rpartition("/")[2] for entry in found.get("Contents", ())))


def find(path: str) -> Link | None:
    return next(reversed(find_all(path)), None)


def write(path: str, content: Content, send: uploads.SendPart, is_temporary: bool = False) -> bool:
    """Upload a file and link to it. False if it has to be a plain object instead, and nothing was written."""
    place = work_path(path)
    if place is None or content.size < LARGE_BYTES or not _can_link(path) or place.name.split("/")[0] in _RESERVED:
        return False
    if (grant := uploads.read_grant(place.attempt)) is None or place.name in grant.live_files:
        return False
    is_temporary |= place.name.startswith(f"{grant.scratch_folder}/") if grant.scratch_folder else False
    link = Link(place, *content, "", uuid.uuid4().hex if is_temporary else "")
    earlier = find_all(path)
    if not is_temporary:
        # The object is about to change under them.
        remove([each for each in earlier if not each.object_id])
        clients.request(place.private(CLAIMS, claim_of(place.name)), "pipe_file", b"")
    dataclasses.replace(link, tag=tag_of(uploads.upload(place.attempt, link.target, content, send))).save()
    remove([each for each in earlier if each.object_id or is_temporary])
    clients.remove_object(path)
    return True


def copy(source: str, path: str, sha256: str | None = None) -> bool:
    """Like `write`, from an object in the same bucket. Only one whose hash is known can be linked to."""
    content, etag = describe_object(source)
    if content is None or sha256 not in (None, content.sha256):
        return False
    return write(path, content, uploads.from_object(source, etag))


def remove(links: list[Link]) -> None:
    """A temporary object goes with its link, unless a later attempt may have copied that link.

    A later attempt revokes the grant before it lists the links. Only the lease holder deletes a file that is in place.
    """
    if not links:
        return
    clients.in_parallel(links[0].path, clients.remove_object, [link.path for link in links])
    granted = set(filter(uploads.read_grant, {link.place.attempt for link in links if link.object_id}))
    targets = [link.target for link in links if link.object_id and link.place.attempt in granted]
    clients.in_parallel(links[0].path, clients.remove_object, targets)
