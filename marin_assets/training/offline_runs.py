"""Keeping a W&B run that the server lacks with its checkpoint, since a worker's own disk may go away with the job."""

import os
import threading

from marin_assets import storage
from marin_assets.storage.growing import flush_interval

WANDB_FOLDER = "wandb"
_MIN_SECONDS = 60


class RunCopy:
    """A copy in `{folder}/wandb/` of the folder that the client writes, as `wandb sync` needs it."""

    def __init__(self, sync_file: str, folder: str) -> None:
        self._source, self._log = os.path.split(sync_file)
        self.path = storage.join(folder, WANDB_FOLDER, os.path.basename(self._source))
        self._sizes: dict[str, int] = {}
        self._lock, self._closed = threading.Lock(), threading.Event()

    def keep_current(self) -> None:
        """Until `close`, so that a worker that is killed loses only its last minutes."""

        def copy_at_intervals() -> None:
            while not self._closed.wait(max(_MIN_SECONDS, flush_interval(sum(self._sizes.values())))):
                with self._lock:
                    if not self._closed.is_set():
                        self._copy()

        threading.Thread(target=copy_at_intervals, daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            self._copy()

    def _copy(self) -> None:
        try:
            for name, size in storage.list_files(self._source).items():
                if (name == self._log or name.startswith("files/")) and self._sizes.get(name) != size:
                    # Read first: an upload fails if its file grows meanwhile.
                    content = storage.read_bytes(storage.join(self._source, name))
                    # A temporary file stays until its successor is whole, and one in place would not.
                    storage.write_bytes(storage.join(self.path, name), content, is_temporary=not self._closed.is_set())
                    self._sizes[name] = size
        except OSError as error:
            print(f"warning: the W&B run could not be stored: {error}")
