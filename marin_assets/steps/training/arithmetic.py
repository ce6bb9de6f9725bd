"""Whether a run computes with our CPU kernels or with XLA. They round differently, so a run keeps to one of them."""

from collections.abc import Callable

from marin_assets import storage
from marin_assets.training.metrics import ARITHMETIC_FILE
from marin_assets.training.state_names import state_folders

_NAMES = {True: b"cpu kernels\n", False: b"xla\n"}


def began_with_kernels(folder: str, has_parent: bool, log: Callable[[str], None]) -> bool | None:
    """None if the run is free to choose. A branch has a copy of its parent's file. Release 0.1 had XLA and no file."""
    if not storage.exists(path := storage.join(folder, ARITHMETIC_FILE)):
        return False if has_parent or state_folders(storage.list_files(folder)) else None
    found = {name: kernels for kernels, name in _NAMES.items()}.get(storage.read_bytes(path))
    if found is None:
        log(f"warning: {ARITHMETIC_FILE} is damaged, so this run may match an unbroken one only within rounding")
    return found


def note_arithmetic(folder: str, kernels: bool) -> None:
    storage.write_bytes(storage.join(folder, ARITHMETIC_FILE), _NAMES[kernels])
