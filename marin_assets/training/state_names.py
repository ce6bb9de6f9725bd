"""Where a run's saved states lie, and which of those that it should keep are missing. This imports no JAX."""

import re
from collections.abc import Collection, Iterable

from marin_assets.errors import shorten_list

STATE_FOLDER = "state"
BUCKET_PREFIX = "step-"
_STATE_FILE = re.compile(rf"{STATE_FOLDER}/(?:{BUCKET_PREFIX})?([0-9]+)/")


def steps_with_states(files: Iterable[str]) -> set[int]:
    """From the names of a checkpoint's files, in either format."""
    return {int(match[1]) for name in files if (match := _STATE_FILE.match(name))}


def describe_missing_states(keep_every: int | None, reached: int, saved: Collection[int]) -> str | None:
    """Which states `keep_every` asks for, up to the step `reached`, that were not kept."""
    missing = (
        [str(step) for step in range(keep_every, reached + 1, keep_every) if step not in saved] if keep_every else []
    )
    if not missing:
        return None
    which = (
        f"state of step {missing[0]} does" if len(missing) == 1 else f"states of steps {shorten_list(missing, 6)} do"
    )
    return (
        f"keep_checkpoint_every={keep_every}, but the {which} not exist: the run is past that point, and does not go "
        "back. To get every state, train under a new name or version."
    )
