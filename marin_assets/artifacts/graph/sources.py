"""What a step reads from outside the store, and how to tell whether that has changed."""

import dataclasses
import os
import posixpath
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Protocol

from marin_assets import storage
from marin_assets.errors import MarinError, Unavailable, shorten_list
from marin_assets.globs import is_hidden, is_junk_file, matching
from marin_assets.storage.stamps import FileHashes, stamp
from marin_assets.url_credentials import redact_url

RESTS_ON = " on "
"""In the identity of a source whose files name another source, it stands between the identities of the two."""
_WITH_HIDDEN = "+hidden"
"""Ends the identity of a source whose hidden files count. Records without it are compared without those."""
# What Git, editors and the Hub's client keep in a folder changes when nobody has changed the data.
_BOOKKEEPING = re.compile(r"(^|/)\.(git|hg|svn|cache/huggingface)(/|$)|\.sw[a-p]$")
_GLOB_CHARACTER = re.compile(r"[*?\[]")


@dataclass(frozen=True)
class SourceState:
    identity: str
    """A Hub commit, or a hash of the files' names and content."""
    location: str = ""
    """The file or folder, as an absolute path."""
    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    """`size`, `sha256` and `stamp` by path below `location`, which is empty if that is the file itself."""

    def paths(self) -> list[str]:
        return [storage.join(self.location, name) for name in self.files]


def identities(states: Mapping[str, SourceState]) -> dict[str, str]:
    return {label: state.identity for label, state in states.items()}


def states_of(known: Mapping[str, str]) -> dict[str, SourceState]:
    return {label: SourceState(identity) for label, identity in known.items()}


def with_current_labels(by_label: Mapping[str, Any]) -> dict[str, Any]:
    """Earlier releases hid less of a URL in its label."""
    return {redact_url(label): value for label, value in by_label.items()}


class Source(Protocol):
    @property
    def label(self) -> str:
        """The source as the user wrote it, without secrets."""

    def observe(self, known: SourceState | None, pinned: bool) -> SourceState:
        """Its current state, or raises `Unavailable`. A pinned source that has revisions keeps the known one."""


def is_web_url(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def find_files(pattern: str, folder_filter: Callable[[str], bool], with_hidden: bool = False) -> tuple[str, list[str]]:
    """Resolve a file, folder or glob to a location and the names below it.

    Hidden files count if the pattern names them, and in a folder `with_hidden`.
    """
    location = storage.absolute(pattern)
    is_url = is_web_url(location)
    if not is_url and storage.is_folder(location):
        names = storage.list_files(location, follow_links=True)
        wanted = [name for name in names if not is_hidden(name) or (with_hidden and _is_hidden_data(location, name))]
        return location, list(filter(folder_filter, wanted))
    if storage.exists(location):
        return location, [""]
    parts = pattern.split("/")
    first_glob = next((index for index, part in enumerate(parts) if _is_glob(part, parts[: index + 1])), None)
    if is_url or first_glob is None:
        return location, []
    location, glob = storage.absolute("/".join([*parts[:first_glob], ""]) or "."), "/".join(parts[first_glob:])
    names = storage.list_files(location, max_depth=None if "**" in glob else glob.count("/") + 1, follow_links=True)
    return location, [name for name in matching(names, glob) if is_hidden(glob) or not is_hidden(name)]


def is_bookkeeping(name: str) -> bool:
    return is_junk_file(name) or _BOOKKEEPING.search(name) is not None


def counts_hidden(identity: str) -> bool:
    return identity.endswith(_WITH_HIDDEN)


def _is_hidden_data(folder: str, name: str) -> bool:
    is_file = not storage.is_local(folder) or os.path.isfile(storage.join(folder, name))
    return is_file and not is_bookkeeping(name)


def _is_glob(part: str, path: list[str]) -> bool:
    return _GLOB_CHARACTER.search(part) is not None and not storage.is_folder(storage.absolute("/".join(path)))


@dataclass(frozen=True)
class FileSource:
    """A file, folder or glob, local or at an fsspec URL."""

    pattern: str
    folder_filter: Callable[[str], bool] = lambda name: True
    wanted: str = "files"
    role: str = ""
    """Tells this source from another that a step reads at the same path."""
    hint: str = ""
    with_hidden: bool = False
    """Whether a folder's hidden files count: a step of the user's gets the whole folder, and may read any."""

    @property
    def label(self) -> str:
        return redact_url(self.pattern) + (f" ({self.role})" if self.role else "")

    def counts_hidden(self, known: SourceState | None) -> bool:
        return self.with_hidden and not (known and known.identity and not counts_hidden(known.identity))

    def find(self) -> tuple[str, list[str]]:
        return find_files(self.pattern, self.folder_filter, self.with_hidden)

    def listing_key(self, known: SourceState | None) -> object:
        """Equal for two known states if `observe` lists the same files with either."""
        return self.counts_hidden(known)

    def observe(self, known: SourceState | None, pinned: bool, hashes: FileHashes | None = None) -> SourceState:
        try:
            location, names = find_files(self.pattern, self.folder_filter, self.counts_hidden(known))
            if not names:
                raise Unavailable(f"{self._explain_nothing(location)}. {self.hint}".strip())
            state = observe_files(location, names, known, hashes)
            is_marked = self.counts_hidden(known) and names != [""]
            return dataclasses.replace(state, identity=state.identity + _WITH_HIDDEN) if is_marked else state
        except OSError as error:
            # An unreachable store says nothing of its content. A local file that cannot be read has changed.
            failure = MarinError if storage.is_local(self.pattern) else Unavailable
            raise failure(redact_url(f"cannot read {self.pattern}: {error}")) from error

    def last_change(self) -> float:
        """When one of its files was last written, added or, on a local disk, removed. This hashes nothing."""
        if is_web_url(self.pattern):
            return 0
        location, names = self.find()
        paths = [storage.join(location, name) for name in names]
        if not storage.is_local(location):
            return max((storage.request(path, "modified").timestamp() for path in paths), default=0)
        # A folder's own time also moves for files that are none of ours, so only a folder that was named counts.
        if location == storage.absolute(self.pattern) and names != [""]:
            paths += {os.path.dirname(path) for path in paths}
        return max((os.stat(path).st_ctime for path in paths if os.path.exists(path)), default=0)

    def _explain_nothing(self, location: str) -> str:
        if location == storage.absolute(self.pattern) and storage.is_folder(location):
            return f"the folder {self.label} holds no {self.wanted}"
        is_relative = storage.is_local(self.pattern) and not self.pattern.startswith(("/", "~", "file:"))
        return f"{self.label} matches no file" + (f" (looking from {os.getcwd()})" if is_relative else "")


def observe_files(
    location: str, names: list[str], known: SourceState | None, hashes: FileHashes | None = None
) -> SourceState:
    """A file is read only if neither `known` nor `hashes` has it with the stamp that it has now."""
    before = known.files if known and known.location == location else {}
    with ThreadPoolExecutor() as pool:
        now = dict(zip(names, pool.map(stamp, [storage.join(location, name) for name in names]), strict=True))
    changed = {n: file for n, file in now.items() if not file.content or file.content != before.get(n, {}).get("stamp")}
    new = (hashes or FileHashes()).of(location, changed) if changed else {}
    files = {
        name: {"size": file.size, "sha256": new[name], "stamp": file.content} if name in new else before[name]
        for name, file in now.items()
    }
    return SourceState(storage.hash_json({name: file["sha256"] for name, file in files.items()}), location, files)


def describe_change(label: str, before: SourceState, after: SourceState) -> str:
    (own, _, named), (own_now, _, named_now) = (state.identity.partition(RESTS_ON) for state in (before, after))
    if own == own_now and "@" in named and "@" in named_now:
        return f"source {label}: its base {named} -> {named_now}"
    if not after.files:
        return f"source {label}: commit {before.identity[:12]} -> {after.identity[:12]}"
    changes = []
    for name in sorted({*before.files, *after.files}) if before.files else ():
        old, new = before.files.get(name), after.files.get(name)
        if old is None or new is None or old["sha256"] != new["sha256"]:
            verb = "was added" if old is None else "was removed" if new is None else "changed"
            changes.append(f"{name or posixpath.basename(label)} {verb}")
    return f"source {label}: {shorten_list(changes) or 'its content changed'}"
