"""Bad records that the user allowed a step to pass over. They are kept, as JSON Lines."""

import contextlib
import functools
import json
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import IO, Any

from marin_assets import storage
from marin_assets.data.readers import BadRecord, read_documents
from marin_assets.data.reading import Reading

SKIPPED_FOLDER = "skipped"


@contextlib.contextmanager
def setting_aside(folder: str, task: str) -> Iterator[Callable[[str, BadRecord], None]]:
    """Gives a function of a file's name and a record. The task's file appears at the end, if there was any."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def output() -> IO[bytes]:
            return stack.enter_context(storage.create(storage.join(folder, SKIPPED_FOLDER, f"{task}.jsonl")))

        def set_aside(name: str, record: BadRecord) -> None:
            output().write(json.dumps({"file": name, **record._asdict()}).encode() + b"\n")

        yield set_aside


def read_texts(files: Mapping[str, str], reading: Reading, folder: str, task: str) -> Generator[str]:
    """The documents of files, which map paths to names."""
    with setting_aside(folder, task) as set_aside:
        for path, name in files.items():
            yield from read_documents(path, reading, functools.partial(set_aside, name))


def skipped_records(folder: str) -> Iterator[dict[str, Any]]:
    for name in storage.list_files(storage.join(folder, SKIPPED_FOLDER)):
        with storage.open_file(storage.join(folder, SKIPPED_FOLDER, name)) as file:
            yield from map(json.loads, file)
