"""A training run inside its worker: token caches in, a checkpoint out."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from marin_assets import storage
from marin_assets.artifacts.graph import codec
from marin_assets.artifacts.graph.pointers import Pointer
from marin_assets.artifacts.graph.recipe import Job, Progress
from marin_assets.artifacts.graph.sources import abridge
from marin_assets.data.batches import TrainingBatches
from marin_assets.data.token_cache import TokenStream, read_manifest
from marin_assets.data.tokenizer import Tokenizer
from marin_assets.errors import MarinError
from marin_assets.inference.config import SamplingSettings
from marin_assets.inference.language_model import LanguageModel
from marin_assets.lm.any_model import Model, model_shapes
from marin_assets.lm.config.models import TransformerConfig
from marin_assets.lm.estimates import training_flops_per_token
from marin_assets.lm.hf.weights import load_weights, save_hf
from marin_assets.steps.devices import release_devices
from marin_assets.steps.evaluation.recipe import LONGEST_SCORED
from marin_assets.steps.training.summary import summarize
from marin_assets.steps.training.train_lm import HF_FOLDER, TrainLm
from marin_assets.training.config import TrainerConfig, TrainingSettings
from marin_assets.training.data_schedule import schedule_data
from marin_assets.training.init_from import Origin, open_origin
from marin_assets.training.loop import Hooks, Row, train
from marin_assets.training.metrics import read_metrics
from marin_assets.training.optimizer_config import CustomOptimizer, MuonConfig
from marin_assets.training.runtime import choose_runtime, describe_devices, peak_flops
from marin_assets.training.step import Batch
from marin_assets.training.tracking import track
from marin_assets.training.validation import Validation

_SAMPLE_PROMPT, _SAMPLE_TOKENS = "The", 64


def run_training(recipe: TrainLm, job: Job, devices: Sequence[Any]) -> dict[str, Any]:
    log: Callable[[str], None] = print if job.rank.index == 0 else lambda text: None
    tokenizer = _shared_tokenizer([*recipe.caches, *(recipe.validation or ())], job)
    streams = [TokenStream(job.path(cache), "train") for cache in recipe.caches]
    data = schedule_data(recipe, [stream.num_tokens for stream in streams])
    for (name, epochs), stream in zip(data.epochs.items(), streams, strict=True):
        if epochs and stream.num_tokens < recipe.seq_len:
            raise MarinError(
                f"{name} has {stream.num_tokens:,} tokens, fewer than one sequence of seq_len={recipe.seq_len}. "
                "Use more text or a shorter seq_len."
            )
    for warning in data.warnings:
        log(f"warning: {warning}")
    origin = None if recipe.init_from is None else open_origin(recipe, job, tokenizer, log)
    config = _trainer_config(recipe, job, origin, tokenizer.vocab_size, data.steps)
    runtime = choose_runtime(config, devices, job.resources.slice_count, log)
    batches = TrainingBatches(streams, data.mixture, recipe.batch_size, recipe.seq_len)
    window = max(min(getattr(config.model, "max_seq_len", 0), LONGEST_SCORED), recipe.seq_len)
    validation = Validation(recipe, job, data.steps, window)
    parameters = sum(leaf.size for leaf in jax.tree.leaves(model_shapes(config.model, config.vocab_size, runtime)))
    flops_per_token, peak = _flops_per_token(config, parameters), peak_flops(runtime)
    tokens = data.steps * recipe.batch_size * recipe.seq_len
    facts: dict[str, Any] = {
        "steps": data.steps,
        "tokens": tokens,
        "parameters": parameters,
        "flops": float(tokens * flops_per_token),
    }
    facts |= {
        "devices": describe_devices(runtime),
        "attention": runtime.attention,
        "optimizer": _optimizer_name(recipe),
    }

    def more_figures(row: Row, model: Model) -> Row:
        figures = validation.figures(row["step"], LanguageModel(model, runtime, window, tokenizer))
        if shown := [f"{name} {value:.4g}" for name, value in figures.items() if not name.endswith("_stderr")]:
            log(f"step {row['step']}: {abridge(shown, 12)}")
        return {"mfu": float(f"{max(row['tokens_per_second'], 0.1) * flops_per_token / peak:.6g}"), **figures}

    def on_step(row: Row) -> None:
        tracker.log(row)
        figures = {"loss": f"{row['loss']:.3f}", "tokens/s": f"{row['tokens_per_second']:,.0f}"}
        job.report(Progress(row["step"], data.steps, "steps", figures))

    with track(job, recipe, facts) as tracker, _deferred_stop() as should_stop:
        hooks = Hooks(
            starting_weights=lambda shapes: load_weights(shapes, origin.locate, origin.label) if origin else None,
            more_figures=more_figures,
            on_step=on_step,
            should_stop=should_stop,
        )
        model = train(config, lambda number, rows: Batch(**batches(number, rows)), job.output, runtime, hooks)
    folder = storage.join(job.output, HF_FOLDER)
    save_hf(model, folder, bos_id=tokenizer.bos_id, eos_id=tokenizer.eos_id)
    settings = SamplingSettings(max_tokens=_SAMPLE_TOKENS, seed=recipe.seed)
    (sample,) = LanguageModel(model, runtime, window, tokenizer).complete(
        [tokenizer.encode_prompt(_SAMPLE_PROMPT)], settings
    )
    release_devices(job)
    if job.rank.index:
        return {}
    tokenizer.save(folder)
    link = {"wandb_url": tracker.url} if tracker.url else {}
    return (
        summarize(read_metrics(job.output), tokens, facts["flops"])
        | facts
        | link
        | {"sample": _SAMPLE_PROMPT + sample.text}
    )


def _trainer_config(recipe: TrainLm, job: Job, origin: Origin | None, vocab_size: int, steps: int) -> TrainerConfig:
    settings = {field.name: getattr(recipe, field.name) for field in dataclasses.fields(TrainingSettings)}
    settings["model"] = origin.model if origin else recipe.model
    # Handles among the arguments of a custom model or optimizer arrive as paths.
    settings = codec.snapshot(settings, "train_lm", replace=job.path)
    return TrainerConfig(**settings, vocab_size=origin.vocab_size if origin else vocab_size, num_train_steps=steps)


def _flops_per_token(config: TrainerConfig, parameters: int) -> int:
    """For a model whose structure we do not know, the usual six for each parameter."""
    if isinstance(config.model, TransformerConfig):
        return training_flops_per_token(config.model, config.vocab_size, config.seq_len)
    return 6 * parameters


def _shared_tokenizer(caches: list[Pointer], job: Job) -> Tokenizer:
    identities = [read_manifest(job.path(cache))["tokenizer"] for cache in caches]
    for cache, identity in zip(caches, identities, strict=True):
        if identity != identities[0]:
            raise MarinError(
                f"{caches[0]} and {cache} come from different tokenizers, so their ids mean different things. "
                "Tokenize both with the same one."
            )
    return Tokenizer.from_folder(job.path(caches[0]))


def _optimizer_name(recipe: TrainLm) -> str:
    optimizer = recipe.optimizer
    if isinstance(optimizer, CustomOptimizer):
        return optimizer.build.__name__
    return "Muon" if isinstance(optimizer, MuonConfig) else "AdamW"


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
