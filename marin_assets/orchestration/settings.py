"""The environment of a run: `.env`, the compute setting, and Dagster's home."""

import contextlib
import gc
import importlib
import os
import shutil
import uuid
import warnings
from collections.abc import Iterator

import dotenv

from marin_assets.artifacts.store import Store
from marin_assets.compute.config_file import find_config
from marin_assets.compute.placement import Compute
from marin_assets.compute.variables import hide_logins, load_variables
from marin_assets.fields import reject
from marin_assets.orchestration.display import is_in_kernel


def load_dotenv() -> None:
    """Keys in `.env` never override a set variable."""
    if os.path.isfile(".env"):
        dotenv.load_dotenv(".env", encoding="utf-8-sig")


def open_settings(prefix: str | os.PathLike[str] | None = None, cluster: str | None = None) -> tuple[Store, Compute]:
    """The store and the compute that the arguments name, or else the environment and `.marin.yaml`."""
    if not isinstance(prefix, str | os.PathLike | None):
        reject("prefix", prefix, "a folder or a bucket's URL")
    if not isinstance(cluster, str | None):
        reject("cluster", cluster, "the name of a cluster of .marin.yaml")
    load_dotenv()
    if is_in_kernel():
        _import_progress_bars()
    environment = dict(os.environ)
    if cluster and cluster != environment.get("MARIN_CLUSTER"):
        # The back end and the region in the environment are those of another cluster.
        environment |= {"MARIN_CLUSTER": cluster, "MARIN_COMPUTE": "", "MARIN_REGION": ""}
    compute = Compute.from_environment(find_config(), environment)
    load_variables(compute.env)
    if compute.has_backend:
        hide_logins(compute.env)  # Workers will get them, so no record may hold them.
    return Store.from_environment(os.fspath(prefix) if prefix else compute.cluster.prefix_in(compute.region)), compute


def _import_progress_bars() -> None:
    """The Hub's client and `datasets` import this module, which warns in a notebook that has no widgets."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")
        importlib.import_module("tqdm.auto")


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
