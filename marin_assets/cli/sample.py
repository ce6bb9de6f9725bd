"""`sample`: text from a checkpoint."""

import click

from marin_assets import storage
from marin_assets.artifacts import codec
from marin_assets.artifacts.record import Record, size_faults
from marin_assets.artifacts.sources import abridge
from marin_assets.cli.output import built_record, json_option, print_json
from marin_assets.errors import MarinError
from marin_assets.orchestration.display import printable
from marin_assets.orchestration.settings import open_store
from marin_assets.steps.stored_types import STORED_TYPES
from marin_assets.steps.train import HF_FOLDER


def _find_checkpoint(text: str) -> tuple[str, Record]:
    folder, record = built_record(open_store(), text.rstrip("/").removesuffix(f"/{HF_FOLDER}"))
    if record.kind != "checkpoint":
        raise MarinError(f"{folder} is not a checkpoint. `marin-assets ls` lists what there is.")
    if faults := size_faults(record.files, folder.sizes()):
        raise MarinError(f"{folder} is damaged: {abridge(faults)}. Run `marin-assets verify {folder} --repair`.")
    return storage.join(folder.path, HF_FOLDER), record


@click.command()
@click.argument("checkpoint")
@click.option("--prompt", default="", help="The start of the document. By default the model begins it.")
@click.option("--max-tokens", type=click.IntRange(1), default=100, show_default=True)
@click.option("--temperature", type=click.FloatRange(0, 100), default=0.8, show_default=True, help="0 is greedy.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@json_option
def sample(checkpoint: str, prompt: str, max_tokens: int, temperature: float, seed: int, as_json: bool) -> None:
    """Write text with a checkpoint.

    CHECKPOINT is NAME@VERSION, a path, or a NAME alone for its newest finished version.
    """
    folder, record = _find_checkpoint(checkpoint)
    from marin_assets.steps.training.writer import Writer

    prompt = prompt.encode(errors="replace").decode()
    writer = Writer.load(folder, codec.decode(record.config["model"], STORED_TYPES), record.config["seq_len"])
    text = writer.continue_text(prompt, max_tokens=max_tokens, temperature=temperature, seed=seed)
    if as_json:
        print_json({"prompt": prompt, "text": text})
    else:
        click.echo(printable(prompt + text))
