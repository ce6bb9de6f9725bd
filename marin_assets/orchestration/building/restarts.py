"""How often the build of one artifact is restarted."""

import contextlib
from collections import Counter

from marin_assets import storage
from marin_assets.artifacts.graph.recipe import Recipe
from marin_assets.artifacts.store.attempt import Attempt
from marin_assets.compute.job_request import DeviceFault, OutOfTime, WorkerKilled, WorkerLost
from marin_assets.errors import MarinError
from marin_assets.orchestration.building.attempt import Disturbed
from marin_assets.storage.stamps import stamps
from marin_assets.training.state_names import BUCKET_PREFIX, state_folders

_LOCAL_RESTARTS = 3
_FAULT_RESTARTS = 3


class Restarts:
    """Lost machines, trouble on this machine and device faults each have a budget of their own."""

    def __init__(self, max_restarts: int, recipe: Recipe) -> None:
        self._recipe, self._writes = recipe, dict[str, str]()
        self._max_restarts, self._used, self._newest_state = max_restarts, Counter[str](), 0

    def take(self, loss: MarinError, attempt: Attempt | None) -> str:
        """The reason for the attempt after the one that was lost. Raises if there may be none."""
        if isinstance(loss, OutOfTime):
            return self._take_new_job(loss, attempt)
        kind, limit, used_up = "lost", self._max_restarts, f"max_restarts={self._max_restarts} is used up"
        advice = "Run again." if isinstance(loss, Disturbed) else "Run again to resume."
        if isinstance(loss, WorkerKilled | Disturbed):
            kind, limit, used_up = "local", _LOCAL_RESTARTS, f"it was restarted {_LOCAL_RESTARTS} times"
        elif isinstance(loss, DeviceFault):
            kind, advice = "fault", advice + (f"\nLog: {attempt.log}" if attempt else "")
            if limit >= _FAULT_RESTARTS:
                limit, used_up = _FAULT_RESTARTS, f"{_FAULT_RESTARTS} restarts in a row saved no progress"
            if attempt and self._has_progressed(attempt):
                self._used[kind] = 0
        if self._used[kind] == limit:
            # The runtime's own words may be several sentences, so they get a line to themselves.
            joint = "\nIt is not restarted again: " if kind == "fault" else ", and "
            raise MarinError(f"{loss}{joint}{used_up}. {advice}") from loss
        self._used[kind] += 1
        return f"{loss} (restart {self._used[kind]} of at most {limit})"

    def _take_new_job(self, loss: OutOfTime, attempt: Attempt | None) -> str:
        """One job without progress is forgiven, as it may have done no more than compile."""
        if not self._recipe.resumable:
            raise MarinError(f"{loss}, and the step cannot resume. Raise the cluster's `time_limit`.") from loss
        is_training = bool(self._recipe.costly_files and self._recipe.is_distributed)
        has_progressed = attempt and (self._has_progressed(attempt) if is_training else self._has_written(attempt))
        self._used["time"] = 0 if has_progressed else self._used["time"] + 1
        if self._used["time"] == 2:
            raise MarinError(f"{loss} twice in a row without progress. Raise the cluster's `time_limit`.") from loss
        # Training takes as many jobs as it needs. Other steps may write without getting anywhere.
        return f"{loss}; going on in a new job" if is_training else self.take(WorkerLost(str(loss)), attempt)

    def _has_written(self, attempt: Attempt) -> bool:
        before = self._writes
        with contextlib.suppress(OSError):
            names = [name for name in storage.list_files(attempt.work) if not name.endswith(".partial")]
            self._writes = {name: stamp.write for name, stamp in stamps(attempt.work, names).items()}
        return self._writes != before

    def _has_progressed(self, attempt: Attempt) -> bool:
        before = self._newest_state
        with contextlib.suppress(OSError, ValueError, LookupError):
            folders = state_folders(storage.list_files(attempt.work))
            newer = (step for step in sorted(folders, reverse=True) if step > before)
            self._newest_state = next((step for step in newer if _is_written(attempt.work, folders[step])), before)
        return self._newest_state > before


def _is_written(work: str, folder: str) -> bool:
    """Orbax's states appear whole. One in a bucket's layout is written once each process has added its list."""
    if BUCKET_PREFIX not in folder:
        return True
    lists = [name for name in storage.children(storage.join(work, folder)) if name.endswith(".json")]
    return bool(lists) and len(lists) == storage.read_json(storage.join(work, folder, lists[0]))["processes"]
