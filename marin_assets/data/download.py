"""Copying a Hub repository's files into a folder: whole and resumable, or only their first documents."""

import io
import itertools
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from marin_assets import storage
from marin_assets.data.formats import PROSE_EXTENSIONS, extension_of, format_of, is_data_file, split_compression
from marin_assets.data.hub import HubFile, Repository
from marin_assets.data.readers.decoding import nonblank_lines, peek_text, read_blocks
from marin_assets.data.readers.json_files import is_json_lines
from marin_assets.errors import MarinError

_PARALLEL_FILES = 8
INCOMPLETE, UNCHECKED = ".incomplete", ".unchecked"
"""What ends the name of a file that is being fetched, and of a copy whose hash is not yet known."""
_SAMPLE_READ_BYTES = 1 << 17


def _is_sampled(file: HubFile, sample_count: int | None) -> bool:
    """Files of other formats come whole."""
    is_data = is_data_file(file.name) and extension_of(file.name) not in PROSE_EXTENSIONS
    return sample_count is not None and is_data and format_of(file.name) in ("parquet", "json", "text")


def stored_name(file: HubFile, sample_count: int | None) -> str:
    """A sample of a compressed file is stored uncompressed."""
    return split_compression(file.name)[0] if _is_sampled(file, sample_count) else file.name


def download(
    repository: Repository,
    files: Sequence[HubFile],
    folder: str,
    sample_count: int | None,
    report: Callable[[int, int], None],
    fetch_once: Callable[[str, str, Callable[[], str]], object],
) -> None:
    """Fetch the files that `folder` does not hold yet. `report` gets the bytes done and their total.

    `fetch_once` gets a key for a file's content, its name in `folder`, and a function that fetches it and returns its
    hash. It may put the file there in another way.
    """
    total, done, lock = sum(file.size for file in files), 0, threading.Lock()

    def advance(count: int) -> None:
        nonlocal done
        with lock:
            done += count
            report(done, total)

    def fetch(file: HubFile) -> None:
        target = storage.join(folder, name := stored_name(file, sample_count))
        count, counted = sample_count if _is_sampled(file, sample_count) else None, 0

        def advance_file(more: int) -> None:
            nonlocal counted
            counted += more
            advance(more)

        def from_hub() -> str:
            if count:
                _fetch_sample(repository, file, target, count)
            else:
                _fetch_whole(repository, file, target, advance_file)
            return storage.hash_once(target)

        if not (storage.exists(target) and (count or storage.size(target) == file.size)):
            fetch_once(storage.hash_json([repository.id, repository.revision, file.name, count]), name, from_hub)
        for ending in (INCOMPLETE, UNCHECKED):  # In a bucket, a move that is killed leaves both names.
            storage.remove_file(target + ending)
        advance(file.size - counted)

    pool = ThreadPoolExecutor(_PARALLEL_FILES)
    try:
        list(pool.map(fetch, files))
    finally:
        # The worker is about to exit, and must not wait for gigabytes in flight.
        pool.shutdown(wait=False, cancel_futures=True)


def _fetch_whole(repository: Repository, file: HubFile, target: str, advance: Callable[[int], None]) -> None:
    if not storage.is_local(target):
        # Object stores cannot append, and the file is checked before it is uploaded.
        with tempfile.TemporaryDirectory() as folder:
            _fetch_whole(repository, file, copy := storage.join(folder, "file"), advance)
            storage.copy_file(copy, target)
        return
    partial = target + INCOMPLETE
    for _ in range(2):
        start = storage.size(partial) if storage.exists(partial) else 0
        advance(start)
        with storage.open_file(partial, "ab" if start else "wb") as output:
            repository.stream(file, start, file.size, lambda block: advance(output.write(block)))
        if storage.size(partial) == file.size and file.sha256 in (None, storage.hash_once(partial)):
            storage.move(partial, target)
            return
        advance(-storage.size(partial))
        storage.remove(partial)
    raise MarinError(f"{file.name} of {repository.id} arrived twice with content that is not what the Hub lists")


def _fetch_sample(repository: Repository, file: HubFile, target: str, count: int) -> None:
    shown = f"{repository.id}/{file.name}"
    with repository.open(file) as remote, storage.create(target) as output:
        if format_of(file.name) != "parquet":
            start, pieces = peek_text(read_blocks(io.BufferedReader(remote, _SAMPLE_READ_BYTES), shown))
            if format_of(file.name) == "text" or is_json_lines(start, file.name):
                pieces = (line + "\n" for _, line in itertools.islice(nonblank_lines(pieces), count))
            output.writelines(piece.encode(errors="surrogateescape") for piece in pieces)
            return
        import pyarrow.parquet

        from marin_assets.data.readers.columnar import open_parquet

        with open_parquet(remote, shown) as parquet:
            schema, batches = parquet.schema_arrow, []
            for batch in parquet.iter_batches(min(count, 1000), use_threads=False):
                batches.append(batch.slice(0, count))
                if (count := count - batch.num_rows) <= 0:
                    break
        pyarrow.parquet.write_table(pyarrow.Table.from_batches(batches, schema), output)
