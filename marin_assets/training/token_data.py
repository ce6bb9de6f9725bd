"""Opening a run's token caches as batches."""

from collections.abc import Callable

from marin_assets.data.batches import TrainingBatches
from marin_assets.data.token_cache import TokenStream, read_manifest
from marin_assets.data.tokenizer import Tokenizer
from marin_assets.errors import MarinError
from marin_assets.lm.any_model import check_token_ids
from marin_assets.lm.forward import Batch
from marin_assets.training.config import TrainingSettings
from marin_assets.training.data_schedule import Cache, DataSettings, schedule_data


def shared_tokenizer(caches: list[Cache], path_of: Callable[[Cache], str]) -> Tokenizer:
    identities = [read_manifest(path_of(cache))["tokenizer"] for cache in caches]
    for cache, identity in zip(caches, identities, strict=True):
        if identity != identities[0]:
            raise MarinError(
                f"{caches[0]} and {cache} come from different tokenizers, so their ids mean different things. "
                "Tokenize both with the same one."
            )
    return Tokenizer.from_folder(path_of(caches[0]))


def open_batches(
    data: DataSettings,
    settings: TrainingSettings,
    path_of: Callable[[Cache], str],
    vocab_size: int,
    log: Callable[[str], None],
) -> tuple[Callable[[int, list[int]], Batch], int]:
    """A function that reads some rows of a numbered batch, and the run's number of steps."""
    streams = [TokenStream(path_of(cache), "train") for cache in data.caches]
    schedule = schedule_data(data, settings, [stream.num_tokens for stream in streams])
    for (name, epochs), stream in zip(schedule.epochs.items(), streams, strict=True):
        if epochs and stream.num_tokens < settings.seq_len:
            raise MarinError(
                f"{name} has {stream.num_tokens:,} tokens, fewer than one sequence of seq_len={settings.seq_len}. "
                "Use more text or a shorter seq_len."
            )
    for warning in schedule.warnings:
        log(f"warning: {warning}")
    batches = TrainingBatches(streams, schedule.mixture, settings.batch_size, settings.seq_len)

    def read(number: int, rows: list[int]) -> Batch:
        batch = Batch(**batches(number, rows))
        check_token_ids(int(max(batch.inputs.max(), batch.targets.max())), vocab_size)
        return batch

    return read, schedule.steps
