"""A Hugging Face Hub client: commits, listings and file content, with retries and errors that say what to do."""

import contextlib
import io
import math
import sys
import time
import urllib.parse
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import httpx2
import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import REGEX_COMMIT_HASH, repo_folder_name
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, paginate

from marin_assets import storage
from marin_assets.errors import MarinError, Unavailable, Unreachable
from marin_assets.retries import RETRYABLE_STATUSES, rate_limit_seconds, retrying

Result = TypeVar("Result")

_TIMEOUT = httpx2.Timeout(60, connect=4)
_FIRST_CONTACT_SECONDS = 4
_RATE_LIMIT_WINDOWS = 6


def within_rate_limit(call: Callable[[], Result]) -> Result:
    """Call it again whenever the Hub's rate limit has started anew. Others on this address may use it up first."""

    def wait(seconds: float) -> None:
        message = f"the Hub's rate limit is used up, so waiting {seconds:.0f} s. With HF_TOKEN it is higher."
        print(message, file=sys.__stderr__, flush=True)  # Tasks are loaded with the usual streams silenced.
        time.sleep(seconds)

    return retrying(lambda error: rate_limit_seconds(error) > 0, attempts=_RATE_LIMIT_WINDOWS, sleep=wait)(call)


def _is_retryable(error: Exception) -> bool:
    if rate_limit_seconds(error):
        return False
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code in RETRYABLE_STATUSES
    # A listing that was cut off fails to parse, and the client reports a download of the wrong size as an OSError.
    return isinstance(error, httpx2.TransportError | ValueError) or "Consistency check failed" in str(error)


@dataclass(frozen=True)
class HubFile:
    name: str
    size: int
    sha256: str | None


@dataclass(frozen=True)
class Repository:
    id: str
    type: Literal["dataset", "model"]
    revision: str | None = None

    def _explain(self, error: Exception, what: str) -> MarinError:
        start = f"could not fetch {what} {self.type} {self.id} from {constants.ENDPOINT}"
        local = f"For a local folder, write ./{self.id}."
        if isinstance(error, errors.GatedRepoError):
            return Unavailable(f"{start}: it is gated. Accept its terms on the Hub, and set HF_TOKEN.")
        if isinstance(error, errors.RevisionNotFoundError):
            return Unavailable(f"{start}: it has no revision {self.revision!r}.")
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            return Unavailable(f"{start}: it does not exist, or it is private and HF_TOKEN does not open it. {local}")
        if isinstance(error, errors.OfflineModeIsEnabled):
            return Unreachable(f"{start}: HF_HUB_OFFLINE is set. Unset it. {local}")
        if rate_limit_seconds(error):
            return Unreachable(f"{start}: its rate limit stays used up. Set HF_TOKEN for a higher one, or run later.")
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        return Unreachable(f"{start}: {cause}. Check the network and HF_ENDPOINT, then run again. {local}")

    def _retry(self, what: str, call: Callable[[], Result], attempts: int = 6, seconds: float = math.inf) -> Result:
        try:
            return within_rate_limit(lambda: retrying(_is_retryable, attempts=attempts, seconds=seconds)(call))
        except (httpx2.HTTPError, errors.HfHubHTTPError, errors.OfflineModeIsEnabled, ValueError, OSError) as error:
            if isinstance(error, OSError) and error.errno is not None:
                raise  # The local disk failed, and not the Hub.
            raise self._explain(error, what) from error

    def info(self) -> Any:
        """The commit and the card. This is the first request, so it fails within seconds if nothing answers."""
        api = huggingface_hub.HfApi()
        return self._retry(
            "the",
            lambda: api.repo_info(self.id, repo_type=self.type, revision=self.revision, timeout=_FIRST_CONTACT_SECONDS),
            attempts=2,
            seconds=_FIRST_CONTACT_SECONDS + 2,  # A longer Retry-After is not waited for.
        )

    def files(self) -> list[HubFile]:
        revision = urllib.parse.quote(self.revision or "main", safe="")
        url = f"{constants.ENDPOINT}/api/{self.type}s/{self.id}/tree/{revision}"
        # `HfApi.list_repo_tree` makes the same requests, but would wait for ever on a stalled connection.
        entries = self._retry(
            "the file list of the",
            lambda: list(paginate(url, {"recursive": True, "expand": False}, build_hf_headers(), _TIMEOUT.read)),
            attempts=3,
        )
        files = [HubFile(e["path"], e["size"], (e.get("lfs") or {}).get("oid")) for e in entries if e["type"] == "file"]
        for file in files:
            if file.name.startswith("/") or ".." in file.name.split("/"):
                raise MarinError(f"{self.id} lists a file outside itself: {file.name}")
        return sorted(files, key=lambda file: file.name)

    def cached_file(self, name: str) -> str | None:
        """The path of a file in the Hub client's own cache, fetched if need be. None if the repository lacks it."""

        def fetch() -> str | None:
            try:
                return huggingface_hub.hf_hub_download(self.id, name, repo_type=self.type, revision=self.revision)
            except errors.RemoteEntryNotFoundError:
                return None
            except errors.LocalEntryNotFoundError as error:
                # A mirror may answer with a bare 404, which the client takes for a failed connection.
                if isinstance(error.__cause__, errors.HfHubHTTPError) and error.__cause__.response.status_code == 404:
                    return None
                raise

        # The client notes which files a commit lacks, and yet asks for them again.
        if known := self._in_cache(name):
            return known if isinstance(known, str) else None
        return self._retry(f"{name} of the", fetch)

    def _in_cache(self, name: str) -> object:
        """The file's path, the client's mark for a file that the commit lacks, or None if it knows nothing of it."""
        if not REGEX_COMMIT_HASH.fullmatch(self.revision or ""):
            return None
        return huggingface_hub.try_to_load_from_cache(self.id, name, revision=self.revision, repo_type=self.type)

    def prefetch(self, name: str) -> str | None:
        """`cached_file`, after which that sends no request for this file of this commit."""
        path = self.cached_file(name)
        if path is None and not self._in_cache(name):
            # A mirror's bare 404 leaves no mark. The mark lasts for ever, so the listing has to agree.
            if name in self.names(self.info()):
                raise Unreachable(f"{constants.ENDPOINT} lists {name} of {self.id}, and does not serve it")
            folder = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=self.id, repo_type=self.type))
            storage.write_bytes(str(folder / ".no_exist" / str(self.revision) / name), b"")
        return path

    def names(self, info: Any) -> list[str]:
        """Of its files. A mirror's `info` may leave them out."""
        return [file.rfilename for file in info.siblings or ()] or [file.name for file in self.files()]

    def stream(self, file: HubFile, start: int, end: int, write: Callable[[bytes], object]) -> None:
        """Pass bytes `start` to `end` of a file to `write`, resuming where a broken transfer stopped."""
        url = huggingface_hub.hf_hub_url(self.id, file.name, repo_type=self.type, revision=self.revision)
        position = start

        def transfer() -> None:
            nonlocal position
            began = position
            try:
                for block in _blocks(url, position, end, file.size):
                    write(block)
                    position += len(block)
            except httpx2.TransportError:
                if position == began:
                    raise
            if position == began:
                raise httpx2.ReadError(f"only {position:,} of its {file.size:,} bytes arrived")

        while position < end:
            self._retry(f"{file.name} of the", transfer)

    def open(self, file: HubFile) -> io.RawIOBase:
        """A seekable file that fetches only what is read."""
        return _RemoteFile(self, file)


def _blocks(url: str, start: int, end: int, size: int) -> Iterator[bytes]:
    headers = {**build_hf_headers(), "Accept-Encoding": "identity"}
    if (start, end) != (0, size):
        headers["Range"] = f"bytes={start}-{end - 1}"
    with get_session().stream("GET", url, headers=headers, timeout=_TIMEOUT) as response:
        if response.status_code == 416:
            return
        if response.is_error:
            response.read()
        hf_raise_for_status(response)
        # A server may ignore the range and send everything.
        position = start if response.status_code == 206 else 0
        for block in response.iter_bytes():
            if position + len(block) > size:
                raise MarinError(f"{url} is longer than the {size:,} bytes that the Hub lists for it")
            yield block[max(start - position, 0) : end - position]
            position += len(block)
            if position >= end and end < size and response.status_code != 206:
                return


class _RemoteFile(io.RawIOBase):
    def __init__(self, repository: Repository, file: HubFile) -> None:
        self._repository, self._file, self._position = repository, file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        with contextlib.closing(io.BytesIO()) as received:
            end = min(self._position + len(buffer), self._file.size)
            self._repository.stream(self._file, self._position, end, received.write)
            count = received.tell()
            buffer[:count] = received.getvalue()
        self._position += count
        return count
