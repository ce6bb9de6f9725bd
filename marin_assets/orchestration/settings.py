"""The environment of a run: `.env`, the compute setting, and Dagster's home."""

import os
import shutil
import uuid

import dotenv

from marin_assets.artifacts.store import Store
from marin_assets.fields import reject


def open_store() -> Store:
    """The store that the environment names. Keys in `.env` are loaded first, and never override a set variable."""
    if os.path.isfile(".env"):
        dotenv.load_dotenv(".env", encoding="utf-8-sig")
    if (compute := os.environ.get("MARIN_COMPUTE") or "local") != "local":
        reject("MARIN_COMPUTE", compute, "'local'")
    return Store.from_environment()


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
