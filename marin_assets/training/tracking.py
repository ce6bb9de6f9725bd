"""Weights & Biases. It never prompts, and whatever goes wrong with it costs a line of output and not the run."""

import contextlib
import os
import sys
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from marin_assets import storage
from marin_assets.redaction import redacted_start
from marin_assets.training.metrics import has_metrics
from marin_assets.training.offline_runs import WANDB_FOLDER, RunCopy
from marin_assets.training.wandb_login import chosen_server, saved_key

_RUN_FILE = "wandb.json"
_TIMEOUT_SECONDS = 30
_FIRST_CONTACT_SECONDS = 5


@dataclass(frozen=True)
class WandbRun:
    name: str
    config: dict[str, Any]
    run_id: str | None = None
    tags: Sequence[str] = ()


def _has_key() -> bool:
    return bool(os.environ.get("WANDB_API_KEY") or saved_key(chosen_server()))


def _mode() -> str:
    """Online if there is a key, unless `WANDB_MODE` says otherwise."""
    mode = os.environ.get("WANDB_MODE") or ("online" if _has_key() else "disabled")
    if mode == "online" and not _has_key():
        print("W&B has no key (WANDB_API_KEY), so this run is logged offline")
        return "offline"
    return mode


def _within(seconds: float, action: Callable[[], Any]) -> Any:
    """The client retries a dead server for ever, so it gets a thread that can be left behind."""
    outcome: list[Any] = []

    def run() -> None:
        try:
            outcome.append(action())
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    result = outcome[0] if outcome else TimeoutError(f"no answer in {seconds:g} s")
    if isinstance(result, Exception):
        raise result
    return result


class Tracker:
    def __init__(self, run: Any = None, folder: str = "") -> None:
        self._run = run
        self._copy = RunCopy(run.settings.sync_file, folder) if run else None
        if self._copy and run.offline:
            self._copy.keep_current()
        self.url: str | None = run.url if run and not run.offline else None
        # A resumed run repeats the steps since its last save, which W&B has already.
        self.next_step: int = run.step if run else 0

    def log(self, row: dict[str, Any]) -> None:
        if self._run is not None and row["step"] >= self.next_step:
            self._attempt(
                lambda: self._run.log({k: v for k, v in row.items() if k != "step"}, row["step"], commit=True)
            )

    def finish(self, exit_code: int) -> None:
        if self._run is not None:
            self._attempt(lambda: _within(_TIMEOUT_SECONDS, lambda: self._run.finish(exit_code)))
        if self._copy and (self.url is None or self._run is None):
            self._copy.close()
            print(f"W&B: the checkpoint's folder {WANDB_FOLDER}/ has this run, for `wandb sync`")

    def _attempt(self, action: Callable[[], Any]) -> None:
        try:
            action()
        except Exception as error:
            print(f"W&B failed, and training goes on without it: {type(error).__name__}: {error}")
            self._run = None


def _check_reachable(server: str) -> None:
    """Without a route to the server, the client would hold the chips for its whole timeout."""
    import httpx2

    def ask() -> None:
        try:
            httpx2.head(server, timeout=_FIRST_CONTACT_SECONDS)  # It carries no key, and any answer will do.
        except httpx2.ConnectError as error:
            if "CERTIFICATE_VERIFY_FAILED" not in str(error):  # The client may trust other authorities.
                raise

    _within(_FIRST_CONTACT_SECONDS, ask)


@contextlib.contextmanager
def _without_arguments() -> Iterator[None]:
    """The client records the command line, where `-e` may have given a secret."""
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        yield
    finally:
        sys.argv = arguments


def _start(run: WandbRun, mode: str, run_id: str, totals: dict[str, Any]) -> Any:
    import wandb

    if mode == "online":
        _check_reachable(chosen_server() or wandb.Settings().base_url)
    timeout = float(os.environ.get("WANDB_INIT_TIMEOUT") or _TIMEOUT_SECONDS)
    options: dict[str, Any] = {
        "project": os.environ.get("WANDB_PROJECT") or "marin",
        "name": run.name,
        "id": run_id,
        "resume": "allow" if mode == "online" else None,
        "mode": mode,
        "tags": list(run.tags) or None,
        "config": run.config | totals,
        "reinit": "create_new",
        "settings": wandb.Settings(silent=True, console="off", init_timeout=timeout),
    }
    try:
        with _without_arguments():
            return _within(timeout + _TIMEOUT_SECONDS / 2, lambda: wandb.init(**options))
    except Exception:
        # Otherwise the client holds on to the id, and refuses to log under it offline.
        with contextlib.suppress(Exception):
            _within(_TIMEOUT_SECONDS, wandb.teardown)
        raise


def _run_id(folder: str) -> str:
    """A random id is nobody else's. It is kept with the training state, so a resumed run goes on under it."""
    path = storage.join(folder, _RUN_FILE)
    if not storage.exists(path):
        storage.write_json(path, {"id": uuid.uuid4().hex[:16]})
    return storage.read_json(path)["id"]


@contextlib.contextmanager
def track(run: WandbRun | None, folder: str, totals: dict[str, Any]) -> Iterator[Tracker]:
    tracker, mode = Tracker(), _mode() if run else "disabled"
    for attempt in {"disabled": [], "online": ["online", "offline"]}.get(mode, [mode]):
        assert run is not None
        try:
            tracker = Tracker(_start(run, attempt, run.run_id or _run_id(folder), totals), folder)
        except Exception as error:
            cause = redacted_start(str(error).strip(), 200).partition("\n")[0]
            print(f"W&B did not start {attempt} ({cause}); {'trying offline' if attempt == 'online' else 'going on'}")
            continue
        if tracker.next_step > 1 and not has_metrics(folder):
            print(
                f"warning: W&B keeps the {tracker.next_step - 1} steps that it has under this run_id. Give a new one."
            )
        print(f"W&B: {tracker.url or 'offline'}")
        break
    exit_code = 1
    try:
        yield tracker
        exit_code = 0
    finally:
        tracker.finish(exit_code)
