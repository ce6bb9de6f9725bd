"""Starting a Dagster run in this process."""

import contextlib
import fcntl
import os
import signal
import threading
from collections.abc import Iterator, Sequence

import dagster as dg

from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.artifacts.store import Store
from marin_assets.compute.placement import Compute
from marin_assets.errors import MarinError
from marin_assets.orchestration.assets.definitions import Outcome, build_assets
from marin_assets.orchestration.assets.results import asset_key
from marin_assets.orchestration.settings import dagster_home, gc_paused

# The console shows the run in a few lines. Dagster's own events still go to its database.
_QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
_INTERRUPTIONS = ("DagsterExecutionInterruptedError", "KeyboardInterrupt")


def execute(targets: Sequence[ArtifactStep], store: Store, compute: Compute, *, retry_failed: bool) -> dict[str, str]:
    """Materialize the targets, and return the path of each artifact that the run reached."""
    outcome = Outcome()
    assets = build_assets(targets, store, compute, retry_failed=retry_failed, outcome=outcome)
    with _open_instance() as instance, _keeping_signal_handlers():
        result = dg.materialize(
            [assets],
            selection=list({asset_key(handle) for handle in targets}),
            instance=instance,
            run_config=_QUIET,
            raise_on_error=False,
        )
    if result.success:
        return outcome.paths
    failures = [event.event_specific_data for event in result.all_events if event.is_failure]
    errors = [error for failure in failures if (error := getattr(failure, "error", None))]
    if not errors or any(error.cls_name in _INTERRUPTIONS for error in errors):
        raise KeyboardInterrupt
    raise MarinError("\n\n".join(outcome.failures or [error.to_string() for error in errors]))


def _open_instance() -> dg.DagsterInstance:
    home = dagster_home()
    # Two runs that start together in a new home would both try to create its tables.
    with open(os.path.join(home, ".setup.lock"), "w") as lock, gc_paused():
        fcntl.flock(lock, fcntl.LOCK_EX)
        return dg.DagsterInstance.from_config(home)


@contextlib.contextmanager
def _keeping_signal_handlers() -> Iterator[None]:
    """Dagster leaves SIGTERM bound to the handler of SIGINT, which is not ours to do to a user's script."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
