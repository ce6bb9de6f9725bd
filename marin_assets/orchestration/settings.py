"""The environment of a run: `.env`, the compute setting, and Dagster's home."""

import contextlib
import gc
import os
import shutil
import uuid
from collections.abc import Iterator

import dotenv

from marin_assets.artifacts.store import Store
from marin_assets.compute.config_file import find_config
from marin_assets.compute.placement import Compute
from marin_assets.compute.variables import load_variables


def load_dotenv() -> None:
    """Keys in `.env` never override a set variable."""
    if os.path.isfile(".env"):
        dotenv.load_dotenv(".env", encoding="utf-8-sig")


def open_settings() -> tuple[Store, Compute]:
    """The store and the compute that the environment and `.marin.yaml` name."""
    load_dotenv()
    compute = Compute.from_environment(find_config())
    load_variables(compute.env)
    return Store.from_environment(compute.cluster.prefix_in(compute.region)), compute


def open_store() -> Store:
    return open_settings()[0]


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Loading Dagster makes a great many objects that all stay, and looking for garbage among them is slow."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def dagster_home() -> str:
    """`DAGSTER_HOME`, or else `.dagster/` here. A home without settings gets ours."""
    home = os.path.abspath(os.path.expanduser(os.environ.get("DAGSTER_HOME") or ".dagster"))
    os.makedirs(home, exist_ok=True)
    settings = os.path.join(home, "dagster.yaml")
    if not os.path.exists(settings):
        partial = f"{settings}.{uuid.uuid4().hex}"
        shutil.copyfile(os.path.join(os.path.dirname(__file__), "dagster.yaml"), partial)
        os.replace(partial, settings)
    return home
