"""A training run inside its worker: token caches in, a checkpoint out. This is where data meets JAX."""

import contextlib
import math
import signal
import statistics
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax

from marin_assets import storage
from marin_assets.artifacts.recipe import Job, Progress
from marin_assets.artifacts.reference import Pointer, as_path
from marin_assets.data.batches import TrainingBatches, ValidationBatches
from marin_assets.data.token_cache import TokenStream, read_manifest
from marin_assets.data.tokenizer import Tokenizer
from marin_assets.errors import MarinError
from marin_assets.lm.allocator import keep_freed_memory
from marin_assets.lm.hf import save_hf
from marin_assets.lm.metrics import read_metrics
from marin_assets.lm.model import Llama
from marin_assets.lm.scoring import total_loss
from marin_assets.lm.step import Batch
from marin_assets.lm.trainer import train
from marin_assets.steps.sampling import continue_text

if TYPE_CHECKING:
    from marin_assets.steps.train import TrainLm

_SAMPLE_TOKENS = 64


def run_training(recipe: "TrainLm", job: Job) -> dict[str, Any]:
    keep_freed_memory()
    tokenizer = _shared_tokenizer([*recipe.datasets, *(recipe.validation or ())], job)
    streams = [TokenStream(job.path(cache), "train") for cache in recipe.datasets]
    for (cache, weight), stream in zip(recipe.datasets.items(), streams, strict=True):
        if weight and stream.num_tokens < recipe.seq_len:
            raise MarinError(
                f"{cache} has {stream.num_tokens:,} tokens, fewer than one sequence of seq_len={recipe.seq_len}. "
                "Use more text or a shorter seq_len."
            )
    batches = TrainingBatches(streams, list(recipe.datasets.values()), recipe.batch_size, recipe.seq_len, recipe.seed)
    held_out = _validation_sets(recipe, job)

    def report(row: dict[str, Any]) -> None:
        figures = {"loss": f"{row['loss']:.3f}", "tokens/s": f"{row['tokens_per_second']:,.0f}"}
        job.report(Progress(row["step"], recipe.num_train_steps, "steps", figures))

    with _deferred_stop() as should_stop:
        model = train(
            recipe.trainer,
            tokenizer.vocab_size,
            lambda step: Batch(**batches(step)),
            job.output,
            checkpoint_every=recipe.checkpoint_every,
            evaluate=lambda model: _validate(model, held_out, recipe.precision),
            on_step=report,
            should_stop=should_stop,
        )
    folder = storage.join(job.output, recipe.payload).rstrip("/")
    save_hf(model, folder, bos_id=tokenizer.bos_id, eos_id=tokenizer.eos_id)
    tokenizer.save(folder)
    sample = "The" + continue_text(model, tokenizer, "The", max_tokens=_SAMPLE_TOKENS, seed=recipe.seed)
    return _summarize(read_metrics(job.output), model, recipe) | {"sample": sample}


def _shared_tokenizer(caches: list[Pointer], job: Job) -> Tokenizer:
    identities = [read_manifest(job.path(cache))["tokenizer"] for cache in caches]
    for cache, identity in zip(caches, identities, strict=True):
        if identity != identities[0]:
            raise MarinError(
                f"{caches[0]} and {cache} come from different tokenizers, so their ids mean different things. "
                "Tokenize both with the same one."
            )
    return Tokenizer.from_folder(job.path(caches[0]))


def _validation_sets(recipe: "TrainLm", job: Job) -> dict[str, ValidationBatches]:
    sets = {}
    for cache in recipe.datasets if recipe.validation is None else recipe.validation:
        has_split = "validation" in read_manifest(job.path(cache))["splits"]
        if has_split or recipe.validation is not None:
            stream = TokenStream(job.path(cache), "validation" if has_split else "train")
            label = storage.join(as_path(cache).artifact.name, as_path(cache).relative)
            sets[label] = ValidationBatches(stream, recipe.batch_size, recipe.seq_len, recipe.max_eval_batches)
    return sets


def _validate(model: Llama, sets: dict[str, ValidationBatches], precision: str) -> dict[str, float]:
    """Figures over all sets together and, if there are several, for each."""

    def figures(suffix: str, nats: float, tokens: float, text_bytes: float) -> dict[str, float]:
        loss, bits = nats / max(tokens, 1), nats / math.log(2) / text_bytes
        return {f"validation_loss{suffix}": loss, f"bits_per_byte{suffix}": bits}

    totals = {
        label: (*total_loss(model, (Batch(**arrays) for arrays in batches), precision), batches.bytes)
        for label, batches in sets.items()
    }
    result = figures("", *map(sum, zip(*totals.values(), strict=True))) if totals else {}
    for label, total in totals.items() if len(totals) > 1 else ():
        result |= figures(f"/{label}", *total)
    return result


def _summarize(rows: list[dict[str, Any]], model: Llama, recipe: "TrainLm") -> dict[str, Any]:
    return {
        "first_loss": rows[0]["loss"],
        "final_loss": rows[-1]["loss"],
        **{name: value for name, value in rows[-1].items() if name.startswith(("validation_loss", "bits_per_byte"))},
        "steps": recipe.num_train_steps,
        "tokens": recipe.num_train_steps * recipe.batch_size * recipe.seq_len,
        "tokens_per_second": round(statistics.median(row["tokens_per_second"] for row in rows)),
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(model)),
        "devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
    }


@contextlib.contextmanager
def _deferred_stop() -> Iterator[Callable[[], bool]]:
    """Turn SIGTERM and SIGINT into a flag, so that the loop can finish its step and save."""
    requested = threading.Event()
    previous = {number: signal.signal(number, lambda *_: requested.set()) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield requested.is_set
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
