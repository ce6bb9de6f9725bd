"""A whole run of any objective: the loop with validation and W&B, and then the export."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from marin_assets.data.chat import encode_chat
from marin_assets.errors import MarinError
from marin_assets.inference.config import SamplingSettings
from marin_assets.inference.language_model import LanguageModel
from marin_assets.lm.any_model import Model, model_shapes
from marin_assets.lm.config.models import CustomModel, TransformerConfig
from marin_assets.lm.narrow import kernel_weights
from marin_assets.training.activities import Activity
from marin_assets.training.causality import find_leaks
from marin_assets.training.config import TrainerConfig
from marin_assets.training.export import export
from marin_assets.training.hooks import Hooks
from marin_assets.training.init_from import StartingModel
from marin_assets.training.leaks import describe_leaks, write_leaks
from marin_assets.training.loop import Phase, train
from marin_assets.training.metrics import TEXT_PREFIXES, Row, read_metrics
from marin_assets.training.runtime import describe_devices, peak_flops
from marin_assets.training.step import Trainer
from marin_assets.training.token_data import Vocabulary
from marin_assets.training.tracking import WandbRun, track
from marin_assets.training.validation import Validation

_SAMPLE_PROMPT, _GREETING, _SAMPLE_TOKENS = "The", "Hello!", 64


def run_training(
    trainer: Trainer,
    vocabulary: Vocabulary,
    folder: str,
    *,
    init_from: StartingModel | None,
    validation: Validation,
    wandb: WandbRun | None,
    on_step: Callable[[Row, Row], None],
    log: Callable[[str], None] = print,
    earlier: Sequence[Phase] = (),
    on_resume: Callable[[int], None] = lambda step: None,
    announce: Callable[[Activity, int], None] = lambda activity, step: None,
) -> dict[str, Any]:
    """Write a checkpoint into `folder`, and return its totals and a sample. Every process must call this.

    `on_step` gets each step's metrics, and apart from them those of its evaluations. `earlier` is a branch's past,
    which the totals include.
    """
    config, runtime, tokenizer = trainer.config, trainer.runtime, vocabulary.tokenizer
    if config.lora and runtime.kernels and init_from:
        base = trainer.base_shapes()
        narrow = init_from.stored_in_bf16(base) & kernel_weights(base, with_tables=False)
        trainer, earlier = _narrowed(trainer, earlier, frozenset(narrow))
    parameters = sum(leaf.size for leaf in jax.tree.leaves(model_shapes(config.model, config.vocab_size, runtime)))
    flops_per_token, peak = _flops_per_token(config, parameters), peak_flops(runtime)
    rows = config.draws.rows_before(config.last_step) if config.draws else config.last_step * config.batch_size
    tokens = rows * config.seq_len
    branch_step = earlier[-1].until if earlier else 0
    totals: dict[str, Any] = {
        "steps": config.last_step,
        "tokens": tokens,
        "parameters": parameters,
        "flops": float(tokens * flops_per_token),
        "devices": describe_devices(runtime),
        "attention": runtime.attention,
        "optimizer": config.optimizer.name,
    }
    if runtime.platform == "cpu":
        totals["cpu_kernels"] = runtime.kernels
    if config.lora:
        trained = trainer.trained_weights(trainer.state_shapes().model)
        totals["trained_parameters"] = sum(weight.size for weight in trained.values())

    def with_tokenizer(model: Model) -> LanguageModel:
        return LanguageModel(model, runtime, config.evaluation_window, tokenizer)

    def evaluation_at(step: int) -> Activity | None:
        if validation.has_tasks_due(step, config):
            return Activity.TASKS
        return Activity.VALIDATION if validation.is_due(step, config) else None

    def more_metrics(row: Row, model: Model | None) -> Row:
        evaluations = {} if model is None else validation.metrics(row["step"], with_tokenizer(model), config)
        if model is not None and validation.is_due(row["step"], config):
            evaluations |= trainer.objective.evaluate(with_tokenizer(model))
        on_step(row, evaluations)
        return {"mfu": float(f"{max(row['tokens_per_second'], 0.1) * flops_per_token / peak:.6g}"), **evaluations}

    def check_causality(model: Model, is_untrained: bool = True) -> None:
        if isinstance(config.model, CustomModel):
            found = find_leaks(trainer, model, tokenizer, looks_ahead=is_untrained)
            if found - leaks:
                leaks.update(found)
                log(f"warning: {describe_leaks(leaks)}")

    leaks: set[str] = set()
    # Where rows are not full, how many tokens a run has is known only at its end.
    known = {name: value for name, value in totals.items() if name not in ("tokens", "flops")}
    with (
        track(wandb, folder, known if trainer.objective.lengths else totals) as tracker,
        _deferred_stop() as should_stop,
    ):
        hooks = Hooks(
            starting_weights=lambda shapes: init_from.load(shapes) if init_from else None,
            on_resume=on_resume,
            on_start=check_causality,
            evaluation_at=evaluation_at,
            more_metrics=more_metrics,
            scored=validation.scored(),
            rescored_since_0_1=TEXT_PREFIXES if validation.has_other_text_than_0_1 else (),
            on_step=lambda row: tracker.log(row) if row["step"] > branch_step else None,
            log=log,
            should_stop=should_stop,
            announce=announce,
        )
        model = train(trainer, folder, hooks, earlier)
    check_causality(model, is_untrained=False)
    if trainer.objective.lengths and jax.process_index() == 0:
        tokens = round(sum(row["tokens"] for row in read_metrics(folder)))
        totals |= {"tokens": tokens, "flops": float(tokens * flops_per_token)}
    model = export(model, vocabulary, init_from, folder)
    if leaks and jax.process_index() == 0:
        write_leaks(folder, leaks)
    sample = _sample(with_tokenizer(model), vocabulary, config.seed)
    return totals | ({"wandb_url": tracker.url} if tracker.url else {}) | {"sample": sample}


def _narrowed(trainer: Trainer, earlier: Sequence[Phase], paths: frozenset[str]) -> tuple[Trainer, list[Phase]]:
    """All phases of a run hold the same weights under their adapter."""

    def narrow(each: Trainer) -> Trainer:
        return dataclasses.replace(each, narrow=paths)

    def narrow_phase(phase: Phase) -> Phase:
        return Phase(phase.until, narrow(phase.shaped_like), lambda: narrow(phase.trainer()))

    return narrow(trainer), list(map(narrow_phase, earlier))


def _sample(model: LanguageModel, vocabulary: Vocabulary, seed: int) -> str:
    shown, ids = _SAMPLE_PROMPT, model.tokenizer.encode_prompt(_SAMPLE_PROMPT)
    if vocabulary.is_post_training:
        with contextlib.suppress(MarinError):  # It has no template, or one that wants other messages.
            ids, shown = encode_chat(model.tokenizer, [{"role": "user", "content": _GREETING}]), f"{_GREETING} -> "
    return shown + model.complete([ids], SamplingSettings(max_tokens=_SAMPLE_TOKENS, seed=seed))[0].text


def _flops_per_token(config: TrainerConfig, parameters: int) -> int:
    """For a model whose structure we do not know, the usual six for each parameter."""
    if isinstance(config.model, TransformerConfig):
        return config.flops_per_token(config.model, config.vocab_size)
    return 6 * parameters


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
