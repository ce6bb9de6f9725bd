"""What a branch copies from its parent's folder before it starts. From then on it is a run that resumes."""

import posixpath
from collections.abc import Callable, Collection
from dataclasses import dataclass

import jax

from marin_assets import storage, visuals
from marin_assets.errors import MarinError
from marin_assets.training.bucket_states import BucketStates
from marin_assets.training.metrics import (
    ARITHMETIC_FILE,
    EVALUATION_PREFIXES,
    METRICS_FILE,
    REFERENCE_FOLDER,
    History,
    Row,
    metrics_line,
    read_intact_metrics,
    samples_file,
)
from marin_assets.training.origin import ORIGIN_FILE, Origin, outcomes
from marin_assets.training.processes import wait_for_all
from marin_assets.training.state_checksums import SUFFIX, read_checksums
from marin_assets.training.state_names import BUCKET_PREFIX, HISTORY_FILE, KEPT_FILE, STATE_FOLDER, state_folders


@dataclass(frozen=True)
class Parent:
    folder: str | None
    """Without one, the branch trains its whole past again."""
    step: int
    precision: str
    has_same_scores: bool
    """Whether it is known to have been evaluated like the branch. Release 0.1's states do not say so themselves."""


def inherit(parent: Parent, folder: str, log: Callable[[str], None]) -> Origin:
    """Every process must call this."""
    if jax.process_index() == 0:
        files = storage.list_files(parent.folder) if parent.folder else {}
        rows = read_intact_metrics(parent.folder) if parent.folder else []
        if not _can_go_on(parent, files, rows, folder, log):
            storage.remove(storage.join(folder, ORIGIN_FILE))
            for name in storage.children(folder):
                storage.remove(storage.join(folder, name))
            (_copy(parent.folder, parent, files, rows, folder, log) if parent.folder else Origin()).save(folder)
    wait_for_all("copy the parent's state")
    origin = Origin.read(folder)
    assert origin is not None
    return origin


def _can_go_on(
    parent: Parent, files: Collection[str], rows: list[Row], folder: str, log: Callable[[str], None]
) -> bool:
    """Whether what an earlier attempt left is still of this parent, and further along than the parent's states."""
    reached = max(state_folders(storage.list_files(folder)), default=0)
    own, origin = read_intact_metrics(folder)[: parent.step], Origin.read(folder)
    if origin is None and reached > parent.step == len(own):
        log(f"warning: {ORIGIN_FILE} is damaged, so which of its parent's states it began with is no longer known")
        (origin := _origin(parent, rows, 0, None, [])).save(folder)
    if origin is None:
        return False
    if any(origin.is_contradicted_by(rows, known) for known in (origin.expected, own[origin.state_step :])):
        log("warning: the parent has been trained again and went another way, so this starts anew")
        return False
    return reached >= max([origin.state_step, *_usable_states(files, parent.step, folder)])


def _usable_states(files: Collection[str], step: int, folder: str) -> dict[int, str]:
    """The newest first. Orbax's states cannot be read from a bucket."""
    states = sorted(state_folders(files).items(), reverse=True)
    return {n: path for n, path in states if n <= step and (storage.is_local(folder) or BUCKET_PREFIX in path)}


def _copy(
    source: str, parent: Parent, files: Collection[str], rows: list[Row], folder: str, log: Callable[[str], None]
) -> Origin:
    start, digest = 0, None
    for number, path in _usable_states(files, parent.step, folder).items():
        if digest := _copy_state(source, folder, path, number, files, len(rows)):
            start = number
            break
        log(f"warning: the parent's state of step {number} is damaged or incomplete, so it is not used")
        storage.remove(storage.join(folder, path))
    samples = {samples_file("", number).lstrip("/") for number in range(1, start + 1)}
    others = [name for name in files if name in samples or name.startswith((f"{REFERENCE_FOLDER}/", ARITHMETIC_FILE))]
    storage.copy_files(source, folder, others)
    if not storage.exists(source):
        raise MarinError("its parent was resumed, finished or deleted while its state was being copied. Run again.")
    history = _history(folder, start, rows, parent.has_same_scores)
    storage.write_bytes(storage.join(folder, METRICS_FILE), history.lines)
    return _origin(parent, rows, start, digest, history.rows)


def _origin(parent: Parent, rows: list[Row], start: int, digest: str | None, history: list[Row]) -> Origin:
    return Origin(
        state_step=start,
        state_sha256=digest,
        history_sha256=storage.hash_json(outcomes(history)),
        expected=outcomes(rows[start : parent.step]),
        precision=parent.precision,
        parent_curve=visuals.downsample([(row["step"], row["loss"]) for row in rows]),
    )


def _copy_state(parent: str, folder: str, path: str, step: int, files: Collection[str], lines: int) -> str | None:
    """The hash of the copy, or None if it is not intact. A parent that is training may delete it at any moment."""
    inside = (name.removeprefix(f"{path}/") for name in files if name.startswith(f"{path}/"))
    names = {name for name in inside if name != KEPT_FILE and not posixpath.basename(name).startswith(".")}
    copy = storage.join(folder, path)
    try:
        storage.copy_files(storage.join(parent, path), copy, names)
    except FileNotFoundError:
        return None
    contents = sorted(name for name in names if not name.endswith(SUFFIX))
    hashes = storage.in_parallel(copy, lambda name: storage.hash_once(storage.join(copy, name)), contents)
    found = dict(zip(contents, hashes, strict=True))
    is_of_0_1 = HISTORY_FILE not in names and len(contents) == len(names)
    is_intact = lines >= step if is_of_0_1 else read_checksums(copy, names, {KEPT_FILE}) == found
    is_whole = BUCKET_PREFIX not in path or BucketStates(storage.join(folder, STATE_FOLDER)).is_whole(step)
    return storage.hash_json(found) if is_intact and is_whole else None


def _history(folder: str, step: int, rows: list[Row], same_scores: bool) -> History:
    """The state's own copy, if it has one."""
    path = state_folders(storage.list_files(folder)).get(step)
    if packed := path and storage.locate(storage.join(folder, path), HISTORY_FILE):
        return History.unpack(storage.read_bytes(packed))
    unwanted = () if same_scores else EVALUATION_PREFIXES
    kept = ({name: value for name, value in row.items() if not name.startswith(unwanted)} for row in rows[:step])
    return History(b"".join(map(metrics_line, kept)), None)
