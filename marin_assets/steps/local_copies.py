"""Local copies of a step's folders, so that code written for a disk works on a bucket too."""

import contextlib
import os
import re
import tempfile
from collections.abc import Callable, Iterator

from marin_assets import storage
from marin_assets.artifacts.graph.pointers import Pointer, as_path
from marin_assets.artifacts.graph.recipe import Job
from marin_assets.artifacts.store.folder import PRIVATE
from marin_assets.artifacts.store.output_files import close_files_under, require_regular_file
from marin_assets.globs import is_junk_file

_UNFINISHED = ".marin-upload"


@contextlib.contextmanager
def local_inputs(job: Job) -> Iterator[Callable[[Pointer], str]]:
    """Gives `job.path`, except that what is in a bucket is first copied to this machine."""
    with contextlib.ExitStack() as stack:
        copies: dict[str, str] = {}

        def local_path(pointer: Pointer) -> str:
            root, relative = job.path(as_path(pointer).artifact), as_path(pointer).relative
            if storage.is_local(root):
                return job.path(pointer)
            if root not in copies:
                copies[root] = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), os.path.basename(root))
            start = re.split(r"[*?\[]", relative)[0]
            names = [name for name in storage.list_files(root) if name.split("/")[0] != PRIVATE] or [""]
            wanted = [n for n in names if n.startswith(start) and not os.path.exists(storage.join(copies[root], n))]
            storage.copy_files(root, copies[root], wanted if storage.exists(root) else [])
            return storage.join(copies[root], relative)

        yield local_path


@contextlib.contextmanager
def local_output(job: Job, resume: bool) -> Iterator[str]:
    """A folder that becomes `job.output`. With `resume`, it does so after a failure too."""
    if storage.is_local(job.output):
        yield job.output
        return
    with tempfile.TemporaryDirectory() as folder:
        if _UNFINISHED not in (earlier := storage.list_files(job.output)):
            storage.copy_files(job.output, folder, earlier)
        try:
            yield folder
        except BaseException:
            if resume:
                _upload(folder, job.output)
            raise
        _upload(folder, job.output)


def _upload(folder: str, target: str) -> None:
    close_files_under(folder)
    names = [name for name in storage.list_files(folder) if not is_junk_file(name)]
    for name in names:
        require_regular_file(folder, name)
    # Half of an upload is no state that the step ever left, so it is marked until it is whole.
    storage.write_bytes(storage.join(target, _UNFINISHED), b"")
    storage.copy_files(folder, target, names)
    for name in sorted(set(storage.list_files(target)) - set(names), key=_UNFINISHED.__eq__):
        storage.remove_file(storage.join(target, name))
