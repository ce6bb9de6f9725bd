"""What `sample`, `chat` and `serve` share: finding the model that an argument names, and the sampling options."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import click

from marin_assets import storage
from marin_assets.artifacts.store.record import RECORD_FILE
from marin_assets.cli.output import built_record
from marin_assets.errors import MarinError
from marin_assets.inference.model_files import HF_FOLDER, ModelFiles
from marin_assets.lm.config.models import CustomModel
from marin_assets.lm.devices import cache_compilations, keep_freed_memory
from marin_assets.lm.hf.config import CUSTOM_TYPE
from marin_assets.orchestration.display import printable
from marin_assets.orchestration.loaders.lookup import of_folder
from marin_assets.orchestration.loaders.models import names_hub_model, recorded_model
from marin_assets.orchestration.settings import open_store
from marin_assets.steps.sources.model import open_folder, open_on_hub

precision_option = click.option(
    "--precision", type=click.Choice(["f32", "bf16"]), default="f32", show_default=True, help="Of the computation."
)


def sampling_options(max_tokens: int) -> Callable[[Any], Any]:
    """The fields of `SamplingSettings`."""
    options = [
        click.option(
            "--max-tokens",
            type=click.IntRange(1),
            default=max_tokens,
            show_default=True,
            help="The most tokens to write.",
        ),
        click.option(
            "--temperature", type=click.FloatRange(0, 100), default=0.8, show_default=True, help="0 is greedy."
        ),
        click.option(
            "--top-p", type=float, default=1.0, show_default=True, help="Draw from this share of the probability."
        ),
        click.option("--stop", multiple=True, help="End before this text. It may be repeated."),
        click.option("--seed", type=click.IntRange(0), default=0, show_default=True, help="Seeds the random draws."),
    ]

    def add(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return add


def prepare_jax() -> None:
    """As a worker does. This comes before `find_model`, since a user's model may start JAX when it is imported."""
    keep_freed_memory()
    cache_compilations()


def warn_of_unapplied_rules(files: ModelFiles, *, is_sampling: bool) -> None:
    for warning in files.generation_warnings(is_sampling=is_sampling):
        click.echo(printable(f"warning: {warning}"), err=True)


def valid_text(text: str) -> str:
    """Bytes that a terminal sent in another encoding become question marks."""
    return text.encode(errors="replace").decode()


def find_model(text: str) -> tuple[ModelFiles, CustomModel | None, int | None]:
    """Its files and, for a model of the user's own, its code and the length that it takes."""
    store, name = open_store(), text.rstrip("/").removesuffix(f"/{HF_FOLDER}")
    path = storage.absolute(name)
    if storage.exists(path) and not (path.startswith(store.prefix + "/") and storage.locate(path, RECORD_FILE)):
        return open_folder(path, text), None, None
    if names_hub_model(text, store):
        return open_on_hub(text), None, None
    folder, record = built_record(store, name)
    if record.kind != "checkpoint":
        raise MarinError(f"{folder} is not a checkpoint. `marin-assets ls` lists what there is.")
    artifact = of_folder(folder, store)
    files = ModelFiles.in_folder(artifact.root, str(artifact))
    if files.config().get("model_type") != CUSTOM_TYPE:
        return files, None, None
    with contextlib.redirect_stdout(sys.stderr):
        architecture, seq_len, surroundings = recorded_model(artifact, store)
    click.get_current_context().with_resource(surroundings())
    return files, architecture, seq_len
