"""A job's folder in the bucket, through which a coordinator and its hosts talk.

Both sides can reach the store, so no network path between them is needed, and every back end works alike.

    bundle.tar.gz                    the request and the code
    command                          run, stop or kill; a job whose command is gone has been superseded
    hosts/<rank>                     each host's address, once it is ready to start
    messages/<rank>-<boot>-<number>  output and, at last, the exit status; an empty one is a heartbeat
    <rank>.json                      the worker's result
"""

import dataclasses
from dataclasses import dataclass
from typing import Literal

from marin_assets import storage

Command = Literal["run", "stop", "kill"]


@dataclass(frozen=True, kw_only=True)
class Message:
    rank: int
    boot: str
    """Tells a host from the same one after a restart."""
    number: int
    lines: list[str]
    status: int | None = None


@dataclass(frozen=True)
class Mailbox:
    folder: str

    @property
    def bundle(self) -> str:
        return storage.join(self.folder, "bundle.tar.gz")

    def command(self) -> str | None:
        try:
            return storage.read_bytes(storage.join(self.folder, "command")).decode()
        except FileNotFoundError:
            return None

    def set_command(self, command: Command) -> None:
        storage.write_bytes(storage.join(self.folder, "command"), command.encode())

    def check_in(self, rank: int, address: str) -> None:
        storage.write_bytes(storage.join(self.folder, "hosts", str(rank)), address.encode())

    def count_checked_in(self) -> int:
        return len(storage.children(storage.join(self.folder, "hosts")))

    def addresses(self, ranks: list[int]) -> list[str]:
        paths = [storage.join(self.folder, "hosts", str(rank)) for rank in ranks]
        return [content.decode() for content in storage.in_parallel(self.folder, storage.read_bytes, paths)]

    def post(self, message: Message) -> None:
        name = f"{message.rank}-{message.boot}-{message.number:09d}"
        storage.write_json(storage.join(self.folder, "messages", name), dataclasses.asdict(message))

    def collect(self) -> list[Message]:
        """Take the messages out, each host's in order. One whose upload was tried twice can come twice."""
        folder = storage.join(self.folder, "messages")
        paths = [storage.join(folder, name) for name in storage.list_files(folder)]
        messages = [Message(**content) for content in storage.in_parallel(folder, storage.read_json, paths)]
        storage.in_parallel(folder, storage.remove_file, paths)
        return messages
