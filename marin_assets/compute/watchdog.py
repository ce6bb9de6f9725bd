"""The deadline for what a training worker says that it is doing.

The worker's supervisor keeps it, because a process that is frozen, or stuck holding the GIL, cannot time itself.
"""

import collections
import os
import threading
import time
from collections.abc import Callable

from marin_assets.fields import reject
from marin_assets.training.activities import Activity

_VARIABLE = "MARIN_HANG_SECONDS"
_SLACK, _REMEMBERED = 10, 100
"""An activity may take so many times as long as the slowest of so many before it."""
_LEAST = {
    Activity.STEP: 1,
    Activity.SAMPLING: 3,
    **dict.fromkeys([Activity.NORMS, Activity.PROFILE, Activity.VALIDATION, Activity.TASKS, Activity.SAVE], 12),
}
_UNKNOWN = 72
"""Like `_LEAST`, a multiple of `hang_seconds`. It is for the other activities, and for the first of any kind."""
_PARTS_OF_A_STEP = (Activity.SAMPLING, Activity.NORMS, Activity.STEP)
_LONGEST_TICK_SECONDS = 2


def hang_seconds() -> int:
    """By default, longer than a bucket's outage is retried."""
    text = os.environ.get(_VARIABLE) or "300"
    if not text.isdecimal():
        reject(_VARIABLE, text, "a whole number of seconds, or 0 for no watchdog")
    return int(text)


class Watchdog:
    def __init__(self, seconds: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._seconds, self._clock, self._lock = seconds, clock, threading.Lock()
        self._durations = {activity: collections.deque[float](maxlen=_REMEMBERED) for activity in _LEAST}
        self._activity, self._step, self._limit = Activity.DONE, 0, 0.0
        self._elapsed, self._last_tick = 0.0, clock()
        self.verdict = ""
        """What hung, once something has."""

    def note(self, activity: Activity, step: int) -> None:
        """The worker has finished what it was doing, and turns to this."""
        with self._lock:
            self._tick()
            if self._activity in self._durations:
                self._durations[self._activity].append(self._elapsed)
            # A step waits for the other processes, which may still be at what came before it.
            has_ended_a_step = self._activity is Activity.STEP and step != self._step
            inherited = self._limit if activity in _PARTS_OF_A_STEP and not has_ended_a_step else 0
            self._activity, self._step, self._elapsed = activity, step, 0.0
            self._limit = max(self._limit_of(activity), inherited)

    def has_expired(self) -> bool:
        """This must be asked several times a second."""
        with self._lock:
            self._tick()
            if self._seconds and self._activity is not Activity.DONE and self._elapsed > self._limit:
                what = "" if self._activity is Activity.STEP else f"the {self._activity} "
                where = f"{'at ' * bool(what)}step {self._step} " if self._step else ""
                self.verdict = f"{what}{where}hung for {self._limit:,.0f} seconds (see {_VARIABLE})"
            return bool(self.verdict)

    def _limit_of(self, activity: Activity) -> float:
        if durations := self._durations.get(activity):
            return max(_LEAST[activity] * self._seconds, _SLACK * max(durations))
        return _UNKNOWN * self._seconds

    def _tick(self) -> None:
        """A long gap means that the supervisor did not run either, as when the machine slept."""
        before, self._last_tick = self._last_tick, self._clock()
        self._elapsed += min(self._last_tick - before, _LONGEST_TICK_SECONDS)
